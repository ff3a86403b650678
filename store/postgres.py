"""The store on PostgreSQL: one connection commits, one holds the locks, and a few read."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from asyncpg import exceptions

from counterfoil.store import schema
from counterfoil.store.batching import Batcher
from counterfoil.store.changes import Call
from counterfoil.store.database import CHUNK_ROWS, Chunk, Rows
from counterfoil.store.errors import StoreError
from counterfoil.store.locks import lock_key
from counterfoil.store.postgres_commit import Commit, unknown
from counterfoil.store.postgres_pool import Connection, Lost, Pool
from counterfoil.store.records import EMPTY, Head, Page, Record

READERS = 4
BATCH_ITEMS = 10_000

# One statement, hence one snapshot. The stream's own row comes first.
_READ = """
WITH s AS (SELECT * FROM counterfoil_streams WHERE name = $1)
SELECT 0, seq, seal, hash, state FROM s
UNION ALL
SELECT 1, seq, body, hash, NULL FROM counterfoil_events WHERE stream = (SELECT id FROM s) AND seq > $2
ORDER BY 1, 2
"""
_HEADS = "SELECT name, seq, hash FROM counterfoil_streams WHERE name = ANY($1)"
_LOCK = "SELECT key FROM unnest($1::int8[]) AS key WHERE pg_try_advisory_lock(key)"
_UNLOCK = "SELECT pg_advisory_unlock(key) FROM unnest($1::int8[]) AS key"


class PostgreSQL:
    dialect = "postgresql.asyncpg"

    def __init__(self, url: str, location: str, *, read_only: bool, timeout: float) -> None:
        self.id = ""
        self._location, self._read_only = location, read_only
        pool = partial(Pool, url, location, read_only=read_only, timeout=timeout)
        self._readers, self._writer = pool(size=READERS), pool(size=1)
        self._locker = pool(size=1, on_connect=self._retake_locks)
        self._heads = Batcher(self._serve_heads, BATCH_ITEMS)
        self._locks = Batcher(self._serve_locks, BATCH_ITEMS)
        self._held: set[int] = set()

    async def open(self, *, create: bool) -> None:
        await self._readers.check()
        async with self._readers.connection() as connection:
            if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"{self._location} can't hold all text. Create it with ENCODING 'UTF8'.")
            await self._migrate(connection, create)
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

    async def close(self) -> None:
        await self._heads.drain()
        await self._locks.drain()
        # The server frees a closed connection's locks only a moment later.
        await self._serve_locks([(key, False) for key in self._held])
        for pool in self._readers, self._writer, self._locker:
            await pool.close()

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        commit = Commit(calls, self._location)
        try:
            return await self._writer.run(commit.attempt)
        except Lost as error:
            if commit.in_doubt:
                raise unknown(self._location) from error
            raise

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        return await self._readers.run(lambda connection: connection.fetch(query, *parameters))

    async def read(self, stream: str, after: int) -> Page:
        if not (rows := await self.fetch(_READ, (stream, after))):
            return Page([], EMPTY, None, None)
        (_, seq, seal, hash, state), *events = rows
        return Page([Record(stream, *event[1:4]) for event in events], Head(seq, hash), seal, state)

    async def head(self, stream: str) -> Head:
        return await self._heads.submit(stream)

    async def _serve_heads(self, streams: list[str]) -> list[Head]:
        heads = await self.heads(list(set(streams)))
        return [heads.get(stream, EMPTY) for stream in streams]

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        return {name: Head(seq, hash) for name, seq, hash in await self.fetch(_HEADS, [streams])}

    async def try_lock(self, key: int) -> bool:
        def give_back(attempt: asyncio.Future[bool]) -> None:
            if not attempt.cancelled() and not attempt.exception() and attempt.result():
                self._locks.submit((key, False))

        attempt = self._locks.submit((key, True))
        try:
            await asyncio.wait([attempt])
        except asyncio.CancelledError:
            attempt.add_done_callback(give_back)
            raise
        return attempt.result()

    async def unlock(self, key: int) -> None:
        if key in self._held:
            await asyncio.wait([self._locks.submit((key, False))])

    async def _serve_locks(self, requests: list[tuple[int, bool]]) -> list[bool | StoreError]:
        if freed := {key for key, take in requests if not take} & self._held:
            self._held -= freed
            with suppress(StoreError):  # the locks went with the connection
                await self._locker.run(lambda connection: connection.execute(_UNLOCK, freed), retry=False)
        # A session may take its own advisory lock again, so `_held` is what excludes this handle.
        wanted = {key for key, take in requests if take} - self._held
        try:
            taken = await self._locker.run(partial(_take_locks, keys=wanted)) if wanted else set()
        except StoreError as error:
            return [take and error for _, take in requests]
        self._held |= taken
        answers: list[bool | StoreError] = []
        for key, take in requests:
            answers.append(won := take and key in taken)
            if won:
                taken.remove(key)
        return answers

    async def _retake_locks(self, connection: Connection) -> None:
        await _take_locks(connection, set(self._held))

    async def scrub(self) -> None:
        async with self._writer.connection() as connection:
            await connection.execute(f"VACUUM {', '.join(schema.COLUMNS)}")

    async def dump(self) -> AsyncGenerator[Chunk, None]:
        async with (
            self._readers.connection() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            for table, columns in schema.COLUMNS.items():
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
                    table, records=rows, columns=schema.COLUMNS[table].split(", ")
                )
            await connection.execute(
                "SELECT setval('counterfoil_streams_id_seq', max(id)) FROM counterfoil_streams;"
                f"ANALYZE {', '.join(schema.COLUMNS)}"
            )
        self.id = id


async def _revision(connection: Connection) -> str | None:
    exists = "SELECT 1 FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid)"
    if not await connection.fetch(exists, schema.VERSION_TABLE):
        return None
    revision: str | None = await connection.fetchval(f"SELECT version_num FROM {schema.VERSION_TABLE}")
    return revision


async def _take_locks(connection: Connection, keys: set[int]) -> set[int]:
    try:
        return {key for (key,) in await connection.fetch(_LOCK, keys)}
    except exceptions.OutOfMemoryError:
        await connection.execute(_UNLOCK, keys)  # those taken before the lock table filled up
        raise
