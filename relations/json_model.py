"""Writes a model that is in OpenFGA's JSON form as text, the only form that is compiled and stored."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from counterfoil.relations.errors import InvalidModel, Problem, quoted
from counterfoil.relations.language import parse
from counterfoil.relations.rules import Combined, Computed, Direct, Inherited, Rule, leaves
from counterfoil.relations.tuples import NAME

# Names go into the text as they are, so one with a line break or a bracket could add to the model.
_Name = Annotated[str, StringConstraints(pattern=rf"\A(?:{NAME})\Z")]
_NameOrBlank = Annotated[str, StringConstraints(pattern=rf"\A(?:{NAME})?\Z")]


class _Message(BaseModel):
    """Protobuf's JSON allows each key in two spellings. An unknown one may be a misspelt `condition`."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, populate_by_name=True, regex_engine="python-re"
    )


class _Reference(_Message):
    object: Annotated[str, StringConstraints(max_length=0)] = ""
    relation: _Name


class _TupleToUserset(_Message):
    tupleset: _Reference
    computed_userset: _Reference


class _Children(_Message):
    child: list["_Userset"]


class _Difference(_Message):
    base: "_Userset"
    subtract: "_Userset"


class _Userset(_Message):
    this: _Message | None = None
    computed_userset: _Reference | None = None
    tuple_to_userset: _TupleToUserset | None = None
    union: _Children | None = None
    intersection: _Children | None = None
    difference: _Difference | None = None


class _Restriction(_Message):
    type: _Name
    relation: _NameOrBlank | None = None
    wildcard: _Message | None = None
    condition: _NameOrBlank | None = None

    @property
    def kind(self) -> str:
        wildcard = "" if self.wildcard is None else ":*"
        relation = f"#{self.relation}" if self.relation else ""
        return self.type + wildcard + relation


class _Origin(_Message):
    """Where a part of a modular model was written, which doesn't bear on its meaning."""

    module: Any = None
    source_info: Any = None


class _RelationMetadata(_Origin):
    directly_related_user_types: list[_Restriction] | None = None


class _TypeMetadata(_Origin):
    relations: dict[str, _RelationMetadata] | None = None


class _Type(_Message):
    type: _Name
    relations: dict[_Name, _Userset] | None = None
    metadata: _TypeMetadata | None = None

    def restrictions(self, relation: str) -> list[tuple[str, str | None]]:
        if not (self.metadata and self.metadata.relations and relation in self.metadata.relations):
            return []
        listed = self.metadata.relations[relation].directly_related_user_types or []
        return [(restriction.kind, restriction.condition or None) for restriction in listed]


class _ParameterType(_Message):
    type_name: _Name
    generic_types: list["_ParameterType"] | None = None

    def __str__(self) -> str:
        name = self.type_name.removeprefix("TYPE_NAME_").lower()
        return f"{name}<{', '.join(map(str, self.generic_types))}>" if self.generic_types else name


class _Condition(_Message):
    name: _Name
    expression: str
    parameters: dict[_Name, _ParameterType] | None = None
    metadata: _Origin | None = None


class _Model(_Message):
    model_config = ConfigDict(extra="ignore")  # such as `id` and `created_at`

    schema_version: Annotated[str, StringConstraints(pattern=r"\A[0-9]+\.[0-9]+\Z")]
    type_definitions: list[_Type] | None = None
    conditions: dict[str, _Condition] | None = None


class Line(NamedTuple):
    text: str
    part: str  # such as "type doc, relation viewer": an error names this, as the user never sees the text


def as_lines(data: Any) -> list[Line]:
    """The text form of a parsed JSON model."""
    model = _validated(_unwrapped(data))
    lines = [Line("model", "schema_version"), Line(f"  schema {model.schema_version}", "schema_version")]
    for type in model.type_definitions or ():
        lines += _type_lines(type)
    for key, condition in (model.conditions or {}).items():
        lines += _condition_lines(key, condition)
    return lines


