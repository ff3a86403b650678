"""Reading a packed graph's tuples as they were written, and planning the replacement of an object's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from counterfoil.relations.changes import Change
from counterfoil.relations.errors import InvalidRequest, InvalidTuple, quoted
from counterfoil.relations.packed import PackedGraph, terms_of, tuple_keys
from counterfoil.relations.tuples import (
    OBJECT,
    RELATION,
    SUBJECT,
    RelationTuple,
    TupleLike,
    refusal,
    split,
    why_no_object,
    why_no_subject,
)

TUPLES_PER_BATCH = 250


@dataclass(frozen=True)
class TupleFilter:
    """What is None matches anything. `object` may be a type alone."""

    subject: str | None = None
    relation: str | None = None
    object: str | None = None

    def __post_init__(self) -> None:
        if self.subject is not None and not (
            isinstance(self.subject, str) and SUBJECT.fullmatch(self.subject)
        ):
            raise InvalidRequest(why_no_subject(self.subject))
        if self.relation is not None and not _is_name(self.relation):
            raise InvalidRequest(f"{quoted(self.relation)} is not the name of a relation")
        if self.object is not None and not _is_name(self.object) and not self.has_one_object:
            raise InvalidRequest(why_no_object(self.object))

    @property
    def has_one_object(self) -> bool:
        return isinstance(self.object, str) and OBJECT.fullmatch(self.object) is not None

    def matches(self, item: RelationTuple) -> bool:
        return (
            self.subject in (None, item.subject)
            and self.relation in (None, item.relation)
            and self.object in (None, item.object, item.object.partition(":")[0])
            and _is_name(item.relation)  # which the mark of a loan is not
        )


def _is_name(text: object) -> bool:
    return isinstance(text, str) and RELATION.fullmatch(text) is not None


def candidates(
    graph: PackedGraph, wanted: TupleFilter, after: TupleLike | None = None
) -> Iterator[RelationTuple]:
    """A stretch of the graph that holds all the matches. The caller applies `matches`, and can pause."""
    prefix, last = _key_prefix(wanted), ""
    if after is not None:
        subject, relation, object = split(after)[0]
        if not wanted.matches(RelationTuple(subject, relation, object)):
            raise InvalidRequest("after= takes the last tuple of the page before, under the same filter")
        by_subject, by_object = tuple_keys(subject, relation, object)
        last = by_subject if wanted.subject else by_object
    for rest, value in graph.lines.scan(prefix, last[len(prefix) :]):
        if (key := prefix + rest) != last:
            _, first, relation, *_, second = key.split(" ")
            subject, object = (first, second) if wanted.subject else (second, first)
            yield terms_of(value).on(subject, relation, object)


def _key_prefix(wanted: TupleFilter) -> str:
    if wanted.subject and wanted.relation:
        return f"s {wanted.subject} {wanted.relation} {wanted.object or ''}"
    if wanted.subject:
        return f"s {wanted.subject} "
    if wanted.has_one_object:
        return f"o {wanted.object} {wanted.relation or ''}"
    return f"o {wanted.object}:" if wanted.object else "o "


def plan_replacement(
    graph: PackedGraph, old: TupleFilter, new: Sequence[Sequence[TupleLike]], now: datetime
) -> Iterator[Change]:
    """The pieces of one change. It deletes all the old tuples, and a change's writes follow its deletes."""

    def checked() -> Iterator[Sequence[TupleLike]]:
        for batch in new:
            for item in batch:
                if not old.matches(RelationTuple(*split(item)[0])):
                    replaced = f"{old.relation} on {old.object}" if old.relation else old.object
                    raise refusal(item, InvalidTuple(f"only tuples of {replaced} are being replaced"))
            yield batch

    def deleted() -> Iterator[Sequence[TupleLike]]:
        found = candidates(graph, old)
        while batch := list(islice(found, TUPLES_PER_BATCH)):
            yield [item[:3] for item in batch if old.matches(item)]

    if not old.has_one_object:
        raise InvalidRequest(why_no_object(old.object))
    if old.relation:  # a misspelt one that passed in silence would leave the access in place
        graph.at().model.relation_on(str(old.object), old.relation)
    else:
        graph.at().model.relations(str(old.object).partition(":")[0])
    return graph.plan_in_pieces(checked(), deleted(), now)
