"""Finding streams and events by label, newest first.

Each condition of a search has an index that sorts by time. A query planner can't know which is the rarest,
so it is not asked: we walk back through time in windows, each along the index that is sparsest there, and
look the other conditions up row by row. A search so costs about what its rarest condition does.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Dialect, FromClause, LargeBinary, Select, cast, inspect
from sqlalchemy.dialects import registry
from sqlmodel import literal_column, select, true, tuple_

from counterfoil.store.changes import kind_of
from counterfoil.store.database import Database, Rows
from counterfoil.store.errors import StoreError
from counterfoil.store.records import Found, Head, Record, StreamInfo
from counterfoil.store.tables import EventLabelRow, EventRow, StreamLabelRow, StreamRow

Column = ColumnElement[Any]
Key = tuple[Any, ...]  # (time, stream id) for a stream, (time, stream id, seq) for an event; or such columns

STREAMS, EVENTS, EVENT_LABELS, STREAM_LABELS = (
    inspect(model, raiseerr=True).local_table
    for model in (StreamRow, EventRow, EventLabelRow, StreamLabelRow)
)
FIRST_WINDOW = 256
_ONE: Column = literal_column("1")


class Index(NamedTuple):
    """The keys that meet one condition."""

    key: Key
    where: Column


class Shortcut(NamedTuple):
    """A condition whose keys aren't in order of time: quick only if `streams` turn out to be few."""

    streams: Select[Any]
    keys: Index


class Search(NamedTuple):
    indexes: list[Index]
    shortcuts: list[Shortcut]
    conditions: Callable[[Key], list[Column]]
    details: Callable[[Key], list[Column]]


@cache
def _dialect(name: str) -> Dialect:
    dialect: Dialect = registry.load(name)(paramstyle="qmark" if name == "sqlite" else "numeric_dollar")
    return dialect


async def _fetch(db: Database, query: Select[Any]) -> Rows:
    compiled = query.compile(dialect=_dialect(db.dialect))
    values = compiled.params
    return await db.fetch(compiled.string, [values[name] for name in compiled.positiontup or ()])


def _select(*columns: Column) -> Select[Any]:
    return Select(*columns)


def _exists(table: FromClause, *where: Column) -> Column:
    """Unlike EXISTS, a scalar subquery can't be turned into a join that starts from the wrong side."""
    return select(_ONE).where(*where).correlate_except(table).scalar_subquery().is_not(None)


def _has(table: FromClause, **values: object) -> Column:
    row = table.alias()
    return _exists(row, *(row.c[name] == value for name, value in values.items()))


def _lookup(table: FromClause, names: Sequence[str], **values: Column) -> list[Column]:
    row = table.alias()
    where = [row.c[name] == value for name, value in values.items()]
    # An edit from outside can leave text in a SQLite BLOB column.
    columns = [
        cast(c, c.type) if isinstance(c.type, LargeBinary) else c for c in map(row.c.__getitem__, names)
    ]
    return [select(column).where(*where).correlate_except(row).scalar_subquery() for column in columns]


def _between(index: Index, low: Key, high: Key) -> Select[Any]:
    key = tuple_(*index.key)
    query = _select(*index.key).where(index.where, key >= low, key < high)
    return query.order_by(*(column.desc() for column in index.key))


