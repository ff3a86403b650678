"""Finding out that a run's driver has gone. A process that dies appends nothing: only its lock shows it."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from counterfoil import store as db
from counterfoil.orchestrator.runtime.dispatch import Dispatcher

ROUND_SECONDS = 0.25
LOCKS_PER_ROUND = 25
MOST_TRIED_AT_ONCE = 50
"""A free lock is held for a moment, and PostgreSQL has room for only so many."""


class RunLocks:
    """One task tries the locks of all the runs that are waited for, at a rate that doesn't grow with them."""

    def __init__(self, dispatcher: Dispatcher[Any]) -> None:
        self._dispatcher, self._store = dispatcher, dispatcher.log.store
        self._waiters: OrderedDict[str, list[asyncio.Future[None]]] = OrderedDict()
        self._trying = asyncio.Semaphore(MOST_TRIED_AT_ONCE)
        self._watching: asyncio.Task[None] | None = None

    async def is_free(self, run_id: str) -> bool:
        async with self._trying:
            lock = await self._store.try_lock(run_id)
            if lock:
                await lock.release()
        return lock is not None

    @contextmanager
    def when_free(self, run_id: str) -> Iterator["asyncio.Future[None]"]:
        """A future that is done once the run's lock has been seen free."""
        freed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(run_id, [])
        waiters.append(freed)
        self._watching = self._watching or self._dispatcher.spawn_watch(self._watch())
        try:
            yield freed
        finally:
            waiters.remove(freed)
            if not waiters:
                del self._waiters[run_id]

    async def _watch(self) -> None:
        found_free = False
        while self._waiters:
            if not found_free:  # one free lock may be the first of a dead process's many
                await asyncio.sleep(ROUND_SECONDS)
            batch = list(islice(self._waiters, LOCKS_PER_ROUND))
            for run_id in batch:
                self._waiters.move_to_end(run_id)
            found_free = any(await asyncio.gather(*map(self._tell_if_free, batch)))
        self._watching = None

    async def _tell_if_free(self, run_id: str) -> bool:
        with suppress(db.StoreError):  # the waiters hear of it from the store
            if await self.is_free(run_id):
                for freed in self._waiters.get(run_id, ()):
                    if not freed.done():
                        freed.set_result(None)
                return True
        return False
