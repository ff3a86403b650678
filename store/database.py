"""What `Store` asks of SQLite and of PostgreSQL."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Protocol

from counterfoil.store.changes import Call
from counterfoil.store.errors import StoreError
from counterfoil.store.records import Head, Page

Rows = Sequence[Any]  # tuples, or the driver's own kind of row
Chunk = tuple[str, Rows]  # a table's name and some of its rows, with columns as in `schema.COLUMNS`
CHUNK_ROWS = 500


class Database(Protocol):
    id: str
    dialect: str

    async def open(self, *, create: bool) -> None: ...

    async def close(self) -> None:
        """Also called after an `open` that failed."""

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        """Write in one transaction the calls that don't conflict. Never called twice at once."""

    async def read(self, stream: str, after: int) -> Page: ...

    async def head(self, stream: str) -> Head: ...

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        """Streams that don't exist are left out."""

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows: ...

    async def try_lock(self, key: int) -> bool: ...

    async def unlock(self, key: int) -> None:
        """Takes effect even if it is cancelled."""

    async def scrub(self) -> None: ...

    def dump(self) -> AsyncGenerator[Chunk, None]:
        """Every row, from one snapshot."""

    async def load(self, id: str, chunks: AsyncIterator[Chunk]) -> None:
        """Take on another store's id and rows in one transaction. Never called during a `commit`."""
