"""Finding streams and events by label, newest first.

Each condition of a search has an index that sorts by time. A query planner can't know which is the rarest,
so it is not asked: we walk back through time in windows, each along the index that is sparsest there, and
look the other conditions up row by row. A search so costs about what its rarest condition does.

The queries are plain SQL, because loading a query builder would stall the event loop for half a second.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from counterfoil.store.changes import kind_of
from counterfoil.store.database import Database, Rows
from counterfoil.store.errors import BadCursor
from counterfoil.store.records import Found, Head, Record, StreamInfo

Key = tuple[Any, ...]  # (time, stream id) for a stream, (time, stream id, seq) for an event
Values = Mapping[str, object]
"""For the `:name`s in a query. No caller's text is ever part of the query itself."""

FIRST_WINDOW = 256
_STREAMS, _EVENTS = "counterfoil_streams", "counterfoil_events"
_STREAM_LABELS, _EVENT_LABELS = "counterfoil_stream_labels", "counterfoil_event_labels"
_PARAMETER = re.compile(r":([a-z_0-9]+)")


class Index(NamedTuple):
    """The keys that meet one condition, as a query with the columns `at`, `id` and, for events, `seq`."""

    keys: str
    preamble: str = ""
    """A `WITH` clause that it needs."""


class Shortcut(NamedTuple):
    """A condition whose keys aren't in order of time: quick only if `streams` turn out to be few."""

    streams: str
    keys: Index


class Search(NamedTuple):
    """In `conditions` and `details`, `k` is the row of the key."""

    key: tuple[str, ...]
    indexes: list[Index]
    shortcuts: list[Shortcut]
    conditions: list[str]
    details: list[str]
    values: Values


async def _fetch(db: Database, query: str, values: Values) -> Rows:
    return await db.fetch(_PARAMETER.sub("?", query), [values[name] for name in _PARAMETER.findall(query)])


def _lookup(column: str, table: str, where: str) -> str:
    return f"(SELECT {column} FROM {table} AS r WHERE {where})"


def _has(table: str, where: str) -> str:
    """Unlike EXISTS, a scalar subquery can't be turned into a join that starts from the wrong side."""
    return f"{_lookup('1', table, where)} IS NOT NULL"


def _newest_first(search: Search) -> str:
    return "ORDER BY " + ", ".join(f"k.{column} DESC" for column in search.key)


def _between(search: Search, index: Index, conditions: Sequence[str] = ()) -> str:
    """The keys from `:low_...` up to `:high_...`."""
    key, low, high = (
        ", ".join(start + column for column in search.key) for start in ("k.", ":low_", ":high_")
    )
    where = " AND ".join([f"({key}) >= ({low})", f"({key}) < ({high})", *conditions])
    return f"SELECT {key} FROM ({index.keys}) AS k WHERE {where} {_newest_first(search)}"


def _values(search: Search, low: Key, high: Key) -> Values:
    ends = {"low": low, "high": high}
    named = {f"{end}_{name}": key[at] for end, key in ends.items() for at, name in enumerate(search.key)}
    return {**search.values, **named}


async def _sparsest(db: Database, search: Search, low: Key, high: Key, window: int) -> tuple[Index, Key]:
    """The index on which `window` rows reach furthest back from `high`, and how far that is."""
    reaches, values = [], _values(search, low, high)
    for index in search.indexes:
        edge = await _fetch(db, f"{_between(search, index)} LIMIT 1 OFFSET {window:d}", values)
        if not edge:
            return index, low
        reaches.append((index, tuple(edge[0])))
    for shortcut in search.shortcuts:
        if not await _fetch(db, f"{shortcut.streams} LIMIT 1 OFFSET {window // 8:d}", values):
            return shortcut.keys, low
    return min(reaches, key=lambda reach: reach[1])


async def _walk(db: Database, search: Search, low: Key, high: Key, limit: int) -> Rows:
    """Up to `limit` matches, each a key and then its details."""
    rows: list[Sequence[Any]] = []
    window = max(FIRST_WINDOW, 2 * limit)
    columns = ", ".join(["k.*", *search.details])
    while len(rows) < limit and low < high:
        index, edge = await _sparsest(db, search, low, high, window)
        keys = f"{_between(search, index, search.conditions)} LIMIT {limit - len(rows):d}"
        query = f"{index.preamble} SELECT {columns} FROM ({keys}) AS k {_newest_first(search)}"
        rows += await _fetch(db, query, _values(search, edge, high))
        high, window = edge, window * 4
    return rows


