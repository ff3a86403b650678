"""The revisioned graph, in memory."""

from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from counterfoil.relations.changes import Change, Loan
from counterfoil.relations.decision import Decision
from counterfoil.relations.history import History, Revision, Timeline, value_at
from counterfoil.relations.listing import Listing
from counterfoil.relations.planning import Planner, require_revision
from counterfoil.relations.snapshot import Params, Snapshot
from counterfoil.relations.sources import ModelLike, ModelSource
from counterfoil.relations.tuples import TupleLike, aware

if TYPE_CHECKING:
    import networkx as nx


class Graph(Planner):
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
        require_revision(revision, head.revision)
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

    def _may_have_held(self, subject: str, relation: str, object: str) -> bool:
        return self._history.ever_held(subject, relation, object)

    def _ever_lent(self, lender: str, borrower: str, relation: str, object: str) -> bool:
        return self._history.loans.has_edge((lender, relation, object), (borrower, relation, object))

    def _loans_around(self, loan: Loan) -> list[Loan]:
        return self._history.loans_around(loan, self.revision)

    def apply(self, change: Change) -> int:
        """Make a planned change, without validating it again. Even an empty one is a revision."""
        revision = self.revision + 1
        self._history.record(change, revision)
        if change.model:
            self._models.append((revision, change.model))
        self._times.append(max(change.at or self._times[-1], self._times[-1]))
        self._head = Snapshot(revision, self._models[-1][1], Revision(self._history, revision))
        return revision
