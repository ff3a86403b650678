"""Many checks of one subject, which share their work and one budget of steps."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import TooDeep, TooManySteps
from counterfoil.relations.evaluation import Evaluation, Node, Question
from counterfoil.relations.listing import candidate_objects
from counterfoil.relations.loans import Inquiry
from counterfoil.relations.memo import Memo
from counterfoil.relations.reader import Overlay
from counterfoil.relations.rules import Relation
from counterfoil.relations.tuples import PLAIN, Terms, Triple, TupleLike


class Checker:
    """The same questions in the same order always make the same reads, and get the same answers.

    `question` is None for a graph with no model, which denies everything.
    """

    def __init__(self, question: Question | None, subject: str, revision: int) -> None:
        self._shared = None if question is None else _Shared(question, subject)
        self._subject, self._revision = subject, revision

    def check(self, relation: str, object: str, *, extra_tuples: Iterable[TupleLike] = ()) -> Decision:
        """As `Snapshot.check`. The extra tuples count for this check alone."""
        inquiry = None
        if shared := self._shared:
            model = shared.question.model
            inquiry = shared.ask((model.relation_on(object, relation), object), model.admit(extra_tuples))
        decision = Decision(self._subject, relation, object, self._revision, inquiry)
        if not decision.allowed:
            _ = decision.proof  # now, since the next check may change the memo that it is read from
        return decision

    def could(self, relation: str, object: str) -> bool:
        """As `Snapshot.could`, but a no that is due to the depth limit raises `TooDeep`."""
        if self._shared is None:
            return False
        goal = self._shared.question.model.relation_on(object, relation)
        return self._shared.could_any(goal, [(object, False)])

    def check_any(self, relation: str, type: str) -> bool:
        """As `Snapshot.check_any`, but a no that is due to the depth limit raises `TooDeep`."""
        if self._shared is None:
            return False
        question = self._shared.question
        goal = question.model.relation(type, relation)
        self._shared.assume({})
        return self._shared.could_any(goal, candidate_objects(question, self._subject, goal))


class _Shared:
    """What a checker's checks have in common."""

    def __init__(self, question: Question, subject: str) -> None:
        question.model.require_subject(subject)
        self.question, self.subject = question, subject
        self.extra: Mapping[Triple, Terms] = {}
        self._graph = question.reader
        self._memos: dict[tuple[str, bool], Memo] = {}

    def assume(self, extra: Mapping[Triple, Terms]) -> None:
        self.extra = extra
        self.question.reader = Overlay(self._graph, extra) if extra else self._graph

    def ask(self, node: Node, extra: Mapping[Triple, Terms], *, maybe: bool = False) -> Inquiry:
        self.assume(extra)
        return _SharedInquiry(self, node, maybe)

    def could_any(self, goal: Relation, candidates: Iterable[tuple[str, bool]]) -> bool:
        with suppress(TooManySteps):  # which leaves it open, so the answer is "it could"
            too_deep = None
            for object, certain in candidates:
                if certain or (inquiry := self.ask((goal, object), {}, maybe=True)).passed:
                    return True
                if isinstance(inquiry.error, TooDeep):
                    too_deep = too_deep or inquiry.error
            if too_deep:
                raise too_deep
            return False
        return True

    def memo(self, subject: str, *, borrowing: bool) -> Memo:
        """A check with a loan goes back and forth between having the lent tuple and not, so each has one."""
        if (subject, borrowing) not in self._memos:
            self._memos[subject, borrowing] = Memo(self.question, subject)
        return self._memos[subject, borrowing]


class _SharedInquiry(Inquiry):
    __slots__ = ("_shared",)

    def __init__(self, shared: _Shared, root: Node, maybe: bool) -> None:
        self._shared = shared
        super().__init__(shared.question, shared.subject, root, maybe=maybe)

    def evaluate(self, subject: str, root: Node, borrowed: Node | None = None) -> Evaluation:
        if "#" in subject:  # a userset can match a relation itself, which a descent would miss
            return super().evaluate(subject, root, borrowed)
        assumed = self._shared.extra
        if borrowed:
            relation, object = borrowed
            assumed = {**assumed, (subject, relation.name, object): PLAIN}
        memo = self._shared.memo(subject, borrowing=borrowed is not None)
        return memo.evaluate(self.reader_for(subject, borrowed), assumed, root)
