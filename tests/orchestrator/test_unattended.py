"""What goes on with nobody's help: runs that the store had stopped, and requests that have expired."""

import asyncio
import logging
import sqlite3
from contextlib import closing, suppress

import pytest

from counterfoil.agents import ToolContext, call, tool
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.store import Store, StoreError
from tests.world import ANN, BOSS, Latch, reaches, reasons, results, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def stopped():
    """Set when the operator is told of an error."""
    event, handler, logger = asyncio.Event(), logging.Handler(logging.ERROR), logging.getLogger("counterfoil")
    handler.emit = lambda record: event.set()
    logger.addHandler(handler)
    yield event
    logger.removeHandler(handler)


def locked(db):
    other = sqlite3.connect(db, isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    return closing(other)


def payer(latch, paid):
    @tool(public=True)
    async def pay() -> str:
        await latch.hold()
        paid.append(True)
        return "paid"

    return scripted("clerk", [call(pay), "done"], tools=[pay])


async def run_through_a_lock(app, db, latch, stopped):
    """The database is locked from when the latch opens until the run has stopped."""
    await app.submit("hello", run_id="r")
    await latch.reached.wait()
    with locked(db):
        latch.released.set()
        await stopped.wait()
    return await reaches(app, "r", "completed")


async def test_a_submitted_run_goes_on_after_a_long_lock_with_the_result_it_had_in_hand(serve, db, stopped):
    latch, paid = Latch(), []
    clerk = payer(latch, paid)
    async with serve(clerk, store=Store(db, timeout=0.05)) as app, asyncio.timeout(10):
        run = await run_through_a_lock(app, db, latch, stopped)
    assert (paid, run.unknown, results(clerk)[0]["result"]) == ([True], [], "paid")


async def test_a_result_that_comes_while_its_run_rests_after_a_long_lock_is_kept(serve, db, stopped):
    latch, reads = Latch(), []

    @tool(public=True, read_only=True)
    async def slow(ctx: ToolContext) -> str:
        reads.append(True)
        await latch.hold()
        ctx.token("orders")  # which the driver then fails to log
        with suppress(asyncio.CancelledError):
            await stopped.wait()
        await stopped.wait()
        return "late"

    clerk = scripted("clerk", [call(slow), "done"], tools=[slow])
    options = {"store": Store(db, timeout=0.05), "limits": Limits(host_seconds=0.05)}
    async with serve(clerk, **options) as app, asyncio.timeout(10):
        run = await run_through_a_lock(app, db, latch, stopped)
    assert (run.calls[0].result, reads) == ("late", [True])


async def test_a_waiter_is_told_while_the_store_fails_and_gets_the_answer_afterwards(serve, db):
    latch = Latch()
    async with serve(payer(latch, []), store=Store(db, timeout=0.05)) as app:
        await app.submit("hello", run_id="r")
        await latch.reached.wait()
        with locked(db):
            latch.released.set()
            for _ in range(2):
                with pytest.raises(StoreError, match="It will go on"):
                    await app.wait("r")
        assert (await app.wait("r")).output == "done"


async def test_both_runs_of_a_session_go_on_after_the_first_has_met_a_long_lock(serve, db, stopped):
    latch = Latch()
    clerk = scripted("clerk", latch.then("done"))
    async with serve(clerk, store=Store(db, timeout=0.05)) as app, asyncio.timeout(10):
        for name in "first", "second":
            await app.submit("hello", user=ANN, session="s", run_id=name)
        await latch.reached.wait()
        with locked(db):
            latch.released.set()
            await stopped.wait()
        assert (await reaches(app, "second", "completed")).output == "done"


async def test_recovery_says_at_once_that_the_store_fails_though_runs_still_queue(serve, db):
    options = {"limits": Limits(max_runs=1), "replays": False}
    async with serve(scripted("clerk", lambda request: Latch().hold()), **options) as app:
        ids = [(await app.submit("hello")).id for _ in range(55)]
    latch = Latch()
    clerk = scripted("clerk", latch.then("done"))
    async with serve(clerk, store=Store(db, timeout=0.05), **options) as app, asyncio.timeout(20):
        recovering = asyncio.create_task(app.recover())
        await latch.reached.wait()
        with locked(db), pytest.raises(StoreError, match="It will go on"):
            latch.released.set()
            await recovering
        await reaches(app, ids[-1], "completed")


@pytest.fixture
def quick_rounds(monkeypatch):
    monkeypatch.setattr("counterfoil.orchestrator.runtime.expiries.ROUND_SECONDS", 0.01)


def refunder(office, name="clerk"):
    return scripted(
        name, [call(office.refund, order_id=7, amount=500), "Nobody answered."], tools=office.tools
    )


async def test_a_request_expires_in_a_process_other_than_the_one_that_parked_it(serve, office, clock):
    async with serve(refunder(office)) as app:
        run = await app.run("hello", user=ANN)
    async with serve(refunder(office)) as app, asyncio.timeout(10):
        clock.advance(days=3)
        run = await reaches(app, run.id, "completed")
    assert (run.output, reasons(run), office.ran) == ("Nobody answered.", ["approval_expired"], [])


async def test_only_the_request_whose_time_has_come_expires(serve, office, clock, quick_rounds):
    async with serve(refunder(office)) as app, asyncio.timeout(10):
        early, approved = [await app.run("hello", user=ANN) for _ in range(2)]
        await app.approve(approved.id, approved.pending[0].id, by=BOSS)
        clock.advance(days=1)
        late = await app.run("hello", user=ANN)
        clock.advance(days=2)
        await reaches(app, early.id, "completed")
        assert (await app.get(late.id)).status == "waiting"
        clock.advance(days=1)
        await reaches(app, late.id, "completed")
        assert ((await app.get(approved.id)).status, office.ran) == ("queued", [])


async def test_a_reader_another_application_and_a_command_leave_an_expired_run_alone(
    serve, office, clock, db, quick_rounds, monkeypatch
):
    from counterfoil.orchestrator.cli import sources
    from counterfoil.orchestrator.cli.options import Place

    async with serve(refunder(office)) as app:
        run = await app.run("hello", user=ANN)
    clock.advance(days=3)
    monkeypatch.setattr(
        sources, "import_app", lambda _: Orchestrator(refunder(office), store=db, clock=clock)
    )
    async with (
        Orchestrator(refunder(office), store=Store(db, read_only=True), clock=clock),
        Orchestrator(store=db, clock=clock),
        sources.application(Place(None, app="shop:app"), write=True),
        serve(refunder(office, "other")) as other,
    ):
        for _ in range(2):  # each takes a round, in which the others have had one too
            witness = await other.run("hello", user=ANN)
            clock.advance(days=3)
            await reaches(other, witness.id, "completed")
        assert len((await other.get(run.id)).events) == len(run.events)
