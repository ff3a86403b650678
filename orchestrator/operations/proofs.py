"""The relation checks that the gate makes, caught as it makes them, so that they can't differ from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from counterfoil.relations import Decision
from counterfoil.relations.reader import Found, Reader
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.tuples import Terms, Triple, TupleLike

MOST_PROOFS = 20
MOST_TUPLES = 12


@dataclass
class Proof:
    subject: str
    relation: str
    object: str
    revision: int
    allowed: bool
    blocked: bool
    """Denied by a `but not`."""
    tuples: list[Triple]
    """Those that prove or block it; failing that, the first of those that were followed."""
    missing: list[Triple]
    """The first of those that a denied check looked for and didn't find."""
    text: str


class _Trail:
    """A reader that notes the tuples that were found through it, and those that weren't."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.found: dict[Triple, bool] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        terms = self._reader.find(subject, kind, relation, object)
        self.found[subject, relation, object] = terms is not None
        return terms

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        subjects = self._reader.subjects(kind, relation, object)
        self.found.update(((name, relation, object), True) for name, _ in subjects[:3])
        return subjects


class Witness(Snapshot):
    def __init__(self, graph: Snapshot) -> None:
        super().__init__(graph.revision, graph.source, graph.reader)
        self.checks: list[tuple[Decision, _Trail]] = []

    def check(self, *question: Any, extra_tuples: Iterable[TupleLike] = (), **options: Any) -> Decision:
        trail = _Trail(self.altered(add=extra_tuples).reader if self.source else self.reader)
        decision = Snapshot(self.revision, self.source, cast(Reader, trail)).check(*question, **options)
        self.checks.append((decision, trail))
        return decision

    def proofs(self) -> list[Proof]:
        """Of the last checks, since the gate stops at the first that fails."""
        return [_proof(decision, trail) for decision, trail in self.checks[-MOST_PROOFS:]]


def _proof(made: Decision, trail: _Trail) -> Proof:
    tuples, missing = [item[:3] for item in made.tuples], []
    blocked = bool(tuples) and not made.allowed
    if not made.allowed and not blocked:
        read = [*trail.found.items()][:MOST_TUPLES]
        tuples, missing = ([triple for triple, found in read if found is wanted] for wanted in (True, False))
    question = made.subject, made.relation, made.object, made.revision
    return Proof(*question, made.allowed, blocked, tuples, missing, made.explain())
