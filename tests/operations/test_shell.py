"""What holds for every command: its output, its refusals, and that reading never writes."""

import json
import shutil
import stat
import sys

import pytest

from counterfoil.agents import Approval, call, tool
from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.log.log import Log
from counterfoil.store import Store
from tests.operations.support import READS, REFUND, cli, contents, install, process, sql, utility
from tests.world import ANN, ANNS_ORDERS, APPROVE, BOSS, rewrite, scripted

pytestmark = pytest.mark.anyio


async def test_a_terminal_that_takes_only_ascii_gets_escapes(db, monkeypatch):
    async with utility(db) as app:
        await app.run("水费", user=ANN, run_id="r")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = await process("show", "r", "--db", db)
    assert (result.code, result.err) == (0, "") and "\\u6c34\\u8d39" in result.out


async def test_invisible_text_is_shown(db):
    smuggled = "".join(chr(0xE0000 + ord(letter)) for letter in "pay")
    async with utility(db) as app:
        await app.run(f"Hello{smuggled}", user=ANN, run_id="r")
    assert "Hello\\U000e0070\\U000e0061\\U000e0079" in (await cli("show", "r", "--db", db)).out


def fragile(store=":memory:"):
    @tool(permission="notes", approval=Approval(APPROVE))
    async def note(text: str) -> str:
        raise ValueError(text)

    return Orchestrator(
        scripted("clerk", [call(note, text="\x1b[2Jgone"), "Done."], tools=[note]), store=store
    )


async def approved(app):
    async with app:
        run = await app.run("Go", user=Principal("user:ann", {"notes"}), run_id="r")
        await app.approve("r", run.pending[0].id, by=BOSS)


async def test_what_a_resumed_tool_raises_stays_text(db):
    await approved(fragile(db))
    result = await process("resume", "r", "--app", "tests.operations.test_shell:fragile", "--db", db)
    assert result.code == 0 and "\\x1b[2Jgone" in result.err and "\x1b" not in result.err


async def test_a_resumed_tool_finds_its_own_application_open(db):
    @tool(permission="notes", approval=Approval(APPROVE))
    async def note() -> str:
        return (await app.get("r")).prompt

    app = Orchestrator(scripted("clerk", [call(note), "Done."], tools=[note]), store=db)
    await approved(app)
    assert (await cli("resume", "r", "--app", install(app))).code == 0
    async with app:
        assert [made.result for made in (await app.get("r")).calls] == ["Go"]


@pytest.mark.parametrize("words", ["replay --all", "export solo -o out.json", "approvals --by user:boss"])
async def test_reading_through_an_application_makes_no_database(db, words):
    result = await cli(*words.split(), "--app", install(utility(Store(db))))
    assert result.code == 2 and "There is no store" in result.err
    assert contents(db.parent) == {}


async def test_an_inbox_needs_no_key_file(db):
    async with utility(db) as app:
        await app.run(REFUND, user=ANN)
    db.with_name("runs.db.keys").unlink()
    before, by = contents(db.parent), ["--by", BOSS.id, "--permission", APPROVE]
    result = await cli("approvals", *by, "--app", install(utility(db)))
    assert result.code == 0 and "1 call waiting" in result.out and "log's own keys" in result.err
    assert contents(db.parent) == before


async def test_an_inbox_shows_no_arguments_that_the_key_file_does_not_vouch_for(db):
    def shrink(events):
        events[:] = json.loads(json.dumps(events).replace('"amount": 500.0', '"amount": 5.0'))

    async with utility(db) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    planted = Keys.generate()
    planted.trust(json.loads((await cli("keys", "jwks", "--db", db)).out))
    async with Store(db) as store:
        await Log(store, planted).streams.signer(0)
    rewrite(db, "run/r", shrink, keys=planted)
    assert (await cli("approvals", "--db", db, "--json")).json == []


async def test_an_age_in_m_erases_nothing_since_it_may_mean_months(log):
    result = await cli("erase", "--older-than", "0m", "--yes", "--db", log)
    assert result.code == 2 and "months" in result.err
    assert sql(log, "SELECT name FROM counterfoil_streams WHERE state = 'erased'") == []


