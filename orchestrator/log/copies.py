"""Copies of a long session's messages, so that reading its history needn't fold every run.

The runs are the truth, and a copy is a cache. It is an event of the session's own stream, so it is sealed,
witnessed, moved and erased with the session. It is used only if it leads to the hash that a run has logged.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator.core.evolve import extend_history_by_json
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.records import MessagesCopied, SessionJoined
from counterfoil.orchestrator.log.streams import BrokenLog, Streams

LEAST_MESSAGES = 50
"""A history with fewer gets no copies: it is quick to fold, so they would only take space."""
LEAST_EVENTS = 100
"""One copy saves folding at least this many."""
MOST_BYTES = 2**18
"""Of one copy's messages. Larger ones are read from their runs, where they are most of the work anyway."""
FIRST_PAGE_EVENTS, MOST_PAGE_EVENTS = 8, 512


class Part(NamedTuple):
    """What one ended run, or several in a row, added to their session."""

    after: str | None
    """The run before the first of them."""
    run: str
    """The last of them."""
    lines: bytes = b""
    """Each message as the JSON that was hashed, and a line break. Empty if no agent ever started."""
    start_hash: str = ""
    end_hash: str = ""
    events: int = 0
    """How many are folded to get these messages. Zero once there is a copy."""


def batches(parts: Sequence[Part]) -> Iterator[slice]:
    """The stretches of these parts, which are in order, that are worth a copy."""
    start = events = size = 0
    for end, part in enumerate(parts, 1):
        events, size = events + part.events, size + len(part.lines)
        if not part.events or size > MOST_BYTES:
            start, events, size = end, 0, 0
        elif events >= LEAST_EVENTS:
            yield slice(start, end)
            start, events, size = end, 0, 0


def joined(parts: Sequence[Part]) -> Part:
    spoken = [part for part in parts if part.lines] or parts
    lines = b"".join(part.lines for part in parts)
    return Part(parts[0].after, parts[-1].run, lines, spoken[0].start_hash, spoken[-1].end_hash)


def pack(part: Part) -> db.Entry:
    messages = b64encode(zlib.compress(part.lines)).decode()
    return db.Entry(
        encode(MessagesCopied(after=part.after, run=part.run, history=part.start_hash, messages=messages))
    )


def unpack(stream: str, seq: int, copy: MessagesCopied) -> Part:
    """Its `end_hash` is worked out from its messages."""
    try:
        lines = zlib.decompress(b64decode(copy.messages))
    except (ValueError, zlib.error) as error:
        raise BrokenLog(stream, seq, f"its messages can't be unpacked: {error}") from error
    end_hash = reduce(extend_history_by_json, lines.splitlines(), copy.history)
    return Part(copy.after, copy.run, lines, copy.history, end_hash)


def check(stream: str, seq: int, copy: MessagesCopied, hash_before: str, hash_after: str) -> None:
    """Given the session's hashes, as the runs have them, at `copy.after` and at `copy.run`."""
    part = unpack(stream, seq, copy)
    start, end = (part.start_hash, part.end_hash) if part.lines else (hash_before, hash_before)
    if (start, end) != (hash_before, hash_after):
        raise not_what_was_said(stream, seq)


def not_what_was_said(stream: str, seq: int) -> BrokenLog:
    return BrokenLog(stream, seq, "its copy of the messages is not what the session's runs hold")


async def last_joined(streams: Streams, stream: str) -> tuple[SessionJoined | None, db.Head]:
    """The session's newest run, and the head of its stream."""
    last, head = await streams.last(stream)
    count = 1
    while isinstance(last, MessagesCopied) and count < head.seq:
        count *= 4
        events, head = await streams.read_from(stream, head.seq - count + 1, trusted=True)
        last = next((event for event in reversed(events) if not isinstance(event, MessagesCopied)), last)
    return (last if isinstance(last, SessionJoined) else None), head


class Copies:
    """Those of one session. Its stream is read from the end, and no further back than is needed."""

    def __init__(self, streams: Streams, stream: str) -> None:
        self._streams, self.stream = streams, stream
        self._head: db.Head | None = None
        self._unread = db.EMPTY
        """Where the events that have not been read end."""
        self._page_events = FIRST_PAGE_EVENTS
        self._runs: set[str] = set()
        self._found: dict[str, tuple[int, MessagesCopied]] = {}
        self.last_used = 0
        """The position of the copy that `ending_with` gave last."""

    async def ending_with(self, run_id: str) -> Part | None:
        await self._read_back_to(run_id)
        if run_id not in self._found:
            return None
        self.last_used, copy = self._found[run_id]
        return unpack(self.stream, self.last_used, copy)

    async def lacks(self, run_id: str) -> bool:
        """Whether no copy ends with this run. False too if the session has been erased."""
        await self._read_back_to(run_id)
        return run_id in self._runs and run_id not in self._found

    async def add(self, entries: Sequence[db.Entry], now: float) -> None:
        """Raises the store's `Conflict` if the stream has changed since it was read."""
        assert self._head
        await self._streams.append(db.Append(self.stream, self._head, entries, now))

    async def _read_back_to(self, run_id: str) -> None:
        """A copy is written after its last run has joined, so the search for it can end there."""
        if self._head is None:
            _, self._head = await self._streams.last(self.stream)
            self._unread = self._head
        while self._unread.seq and run_id not in self._found and run_id not in self._runs:
            events, self._unread = await self._streams.read_back(self.stream, self._unread, self._page_events)
            self._page_events = min(2 * self._page_events, MOST_PAGE_EVENTS)
            for seq, event in enumerate(events, self._unread.seq + 1):
                if isinstance(event, SessionJoined):
                    self._runs.add(event.run)
                elif isinstance(event, MessagesCopied):
                    self._found[event.run] = seq, event
