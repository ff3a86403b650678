"""The part of a graph that some questions read, so that they can be asked again without the rest."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from counterfoil.relations.changes import Loan
from counterfoil.relations.errors import InvalidTuple, quoted
from counterfoil.relations.planning import Planner
from counterfoil.relations.reader import Found, Reader
from counterfoil.relations.reader import NotInExcerpt as NotInExcerpt
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelSource, Stored, empty
from counterfoil.relations.tuples import OBJECT, RELATION, SUBJECT, Terms, kind_of, params_text

T = TypeVar("T")


def _well_formed(terms: tuple[str | None, str]) -> tuple[str | None, str]:
    condition, params = terms
    try:
        values = json.loads(params)
        if isinstance(values, dict) and (condition is None or RELATION.fullmatch(condition)):
            return condition, params_text(values)
    except (InvalidTuple, RecursionError):
        pass
    raise ValueError(f"{quoted(terms)} is not a condition with its parameters")


_Terms = Annotated[tuple[str | None, str], AfterValidator(_well_formed)]


class Reads(Stored):
    """What was read at one revision. A key is the read's three arguments, with spaces between them."""

    model: int | None = None  # an index into the excerpt's models
    lending: bool = Field(default=False, exclude_if=empty)
    tuples: dict[str, _Terms | None] = Field(default={}, exclude_if=empty)
    subjects: dict[str, dict[str, _Terms]] = Field(default={}, exclude_if=empty)
    # In the order read, and with whether the reader got to the end: a search for any object stops early.
    objects: dict[str, tuple[tuple[tuple[str, _Terms], ...], bool]] = Field(default={}, exclude_if=empty)
    loans: dict[str, tuple[Loan, ...]] = Field(default={}, exclude_if=empty)

    @model_validator(mode="after")
    def _answers_fit_their_reads(self) -> Self:
        for key, subjects in self.subjects.items():
            if not all(SUBJECT.fullmatch(name) and key.startswith(kind_of(name) + " ") for name in subjects):
                raise ValueError(f"the subjects under {quoted(key)} are not of that kind")
        for key, (objects, _) in self.objects.items():
            if not all(
                (match := OBJECT.fullmatch(name)) and key.endswith(" " + match[1]) for name, _ in objects
            ):
                raise ValueError(f"the objects under {quoted(key)} are not of that type")
        for key, loans in self.loans.items():
            for loan in loans:
                if key != f"{loan.borrower} {loan.relation} {loan.object}" or not OBJECT.fullmatch(
                    loan.lender
                ):
                    raise ValueError(f"the loans under {quoted(key)} are not loans of that tuple")
        return self


class Excerpt(Stored):
    """A stored format. It may come from anywhere, so reading it checks its form, and using it its models."""

    models: tuple[ModelSource, ...] = ()
    revisions: dict[int, Reads] = Field(default={})

    @model_validator(mode="after")
    def _models_are_present(self) -> Self:
        for revision, reads in self.revisions.items():
            if reads.model is not None and not 0 <= reads.model < len(self.models):
                raise ValueError(f"revision {revision} names a model that is not in the excerpt")
        return self

    def at(self, revision: int) -> Snapshot:
        if revision not in self.revisions:
            raise NotInExcerpt(f"the excerpt holds nothing of revision {revision}")
        reads = self.revisions[revision]
        return Snapshot(revision, None if reads.model is None else self.models[reads.model], _Playback(reads))


class _Playback:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self.lending = reads.lending

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        terms = _recall(self._reads.tuples, "the tuple", subject, relation, object)
        return Terms(*terms) if terms else None

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        subjects = _recall(self._reads.subjects, "the tuples", kind, relation, object)
        return [(name, Terms(*subjects[name])) for name in sorted(subjects)]

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        objects, complete = _recall(self._reads.objects, "the tuples", subject, relation, type)
        yield from ((name, Terms(*terms)) for name, terms in objects)
        if not complete:
            raise NotInExcerpt(
                f"the excerpt holds only the first of the tuples `{subject} {relation} {type}`"
            )

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        return _recall(self._reads.loans, "the loans of", borrower, relation, object)


def _recall(reads: dict[str, T], what: str, *arguments: str) -> T:
    if (key := " ".join(arguments)) not in reads:
        raise NotInExcerpt(f"the excerpt doesn't cover {what} `{key}`")
    return reads[key]


@dataclass
class _Recording:
    base: Reader
    lending: bool
    tuples_read: dict[str, Terms | None] = field(default_factory=dict)
    subjects_read: dict[str, dict[str, Terms]] = field(default_factory=dict)
    objects_read: dict[str, dict[str, Terms]] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    loans_read: dict[str, Sequence[Loan]] = field(default_factory=dict)

    def find(self, subject: str, kind: str, relation: str, object: str) -> Terms | None:
        terms = self.tuples_read[f"{subject} {relation} {object}"] = self.base.find(
            subject, kind, relation, object
        )
        return terms

    def subjects(self, kind: str, relation: str, object: str) -> Sequence[Found]:
        subjects = self.base.subjects(kind, relation, object)
        self.subjects_read[f"{kind} {relation} {object}"] = dict(subjects)
        return subjects

    def objects(self, subject: str, relation: str, type: str) -> Iterator[Found]:
        key = f"{subject} {relation} {type}"
        read = self.objects_read.setdefault(key, {})
        for name, terms in self.base.objects(subject, relation, type):
            read[name] = terms
            yield name, terms
        self.finished.add(key)

    def loans(self, borrower: str, relation: str, object: str) -> Sequence[Loan]:
        loans = self.loans_read[f"{borrower} {relation} {object}"] = self.base.loans(
            borrower, relation, object
        )
        return loans

    def reads(self, model: int | None) -> Reads:
        objects = {
            key: (tuple(read.items()), key in self.finished) for key, read in self.objects_read.items()
        }
        return Reads.model_validate(
            {
                "model": model,
                "lending": self.lending,
                "tuples": self.tuples_read,
                "subjects": self.subjects_read,
                "objects": objects,
                "loans": self.loans_read,
            }
        )


class Recorder:
    """Hands out snapshots of a graph, and notes what is read through them."""

    def __init__(self, graph: Planner) -> None:
        self._graph = graph
        self._recordings: dict[int, tuple[ModelSource | None, _Recording]] = {}

    def at(self, revision: int | None = None) -> Snapshot:
        base = self._graph.at(revision)
        fresh = base.source, _Recording(base.reader, base.reader.lending)
        return Snapshot(base.revision, *self._recordings.setdefault(base.revision, fresh))

    def excerpt(self) -> Excerpt:
        models: dict[ModelSource, int] = {}
        revisions = {
            revision: recording.reads(models.setdefault(source, len(models)) if source else None)
            for revision, (source, recording) in sorted(self._recordings.items())
        }
        return Excerpt(models=tuple(models), revisions=revisions)
