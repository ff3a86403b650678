"""Compact JSON Schemas for Python types."""

from typing import Any, Literal, get_args

from pydantic import TypeAdapter
from pydantic.errors import PydanticUndefinedAnnotation, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from counterfoil.agents.errors import DefinitionError
from counterfoil.credentials import Kind

Schema = dict[str, Any]

# Pydantic leaves a bound that follows a validator under its own name.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_FORMATS = {"date": "date", "date-time": "datetime"}


class _Compact(GenerateJsonSchema):
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def generate_inner(self, schema: Any) -> Schema:
        if self.mode == "serialization":
            _refuse_tables(schema.get("cls"))
        return super().generate_inner(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        # Pydantic's own is a union with a long pattern, which small models stumble on.
        described = super().decimal_schema(schema)
        return dict(described["anyOf"][0]) if "anyOf" in described else {"type": "string"}


def _refuse_tables(annotation: Any) -> None:
    if isinstance(annotation, type) and hasattr(annotation, "__table__"):
        raise DefinitionError(
            f"{annotation.__name__} is a table class, so a new column would reach the model. "
            "Declare the fields in a model of their own, and pass that as returns="
        )
    for part in get_args(annotation):
        _refuse_tables(part)


def describe(
    annotation: Any, mode: Literal["validation", "serialization"]
) -> tuple[TypeAdapter[Any], Schema]:
    """A type's adapter and its schema, by field names and not aliases."""
    if mode == "serialization":
        _refuse_tables(annotation)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        schema = adapter.json_schema(by_alias=False, mode=mode, schema_generator=_Compact)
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


def _inline(schema: Any, definitions: Schema, path: tuple[str, ...], recursive: Schema) -> Any:
    """Drops titles and writes references out, except those of a type that contains itself."""
    if isinstance(schema, list):
        return [_inline(item, definitions, path, recursive) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: Schema = {}
    for key, value in schema.items():
        if key == "$ref":
            name = value.rpartition("/")[2]
            if name in path or name in recursive:
                result[key] = value
                recursive.setdefault(name, {})
                continue
            body = _inline(definitions[name], definitions, (*path, name), recursive)
            if name in recursive:
                recursive[name] = body
            result = body | result
        elif key in ("properties", "patternProperties"):
            result[key] = {name: _inline(part, definitions, path, recursive) for name, part in value.items()}
        elif key in ("default", "const", "enum", "examples"):
            result[key] = value
        elif key not in ("title", "discriminator"):
            result[_BOUNDS.get(key) or key] = _inline(value, definitions, path, recursive)
    return result


def leaves(schema: Any, definitions: Schema, seen: frozenset[str] = frozenset()) -> list[Schema]:
    """What a schema comes to once unions, lists and references are opened. `{}` means anything."""
    if not isinstance(schema, dict):
        return [{}] if schema else []
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return [] if name in seen else leaves(definitions[name], definitions, seen | {name})
    if schema.get("type") == "array":
        fixed = schema.get("prefixItems", [])
        parts = [*fixed, schema.get("items", len(fixed) != schema.get("maxItems"))]
    elif not (parts := [*schema.get("anyOf", ()), *schema.get("oneOf", ())]):
        return [schema]
    return [leaf for part in parts for leaf in leaves(part, definitions, seen)]


def nested(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema and every schema below it."""
    found = [schema]
    for part in found:
        for key in ("properties", "patternProperties", "$defs"):
            found += [inner for inner in part.get(key, {}).values() if isinstance(inner, dict)]
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            inner = part.get(key)
            found += [
                item for item in (inner if isinstance(inner, list) else [inner]) if isinstance(item, dict)
            ]
    return found


def branches_again(schema: Schema) -> bool:
    """Whether two branches of an untagged union lead back into the type by the same way.

    Pydantic tries every branch to its end, so it would read that part once for each, at every level.
    """
    definitions = schema.get("$defs", {})

    def ways(branch: Schema, seen: frozenset[str]) -> list[str]:
        if name := branch.get("$ref", "").rpartition("/")[2]:
            return [] if name in seen else ways(definitions[name], seen | {name})
        if "oneOf" in branch:  # tagged, so only one of these is read
            return [*{way for inner in branch["oneOf"] for way in ways(inner, seen)}]
        if "anyOf" in branch:
            return [way for inner in branch["anyOf"] for way in ways(inner, seen)]
        parts = branch.get("properties") or {f"any {branch.get('type')}": branch}
        return [name for name, part in parts.items() if any("$ref" in inner for inner in nested(part))]

    unions = (ways(part, frozenset()) for part in nested({"$defs": definitions}) if "anyOf" in part)
    return any(len(found) > len(set(found)) for found in unions)


def kind_of(schema: Schema, definitions: Schema) -> Kind:
    """The kind of an argument's value, or of its items."""
    kinds = {
        _FORMATS.get(leaf.get("format", ""), str(leaf.get("type"))) for leaf in leaves(schema, definitions)
    }
    kinds.discard("null")
    if kinds == {"integer", "number"}:
        return "number"
    return next((kind for kind in get_args(Kind) if kinds == {kind}), "other")
