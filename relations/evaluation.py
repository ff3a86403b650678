"""The plain evaluator: has a subject a relation on an object, loans aside?

There are three answers. A cycle, a chain past the depth limit and a condition that can't be evaluated
all leave a branch *open*. `or` with a true side, `and` with a false side and the like settle in spite
of an open side; otherwise the whole stays open, and is never an allow. So nothing that goes wrong on
the right of a `but not` can let anyone in.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import datetime
from heapq import heappop, heappush
from typing import Any, NamedTuple, TypeAlias

from counterfoil.relations.errors import (
    ConditionError,
    MissingParameter,
    RelationError,
    TooDeep,
    TooManySteps,
)
from counterfoil.relations.model import Model
from counterfoil.relations.reader import Found, Reader
from counterfoil.relations.rules import (
    Alternatives,
    Combined,
    Computed,
    Direct,
    Inherited,
    Relation,
    Rule,
    alternatives,
)
from counterfoil.relations.tuples import PLAIN, Terms, kind_of

MAX_DEPTH = 25  # tuples in a chain, as in OpenFGA; a computed relation adds none
MAX_STEPS = 100_000
MANY_LINKS = 32

Node: TypeAlias = tuple[Relation, str]  # a relation on an object


class Open(NamedTuple):
    """Neither true nor false. `may_pass` and `may_fail` say what the missing parameters could make of it."""

    may_pass: bool
    may_fail: bool
    causes: "tuple[Open | RelationError | Node, ...]"

    def __bool__(self) -> bool:
        return False


# A true value is its own proof: True, a list of proofs that all hold, or a tuple and the proof that
# leads to its subject, as (subject, relation, object, terms, proof).
Value: TypeAlias = bool | Open | list[Any] | tuple[str, str, str, Terms, Any]

CYCLE = Open(False, False, ())


def _any_of(doubts: list[Open]) -> Open:
    return Open(any(d.may_pass for d in doubts), all(d.may_fail for d in doubts), tuple(doubts))


def _all_of(doubts: list[Open]) -> Open:
    return Open(all(d.may_pass for d in doubts), any(d.may_fail for d in doubts), tuple(doubts))


class Question:
    """What all the evaluations behind one answer share."""

    __slots__ = ("_conditions", "model", "now", "params", "reader", "steps_left")

    def __init__(self, model: Model, reader: Reader, params: Mapping[str, Any], now: datetime | None) -> None:
        self.model = model
        self.reader = reader
        self.params = params
        self.now = now
        self.steps_left = MAX_STEPS
        self._conditions: dict[Terms, bool | Open] = {}

    def step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise TooManySteps("the answer takes too many steps: too many tuples lie on the way to it")

    def holds(self, terms: Terms) -> bool | Open:
        if terms.condition is None:
            return True
        if terms not in self._conditions:
            self.step()
            try:
                condition = self.model.conditions[terms.condition]
                self._conditions[terms] = condition.holds(terms.params, self.params, self.now)
            except ConditionError as error:
                waits = isinstance(error, MissingParameter)
                self._conditions[terms] = Open(waits, waits, (error,))
        return self._conditions[terms]


class Evaluation(ABC):
    """The meaning of each rule, for one subject. Subclasses differ in how they get another node's value."""

    __slots__ = ("names", "question", "reader", "root", "sought", "subject", "values")

    def __init__(self, question: Question, reader: Reader, subject: str, root: Node) -> None:
        self.question = question
        self.reader = reader
        self.subject = subject
        self.root = root
        self.values: dict[Node, Value] = {}
        self.sought: list[Node] = []  # where it looked for tuples, which is where a loan could matter
        kind = kind_of(subject)
        self.names = [(subject, kind)]  # the names that a tuple may know this subject by, and their kinds
        if "#" in kind:  # a userset is part of itself, and of no wildcard
            self.values[question.model.relation(*kind.split("#")), subject.partition("#")[0]] = True
        elif kind != subject:
            self.names.append((kind + ":*", kind + ":*"))

    @property
    def value(self) -> Value:
        return self.values[self.root]

    @abstractmethod
    def visit(self, node: Node, hops: int) -> Value:
        """The value of a node that lies `hops` tuples further on."""

    def in_order(self, links: Sequence[Found], target: Relation) -> Sequence[Found]:
        """Many tuples that lead on to `target`, in the order in which to follow them."""
        return links

    def rule(self, rule: Rule, relation: Relation, object: str) -> Value:
        return self.some(alternatives(rule, relation), object)

    def some(self, parts: Alternatives, object: str) -> Value:
        """`or`, and the leaves. Checks spend their time here, hence one flat loop.

        A tuple that this model wouldn't admit, left from an earlier one, is passed over.
        """
        doubts: list[Open] = []
        reader = self.reader
        value: Value
        for part, relation in parts:
            if type(part) is Direct:
                if reader.lending:
                    self.sought.append((relation, object))
                for name, kind in self.names:
                    if kind in relation.assignable:
                        terms = reader.find(name, kind, relation.name, object)
                        if terms and terms.condition in relation.assignable[kind]:
                            if held := self.question.holds(terms):
                                return name, relation.name, object, terms, True
                            if isinstance(held, Open):
                                doubts.append(held)
            elif type(part) is Inherited:
                if reader.lending:
                    self.sought.append((relation.siblings[part.through], object))
            else:
                if type(part) is Computed:
                    value = self.visit((relation.siblings[part.relation], object), 0)
                else:
                    assert type(part) is Combined
                    value = self._every(part, relation, object)
                if type(value) is Open:
                    doubts.append(value)
                elif value:
                    return value
                continue
            for through, kind, conditions, target in part.links:
                found = reader.subjects(kind, through, object)
                for name, terms in found if len(found) < MANY_LINKS else self.in_order(found, target):
                    held = terms.condition in conditions and (terms is PLAIN or self.question.holds(terms))
                    if held is False or (value := self.visit((target, name.partition("#")[0]), 1)) is False:
                        continue
                    if value and held:
                        return name, through, object, terms, value
                    doubts.append(_all_of([side for side in (held, value) if isinstance(side, Open)]))
        return _any_of(doubts) if doubts else False

    def _every(self, rule: Combined, relation: Relation, object: str) -> Value:
        """`and`, and `but not`, which is `and` with its right side negated."""
        doubts: list[Open] = []
        proofs: list[Value] = []
        for part in rule.parts:
            value = self.rule(part, relation, object)
            if rule.operator == "but not" and part is rule.parts[1]:
                value = (
                    Open(value.may_fail, value.may_pass, (value,)) if isinstance(value, Open) else not value
                )
            if value is False:
                return False
            if isinstance(value, Open):
                doubts.append(value)
            proofs.append(value)
        return _all_of(doubts) if doubts else proofs

    def error(self) -> RelationError | None:
        """The error that keeps the answer open, if it is more than a cycle."""
        value = self.value
        pending: list[Open | RelationError | Node] = [value] if isinstance(value, Open) else []
        seen: set[Node] = set()
        while pending:
            cause = pending.pop()
            if isinstance(cause, RelationError):
                return cause
            if isinstance(cause, Open):
                pending += reversed(cause.causes)
            elif cause not in seen and isinstance(value := self.values[cause], Open):
                seen.add(cause)
                pending.append(value)
        return None


