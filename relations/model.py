"""A model that has been checked, and what it allows."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from counterfoil.relations.conditions import Condition
from counterfoil.relations.errors import InvalidRequest, InvalidTuple, Problem, choices, quoted
from counterfoil.relations.rules import Relation, spelled
from counterfoil.relations.tuples import (
    GIVEN_TWICE,
    OBJECT,
    SUBJECT,
    Terms,
    Triple,
    TupleLike,
    kind_of,
    refusal,
    split,
    why_no_object,
    why_no_subject,
)


@dataclass(eq=False)
class Model:
    types: dict[str, dict[str, Relation]] = field(default_factory=dict)
    conditions: dict[str, Condition] = field(default_factory=dict)
    warnings: list[Problem] = field(default_factory=list)
    routes: dict[Relation, Any] = field(default_factory=dict)  # a cache, which listings fill

    def with_integers(self) -> "Model":
        """This model, but a whole number in an `any` parameter stays an integer, as old decisions had it."""
        conditions = {name: condition.with_integers() for name, condition in self.conditions.items()}
        return replace(self, conditions=conditions)

    def all_relations(self) -> list[Relation]:
        return [relation for type in self.types.values() for relation in type.values()]

    def relations(self, type: str) -> dict[str, Relation]:
        try:
            return self.types[type]
        except (KeyError, TypeError):
            cause = f"the model has no type {quoted(type)}; it has: {choices(self.types)}"
            raise InvalidRequest(cause) from None

    def relation(self, type: str, name: str) -> Relation:
        relations = self.relations(type)
        try:
            return relations[name]
        except (KeyError, TypeError):
            cause = f"type {type} has no relation {quoted(name)}; it has: {choices(relations)}"
            raise InvalidRequest(cause) from None

    def relation_on(self, object: str, name: str) -> Relation:
        if not isinstance(object, str) or not (match := OBJECT.fullmatch(object)):
            raise InvalidRequest(why_no_object(object))
        return self.relation(match[1], name)

    def require_subject(self, subject: str) -> None:
        if not isinstance(subject, str) or not (match := SUBJECT.fullmatch(subject)):
            raise InvalidRequest(why_no_subject(subject))
        if match[2]:
            self.relation(match[1], match[2])
        else:
            self.relations(match[1])

    def admit(self, items: Iterable[TupleLike]) -> dict[Triple, Terms]:
        """All of these tuples, checked, or an error that names the first that can't be written."""
        admitted: dict[Triple, Terms] = {}
        for item in items:
            try:
                triple, terms = split(item)
                self._admit(triple, terms)
                if admitted.setdefault(triple, terms) != terms:
                    raise InvalidTuple(GIVEN_TWICE)
            except (InvalidTuple, InvalidRequest) as error:
                raise refusal(item, error) from None
        return admitted

    def _admit(self, triple: Triple, terms: Terms) -> None:
        subject, name, object = triple
        if not self.types:
            raise InvalidTuple("there is no model with types yet: set one first")
        try:
            relation = self.relation(object.partition(":")[0], name)
        except InvalidRequest as error:
            backwards = name in self.types.get(subject.partition(":")[0], ())
            hint = "; the order is (subject, relation, object)" if backwards else ""
            raise InvalidTuple(f"{error}{hint}") from None
        kind = kind_of(subject)
        if terms.condition not in relation.assignable.get(kind, ()):
            where = f"{relation.type}'s {name}"
            if not relation.assignable:
                raise InvalidTuple(f"{where} takes no tuples: it is defined as `{relation.rule}`")
            takes = choices(spelled(k, c) for k, names in relation.assignable.items() for c in names)
            raise InvalidTuple(
                f"{where} doesn't take {quoted(spelled(kind, terms.condition))}; it takes: {takes}"
            )
        if terms.condition:
            self.conditions[terms.condition].validate(terms.params)
