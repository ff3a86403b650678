"""The revisioned graph, in memory."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from counterfoil.relations.changes import (
    MAX_LOAN_DEPTH,
    Change,
    Loan,
    ModelLike,
    ModelSource,
    compiled,
    read_model,
)
from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import InvalidRequest, InvalidTuple, LoanRefused, quoted
from counterfoil.relations.history import History, Revision, Timeline, value_at
from counterfoil.relations.listing import Listing
from counterfoil.relations.loans import Inquiry, cascade
from counterfoil.relations.model import Model
from counterfoil.relations.snapshot import Params, Snapshot
from counterfoil.relations.tuples import OBJECT, Triple, TupleLike, aware, kind_of, refusal, split

if TYPE_CHECKING:
    import networkx as nx


class Graph:
    """A model, tuples and loans, with all their past.

    Each verb that changes it plans a `Change`, which validates, and then applies it, which returns the
    new revision. Any number of threads may read while one writes.
    """

    def __init__(self, model: ModelLike | None = None) -> None:
        self._history = History()
        self._models: Timeline[ModelSource] = [(0, None)]
        self._times = [datetime.min.replace(tzinfo=UTC)]  # by revision
        self._head = Snapshot(0, None, Revision(self._history, 0))
        if model is not None:
            self.set_model(model)

    @property
    def revision(self) -> int:
        """How many changes have been applied."""
        return self._head.revision

    def at(self, revision: int | None = None) -> Snapshot:
        head = self._head
        if revision is None:
            return head
        if type(revision) is not int or not 0 <= revision <= head.revision:
            raise InvalidRequest(
                f"there is no revision {quoted(revision)}: they run from 0 to {head.revision}"
            )
        if revision == head.revision:
            return head
        return Snapshot(revision, value_at(self._models, revision), Revision(self._history, revision))

    def revision_at(self, time: datetime) -> int:
        """The revision in force at a time. A change counts as no older than the one before it."""
        return bisect_right(self._times, aware(time, "time"), hi=self.revision + 1) - 1

    def set_model(self, model: ModelLike, *, now: datetime | None = None) -> int:
        """Tuples that the new model doesn't allow are kept, and ignored while it is in force."""
        return self.apply(self.plan(model=model, now=now))

    def write(
        self, tuples: Iterable[TupleLike], delete: Iterable[TupleLike] = (), *, now: datetime | None = None
    ) -> int:
        """All or nothing. Writing a tuple that exists replaces its condition."""
        return self.apply(self.plan(write=tuples, delete=delete, now=now))

    def delete(self, tuples: Iterable[TupleLike], *, now: datetime | None = None) -> int:
        return self.apply(self.plan(delete=tuples, now=now))

    def lend(
        self,
        lender: str,
        borrower: str,
        relation: str,
        object: str,
        *,
        expires: datetime,
        depth: int = 0,
        now: datetime,
        extra_tuples: Iterable[TupleLike] = (),
    ) -> int:
        """Lend a relation until `expires`. The borrower may pass it on over `depth` further hops."""
        return self.apply(
            self.plan_lend(
                lender,
                borrower,
                relation,
                object,
                expires=expires,
                depth=depth,
                now=now,
                extra_tuples=extra_tuples,
            )
        )

    def withdraw(
        self, lender: str, borrower: str, relation: str, object: str, *, now: datetime | None = None
    ) -> int:
        """End a loan, and those that were passed on from it."""
        return self.apply(self.plan_withdraw(lender, borrower, relation, object, now=now))

    def check(
        self,
        subject: str,
        relation: str,
        object: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
    ) -> Decision:
        """Has `subject` this relation on `object`? Loans count only when `now` is given."""
        return self.at(revision).check(
            subject, relation, object, params=params, extra_tuples=extra_tuples, now=now
        )

    def list_objects(
        self,
        subject: str,
        relation: str,
        type: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        """The objects of `type` on which `subject` has this relation."""
        return self.at(revision).list_objects(
            subject, relation, type, params=params, extra_tuples=extra_tuples, now=now, limit=limit
        )

    def list_users(
        self,
        object: str,
        relation: str,
        filter: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        """The subjects that have this relation on `object`. `filter` is a type, or such as `group#member`."""
        return self.at(revision).list_users(
            object, relation, filter, params=params, extra_tuples=extra_tuples, now=now, limit=limit
        )

    def neighbourhood(
        self, name: str, *, radius: int = 2, revision: int | None = None, limit: int = 1000
    ) -> "nx.MultiDiGraph[str]":
        """Up to `limit` tuples and loans within `radius` edges of a subject or object."""
        return self.at(revision).neighbourhood(name, radius=radius, limit=limit)

    def plan(
        self,
        *,
        model: ModelLike | None = None,
        write: Iterable[TupleLike] = (),
        delete: Iterable[TupleLike] = (),
        now: datetime | None = None,
    ) -> Change:
        """Validate a change without making it. With a `model`, the tuples are held to that one."""
        source = None if model is None else read_model(model)
        rules = compiled(source) if source else self._head.model
        written = rules.admit(write)
        return Change(
            at=_utc(now),
            model=source,
            delete=tuple(dict.fromkeys(self._deletable(rules, item) for item in delete)),
            write=tuple(
                (*triple, terms.condition, json.loads(terms.params)) if terms.condition else triple
                for triple, terms in written.items()
            ),
        )

    def _deletable(self, model: Model, item: TupleLike) -> Triple:
        try:
            subject, name, object = triple = split(item)[0]
            # A misspelt delete that passed in silence would leave the access in place.
            if not self._history.ever_held(*triple):
                relation = model.relation_on(object, name)
                if kind_of(subject) not in relation.assignable:
                    raise InvalidTuple(f"no such tuple can exist: {name} is defined as `{relation.rule}`")
        except (InvalidTuple, InvalidRequest) as error:
            raise refusal(item, error) from None
        return triple

    def plan_lend(
        self,
        lender: str,
        borrower: str,
        relation: str,
        object: str,
        *,
        expires: datetime,
        depth: int = 0,
        now: datetime,
        extra_tuples: Iterable[TupleLike] = (),
    ) -> Change:
        """`extra_tuples` show that the lender holds the relation, where the graph itself doesn't."""
        question = self._head.question(None, extra_tuples, aware(now, "now"))
        _require_individuals(lender, borrower)
        question.model.require_subject(lender)
        question.model.admit([(borrower, relation, object)])
        if lender == borrower:
            raise LoanRefused(f"{lender} is both the lender and the borrower")
        if aware(expires, "expires") <= now:
            raise LoanRefused(
                f"the loan would expire at {expires.isoformat()}, which is not after {now.isoformat()}"
            )
        if type(depth) is not int or not 0 <= depth <= MAX_LOAN_DEPTH:
            raise LoanRefused(f"depth must be a whole number from 0 to {MAX_LOAN_DEPTH}, not {quoted(depth)}")
        node = question.model.relation_on(object, relation), object
        inquiry = Inquiry(question, lender, node, maybe=True)
        if not inquiry.passed:
            raise LoanRefused(f"{lender} doesn't have {relation} on {object}, and so can't lend it")
        if inquiry.backing and not inquiry.trace(lender, node, hops=1):
            raise LoanRefused(f"{lender} has only borrowed {relation} on {object}, and may not pass it on")
        loan = Loan(
            lender=lender,
            borrower=borrower,
            relation=relation,
            object=object,
            expires=expires.astimezone(UTC),
            depth=depth,
            onward=inquiry.backing is not None,
        )
        return Change(at=_utc(now), lend=(loan,))

    def plan_withdraw(
        self, lender: str, borrower: str, relation: str, object: str, *, now: datetime | None = None
    ) -> Change:
        """Withdrawing twice is harmless. A loan that was never made is refused, as a likely typo."""
        _require_individuals(lender, borrower)
        at = _utc(now)
        split((borrower, relation, object))
        if not self._history.loans.has_edge((lender, relation, object), (borrower, relation, object)):
            raise InvalidRequest(f"{lender} has never lent {relation} on {object} to {borrower}")
        ended = [
            loan for loan in self._head.reader.loans(borrower, relation, object) if loan.lender == lender
        ]
        if ended:
            ended += cascade(self._history, self.revision, ended[0], at)
        return Change(at=at, withdraw=tuple((loan.lender, loan.borrower, relation, object) for loan in ended))

    def apply(self, change: Change) -> int:
        """Make a planned change, without validating it again. Even an empty one is a revision."""
        revision = self.revision + 1
        self._history.record(change, revision)
        if change.model:
            self._models.append((revision, change.model))
        self._times.append(max(change.at or self._times[-1], self._times[-1]))
        self._head = Snapshot(revision, self._models[-1][1], Revision(self._history, revision))
        return revision


def _utc(now: datetime | None) -> datetime | None:
    return None if now is None else aware(now, "now").astimezone(UTC)


def _require_individuals(*subjects: str) -> None:
    for subject in subjects:
        if not isinstance(subject, str) or not OBJECT.fullmatch(subject):
            raise InvalidRequest(
                f"a loan is between two single subjects such as user:ann, not {quoted(subject)}"
            )
