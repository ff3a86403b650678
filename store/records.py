"""The values that go into a store and come out of it, and the two hashes of its format."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import NamedTuple

Label = tuple[str, str]


class Head(NamedTuple):
    """Where a stream ends: its last record's number, counted from 1, and hash."""

    seq: int
    hash: bytes


EMPTY = Head(0, bytes(32))


def chain(head: Head, body: bytes) -> Head:
    """The head that a stream has once `body` follows `head`."""
    return Head(head.seq + 1, next_hash(head.hash, body))


def next_hash(previous: bytes, body: bytes) -> bytes:
    digest = sha256(previous)
    digest.update(body)
    return digest.digest()


def label_digest(label: Label) -> bytes:
    """What the index holds for a label: 12 bytes, whatever the text and however long."""
    key, value = label
    return sha256(f"{len(key)}:{key}{value}".encode(errors="surrogatepass")).digest()[:12]


class Entry(NamedTuple):
    """A record to be written, with the labels that `Store.find` will know it by."""

    body: bytes
    labels: tuple[Label, ...] = ()


Sealer = Callable[[Sequence[tuple[str, Head]]], Sequence[bytes]]
"""Gives a seal for each stream's name and new head."""


class Append(NamedTuple):
    """Entries for one stream, to be written only if its head is still `after`.

    `at` is in epoch seconds. `seal` is kept with the new head, in place of the last one. A function in
    its place is called just before the commit, once for all the appends in it that have that function.
    `state` replaces the stream's unless it is None. `labels` join those of the stream as a whole.
    """

    stream: str
    after: Head
    entries: Sequence[Entry]
    at: float
    seal: bytes | Sealer | None = None
    state: str | None = None
    labels: Sequence[Label] = ()


class Record(NamedTuple):
    stream: str
    seq: int
    body: bytes
    hash: bytes


class Page(NamedTuple):
    """Records of a stream, with its head, seal and state at the same instant. None of it is verified."""

    records: list[Record]
    head: Head
    seal: bytes | None
    state: str | None


class StreamInfo(NamedTuple):
    name: str
    head: Head
    seal: bytes | None
    state: str | None
    created_at: float
    updated_at: float
    cursor: int


class Found(NamedTuple):
    record: Record
    cursor: str

    @property
    def order(self) -> tuple[float, ...]:
        """What a search sorts by, for merging the results of several."""
        return tuple(map(float, self.cursor.split("_")))


class Index(NamedTuple):
    """All that searches go by for one stream. Each `label_digest` has the time that it is sorted under."""

    kind: str | None
    created_at: float | None
    stream: dict[bytes, float]
    events: dict[int, dict[bytes, float]]
    """By `seq`, for the events that have labels."""