async def _sparsest(db: Database, search: Search, low: Key, high: Key, window: int) -> tuple[Index, Key]:
    """The index on which `window` rows reach furthest back from `high`, and how far that is."""
    reaches = []
    for index in search.indexes:
        edge = await _fetch(db, _between(index, low, high).offset(window).limit(1))
        if not edge:
            return index, low
        reaches.append((index, tuple(edge[0])))
    for shortcut in search.shortcuts:
        if not await _fetch(db, shortcut.streams.offset(window // 8).limit(1)):
            return shortcut.keys, low
    return min(reaches, key=lambda reach: reach[1])


async def _walk(db: Database, search: Search, low: Key, high: Key, limit: int) -> Rows:
    """Up to `limit` matches, each a key and then its details."""
    rows: list[Sequence[Any]] = []
    window = max(FIRST_WINDOW, 2 * limit)
    while len(rows) < limit and low < high:
        index, edge = await _sparsest(db, search, low, high, window)
        keys = _between(index, edge, high).where(*search.conditions(index.key))
        key = tuple(keys.limit(limit - len(rows)).subquery().c)
        rows += await _fetch(db, _select(*key, *search.details(key)).order_by(*(c.desc() for c in key)))
        high, window = edge, window * 4
    return rows


def _bounds(since: float | None, until: float | None, before: Key | None, width: int) -> tuple[Key, Key]:
    zeros = (0,) * (width - 1)
    low = (-math.inf if since is None else float(since), *zeros)
    high = (math.inf if until is None else float(until), *zeros)
    return low, min(high, before or high)


def _starts_with(name: Column, prefix: str) -> Column:
    stem = prefix.rstrip("\U0010ffff")
    if not stem:
        return name >= prefix
    following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # surrogates aren't text
    return (name >= prefix) & (name < stem[:-1] + chr(following))


def _stream_search(prefix: str, digests: list[bytes], state: str | None) -> Search:
    s, labels, kind = STREAMS.c, STREAM_LABELS.c, kind_of(prefix)
    key = (s.created_at, s.id)
    indexes = [Index((labels.at, labels.stream), labels.digest == digest) for digest in digests]
    if state is not None:
        indexes.append(Index(key, s.state == state))
    indexes.append(Index(key, s.kind == kind if kind else true()))
    shortcuts = []
    if prefix != kind:
        named = _select(*key).where(_starts_with(s.name, prefix))
        shortcuts.append(Shortcut(named, Index(tuple(named.cte().prefix_with("MATERIALIZED").c), true())))

    def conditions(key: Key) -> list[Column]:
        at, id = key
        found = [_has(STREAM_LABELS, stream=id, digest=digest, at=at) for digest in digests]
        name, its_state = _lookup(STREAMS, ["name", "state"], id=id)
        found.append(_starts_with(name, prefix))
        return found if state is None else [*found, its_state == state]

    def details(key: Key) -> list[Column]:
        return _lookup(STREAMS, ["name", "seq", "hash", "seal", "state", "updated_at"], id=key[1])

    return Search(indexes, shortcuts, conditions, details)


async def streams(
    db: Database,
    prefix: str,
    digests: list[bytes],
    states: Sequence[str | None],
    since: float | None,
    until: float | None,
    before: int | None,
    limit: int,
) -> list[StreamInfo]:
    last = None
    if before is not None:
        key = _select(STREAMS.c.created_at, STREAMS.c.id)
        cursors = await _fetch(db, key.where(STREAMS.c.id == before)) if 0 < before < 2**63 else []
        if not cursors:
            raise _bad_cursor(before)
        last = tuple(cursors[0])
    low, high = _bounds(since, until, last, 2)
    found = {}  # by id, since a stream can change its state between two walks
    for wanted in states:
        rows = await _walk(db, _stream_search(prefix, digests, wanted), low, high, limit)
        for created_at, id, name, seq, hash, seal, state, updated_at in rows:
            found[id] = StreamInfo(name, Head(seq, hash), seal, state, created_at, updated_at, id)
    return sorted(found.values(), key=lambda info: (info.created_at, info.cursor), reverse=True)[:limit]


def _event_search(digests: list[bytes], stream_digests: list[bytes]) -> Search:
    labels = EVENT_LABELS.c
    key = (labels.at, labels.stream, labels.seq)
    shortcuts = []
    for digest in stream_digests:
        labelled = _select(STREAM_LABELS.c.stream).where(STREAM_LABELS.c.digest == digest)
        theirs = _select(*key, labels.digest).where(labels.stream.in_(labelled))
        *columns, its_digest = theirs.cte().prefix_with("MATERIALIZED").c
        shortcuts.append(Shortcut(labelled, Index(tuple(columns), its_digest == digests[0])))

    def conditions(key: Key) -> list[Column]:
        at, id, seq = key
        return [
            *(_has(STREAM_LABELS, stream=id, digest=digest) for digest in stream_digests),
            *(_has(EVENT_LABELS, stream=id, seq=seq, digest=digest, at=at) for digest in digests),
        ]

    def details(key: Key) -> list[Column]:
        _, id, seq = key
        return [*_lookup(STREAMS, ["name"], id=id), *_lookup(EVENTS, ["body", "hash"], stream=id, seq=seq)]

    return Search([Index(key, labels.digest == digest) for digest in digests], shortcuts, conditions, details)


async def events(
    db: Database,
    digests: list[bytes],
    stream_digests: list[bytes],
    since: float | None,
    until: float | None,
    before: str | None,
    limit: int,
) -> list[Found]:
    low, high = _bounds(since, until, None if before is None else _event_key(before), 3)
    search = _event_search(digests, stream_digests)
    found: list[Found] = []
    while wanted := limit - len(found):
        rows = await _walk(db, search, low, high, wanted)
        # A label whose event was deleted from outside finds nothing, and must not cut the page short.
        found += [
            Found(Record(name, seq, body, hash), f"{at!r}_{id}_{seq}")
            for at, id, seq, name, body, hash in rows
            if name is not None and body is not None
        ]
        if len(rows) < wanted:
            break
        high = tuple(rows[-1][:3])
    return found


def _event_key(cursor: str) -> Key:
    try:
        at, id, seq = cursor.split("_")
        key = float(at), int(id), int(seq)
    except ValueError:
        raise _bad_cursor(cursor) from None
    if not (math.isfinite(key[0]) and 0 < key[1] < 2**63 and 0 < key[2] < 2**63):
        raise _bad_cursor(cursor)
    return key


def _bad_cursor(cursor: object) -> StoreError:
    return StoreError(f"{cursor!r:.80} is not a cursor of this store. Pass the cursor of a page's last item.")
