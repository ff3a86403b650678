"""The store on SQLite: one thread writes, one reads, and a job crosses to either just once."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from counterfoil.store import schema, sqlite_file
from counterfoil.store.changes import Call, Stream, apply, kind_of, names_in, new_rows
from counterfoil.store.database import CHUNK_ROWS, Chunk, Rows
from counterfoil.store.errors import Missing, StoreError
from counterfoil.store.locks import FileLocks
from counterfoil.store.records import EMPTY, Head, Page, Record
from counterfoil.store.sqlite_file import Onlooker, explain, transaction

T = TypeVar("T")

# An edit from outside can leave any type in any column, and a verifier must still be handed the right ones.
_HASH, _SEAL, _BODY = (f"CAST({column} AS BLOB)" for column in ("hash", "seal", "body"))
_SEQ = "CAST(seq AS INTEGER)"
_HEAD = f"SELECT {_SEQ}, {_HASH} FROM counterfoil_streams WHERE name = ?"
_STREAMS = (
    f"SELECT name, id, {_SEQ}, {_HASH}, {_SEAL}, state, created_at FROM counterfoil_streams WHERE name IN"
)
_EVENTS = f"SELECT seq, {_BODY}, {_HASH} FROM counterfoil_events WHERE stream = ? AND seq > ? ORDER BY seq"


class SQLite:
    dialect = "sqlite"

    def __init__(self, path: Path | None, location: str, *, read_only: bool, timeout: float) -> None:
        self.id = ""
        self._path, self._location, self._read_only, self._timeout = path, location, read_only, timeout
        self._write_thread = ThreadPoolExecutor(1, "counterfoil-write")
        # Memory has one connection. On a file, reads don't queue behind a writer that waits for its lock.
        self._read_thread = ThreadPoolExecutor(1, "counterfoil-read") if path else self._write_thread
        self._writer: sqlite3.Connection
        self._reader: sqlite3.Connection | Onlooker
        self._glance: sqlite3.Connection | None = None  # used on the event loop, and never waits
        self._opened: list[sqlite3.Connection | Onlooker] = []
        self._file_locks = FileLocks(Path(f"{path}-locks")) if path else None
        self._memory_locks: set[int] = set()
        self._closed = False

    async def open(self, *, create: bool) -> None:
        await self._on(self._write_thread, self._connect, create)
        ids = await self.fetch("SELECT id FROM counterfoil_store")
        self.id = schema.only_id(ids, self._location)

    def _connect(self, create: bool) -> None:
        path = self._path
        if path:
            sqlite_file.inspect(path, self._timeout, read_only=self._read_only, create=create)
        elif self._read_only or not create:
            raise Missing(self._location)
        if path and self._read_only:
            self._reader = Onlooker(path, self._timeout)
            self._opened.append(self._reader)
            return
        self._reader = self._writer = sqlite_file.open_writer(path, self._location, self._timeout)
        self._opened.append(self._writer)
        if path:
            self._reader = sqlite_file.connect(path, "mode=ro", self._timeout)
            self._opened.append(self._reader)
            self._glance = sqlite_file.connect(path, "mode=ro", 0)
            self._opened.append(self._glance)

    async def close(self) -> None:
        self._glance, self._closed = None, True
        done = self._write_thread.submit(self._disconnect)
        self._write_thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(done))

    def _disconnect(self) -> None:
        self._read_thread.shutdown(wait=self._read_thread is not self._write_thread)
        while self._opened:  # the writer last, since only it can fold the WAL into the file
            self._opened.pop().close()
        if self._file_locks:
            self._file_locks.release()

    async def _on(self, thread: ThreadPoolExecutor, job: Callable[..., T], *arguments: object) -> T:
        if self._closed:
            raise StoreError(f"The store at {self._location} was closed while this call was under way.")
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, job, *arguments)
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._location) from error

    async def _reading(self, read: Callable[[sqlite3.Connection], T]) -> T:
        if isinstance(self._reader, Onlooker):
            return await self._on(self._read_thread, self._reader.run, read)
        return await self._on(self._read_thread, read, self._reader)

    async def commit(self, calls: list[Call]) -> list[StoreError | None]:
        return await self._on(self._write_thread, _commit, self._writer, calls)

    async def read(self, stream: str, after: int) -> Page:
        return await self._reading(partial(_read, name=stream, after=after))

    async def head(self, stream: str) -> Head:
        # One lookup under WAL takes a tenth of the time of crossing to a thread, and waits for no writer.
        try:
            rows = self._glance.execute(_HEAD, (stream,)).fetchall() if self._glance else None
        except sqlite3.Error:
            rows = None  # the thread can wait for a lock, or will meet the same error and explain it
        found = await self.fetch(_HEAD, (stream,)) if rows is None else rows
        return Head(*found[0]) if found else EMPTY

    async def heads(self, streams: list[str]) -> dict[str, Head]:
        found = await self._reading(partial(_streams, names=streams))
        return {name: stream.head for name, stream in found.items()}

    async def fetch(self, query: str, parameters: Sequence[object] = ()) -> Rows:
        return await self._reading(lambda db: db.execute(query, parameters).fetchall())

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
        if not await self._on(self._write_thread, _scrub, self._writer):
            raise StoreError(
                f"Another connection is reading {self._location}, so deleted bytes may remain in it or in "
                "its WAL. Close that reader and scrub again."
            )

    async def dump(self) -> AsyncGenerator[Chunk, None]:
        chunks = self._dump()
        try:
            while chunk := await self._on(self._read_thread, next, chunks, None):
                yield chunk
        finally:
            if not self._closed:
                self._read_thread.submit(chunks.close)

    def _dump(self) -> Generator[Chunk, None, None]:
        if self._path:
            db, undisturbed = Onlooker(self._path, self._timeout).connect()
        else:
            db, undisturbed = sqlite_file.connect(None, "", 0), None
            self._writer.backup(db)
        with closing(db), transaction(db):
            for table, columns in schema.COLUMNS.items():
                columns = columns.replace("hash", _HASH).replace("seal", _SEAL).replace("body", _BODY)
                cursor = db.execute(f"SELECT {columns} FROM {table}")
                while rows := cursor.fetchmany(CHUNK_ROWS):
                    yield table, rows
        if undisturbed and not undisturbed():
            raise StoreError(f"A writer opened {self._location} during the copy. Copy again.")

    async def load(self, id: str, chunks: AsyncIterator[Chunk]) -> None:
        db, write = self._writer, partial(self._on, self._write_thread)
        try:
            await write(self._begin_load, id)
            async for table, rows in chunks:
                await write(_insert, db, table, rows)
            await write(self._end_load, id)
        finally:
            if not self._closed:
                self._write_thread.submit(db.rollback)  # not awaited, so a cancelled task can't skip it

    def _begin_load(self, id: str) -> None:
        self._writer.execute("BEGIN IMMEDIATE")
        if self._writer.execute("SELECT 1 FROM counterfoil_streams LIMIT 1").fetchall():
            raise schema.not_empty(self._location)
        self._writer.execute("UPDATE counterfoil_store SET id = ?", (id,))

    def _end_load(self, id: str) -> None:
        self._writer.execute("COMMIT")
        self.id = id


def _batches(rows: Sequence[T]) -> Generator[Sequence[T], None, None]:
    """Many rows to a statement, since each step must win the GIL back from a busy event loop.

    Only a few sizes occur, so that the statements stay in the connection's cache.
    """
    start = 0
    while left := len(rows) - start:
        size = left if left <= 8 else min(1 << left.bit_length() - 1, 512)
        yield rows[start : start + size]
        start += size


def _marks(count: int) -> str:
    return f"({'?,' * (count - 1)}?)"


def _insert(db: sqlite3.Connection, table: str, rows: Rows, clause: str = "") -> None:
    for batch in _batches(rows):
        marks = ",".join([_marks(len(batch[0]))] * len(batch))
        values = [value for row in batch for value in row]
        db.execute(f"INSERT INTO {table} ({schema.COLUMNS[table]}) VALUES {marks} {clause}", values)


def _streams(db: sqlite3.Connection, names: list[str]) -> dict[str, Stream]:
    return {
        name: Stream(name, id, Head(seq, hash), seal, state, created_at, stored=True)
        for batch in _batches(names)
        for name, id, seq, hash, seal, state, created_at in db.execute(
            f"{_STREAMS} {_marks(len(batch))}", batch
        )
    }


def _commit(db: sqlite3.Connection, calls: list[Call]) -> list[StoreError | None]:
    names = names_in(calls)
    with transaction(db, "IMMEDIATE"):
        stored = _streams(db, names)
        streams = {name: stored.get(name) or Stream(name) for name in names}
        outcomes = apply(calls, streams)
        changed = [stream for stream in streams.values() if stream.writes]
        _save_streams(db, changed)
        for stream in changed:
            if stream.wiped:
                for table in schema.CONTENT_TABLES:
                    db.execute(f"DELETE FROM {table} WHERE stream = ?", (stream.id,))
        for table, rows in new_rows(changed).items():
            _insert(db, table, rows, schema.ON_CONFLICT.get(table, ""))
    return outcomes


def _save_streams(db: sqlite3.Connection, streams: list[Stream]) -> None:
    if new := [stream for stream in streams if not stream.stored]:
        [(last,)] = db.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = 'counterfoil_streams'")
        for id, stream in enumerate(new, (last or 0) + 1):
            stream.id = id
    moved: list[tuple[Any, ...]] = []
    restated: list[tuple[Any, ...]] = []
    for s in streams:
        row = s.id, s.name, kind_of(s.name), *s.head, s.seal, s.state, s.created_at, s.updated_at
        (restated if s.restated else moved).append(row)
    update = (
        "ON CONFLICT (id) DO UPDATE SET seq = excluded.seq, hash = excluded.hash, seal = excluded.seal, "
        "updated_at = excluded.updated_at"
    )
    _insert(db, "counterfoil_streams", moved, update)
    # Naming the state rewrites its index, even when the value is the same.
    _insert(db, "counterfoil_streams", restated, f"{update}, state = excluded.state")


def _read(db: sqlite3.Connection, name: str, after: int) -> Page:
    with transaction(db):
        stream = _streams(db, [name]).get(name)
        if stream is None:
            return Page([], EMPTY, None, None)
        records = [Record(name, *row) for row in db.execute(_EVENTS, (stream.id, after))]
        return Page(records, stream.head, stream.seal, stream.state)


def _scrub(db: sqlite3.Connection) -> bool:
    db.execute("VACUUM")
    [(blocked, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return not blocked