class Descent(Evaluation):
    """Depth first, each node once. What it settles is right, but it may leave open what could be settled."""

    __slots__ = ("level",)
    level: int

    def visit(self, node: Node, hops: int) -> Value:
        question, values = self.question, self.values
        if question.steps_left > 0:  # the usual case of step(), without the call
            question.steps_left -= 1
        else:
            question.step()
        value = values.get(node)
        if value is not None:
            return value
        level = self.level
        if level >= MAX_DEPTH:
            return CYCLE
        relation, object = node
        values[node] = CYCLE
        self.level = level + 1
        value = values[node] = self.some(relation.inlined, object)
        self.level = level
        return value


class Fixpoint(Evaluation):
    """Breadth first, so a node's depth is its shortest distance; then values spread until none changes."""

    def solve(self) -> None:
        self.depths = {self.root: 0}
        self.frontier = deque([self.root])
        self.readers: dict[Node, set[int]] = {}
        self.order: list[Node] = []
        self.stale: set[int] = set()
        self.heap: list[int] = []
        while self.frontier:
            node = self.frontier.popleft()
            if node in self.values:
                continue
            if self.depths[node] >= MAX_DEPTH:
                cause = f"{node[0].name} on {node[1]} lies beyond a chain of {MAX_DEPTH} tuples, the limit"
                self.values[node] = Open(False, False, (TooDeep(cause),))
            else:
                self.order.append(node)
                self.update(len(self.order) - 1)
        while self.heap:  # the farthest first, so that a wide node waits for all its children
            index = -heappop(self.heap)
            self.stale.remove(index)
            if isinstance(self.values[self.order[index]], Open):
                self.update(index)

    def update(self, index: int) -> None:
        self.current, node = index, self.order[index]
        before = self.values.get(node, CYCLE)
        value = self.values[node] = self.rule(node[0].rule, *node)
        if not (isinstance(value, Open) and isinstance(before, Open) and value[:2] == before[:2]):
            for reader in self.readers.get(node, set()) - self.stale:
                self.stale.add(reader)
                heappush(self.heap, -reader)

    def visit(self, node: Node, hops: int) -> Value:
        self.question.step()
        self.readers.setdefault(node, set()).add(self.current)
        depth = self.depths[self.order[self.current]] + hops
        if depth < self.depths.get(node, depth + 1):
            self.depths[node] = depth
            (self.frontier.append if hops else self.frontier.appendleft)(node)
        value = self.values.get(node, CYCLE)
        return Open(value.may_pass, value.may_fail, (node,)) if isinstance(value, Open) else value


def evaluate(question: Question, reader: Reader, subject: str, root: Node) -> Evaluation:
    if "#" not in subject:  # a userset can match a relation itself, which inlining would hide
        descent = Descent(question, reader, subject, root)
        descent.level = 0
        if not isinstance(descent.visit(root, 0), Open):
            return descent
    fixpoint = Fixpoint(question, reader, subject, root)
    fixpoint.solve()
    return fixpoint
