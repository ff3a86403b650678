"""One conversation with every part in it. tests/fleet runs it under Temporal too."""

import pytest

from counterfoil.agents import Agent, File, ModelError, SendBack, ask, call
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Keys
from tests.servers import temporary_postgres
from tests.world import ANN, BOSS, of_type

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
async def where(request, tmp_path):
    if request.param == "sqlite":
        yield {}
        return
    with temporary_postgres() as server:
        yield {"store": await server.new_schema(), "keys": Keys.load(tmp_path / "keys", create=True)}


class Down:
    async def reply(self, request, emit):
        raise ModelError("It is down.")


def no_secrets(message, ctx):
    if message.role == "assistant" and "secret" in message.content:
        raise SendBack("Leave the secret out.")


async def test_every_part_of_a_conversation_works_with_the_others(serve, office, tmp_path, where):
    turns = [ask("Which order?"), call(office.refund, order_id=7, amount=500), "A secret.", "Paid.", "Bye."]
    options = {"tools": office.tools, "asks": True, "checks": [no_secrets], "max_history_tokens": 2500}
    history = [{"role": "user", "content": "Hello. " * 1200}, {"role": "assistant", "content": "Hello."}]
    clerk = Agent("clerk", model=[Down(), ScriptedModel(turns)], **options)
    async with serve(clerk, replays=False, **where) as app:
        run = await app.run("Refund me.", user=ANN, session="chat", history=history)
        await app.answer(run.id, run.questions[0].id, ["This.", File(b"bill", "image/png")], by=ANN)
        run = await app.resume(run.id)
        await app.approve(run.id, run.pending[0].id, by=BOSS, arguments={"amount": 250})
        run = await app.resume(run.id)
        assert (run.output, office.ran) == ("Paid.", [("refund", 7, 250)])
        assert of_type(run, "model.switched") and of_type(run, "model.replied")[0].summary

        dry = await app.fork(run.id, dry=True)
        await app.answer(dry.id, dry.questions[0].id, "That.", by=ANN)
        dry = await app.resume(dry.id)
        await app.approve(dry.id, dry.pending[0].id, by=BOSS, arguments={"amount": 250})
        assert (await app.resume(dry.id)).calls[0].result == run.calls[0].result
        branch = await app.fork(run.id, at=len(run.events), prompt="Thanks.", session="branch")
        said = await app.transcript("branch", user=ANN)
        assert [each.text for each in said[2:]] == [
            *("Refund me.", "Which order?", said[4].text, "Paid."),
            *("Thanks.", "Bye."),
        ]
        assert (await said[4].files[0].read(), len(office.ran)) == (b"bill", 1)

        assert (await app.verify()).ok and (await app.what_if()).flips == []
        assert list((await app.propose()).scopes["clerk"].tools) == ["refund"]
        for number, each in enumerate([run, dry, branch]):
            await app.export(each.id, path := tmp_path / f"{number}.json")
            assert (await app.replay(path)).identical
            assert (await app.replay(each.id, against_code=True)).identical
            assert each.id in await app.view(each.id)
        assert (await app.explain(run.id, run.calls[0].id)).verdict == "allowed"
        assert len((await app.erase(user=ANN)).runs) == 3 and (await app.verify()).ok
