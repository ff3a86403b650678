"""Deriving a run's decisions again from its recorded inputs, with no model, tool, clock or key."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import unified_diff
from typing import Any

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.decide import decide
from counterfoil.orchestrator.errors import Gone, LogError
from counterfoil.orchestrator.log.history import History
from counterfoil.orchestrator.log.journal import require_known_rules
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.relations.excerpt import NotInExcerpt


@dataclass(frozen=True, slots=True)
class Divergence:
    seq: int
    """The position of the event in its run, from 1."""
    recorded: Mapping[str, Any] | None
    derived: Mapping[str, Any] | None
    message: str

    @property
    def diff(self) -> str:
        recorded, derived = (list(_lines(side or {})) for side in (self.recorded, self.derived))
        return "\n".join(unified_diff(recorded, derived, "recorded", "derived", lineterm="", n=2))


@dataclass(frozen=True, slots=True)
class Replay:
    run_id: str
    decisions: int
    """How many recorded decisions were compared."""
    divergences: list[Divergence]

    @property
    def identical(self) -> bool:
        return not self.divergences


def replay(recording: Recording) -> Replay:
    return Replayer(Walk(recording)).run()


class Replayer:
    """Each decision is derived in the state that the log records, so one difference doesn't cause more."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.divergences: list[Divergence] = []
        self._derived: Iterator[ev.Decision] | None = None

    def run(self) -> Replay:
        walk, recording, decisions = self.walk, self.walk.recording, 0
        require_known_rules(recording.run_id, recording.events)
        for event in walk:
            recorded = event if isinstance(event, ev.Decision) else None
            decisions += recorded is not None
            try:
                walk.fold(self.step(recorded) or event)
            except LogError as error:
                self.report(verdict(event), None, str(error))
                break
            if recorded is None:
                self._derived = self._decisions()
                if type(event) is ev.RunStarted:
                    self._check_session(event)
        else:
            walk.seq += 1  # the last input may lead to more than the log has
            self.step(None)
        return Replay(recording.run_id, decisions, self.divergences)

    def _decisions(self) -> Iterator[ev.Decision]:
        yield from decide(self.walk.state, self.walk.cause, self.walk.facts)

    def step(self, recorded: ev.Decision | None) -> ev.Decision | None:
        """Compare the next decision, and give the one to go on with."""
        decisions, self._derived = self._derived, None  # after a difference, none until the next input
        if decisions is None:
            return recorded
        try:
            derived = next(decisions, None)
        except NotInExcerpt as error:
            self.report(verdict(recorded), None, f"The decision here is unknown: {error}.")
            return recorded
        except Exception as error:  # only a log that was tampered with can lead the core astray
            self.report(verdict(recorded), None, f"Nothing can be derived here: {error!r}")
            return recorded
        if recorded == derived or (was := self.verdict(recorded)) == (now := self.verdict(derived)):
            self._derived = decisions
        else:
            old, new = (event.type if event else "no further decision" for event in (recorded, derived))
            self.report(was, now, f"The log has {old}, and {self.basis} {'another' if old == new else new}.")
        return self.kept(recorded, derived)

    basis = "the inputs lead to"

    def verdict(self, event: ev.Decision | None) -> dict[str, Any] | None:
        return verdict(event)

    def kept(self, recorded: ev.Decision | None, derived: ev.Decision | None) -> ev.Decision | None:
        return recorded

    def report(self, recorded: dict[str, Any] | None, derived: dict[str, Any] | None, message: str) -> None:
        self.divergences.append(Divergence(self.walk.seq, recorded, derived, message))

    def _check_session(self, event: ev.RunStarted) -> None:
        earlier, start = self.walk.recording.earlier, {"history": event.history, "turn": event.turn}
        if isinstance(earlier, History):
            if start != (end := {"history": earlier.digest, "turn": earlier.turn}):
                self.report(start, end, "The run doesn't start where its session had left off.")
        elif not isinstance(earlier, Gone):
            self.report(start, None, f"The run before it in its session can't be read. {earlier}")


def verdict(event: ev.Event | None) -> dict[str, Any] | None:
    """An event without its wording."""
    if event is None:
        return None
    return {"type": event.type, **event.model_dump(mode="json", exclude={"message", "detail"})}


def _lines(value: Any, path: str = "") -> Iterator[str]:
    """A line for each value, and for each line of a text, so that a diff says where it is."""
    if isinstance(value, Mapping) and (value or not path):
        for key, item in value.items():
            yield from _lines(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for item in value:
            yield from _lines(item, f"{path}[]")
    elif isinstance(value, str) and "\n" in value:
        yield from (f"{path}| {line}" for line in value.split("\n"))
    else:
        yield f"{path}: {json.dumps(value, ensure_ascii=False)}"
