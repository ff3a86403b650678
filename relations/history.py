"""Every tuple and loan that a graph has ever held, with the revisions at which it held them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from sys import intern
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from counterfoil.relations.changes import Change, Loan
from counterfoil.relations.reader import Found, lent
from counterfoil.relations.tuples import PLAIN, Terms, Triple, kind_of, params_text

if TYPE_CHECKING:
    import networkx as nx

T = TypeVar("T")
# (revision, value from then on), ascending. A change's new plain tuples all share one, which is what
# keeps a tuple small; so a timeline is a tuple while it may be shared, and a list once it has grown.
Timeline: TypeAlias = Sequence[tuple[int, T | None]]

_REVISION = itemgetter(0)
_NOTHING: dict[Any, Any] = {}


def value_at(timeline: Timeline[T], revision: int) -> T | None:
    since, value = timeline[-1]
    if since <= revision:
        return value
    index = bisect_right(timeline, revision, key=_REVISION)
    return timeline[index - 1][1] if index else None


def _extended(timeline: Timeline[T], revision: int, value: T | None) -> Timeline[T]:
    if timeline and timeline[-1][1] == value:
        return timeline
    grown = timeline if isinstance(timeline, list) else list(timeline)
    grown.append((revision, value))
    return grown


class History:
    """It only ever grows, so a reader of an earlier revision needs no lock and no copy."""

    def __init__(self) -> None:
        # (kind, relation) → object → subject
        self.forward: dict[tuple[str, str], dict[str, dict[str, Timeline[Terms]]]] = {}
        # (relation, type) → subject → objects
        self.reverse: dict[tuple[str, str], dict[str, list[str]]] = {}
        self.loan_count: list[tuple[int, int]] = [(0, 0)]

    @cached_property
    def loans(self) -> "nx.DiGraph[Triple]":
        """An edge runs from the lender's tuple to the borrower's, and holds that loan's `timeline`."""
        import networkx as nx

        return nx.DiGraph()

    def timeline(self, subject: str, relation: str, object: str) -> Timeline[Terms] | None:
        subjects = self.forward.get((kind_of(subject), relation), _NOTHING).get(object)
        return subjects.get(subject) if subjects else None

    def record(self, change: Change, revision: int) -> None:
        for triple in change.delete:
            if self.timeline(*triple):
                self._set(*triple, ((revision, None),))
        plain = ((revision, PLAIN),)
        for row in change.write:
            if len(row) == 3:
                self._set(*row, plain)
            else:
                self._set(*row[:3], ((revision, Terms(row[3], params_text(row[4]))),))
        for key in change.withdraw:
            self._set_loan(*key, revision, None)
        for loan in change.lend:
            self._set(loan.borrower, lent(loan.relation), loan.object, plain)
            self._set_loan(loan.lender, loan.borrower, loan.relation, loan.object, revision, loan)

    def _set(self, subject: str, relation: str, object: str, latest: Timeline[Terms]) -> None:
        subject, object = intern(subject), intern(object)
        subjects = self.forward.setdefault((kind_of(subject), relation), {}).setdefault(object, {})
        if earlier := subjects.get(subject):
            subjects[subject] = _extended(earlier, *latest[0])
        else:
            subjects[subject] = latest
            by_subject = self.reverse.setdefault((relation, object.partition(":")[0]), {})
            by_subject.setdefault(subject, []).append(object)

    def _set_loan(
        self, lender: str, borrower: str, relation: str, object: str, revision: int, loan: Loan | None
    ) -> None:
        edge = (lender, relation, object), (borrower, relation, object)
        earlier = self.loans.edges[edge]["timeline"] if self.loans.has_edge(*edge) else ()
        gained = (loan is not None) - bool(earlier and earlier[-1][1])
        self.loans.add_edge(*edge, timeline=_extended(earlier, revision, loan))
        self.loan_count.append((revision, self.loan_count[-1][1] + gained))


class Revision:
    """Reads a history as it stood at one revision."""

    __slots__ = ("_history", "_revision", "lending")

    def __init__(self, history: History, revision: int) -> None:
        self._history = history
        self._revision = revision
        self.lending = bool(value_at(history.loan_count, revision))

    def find(self, subject: str, relation: str, object: str) -> Terms | None:
        timeline = self._history.timeline(subject, relation, object)
        return value_at(timeline, self._revision) if timeline else None

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        subjects = self._history.forward.get((kind, relation), _NOTHING).get(object)
        if not subjects:
            return ()
        revision = self._revision
        return [(name, terms) for name in sorted(subjects) if (terms := value_at(subjects[name], revision))]

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        for object in self._history.reverse.get((relation, type), _NOTHING).get(subject, ()):
            if terms := self.find(subject, relation, object):
                yield object, terms

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        graph, held = self._history.loans, (borrower, relation, object)
        if held not in graph:
            return ()
        edges = (graph.pred[held][lender] for lender in sorted(graph.predecessors(held)))
        return [loan for edge in edges if (loan := value_at(edge["timeline"], self._revision))]
