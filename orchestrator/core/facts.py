"""What a decision reads besides the run's own state, and what the gate answers with."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.events import Decision
from counterfoil.relations.snapshot import Snapshot

Decisions = Iterator[Decision]
"""Each decision is folded into the state before the next one is derived."""


class Refusal(NamedTuple):
    reason: str
    """A stable code."""
    detail: str
    """For the operator."""
    hint: str = ""
    """What the model may be told."""


@dataclass(slots=True)
class Facts:
    catalogue: Catalogue
    graph: Snapshot
    previous: Catalogue
    """The catalogue before this input. It differs when a run resumes on changed code."""
    maybe: dict[tuple[str, str], bool] = field(default_factory=dict)
    """The graph's answers to the filter so far, since many tools ask the same question."""
