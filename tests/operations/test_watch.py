import asyncio
from contextlib import aclosing
from dataclasses import asdict

import anyio
import pytest

from counterfoil.agents import Agent, ModelError, ModelReply, call, delegate
from counterfoil.orchestrator import BadRequest, Conflict, Limits, NotFound, Orchestrator
from counterfoil.store import Store
from tests.operations.stores import connect, database_server, location  # noqa: F401
from tests.world import ANN, ANNS_ORDERS, BOSS, Latch, Office, scripted

# ruff: noqa: F811
pytestmark = pytest.mark.anyio


class Typist:
    """A model whose pieces the test types. A reply or an error ends the attempt."""

    def __init__(self):
        self._steps, self.asked = asyncio.Queue(), anyio.Event()

    async def type(self, *steps):
        for step in steps:
            self._steps.put_nowait(step)
        await self._steps.join()

    async def reply(self, request, emit):
        self.asked.set()
        while True:
            step = await self._steps.get()
            self._steps.task_done()
            if isinstance(step, ModelReply):
                return step
            if isinstance(step, Exception):
                raise step
            emit(*(step if isinstance(step, tuple) else ("text", step)))


async def watched(app, run_id, after=None):
    return [update async for update in app.watch(run_id, after=after)]


def shown(updates, kind="text"):
    """What a page would show for each agent, if each gives one reply."""
    texts = {}
    for update in updates:
        if update.type == kind:
            texts[update.agent] = texts.get(update.agent, "") + update.text
        elif update.type == "retry":
            texts.pop(update.agent, None)
    return texts


async def test_another_process_gets_past_updates_then_new_ones_and_nothing_private(connect):
    office, latch = Office(), Latch()
    reads = ["Looking.", call(office.get, order_id=7), call(office.get, order_id=99999)]
    turns = [reads, latch.then(call(office.refund, order_id=7, amount=4321)), "Paid."]
    async with connect(scripted("clerk", turns, tools=office.tools)) as app, connect() as other:
        await app.relations.write(ANNS_ORDERS)
        await app.submit("Refund it.", user=ANN, run_id="r")
        await latch.reached.wait()
        watching = other.watch("r")
        past = [await anext(watching) for _ in range(3)]
        latch.released.set()
        first = past + [update async for update in watching]
        assert [update.type for update in first] == ["text", "tool_started", "tool_finished", "waiting"]

        await app.approve("r", first[-1].call, by=BOSS)
        rest, _ = await asyncio.gather(watched(other, "r", first[-1].cursor), app.resume("r"))
        assert [update.type for update in rest] == ["tool_started", "tool_finished", "text"]
        everything = await watched(other, "r")
        assert everything == first + rest
        for position, update in enumerate(everything, 1):
            assert await watched(other, "r", update.cursor) == everything[position:]
        told = str([asdict(update) | {"cursor": ""} for update in everything])
        assert not [private for private in ("99999", "4321", "42.5", "relation") if private in told]


async def test_a_watcher_that_joins_mid_answer_loses_nothing_and_gets_nothing_twice(connect):
    model = Typist()
    async with connect(Agent("clerk", model=model)) as app, connect() as other:
        await app.submit("Hello", user=ANN, run_id="r", stream=True)
        await model.type(("reasoning", "Hm"), "水 is", "\r\n")
        async with aclosing(app.watch("r")) as watching:
            seen = [await anext(watching), await anext(watching)]
            await model.type("wa")
            seen.append(await anext(watching))
        assert [update.text for update in seen] == ["Hm", "水 is\r\n", "wa"]

        await model.type("t")
        here = app.watch("r", after=seen[-1].cursor)
        assert (await anext(here)).text == "t"
        await model.type("er", ModelReply(text="水 is\r\nwater.", reasoning="Hm"))
        assert "".join([update.text async for update in here]) == "er."
        for position, update in enumerate(seen, 1):
            whole = seen[:position] + await watched(other, "r", update.cursor)
            assert (shown(whole), shown(whole, "reasoning")) == (
                {"clerk": "水 is\r\nwater."},
                {"clerk": "Hm"},
            )
            assert "retry" not in [each.type for each in whole]
        assert (await app.get("r")).status == "completed"


