"""Many runs in one process: waited for, recovered, hanging, and stopped by their store or by time."""

import asyncio
import gc
import logging
import sqlite3
import sys
import threading
import time
from contextlib import asynccontextmanager, closing

from benchmarks.memory import megabytes
from benchmarks.stress_cases.harness import case
from counterfoil.agents import Agent, Approval, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.store import Store

IDLE_SECONDS = 6


def clerk(turns, *tools):
    return Agent("clerk", model=ScriptedModel(turns, record=False), tools=tools)


async def never(request):
    await asyncio.Event().wait()


async def in_batches(start, count):
    """What `start` gives for each number. A burst of callers would be a stall of its own."""
    results = []
    for first in range(0, count, 20):
        results += await asyncio.gather(*map(start, range(first, min(first + 20, count))))
    return results


async def submit_all(app, count):
    async def submit(number):
        user = Principal("user:ann", {"pay"}, f"tenant{number % 7}")
        return (await app.submit("Go.", user=user, run_id=f"run{number}")).id

    return await in_batches(submit, count)


async def until_none_is(store, *states):
    """Give the states in the order that runs go through them, or a run may slip between two looks."""
    for state in states:
        while await store.streams("run/", states=[state], limit=1):
            await asyncio.sleep(0.05)


@asynccontextmanager
async def driven_elsewhere(location, keys, count):
    """The ids of runs that another process drives, and that stand still."""
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", __name__, str(location), str(keys), str(count)],
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        await process.stdout.readline()
        yield [f"run{number}" for number in range(count)]
    finally:
        process.kill()
        await process.wait()


async def drive_for_ever(location, keys, count):
    async with Orchestrator(clerk(never), store=location, keys=keys, limits=Limits(max_runs=10**6)) as app:
        await submit_all(app, int(count))
        await until_none_is(await Store(location).open(), "queued")
        print("ready", flush=True)
        await asyncio.Event().wait()


async def measure_idle_waits(trial, location):
    async def own_runs():
        started = time.process_time()
        for _ in range(100):
            await app.run("Go.")
        return time.process_time() - started

    async def start_waiting(number):
        waits.append(asyncio.create_task(app.wait(ids[number])))
        await app.resume(ids[number])  # takes as long as the wait does to fall idle

    keys, waits = trial.folder / "keys", []
    async with (
        driven_elsewhere(location, keys, 200 * trial.factor) as ids,
        Orchestrator(clerk(["Done."]), store=location, keys=keys) as app,
    ):
        await app.run("Go.")
        alone = await own_runs()
        await in_batches(start_waiting, len(ids))
        gc.collect()  # what the set-up left
        started = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        trial.figures["% of a core while idle"] = 100 * (time.process_time() - started) / IDLE_SECONDS
        async with trial.measured():
            trial.figures["CPU of own runs, against no waits"] = await own_runs() / alone
        assert not any(wait.done() for wait in waits)
        for wait in waits:
            wait.cancel()


@case("200 idle waits, beside 100 runs", most_growth=1.5)
async def idle_waits(trial):
    await measure_idle_waits(trial, trial.folder / "runs.db")


@case("200 idle waits on PostgreSQL, beside 100 runs", most_growth=1.5)
async def idle_waits_on_postgres(trial):
    from tests.servers import temporary_postgres

    with temporary_postgres() as server:
        await measure_idle_waits(trial, server.url())


@case("10 writes under way, and waited for, as PostgreSQL restarts")
async def restart_under_writes(trial):
    from tests.servers import temporary_postgres

    count, credits, go_on = 10 * trial.factor, [], asyncio.Event()
    debited = asyncio.Barrier(count + 1)

    @tool(public=True)
    async def transfer() -> None:
        await debited.wait()
        await go_on.wait()
        credits.append(True)

    with temporary_postgres() as server:
        teller, options = clerk([call(transfer), "Done."], transfer), {"store": server.url()}
        options["keys"] = trial.folder / "keys"
        async with Orchestrator(teller, **options) as driving, Orchestrator(teller, **options) as other:
            ids = await submit_all(driving, count)
            await debited.wait()
            waiting = asyncio.gather(*map(other.wait, ids))
            await other.resume(ids[-1])
            async with trial.measured():
                await server.restart()
                await other.resume(ids[-1])  # returns once locks may be taken again
                await asyncio.sleep(1)  # time to take them, if they were free
                go_on.set()
                runs = await waiting
    trial.figures["credits"] = len(credits)
    trial.figures["runs taken over"] = sum(
        event.type == "run.resumed" for run in runs for event in run.events
    )


