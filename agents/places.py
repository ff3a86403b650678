"""What a JSON Schema allows at each place in a value."""

from functools import cached_property
from types import NoneType
from typing import Any

from counterfoil.credentials.subschemas import Follow, Schema, alternatives, item_schemas

JSON_TYPES: dict[type, str] = {
    NoneType: "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Place:
    """One place, with all the branches of its unions together. The places below are made when first met."""

    def __init__(
        self, schemas: list[Any], follow: Follow, known: dict[frozenset[int], "Place"] | None = None
    ) -> None:
        self._follow = follow
        self._known = {} if known is None else known
        self._options = alternatives({"anyOf": schemas}, follow)
        self.types = {name for option in self._options for name in _types(option)}
        if "number" in self.types:
            self.types.add("integer")
        self.takes_anything = not self.types or {} in self._options
        self.formats = {option["format"] for option in self._options if "format" in option}
        self.objects = [option for option in self._options if "object" in _types(option)]
        self.required = {name for option in self.objects for name in option.get("required", ())}

    @property
    def takes_null(self) -> bool:
        return self.takes_anything or "null" in self.types

    def item(self, index: int) -> "Place":
        return self._items[index] if index < len(self._items) else self._items[-1]

    def field(self, name: str) -> "Place":
        return self.fields.get(name) or self._other_fields

    @cached_property
    def _items(self) -> list["Place"]:
        """The last one stands for all further items."""
        arrays = [item_schemas(option) for option in self._options if "array" in _types(option)]
        count = max(map(len, arrays), default=1)
        return [
            self._below([items[min(index, len(items) - 1)] for items in arrays]) for index in range(count)
        ]

    @cached_property
    def fields(self) -> dict[str, "Place"]:
        """The fields that any of the objects here lists."""
        names = {name for option in self.objects for name in option.get("properties", ())}
        return {name: self._below([_field(option, name) for option in self.objects]) for name in names}

    @cached_property
    def _other_fields(self) -> "Place":
        return self._below([_other_field(option) for option in self.objects])

    def _below(self, schemas: list[Any]) -> "Place":
        # A type that contains itself comes back to a place that it has had before.
        key = frozenset(map(id, schemas))
        if key not in self._known:
            self._known[key] = Place(schemas, self._follow, self._known)
        return self._known[key]


def listed_values(schema: Any) -> list[Any]:
    """The values of a `const` or an `enum`; none for any other schema."""
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _types(option: Schema) -> set[str]:
    if values := listed_values(option):
        return {JSON_TYPES[type(value)] for value in values}
    if "type" in option:
        return {option["type"]}
    if "properties" in option:
        return {"object"}
    return {"array"} if "items" in option else set()


def _field(option: Schema, name: str) -> Any:
    return option.get("properties", {}).get(name, _other_field(option))


def _other_field(option: Schema) -> Any:
    if "patternProperties" in option:  # which pattern a name matches is not worked out
        return True
    return option.get("additionalProperties", False)
