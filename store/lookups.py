"""The questions about streams and labels that one plain query answers."""

from collections.abc import AsyncIterator

from counterfoil.store.database import Database
from counterfoil.store.records import Head, Index, StreamInfo

NAMES_PER_PAGE = 500

_NAMES = "SELECT id, name, state FROM counterfoil_streams {} ORDER BY id DESC LIMIT {}"
_ANY_EVENT = "SELECT 1 FROM counterfoil_event_labels WHERE digest = ? LIMIT 1"
_IN_STATE = (
    "SELECT id, name, seq FROM counterfoil_streams WHERE state = ? {} ORDER BY created_at, id LIMIT {}"
)
_AFTER = "AND (created_at, id) > (SELECT created_at, id FROM counterfoil_streams WHERE id = {:d})"
_BETWEEN = """
SELECT name, seq, hash, seal, state, created_at, updated_at, id FROM counterfoil_streams
WHERE name >= ? AND name < ? ORDER BY name
"""
_INDEX = """
WITH s AS (SELECT id, kind, created_at FROM counterfoil_streams WHERE name = ?)
SELECT 'stream', 0, NULL, created_at, kind FROM s
UNION ALL
SELECT 'event', seq, digest, at, NULL FROM counterfoil_event_labels WHERE stream = (SELECT id FROM s)
UNION ALL
SELECT 'label', 0, digest, at, NULL FROM counterfoil_stream_labels WHERE stream = (SELECT id FROM s)
"""
_LAST_WITH = """
SELECT max(seq) FROM counterfoil_event_labels
WHERE digest = ? AND stream = (SELECT id FROM counterfoil_streams WHERE name = ?)
"""
_HASH = """
SELECT hash FROM counterfoil_events
WHERE stream = (SELECT id FROM counterfoil_streams WHERE name = ?) AND seq = {:d}
"""


async def any_event_has(db: Database, digest: bytes) -> bool:
    return bool(await db.fetch(_ANY_EVENT, [digest]))


async def names(db: Database) -> AsyncIterator[dict[str, str | None]]:
    rows = await db.fetch(_NAMES.format("", NAMES_PER_PAGE))
    while rows:
        yield {str(name): state for _, name, state in rows}
        rows = await db.fetch(_NAMES.format("WHERE id < ?", NAMES_PER_PAGE), [rows[-1][0]])


async def in_state(db: Database, prefix: str, state: str) -> AsyncIterator[dict[str, int]]:
    rows = await db.fetch(_IN_STATE.format("", NAMES_PER_PAGE), [state])
    while rows:
        yield {name: seq for _, name, seq in rows if name.startswith(prefix)}
        if len(rows) < NAMES_PER_PAGE:
            return
        rows = await db.fetch(_IN_STATE.format(_AFTER.format(rows[-1][0]), NAMES_PER_PAGE), [state])


async def between(db: Database, first: str, end: str) -> list[StreamInfo]:
    rows = await db.fetch(_BETWEEN, [first, end])
    return [StreamInfo(name, Head(seq, hash), *rest) for name, seq, hash, *rest in rows]


async def index(db: Database, stream: str) -> Index:
    found = Index(None, None, {}, {})
    for table, seq, digest, at, kind in await db.fetch(_INDEX, [stream]):
        if table == "stream":
            found = found._replace(kind=kind, created_at=at)
        else:
            (found.stream if table == "label" else found.events.setdefault(seq, {}))[digest] = at
    return found


async def hash_at(db: Database, stream: str, seq: int) -> bytes | None:
    rows = await db.fetch(_HASH.format(seq), [stream])
    return rows[0][0] if rows else None


async def last_with(db: Database, stream: str, digest: bytes) -> int | None:
    rows = await db.fetch(_LAST_WITH, [digest, stream])
    return rows[0][0] if rows and isinstance(rows[0][0], int) else None
