"""The statements of one commit on SQLite, which run on the writer's thread."""

import sqlite3
from collections.abc import Generator, Sequence
from functools import cache
from itertools import count, repeat
from typing import Any, TypeVar

from counterfoil.store import schema
from counterfoil.store.changes import Call, Stream, apply, kind_of, names_in, new_rows
from counterfoil.store.database import Rows
from counterfoil.store.errors import StoreError
from counterfoil.store.records import Head
from counterfoil.store.sqlite_file import transaction

T = TypeVar("T")

# An edit from outside can leave any type in any column, and a verifier must still be handed the right ones.
HASH, SEAL, BODY = (f"CAST({column} AS BLOB)" for column in ("hash", "seal", "body"))
SEQ = "CAST(seq AS INTEGER)"
_STREAMS = f"SELECT name, id, {SEQ}, {HASH}, {SEAL}, state, created_at FROM counterfoil_streams WHERE name IN"
_EVENTS = "counterfoil_events"
COLUMNS_WITH_ORDINAL = schema.COLUMNS | {_EVENTS: f"{schema.COLUMNS[_EVENTS]}, rowid"}
LAST_ORDINAL = "SELECT coalesce(max(rowid), 0) FROM counterfoil_events"


def batches(rows: Sequence[T]) -> Generator[Sequence[T], None, None]:
    """Many rows to a statement, since each step must win the GIL back from a busy event loop.

    Only a few sizes occur, so that the statements stay in the connection's cache.
    """
    start = 0
    while left := len(rows) - start:
        size = left if left <= 8 else min(1 << left.bit_length() - 1, 512)
        yield rows[start : start + size]
        start += size


def marks(number: int) -> str:
    return f"({'?,' * (number - 1)}?)"


@cache
def _insert_statement(table: str, rows: int, clause: str) -> str:
    columns = COLUMNS_WITH_ORDINAL[table]
    values = ",".join([marks(len(columns.split(",")))] * rows)
    return f"INSERT INTO {table} ({columns}) VALUES {values} {clause}"


def insert(db: sqlite3.Connection, table: str, rows: Rows, clause: str = "") -> int:
    """Gives the last row's ordinal, if the table has those."""
    last = None
    for batch in batches(rows):
        values = [value for row in batch for value in row]
        last = db.execute(_insert_statement(table, len(batch), clause), values).lastrowid
    return last or 0


def _streams(db: sqlite3.Connection, names: list[str]) -> dict[str, Stream]:
    return {
        name: Stream(name, id, Head(seq, hash), seal, state, created_at, stored=True)
        for batch in batches(names)
        for name, id, seq, hash, seal, state, created_at in db.execute(
            f"{_STREAMS} {marks(len(batch))}", batch
        )
    }


def commit(db: sqlite3.Connection, calls: list[Call]) -> tuple[list[StoreError | None], range]:
    """Gives how each call fared, and the ordinals of the new events."""
    names = names_in(calls)
    with transaction(db, "IMMEDIATE"):
        stored = _streams(db, names)
        streams = {name: stored.get(name) or Stream(name) for name in names}
        outcomes = apply(calls, streams)
        changed = [stream for stream in streams.values() if stream.writes]
        _save_streams(db, changed)
        added, wiped = new_rows(changed), [stream.id for stream in changed if stream.wiped]
        # Left to itself, SQLite would use a deleted last row's ordinal again, behind a feed's reader.
        ordinals = count(db.execute(LAST_ORDINAL).fetchone()[0] + 1) if wiped else repeat(None)
        events = [(*row, next(ordinals)) for row in added.pop(_EVENTS)]
        for id in wiped:
            for table in schema.CONTENT_TABLES:
                db.execute(f"DELETE FROM {table} WHERE stream = ?", (id,))
        end = insert(db, _EVENTS, events) + 1
        for table, rows in added.items():
            insert(db, table, rows, schema.ON_CONFLICT.get(table, ""))
    return outcomes, range(end - len(events), end)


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
    insert(db, "counterfoil_streams", moved, update)
    # Naming the state rewrites its index, even when the value is the same.
    insert(db, "counterfoil_streams", restated, f"{update}, state = excluded.state")
