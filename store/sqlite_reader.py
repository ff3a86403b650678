"""Queries on a SQLite file, through aiosqlite, that never wait behind the writer."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

import aiosqlite

from counterfoil.store.database import CHUNK_ROWS, Rows
from counterfoil.store.sqlite_file import ReadOnlyConnection


async def start(connect: Callable[[], sqlite3.Connection]) -> aiosqlite.Connection:
    db = aiosqlite.Connection(connect, CHUNK_ROWS)
    # Or a store that is never closed would keep its process from exiting. aiosqlite has no option for it.
    db._thread.daemon = True
    return await db


class Reader:
    def __init__(self, path: Path, timeout: float) -> None:
        self.file = ReadOnlyConnection(path, timeout)
        self._db: aiosqlite.Connection | None = None
        self._turn = asyncio.Lock()
        self._asked = self._answered = 0

    @property
    def idle(self) -> bool:
        """Whether the thread is known to be at rest. A cancelled query goes on running in it."""
        return self._asked == self._answered and not self._turn.locked()

    async def fetch(self, query: str, parameters: Sequence[object]) -> Rows:
        while self._db is None or not self.file.takes_locks:
            async with self._turn:
                if self._db is None or not self.file.reusable():
                    await self._disconnect()
                    self._db = await start(self.file.open)
                with self.file.unless_changed():
                    rows = await self._ask(self._db, query, parameters)
                    if self.file.unchanged():
                        return rows
        return await self._ask(self._db, query, parameters)

    async def _ask(self, db: aiosqlite.Connection, query: str, parameters: Sequence[object]) -> Rows:
        number = self._asked = self._asked + 1
        rows = await db.execute_fetchall(query, parameters)
        self._answered = max(self._answered, number)
        return list(rows)

    async def close(self) -> None:
        async with self._turn:
            await self._disconnect()

    async def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db:
            await db.close()
