"""The answer to a check, and its reasons, which are worked out only when someone asks for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from counterfoil.relations.changes import Loan
from counterfoil.relations.evaluation import CYCLE, MAX_DEPTH, Evaluation, Node, Open, Value
from counterfoil.relations.loans import Inquiry
from counterfoil.relations.rules import Combined, Computed, Direct, Inherited, Relation, Rule
from counterfoil.relations.tuples import RelationTuple, Terms

MAX_FAILURES = 60


class Failure(NamedTuple):
    """One branch that failed. It belongs to the nearest one before it with a lower `level`."""

    level: int
    reason: str
    blocking: tuple[RelationTuple, ...] = ()


@dataclass(frozen=True)
class Proof:
    """Why a check was allowed or denied."""

    tuples: tuple[RelationTuple, ...] = ()  # those that prove or block it, from the subject to the object
    loans: tuple[Loan, ...] = ()  # from the first lender to the subject
    lender_tuples: tuple[RelationTuple, ...] = ()  # how the first lender holds what was lent
    failures: tuple[Failure, ...] = ()


class Decision:
    """True if allowed. The reasons name other people's tuples, so they are for operators only."""

    def __init__(
        self, subject: str, relation: str, object: str, revision: int, inquiry: Inquiry | None
    ) -> None:
        self.allowed = inquiry is not None and inquiry.allowed()
        self.subject = subject
        self.relation = relation
        self.object = object
        self.revision = revision
        self._inquiry = inquiry

    def __bool__(self) -> bool:
        return self.allowed

    def __repr__(self) -> str:
        return f"<Decision {self._verdict()}>"

    @property
    def tuples(self) -> tuple[RelationTuple, ...]:
        return self.proof.tuples

    @cached_property
    def proof(self) -> Proof:
        inquiry = self._inquiry
        if inquiry is None:
            return Proof(failures=(Failure(0, "the graph has no model"),))
        if not self.allowed:
            failures = list(islice(_failures(inquiry), MAX_FAILURES + 1))
            if len(failures) > MAX_FAILURES:
                failures[-1] = Failure(0, "… and more branches")
            blocking = next((failure.blocking for failure in failures if failure.blocking), ())
            return Proof(blocking, failures=tuple(failures))
        tuples = _flatten(inquiry.evaluation.value)
        if inquiry.backing is None:
            return Proof(tuples)
        return Proof(tuples, inquiry.backing.chain, _flatten(inquiry.backing.holding.value))

    def explain(self) -> str:
        proof, lines = self.proof, [self._verdict()]
        if self.allowed:
            borrowed = [(loan.borrower, loan.relation, loan.object) for loan in proof.loans[-1:]]
            lines += [f"  {item}{' (borrowed)' if item[:3] in borrowed else ''}" for item in proof.tuples]
        if proof.loans:
            lines += [
                "  borrowed through:",
                *(f"    {step}" for step in (*proof.lender_tuples, *proof.loans)),
            ]
        lines += ["  " * (failure.level + 1) + failure.reason for failure in proof.failures]
        return "\n".join(lines)

    def _verdict(self) -> str:
        word = "allowed" if self.allowed else "denied"
        return f"{word}: {self.subject} {self.relation} {self.object} at revision {self.revision}"


def _flatten(proof: Value) -> tuple[RelationTuple, ...]:
    found: dict[tuple[str, str, str], RelationTuple] = {}
    pending: list[tuple[Value, bool]] = [(proof, False)]
    seen: set[int] = set()  # branches share their proofs, so this is a graph and not a tree
    while pending:
        value, reached = pending.pop()
        if isinstance(value, bool | Open) or (id(value) in seen and not reached):
            continue
        seen.add(id(value))
        if isinstance(value, list):
            pending += [(part, False) for part in reversed(value)]
        elif reached:
            found.setdefault(value[:3], value[3].on(*value[:3]))
        else:
            pending += [(value, True), (value[4], False)]
    return tuple(found.values())


