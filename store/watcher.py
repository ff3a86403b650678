"""One watcher for all who wait on a store, so that a waiter costs nothing while its stream stands still."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextvars import Context
from functools import partial
from typing import Any

from counterfoil.store.batching import Batcher, own_copy
from counterfoil.store.database import Database
from counterfoil.store.errors import StoreError
from counterfoil.store.records import EMPTY, Head

FALLBACK_SECONDS = 2.0
"""How often to look without a hint. An older release sends none, and a writer can die before it does."""
STREAMS_PER_QUERY = 2_000
MAX_UNREAD_NAMES = 100_000


class Subscription:
    """What has changed under a prefix since its reader last asked. None stands for "anything"."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: set[str] | None = None
        self._ready = asyncio.Event()
        self._ready.set()

    def add(self, names: Collection[str] | None) -> None:
        if names is None or self._names is None or len(self._names) > MAX_UNREAD_NAMES:
            self._names = None
        else:
            self._names.update(name for name in names if name.startswith(self._prefix))
        if self._names is None or self._names:
            self._ready.set()

    async def take(self) -> set[str] | None:
        await self._ready.wait()
        self._ready.clear()
        names, self._names = self._names, set()
        return names


class Watcher:
    """The database gives hints of which streams have changed. Only a head that was read ends a wait."""

    def __init__(self, database: Database, location: str) -> None:
        self._database, self._location = database, location
        self._waiters: dict[str, dict[asyncio.Future[Head], Head]] = {}  # with the head that each knows
        self._subscriptions: list[Subscription] = []
        self._checks = Batcher(self._check, STREAMS_PER_QUERY)
        self._queued: set[str] = set()
        self._listening: asyncio.Task[None] | None = None
        self._closed = False

    async def wait_for_change(
        self, stream: str, known: Head, unless: Collection[asyncio.Future[Any]]
    ) -> Head:
        self._start()
        changed: asyncio.Future[Head] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(stream, {})
        waiters[changed] = known
        self._queue_check(stream)
        give_up = partial(_give_up, changed, known)
        for other in unless:
            other.add_done_callback(give_up)
        try:
            return await changed
        finally:
            for other in unless:
                other.remove_done_callback(give_up)
            del waiters[changed]
            if not waiters:
                del self._waiters[stream]

    async def watch(self, prefix: str) -> AsyncGenerator[set[str] | None, None]:
        self._start()
        self._subscriptions.append(subscription := Subscription(prefix))
        try:
            while not self._closed:
                names = await subscription.take()
                if not self._closed:
                    yield names
            raise self._closed_error()
        finally:
            self._subscriptions.remove(subscription)

    def hint(self, names: Collection[str] | None) -> None:
        """These streams may have changed. None means that any may have."""
        for subscription in self._subscriptions:
            subscription.add(names)
        for name in self._waiters if names is None else names:
            if name in self._waiters:
                self._queue_check(name)

    async def close(self) -> None:
        self._closed = True
        for waiters in self._waiters.values():
            for changed in waiters:
                if not changed.done():
                    changed.set_exception(self._closed_error())
        for subscription in self._subscriptions:
            subscription.add(None)
        await self._checks.cancel()
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])

    def _closed_error(self) -> StoreError:
        return StoreError(f"The store at {self._location} was closed while this call waited for a change.")

    def _start(self) -> None:
        if self._listening is None or self._listening.done():
            self._listening = asyncio.create_task(self._listen(), context=Context())

    async def _listen(self) -> None:
        while self._waiters or self._subscriptions:
            hints = asyncio.create_task(self._database.listen(self.hint))
            try:
                while self._waiters or self._subscriptions:
                    await asyncio.sleep(FALLBACK_SECONDS)
                    self.hint(None)
            finally:
                hints.cancel()
                await asyncio.wait([hints])  # meanwhile a new waiter may come, hence the outer loop

    def _queue_check(self, stream: str) -> None:
        if stream not in self._queued and not self._closed:
            self._queued.add(stream)
            self._checks.submit(stream)

    async def _check(self, streams: list[str]) -> list[None]:
        self._queued.difference_update(streams)
        # Listed before the read: a waiter who comes later may know a newer head than the one that is read.
        waiters = [(name, *waiter) for name in streams for waiter in self._waiters.get(name, {}).items()]
        try:
            heads = await self._database.heads(streams)
        except StoreError as error:
            for _, changed, _ in waiters:
                if not changed.done():
                    changed.set_exception(own_copy(error))
        else:
            for name, changed, known in waiters:
                if (head := heads.get(name, EMPTY)) != known and not changed.done():
                    changed.set_result(head)
        return [None] * len(streams)


def _give_up(changed: asyncio.Future[Head], known: Head, _cause: asyncio.Future[Any]) -> None:
    if not changed.done():
        changed.set_result(known)
