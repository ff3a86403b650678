"""A graph at one revision, and every question that can be put to it."""

from collections.abc import Iterable, Mapping
from copy import copy
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from counterfoil.relations import listing
from counterfoil.relations.checker import Checker
from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import InvalidRequest, InvalidTuple, TooManySteps, quoted
from counterfoil.relations.evaluation import Question
from counterfoil.relations.listing import Listing
from counterfoil.relations.loans import Inquiry
from counterfoil.relations.model import Model
from counterfoil.relations.neighbourhood import neighbourhood
from counterfoil.relations.reader import Overlay, Reader
from counterfoil.relations.sources import ModelLike, ModelSource, compiled, read_model
from counterfoil.relations.tuples import Terms, Triple, TupleLike, aware, refusal, split

if TYPE_CHECKING:
    import networkx as nx

Params = Mapping[str, Any] | None


class Snapshot:
    """Its answers never change, whatever is written later. With no model, it denies everything."""

    __slots__ = ("_integers", "_model", "reader", "revision", "source")

    def __init__(self, revision: int, source: ModelSource | None, reader: Reader) -> None:
        self.revision = revision
        self.source = source
        self.reader = reader
        self._model: Model | None = None
        self._integers = False

    @property
    def model(self) -> Model:
        # Not before it is needed: opening a long history would compile every model that it ever had.
        if self._model is None:
            model = compiled(self.source)
            self._model = model.with_integers() if self._integers else model
        return self._model

    def with_integers(self) -> Self:
        """This snapshot, but a whole number in a condition's `any` parameter stays an integer."""
        twin = copy(self)
        twin._integers, twin._model = True, None
        return twin

    @property
    def timeless(self) -> bool:
        """True if no answer depends on `now`."""
        return not self.reader.lending and not self.model.conditions

    def defines(self, type: str, relation: str) -> bool:
        return relation in self.model.types.get(type, ())

    def check(
        self,
        subject: str,
        relation: str,
        object: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        now: datetime | None = None,
    ) -> Decision:
        if self.source is None:
            return Decision(subject, relation, object, self.revision, None)
        question = self.question(params, extra_tuples, now)
        question.model.require_subject(subject)
        inquiry = Inquiry(question, subject, (question.model.relation_on(object, relation), object))
        return Decision(subject, relation, object, self.revision, inquiry)

    def checker(self, subject: str, *, params: Params = None, now: datetime | None = None) -> Checker:
        """For many checks of one subject, which share their work and one budget of steps."""
        question = None if self.source is None else self.question(params, (), now)
        return Checker(question, subject, self.revision)

    def could(self, subject: str, relation: str, object: str, *, now: datetime | None = None) -> bool:
        """False only if no parameters could make this check pass."""
        if self.source is None:
            return False
        self.model.require_subject(subject)
        node = self.model.relation_on(object, relation), object
        try:
            return Inquiry(self.question(None, (), now), subject, node, maybe=True).passed
        except TooManySteps:
            return True

    def check_any(self, subject: str, relation: str, type: str, *, now: datetime | None = None) -> bool:
        """False only if no parameters could make the check pass on any object of this type."""
        if self.source is None:
            return False
        self.model.require_subject(subject)
        return listing.any_object(self.question(None, (), now), subject, self.model.relation(type, relation))

    def list_objects(
        self,
        subject: str,
        relation: str,
        type: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        _require_count(limit, "limit")
        if self.source is None:
            return Listing()
        self.model.require_subject(subject)
        goal = self.model.relation(type, relation)
        return Listing.of(listing.objects(self.question(params, extra_tuples, now), subject, goal), limit)

    def list_users(
        self,
        object: str,
        relation: str,
        filter: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        _require_count(limit, "limit")
        if self.source is None:
            return Listing()
        node = self.model.relation_on(object, relation), object
        if isinstance(filter, str) and "#" in filter:
            self.model.relation(*filter.split("#", 1))
        else:
            self.model.relations(filter)
        allowed, excluded = listing.subjects(self.question(params, extra_tuples, now), node, filter)
        return Listing.of(allowed, limit, excluded)

    def neighbourhood(self, name: str, *, radius: int = 2, limit: int = 1000) -> "nx.MultiDiGraph[str]":
        _require_count(radius, "radius")
        _require_count(limit, "limit")
        self.model.require_subject(name)
        return neighbourhood(self.model, self.reader, name.partition("#")[0], radius, limit)

    def altered(
        self,
        *,
        model: ModelLike | None = None,
        add: Iterable[TupleLike] = (),
        remove: Iterable[TupleLike] = (),
    ) -> "Snapshot":
        """This snapshot as it would be with another model, or with tuples added and removed."""
        source = self.source if model is None else read_model(model)
        changed: dict[Triple, Terms | None] = {}
        for item in remove:
            try:
                changed[split(item)[0]] = None
            except InvalidTuple as error:
                raise refusal(item, error) from None
        changed.update(compiled(source).admit(add))
        altered = Snapshot(self.revision, source, Overlay(self.reader, changed) if changed else self.reader)
        return altered.with_integers() if self._integers else altered

    def question(self, params: Params, extra_tuples: Iterable[TupleLike], now: datetime | None) -> Question:
        model = self.model
        if params is not None and not isinstance(params, Mapping):
            raise InvalidRequest(f"params must be a mapping of names to values, not {quoted(params)}")
        reader = Overlay(self.reader, model.admit(extra_tuples)) if extra_tuples else self.reader
        return Question(model, reader, params or {}, None if now is None else aware(now, "now"))


def _require_count(value: int | None, name: str) -> None:
    if value is not None and (type(value) is not int or value < 0):
        raise InvalidRequest(f"{name} must be a whole number, 0 or more, not {quoted(value)}")
