"""Walking a JSON Schema. No other module needs to know which keywords hold schemas.

It is in this package because constraints are written into schemas, and this package imports no other.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Schema = dict[str, Any]

Follow = Callable[[str], Any]
"""Gives the schema that a `$ref` points to."""

# These keywords hold a schema for each name.
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
# These hold one schema, or a list of them. Any other keyword, such as `default` or `enum`, holds data.
_UNNAMED = frozenset(
    {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contentSchema"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)


def map_children(
    schema: Mapping[str, Any], change: Callable[[Schema], Any], only: tuple[str, ...] | None = None
) -> Schema:
    """A copy in which each schema directly below is changed, or only those under the given keywords.

    `change` goes deeper by calling this again. The schemas `true` and `false` stay as they are.
    """

    def changed(child: Any) -> Any:
        if isinstance(child, list):
            return [changed(item) for item in child]
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for keyword, value in schema.items():
        if only is not None and keyword not in only:
            continue
        if keyword in _BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: changed(child) for name, child in value.items()}
        elif keyword in _UNNAMED:
            copy[keyword] = changed(value)
    return copy


def nested(schema: Schema) -> list[Schema]:
    """A schema, and then every schema below it. References are not followed."""
    found = [schema]
    for parent in found:
        map_children(parent, found.append)
    return found


def within(root: Mapping[str, Any]) -> Follow:
    """Follows references such as `#/$defs/Order` into `root`. Any other reference leads to None."""

    def follow(reference: str) -> Any:
        start, *steps = reference.split("/")
        target: Any = root if start == "#" else None
        for step in steps:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target

    return follow


def alternatives(schema: Any, follow: Follow, *, open_lists: bool = False) -> list[Schema]:
    """What a schema comes to once its references and unions are opened.

    Each alternative has one type at most, and one without a type may be anything. With `open_lists`, the
    alternatives of a list's items stand in its place.
    """
    followed: set[str] = set()

    def opened(part: Any) -> Iterator[Schema]:
        if not isinstance(part, dict):
            if part:
                yield {}
        elif "$ref" in part:
            if part["$ref"] not in followed:
                followed.add(part["$ref"])
                yield from opened(follow(part["$ref"]))
        elif branches := _branches(part):
            for branch in branches:
                yield from opened(branch)
        elif open_lists and part.get("type") == "array":
            for item in item_schemas(part):
                yield from opened(item)
        else:
            yield part

    return list(opened(schema))


def _branches(schema: Schema) -> list[Any]:
    if isinstance(schema.get("type"), list):
        return [schema | {"type": name} for name in schema["type"]]
    if "type" in schema:
        return []
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]


def item_schemas(array: Schema) -> list[Any]:
    """The schemas of a list's first items, one each, and last the schema of all further items."""
    if isinstance(array.get("items"), list):  # as drafts before 2020 write a tuple
        first, keyword = array["items"], "additionalItems"
    else:
        first, keyword = array.get("prefixItems", []), "items"
    has_room = len(first) != array.get("maxItems")
    return [*first, array.get(keyword, has_room)]
