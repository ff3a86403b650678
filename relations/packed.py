"""A graph as sorted lines of text, which is how a server holds one that may be very large.

The keys, and what their values hold. Snapshots store these lines, so they are a stored format.

    o OBJECT RELATION KIND SUBJECT     a tuple: nothing, or its condition and parameters
    s SUBJECT RELATION OBJECT          the same tuple, found from its other end
    l OBJECT RELATION BORROWER LENDER  a loan, or nothing once it is withdrawn
    f TYPE RELATION KIND               nothing; a tuple of this form has been written
    n NAME                             a note: the model, the number of loans, or the caller's own

A graph that keeps its past ends each key with the revision from which the value holds.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import groupby

from counterfoil.relations.changes import Change, Loan
from counterfoil.relations.lines import SortedLines
from counterfoil.relations.planning import Planner, require_revision
from counterfoil.relations.reader import Found, lent
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelSource
from counterfoil.relations.tuples import PLAIN, Terms, aware, kind_of, params_text

_PENDING_UPDATES = 48_000  # The more are sorted together, the fewer branches each of them copies.
_UPDATES_PER_STEP = 250
_REMOVED = "-"
_BEGINNING = datetime.min.replace(tzinfo=UTC)


def _version(revision: int) -> str:
    """Counts down, so that the newest version of a key comes first."""
    return f"{0xFFFF_FFFF_FF - revision:010x}"


class _AsOf:
    """Reads lines that keep their past, as they stood at one revision."""

    def __init__(self, lines: SortedLines, revision: int) -> None:
        self._lines, self._version = lines, _version(revision)

    def get(self, key: str) -> str | None:
        _, value = next(self._lines.scan(key + " ", self._version), ("", _REMOVED))
        return None if value == _REMOVED else value

    def scan(self, prefix: str) -> Iterator[tuple[str, str]]:
        for rest, versions in groupby(self._lines.scan(prefix), lambda line: line[0].rpartition(" ")[0]):
            in_force = (value for key, value in versions if key.rpartition(" ")[2] >= self._version)
            if (value := next(in_force, _REMOVED)) != _REMOVED:
                yield rest, value


class _Reader:
    def __init__(self, lines: SortedLines | _AsOf) -> None:
        self._lines = lines
        self.lending = int(lines.get("n loans") or 0) > 0

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        value = self._lines.get(f"o {object} {relation} {kind} {subject}")
        return None if value is None else terms_of(value)

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        found = self._lines.scan(f"o {object} {relation} {kind} ")
        return [(subject, terms_of(value)) for subject, value in found]

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        for id, value in self._lines.scan(f"s {subject} {relation} {type}:"):
            yield f"{type}:{id}", terms_of(value)

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        return _standing_loans(self._lines, f"l {object} {relation} {borrower} ")


def tuple_keys(subject: str, relation: str, object: str) -> tuple[str, str]:
    """From its subject, and from its object."""
    return f"s {subject} {relation} {object}", f"o {object} {relation} {kind_of(subject)} {subject}"


def terms_of(value: str) -> Terms:
    return Terms(*value.split(" ", 1)) if value else PLAIN


def _standing_loans(lines: SortedLines | _AsOf, prefix: str) -> list[Loan]:
    return [Loan.model_validate_json(value) for _, value in lines.scan(prefix) if value]


@lru_cache(maxsize=64)
def model_from_note(note: str | None) -> ModelSource | None:
    return ModelSource.model_validate_json(note) if note else None


class PackedGraph(Planner):
    """It never changes: a `Packer` makes the next one. Unless it `keeps_past`, it has only one revision."""

    def __init__(self, lines: SortedLines | None = None, revision: int = 0, *, keeps_past: bool = False):
        self.lines = lines or SortedLines()
        self.revision = revision
        self.keeps_past = keeps_past

    def as_of(self, revision: int) -> SortedLines | _AsOf:
        require_revision(revision, self.revision)
        if self.keeps_past:
            return _AsOf(self.lines, revision)
        if revision != self.revision:
            raise LookupError(f"this graph holds revision {self.revision} alone, and not {revision}")
        return self.lines

    def at(self, revision: int | None = None) -> Snapshot:
        if revision is None or (type(revision) is int and revision == self.revision):
            return self._newest
        return self._snapshot(revision)

    @cached_property
    def _newest(self) -> Snapshot:
        return self._snapshot(self.revision)

    def _snapshot(self, revision: int) -> Snapshot:
        source = model_from_note(self.note("model", revision))
        return Snapshot(revision, source, _Reader(self.as_of(revision)))

    def note(self, name: str, revision: int) -> str | None:
        return self.as_of(revision).get(f"n {name}")

    def revision_at(self, time: datetime) -> int:
        """The revision in force at a time. A change counts as no older than the one before it."""
        return bisect_right(range(self.revision + 1), aware(time, "time"), key=self.time_of) - 1

    def time_of(self, revision: int) -> datetime:
        note = self.note("time", revision)
        return datetime.fromisoformat(note) if note else _BEGINNING

    def _may_have_held(self, subject: str, relation: str, object: str) -> bool:
        return self.as_of(self.revision).get(_form(kind_of(subject), relation, object)) is not None

    def _ever_lent(self, lender: str, borrower: str, relation: str, object: str) -> bool:
        return self.as_of(self.revision).get(f"l {object} {relation} {borrower} {lender}") is not None

    def _loans_around(self, loan: Loan) -> list[Loan]:
        return _standing_loans(self.as_of(self.revision), f"l {loan.object} {loan.relation} ")


def _form(kind: str, relation: str, object: str) -> str:
    return f"f {object.partition(':')[0]} {relation} {kind}"


class Packer:
    """Applies changes to a packed graph, without validating them. A revision may come in several pieces."""

    def __init__(self, graph: PackedGraph) -> None:
        self.revision = graph.revision
        self._start, self._lines, self._keeps_past = graph, graph.lines, graph.keeps_past
        self._pending: dict[str, str | None] = {}
        self._key_ending = ""
        self._time = graph.time_of(graph.revision)
        self._loan_count = int(graph.note("loans", graph.revision) or 0)
        self._standing: dict[str, bool] = {}  # for the loans that were made or withdrawn since the start

    def begin_revision(self) -> None:
        self.revision += 1
        if self._keeps_past:
            self._key_ending = " " + _version(self.revision)

    def add(self, change: Change) -> None:
        if change.at and change.at > self._time:
            self._time = change.at
            self.note("time", change.at.isoformat())
        if change.model:
            self.note("model", change.model.model_dump_json())
        for triple in change.delete:
            self._set_tuple(*triple, None)
        for row in change.write:
            terms = "" if len(row) == 3 else f"{row[3]} {params_text(row[4])}"
            self._set_tuple(row[0], row[1], row[2], terms)
        for key in change.withdraw:
            self._set_loan(*key, "")
        for loan in change.lend:
            self._set_tuple(loan.borrower, lent(loan.relation), loan.object, "")
            self._set_loan(loan.lender, loan.borrower, loan.relation, loan.object, loan.model_dump_json())

    def note(self, name: str, text: str) -> None:
        """Keep one line of text with this revision and those after it."""
        self._set(f"n {name}", text)

    @property
    def full(self) -> bool:
        """Whether it is time to `flush`."""
        return len(self._pending) >= _PENDING_UPDATES

    def flush(self) -> Iterator[None]:
        """Put what was added into the lines. It yields every millisecond or so, for the caller to pause."""
        pending, self._pending = self._pending, {}
        keys = sorted(pending)
        for start in range(0, len(keys), _UPDATES_PER_STEP):
            yield
            updates = [(key, pending[key]) for key in keys[start : start + _UPDATES_PER_STEP]]
            self._lines = self._lines.updated(updates)

    def graph(self) -> PackedGraph:
        for _ in self.flush():
            pass
        return PackedGraph(self._lines, self.revision, keeps_past=self._keeps_past)

    def _set_tuple(self, subject: str, relation: str, object: str, terms: str | None) -> None:
        for key in tuple_keys(subject, relation, object):
            self._set(key, terms)
        if terms is not None and not self._keeps_past:  # it is for planning, which never looks at the past
            self._set(_form(kind_of(subject), relation, object), "")

    def _set_loan(self, lender: str, borrower: str, relation: str, object: str, loan: str) -> None:
        key = f"l {object} {relation} {borrower} {lender}"
        stood = self._standing.get(key, bool(self._start.as_of(self._start.revision).get(key)))
        self._standing[key] = bool(loan)
        self._loan_count += bool(loan) - stood
        self._set(key, loan)
        self.note("loans", str(self._loan_count))

    def _set(self, key: str, value: str | None) -> None:
        self._pending[key + self._key_ending] = _REMOVED if value is None and self._keeps_past else value
