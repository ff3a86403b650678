"""Tells other processes which streams have changed, with NOTIFY, and hears from them, with LISTEN.

A transaction that notifies holds a lock on the whole server until its commit is on disk, so appends that
notified would commit one at a time. Notices therefore follow in a transaction of their own, which writes
nothing and so doesn't wait for the disk.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256

from counterfoil.store.batching import Batcher
from counterfoil.store.database import Hint
from counterfoil.store.errors import StoreError
from counterfoil.store.postgres_pool import RECONNECT_SECONDS, Connection, Pool

PAUSE_SECONDS = 0.02
"""The least time between two rounds of notices, so that a busy writer sends few."""
PING_SECONDS = 5
MAX_PAYLOAD_BYTES = 7_900  # PostgreSQL takes less than 8,000
NAMES_PER_ROUND = 10_000

_NOTIFY = "SELECT pg_notify($1, payload) FROM unnest($2::text[]) AS payload"


class Notices:
    def __init__(self, senders: Pool, listener: Pool, store_id: Callable[[], str]) -> None:
        self._senders, self._listener, self._store_id = senders, listener, store_id
        self._rounds = Batcher(self._send, NAMES_PER_ROUND)

    @property
    def _channel(self) -> str:
        """Channels belong to the database, which can hold a store in each schema."""
        return f"counterfoil_{sha256(self._store_id().encode()).hexdigest()[:32]}"

    def announce(self, names: list[str]) -> None:
        self._rounds.submit(names, len(names))

    async def drain(self) -> None:
        await self._rounds.drain()

    async def _send(self, groups: list[list[str]]) -> list[None]:
        payloads = list(_payloads({name for names in groups for name in names}))
        with suppress(StoreError):  # listeners also look without being told
            await self._senders.run(lambda db: db.execute(_NOTIFY, self._channel, payloads), retry=False)
        await asyncio.sleep(PAUSE_SECONDS)
        return [None] * len(groups)

    async def listen(self, hint: Hint) -> None:
        while True:
            with suppress(StoreError):
                async with self._listener.connection() as connection:
                    try:
                        await self._listen_until_lost(connection, hint)
                    finally:
                        self._listener.cut(connection)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _listen_until_lost(self, connection: Connection, hint: Hint) -> None:
        await connection.add_listener(self._channel, lambda *notice: hint(_names(notice[-1])))
        hint(None)  # for what changed while nobody listened
        while not await self._listener.lost_within(PING_SECONDS):
            await connection.execute("SELECT 1", timeout=PING_SECONDS)


def _payloads(names: Iterable[str]) -> Iterator[str]:
    """JSON lists of the names, each short enough to send."""
    items: list[str] = []
    size = 0
    for item in map(json.dumps, names):
        if size + len(item) > MAX_PAYLOAD_BYTES:
            yield f"[{','.join(items)}]"
            items, size = [], 0
        items.append(item)
        size += len(item) + 1
    yield f"[{','.join(items)}]"


def _names(payload: str) -> list[str] | None:
    try:
        return [str(name) for name in json.loads(payload)]
    except (ValueError, TypeError):
        return None  # not a notice of ours
