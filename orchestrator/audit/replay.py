"""Deriving a run's decisions again from its recorded inputs, with no model, tool, clock or key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.decide import decide
from counterfoil.orchestrator.core.evolve import begin
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log.journal import fold, opening
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.relations.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Divergence:
    seq: int
    """The position of the event in its run, from 1."""
    recorded: Mapping[str, Any] | None
    derived: Mapping[str, Any] | None
    message: str


@dataclass(frozen=True, slots=True)
class Replay:
    run_id: str
    decisions: int
    """How many recorded decisions were compared."""
    divergences: list[Divergence]

    @property
    def identical(self) -> bool:
        return not self.divergences


class Graphs(Protocol):
    def at(self, revision: int) -> Snapshot: ...


@dataclass(frozen=True, slots=True)
class Recording:
    """All that one run's decisions were derived from."""

    run_id: str
    events: list[ev.Event]
    catalogues: Mapping[str, Catalogue]
    graphs: Graphs

    @classmethod
    async def load(cls, log: Log, run_id: str) -> "Recording":
        events, _ = await log.streams.read(RUNS + run_id, trusted=False)
        tenant = log.tenant(begin(opening(run_id, events)).tenant)
        await tenant.refresh(trusted=False)
        drivers = ev.RunRequested | ev.RunStarted | ev.RunResumed
        catalogues = {e.catalogue: await log.catalogue(e.catalogue) for e in events if isinstance(e, drivers)}
        return cls(run_id, events, catalogues, tenant.graph)


def replay(recording: Recording) -> Replay:
    """Each decision is derived in the state that the log records, so one difference doesn't cause more."""
    events = recording.events
    request = opening(recording.run_id, events)
    if request.rules != ev.RULES:
        raise LogError(
            f"Run {request.run} was judged by version {request.rules} of the rules. Upgrade Counterfoil."
        )
    state = begin(request)
    divergences: list[Divergence] = []
    derived: Iterator[ev.Decision] | None = iter(())
    for seq, event in enumerate([*events, None], 1):
        recorded = event if isinstance(event, ev.Decision) else None
        if derived is not None and (divergence := _compare(seq, recorded, derived)):
            divergences.append(divergence)
            derived = None  # until the next input
        if event is None:
            break
        previous = recording.catalogues[state.catalogue]
        try:
            fold(state, event, seq)
        except LogError as error:
            divergences.append(Divergence(seq, verdict(event), None, str(error)))
            break
        if isinstance(event, ev.Input):
            derived = _decisions(recording, state, event, previous)
    return Replay(recording.run_id, sum(isinstance(event, ev.Decision) for event in events), divergences)


def _decisions(
    recording: Recording, state: State, event: ev.Input, previous: Catalogue
) -> Iterator[ev.Decision]:
    graph = recording.graphs.at(event.revision)
    yield from decide(state, event, Facts(recording.catalogues[state.catalogue], graph, previous))


def _compare(seq: int, recorded: ev.Decision | None, decisions: Iterator[ev.Decision]) -> Divergence | None:
    try:
        derived = next(decisions, None)
    except Exception as error:  # only a log that was tampered with can lead the core astray
        return Divergence(seq, verdict(recorded), None, f"Nothing can be derived here: {error!r}")
    if recorded == derived or verdict(recorded) == verdict(derived):
        return None
    was, now = (event.type if event else "no further decision" for event in (recorded, derived))
    message = f"The log has {was}, and the inputs lead to {'another' if was == now else now}."
    return Divergence(seq, verdict(recorded), verdict(derived), message)


def verdict(event: ev.Event | None) -> dict[str, Any] | None:
    """An event without its wording."""
    if event is None:
        return None
    return {"type": event.type, **event.model_dump(mode="json", exclude={"message", "detail"})}
