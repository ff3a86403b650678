"""Interrupted calls, and a log that can't be written. Real crashes are in tests/crashes."""

import asyncio
import threading

import pytest

from counterfoil.agents import ToolContext, call, tool
from counterfoil.orchestrator import Conflict, Limits, LogError, Orchestrator
from counterfoil.store import Store, StoreError
from tests.world import ANN, Latch, of_type, reasons, results, scripted

pytestmark = pytest.mark.anyio


def interruptible(keys, latch, **options):
    @tool(permission="write", **options)
    async def write(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        if latch:
            await latch.hold()
        return "written"

    return scripted("clerk", [call(write), "done"], tools=[write])


WRITER = ANN.model_copy(update={"permissions": frozenset({"write"})})


async def interrupt(serve, keys, user=WRITER, **options):
    latch = Latch()
    async with serve(interruptible(keys, latch, **options)) as app:
        await app.submit("hello", user=user, run_id="r")
        await latch.reached.wait()


@pytest.mark.parametrize("kind", ["read_only", "idempotent"])
async def test_a_repeatable_call_is_retried_with_the_same_key(serve, kind):
    keys = []
    await interrupt(serve, keys, **{kind: True})
    clerk = interruptible(keys, None, **{kind: True})
    async with serve(clerk) as app:
        [run] = await app.recover()
        assert await app.recover() == []
    assert (keys, run.unknown, results(clerk)) == (
        ["r:g1-1-1"] * 2,
        [],
        [{"status": "SUCCESS", "result": "written"}],
    )


@pytest.mark.parametrize(
    ("before", "after"), [({}, {}), ({}, {"idempotent": True}), ({"idempotent": True}, {})]
)
async def test_any_other_interrupted_call_has_an_unknown_outcome(serve, before, after):
    keys = []
    await interrupt(serve, keys, **before)
    clerk = interruptible(keys, None, **after)
    async with serve(clerk) as app:
        run = await app.resume("r")
    assert (len(keys), run.status, [unknown.tool for unknown in run.unknown]) == (1, "completed", ["write"])
    assert results(clerk)[0]["message"].startswith("Outcome unknown")


async def test_a_retry_that_is_no_longer_authorized_has_an_unknown_outcome(serve):
    keys = []
    await interrupt(serve, keys, idempotent=True)

    async def nothing(user, wanted):
        return []

    clerk = interruptible(keys, None, idempotent=True)
    async with serve(clerk, permission_source=nothing) as app:
        run = await app.resume("r")
    assert (len(keys), reasons(run), len(run.unknown), results(clerk)[0]["code"]) == (
        1,
        ["permission"],
        1,
        504,
    )


@pytest.mark.parametrize(
    ("options", "starts", "unknown"), [({}, 1, 1), ({"idempotent": True}, 3, 1), ({"read_only": True}, 3, 0)]
)
async def test_a_call_that_times_out(serve, options, starts, unknown):
    keys = []
    clerk = interruptible(keys, Latch(), timeout=0.001, **options)
    async with serve(clerk) as app:
        run = await app.run("hello", user=WRITER)
    assert (len(keys), len(run.unknown), results(clerk)[0]["code"]) == (starts, unknown, 504)


async def test_a_call_cancelled_while_it_waits_for_a_thread_never_starts(serve):
    loop, started, holding, release = asyncio.get_running_loop(), [], asyncio.Event(), threading.Event()

    @tool(public=True)
    def block(n: int) -> None:
        started.append(n)
        loop.call_soon_threadsafe(holding.set)
        release.wait()

    clerk = scripted("clerk", [[call(block, n=1), call(block, n=2)], "done"], tools=[block])
    async with serve(clerk, limits=Limits(max_threads=1)) as app:
        run = await app.submit("hello")
        await holding.wait()
        await app.cancel(run.id)
        release.set()
        run = await app.wait(run.id)
    assert (run.status, started, reasons(run)) == ("cancelled", [1], ["cancelled"])


async def test_a_call_is_checked_after_its_wait_for_a_thread(serve, office):
    from counterfoil.agents import Related

    loop, holding, release = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    @tool(requires=Related("viewer", "order:{n}"))
    def block(n: int) -> None:
        loop.call_soon_threadsafe(holding.set)
        release.wait()

    clerk = scripted("clerk", [[call(block, n=7), call(block, n=8)], "done"], tools=[block])
    async with serve(clerk, limits=Limits(max_threads=1)) as app:
        run = await app.submit("hello", user=ANN)
        await holding.wait()
        await app.relations.delete([("user:ann", "viewer", "order:8")])
        release.set()
        assert reasons(await app.wait(run.id)) == ["relation"]


async def test_a_result_that_arrives_after_a_cancellation_is_still_recorded(serve):
    latch = Latch()
    clerk = interruptible([], latch)
    async with serve(clerk) as app, serve(clerk) as other:
        await app.submit("hello", user=WRITER, run_id="r")
        await latch.reached.wait()
        assert len((await other.cancel("r")).unknown) == 1
        latch.released.set()
        run = await app.wait("r")
    assert (run.status, run.unknown, run.calls[0].result) == ("cancelled", [], "written")


async def test_resuming_a_run_that_has_a_live_driver_leaves_it_alone(serve):
    keys, latch = [], Latch()
    clerk = interruptible(keys, latch, idempotent=True)
    async with serve(clerk) as app, serve(clerk) as other:
        await app.submit("hello", user=WRITER, run_id="r")
        await latch.reached.wait()
        assert ((await other.resume("r")).status, await other.recover()) == ("running", [])
        latch.released.set()
        assert ((await other.wait("r")).status, len(keys)) == ("completed", 1)


async def test_a_driver_whose_lock_was_lost_is_fenced_off(serve, db):
    class Lockless(Store):
        async def try_lock(self, name):
            return await super().try_lock(f"{name} elsewhere")

    keys, latch = [], Latch()
    write = interruptible(keys, None).tools[0]
    frozen = scripted("clerk", [latch.then(call(write)), "from the old driver"], tools=[write])
    async with serve(frozen) as app, serve(interruptible(keys, None), store=Lockless(db)) as other:
        await app.submit("hello", user=WRITER, run_id="r")
        await latch.reached.wait()
        await other.resume("r")
        latch.released.set()
        assert ((await app.wait("r")).output, len(keys)) == ("done", 1)


async def test_a_driver_that_loses_its_run_lets_a_write_finish_and_records_its_result(serve, db):
    class Lockless(Store):
        async def try_lock(self, name):
            return await super().try_lock(f"{name} elsewhere")

    ledger, latch, looking, lost = [], Latch(), asyncio.Event(), asyncio.Event()

    @tool(public=True)
    async def transfer() -> str:
        ledger.append("debit")
        await latch.hold()
        ledger.append("credit")
        return "moved"

    @tool(public=True, read_only=True)
    async def look() -> None:
        if not looking.is_set():
            looking.set()
            try:
                await asyncio.Event().wait()
            finally:
                lost.set()  # a read is interrupted as soon as the driver knows

    clerk = scripted("clerk", [[call(transfer), call(look)], "done"], tools=[transfer, look])
    async with serve(clerk) as app, serve(clerk, store=Lockless(db)) as other:
        await app.submit("hello", run_id="r")
        await asyncio.gather(latch.reached.wait(), looking.wait())
        assert len((await other.resume("r")).unknown) == 1
        await lost.wait()
        latch.released.set()
        run = await app.wait("r")
    assert (ledger, run.unknown, run.calls[0].result) == (["debit", "credit"], [], "moved")


@pytest.mark.parametrize("landed", [False, True])
async def test_an_append_that_fails_means_no_effect_and_a_run_that_can_be_resumed(serve, db, landed):
    class Failing(Store):
        async def append(self, *appends):
            doomed = any(b"call.allowed" in entry.body for entry in appends[0].entries)
            if landed or not doomed:
                await super().append(*appends)
            if doomed:
                raise StoreError("The disk is full.")

    keys = []
    async with serve(interruptible(keys, None), store=Failing(db)) as app:
        with pytest.raises(StoreError, match="Run r has stopped"):
            await app.run("hello", user=WRITER, run_id="r")
    assert keys == []
    async with serve(interruptible(keys, None)) as app:
        run = await app.resume("r")
    assert (run.status, len(keys), len(run.unknown)) == ("completed", 1 - landed, landed)


async def test_another_application_on_the_same_store_leaves_the_run_alone(serve):
    await interrupt(serve, [])
    async with serve(scripted("other", [])) as app:
        assert await app.recover() == []
        with pytest.raises(Conflict, match="clerk"):
            await app.resume("r")
        assert of_type(await app.get("r"), "run.resumed") == []


async def test_the_key_is_made_on_first_use_and_is_never_replaced_in_silence(db):
    key_file = db.with_name("runs.db.keys")
    async with Orchestrator(scripted("clerk", ["done"]), store=db) as app:
        assert not key_file.exists()
        await app.run("hello")
    assert key_file.stat().st_mode & 0o777 == 0o600
    key_file.unlink()
    async with Orchestrator(scripted("clerk", ["done"]), store=db) as app:
        with pytest.raises(LogError, match="Restore it"):
            await app.run("hello")
    assert not key_file.exists()


async def test_a_hosts_key_leaves_no_file_and_another_key_cannot_write(db):
    from counterfoil.credentials import Keys

    async with Orchestrator(scripted("clerk", ["done"]), store=db, keys=Keys.generate()) as app:
        await app.run("hello")
    assert not db.with_name("runs.db.keys").exists()
    async with Orchestrator(scripted("clerk", ["done"]), store=db, keys=Keys.generate()) as app:
        with pytest.raises(LogError, match="keys that wrote this log"):
            await app.run("hello")
