"""A group commit on PostgreSQL: read the streams' rows, then write everything in one statement.

No transaction stays open between the two, so a frozen process holds up nobody. Instead the statement fails
if a row has changed since it was read, and the group is judged again.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from asyncpg import exceptions

from counterfoil.store import schema
from counterfoil.store.changes import Call, Stream, apply, kind_of, names_in, new_rows
from counterfoil.store.errors import Damaged, StoreError
from counterfoil.store.postgres_pool import Connection
from counterfoil.store.records import Head

_READ = """
SELECT wanted, coalesce(id, nextval('counterfoil_streams_id_seq')), s.xmin, seq, hash, seal, state, created_at
FROM unnest($1::text[]) AS wanted LEFT JOIN counterfoil_streams s ON name = wanted COLLATE "C"
"""

# The UPDATE runs before the INSERTs. A row that has changed gets a null seq, which the table refuses.
_WRITE = """
WITH streams AS (
    INSERT INTO counterfoil_streams (id, name, kind, seq, hash, seal, state, created_at, updated_at)
    SELECT * FROM unnest($8::int8[], $9::text[], $10::text[], $11::int8[], $12::bytea[], $13::bytea[],
                         $14::text[], $15::float8[], $16::float8[]) ORDER BY 2
), events AS (
    INSERT INTO counterfoil_events (stream, seq, body, hash)
    SELECT * FROM unnest($17::int8[], $18::int8[], $19::bytea[], $20::bytea[])
), event_labels AS (
    INSERT INTO counterfoil_event_labels (stream, seq, digest, at)
    SELECT * FROM unnest($21::int8[], $22::int8[], $23::bytea[], $24::float8[])
), stream_labels AS (
    INSERT INTO counterfoil_stream_labels (stream, digest, at)
    SELECT * FROM unnest($25::int8[], $26::bytea[], $27::float8[]) ON CONFLICT DO NOTHING
)
UPDATE counterfoil_streams s
SET seq = CASE WHEN s.xmin = u.version THEN u.seq END,
    hash = u.hash, seal = u.seal, state = u.state, updated_at = u.at
FROM unnest($1::int8[], $2::xid[], $3::int8[], $4::bytea[], $5::bytea[], $6::text[], $7::float8[])
    AS u (id, version, seq, hash, seal, state, at)
WHERE s.id = u.id
"""

# A write is there if its last record is. While that record is still the head, the seal must be ours too.
_LANDED = """
SELECT w.call
FROM unnest($1::int8[], $2::text[], $3::int8[], $4::bytea[], $5::bytea[], $6::bool[])
    AS w (call, name, seq, hash, seal, replaces)
JOIN counterfoil_streams s ON s.name = w.name COLLATE "C"
JOIN counterfoil_events e ON e.stream = s.id AND e.seq = w.seq AND e.hash = w.hash
WHERE CASE WHEN s.seq = w.seq THEN s.seal IS NOT DISTINCT FROM w.seal ELSE NOT w.replaces END
"""


class Commit:
    """One group of calls, through as many attempts as it takes."""

    def __init__(self, calls: list[Call], location: str) -> None:
        self._calls, self._location = calls, location
        self.in_doubt: set[int] = set()  # calls that were sent on a connection which never answered

    async def attempt(self, connection: Connection) -> list[StoreError | None]:
        while True:
            try:
                return await self._judge_and_write(connection)
            except (exceptions.NotNullViolationError, exceptions.DeadlockDetectedError) as error:
                if error.as_dict().get("column_name", "seq") != "seq":
                    raise
            except exceptions.UniqueViolationError as error:
                if error.as_dict().get("constraint_name") != "counterfoil_streams_by_name":
                    raise Damaged(self._location) from error

    async def _judge_and_write(self, connection: Connection) -> list[StoreError | None]:
        streams, rows = {}, await connection.fetch(_READ, names_in(self._calls))
        for name, id, version, seq, hash, seal, state, created_at in rows:
            streams[name] = (
                Stream(name, id)
                if version is None
                else Stream(name, id, Head(seq, hash), seal, state, created_at, stored=True, version=version)
            )
        # Asked after the rows were read: a lost write that lands later than this makes ours fail.
        landed = await self._landed(connection) if self.in_doubt else set()
        left = {n: call for n, call in enumerate(self._calls) if n not in landed}
        outcomes = dict(zip(left, apply(left.values(), streams), strict=True))
        if changed := [stream for stream in streams.values() if stream.writes]:
            earlier = self.in_doubt
            self.in_doubt = earlier | {n for n, conflict in outcomes.items() if not conflict}
            try:
                await _write(connection, sorted(changed, key=lambda stream: stream.id))
            except (exceptions.IntegrityConstraintViolationError, exceptions.TransactionRollbackError):
                self.in_doubt = earlier
                raise
        for n in self.in_doubt - landed:
            if outcomes[n] and not any(write.events and not write.replaces for write in left[n]):
                outcomes[n] = unknown(self._location)  # it would have left no record to look for
        return [outcomes.get(n) for n in range(len(self._calls))]

    async def _landed(self, connection: Connection) -> set[int]:
        evidence = []
        for n in self.in_doubt:
            streams = {name: Stream(name) for name in names_in([self._calls[n]])}
            for write in self._calls[n]:
                streams[write.stream].take(write)
            evidence += [
                (n, s.name, *s.head, s.seal, s.wiped)
                for s in streams.values()
                if any(w.events for w in s.writes)
            ]
        # All of a call's streams must show it, since a rival may have written the same bytes to one of them.
        sought = Counter(n for n, *_ in evidence)
        found = Counter(n for (n,) in await connection.fetch(_LANDED, *_columns(evidence, 6)))
        return {n for n in found if found[n] == sought[n]}


def unknown(location: str) -> StoreError:
    return StoreError(
        f"The connection to {location} was lost during a write, which may or may not have been kept. "
        "When the server is back, read the stream before writing again."
    )


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


async def _write(connection: Connection, streams: list[Stream]) -> None:
    old = [(s.id, s.version, *s.head, s.seal, s.state, s.updated_at) for s in streams if s.stored]
    new = [
        (s.id, s.name, kind_of(s.name), *s.head, s.seal, s.state, s.created_at, s.updated_at)
        for s in streams
        if not s.stored
    ]
    arrays = _columns(old, 7) + _columns(new, 9)
    for table, rows in new_rows(streams).items():
        arrays += _columns(rows, len(schema.COLUMNS[table].split()))
    if not (wiped := [stream.id for stream in streams if stream.wiped]):
        await connection.execute(_WRITE, *arrays)
        return
    async with connection.transaction():
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        for table in schema.CONTENT_TABLES:
            await connection.execute(f"DELETE FROM {table} WHERE stream = ANY($1)", wiped)
        await connection.execute(_WRITE, *arrays)
