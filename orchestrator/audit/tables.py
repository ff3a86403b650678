"""The store's tables, read directly. Its searches can't be used to audit the index that they run on."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from counterfoil.store import Store
from counterfoil.store.database import Rows

PAGE = 500

_STREAMS = "SELECT id, name, state FROM counterfoil_streams {} ORDER BY id DESC LIMIT {}"
_INDEX = """
WITH s AS (SELECT id, kind, created_at FROM counterfoil_streams WHERE name = ?)
SELECT 'stream', 0, NULL, created_at, kind FROM s
UNION ALL
SELECT 'event', seq, digest, at, NULL FROM counterfoil_event_labels WHERE stream = (SELECT id FROM s)
UNION ALL
SELECT 'label', 0, digest, at, NULL FROM counterfoil_stream_labels WHERE stream = (SELECT id FROM s)
"""
_HASH = """
SELECT hash FROM counterfoil_events
WHERE stream = (SELECT id FROM counterfoil_streams WHERE name = ?) AND seq = {:d}
"""


class Index(NamedTuple):
    """All that a search goes by for one stream. Each label's digest has the time that it is sorted under."""

    kind: str | None
    created_at: float | None
    stream: dict[bytes, float]
    events: dict[int, dict[bytes, float]]


async def _fetch(store: Store, query: str, *parameter: object) -> Rows:
    db = store._db
    return await db.fetch(query if db.dialect == "sqlite" else query.replace("?", "$1"), parameter)


async def pages(store: Store) -> AsyncIterator[dict[str, str | None]]:
    """The name and state of every stream that existed at the start, newest first."""
    rows = await _fetch(store, _STREAMS.format("", PAGE))
    while rows:
        yield {str(name): state for _, name, state in rows}
        rows = await _fetch(store, _STREAMS.format("WHERE id < ?", PAGE), rows[-1][0])


async def index(store: Store, stream: str) -> Index:
    found = Index(None, None, {}, {})
    for table, seq, digest, at, kind in await _fetch(store, _INDEX, stream):
        if table == "stream":
            found = found._replace(kind=kind, created_at=at)
        else:
            (found.stream if table == "label" else found.events.setdefault(seq, {}))[digest] = at
    return found


async def hash_at(store: Store, stream: str, seq: int) -> bytes | None:
    rows = await _fetch(store, _HASH.format(seq), stream)
    return rows[0][0] if rows else None