@pytest.mark.parametrize("name", ["export", "view"])
async def test_a_file_that_was_there_becomes_private(log, name):
    (path := log.with_name("out")).touch()
    path.chmod(0o644)
    assert (await cli(name, "solo", "-o", path, "--db", log)).code == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_an_export_names_nobody_else_who_shares_an_object(db):
    async with utility(db) as app:
        await app.relations.write([*ANNS_ORDERS, *(("user:bob", "viewer", f"order:{n}") for n in (7, 9, 11))])
        await app.run("Bob's secret", user=Principal("user:bob"), session="chat")
        await app.run(READS, user=ANN, session="chat", run_id="r")
        await app.export("r", path := db.with_name("r.json"))
    assert "order:9" in path.read_text() and "bob" not in path.read_text().lower()


@pytest.mark.parametrize("source", ["def app(:", "raise KeyError('API_KEY')", "def app(settings): ..."])
async def test_an_application_that_fails_to_load_is_misuse_and_no_finding(db, monkeypatch, source):
    monkeypatch.chdir(db.parent)
    monkeypatch.delitem(sys.modules, "broken_app", raising=False)
    db.with_name("broken_app.py").write_text(source)
    result = await cli("replay", "--all", "--app", "broken_app:app")
    assert result.code == 2 and "Can't load broken_app:app" in result.err


@pytest.mark.parametrize("words", ["export solo -o out.json", "cancel solo"])
async def test_a_head_that_is_no_number_is_refused(log, monkeypatch, words):
    monkeypatch.chdir(log.parent)
    sql(log, "UPDATE counterfoil_streams SET seq = x'ff' WHERE name = 'run/solo'")
    result = await cli(*words.split(), "--db", log)
    assert result.code == 2 and "run/solo, event 1" in result.err


ODD = ["", " ", "\udcff", "水\n", "~nobody-here/x", "9" * 30, "0001-01-01T00:00+14:00", "99999999w", "[]"]


@pytest.mark.parametrize(
    "words",
    [
        "runs --db X",
        "runs --user X --session X --tenant X",
        "runs --since X",
        "runs --before X",
        "calls --object X --count X",
        "calls --before X",
        "show X",
        "replay solo --add X",
        "replay solo --model X",
        "replay --all --without X --until X",
        "replay solo --app X",
        "verify --checkpoint X",
        "verify --jwks X",
        "approvals --by X",
        "approve solo X --by user:boss --reason X",
        "revoke solo X --by X",
        "erase --dry-run --older-than X",
        "keys list --keys X",
        "relations check user:ann viewer order:7 --at X",
        "relations list X viewer order --tenant X",
        "relations lend user:ann user:bob viewer order:7 --expires X",
        "relations load X",
    ],
)
async def test_odd_input_gets_an_answer_or_a_refusal(log, monkeypatch, words):
    monkeypatch.chdir(log.parent)
    for odd in ODD:
        given = [odd if word == "X" else word for word in words.split()]
        result = await cli(*given, *([] if "--db" in given else ["--db", log]))
        assert result.code == 0 or "Error" in result.err, given


async def test_every_reading_command_gives_the_same_on_postgresql(log, postgres, monkeypatch):
    monkeypatch.chdir(log.parent)
    url, keys = await postgres.new_schema(), shutil.copy(f"{log}.keys", "keys")
    assert (await cli("copy", log, url)).code == 0
    for words in (
        "runs --user user:ann --had denial",
        "runs --before sec --limit 1",
        "calls",
        "calls --object order:9 --since 2001-01-01 --count user,reason",
        "show so",
        "show second --at 6",
        "replay --all",
        "replay --all --without water-meter:order:query",
        "relations check user:ann viewer order:7 --at 2",
        "verify second",
    ):
        options = ["--json"] if words.startswith("verify") else ["--json", "--keys", keys]
        here, there = [await cli(*words.split(), *options, "--db", db) for db in (log, url)]
        assert here == there and there.json, words
    assert (await cli("export", "second", "-o", "run.json", "--db", url, "--keys", keys)).code == 0
    assert (
        (await cli("replay", "run.json")).code == (await cli("view", "so", "-o", "v", "--db", url)).code == 0
    )
