"""Compact JSON Schemas for Python types."""

import types
import typing
from typing import Any, Literal, get_args, get_origin

import typing_extensions
from pydantic import TypeAdapter
from pydantic.errors import PydanticUndefinedAnnotation, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from counterfoil.agents.annotations import class_fields, options
from counterfoil.agents.errors import DefinitionError
from counterfoil.credentials import Kind
from counterfoil.credentials.subschemas import Schema, map_children, nested, within

# Pydantic leaves a bound that follows a validator under its own name.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_FORMATS = {"date": "date", "date-time": "datetime"}


class Compact(GenerateJsonSchema):
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        # Pydantic's own is a union with a long pattern, which small models stumble on.
        described = super().decimal_schema(schema)
        return dict(described["anyOf"][0]) if "anyOf" in described else {"type": "string"}


def describe(
    annotation: Any, mode: Literal["validation", "serialization"], generator: type[Compact] = Compact
) -> tuple[TypeAdapter[Any], Schema]:
    """A type's adapter and its schema, by field names and not aliases."""
    try:
        adapter = adapter_for(annotation)
        schema = adapter.json_schema(by_alias=False, mode=mode, schema_generator=generator)
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        fix = " in returns=" if mode == "serialization" else ""
        raise DefinitionError(
            f"{annotation!r} has no JSON form ({cause}). Use a scalar, a list or a pydantic model{fix}"
        ) from error
    definitions = schema.pop("$defs", {})
    recursive: dict[str, Schema] = {}
    schema = _inline(schema, definitions, (), recursive)
    return adapter, {**schema, "$defs": recursive} if recursive else schema


def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(annotation)
    except PydanticUserError as error:
        if error.code != "typed-dict-version":
            raise
    _admit_typed_dicts(annotation, set())
    return TypeAdapter(annotation)


def _admit_typed_dicts(annotation: Any, seen: set[type]) -> None:
    """On Python 3.11 pydantic refuses `typing.TypedDict`, so each is told to use a twin's schema."""
    for option in options(annotation):
        for argument in get_args(option):
            _admit_typed_dicts(argument, seen)
        cls = get_origin(option) or option
        if not isinstance(cls, type) or cls in seen:
            continue
        seen.add(cls)
        for field in (class_fields(cls) or {}).values():
            _admit_typed_dicts(field, seen)
        if typing.is_typeddict(cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
            _give_twin(cls)


def _give_twin(cls: Any) -> None:
    variables = getattr(cls, "__parameters__", ())
    generic = [typing.Generic[variables]] if variables else []  # type: ignore[index]
    twin: Any = types.new_class(cls.__name__, (typing_extensions.TypedDict, *generic))
    for name in vars(cls).keys() - {"__dict__", "__weakref__", "__orig_bases__"}:
        setattr(twin, name, vars(cls)[name])

    def core_schema_of_twin(source: Any, handler: Any) -> Any:
        return handler.generate_schema(twin[get_args(source)] if get_args(source) else twin)

    cls.__get_pydantic_core_schema__ = core_schema_of_twin


def _inline(schema: Schema, definitions: Schema, path: tuple[str, ...], recursive: Schema) -> Schema:
    """Drops titles and writes references out, except those of a type that contains itself."""
    inlined = map_children(schema, lambda child: _inline(child, definitions, path, recursive))
    kept = {
        _BOUNDS.get(key, key): part for key, part in inlined.items() if key not in ("title", "discriminator")
    }
    if "$ref" not in kept:
        return kept
    name = kept["$ref"].rpartition("/")[2]
    if name in path or name in recursive:
        recursive.setdefault(name, {})
        return kept
    del kept["$ref"]
    body = _inline(definitions[name], definitions, (*path, name), recursive)
    if name in recursive:
        recursive[name] = body
    return body | kept


def branches_again(schema: Schema) -> bool:
    """Whether two branches of an untagged union lead back into the type by the same way.

    Pydantic tries every branch to its end, so it would read that part once for each, at every level.
    """
    follow = within(schema)

    def ways(branch: Schema, followed: frozenset[str]) -> list[str]:
        if reference := branch.get("$ref"):
            return [] if reference in followed else ways(follow(reference), followed | {reference})
        if "oneOf" in branch:  # tagged, so only one of these is read
            return [*{way for inner in branch["oneOf"] for way in ways(inner, followed)}]
        if "anyOf" in branch:
            return [way for inner in branch["anyOf"] for way in ways(inner, followed)]
        parts = branch.get("properties") or {f"any {branch.get('type')}": branch}
        return [name for name, part in parts.items() if any("$ref" in inner for inner in nested(part))]

    recursive = nested({"$defs": schema.get("$defs", {})})
    unions = (ways(part, frozenset()) for part in recursive if "anyOf" in part)
    return any(len(found) > len(set(found)) for found in unions)


def kind_of(leaves: list[Schema]) -> Kind:
    """The kind of an argument, from the alternatives for its value or for its items."""
    kinds = {_FORMATS.get(leaf.get("format", ""), leaf.get("type")) for leaf in leaves} - {"null"}
    if kinds == {"integer", "number"}:
        return "number"
    return next((kind for kind in get_args(Kind) if kinds == {kind}), "other")