async def test_one_cursor_holds_the_place_in_parallel_replies():
    a, b = Typist(), Typist()
    children = [Agent("a", model=a), Agent("b", model=b)]
    boss = scripted("boss", [[delegate("a", "Go."), delegate("b", "Go.")], "Both."], delegates=children)
    async with Orchestrator(boss) as app:
        await app.submit("Go.", run_id="r", stream=True)
        await asyncio.gather(a.type("A1"), b.type("B1"))
        async with aclosing(app.watch("r")) as watching:
            seen = []
            while len(shown(seen)) < 2:
                seen.append(await anext(watching))
        await asyncio.gather(a.type(ModelReply(text="A1A2")), b.type(ModelReply(text="B1B2")))
        assert shown(seen + await watched(app, "r", seen[-1].cursor)) == {
            "a": "A1A2",
            "b": "B1B2",
            "boss": "Both.",
        }


@pytest.mark.parametrize(
    "steps",
    [[ModelError("busy", retryable=True), "Wron"], []],
    ids=["the model failed", "the logged reply differs from its pieces"],
)
async def test_pieces_that_the_log_does_not_bear_out_are_taken_back(steps):
    model = Typist()
    async with Orchestrator(Agent("clerk", model=model), limits=Limits(backoff_seconds=0.001)) as app:
        await app.submit("Hello", run_id="r", stream=True)
        await model.type("Wrong")
        watching = app.watch("r")
        first = await anext(watching)
        await model.type(*steps, ModelReply(text="Right, then."))
        for rest in [update async for update in watching], await watched(app, "r", first.cursor):
            assert (rest[0].type, shown([first, *rest])) == ("retry", {"clerk": "Right, then."})


async def test_a_reply_that_a_new_driver_asks_for_again_is_taken_back(connect):
    model = Typist()
    async with connect(Agent("clerk", model=model)) as app:
        await app.submit("Hello", run_id="r", stream=True)
        await model.type("Goo")
        watching = app.watch("r")
        first = await anext(watching)
    with pytest.raises(Conflict, match="closing"):
        await anext(watching)
    async with connect(scripted("clerk", ["Good day."])) as app:
        await app.resume("r")
        rest = await watched(app, "r", first.cursor)
        assert [(update.type, update.text) for update in rest] == [("retry", ""), ("text", "Good day.")]


async def test_a_run_streams_once_it_has_been_watched_and_goes_on_when_its_watcher_leaves():
    office, latch, streamed = Office(), Latch(), []

    class Model:
        async def reply(self, request, emit):
            streamed.append(emit is not None)
            if request.turn:
                return ModelReply(text="Done.")
            await latch.hold()
            return ModelReply(calls=(call(office.latest, meter_code="m"),))

    async with Orchestrator(Agent("clerk", model=Model(), tools=[office.latest])) as app:
        await app.submit("Hello", user=ANN, run_id="r")
        await latch.reached.wait()
        watcher = asyncio.create_task(watched(app, "r"))
        await app.get("r")
        watcher.cancel()
        await asyncio.wait([watcher])
        latch.released.set()
        assert ((await app.wait("r")).output, streamed) == ("Done.", [False, True])


async def test_pieces_cost_no_reads(monkeypatch):
    model, reads, read = Typist(), [], Store.read
    async with Orchestrator(Agent("clerk", model=model)) as app:
        await app.submit("Hello", run_id="r", stream=True)
        await model.type("0")
        async with aclosing(app.watch("r")) as watching:
            await anext(watching)
            monkeypatch.setattr(
                Store, "read", lambda *args, **more: reads.append(args) or read(*args, **more)
            )
            for piece in "123456789":
                await model.type(piece)
                assert (await anext(watching)).text == piece
        assert reads == []


async def test_a_gate_is_watched_until_it_ends():
    office = Office()
    async with Orchestrator(Agent("coder", tools=[office.latest])) as app:
        gate = await app.open(user=ANN)
        watcher = asyncio.create_task(watched(app, gate.run_id))
        await gate.call(office.latest.name, {"meter_code": "m"})
        await gate.finish()
        assert [update.type for update in await watcher] == ["tool_started", "tool_finished"]


async def test_a_wrong_run_or_cursor_is_refused():
    async with Orchestrator(scripted("clerk", ["Hello."])) as app:
        run = await app.run("Hello")
        with pytest.raises(NotFound):
            await watched(app, "another")
        for cursor in "", "x", "-1", "999", "9" * 5000, "3-g1.text.1", 3, "3\n":
            with pytest.raises(BadRequest, match="cursor"):
                await watched(app, run.id, cursor)