def _bounds(since: float | None, until: float | None, before: Key | None, width: int) -> tuple[Key, Key]:
    zeros = (0,) * (width - 1)
    low = (-math.inf if since is None else float(since), *zeros)
    high = (math.inf if until is None else float(until), *zeros)
    return low, min(high, before or high)


def _after_all_with(prefix: str) -> str | None:
    """The first name that is past all those with this prefix, if there is one."""
    stem = prefix.rstrip("\U0010ffff")
    if not stem:
        return None
    following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # surrogates aren't text
    return stem[:-1] + chr(following)


def _stream_search(prefix: str, digests: list[bytes], state: str | None) -> Search:
    labels = {f"label_{number}": digest for number, digest in enumerate(digests)}
    kind, past_prefix = kind_of(prefix), _after_all_with(prefix)
    has_prefix = "name >= :prefix" + (" AND name < :past_prefix" if past_prefix else "")
    by_time = f"SELECT created_at AS at, id FROM {_STREAMS}"

    indexes = [
        Index(f"SELECT at, stream AS id FROM {_STREAM_LABELS} WHERE digest = :{name}") for name in labels
    ]
    if state is not None:
        indexes.append(Index(f"{by_time} WHERE state = :state"))
    indexes.append(Index(f"{by_time} WHERE kind = :kind" if kind else by_time))
    named = f"{by_time} WHERE {has_prefix}"
    shortcut = Shortcut(named, Index("SELECT at, id FROM few", f"WITH few AS MATERIALIZED ({named})"))

    conditions = [
        _has(_STREAM_LABELS, f"stream = k.id AND digest = :{name} AND r.at = k.at") for name in labels
    ]
    conditions.append(_lookup(has_prefix, _STREAMS, "r.id = k.id"))
    if state is not None:
        conditions.append(_lookup("state = :state", _STREAMS, "r.id = k.id"))
    # An edit from outside can leave text in a SQLite BLOB column, so those are cast.
    columns = ["name", "seq", "CAST(hash AS BLOB)", "CAST(seal AS BLOB)", "state", "updated_at"]
    details = [_lookup(column, _STREAMS, "r.id = k.id") for column in columns]
    values = {**labels, "prefix": prefix, "past_prefix": past_prefix, "kind": kind, "state": state}
    return Search(("at", "id"), indexes, [shortcut] if prefix != kind else [], conditions, details, values)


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
        query = f"SELECT created_at, id FROM {_STREAMS} WHERE id = :id"
        cursors = await _fetch(db, query, {"id": before}) if 0 < before < 2**63 else []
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
    labels = {f"label_{number}": digest for number, digest in enumerate(digests)}
    stream_labels = {f"stream_label_{number}": digest for number, digest in enumerate(stream_digests)}
    by_time = f"SELECT at, stream AS id, seq FROM {_EVENT_LABELS}"
    indexes = [Index(f"{by_time} WHERE digest = :{name}") for name in labels]

    shortcuts = []
    for name in stream_labels:
        labelled = f"SELECT stream FROM {_STREAM_LABELS} WHERE digest = :{name}"
        theirs = f"SELECT at, stream, seq, digest FROM {_EVENT_LABELS} WHERE stream IN ({labelled})"
        keys = "SELECT at, stream AS id, seq FROM few WHERE digest = :label_0"
        shortcuts.append(Shortcut(labelled, Index(keys, f"WITH few AS MATERIALIZED ({theirs})")))

    this_event = "stream = k.id AND r.seq = k.seq"
    conditions = [
        *(_has(_STREAM_LABELS, f"stream = k.id AND digest = :{name}") for name in stream_labels),
        *(_has(_EVENT_LABELS, f"{this_event} AND digest = :{name} AND r.at = k.at") for name in labels),
    ]
    details = [
        _lookup("name", _STREAMS, "r.id = k.id"),
        *(_lookup(f"CAST({column} AS BLOB)", _EVENTS, this_event) for column in ("body", "hash")),
    ]
    return Search(("at", "id", "seq"), indexes, shortcuts, conditions, details, labels | stream_labels)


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


def _bad_cursor(cursor: object) -> BadCursor:
    return BadCursor(f"{cursor!r:.80} is not a cursor of this store. Pass the cursor of a page's last item.")
