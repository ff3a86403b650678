import stat

import pytest

from counterfoil.agents import ToolContext, call, tool
from counterfoil.credentials import Keys, Verifier
from counterfoil.orchestrator import Orchestrator
from tests.operations.support import REFUND, cli, findings, utility
from tests.world import ANN, APPROVE, QUERY, Latch, rewrite, scripted

pytestmark = pytest.mark.anyio


async def roles(db):
    return [key["role"] for key in (await cli("keys", "list", "--json", "--db", db)).json]


async def test_rotation_breaks_neither_live_tokens_nor_old_logs_nor_a_running_orchestrator(log):
    tokens, thinking = [], Latch()

    @tool(permission=QUERY)
    async def ask(ctx: ToolContext) -> None:
        """Call a service."""
        tokens.append(ctx.token("billing"))

    clerk = scripted("clerk", [call(ask), thinking.then(call(ask)), "Done."], tools=[ask])
    async with Orchestrator(clerk, store=log) as app:
        live = await app.submit("Go", user=ANN)
        await thinking.reached.wait()
        assert (await cli("keys", "rotate", "--db", log)).code == 0
        thinking.released.set()
        runs = [await app.wait(live.id), await app.run("Again", user=ANN)]
        assert [(run.status, run.denials) for run in runs] == [("completed", [])] * 2
        jwks = (await cli("keys", "jwks", "--db", log)).json
        assert jwks == await app.jwks() and len(jwks["keys"]) == 2
    assert len({token.partition(".")[0] for token in tokens}) == 2
    verifier = Verifier(jwks, audience="billing")
    assert [verifier.verify(token).sub for token in tokens] == ["user:ann"] * 4
    assert await findings(log) == [] and await roles(log) == ["signing", "retired"]


async def test_no_command_prints_the_private_key(log):
    secret = log.with_name("runs.db.keys").read_text().split("\\n")[1]
    for words in (["list"], ["list", "--json"], ["jwks"], ["rotate"]):
        result = await cli("keys", *words, "--db", log)
        assert result.code == 0 and secret not in result.out and '"d"' not in result.out


async def test_a_lost_key_is_replaced_only_on_confirmation_and_old_runs_go_on(log):
    async with utility(log) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    file, approve = log.with_name("runs.db.keys"), ["approve", "r", "g1-1-1", "--by", "user:boss"]
    assert "is not lost" in (await cli("keys", "replace", "--yes", "--db", log)).err
    file.unlink()
    assert "counterfoil keys --help" in (await cli(*approve, "--db", log)).err
    assert "keys replace" in " ".join((await cli("keys", "--help")).out.split())
    assert await roles(log) == ["unknown"]
    declined = await cli("keys", "replace", "--db", log, input="n\n")
    assert declined.code == 2 and "log's own word" in declined.out and not file.exists()

    assert (await cli("keys", "replace", "--db", log, input="y\n")).code == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and await roles(log) == ["signing", "retired"]
    assert (await cli(*approve, "--permission", APPROVE, "--db", log)).code == 0
    async with utility(log) as app:
        assert (await app.resume("r")).status == "completed"
        assert (await app.run("More", user=ANN, session="chat")).output == "Done, after 5 messages."
    assert await findings(log) == []


async def test_replacing_with_outside_keys_does_not_trust_a_key_planted_in_the_log(log):
    (jwks := log.with_name("jwks.json")).write_text((await cli("keys", "jwks", "--db", log)).out)
    other = Keys.generate()
    planted = {"type": "key.published", "v": 1, "at": 0, "jwk": other.jwks()["keys"][0]}
    rewrite(log, "keys", lambda events: events.append(planted), keys=other)
    assert await roles(log) == ["signing", "not trusted"]
    (file := log.with_name("runs.db.keys")).unlink()
    result = await cli("keys", "replace", "--jwks", jwks, "--yes", "--db", log)
    assert result.code == 2 and "not trusted" in result.err and not file.exists()
