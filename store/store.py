"""The store's public face: checks what it is given, groups commits, and leaves the rest to a database."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self
from weakref import WeakSet

from counterfoil.store import lookups, search
from counterfoil.store.batching import Batcher, Turnstile
from counterfoil.store.changes import Call, add_seals, names_in, prepare, size_of, storable
from counterfoil.store.database import Chunk, Database
from counterfoil.store.errors import Damaged, Forked, StoreError
from counterfoil.store.feed import FRESH_SECONDS, Feed
from counterfoil.store.location import Location, parse
from counterfoil.store.locks import Lock, lock_key
from counterfoil.store.records import (
    EMPTY,
    Append,
    Found,
    Head,
    Index,
    Label,
    Page,
    Record,
    StreamInfo,
    label_digest,
)
from counterfoil.store.selection import Selected, Selection
from counterfoil.store.sqlite import SQLite
from counterfoil.store.watcher import Watcher

READERS_PER_ROUND = 12
GROUP_BYTES = 4 * 2**20
MAX_BYTES_HASHED_ON_LOOP = 2**20
MAX_LIMIT = 2**32
MAX_SEARCH_LABELS = 32
FEED_REST_SECONDS = 0.02
"""Between two looks of a feed that follows, so that a busy store is read in batches."""


class Store:
    """Append-only streams in a SQLite file, in memory, or in PostgreSQL.

    Given another `Store` as `location`, it is a second handle on that database.
    `timeout` is how many seconds to wait for a locked database, or for a server to come back.
    """

    def __init__(
        self,
        location: "str | os.PathLike[str] | Store",
        *,
        read_only: bool = False,
        create: bool = True,
        timeout: float = 30.0,
    ) -> None:
        self._where: Location = location._where if isinstance(location, Store) else parse(location)
        self.location, self.path = self._where.shown, self._where.path
        self.read_only = read_only
        self._create, self._timeout = create, timeout
        self._database: Database | None = None
        self._opening, self._writing = asyncio.Lock(), asyncio.Lock()
        self._commits: Batcher[Call, None]
        self._watcher: Watcher
        self._readers: Turnstile
        self._selections: dict[object, Selection]
        self._closing: asyncio.Task[None] | None = None
        self._opened_by = 0  # a process id

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> Self:
        """Connect, and create or upgrade the tables if need be. Does nothing to an open store."""
        self._refuse_if_forked()
        async with self._opening:
            if self._database is None:
                await self._wait_until_closed()
                database = self._choose()
                try:
                    await database.open(create=self._create)
                except BaseException:
                    await asyncio.shield(database.close())
                    raise
                self._watcher, self._selections = Watcher(database, self.location), {}
                self._readers = Turnstile(READERS_PER_ROUND)
                self._commits = Batcher(partial(self._commit, database, self._watcher), GROUP_BYTES)
                self._database, self._opened_by = database, os.getpid()
                _open_stores.add(self)
        return self

    def _choose(self) -> Database:
        if self._where.url is None:
            return SQLite(self.path, self.location, read_only=self.read_only, timeout=self._timeout)
        try:
            from counterfoil.store.postgres import PostgreSQL
        except ModuleNotFoundError as error:
            raise StoreError(
                'PostgreSQL needs asyncpg. In a checkout of Counterfoil, run: pip install ".[postgres]"'
            ) from error
        return PostgreSQL(self._where.url, self.location, read_only=self.read_only, timeout=self._timeout)

    async def close(self) -> None:
        """Finish the appends under way, release this handle's locks and disconnect."""
        database, self._database = self._database, None
        _open_stores.discard(self)
        if database and self._opened_by == os.getpid():
            self._closing = asyncio.create_task(_finish(self._commits, self._watcher, database))
            await asyncio.shield(self._closing)

    async def _wait_until_closed(self) -> None:
        """A `close` that was cancelled goes on by itself, and holds its locks until it ends."""
        if self._closing and self._closing.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._closing])
        self._closing = None

    def _disown(self) -> None:
        import ctypes

        assert self._database
        # Never collected, even at exit: the drivers' destructors would close the parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._database, self._commits, self._watcher)))
        self._database.disown()
        self._opening, self._writing = asyncio.Lock(), asyncio.Lock()

    def _refuse_if_forked(self) -> None:
        if self._database and self._opened_by != os.getpid():
            raise Forked(self.location)

    @property
    def _db(self) -> Database:
        return self._require_open()

    def _require_open(self) -> Database:
        self._refuse_if_forked()
        if self._database is None:
            raise StoreError(f"The store at {self.location} is not open. Use `async with`, or await open().")
        return self._database

    def _writable(self) -> Database:
        if self.read_only:
            raise StoreError(f"{self.location} was opened read-only. Open it without read_only to write.")
        return self._db

    @property
    def id(self) -> str:
        """Random, made when the store was created, and kept by `copy`."""
        return self._db.id

    async def append(self, *appends: Append) -> None:
        """Write all of the appends durably, or none of them.

        Raises `Conflict` if a stream's head isn't its append's `after`. A cancelled call may still land.
        """
        await self._submit(appends, replaces=False)

    async def replace(self, *appends: Append) -> None:
        """Like `append`, but each stream first loses all its records and labels, and restarts at `EMPTY`."""
        await self._submit(appends, replaces=True)

    async def _submit(self, appends: Sequence[Append], *, replaces: bool) -> None:
        self._writable()
        size = size_of(appends)
        if size <= MAX_BYTES_HASHED_ON_LOOP:
            call = prepare(appends, replaces=replaces)
        else:
            call = await asyncio.to_thread(prepare, appends, replaces=replaces)
            self._require_open()
        await self._commits.submit(call, size)

    async def _commit(
        self, database: Database, watcher: Watcher, calls: list[Call]
    ) -> Sequence[StoreError | None]:
        add_seals(calls)
        async with self._writing:
            try:
                return await database.commit(calls)
            except Damaged:
                return [await _commit_alone(database, call) for call in calls]
            finally:
                watcher.hint(names_in(calls))

    async def scrub(self) -> None:
        """Clear out what `replace` deleted. On SQLite this rewrites the whole file, while appends wait."""
        database = self._writable()
        async with self._writing:
            feeds_forget = asyncio.get_running_loop().time() + FRESH_SECONDS
            await database.scrub()
        await asyncio.sleep(feeds_forget - asyncio.get_running_loop().time())  # what they had read ahead

    async def read(self, stream: str, after: int = 0, *, limit: int | None = None) -> Page:
        """The records whose `seq` is above `after`, or the first `limit` of them, with the stream's own head.

        A stream that doesn't exist reads as an empty one.
        """
        db = self._db
        if not storable(stream):
            return Page([], EMPTY, None, None)
        page = await db.read(
            stream, max(0, min(after, 2**63 - 1)), _limit(MAX_LIMIT if limit is None else limit)
        )
        await self._readers.wait()  # each goes on to check and decode what it has read
        return page

    async def head(self, stream: str) -> Head:
        """Reflects every append that had returned, in any process, when this was called."""
        db = self._db
        return await db.head(stream) if storable(stream) else EMPTY

    async def heads(self, streams: Iterable[str]) -> dict[str, Head]:
        """The `head` of each stream."""
        heads = dict.fromkeys(streams, EMPTY)
        return heads | await self._db.heads([*filter(storable, heads)])

    async def wait_for_change(
        self, stream: str, known: Head, *, unless: Collection[asyncio.Future[Any]] = ()
    ) -> Head:
        """Wait until a stream's head differs from `known`, and give it. All waiters share one watcher.

        Gives `known` if one of `unless` is done first. That spares each of thousands of waiters a task.
        """
        if not storable(stream):
            raise StoreError(f"No stream can have the name {stream[:80]!r}, so it would never change.")
        return await self._open_watcher().wait_for_change(stream, known, unless)

    def watch(self, prefix: str) -> AsyncGenerator[set[str] | None, None]:
        """Names of the streams with this prefix that may have changed since the last item.

        None means that any of them may have. It comes first, and again every few seconds.
        """
        return self._open_watcher().watch(prefix)

    async def feed(
        self, prefix: str, *, after: str | None = None, follow: bool = False
    ) -> AsyncGenerator[tuple[str, Record], None]:
        """The records of all streams with this prefix, each after its cursor. Each stream's are in order.

        A reader that starts again `after` its last cursor misses none. `follow` goes on waiting for more.
        """
        if not storable(prefix):
            raise StoreError(f"No stream's name can start with {prefix[:80]!r}.")
        feed = Feed(self._db, prefix, after)
        async with aclosing(self.watch(prefix)) as changes:
            while True:
                if follow:
                    await anext(changes)
                async with aclosing(feed.catch_up()) as records:
                    async for item in records:
                        yield item
                if not follow:
                    return
                await asyncio.sleep(FEED_REST_SECONDS)

    def _open_watcher(self) -> Watcher:
        self._require_open()
        return self._watcher

    async def streams(
        self,
        prefix: str,
        *,
        labels: Iterable[Label] = (),
        states: Iterable[str] = (),
        since: float | None = None,
        until: float | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> list[StreamInfo]:
        """Streams with all of `labels` and any of `states`, created in [since, until), newest first."""
        db, wanted = self._db, set(states)
        if not storable(prefix):
            return []
        choices: Sequence[str | None] = [*filter(storable, wanted)] if wanted else [None]
        return await search.streams(
            db, prefix, _digests(labels), choices, since, until, before, _limit(limit)
        )

    async def find(
        self,
        labels: Iterable[Label],
        *,
        stream_labels: Iterable[Label] = (),
        since: float | None = None,
        until: float | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[Found]:
        """Events with all of `labels`, in streams with all of `stream_labels`, newest first."""
        if not (digests := _digests(labels)):
            raise StoreError("Events are found by their labels. Give at least one, or use read().")
        return await search.events(
            self._db, digests, _digests(stream_labels), since, until, before, _limit(limit)
        )

    async def any_event_has(self, label: Label) -> bool:
        """One look at the index. Unlike `find`, it reads no event."""
        return await lookups.any_event_has(self._db, label_digest(label))

    async def names(self) -> AsyncIterator[dict[str, str | None]]:
        """Pages of the name and state of every stream that existed at the start. No index can hide one."""
        async for page in lookups.names(self._db):
            yield page

    async def in_state(self, prefix: str, state: str) -> AsyncIterator[dict[str, int]]:
        """Pages of the name and length of the streams in a state, oldest first."""
        if storable(state):
            async for page in lookups.in_state(self._db, prefix, state):
                yield page

    async def all_in_states(self, states: Iterable[str], labels: Iterable[Label] = ()) -> frozenset[Selected]:
        """The `created_at`, cursor, name and length of each stream with any of `states` and all of `labels`.

        This handle remembers the answer, so asking again costs only what has been appended since.
        """
        db, key = self._db, (tuple(filter(storable, states)), tuple(_digests(labels)))
        if key not in self._selections:
            self._selections[key] = Selection(db, *key)
        return await self._selections[key].current() if key[0] else frozenset()

    async def between(self, first: str, end: str) -> list[StreamInfo]:
        """All streams with names in [first, end), by name. For a few, it costs far less than `streams`."""
        return await lookups.between(self._db, first, end) if storable(first + end) else []

    async def index(self, stream: str) -> Index:
        """What is indexed for a stream, to compare with what should be."""
        return await lookups.index(self._db, stream) if storable(stream) else Index(None, None, {}, {})

    async def hash_at(self, stream: str, seq: int) -> bytes | None:
        """The hash that is stored with one record, if there is such a record."""
        return await lookups.hash_at(self._db, stream, seq) if storable(stream) else None

    async def last_with(self, stream: str, label: Label) -> int | None:
        """The `seq` of a stream's last record with this label, if it has one."""
        return await lookups.last_with(self._db, stream, label_digest(label)) if storable(stream) else None

    async def try_lock(self, name: str) -> Lock | None:
        """Take a lock that excludes all handles in all processes, this one too. None if it is taken."""
        db = self._writable()
        key = lock_key(db.id, name)
        return Lock(name, partial(self._unlock, db, key, os.getpid())) if await db.try_lock(key) else None

    async def _unlock(self, database: Database, key: int, holder_pid: int) -> None:
        if holder_pid != os.getpid():
            raise Forked(self.location)
        await database.unlock(key)


_open_stores: WeakSet[Store] = WeakSet()


def _disown_open_stores() -> None:
    while _open_stores:
        _open_stores.pop()._disown()


os.register_at_fork(after_in_child=_disown_open_stores)


async def copy(source: Store, target: Store, progress: Callable[[int, int], object] | None = None) -> None:
    """Make an empty `target` the same as `source` is now, id included. If interrupted, it stays empty.

    `progress` is called with the number of records copied and their total.
    """
    origin, destination = source._db, target._writable()
    if origin.id == destination.id:
        raise StoreError(f"{target.location} is this store or a copy of it already. Copy into a new store.")
    [(total,)] = await origin.fetch("SELECT count(*) FROM counterfoil_events")

    async def reported(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        done = 0
        async for table, rows in chunks:
            yield table, rows
            if progress and table == "counterfoil_events":
                done += len(rows)
                try:
                    progress(done, max(done, total))
                except OSError as error:  # which the target would take for its own connection's
                    raise StoreError(
                        f"The copy was undone: its progress can't be shown ({error!r})."
                    ) from error

    async with target._writing, aclosing(origin.dump()) as chunks:
        await destination.load(origin.id, reported(chunks))


async def _commit_alone(database: Database, call: Call) -> StoreError | None:
    """One damaged stream must not fail the callers who happened to share its commit."""
    try:
        [outcome] = await database.commit([call])
    except StoreError as error:
        return error
    return outcome


async def _finish(commits: Batcher[Call, None], watcher: Watcher, database: Database) -> None:
    try:
        await commits.drain()
        await watcher.close()
    finally:
        await database.close()


def _digests(labels: Iterable[Label]) -> list[bytes]:
    digests = list(dict.fromkeys(map(label_digest, labels)))
    if len(digests) > MAX_SEARCH_LABELS:
        raise StoreError(f"A search takes at most {MAX_SEARCH_LABELS} labels, not {len(digests)}.")
    return digests


def _limit(limit: int) -> int:
    if limit < 0:
        raise StoreError(f"A limit must be 0 or more, not {limit}.")
    return min(limit, MAX_LIMIT)
