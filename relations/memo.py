"""Evaluations that remember what they find, so that the next one for the same subject needn't."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple, cast

from counterfoil.relations.errors import TooManySteps
from counterfoil.relations.evaluation import (
    CYCLE,
    MAX_DEPTH,
    Evaluation,
    Fixpoint,
    Node,
    Open,
    Question,
    Value,
)
from counterfoil.relations.listing import candidate_objects
from counterfoil.relations.reader import Found, NotInExcerpt, Reader
from counterfoil.relations.rules import Relation
from counterfoil.relations.tuples import Terms, Triple


class Finding(NamedTuple):
    """A node's value, and what it takes to use that value in another check."""

    value: Value
    height: int = 0
    """The longest chain of tuples that the value rests on. It counts towards the depth limit."""
    borrowable: tuple[Node, ...] = ()
    """The nodes at or below this one of which the subject has a loan."""


_UNSETTLED, _DEAD_END = Finding(CYCLE), Finding(False)
_SEARCH_STEPS = 1000
_Visit = tuple[Node, int, Finding]  # a node that a rule referred to, the hops to it, and what was found


class Memo:
    """What is known about one subject."""

    def __init__(self, question: Question, subject: str) -> None:
        self.question, self.subject = question, subject
        self.findings: dict[Node, Finding] = {}
        self.values: dict[Node, Value] = {}
        self._assumed: Mapping[Triple, Terms] = {}
        self._nodes_on: defaultdict[str, list[Node]] = defaultdict(list)
        self._dependents: defaultdict[str, list[str]] = defaultdict(list)  # objects, by object
        # Those two are filled from these only when something is to be forgotten, which is seldom.
        self._new_nodes: list[Node] = []
        self._new_visits: list[tuple[str, list[_Visit]]] = []
        self._within_reach: dict[Relation, set[str]] = {}

    def evaluate(self, reader: Reader, assumed: Mapping[Triple, Terms], root: Node) -> Evaluation:
        """`assumed` are the tuples that `reader` adds to the graph."""
        changed = assumed.items() ^ self._assumed.items()
        if changed:
            self._forget([object for (_, _, object), _ in changed])
        self._assumed = assumed

        descent = _RecallingDescent(self, reader, root)
        if descent.solve():
            return descent
        # This one recalls nothing, so it finds the real cause if the answer stays open.
        fixpoint = _TeachingFixpoint(self, reader, root)
        fixpoint.solve()
        return fixpoint

    def _forget(self, objects: list[str]) -> None:
        """Drop what is known about these objects, and all that was concluded from it."""
        for node in self._new_nodes:
            self._nodes_on[node[1]].append(node)
        for dependent, visits in self._new_visits:
            for (_, source), _, _ in visits:
                self._dependents[source].append(dependent)
        self._new_nodes, self._new_visits = [], []
        while objects:
            object = objects.pop()
            for node in self._nodes_on.pop(object, ()):
                del self.findings[node], self.values[node]
            objects += self._dependents.pop(object, ())

    def learn(self, node: Node, value: Value, visits: list[_Visit], sought: list[Node]) -> Finding:
        height = 0
        borrowable = [candidate for candidate in sought if self._may_have_loan(candidate)] if sought else []
        if visits:
            self._new_visits.append((node[1], visits))
        for _, hops, found in visits:
            if found is not _UNSETTLED:
                height = max(height, hops + found.height)
                borrowable += found.borrowable
        if isinstance(value, Open):
            finding = _UNSETTLED
        elif value or height or borrowable:
            finding = Finding(value, height, tuple(dict.fromkeys(borrowable)))
        else:
            finding = _DEAD_END
        if node not in self.findings:
            self._new_nodes.append(node)
        elif finding is _UNSETTLED:
            return finding  # it was only too far from this check's root, and may serve another
        self.findings[node], self.values[node] = finding, finding.value
        return finding

    def within_reach(self, relation: Relation) -> set[str]:
        """Objects on which a short search from the subject's end finds that it may have this relation.

        It only says where to look first, so it needn't be complete or up to date.
        """
        if relation not in self._within_reach:
            found = self._within_reach[relation] = set()
            search = copy(self.question)
            search.steps_left = _SEARCH_STEPS
            with suppress(TooManySteps, NotInExcerpt):
                for object, _ in candidate_objects(search, self.subject, relation):
                    found.add(object)
        return self._within_reach[relation]

    def _may_have_loan(self, node: Node) -> bool:
        relation, object = node
        try:
            return bool(self.question.reader.loans(self.subject, relation.name, object))
        except NotInExcerpt:  # it may have, which matters only if the check fails without
            return True


class _RecallingDescent(Evaluation):
    """Like `Descent`, but it stops at the nodes that the memo knows."""

    def __init__(self, memo: Memo, reader: Reader, root: Node) -> None:
        super().__init__(memo.question, reader, memo.subject, root)
        self._memo = memo
        self._findings: dict[Node, Finding] = {}
        self._visits: list[_Visit] = []
        self._level = 0  # nodes from the root, which bounds the recursion
        self._depth = 0  # tuples from the root

    def solve(self) -> bool:
        """Whether it settled the root."""
        self.values[self.root] = self.visit(self.root, 0)
        self.values = cast(dict[Node, Value], ChainMap(self.values, self._memo.values))  # to explain with
        self.sought = list(self._findings[self.root].borrowable)
        return not isinstance(self.value, Open)

    def visit(self, node: Node, hops: int) -> Value:
        self.question.step()
        finding = self._findings.get(node)
        if finding is None:
            finding = self._memo.findings.get(node)
            if finding is None or self._depth + hops + finding.height >= MAX_DEPTH:
                finding = self._descend(node, hops)
            else:
                self._findings[node] = finding
        self._visits.append((node, hops, finding))
        return finding.value

    def in_order(self, links: Sequence[Found], target: Relation) -> Sequence[Found]:
        """Of a group's thousands of teams, the subject's own come first."""
        promising = self._memo.within_reach(target)
        return sorted(links, key=lambda link: link[0].partition("#")[0] not in promising)

    def _descend(self, node: Node, hops: int) -> Finding:
        if self._level >= MAX_DEPTH:
            return _UNSETTLED
        outer = self._level, self._depth, self._visits, self.sought
        self._level += 1
        self._depth += hops
        self._visits, self.sought = [], []
        self._findings[node] = _UNSETTLED  # for a cycle that leads back here
        relation, object = node
        value = self.some(relation.inlined, object)
        finding = self._findings[node] = self._memo.learn(node, value, self._visits, self.sought)
        self._level, self._depth, self._visits, self.sought = outer
        return finding


class _TeachingFixpoint(Fixpoint):
    """Tells the memo of each node as it is settled."""

    def __init__(self, memo: Memo, reader: Reader, root: Node) -> None:
        super().__init__(memo.question, reader, memo.subject, root)
        self._memo = memo
        self._findings: dict[Node, Finding] = {}
        self._visits: list[_Visit] = []

    def update(self, index: int) -> None:
        node, sought_before = self.order[index], len(self.sought)
        self._visits = []
        super().update(index)
        value, sought = self.values[node], self.sought[sought_before:]
        self._findings[node] = self._memo.learn(node, value, self._visits, sought)

    def visit(self, node: Node, hops: int) -> Value:
        self._visits.append((node, hops, self._findings.get(node, _UNSETTLED)))
        return super().visit(node, hops)
