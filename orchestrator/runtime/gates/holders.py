"""Who holds a gate's call, and whether that process still lives."""

import asyncio
import itertools
import secrets

from counterfoil import store as db

_LOCKS = "holder/"
TURN_SECONDS = 0.005


class Holders:
    """A process has one lock for as long as it is open, so a call costs none of its own."""

    def __init__(self, store: db.Store) -> None:
        self._store, self._process = store, secrets.token_hex(6)
        self._numbers = itertools.count(1)
        self._lock: db.Lock | None = None
        self._taking = asyncio.Lock()
        self._closed = False

    async def announce(self) -> None:
        """Before this process holds any call."""
        async with self._taking:
            while self._lock is None and not self._closed:
                self._lock = await self._store.try_lock(_LOCKS + self._process)

    def new(self) -> str:
        return f"{self._process}/{next(self._numbers)}"

    def is_here(self, holder: str) -> bool:
        return holder.partition("/")[0] == self._process

    async def has_died(self, holder: str) -> bool:
        """Of a holder in another process."""
        name = _LOCKS + holder.partition("/")[0]
        # One asker at a time, in any process: to a second, the first one's try would look like the holder.
        while (turn := await self._store.try_lock(name + "/asking")) is None:
            await asyncio.sleep(TURN_SECONDS)
        try:
            if lock := await self._store.try_lock(name):
                await lock.release()
            return lock is not None
        finally:
            await turn.release()

    async def close(self) -> None:
        self._closed = True
        async with self._taking:
            if self._lock:
                await self._lock.release()
