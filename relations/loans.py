"""Loans, as a layer over the plain evaluator.

A check passes plainly, or with one lent tuple in place while its lender holds that tuple's relation and
passes the same check. The lender may have borrowed it in turn, from a loan with hops to spare.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from counterfoil.relations.changes import Loan
from counterfoil.relations.errors import RelationError
from counterfoil.relations.evaluation import Evaluation, Node, Open, Question, evaluate
from counterfoil.relations.reader import Overlay, Reader
from counterfoil.relations.tuples import PLAIN, kind_of


class Backing(NamedTuple):
    """The loans from the first lender down to the subject, and how that lender holds the relation."""

    chain: tuple[Loan, ...]
    holding: Evaluation


class Setback(NamedTuple):
    """Why a loan gave nothing."""

    loan: Loan
    reason: str
    evaluation: Evaluation | None = None


class Inquiry:
    """One check, loans included. With `maybe`, whatever only waits for a parameter passes."""

    __slots__ = ("backing", "error", "evaluation", "maybe", "passed", "question", "root", "setbacks")

    def __init__(self, question: Question, subject: str, root: Node, *, maybe: bool = False) -> None:
        self.question = question
        self.root = root
        self.maybe = maybe
        self.error: RelationError | None = None
        self.backing: Backing | None = None
        self.setbacks: list[Setback] = []
        self.evaluation = self.evaluate(subject, root)
        self.passed = self._passes(self.evaluation) or (question.reader.lending and self._borrows(subject))

    def evaluate(self, subject: str, root: Node, borrowed: Node | None = None) -> Evaluation:
        """Without loans, but as if the subject had a tuple for `borrowed`."""
        return evaluate(self.question, self.reader_for(subject, borrowed), subject, root)

    def reader_for(self, subject: str, borrowed: Node | None) -> Reader:
        if borrowed is None:
            return self.question.reader
        relation, object = borrowed
        return Overlay(self.question.reader, {(subject, relation.name, object): PLAIN})

    def allowed(self) -> bool:
        if self.error and not self.passed:
            raise self.error
        return self.passed

    def _passes(self, evaluation: Evaluation) -> bool:
        value = evaluation.value
        if isinstance(value, Open):
            self.error = self.error or evaluation.error()
            return self.maybe and value.may_pass
        return bool(value)

    def _borrows(self, subject: str) -> bool:
        # A tuple that the failed evaluation never looked for can't change its result.
        for node in dict.fromkeys(self.evaluation.sought):
            if self._loans(subject, node):
                evaluation = self.evaluate(subject, self.root, borrowed=node)
                if not self._passes(evaluation):
                    reason = f"{subject} doesn't pass even with it"
                    self.setbacks += [
                        Setback(loan, reason, evaluation) for loan in self._loans(subject, node)
                    ]
                elif backing := self.trace(subject, node):
                    self.evaluation, self.backing = evaluation, backing
                    return True
        return False

    def trace(self, borrower: str, node: Node, hops: int = 0) -> Backing | None:
        """The shortest chain of loans of `node` to `borrower` that leaves `hops` more to be made."""
        now = self.question.now
        queue: deque[tuple[str, tuple[Loan, ...]]] = deque([(borrower, ())])
        seen = {borrower}
        while queue:
            holder, below = queue.popleft()
            for loan in self._loans(holder, node):
                self.question.step()
                if now is None or now >= loan.expires:
                    self.setbacks.append(Setback(loan, "it has expired" if now else "the check has no `now`"))
                elif loan.depth < len(below) + hops:
                    self.setbacks.append(Setback(loan, "it can't be passed on that far"))
                elif loan.lender not in seen:
                    seen.add(loan.lender)
                    holding = self._vouches(loan, node, borrowed=None)
                    if holding:
                        return Backing((loan, *below), holding)
                    if self._loans(loan.lender, node) and self._vouches(loan, node, borrowed=node):
                        self.setbacks.pop()  # it was no fault that this lender had only borrowed it
                        queue.append((loan.lender, (loan, *below)))
        return None

    def _vouches(self, loan: Loan, node: Node, borrowed: Node | None) -> Evaluation | None:
        evaluations = []
        for needed in dict.fromkeys([node, self.root]):
            evaluations.append(self.evaluate(loan.lender, needed, borrowed))
            if not self._passes(evaluations[-1]):
                reason = f"{loan.lender} doesn't have {needed[0].name} on {needed[1]}"
                self.setbacks.append(Setback(loan, reason, evaluations[-1]))
                return None
        return evaluations[0]

    def _loans(self, borrower: str, node: Node) -> list[Loan]:
        relation, object = node
        if None not in relation.assignable.get(kind_of(borrower), ()):
            return []
        return list(self.question.reader.loans(borrower, relation.name, object))


def cascade(standing: Iterable[Loan], withdrawn: Loan, now: datetime | None) -> Iterator[Loan]:
    """The loans that were passed on from `withdrawn`, and that no other loan still carries.

    `standing` are loans of the same relation and object.
    """
    import networkx as nx

    loans: nx.DiGraph[str] = nx.DiGraph()
    loans.add_node(withdrawn.borrower)
    loans.add_edges_from(
        (loan.lender, loan.borrower, {"loan": loan}) for loan in standing if loan != withdrawn
    )
    for holder in sorted(nx.descendants(loans, withdrawn.borrower) | {withdrawn.borrower}):
        made = [loans[holder][borrower]["loan"] for borrower in sorted(loans[holder])]
        onward = [loan for loan in made if loan.onward]
        # Walk up from this holder, looking for a first-hand loan with enough hops to reach past it.
        level, seen, hops, carried = {holder}, {holder}, 1, False
        while onward and level and not carried:
            above = [data["loan"] for borrower in level for data in loans.pred[borrower].values()]
            usable = [loan for loan in above if loan.depth >= hops and not (now and now >= loan.expires)]
            carried = any(not loan.onward for loan in usable)
            level = {loan.lender for loan in usable} - seen
            seen |= level
            hops += 1
        if not carried:
            yield from onward
