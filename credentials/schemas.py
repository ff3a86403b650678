"""A constraint, written into the JSON schema that a model is shown."""

from collections.abc import Mapping
from typing import Any

from counterfoil.credentials.constraints import Constraint, Kind, OneOf, Range, Under, admits, fit
from counterfoil.credentials.errors import ScopeError
from counterfoil.credentials.subschemas import Follow, Schema, map_children, within

_WAYS_TO_A_VALUE = ("anyOf", "oneOf", "allOf", "items", "prefixItems")


def narrow_schema(
    property_schema: Mapping[str, Any], constraint: Constraint, kind: Kind, root: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """A copy of an argument's JSON schema that tells the model of the constraint.

    A default that is no longer allowed is removed, and the caller should then require the argument.
    `root` is the schema that references point into.
    """
    try:
        constraint = fit(constraint, kind)
    except ScopeError:  # the argument's type has changed since the grant was made
        return {"description": "No value is allowed.", "not": {}}
    schema = _narrowed(_written_out(property_schema, within(root), ()), constraint, kind)
    if "default" in schema and not admits(constraint, schema["default"], kind):
        del schema["default"]
    if isinstance(constraint, Under) or (isinstance(constraint, Range) and kind not in ("integer", "number")):
        schema["description"] = f"{schema.get('description', '')} Must be {constraint}.".strip()
    return schema


def _written_out(schema: Mapping[str, Any], follow: Follow, followed: tuple[str, ...]) -> Schema:
    """Opens the references on the way to a value, as other arguments may share what they point to."""
    opened = map_children(schema, lambda child: _written_out(child, follow, followed), only=_WAYS_TO_A_VALUE)
    if len(opened.get("allOf", ())) == 1 and isinstance(opened["allOf"][0], Mapping):
        return {**opened.pop("allOf")[0], **opened}
    reference = opened.get("$ref", "")
    target = follow(reference) if reference.startswith("#/") and reference not in followed else None
    if isinstance(target, Mapping):
        del opened["$ref"]
        return {**_written_out(target, follow, (*followed, reference)), **opened}
    return opened


def _narrowed(original: object, constraint: Constraint, kind: Kind) -> dict[str, Any]:
    schema = dict(original) if isinstance(original, Mapping) else {}  # `true` is a schema too
    if "$ref" in schema:  # it may be a list, which an enum beside it would rule out
        return schema
    nullable = constraint._holds(None)
    if union := next((word for word in ("anyOf", "oneOf") if word in schema), None):
        branches = [_narrowed(branch, constraint, kind) for branch in schema.pop(union)]
        kept = [b for b in branches if b.get("enum") != [] and (nullable or b.get("type") != "null")]
        return {**kept[0], **schema} if len(kept) == 1 else {**schema, union: kept or branches}
    types = schema.get("type", [])
    types = [types] if isinstance(types, str) else types
    if types == ["null"]:
        return schema
    if "null" in types and not nullable:
        types = [name for name in types if name != "null"]
        schema["type"] = types[0] if len(types) == 1 else types
    if "array" in types:
        if "prefixItems" in schema:
            schema["prefixItems"] = [_narrowed(item, constraint, kind) for item in schema["prefixItems"]]
        if schema.get("items") is not False:
            schema["items"] = _narrowed(schema.get("items"), constraint, kind)
        schema["minItems"] = max(1, schema.get("minItems", 1))
    elif "enum" in schema:
        schema["enum"] = [value for value in schema["enum"] if admits(constraint, value, kind)]
    elif isinstance(constraint, OneOf):
        values = [v for v in constraint.one_of if v is not None or not types or "null" in types]
        schema["enum"] = [str(v) for v in values] if kind == "decimal" and types == ["string"] else values
    elif isinstance(constraint, Range) and types != ["string"]:
        for word, end, tighter in (("minimum", constraint.min, max), ("maximum", constraint.max, min)):
            if isinstance(end, int | float):
                schema[word] = tighter(end, schema.get(word, end))
    return schema
