"""Every tuple and loan that a graph has ever held, with the revisions at which it held them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from sys import intern
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from counterfoil.relations.changes import Change, Loan
from counterfoil.relations.reader import Found, lent
from counterfoil.relations.tuples import PLAIN, Terms, Triple, kind_of, params_text

if TYPE_CHECKING:
    import networkx as nx

T = TypeVar("T")
Timeline: TypeAlias = list[tuple[int, T | None]]  # (revision, value from then on), ascending
# Most tuples are plain and written once, and for those that revision is all that is kept. It costs no
# memory, and a dict of integers is one that the garbage collector never has to walk.
_Life: TypeAlias = int | Timeline[Terms]

_LONG_LIST = 100
_REVISION = itemgetter(0)
_NOTHING: dict[Any, Any] = {}


def value_at(timeline: Timeline[T], revision: int) -> T | None:
    index = bisect_right(timeline, revision, key=_REVISION)
    return timeline[index - 1][1] if index else None


class History:
    """It only ever grows, so a reader of an earlier revision needs no copy."""

    def __init__(self) -> None:
        # (kind, relation) → object → subject
        self.forward: dict[tuple[str, str], dict[str, dict[str, _Life]]] = {}
        # (relation, type) → subject → objects
        self.reverse: dict[tuple[str, str], dict[str, list[str]]] = {}
        self._sorted: dict[Triple, list[str]] = {}  # copies of the long lists in `reverse`
        self.loan_count: Timeline[int] = []
        self.loans_lock = Lock()  # networkx can't be walked while it gains an edge

    @cached_property
    def loans(self) -> "nx.DiGraph[Triple]":
        """An edge runs from the lender's tuple to the borrower's, and holds that loan's `timeline`."""
        import networkx as nx

        return nx.DiGraph()

    def ever_held(self, subject: str, relation: str, object: str) -> bool:
        return subject in self.forward.get((kind_of(subject), relation), _NOTHING).get(object, ())

    def objects(self, subject: str, relation: str, type: str) -> list[str]:
        """All on which the subject has ever had the relation, sorted."""
        objects = self.reverse.get((relation, type), _NOTHING).get(subject, [])
        if len(objects) < _LONG_LIST:
            return sorted(objects)
        ordered = self._sorted.get((subject, relation, type), [])
        if len(ordered) < len(objects):
            ordered = self._sorted[subject, relation, type] = sorted(ordered + objects[len(ordered) :])
        return ordered

    def loans_around(self, loan: Loan, revision: int) -> list[Loan]:
        """The loans that stand at a revision, among those that a chain has ever connected to this one."""
        import networkx as nx

        holder = loan.borrower, loan.relation, loan.object
        connected = nx.node_connected_component(self.loans.to_undirected(as_view=True), holder)
        timelines = [data["timeline"] for lender in connected for data in self.loans[lender].values()]
        return [found for timeline in timelines if (found := value_at(timeline, revision))]

    def record(self, change: Change, revision: int) -> None:
        for triple in change.delete:
            if self.ever_held(*triple):
                self._set(*triple, revision, None)
        for row in change.write:
            terms = PLAIN if len(row) == 3 else Terms(row[3], params_text(row[4]))
            self._set(row[0], row[1], row[2], revision, terms)
        for key in change.withdraw:
            self._set_loan(*key, revision, None)
        for loan in change.lend:
            self._set(loan.borrower, lent(loan.relation), loan.object, revision, PLAIN)
            self._set_loan(loan.lender, loan.borrower, loan.relation, loan.object, revision, loan)

    def _set(self, subject: str, relation: str, object: str, revision: int, terms: Terms | None) -> None:
        subject, object = intern(subject), intern(object)
        subjects = self.forward.setdefault((kind_of(subject), relation), {}).setdefault(object, {})
        life = subjects.get(subject)
        if life is None:
            subjects[subject] = revision if terms is PLAIN else [(revision, terms)]
            by_subject = self.reverse.setdefault((relation, object.partition(":")[0]), {})
            by_subject.setdefault(subject, []).append(object)
        elif isinstance(life, int):
            if terms is not PLAIN:
                subjects[subject] = [(life, PLAIN), (revision, terms)]
        elif life[-1][1] != terms:
            life.append((revision, terms))

    def _set_loan(
        self, lender: str, borrower: str, relation: str, object: str, revision: int, loan: Loan | None
    ) -> None:
        edge = (lender, relation, object), (borrower, relation, object)
        with self.loans_lock:
            if not self.loans.has_edge(*edge):
                self.loans.add_edge(*edge, timeline=[])
        timeline = self.loans.edges[edge]["timeline"]
        gained = (loan is not None) - (value_at(timeline, revision) is not None)
        timeline.append((revision, loan))
        self.loan_count.append((revision, (value_at(self.loan_count, revision) or 0) + gained))


class Revision:
    """Reads a history as it stood at one revision."""

    __slots__ = ("_forward", "_history", "_revision", "lending")

    def __init__(self, history: History, revision: int) -> None:
        self._history = history
        self._forward = history.forward
        self._revision = revision
        self.lending = bool(value_at(history.loan_count, revision))

    # A check spends half its time in these two, so they call as little as they can.

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        lives = self._forward.get((kind, relation), _NOTHING).get(object, _NOTHING)
        if subject not in lives:
            return None
        life = lives[subject]
        if isinstance(life, int):
            return PLAIN if life <= self._revision else None
        return value_at(life, self._revision)

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        lives = self._forward.get((kind, relation), _NOTHING).get(object)
        if lives is None:
            return ()
        found = []
        # Either way a copy, as another thread may be writing.
        for subject in sorted(lives) if len(lives) > 1 else (*lives,):
            life = lives[subject]
            if isinstance(life, int):
                if life <= self._revision:
                    found.append((subject, PLAIN))
            elif terms := value_at(life, self._revision):
                found.append((subject, terms))
        return found

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        kind = kind_of(subject)
        for object in self._history.objects(subject, relation, type):
            if terms := self.find(subject, kind, relation, object):
                yield object, terms

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        with self._history.loans_lock:
            edges = sorted(self._history.loans.pred.get((borrower, relation, object), _NOTHING).items())
        return [loan for _, edge in edges if (loan := value_at(edge["timeline"], self._revision))]
