"""The store on PostgreSQL: one connection commits, one holds the locks, one listens, and a few read."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import lru_cache, partial
from itertools import count

from counterfoil.store import postgres_ordinals, postgres_url, schema
from counterfoil.store.batching import Batcher
from counterfoil.store.changes import Call, names_in
from counterfoil.store.database import CHUNK_ROWS, Chunk, Hint, Rows, page_of
from counterfoil.store.errors import StoreError
from counterfoil.store.locks import lock_key
from counterfoil.store.postgres_commit import Commit, unknown
from counterfoil.store.postgres_locks import AdvisoryLocks
from counterfoil.store.postgres_notices import Notices
from counterfoil.store.postgres_pool import Connection, Lost, Pool
from counterfoil.store.records import EMPTY, Head, Page

READERS = 4
BATCH_ITEMS = 10_000

# One statement, hence one snapshot. The stream's own row comes first.
_READ = """
WITH s AS (SELECT * FROM counterfoil_streams WHERE name = ?)
SELECT 0, seq, seal, hash, state FROM s
UNION ALL
(SELECT seq, seq, body, hash, NULL FROM counterfoil_events WHERE stream = (SELECT id FROM s) AND seq > ?
 ORDER BY seq LIMIT ?)
ORDER BY 1
"""
_HEADS = "SELECT name, seq, hash FROM counterfoil_streams WHERE name = ANY(?)"


@lru_cache(maxsize=256)
def _translated(query: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query).replace(" AS BLOB)", " AS BYTEA)")


class PostgreSQL:
    ordinal = "ordinal"

    def __init__(self, url: str, location: str, *, read_only: bool, timeout: float) -> None:
        self.id = ""
        self._location, self._read_only = location, read_only
        server = postgres_url.parse(url, location)
        pool = partial(Pool, server, location, read_only=read_only, timeout=timeout)
        self._readers, self._writer, self._listener = pool(size=READERS), pool(size=1), pool(size=1)
        self._locks = AdvisoryLocks(pool)
        self._notices = Notices(self._readers, self._listener, lambda: self.id)
        self._heads = Batcher(self._serve_heads, BATCH_ITEMS)

    async def open(self, *, create: bool) -> None:
        await self._readers.check()
        async with self._readers.connection() as connection:
            if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"{self._location} can't hold all text. Create it with ENCODING 'UTF8'.")
            await self._migrate(connection, create)
            if not self._read_only:
                await postgres_ordinals.add_if_missing(connection)
            self.id = schema.only_id(
                await connection.fetch("SELECT id FROM counterfoil_store"), self._location
            )

    async def _migrate(self, connection: Connection, create: bool) -> None:
        needed = partial(schema.needs_migration, location=self._location, read_only=self._read_only)
        while needed(revision := await _revision(connection), create=create):
            statements = await asyncio.to_thread(schema.migration, "postgresql", revision)
            async with connection.transaction():
                await connection.execute("SELECT pg_advisory_xact_lock($1)", lock_key("", "migration"))
                if await _revision(connection) != revision:
                    continue  # another process was first
                await connection.execute(";".join(statements))
                if revision is None:
                    await connection.execute(
                        "INSERT INTO counterfoil_store VALUES ($1)", secrets.token_hex(16)
                    )
                    self._locks.created_at = await connection.fetchval("SELECT now()")

    async def close(self) -> None:
        await self._heads.drain()
        await self._notices.drain()
        await self._locks.close()
        for pool in self._readers, self._writer, self._listener:
            await pool.close()

    def disown(self) -> None:
        for pool in self._readers, self._writer, self._listener, self._locks.pool:
            pool.disown()

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        commit = Commit(calls, self._location)
        try:
            outcomes = await self._writer.run(commit.attempt)
        except Lost as error:
            if commit.in_doubt:
                raise unknown(self._location) from error
            raise
        self._notices.announce(names_in(calls))
        return outcomes

    async def settled_ordinal(self) -> int:
        return await postgres_ordinals.settled(self._readers, self._location)

    async def listen(self, hint: Hint) -> None:
        await self._notices.listen(hint)

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        return await self._readers.run(lambda connection: connection.fetch(_translated(query), *parameters))

    async def read(self, stream: str, after: int, limit: int) -> Page:
        return await page_of(stream, await self.fetch(_READ, (stream, after, limit)))

    async def head(self, stream: str) -> Head:
        return await self._heads.submit(stream)

    async def _serve_heads(self, streams: list[str]) -> list[Head]:
        heads = await self.heads(list(set(streams)))
        return [heads.get(stream, EMPTY) for stream in streams]

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        return {name: Head(seq, hash) for name, seq, hash in await self.fetch(_HEADS, [streams])}

    async def try_lock(self, key: int) -> bool:
        return await self._locks.try_lock(key)

    async def unlock(self, key: int) -> None:
        await self._locks.unlock(key)

    async def scrub(self) -> None:
        warnings: list[object] = []

        def note(_: object, message: object) -> None:
            warnings.append(message)

        async with self._writer.connection() as connection:
            # VACUUM succeeds even where it skips a table that the role doesn't own. It only warns.
            connection.add_log_listener(note)
            try:
                await connection.execute(f"VACUUM {', '.join(schema.COLUMNS)}")
            finally:
                connection.remove_log_listener(note)
        if warnings:
            raise StoreError(
                f"{self._location} was not scrubbed, so deleted bytes remain in its tables. Scrub it as the "
                f"role that owns the counterfoil_ tables, or the database. (PostgreSQL: {warnings[0]})"
            )

    async def dump(self) -> AsyncGenerator[Chunk, None]:
        async with (
            self._readers.connection() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            ordinal = "ordinal" if await postgres_ordinals.exist(connection) else postgres_ordinals.BY_STREAM
            for table, columns in _columns_with(ordinal).items():
                cursor = await connection.cursor(f"SELECT {columns} FROM {table}")
                while rows := await cursor.fetch(CHUNK_ROWS):
                    yield table, rows

    async def load(self, id: str, chunks: AsyncIterator[Chunk]) -> None:
        async with self._writer.connection() as connection, connection.transaction():
            await connection.execute("LOCK counterfoil_streams IN EXCLUSIVE MODE")
            if await connection.fetch("SELECT 1 FROM counterfoil_streams LIMIT 1"):
                raise schema.not_empty(self._location)
            await connection.execute("UPDATE counterfoil_store SET id = $1", id)
            async for table, rows in chunks:
                await connection.copy_records_to_table(
                    table, records=rows, columns=_columns_with("ordinal")[table].split(", ")
                )
            await connection.execute(
                "SELECT setval('counterfoil_streams_id_seq', max(id)) FROM counterfoil_streams;"
                f"{postgres_ordinals.CONTINUE}; ANALYZE {', '.join(schema.COLUMNS)}"
            )
        self.id = id


def _columns_with(ordinal: str) -> dict[str, str]:
    return schema.COLUMNS | {"counterfoil_events": f"{schema.COLUMNS['counterfoil_events']}, {ordinal}"}


async def _revision(connection: Connection) -> str | None:
    exists = "SELECT 1 FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid)"
    if not await connection.fetch(exists, schema.VERSION_TABLE):
        return None
    revision: str | None = await connection.fetchval(f"SELECT version_num FROM {schema.VERSION_TABLE}")
    return revision
