"""Every stream's records in one order, for a reader that must miss none.

Each record has an ordinal. On SQLite it is the rowid, which rises in the order of commits. On PostgreSQL
commits overtake each other, so a reader goes only as far as `Database.settled_ordinal` says.
"""

import asyncio
import re
from collections.abc import AsyncGenerator

from counterfoil.store.database import Database, Rows
from counterfoil.store.errors import BadCursor
from counterfoil.store.records import Record

FRESH_SECONDS = 0.25
"""Records that were read longer ago are read again, since they may have been replaced."""
FEWEST_PER_PAGE, MOST_PER_PAGE = 8, 512

_CURSOR = re.compile(r"([0-9a-f]{8})-([0-9]{1,18})-([0-9a-f]{8})")
_NAME = "(SELECT CAST(name AS TEXT) FROM counterfoil_streams WHERE id = stream)"
# A range of ordinals and no LIMIT, so that no query plan can read more than a page.
_PAGE = """
WITH next AS (SELECT min({ordinal}) AS start FROM counterfoil_events WHERE {ordinal} > {after:d})
SELECT {ordinal}, CAST(hash AS BLOB), {name}, seq,
    CASE WHEN substr({name}, 1, {length:d}) = ? THEN CAST(body AS BLOB) END
FROM counterfoil_events
WHERE {ordinal} >= (SELECT start FROM next) AND {ordinal} < (SELECT start FROM next) + {size:d}
ORDER BY 1
"""
_HASH = "SELECT CAST(hash AS BLOB) FROM counterfoil_events WHERE {ordinal} = {after:d}"


class Feed:
    """One reader's place: the ordinal of the last record that it passed, and the start of its hash."""

    def __init__(self, database: Database, prefix: str, cursor: str | None) -> None:
        self._db, self._prefix = database, prefix
        self._ordinal, self._hash = 0, ""
        self._page_size = FEWEST_PER_PAGE
        if cursor is not None:
            found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
            if not found or found[1] != database.id[:8]:
                raise BadCursor(f"{cursor!r:.80} is not a cursor of this store's feed. Give the last item's.")
            self._ordinal, self._hash = int(found[2]), found[3]

    async def catch_up(self) -> AsyncGenerator[tuple[str, Record], None]:
        """The records that had been committed when this began, each with its cursor."""
        clock, end = asyncio.get_running_loop().time, await self._db.settled_ordinal()
        await self._refuse_if_put_back(end)
        while self._ordinal < end:
            stale_at, passed = clock() + FRESH_SECONDS, 0
            rows = [row for row in await self._page() if row[0] <= end]
            if not rows:
                return
            for ordinal, hash, stream, seq, body in rows:
                self._ordinal, self._hash, passed = ordinal, hash[:4].hex(), passed + 1
                if body is not None:
                    yield f"{self._db.id[:8]}-{ordinal}-{self._hash}", Record(stream, seq, body, hash)
                if clock() > stale_at:
                    break
            # A slow reader gets small pages, so that little is read twice.
            self._page_size = max(FEWEST_PER_PAGE, min(2 * passed, MOST_PER_PAGE))

    async def _page(self) -> Rows:
        values = {"after": self._ordinal, "size": self._page_size, "length": len(self._prefix)}
        return await self._db.fetch(
            _PAGE.format(name=_NAME, **values, ordinal=self._db.ordinal), [self._prefix]
        )

    async def _refuse_if_put_back(self, end: int) -> None:
        """A record that is gone was replaced. Another in its place means that ordinals were given twice."""
        rows = await self._db.fetch(_HASH.format(after=self._ordinal, ordinal=self._db.ordinal))
        if self._ordinal > end or any(hash[:4].hex() != self._hash for (hash,) in rows):
            raise BadCursor(
                "The store no longer leads to this cursor, as happens when a backup is restored. Going on "
                "could miss records, so read the feed from an earlier cursor, or from its start."
            )
