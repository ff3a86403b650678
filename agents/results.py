"""What may leave a tool: the declared fields, and nothing else."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from counterfoil.agents.arguments import explain
from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.schemas import Schema, describe, leaves


@dataclass(slots=True)
class _Fields:
    """The fields allowed at one place in a result. Lists pass through it; `*` is any key."""

    named: dict[str, "_Fields"] = field(default_factory=dict)
    is_object: bool = False


class Result:
    """A declared result type."""

    def __init__(self, annotation: Any) -> None:
        self._adapter, schema = describe(annotation, "serialization")
        self._allowed = _allowed([schema], schema.get("$defs", {}), "", {})
        self.fields = tuple(_paths(self._allowed, "", ()))

    def project(self, value: Any) -> Any:
        if value is None:
            return None
        # Pydantic's own errors quote the value, with its undeclared fields, and would end up in logs.
        try:
            valid = self._adapter.validate_python(value, from_attributes=True, extra="ignore", by_name=True)
        except ValidationError as error:
            raise TypeError(f"The result doesn't fit its declared type. {explain(error)}") from None
        _load(valid, self._allowed)
        try:
            dumped = self._adapter.dump_python(valid, mode="json", by_alias=False, warnings="error")
        except PydanticSerializationError:
            raise TypeError("A field of the result can't be serialized as its declared type.") from None
        # Pydantic alone would let through the extras of a ready-made instance, and whatever a
        # subclass or a custom serializer adds.
        return _keep(dumped, self._allowed)


def _allowed(schemas: list[Schema], definitions: Schema, path: str, known: dict[Any, _Fields]) -> _Fields:
    found = [leaf for schema in schemas for leaf in leaves(schema, definitions)]
    key = frozenset(map(id, found))
    if key and key in known:
        return known[key]
    fields = known[key] = _Fields()
    parts: dict[str, list[Schema]] = {}
    for leaf in found:
        if leaf.get("type") == "object":
            fields.is_object = True
            for name, part in _properties(leaf, definitions, path).items():
                parts.setdefault(name, []).append(part)
        elif not leaf.keys() & {"type", "enum", "const"}:
            raise _undeclared(path)
    for name, part_schemas in parts.items():
        fields.named[name] = _allowed(part_schemas, definitions, f"{path}.{name}".lstrip("."), known)
    return fields


def _properties(schema: Schema, definitions: Schema, path: str) -> Schema:
    if schema.get("properties"):
        return dict(schema["properties"])
    values, keys = schema.get("additionalProperties"), schema.get("propertyNames", {})
    if isinstance(values, dict):
        if "enum" in keys:
            return {str(name): values for name in keys["enum"]}
        # A dict of text or numbers under free keys is how a whole row gets out.
        if "format" in keys or all(map(_is_record, leaves(values, definitions))):
            return {"*": values}
    raise _undeclared(path)


def _is_record(schema: Schema) -> bool:
    return "properties" in schema or schema.get("type") == "null"


def _undeclared(path: str) -> DefinitionError:
    return DefinitionError(
        f"its result{f' field {path!r}' if path else ' type'} has no declared fields, so anything could "
        "reach the model. List them in a pydantic model, as the annotation or as returns="
    )


def _paths(fields: _Fields, prefix: str, above: tuple[int, ...]) -> Iterator[str]:
    for name, inner in fields.named.items():
        if inner.named and id(inner) not in (*above, id(fields)):
            yield from _paths(inner, f"{prefix}{name}.", (*above, id(fields)))
        else:
            yield prefix + name


def _load(value: Any, fields: _Fields) -> None:
    """A SQLModel row passes as its declared base class, and after a commit its `__dict__` is empty."""
    if isinstance(value, list | tuple):
        for item in value if fields.named else ():
            _load(item, fields)
    elif isinstance(value, dict):
        for key, part in value.items():
            if inner := fields.named.get(key, fields.named.get("*")):
                _load(part, inner)
    else:
        is_row = hasattr(type(value), "__table__")
        for name, inner in fields.named.items():
            if (is_row or inner.named) and (part := getattr(value, name, None)) is not None:
                _load(part, inner)


def _keep(value: Any, fields: _Fields) -> Any:
    if isinstance(value, list):
        return [_keep(item, fields) for item in value]
    if isinstance(value, dict):
        if not fields.is_object:
            raise TypeError("The result holds an object where a scalar was declared.")
        named, other = fields.named, fields.named.get("*")
        return {key: _keep(part, inner) for key, part in value.items() if (inner := named.get(key, other))}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str):
        # The effect has happened, so a lone surrogate must not make its result impossible to log.
        return value.encode(errors="replace").decode()
    return value
