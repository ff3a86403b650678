"""The tuples behind the relation checks that the judge made."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.related import moment, under_rules
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.core.trace import Question
from counterfoil.relations import Decision, RelationError
from counterfoil.relations.reader import Found, Reader
from counterfoil.relations.snapshot import Params, Snapshot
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
    loans: list[dict[str, str]]
    """If the subject borrowed one of `tuples`: each lender, borrower, relation and object, from the first."""
    lender_tuples: list[Triple]
    """How the first lender holds what was lent."""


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


def proofs(state: State, facts: Facts, questions: Sequence[Question]) -> list[Proof]:
    """Of the last questions, since the judge stops at the first that fails."""
    graph, found = under_rules(state, facts.graph), []
    for subject, relation, object, params, extra_tuples in questions[-MOST_PROOFS:]:
        # By itself, a check that passed among others can take more steps than it may, and has no proof.
        with suppress(RelationError):
            found.append(prove(graph, (subject, relation, object), params, moment(state.now), extra_tuples))
    return found


def prove(
    graph: Snapshot, question: Triple, params: Params, now: datetime, extra_tuples: Iterable[TupleLike] = ()
) -> Proof:
    watched = graph.altered(add=extra_tuples if graph.source else ())
    trail = _Trail(watched.reader)
    watched.reader = cast(Reader, trail)
    return _proof(watched.check(*question, params=params, now=now), trail)


def _proof(made: Decision, trail: _Trail) -> Proof:
    tuples, missing = [item[:3] for item in made.tuples], []
    blocked = bool(tuples) and not made.allowed
    if not made.allowed and not blocked:
        read = [*trail.found.items()][:MOST_TUPLES]
        tuples = [triple for triple, found in read if found]
        missing = [triple for triple, found in read if not found]
    question = made.subject, made.relation, made.object, made.revision
    loans = [
        loan.model_dump(include={"lender", "borrower", "relation", "object"}) for loan in made.proof.loans
    ]
    lender_tuples = [item[:3] for item in made.proof.lender_tuples]
    return Proof(*question, made.allowed, blocked, tuples, missing, made.explain(), loans, lender_tuples)
