"""A result's declared type, read as the fields that may leave a tool."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic_core import core_schema

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.files import IS_FILE
from counterfoil.agents.schemas import Compact, describe
from counterfoil.agents.specs import VouchSpec
from counterfoil.agents.targets import VOUCHES
from counterfoil.credentials.subschemas import Follow, Schema, alternatives, nested, within

# Notes that `_Noted` adds to a schema. A result's schema is never stored or shown.
_ALIASES = "x-aliases"
_OWN_CODE = "x-own-code"


@dataclass(slots=True)
class Fields:
    """The fields allowed at one place in a result. Lists pass through it; `*` is any key."""

    named: dict[str, "Fields"] = field(default_factory=dict)
    is_object: bool = False
    is_list: bool = False
    sources: dict[str, "Fields"] = field(default_factory=dict)
    """The keys or attributes that fields are read from: aliases too, and no computed scalar."""
    least_bytes: int = 0
    """What the keys of an object here take as JSON, whatever its values are."""
    vouches: tuple[str, ...] = ()
    """The kinds of target that the values here make known."""

    def paths(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[str]:
        above = (*above, id(self))
        for name, inner in self.named.items():
            if inner.named and id(inner) not in above:
                yield from inner.paths(f"{prefix}{name}.", above)
            else:
                yield prefix + name

    def vouching(self, path: tuple[str, ...] = (), above: tuple[int, ...] = ()) -> list[VouchSpec]:
        """In a type that contains itself, only the outermost fields vouch."""
        if id(self) in above:
            return []
        found = [VouchSpec(path=path, kind=kind) for kind in self.vouches]
        for name, inner in self.named.items():
            found += inner.vouching((*path, name), (*above, id(self)))
        if found and "*" in self.named and len(self.named) > 1:
            raise _ambiguous(".".join(path))
        return found


def _kinds_vouched(leaves: list[Schema], path: str) -> tuple[str, ...]:
    choices = {tuple(sorted(leaf.get(VOUCHES, ()))) for leaf in leaves if leaf.get("type") != "null"}
    if len(choices) > 1:
        raise _ambiguous(path)
    return choices.pop() if choices else ()


def _ambiguous(path: str) -> DefinitionError:
    where = f"its result field {path!r}" if path else "its result"
    return DefinitionError(
        f"{where} vouches in one branch of a union and not in another, which look the same as JSON. "
        "Mark every branch alike, or give the fields different names"
    )


class Declared:
    """Raises DefinitionError for a type under which anything could leave, or nothing could."""

    def __init__(self, annotation: Any, open_keys: bool) -> None:
        _refuse_tables(annotation)
        self.adapter: TypeAdapter[Any]
        self.adapter, schema = describe(annotation, "serialization", _Noted)
        self._follow: Follow = within(schema)
        self._open_keys = open_keys
        self._known: dict[frozenset[int], tuple[Fields, list[Schema]]] = {}
        self.fields = self._fields([schema], "")
        self.types = {option.get("type") for option in alternatives(schema, self._follow)}
        self.has_files = any(IS_FILE in part for part in nested(schema))
        self.may_change = any(_OWN_CODE in part or "uniqueItems" in part for part in nested(schema))
        """The type's own code, or a set, may make the result smaller or larger than what was returned."""

    def _fields(self, schemas: list[Schema], path: str) -> Fields:
        union = {"anyOf": schemas}
        leaves = alternatives(union, self._follow, open_lists=True)
        is_list = any(option.get("type") == "array" for option in alternatives(union, self._follow))
        key = frozenset(map(id, leaves))
        if key in self._known:  # a type that contains itself
            fields, _ = self._known[key]
            fields.is_list |= is_list
            return fields
        fields = Fields(
            is_object=any(leaf.get("type") == "object" for leaf in leaves),
            is_list=is_list,
            vouches=_kinds_vouched(leaves, path),
            least_bytes=min((_least_bytes(leaf) for leaf in leaves if leaf.get("type") != "null"), default=0),
        )
        self._known[key] = fields, leaves  # the leaves are held, so that their ids are not reused
        parts: dict[str, list[Schema]] = {}
        for leaf in leaves:
            for name, part in self._properties(leaf, path).items():
                parts.setdefault(name, []).append(part)
        for name, versions in parts.items():
            inner = fields.named[name] = self._fields(versions, f"{path}.{name}".lstrip("."))
            for version in versions:
                if inner.is_object or not version.get("readOnly"):
                    fields.sources |= dict.fromkeys([name, *version.get(_ALIASES, ())], inner)
        return fields

    def _properties(self, leaf: Schema, path: str) -> Schema:
        where = f"its result field {path!r}" if path else "its result type"
        if leaf.get("properties"):
            return dict(leaf["properties"])
        if leaf.get("type") != "object" and leaf.keys() & {"type", "enum", "const"}:
            return {}
        values, keys = leaf.get("additionalProperties"), leaf.get("propertyNames", {})
        fix = "List them in a pydantic model, as the annotation or as returns="
        if isinstance(values, dict):
            if "enum" in keys:
                return {str(name): values for name in keys["enum"]}
            # A dict of text or numbers under free keys is how a whole row gets out.
            has_records = all(map(_is_record, alternatives(values, self._follow, open_lists=True)))
            if has_records or "format" in keys or self._open_keys:
                return {"*": values}
            fix += ". If the keys are data, such as names or ids, give open_keys=True"
        raise DefinitionError(f"{where} has no declared fields, so anything could reach the model. {fix}")


