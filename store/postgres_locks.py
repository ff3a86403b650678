"""Advisory locks that a live process keeps through a restart of the server.

The server forgets a lock when its connection ends. So a holder connects again at once and takes its locks
back, while everyone leaves other locks alone for a time of grace.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from datetime import datetime
from functools import partial

from asyncpg import exceptions

from counterfoil.store.batching import Batcher
from counterfoil.store.errors import StoreError
from counterfoil.store.postgres_pool import RECONNECT_SECONDS, Connection, Pool

GRACE_SECONDS = 5.0
PING_SECONDS = 1.0
KEYS_PER_QUERY = 10_000

_LOCK = "SELECT key FROM unnest($1::int8[]) AS key WHERE pg_try_advisory_lock(key)"
_UNLOCK = "SELECT pg_advisory_unlock(key) FROM unnest($1::int8[]) AS key"
_STARTED = "SELECT pg_postmaster_start_time(), clock_timestamp()"


class AdvisoryLocks:
    def __init__(self, make_pool: Callable[..., Pool]) -> None:
        self.pool = make_pool(size=1, on_connect=self._on_connect)
        self.created_at: datetime | None = None  # by the server's clock, if this handle made the store
        self._requests = Batcher(self._serve, KEYS_PER_QUERY)
        self._held: set[int] = set()
        self._to_retake: set[int] = set()  # those of `_held` that the present connection lacks
        self._connected_before = False
        self._grace_ends = 0.0
        self._keeper: asyncio.Task[None] | None = None

    async def try_lock(self, key: int) -> bool:
        while (won := await self._attempt(key)) is None:
            await asyncio.sleep(min(self._grace_ends - time.monotonic(), RECONNECT_SECONDS))
        return won

    async def _attempt(self, key: int) -> bool | None:
        """None during the grace."""

        def give_back(attempt: asyncio.Future[bool | None]) -> None:
            if not attempt.cancelled() and not attempt.exception() and attempt.result():
                self._requests.submit((key, False))

        attempt = self._requests.submit((key, True))
        try:
            await asyncio.wait([attempt])
        except asyncio.CancelledError:
            attempt.add_done_callback(give_back)
            raise
        return attempt.result()

    async def unlock(self, key: int) -> None:
        if key in self._held:
            await asyncio.wait([self._requests.submit((key, False))])

    async def close(self) -> None:
        await self._requests.drain()
        # The server frees a closed connection's locks only a moment later.
        await self._release(set(self._held))
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        await self.pool.close()

    async def _serve(self, requests: list[tuple[int, bool]]) -> list[bool | StoreError | None]:
        await self._release({key for key, take in requests if not take} & self._held)
        # A session may take its own advisory lock again, so `_held` is what excludes this handle.
        wanted = {key for key, take in requests if take} - self._held
        try:
            taken = await self.pool.run(partial(self._take_new, keys=wanted)) if wanted else set()
        except StoreError as error:
            return [error if take else False for _, take in requests]
        if taken is None:
            return [None] * len(requests)
        answers: list[bool | StoreError | None] = []
        for key, take in requests:
            answers.append(won := take and key in taken)
            if won:
                taken.remove(key)  # of several who asked for one key, the first has it
        return answers

    async def _release(self, keys: set[int]) -> None:
        self._held -= keys
        self._to_retake -= keys
        if keys:
            with suppress(StoreError):  # the locks went with the connection
                await self.pool.run(lambda connection: connection.execute(_UNLOCK, keys), retry=False)

    async def _take_new(self, connection: Connection, keys: set[int]) -> set[int] | None:
        if time.monotonic() < self._grace_ends:
            return None
        taken = await _take(connection, keys)
        self._held |= taken
        return taken

    async def _on_connect(self, connection: Connection) -> None:
        self._to_retake = set(self._held)
        await self._retake(connection)
        [(started, now)] = await connection.fetch(_STARTED)
        if self._connected_before:
            # Others may have lost theirs too. The server's start time shows neither a failover, a pooler's
            # restart, nor the end of a long recovery.
            self._grace_ends = time.monotonic() + GRACE_SECONDS
        elif self.created_at is None or self.created_at < started:
            self._grace_ends = time.monotonic() + GRACE_SECONDS - max(0, (now - started).total_seconds())
        self._connected_before = True
        if self._keeper is None:
            self._keeper = asyncio.create_task(self._keep(), context=Context())

    async def _keep(self) -> None:
        """Notices a lost connection, even a silent one, and makes another."""
        while True:
            if await self.pool.lost_within(PING_SECONDS) or self._held:
                while not await self._ping():
                    await asyncio.sleep(RECONNECT_SECONDS)

    async def _ping(self) -> bool:
        try:
            await self.pool.run(self._retake, retry=False)
        except StoreError:
            return False
        return True

    async def _retake(self, connection: Connection) -> None:
        """What can't be had now is tried again: the server may not yet have seen the old connection end."""
        taken = await _take(connection, set(self._to_retake))
        self._to_retake -= taken


async def _take(connection: Connection, keys: set[int]) -> set[int]:
    try:
        return {key for (key,) in await connection.fetch(_LOCK, keys)}
    except exceptions.OutOfMemoryError:
        await connection.execute(_UNLOCK, keys)  # those taken before the lock table filled up
        raise
