"""The four reads through which every question sees a graph, and a graph with something changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol, TypeAlias

from counterfoil.relations.changes import Loan
from counterfoil.relations.tuples import Terms, Triple, kind_of

Found: TypeAlias = tuple[str, Terms]


class NotInExcerpt(Exception):
    """A question needs a read that was not recorded. This is no denial: the answer is unknown."""


def lent(relation: str) -> str:
    """Whoever has ever borrowed a relation has a tuple under this name, which no model can define.

    It gives nothing. It lets listings find borrowers with the reads that they use for tuples.
    """
    return "~" + relation


class Reader(Protocol):
    """The tuples and loans at one revision, whether or not its model allows them."""

    @property
    def lending(self) -> bool:
        """Is there any loan that has not been withdrawn?"""

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        """One tuple. `kind` is the subject's, which the caller has at hand."""

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        """The subjects of one kind on an object, sorted."""

    def objects(self, subject: str, relation: str, type: str) -> Iterable[Found]:
        """A subject's objects of one type, in an order that doesn't depend on when they were written.

        They may be many, so they come lazily.
        """

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        """The loans of one tuple, expired or not, sorted by lender."""


class Overlay:
    """Another reader, with some tuples put in and others, given as None, taken out."""

    def __init__(self, base: Reader, changed: Mapping[Triple, Terms | None]) -> None:
        self._base = base
        self._changed = changed
        self.lending = base.lending

    @cached_property
    def _added(self) -> tuple[dict[Triple, list[Found]], dict[Triple, list[Found]]]:
        subjects: dict[Triple, list[Found]] = {}
        objects: dict[Triple, list[Found]] = {}
        for (subject, relation, object), terms in sorted(self._changed.items()):
            if terms:
                subjects.setdefault((kind_of(subject), relation, object), []).append((subject, terms))
                objects.setdefault((subject, relation, object.partition(":")[0]), []).append((object, terms))
        return subjects, objects

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        if (subject, relation, object) in self._changed:
            return self._changed[subject, relation, object]
        return self._base.find(subject, kind, relation, object)

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        stored = self._base.subjects(kind, relation, object)
        kept = [found for found in stored if (found[0], relation, object) not in self._changed]
        return sorted(kept + self._added[0].get((kind, relation, object), []))

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        yield from self._added[1].get((subject, relation, type), ())
        for found in self._base.objects(subject, relation, type):
            if (subject, relation, found[0]) not in self._changed:
                yield found

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        return self._base.loans(borrower, relation, object)
