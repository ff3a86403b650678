"""What `Store` asks of SQLite and of PostgreSQL."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Sequence
from typing import Any, Protocol

from counterfoil.store.changes import Call
from counterfoil.store.errors import StoreError
from counterfoil.store.records import EMPTY, Head, Page, Record

Rows = Sequence[Any]  # tuples, or the driver's own kind of row
Chunk = tuple[str, Rows]  # a table's name and some rows: `schema.COLUMNS`, then an event's ordinal
Hint = Callable[[Collection[str] | None], None]  # told which streams have changed, or None if any may have
CHUNK_ROWS = 500
RECORDS_PER_TURN = 10_000


class Database(Protocol):
    id: str
    ordinal: str
    """The column that holds an event's place in the feed."""

    async def open(self, *, create: bool) -> None: ...

    async def close(self) -> None:
        """Also called after an `open` that failed."""

    def disown(self) -> None:
        """Called in a forked child, which must leave the parent's connections and locks as they are."""

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        """Write in one transaction the calls that don't conflict. Never called twice at once."""

    async def read(self, stream: str, after: int, limit: int) -> Page: ...

    async def head(self, stream: str) -> Head: ...

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        """Streams that don't exist are left out."""

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        """The query is written as for SQLite: with `?` for each parameter, and `BLOB` for bytes."""

    async def settled_ordinal(self) -> int:
        """The newest record's place in the feed. No record will ever appear at or below it."""

    async def listen(self, hint: Hint) -> None:
        """Give hints of other handles' appends until cancelled, and None once those can be relied on."""

    async def try_lock(self, key: int) -> bool: ...

    async def unlock(self, key: int) -> None:
        """Takes effect even if it is cancelled."""

    async def scrub(self) -> None: ...

    def dump(self) -> AsyncGenerator[Chunk, None]:
        """Every row, from one snapshot."""

    async def load(self, id: str, chunks: AsyncIterator[Chunk]) -> None:
        """Take on another store's id and rows in one transaction. Never called during a `commit`."""


async def page_of(stream: str, rows: Rows) -> Page:
    """From the stream's row, `(0, seq, seal, hash, state)`, then each `(seq, seq, body, hash, None)`."""
    if not rows:
        return Page([], EMPTY, None, None)
    records: list[Record] = []
    for start in range(1, len(rows), RECORDS_PER_TURN):
        if records:
            await asyncio.sleep(0)  # a long stream must not hold up the event loop
        events = rows[start : start + RECORDS_PER_TURN]
        records += [Record(stream, seq, body, hash) for _, seq, body, hash, _ in events]
    _, seq, seal, hash, state = rows[0]
    return Page(records, Head(seq, hash), seal, state)
