"""What a decision reads besides the run's own state."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.events import Decision, Lookups, Target
from counterfoil.relations.snapshot import Snapshot

Decisions = Iterator[Decision]
"""Each decision is folded into the state before the next one is derived."""


class FilterAnswers:
    """The graph's answers to the filter so far, since many tools ask the same question."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Refusal | None] = {}
        self.filtered: dict[str, tuple[object, ...]] = {}
        """By grant: all else that the filter read when it last ran on these answers."""

    def get(self, relation: str, object: str, ask: Callable[[], Refusal | None]) -> Refusal | None:
        if (relation, object) not in self._known:
            self._known[relation, object] = ask()
        return self._known[relation, object]


Passed = set[tuple[str, str, str]]
"""Each a user, a relation and an object that passed as a call's only relation check."""
MOST_PASSED = 2000


@dataclass(slots=True)
class Facts:
    catalogue: Catalogue
    graph: Snapshot
    previous: Catalogue
    """The catalogue before this input. It differs when a run resumes on changed code."""
    filter_answers: FilterAnswers = field(default_factory=FilterAnswers)
    passed: Passed | None = None
    """What live runs share of this graph, if it has no condition or loan. Replay asks every question."""


class Answers(NamedTuple):
    """What user code and cryptography said about a call, just before it is judged."""

    problem: str | None = None
    """Why its arguments could not be coerced."""
    token_valid: bool = False
    host_answered: bool = False
    lookups: Lookups = {}
    agent_lookups: Mapping[str, Lookups] = {}
    earlier_targets: tuple[Target, ...] = ()
