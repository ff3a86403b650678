"""The store on SQLite. Reads go through aiosqlite. A whole commit crosses to the writer's thread at once."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from counterfoil.store import schema, sqlite_file, sqlite_reader
from counterfoil.store.changes import Call
from counterfoil.store.database import CHUNK_ROWS, Chunk, Hint, Rows, page_of
from counterfoil.store.errors import Missing, StoreError
from counterfoil.store.locks import FileLocks
from counterfoil.store.records import EMPTY, Head, Page
from counterfoil.store.sqlite_commit import (
    BODY,
    COLUMNS_WITH_ORDINAL,
    HASH,
    LAST_ORDINAL,
    SEAL,
    SEQ,
    batches,
    commit,
    insert,
    marks,
)
from counterfoil.store.sqlite_file import ReadOnlyConnection, explain
from counterfoil.store.sqlite_reader import Reader
from counterfoil.store.sqlite_writer import WriterThread

T = TypeVar("T")

POLL_SECONDS = 0.025
EVENTS_PER_POLL = 5_000

_HEAD = f"SELECT {SEQ}, {HASH} FROM counterfoil_streams WHERE name = ?"
_HEADS = f"SELECT name, {SEQ}, {HASH} FROM counterfoil_streams WHERE name IN"
# One statement, hence one snapshot. The stream's own row comes first.
_READ = f"""
SELECT 0, {SEQ}, {SEAL}, {HASH}, state FROM counterfoil_streams WHERE name = ?
UNION ALL
SELECT seq, seq, {BODY}, {HASH}, NULL FROM counterfoil_events
WHERE stream = (SELECT id FROM counterfoil_streams WHERE name = ?) AND seq > ?
ORDER BY 1 LIMIT ?
"""
_EVENT_ROWS = """
SELECT rowid, hash, (SELECT CAST(name AS TEXT) FROM counterfoil_streams WHERE id = stream)
FROM counterfoil_events
"""
_LAST_EVENT = f"{_EVENT_ROWS} ORDER BY rowid DESC LIMIT 1"
_EVENTS_FROM = f"{_EVENT_ROWS} WHERE rowid >= ? ORDER BY rowid LIMIT {EVENTS_PER_POLL}"


class SQLite:
    ordinal = "rowid"
    _inherited: ClassVar[list["SQLite"]] = []  # the handles that were open when this process was forked

    def __init__(self, path: Path | None, location: str, *, read_only: bool, timeout: float) -> None:
        self.id = ""
        self._path, self._location, self._read_only, self._timeout = path, location, read_only, timeout
        self._write_thread = WriterThread()
        self._wal = Path(f"{path}-wal")
        self._own_rows = range(0)  # the ordinals of the last events that this handle wrote, with none between
        self._writer: sqlite3.Connection
        self._has_writer = False
        self._reader = Reader(path, timeout) if path else None  # memory has only the writer's connection
        self._on_loop: sqlite3.Connection | None = None  # for single lookups. It never waits for a lock.
        self._other_queries = 0  # under way on that connection, or on a dump's
        self._file_locks = FileLocks(Path(f"{path}-locks")) if path else None
        self._memory_locks: set[int] = set()
        self._closed = False

    async def open(self, *, create: bool) -> None:
        self._close_inherited()
        await self._write(self._connect, create)
        ids = await self.fetch("SELECT id FROM counterfoil_store")
        self.id = schema.only_id(ids, self._location)

    def _connect(self, create: bool) -> None:
        path = self._path
        if path:
            sqlite_file.inspect(path, self._timeout, read_only=self._read_only, create=create)
        elif self._read_only or not create:
            raise Missing(self._location)
        if not self._read_only:
            self._writer = sqlite_file.open_writer(path, self._location, self._timeout)
            self._has_writer = True
            self._on_loop = sqlite_file.connect(path, "mode=ro", 0) if path else None

    async def close(self) -> None:
        self._closed = True
        try:
            if self._reader:
                await self._reader.close()
        finally:
            done = self._write_thread.submit(self._disconnect)
            self._write_thread.stop()
        await done

    def _disconnect(self) -> None:
        if self._on_loop:
            self._on_loop.close()
        if self._has_writer:
            self._writer.close()  # last, since only it can fold the WAL into the file
        if self._file_locks:
            self._file_locks.release()

    def disown(self) -> None:
        if self._path:
            self._inherited.append(self)

    def _close_inherited(self) -> None:
        """While inherited connections to a file are open, SQLite believes that this process holds their
        locks. A new connection would take none, and the parent's close would delete the WAL under it.
        """
        handles = [handle for handle in self._inherited if handle._path == self._path]
        if not all(handle._idle() for handle in handles):
            raise StoreError(
                f"This process was forked while its parent was reading or writing {self._location}, so "
                'SQLite can\'t safely open it here. Fork before opening it, or start processes with "spawn".'
            )
        # The writers first: while a reader is open, closing them leaves the file and its WAL alone.
        connections = [handle._writer for handle in handles if handle._has_writer]
        for handle in handles:
            readers = handle._on_loop, handle._reader.file.db if handle._reader else None
            connections += filter(None, readers)
            self._inherited.remove(handle)
        for connection in connections:
            connection.close()

    def _idle(self) -> bool:
        if self._closed or self._other_queries or (self._reader and not self._reader.idle):
            return False
        if not self._write_thread.idle:
            return False
        return not (self._has_writer and self._writer.in_transaction)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        if self._closed:
            raise StoreError(f"The store at {self._location} was closed while this call was under way.")
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._location) from error

    async def _write(self, job: Callable[..., T], *arguments: object) -> T:
        with self._explained():
            return await self._write_thread.submit(partial(job, *arguments))

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        return await self._write(self._commit, calls)

    def _commit(self, calls: list[Call]) -> list[StoreError | None]:
        if self._path and sqlite_file.is_full(self._wal):
            sqlite_file.checkpoint(self._writer, self._path, self._timeout)
        outcomes, rows = commit(self._writer, calls)
        follows_own = rows.start == self._own_rows.stop
        self._own_rows = range(self._own_rows.start, rows.stop) if follows_own else rows
        return outcomes

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        if self._reader is None:
            return await self._write(lambda: self._writer.execute(query, parameters).fetchall())
        with self._explained():
            return await self._reader.fetch(query, parameters)

    async def _look_up(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        """One lookup under WAL takes a tenth of the time of crossing to a thread, and waits for no writer."""
        if self._on_loop and not self._closed:
            self._other_queries += 1
            try:
                return self._on_loop.execute(query, parameters).fetchall()
            except sqlite3.Error:
                pass  # the reader can wait for a lock, or will meet the same error and explain it
            finally:
                self._other_queries -= 1
        return await self.fetch(query, parameters)

    async def read(self, stream: str, after: int, limit: int) -> Page:
        return await page_of(stream, await self.fetch(_READ, (stream, stream, after, 1 + limit)))

    async def head(self, stream: str) -> Head:
        rows = await self._look_up(_HEAD, (stream,))
        return Head(*rows[0]) if rows else EMPTY

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        heads = {}
        for batch in batches(streams):
            for name, seq, hash in await self.fetch(f"{_HEADS} {marks(len(batch))}", batch):
                heads[name] = Head(seq, hash)
        return heads

    async def settled_ordinal(self) -> int:
        [(ordinal,)] = await self._look_up(LAST_ORDINAL)
        return int(ordinal)

    async def listen(self, hint: Hint) -> None:
        """Polls the last row of the events' table. New rows follow it, so they name what has changed."""
        seen: Rows = []
        while self._path:  # nobody else can write to memory
            with suppress(StoreError):  # waiters meet it when their heads are read
                last = await self._look_up(_LAST_EVENT)
                if self._are_own(seen, last):
                    seen = last  # the store gives the hints for those itself
                elif last != seen:
                    rows = await self.fetch(_EVENTS_FROM, (seen[0][0],)) if seen else []
                    if seen and rows[:1] == seen:
                        hint({name for _, _, name in rows[1:] if name})
                        seen = rows[-1:]
                    else:  # the first look, or the rows were renumbered by a `replace` or a `scrub`
                        hint(None)
                        seen = last
            await asyncio.sleep(POLL_SECONDS)

    def _are_own(self, seen: Rows, last: Rows) -> bool:
        """Whether there are new events, and this handle wrote them all."""
        if not seen or not last or last[0][0] <= seen[0][0]:
            return False
        return seen[0][0] + 1 in self._own_rows and last[0][0] in self._own_rows

    async def try_lock(self, key: int) -> bool:
        if self._file_locks:
            try:
                return self._file_locks.acquire(key)
            except OSError as error:
                raise explain(error, self._location) from error
        free = key not in self._memory_locks
        self._memory_locks.add(key)
        return free

    async def unlock(self, key: int) -> None:
        if self._file_locks:
            self._file_locks.release(key)
        self._memory_locks.discard(key)

    async def scrub(self) -> None:
        self._own_rows = range(0)  # the rows may get new numbers
        if not await self._write(_scrub, self._writer):
            raise StoreError(
                f"Another connection is reading {self._location}, so deleted bytes may remain in it or in "
                "its WAL. Close that reader and scrub again."
            )

    async def dump(self) -> AsyncGenerator[Chunk, None]:
        file = ReadOnlyConnection(self._path, self._timeout) if self._path else None
        self._other_queries += 1
        try:
            with self._explained():
                if file:
                    db = await sqlite_reader.start(file.open)
                else:
                    clone = await self._write(self._clone_memory)
                    db = await sqlite_reader.start(lambda: clone)
                try:
                    await db.execute("BEGIN")
                    for table, columns in COLUMNS_WITH_ORDINAL.items():
                        columns = columns.replace("hash", HASH).replace("seal", SEAL).replace("body", BODY)
                        async with db.execute(f"SELECT {columns} FROM {table}") as cursor:
                            while rows := list(await cursor.fetchmany(CHUNK_ROWS)):
                                yield table, rows
                finally:
                    await asyncio.shield(db.close())
        finally:
            self._other_queries -= 1
        if file and not file.unchanged():
            raise StoreError(f"A writer opened {self._location} during the copy. Copy again.")

    def _clone_memory(self) -> sqlite3.Connection:
        clone = sqlite_file.connect(None, "", 0)
        self._writer.backup(clone)
        return clone

    async def load(self, id: str, chunks: AsyncIterator[Chunk]) -> None:
        try:
            await self._write(self._begin_load, id)
            async for table, rows in chunks:
                await self._write(insert, self._writer, table, rows)
            await self._write(self._end_load, id)
        finally:
            if not self._closed:  # not awaited, so a cancelled task can't skip it
                self._write_thread.submit(self._writer.rollback)

    def _begin_load(self, id: str) -> None:
        self._writer.execute("BEGIN IMMEDIATE")
        if self._writer.execute("SELECT 1 FROM counterfoil_streams LIMIT 1").fetchall():
            raise schema.not_empty(self._location)
        self._writer.execute("UPDATE counterfoil_store SET id = ?", (id,))

    def _end_load(self, id: str) -> None:
        self._writer.execute("COMMIT")
        self.id = id


def _scrub(db: sqlite3.Connection) -> bool:
    db.execute("VACUUM")
    [(blocked, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return not blocked
