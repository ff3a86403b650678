import pytest
from pydantic import BaseModel

from counterfoil.agents import File, ModelReply, call, delegate
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, Forbidden, NotFound, Orchestrator
from counterfoil.store import Store
from tests.operations.stores import connect, database_server, location  # noqa: F401
from tests.world import ANN, Latch, Office, scripted

# ruff: noqa: F811
pytestmark = pytest.mark.anyio
STRANGERS = Principal("user:bob"), Principal(ANN.id, tenant="other")


def echo():
    return scripted("clerk", lambda request: request.messages[-1].content.upper())


def texts(transcript):
    return [said.text for said in transcript]


async def test_a_transcript_holds_only_what_the_user_and_the_entry_agent_said(connect):
    office, receipt = Office(), File(b"\x89PNG", "image/png", name="receipt.png")
    helper = scripted("helper", [call(office.latest, meter_code="SECRET"), "SECRET"], tools=[office.latest])
    turns = [["One moment.", delegate("helper", "SECRET")], ModelReply(text="42.5", reasoning="SECRET")]
    async with connect(scripted("clerk", turns, delegates=[helper], instructions="SECRET")) as app:
        run = await app.run(["My bill?", receipt], user=ANN, session="s", context={"is": "SECRET"})
        said = await app.transcript("s", user=ANN)
        assert [(each.role, each.text, each.files) for each in said] == [
            ("user", "My bill?", (receipt,)),
            ("assistant", "One moment.", ()),
            ("assistant", "42.5", ()),
        ]
        assert {(each.run_id, each.status) for each in said} == {(run.id, "completed")}
        assert await said[0].files[0].read() == b"\x89PNG"
        assert "SECRET" not in str([said, await app.sessions(user=ANN)])


async def test_an_answer_that_was_sent_back_is_left_out():
    class Sum(BaseModel):
        amount: int

    async with Orchestrator(scripted("clerk", ["Oops", '{"amount":3}'], output=Sum)) as app:
        await app.run("Sum?", user=ANN, session="s")
        assert texts(await app.transcript("s", user=ANN)) == ["Sum?", '{"amount":3}']


async def test_a_reloaded_page_goes_on_from_its_last_message():
    office, latch = Office(), Latch()
    turns = [["Looking.", call(office.latest, meter_code="m")], latch.then("Found.")]
    async with Orchestrator(scripted("clerk", turns, tools=[office.latest])) as app:
        await app.submit("My bill?", user=ANN, session="s")
        await latch.reached.wait()
        last = (await app.transcript("s", user=ANN))[-1]
        assert (last.text, last.status) == ("Looking.", "running")
        latch.released.set()
        assert "".join([each.text async for each in app.watch(last.run_id, after=last.cursor)]) == "Found."


async def test_both_lists_are_paged_and_are_the_users_own(connect):
    async with connect(echo(), scripted("locked", [], permission="none:has")) as app:
        for session, prompt in ("a", "a1"), ("b", "b1"), ("a", "a2"), ("c", "c1"), (None, "x"), ("a", "a3"):
            await app.run(prompt, user=ANN, session=session, run_id=prompt)
        with pytest.raises(Forbidden):
            await app.run("never", user=ANN, session="d", agent="locked")

        assert texts(await app.transcript("a", user=ANN, limit=2)) == ["a2", "A2", "a3", "A3"]
        assert texts(await app.transcript("a", user=ANN, before="a2")) == ["a1", "A1"]
        assert await app.transcript("a", user=ANN, before="a1") == []
        page = await app.sessions(user=ANN, limit=2)
        assert [(each.name, each.preview, each.agent) for each in page] == [
            ("a", "a3", "clerk"),
            ("c", "c1", "clerk"),
        ]
        assert [each.name for each in await app.sessions(user=ANN, before=page[-1].run_id)] == ["b"]

        with pytest.raises(NotFound):
            await app.transcript("b", user=ANN, before="a2")
        for stranger in STRANGERS:
            assert await app.transcript("a", user=stranger) == await app.sessions(user=stranger) == []
            refusals = set()
            for before in "a2", "no-such-run":
                with pytest.raises(NotFound) as of_messages:
                    await app.transcript("a", user=stranger, before=before)
                with pytest.raises(NotFound) as of_sessions:
                    await app.sessions(user=stranger, before=before)
                refusals |= {str(of_messages.value), str(of_sessions.value)}
            assert len(refusals) == 1

        await app.erase(user=ANN)
        assert await app.transcript("a", user=ANN) == await app.sessions(user=ANN) == []
        await app.run("again", user=ANN, session="a")
        assert texts(await app.transcript("a", user=ANN)) == ["again", "AGAIN"]


async def test_a_page_takes_as_many_reads_however_much_lies_before_it(monkeypatch):
    reads, read, counts = [], Store.read, []
    monkeypatch.setattr(Store, "read", lambda *args, **more: reads.append(args) or read(*args, **more))
    async with Orchestrator(echo()) as app:
        for turns in 3, 12:
            for number in range(turns):
                await app.run("hi", user=ANN, session="long")
                await app.run("hi", user=ANN, session=f"short-{turns}-{number}")
            reads.clear()
            await app.transcript("long", user=ANN, limit=2)
            await app.sessions(user=ANN, limit=3)
            counts.append(len(reads))
    assert counts[0] == counts[1] > 0


async def test_bad_arguments_are_named():
    async with Orchestrator(echo()) as app:
        for wrong in {"user": None}, {"user": "user:ann"}, {"limit": 0}, {"before": 7}:
            with pytest.raises(BadRequest):
                await app.transcript("s", **{"user": ANN, **wrong})
            with pytest.raises(BadRequest):
                await app.sessions(**{"user": ANN, **wrong})
        with pytest.raises(BadRequest, match="name"):
            await app.transcript(None, user=ANN)
