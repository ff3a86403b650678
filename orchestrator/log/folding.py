"""Folding a tenant's stream of changes into its graph, a page of events at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import anyio

from counterfoil import store as db
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log.large_changes import pieces_of
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.records import RELATIONS, revision_hash
from counterfoil.orchestrator.log.streams import BrokenLog, check_chain
from counterfoil.relations import RelationError
from counterfoil.relations.packed import PackedGraph, Packer, model_from_note
from counterfoil.relations.sources import ModelSource

T = TypeVar("T")

PAGE_BYTES = 2**20
FIRST_PAGE_EVENTS, MOST_PAGE_EVENTS = 8, 256
EVENT_OVERHEAD_BYTES = 100


class Folded(NamedTuple):
    """A graph, and the place in the stream that it stands for."""

    graph: PackedGraph
    head: db.Head = db.EMPTY
    weight: int = 0
    """The size of the events up to here, which is a measure of the time that they take to fold."""


def configured_at(graph: PackedGraph, revision: int) -> ModelSource | None:
    """The last model up to this revision that came from an orchestrator's `relation_model`."""
    return model_from_note(graph.note("configured", revision))


def recorded_hash(graph: PackedGraph, revision: int) -> str:
    """The `revision_hash` of any revision of a graph that keeps its past."""
    return graph.note("hash", revision) or ""


def replaced_revision(tenant: str, revision: int) -> str:
    """What is wrong with a run whose `revision_hash` is not the stream's."""
    stream = RELATIONS + tenant
    return f"revision {revision} of {stream} is not the one that it read: that stream was put back"


async def in_thread_if_over_a_page(size: int, work: Callable[[], T]) -> T:
    """For hashing, compressing and joining bytes, all of which let go of the GIL."""
    return (
        await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
        if size > PAGE_BYTES
        else work()
    )


async def check_large_chain(stream: str, records: list[db.Record], head: db.Head, pacer: Pacer) -> db.Head:
    """`check_chain`, where one event may be too large to hash on the event loop."""
    for record in records:
        await pacer.pause()
        extended = await in_thread_if_over_a_page(len(record.body), partial(db.chain, head, record.body))
        if extended != (record.seq, record.hash):
            await check_chain(stream, [record], head)  # which says what is wrong
        head = extended
    return head


async def check_changes(records: list[db.Record], pacer: Pacer) -> None:
    """Raises `BrokenLog` unless each record can be read as a change."""
    for record in records:
        try:
            for _ in pieces_of(record.body):
                await pacer.pause()
        except LogError as error:
            raise BrokenLog(record.stream, record.seq, str(error)) from error


class Folder:
    """Checks the chain as it goes. Its caller checks the seal before anything relies on the result."""

    def __init__(self, stream: str, start: Folded, pacer: Pacer) -> None:
        self._stream, self._pacer = stream, pacer
        self._packer, self._keeps_past = Packer(start.graph), start.graph.keeps_past
        self.head, self._weight = start.head, start.weight

    async def read(self, store: db.Store, until: int | None = None) -> db.Page:
        """Fold the stream's events, to its end or up to revision `until`. Gives the last page."""
        limit = FIRST_PAGE_EVENTS
        while True:
            wanted = limit if until is None else min(limit, until - self.head.seq)
            page = await store.read(self._stream, self.head.seq, limit=wanted)
            await check_large_chain(self._stream, page.records, self.head, self._pacer)
            for record in page.records:
                await self.add(record.body, db.Head(record.seq, record.hash))
            if len(page.records) < limit:
                return page
            size = sum(len(record.body) for record in page.records)
            limit = min(2 * limit, MOST_PAGE_EVENTS) if size < PAGE_BYTES else max(limit // 2, 2)

    async def add(self, body: bytes, head: db.Head) -> None:
        """Fold the next event, after which the stream has this head."""
        packer = self._packer
        packer.begin_revision()
        try:
            for piece in pieces_of(body):
                packer.add(piece.change)
                if piece.configured and piece.change.model:
                    packer.note("configured", piece.change.model.model_dump_json())
                await (self._flush() if packer.full else self._pacer.pause())
        except (LogError, RelationError) as error:
            raise BrokenLog(self._stream, head.seq, str(error)) from error
        if self._keeps_past:
            packer.note("hash", revision_hash(head))
        self.head = head
        self._weight += len(body) + EVENT_OVERHEAD_BYTES

    async def result(self) -> Folded:
        await self._flush()
        return Folded(self._packer.graph(), self.head, self._weight)

    async def _flush(self) -> None:
        try:
            for _ in self._packer.flush():
                await self._pacer.pause()
        except ValueError as error:  # only a forged change has a line break in a name
            raise BrokenLog(self._stream, self._packer.revision, "a tuple up to here is malformed") from error
