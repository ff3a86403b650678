"""All that one run's decisions were derived from, and the one way to go through it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.evolve import begin
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.folding import configured_at, recorded_hash, replaced_revision
from counterfoil.orchestrator.log.history import History, read_history
from counterfoil.orchestrator.log.journal import fold, opening
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS, StreamErased
from counterfoil.orchestrator.log.streams import BrokenLog, StoredEvents, check_chain
from counterfoil.relations import Graph
from counterfoil.relations.packed import PackedGraph
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelSource
from counterfoil.store import EMPTY

_NAME_CATALOGUES = ev.RunRequested, ev.RunStarted, ev.RunResumed, ev.GateOpened


class Graphs(Protocol):
    def at(self, revision: int) -> Snapshot: ...


@dataclass(frozen=True, slots=True)
class Recording:
    run_id: str
    events: Sequence[ev.Event]
    catalogues: Mapping[str, Catalogue] = field(default_factory=dict)
    graphs: Graphs = field(default_factory=Graph)
    earlier: History | CounterfoilError = field(default_factory=History)
    """Where the session stood when this run started, or why that can't be read."""
    configured: ModelSource | None = None
    """The application's `relation_model` when the run was asked for. A tenant may have had its own."""
    broken_seal: BrokenLog | None = None
    """Set only for a caller who asked for the events `despite_seal`, and who has to report it.

    A run that read a revision which the graph has since replaced counts as this too.
    """

    @classmethod
    async def load(
        cls,
        log: Log,
        run_id: str,
        *,
        messages: bool = False,
        trusted: bool = False,
        despite_seal: bool = False,
    ) -> Self:
        """`messages` reads the whole session. Without it, `earlier` has only its hash and turn."""
        stream, broken_seal = RUNS + run_id, None
        try:
            events, _ = await log.streams.read_long(stream, trusted=trusted)
        except BrokenLog as error:
            records = (await log.store.read(stream)).records
            if not despite_seal or not records:
                raise
            await check_chain(stream, records, EMPTY)
            events, broken_seal = StoredEvents(stream, records), error
            if isinstance(events[0], StreamErased):  # a forged tombstone must not pass for an erasure
                raise
        request = opening(run_id, events)
        tenant = begin(request).tenant
        inputs = {seq: event async for seq, event in paced(enumerate(events, 1)) if _names_facts(event)}
        graph = await log.tenant(tenant).past(trusted=trusted)
        if other_graph := _read_another_graph(stream, inputs, tenant, graph):
            if not despite_seal:
                raise other_graph
            broken_seal = broken_seal or other_graph
        catalogues = {digest: await log.catalogue(digest) for digest in catalogues_of(inputs.values())}
        earlier: History | CounterfoilError = History()
        try:
            if request.after and any(isinstance(event, ev.RunStarted) for event in inputs.values()):
                earlier = await read_history(log, request.after, messages=messages, trusted=trusted)
        except CounterfoilError as error:
            earlier = error
        configured = configured_at(graph, max(0, min(request.revision, graph.revision)))
        return cls(run_id, events, catalogues, graph, earlier, configured, broken_seal)

    @property
    def request(self) -> ev.RunRequested:
        return opening(self.run_id, self.events)


def admitted(events: Sequence[ev.Event]) -> bool:
    """A run that is refused on arrival never joins its session, and its files are not stored."""
    return not any(isinstance(event, ev.RunEnded) for event in events[1:2])


def catalogues_of(events: Iterable[ev.Event]) -> list[str]:
    return list(dict.fromkeys(event.catalogue for event in events if isinstance(event, _NAME_CATALOGUES)))


def _names_facts(event: ev.Event) -> bool:
    """Whether it names a catalogue, or the hash of a revision."""
    return isinstance(event, _NAME_CATALOGUES) or (isinstance(event, ev.Input) and bool(event.revision_hash))


def _read_another_graph(
    stream: str, by_seq: Mapping[int, ev.Event], tenant: str, graph: PackedGraph
) -> BrokenLog | None:
    """The first input that read a revision which has since been replaced by another of the same number."""
    for seq, event in by_seq.items():
        if not isinstance(event, ev.Input) or not event.revision_hash:
            continue
        if 0 <= event.revision <= graph.revision and event.revision_hash != recorded_hash(
            graph, event.revision
        ):
            return BrokenLog(stream, seq, replaced_revision(tenant, event.revision))
    return None


class Walk:
    """Yields each event with `state` as it was just before it: for a decision, as it was decided.

    If events are added to the recording, iterating again goes on from where it stopped.
    """

    def __init__(self, recording: Recording, alter: Callable[[Facts], Facts] | None = None) -> None:
        self.recording, self._alter = recording, alter
        self.state = begin(recording.request)
        self.cause: ev.Input = recording.request
        """The latest input that `state` holds."""
        self.seq = self._folded = 0
        self._previous = self.state.catalogue
        self._facts: Facts | None = None

    def __iter__(self) -> Iterator[ev.Event]:
        events = self.recording.events
        while self.seq < len(events):
            self.seq += 1
            event = events[self.seq - 1]
            yield event
            if self._folded < self.seq:
                self.fold(event)

    def fold(self, event: ev.Event) -> None:
        """Take in the current event now, or another in its place."""
        self._folded, previous = self.seq, self.state.catalogue
        fold(self.state, event, self.seq)
        if isinstance(event, ev.Input):
            self.cause, self._previous, self._facts = event, previous, None

    @property
    def facts(self) -> Facts:
        """Those of `cause`."""
        if self._facts is None:
            catalogues, graph = self.recording.catalogues, self.recording.graphs.at(self.cause.revision)
            facts = Facts(catalogues[self.state.catalogue], graph, catalogues[self._previous])
            self._facts = self._alter(facts) if self._alter else facts
        return self._facts