class _Noted(Compact):
    _serializers_around = 0

    def generate_inner(self, schema: Any) -> Schema:
        _refuse_tables(schema.get("cls"))
        has_serializer = _runs_own_code(schema.get("serialization", {}))
        self._serializers_around += has_serializer
        described = dict(super().generate_inner(schema))
        self._serializers_around -= has_serializer
        has_validator = _runs_own_code(schema) or schema.get("post_init")
        is_computed = schema["type"] == "computed-field"
        if has_serializer or has_validator or is_computed or schema.get("serialization_exclude_if"):
            described[_OWN_CODE] = True
        if alias := schema.get("validation_alias"):
            described[_ALIASES] = _plain_aliases(alias)
        return described

    def bytes_schema(self, schema: core_schema.BytesSchema) -> Schema:
        described = super().bytes_schema(schema)
        if self._config.ser_json_bytes == "utf8" and not self._serializers_around:
            raise DefinitionError(
                "its result holds bytes, which JSON can't carry. "
                "Declare str and return text, or encode them, as pydantic's Base64Bytes does"
            )
        return described

    def field_is_required(self, field: Any, total: bool) -> bool:
        """Here, whether the field is always written. One that has a default is."""
        if field["type"] == "typed-dict-field":
            return super().field_is_required(field, total)
        return not field.get("serialization_exclude_if")


def _runs_own_code(schema: Any) -> bool:
    """Whether a validator or a serializer is here, apart from those behind types such as `Sequence`."""
    function = schema.get("function")
    if isinstance(function, dict):
        function = function["function"]
    module = getattr(function, "__module__", None) or ""
    return function is not None and not module.startswith("pydantic._internal")


def _plain_aliases(alias: str | list[Any]) -> list[str]:
    """Pydantic gives a name, a path of steps, or a list of paths to choose from."""
    if isinstance(alias, str):
        return [alias]
    paths = alias if isinstance(alias[0], list) else [alias]
    return [path[0] for path in paths if len(path) == 1]


def _refuse_tables(annotation: Any) -> None:
    if isinstance(annotation, type) and hasattr(annotation, "__table__"):
        raise DefinitionError(
            f"{annotation.__name__} is a table class, so a new column would reach the model. "
            "Declare the fields in a model of their own, and pass that as returns="
        )
    for part in get_args(annotation):
        _refuse_tables(part)


def _is_record(schema: Schema) -> bool:
    return "properties" in schema or schema.get("type") == "null"


def _least_bytes(leaf: Schema) -> int:
    return sum(len(f'"{name}": , ') for name in leaf.get("required", ()))
