"""Waiting for runs that another process drives costs nothing while they stand still."""

import asyncio
from collections import Counter

import pytest

from counterfoil.orchestrator.runtime import run_locks
from counterfoil.store import Store
from tests.world import Latch, scripted

pytestmark = pytest.mark.anyio


async def test_idle_waiters_read_nothing_and_share_one_round_of_the_locks(serve, db, monkeypatch):
    monkeypatch.setattr(run_locks, "ROUND_SECONDS", 0.02)
    monkeypatch.setattr(run_locks, "LOCKS_PER_ROUND", 2)
    tries, reads, three_rounds = Counter(), Counter(), asyncio.Event()

    class Counting(Store):
        async def try_lock(self, name):
            tries[name] += 1
            if len(tries) == 4 and min(tries.values()) == 5 + 3:
                three_rounds.set()
            return await super().try_lock(name)

        async def read(self, stream, *arguments, **options):
            reads[stream] += 1
            return await super().read(stream, *arguments, **options)

    latches = [Latch() for _ in range(4)]
    clerk = scripted("clerk", lambda request: latches[int(request.messages[0].content)].then("done")(request))
    async with serve(clerk) as app, serve(clerk, store=Counting(db)) as other:
        runs = [await app.submit(str(number)) for number in range(4)]
        for latch in latches:
            await latch.reached.wait()
        waiting = asyncio.gather(*(other.wait(run.id) for run in runs * 5))
        await three_rounds.wait()
        assert [reads[f"run/{run.id}"] for run in runs] == [5] * 4, "once by each waiter, as it began"
        for latch in latches:
            latch.released.set()
        assert {run.output for run in await waiting} == {"done"}


async def test_a_waiter_takes_over_when_the_lock_is_freed_though_nothing_is_appended(serve, db):
    latch, tried = Latch(), asyncio.Event()

    class Noting(Store):
        async def try_lock(self, name):
            lock = await super().try_lock(name)
            tried.set()
            return lock

    async with serve(scripted("clerk", [latch.then("never")])) as app:
        await app.submit("hello", run_id="r")
        await latch.reached.wait()
    async with serve(scripted("clerk", ["done"]), store=Noting(db)) as app, Store(db) as dying:
        await dying.try_lock("r")
        waiting = asyncio.create_task(app.wait("r"))
        await tried.wait()
        await dying.close()
        async with asyncio.timeout(10):
            assert (await waiting).output == "done"