@case("1,400 runs to recover", most_growth=15)
async def recovery(trial):
    count, db, released = 1_400 * trial.factor, trial.folder / "runs.db", asyncio.Event()
    inside = most_inside = 0
    nearly_all_slots = Limits().max_runs * 9 // 10

    async def answer(request):
        nonlocal inside, most_inside
        inside += 1
        if inside == nearly_all_slots and not released.is_set():
            await asyncio.sleep(1)  # for the last slots to fill
            trial.figures["MB more, with every slot taken"] = megabytes() - megabytes_before
            released.set()
        most_inside = max(most_inside, inside)
        await released.wait()
        inside -= 1
        return "Done."

    async with Orchestrator(clerk(never), store=db, limits=Limits(max_runs=1)) as app:
        await submit_all(app, count)
    async with Orchestrator(clerk(answer), store=db) as app, trial.measured():
        megabytes_before = megabytes()
        runs = await app.recover()
    assert [run.output for run in runs] == ["Done."] * count
    trial.figures["model calls at once"] = most_inside


@case("300 calls of a sync tool that hangs")
async def hanging_tool(trial):
    @tool(public=True, timeout=0.05)
    def stuck() -> None:
        threading.Event().wait()

    @tool(public=True)
    def healthy() -> str:
        return "fine"

    logging.getLogger("counterfoil").setLevel(logging.ERROR)
    agent = clerk([call(stuck), call(healthy), "Done."], stuck, healthy)
    async with Orchestrator(agent, store=trial.folder / "runs.db") as app:
        await app.run("Go.")
        async with trial.measured():
            runs = await in_batches(lambda _: app.run("Go."), 300 * trial.factor)
        trial.figures["threads"] = threading.active_count()
    assert all(run.calls[1].result == "fine" for run in runs)
    trial.figures["answered 503"] = sum(run.calls[0].code == 503 for run in runs)


@case("100 submitted runs, after a long lock has passed")
async def after_a_long_lock(trial):
    db, go_on = trial.folder / "runs.db", asyncio.Event()

    async def answer(request):
        await go_on.wait()
        return "Done."

    logging.getLogger("counterfoil").setLevel(logging.CRITICAL)
    store = Store(db, timeout=0.2)
    async with Orchestrator(clerk(answer), store=store) as app:
        await submit_all(app, 100 * trial.factor)
        await app.runs()
        with closing(sqlite3.connect(db, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            go_on.set()
            await asyncio.sleep(2)
        async with trial.measured():
            await until_none_is(store, "queued", "running")
        trial.figures["completed"] = len(await store.streams("run/", states=["completed"], limit=10**6))


@case("100 approval requests that expire at once", most_growth=15)
async def expired_requests(trial):
    @tool(permission="pay", approval=Approval("approve", expires=3600))
    async def pay() -> None: ...

    store, agent = Store(trial.folder / "runs.db"), clerk([call(pay), "Nobody answered."], pay)
    async with Orchestrator(agent, store=store) as app:
        await submit_all(app, 100 * trial.factor)
        await until_none_is(store, "queued", "running")
    async with Orchestrator(agent, store=store, clock=lambda: time.time() + 3600):
        async with trial.measured():
            await until_none_is(store, "waiting", "queued", "running")
        trial.figures["completed"] = len(await store.streams("run/", states=["completed"], limit=10**6))


if __name__ == "__main__":
    asyncio.run(drive_for_ever(*sys.argv[1:]))