def _failures(inquiry: Inquiry) -> Iterator[Failure]:
    yield from _Review(inquiry.evaluation).node(inquiry.root, 0, ())
    for loan, reason, evaluation in inquiry.setbacks:
        yield Failure(0, f"{loan}, but {reason}")
        if evaluation:
            yield from _Review(evaluation).node(evaluation.root, 1, ())


class _Review(Evaluation):
    """Goes over a failed evaluation. It repeats that one's reads and makes no others."""

    def __init__(self, done: Evaluation) -> None:
        super().__init__(done.question, done.reader, done.subject, done.root)
        self.values = done.values
        self.shown: set[Node] = set()

    def visit(self, node: Node, hops: int) -> Value:
        if node not in self.values and node[0].terminal:  # it was inlined
            return self.rule(node[0].rule, *node)
        return self.values.get(node, CYCLE)

    def node(self, node: Node, level: int, trail: tuple[RelationTuple, ...]) -> Iterator[Failure]:
        relation, object = node
        if node in self.shown:
            yield Failure(level, f"not {relation.name} on {object}: see above")
        elif not (node in self.values or relation.terminal) or len(trail) >= MAX_DEPTH:
            yield Failure(level, f"{relation.name} on {object} was not followed")
        else:
            self.shown.add(node)
            yield Failure(level, f"not {relation.name} on {object}, which is {relation.rule}")
            yield from self.branch(relation.rule, relation, object, level + 1, trail)

    def branch(
        self, rule: Rule, relation: Relation, object: str, level: int, trail: tuple[RelationTuple, ...]
    ) -> Iterator[Failure]:
        if isinstance(rule, Computed):
            yield from self.node((relation.siblings[rule.relation], object), level, trail)
        elif not isinstance(rule, Combined):
            yield from self.tuples(rule, relation, object, level, trail)
        elif rule.operator == "but not" and (base := self.rule(rule.parts[0], relation, object)) is not False:
            if blocker := self.rule(rule.parts[1], relation, object):
                blocking = _flatten(blocker)
                yield Failure(level, f"blocked by `but not {rule.parts[1]}`:", blocking + trail)
                yield from (Failure(level + 1, str(item)) for item in blocking)
            elif base:
                yield Failure(level, f"`but not {rule.parts[1]}` can't be ruled out: it leads into a cycle")
                yield from self.branch(rule.parts[1], relation, object, level + 1, trail)
            else:
                yield from self.branch(rule.parts[0], relation, object, level, trail)
        else:
            for part in rule.parts:
                if not (value := self.rule(part, relation, object)):
                    yield from self.branch(part, relation, object, level, trail)
                # Stop where the evaluation stopped.
                if value if rule.operator == "or" else value is False:
                    break

    def tuples(
        self,
        rule: Direct | Inherited,
        relation: Relation,
        object: str,
        level: int,
        trail: tuple[RelationTuple, ...],
    ) -> Iterator[Failure]:
        if isinstance(rule, Direct):
            for name, kind in self.names:
                if conditions := relation.assignable.get(kind):
                    terms = self.reader.find(name, kind, relation.name, object)
                    if terms is None:
                        yield Failure(level, f"no tuple {name} {relation.name} {object}")
                    else:
                        yield Failure(
                            level, f"{terms.on(name, relation.name, object)}{self.fault(terms, conditions)}"
                        )
            if not rule.links and not any(kind in relation.assignable for _, kind in self.names):
                yield Failure(level, f"{rule} doesn't take {self.names[0][1]}")
        for through, kind, conditions, target in rule.links:
            subjects = self.reader.subjects(kind, through, object)
            if not subjects:
                yield Failure(level, f"no {kind} is {through} of {object}")
            for name, terms in subjects:
                item, fault = terms.on(name, through, object), self.fault(terms, conditions)
                yield Failure(level, f"{item}{fault or ', but'}")
                if not fault:
                    yield from self.node((target, name.partition("#")[0]), level + 1, (item, *trail))

    def fault(self, terms: Terms, conditions: set[str | None]) -> str:
        if terms.condition not in conditions:
            return ": the model no longer allows this tuple"
        held = self.question.holds(terms)
        if isinstance(held, Open):
            return f": {held.causes[0]}"
        return "" if held else ": its condition is false"
