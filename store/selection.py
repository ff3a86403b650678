"""The streams that are in some states and have some labels, kept up to date from the newest records alone."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from counterfoil.store.database import Database, Rows
from counterfoil.store.errors import StoreError

Selected = tuple[float, int, str, int]
"""A stream's `created_at`, cursor, name and length."""

MOST_RECORDS_FOLLOWED = 20_000
"""After more than these, listing afresh is quicker."""
PATIENCE_SECONDS = 0.1
"""For PostgreSQL's commits under way, which listing afresh doesn't wait for."""

_STREAMS = "SELECT created_at, id, name, seq, state FROM counterfoil_streams s WHERE "
_GROWN = "id IN (SELECT stream FROM counterfoil_events WHERE {0} > {1:d} AND {0} <= {2:d})"
# As a scalar subquery, it can't be turned into a join that starts from the label.
_WITH_LABEL = " AND (SELECT 1 FROM counterfoil_stream_labels WHERE stream = s.id AND digest = ?) = 1"
_HASH = "SELECT hash FROM counterfoil_events WHERE {} = {:d}"


class _Mark(NamedTuple):
    """A place in the feed's order. The hash shows whether the same record is still there."""

    ordinal: int
    hash: bytes


class Selection:
    def __init__(self, db: Database, states: Sequence[str], labels: Sequence[bytes]) -> None:
        self._db, self._states, self._labels = db, states, labels
        self._by_cursor: dict[int, Selected] = {}
        self._all: frozenset[Selected] = frozenset()
        self._mark: _Mark | None = None
        self._lock = asyncio.Lock()

    async def current(self) -> frozenset[Selected]:
        async with self._lock:
            old, new = self._mark, await self._newest_mark()
            if old and old == new:
                return self._all
            if old and new and await self._leads(old, new):
                rows = await self._select(_GROWN.format(self._db.ordinal, old.ordinal, new.ordinal))
            else:
                rows = await self._select(f"state IN ({', '.join('?' * len(self._states))})", *self._states)
                self._by_cursor, self._all = {}, frozenset()
            for created_at, cursor, name, length, state in rows:
                if state in self._states:
                    self._by_cursor[cursor] = created_at, cursor, name, length
                else:
                    self._by_cursor.pop(cursor, None)
            if rows:
                self._all = frozenset(self._by_cursor.values())
            self._mark = new
            return self._all

    async def _select(self, condition: str, *values: str) -> Rows:
        query = _STREAMS + condition + _WITH_LABEL * len(self._labels)
        return await self._db.fetch(query, [*values, *self._labels])

    async def _newest_mark(self) -> _Mark | None:
        """None where there is no feed, as on a standby."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await self._mark_at(await self._db.settled_ordinal())
        return None

    async def _mark_at(self, ordinal: int) -> _Mark | None:
        rows = await self._db.fetch(_HASH.format(self._db.ordinal, ordinal))
        return _Mark(ordinal, rows[0][0]) if rows else None

    async def _leads(self, old: _Mark, new: _Mark) -> bool:
        return (
            0 < new.ordinal - old.ordinal <= MOST_RECORDS_FOLLOWED and await self._mark_at(old.ordinal) == old
        )
