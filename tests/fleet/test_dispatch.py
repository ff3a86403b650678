"""What Temporal is told, what it is never told, and what happens when a signal is lost."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from typer.testing import CliRunner

from counterfoil.agents import Approval, ToolContext, call, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Conflict, cli
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import session_stream
from counterfoil.store import Store, StoreError
from tests.fleet.servers import until, working
from tests.orchestrator.test_sessions import echo
from tests.world import ANN, APPROVE, BOSS, Latch, of_type, reaches, reasons, scripted

pytestmark = [pytest.mark.anyio, pytest.mark.long]


async def paused(app):
    return of_type(await app.get("r"), "run.paused")


def lose_signals(app, monkeypatch):
    """As if the process died after each append."""

    async def lost(state):
        return True

    monkeypatch.setattr(app._owner, "wake", lost)


def fences(run):
    return [event.fence for event in run.events if event.type in ("run.started", "run.resumed")]


def refunds(office, count):
    return scripted(
        "clerk", [call(office.refund, order_id=7, amount=500)] * count + ["done"], tools=office.tools
    )


def workflow(app, line):
    return app._owner.client.get_workflow_handle(f"{app._owner.task_queue}/{line}")


async def test_temporal_holds_ids_and_nothing_that_anyone_said(connect, db, caplog):
    faults = [StoreError("private-error")]

    class Failing(Store):
        async def append(self, *appends):
            if faults and any(b"call.allowed" in entry.body for entry in appends[0].entries):
                raise faults.pop()
            await super().append(*appends)

    @tool(public=True)
    def private_tool(text: str, ctx: ToolContext) -> str:
        tokens.append(ctx.token("private-audience"))
        return "private-result"

    tokens, user = [], Principal("user:private", {"private:permission"}, tenant="private-tenant")
    turns = [call(private_tool, text="private-argument"), "private-answer"]
    clerk = scripted("private_agent", turns, tools=[private_tool])
    async with connect(clerk, store=Failing(db)) as app, working(app):
        run = await app.run("private-prompt", user=user, session="private-chat", context="private-context")
        handle = workflow(app, session_stream(user, "private-chat"))
        await handle.result()
        events = (await handle.fetch_history()).events
        descriptions = [(await each.describe()).raw_description for each in (handle, workflow(app, "sweep"))]
    held = b"".join(message.SerializeToString() for message in (*events, *descriptions))
    assert run.output == "private-answer" and "private-error" in caplog.text
    assert f"Run {run.id} has stopped".encode() in held, "the failure itself is there"
    assert b"private" not in held and tokens[0][:40].encode() not in held


async def test_a_run_goes_on_though_temporal_was_never_told(connect, office, db, monkeypatch):
    """It was submitted by a process that died, approved by the command, or nobody answered in time."""

    @tool(public=True, approval=Approval(APPROVE, expires=2))
    def hurry() -> None: ...

    team = (
        refunds(office, 1),
        scripted("hasty", [call(hurry), "too late"], tools=[hurry]),
        scripted("echo", echo),
    )
    async with (
        connect(*team, clock=time.time) as app,
        connect(*team, clock=time.time) as other,
        working(other, max_runs=1),  # which a waiting run must not hold
    ):
        expiring = await app.run("hello", user=ANN, agent="hasty")
        approved = await app.run("hello", user=ANN)
        assert (expiring.status, approved.status) == ("waiting", "waiting")
        lose_signals(app, monkeypatch)
        orphan = await app.submit("hello", agent="echo")
        words = ["approve", approved.id, "g1-1-1", "--by", BOSS.id, "--permission", APPROVE, "--db", str(db)]
        assert (await asyncio.to_thread(CliRunner().invoke, cli.app, words)).exit_code == 0
        runs = [await reaches(app, run.id, "completed") for run in (orphan, approved, expiring)]
    assert [(run.output, reasons(run)) for run in runs] == [
        ("hello", []),
        ("done", []),
        ("too late", ["approval_expired"]),
    ]
    assert office.ran == [("refund", 7, 500)]


async def test_a_session_goes_in_the_logs_order_and_each_run_has_its_own_turn(connect, monkeypatch):
    prompts = "abcdefghijklmnop"  # more than one workflow's history takes
    async with connect(scripted("clerk", echo)) as app:
        with monkeypatch.context() as patch:
            lose_signals(app, patch)
            runs = [await app.submit(text, user=ANN, session="s") for text in prompts[:-1]]
        runs.append(await app.submit(prompts[-1], user=ANN, session="s"))
        async with working(app):
            runs = [await reaches(app, run.id, "completed") for run in runs]
            [first, *_] = (await workflow(app, session_stream(ANN, "s")).fetch_history()).events
    assert runs[-1].output == " ".join(prompts)
    numbers = [number for run in runs for number, _ in fences(run)]
    assert len(numbers) == len(prompts) and numbers == sorted(set(numbers))
    assert first.workflow_execution_started_event_attributes.continued_execution_run_id


async def test_fences_rise_across_workflows_and_modes_whatever_temporals_clock_says(connect, office):
    async def step(app):
        await app.approve("r", (await app.get("r")).pending[0].id, by=BOSS)
        return await app.resume("r")

    clerk, far_ahead = refunds(office, 4), (int(time.time() + 86400) * 1000, 0)
    async with connect(clerk, temporal=None) as embedded, connect(clerk) as app:
        await embedded.run("hello", user=ANN, run_id="r")
        async with working(app):
            await step(app)
            await workflow(app, "run/r").result()
        await step(embedded)
        owner = embedded._owner
        await embedded.approve("r", "g1-3-1", by=BOSS)
        await owner.drivers.start(
            await owner.services.write_access(), await Journal.load(owner.log, "r"), far_ahead
        ).task
        async with working(app):
            run = await step(app)
    assert (run.output, len(office.ran)) == ("done", 4)
    assert fences(run) == sorted(set(fences(run))) and fences(run)[3] == far_ahead
    assert [attempt > 0 for _, attempt in fences(run)] == [False, True, False, False, True]


async def test_a_worker_leaves_a_live_embedded_driver_alone_and_follows_a_dead_one(connect, caplog):
    latch = Latch()

    async def passed_over():
        return "is being driven by an orchestrator without temporal=" in caplog.text

    async with connect(scripted("clerk", ["from the worker"])) as app, AsyncExitStack() as later:
        async with connect(scripted("clerk", [latch.then("embedded")]), temporal=None) as embedded:
            await embedded.submit("hello", run_id="r")
            await latch.reached.wait()
            await later.enter_async_context(working(app))
            await until(passed_over)
            assert of_type(await app.get("r"), "run.resumed") == []
        assert (await reaches(app, "r", "completed")).output == "from the worker"


@pytest.mark.parametrize("moment", ["queued", "running"])
async def test_a_run_whose_caller_went_away_stands_still_until_it_is_recovered(connect, moment):
    latch = Latch()
    async with connect(scripted("clerk", [latch.then("done")])) as app, AsyncExitStack() as later:
        caller = asyncio.create_task(app.run("hello", run_id="r"))
        await until(app.runs)
        if moment == "running":
            await later.enter_async_context(working(app))
            await latch.reached.wait()
        caller.cancel()
        await until(lambda: paused(app))
        if moment == "queued":
            await later.enter_async_context(working(app))
        await workflow(app, "run/r").result()
        assert ((await app.get("r")).status, latch.reached.is_set()) == ("queued", moment == "running")
        latch.released.set()
        assert [run.output for run in await app.recover()] == ["done"]
        assert await app.recover() == []


async def test_a_driver_that_read_a_run_just_before_its_caller_left_does_not_start_it(connect):
    clerk = scripted("clerk", ["done"])
    async with connect(clerk) as app, connect(clerk, temporal=None) as driving:
        caller = asyncio.create_task(app.run("hello", run_id="r"))
        await until(app.runs)
        owner = driving._owner
        stale = await Journal.load(owner.log, "r")
        caller.cancel()
        await until(lambda: paused(app))
        await owner.drivers.start(await owner.services.write_access(), stale, (1, 1)).task
        assert ((await app.get("r")).status, clerk.model.requests) == ("queued", [])


async def test_closing_an_orchestrator_leaves_its_runs_to_the_workers(connect):
    async with connect(scripted("clerk", ["done"])) as app:
        caller = asyncio.create_task(app.run("hello", run_id="r"))
        await until(app.runs)
    with pytest.raises(Conflict, match="closing"):
        await caller
    async with app, working(app):
        assert (await reaches(app, "r", "completed")).output == "done"