def _refusal(part: str, cause: str) -> InvalidModel:
    return InvalidModel([Problem("", 0, f"{part}: {cause}")])


def _unwrapped(data: Any) -> Any:
    """The API puts one model under `authorization_model`, and a list under `authorization_models`."""
    if "authorization_models" not in data:
        return data.get("authorization_model", data)
    models = data["authorization_models"]
    if not isinstance(models, list) or len(models) != 1:
        raise _refusal("authorization_models", "it must list exactly one model; `fga model get` prints one")
    return models[0]


def _validated(data: Any) -> _Model:
    if isinstance(data, dict) and not data.keys() & {"schema_version", "schemaVersion"}:
        raise _refusal("schema_version", "it is missing; a model as JSON has that and type_definitions")
    try:
        return _Model.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = {
            "extra_forbidden": "a model has no such key here",
            "string_pattern_mismatch": f"OpenFGA's modelling language can't spell {quoted(fault['input'])}",
            "model_type": "expected keys with values",
        }.get(fault["type"], fault["msg"])
        raise _refusal(quoted(".".join(map(str, fault["loc"]))), cause) from None


def _type_lines(type: _Type) -> Iterator[Line]:
    texts = ["", f"type {type.type}"]
    if type.relations:
        texts.append("  relations")
    yield from (Line(text, f"type {type.type}") for text in texts)
    for name, userset in (type.relations or {}).items():
        part = f"type {type.type}, relation {name}"
        direct = Direct(type.restrictions(name))
        try:
            rule = _rule(userset, direct)
        except ValueError as error:
            raise _refusal(part, str(error)) from None
        if _takes_tuples(rule) != bool(direct.restrictions):
            raise _refusal(part, "`this` and directly_related_user_types go together, but it has only one")
        yield Line(f"    define {name}: {rule}", part)


def _rule(userset: _Userset, direct: Direct) -> Rule:
    given = [value for _, value in userset if value is not None]
    if len(given) != 1:
        raise ValueError(
            "a rule has exactly one of this, computedUserset, tupleToUserset, union, intersection, difference"
        )
    match given[0]:
        case _Reference(relation=relation):
            return Computed(relation)
        case _TupleToUserset(computed_userset=computed, tupleset=tupleset):
            return Inherited(computed.relation, tupleset.relation)
        case _Difference(base=base, subtract=subtract):
            return Combined("but not", [_rule(base, direct), _rule(subtract, direct)])
        case _Children(child=[]):
            raise ValueError("a union or an intersection has no child")
        case _Children(child=children):
            parts = [_rule(child, direct) for child in children]
            # The text form wants the list of types first, and the order doesn't change the answer.
            parts.sort(key=_takes_tuples, reverse=True)
            return Combined("or" if userset.union else "and", parts)
        case _:
            return direct


def _takes_tuples(rule: Rule) -> bool:
    return any(isinstance(leaf.rule, Direct) for leaf in leaves(rule))


def _condition_lines(key: str, condition: _Condition) -> list[Line]:
    part = f"condition {condition.name}"
    if key != condition.name:
        raise _refusal(part, f"it is listed under another name, {quoted(key)}")
    if not condition.parameters:
        raise _refusal(part, "it has no parameters, and needs at least one")
    parameters = ", ".join(f"{name}: {type}" for name, type in condition.parameters.items())
    expression = condition.expression.strip()
    text = f"\ncondition {condition.name}({parameters}) {{\n  {expression}\n}}"
    # Read it back, since a stray brace would end the expression early and a `#` would start a comment.
    try:
        blocks = parse(f"model\n  schema 1.1\n{text}").conditions
    except InvalidModel as error:
        raise _refusal(
            part, f"OpenFGA's modelling language can't spell it: {error.problems[0].cause}"
        ) from None
    if blocks[0].expression != expression:
        raise _refusal(part, "outside strings, its expression can't hold `}` or `#`")
    return [Line(line, part) for line in text.split("\n")]
