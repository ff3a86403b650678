"""What a group of appends does to the tables. Both databases follow this one rule."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from counterfoil.store.errors import Conflict, StoreError
from counterfoil.store.records import EMPTY, Append, Head, Sealer, label_digest, next_hash

MAX_NAME_BYTES = 1024
MAX_CALL_BYTES = 256 * 2**20
ROW_OVERHEAD_BYTES = 64


@dataclass(slots=True)
class Write:
    """An append that has been checked and hashed, so that it can't fail the group that it joins."""

    stream: str
    after: Head
    head: Head
    at: float
    seal: bytes | None
    state: str | None
    replaces: bool
    events: list[tuple[int, bytes, bytes]]  # seq, body, hash
    event_labels: list[tuple[int, bytes]]  # seq, digest
    labels: set[bytes]
    sealer: Sealer | None


Call = list[Write]


def storable(name: str) -> bool:
    """Whether both databases can keep and index this text as it is."""
    try:
        return "\0" not in name and len(name.encode()) <= MAX_NAME_BYTES
    except UnicodeEncodeError:
        return False


def kind_of(name: str) -> str:
    """A name up to and including its first slash; empty if it has none."""
    return name[: name.find("/") + 1]


def size_of(appends: Sequence[Append]) -> int:
    """About how many bytes one caller's appends are."""
    size = 0
    for append in appends:
        size += ROW_OVERHEAD_BYTES * (1 + len(append.labels)) + (
            len(append.seal) if isinstance(append.seal, bytes) else 0
        )
        for body, labels in append.entries:
            size += ROW_OVERHEAD_BYTES * (1 + len(labels)) + len(body)
    if size > MAX_CALL_BYTES:
        raise StoreError(f"One call may write 256 MiB, and this is {size:,} bytes. Split it up.")
    return size


def prepare(appends: Sequence[Append], *, replaces: bool) -> Call:
    return [_write(append, replaces) for append in appends]


def _write(append: Append, replaces: bool) -> Write:
    stream, after, entries, at, seal, state, labels = append
    if not stream or not storable(stream) or not storable(state or ""):
        raise StoreError(
            f"Stream {stream[:80]!r} needs a name, and a state if any, of at most {MAX_NAME_BYTES} bytes "
            "of UTF-8 without NUL. Hash or escape text that comes from users."
        )
    if not math.isfinite(at):
        raise StoreError(f"An append's time must be a finite number of epoch seconds, not {at}.")
    seal, sealer = (None, seal) if callable(seal) else (seal, None)
    if not isinstance(seal, bytes | None) or not isinstance(state, str | None):
        raise TypeError("A seal must be bytes, a function or None, and a state text or None.")
    seq, hash = EMPTY if replaces else after
    events, event_labels = [], []
    for body, entry_labels in entries:
        seq, hash = seq + 1, next_hash(hash, body)
        events.append((seq, bytes(body), hash))
        if entry_labels:
            event_labels += [(seq, digest) for digest in {*map(label_digest, entry_labels)}]
    head, digests = Head(seq, hash), {*map(label_digest, labels)}
    return Write(stream, after, head, float(at), seal, state, replaces, events, event_labels, digests, sealer)


def add_seals(calls: Iterable[Call]) -> None:
    """Ask each function that stands in for a seal."""
    waiting: dict[Sealer, list[Write]] = {}
    for call in calls:
        for write in call:
            if write.sealer:
                waiting.setdefault(write.sealer, []).append(write)
    for sealer, writes in waiting.items():
        for write, seal in zip(writes, sealer([(each.stream, each.head) for each in writes]), strict=True):
            write.seal = seal


@dataclass(slots=True)
class Stream:
    """A stream's row as read from the database, then as `apply` leaves it."""

    name: str
    id: int = 0
    head: Head = EMPTY
    seal: bytes | None = None
    state: str | None = None
    created_at: float = 0.0
    updated_at: float = 0.0
    stored: bool = False
    version: int = 0  # PostgreSQL's, which changes whenever the row does
    restated: bool = False
    wiped: bool = False
    writes: list[Write] = field(default_factory=list)

    def take(self, write: Write) -> None:
        if not self.stored and not self.writes:
            self.created_at = write.at
        if write.replaces:
            self.wiped = True
            self.writes.clear()
        if write.events or write.replaces or write.seal is not None:
            self.seal = write.seal
        if write.state is not None and write.state != self.state:
            self.state, self.restated = write.state, True
        self.head, self.updated_at = write.head, write.at
        self.writes.append(write)


def names_in(calls: Iterable[Call]) -> list[str]:
    return list(dict.fromkeys(write.stream for call in calls for write in call))


def apply(calls: Iterable[Call], streams: Mapping[str, Stream]) -> list[StoreError | None]:
    """Give `streams` each call in turn, whole or not at all, and say how each fared."""
    outcomes: list[StoreError | None] = []
    for call in calls:
        outcomes.append(conflict := _conflict(call, streams))
        if conflict is None:
            for write in call:
                streams[write.stream].take(write)
    return outcomes


def _conflict(call: Call, streams: Mapping[str, Stream]) -> Conflict | None:
    moved: dict[str, Head] = {}
    for write in call:
        head = moved.get(write.stream) or streams[write.stream].head
        if head != write.after:
            return Conflict(
                f"Stream {write.stream!r} is at record {head.seq}, and its head is not the one expected "
                f"(record {write.after.seq}). Nothing was written. Read it again and retry."
            )
        moved[write.stream] = write.head
    return None


def new_rows(streams: Iterable[Stream]) -> dict[str, list[tuple[object, ...]]]:
    """The rows to add to each table but the streams' own, with columns as in `schema.COLUMNS`."""
    events: list[tuple[object, ...]] = []
    event_labels: list[tuple[object, ...]] = []
    stream_labels: list[tuple[object, ...]] = []
    for stream in streams:
        id = stream.id
        for write in stream.writes:
            events += [(id, *event) for event in write.events]
            event_labels += [(id, seq, digest, write.at) for seq, digest in write.event_labels]
            stream_labels += [(id, digest, stream.created_at) for digest in write.labels]
    return {
        "counterfoil_events": events,
        "counterfoil_event_labels": event_labels,
        "counterfoil_stream_labels": stream_labels,
    }
