"""A server's JSON Schema, pinned: what the model is shown, and what its arguments must fit."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from counterfoil.agents.arguments import problems, summary
from counterfoil.agents.errors import DefinitionError, ToolError
from counterfoil.agents.schemas import Schema, kind_of
from counterfoil.agents.values import Unfit, plain
from counterfoil.credentials import Kind

MAX_ERRORS = 50

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,100})?")
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


class Arguments:
    def __init__(self, schema: Schema) -> None:
        checker = validator_for(schema, default=Draft202012Validator)
        # An empty registry, or jsonschema would fetch whatever address a `$ref` names.
        registry: Registry[Any] = Registry()
        self._resolver = registry.resolver_with_root(DRAFT202012.create_resource(schema))
        try:
            checker.check_schema(schema)
            for reference in _references(schema):
                self._resolver.lookup(reference)
        except SchemaError as error:
            raise DefinitionError(f"the server's schema is not valid: {error.message[:200]}") from None
        except Unresolvable as error:
            raise DefinitionError(f"the server's schema refers to {error.ref!r}, outside itself") from None
        self._verdicts: dict[tuple[int, int], tuple[Any, str | None]] = {}
        quick = {"$ref": partial(self._follow_once, checker.VALIDATORS["$ref"]), "uniqueItems": _unique}
        # Without `$schema`, or a reference to the root would bring back the plain validator.
        root = {key: part for key, part in schema.items() if key != "$schema"}
        self._validator = extend(checker, quick)(root, registry=registry)  # type: ignore[no-untyped-call]
        self._properties: Schema = {
            name: part if isinstance(part, dict) else {}
            for name, part in schema.get("properties", {}).items()
        }
        self._required = schema.get("required", [])
        if not self._properties and schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            raise DefinitionError("the server's schema doesn't list its arguments under `properties`")
        for name in set(self._required) - self._properties.keys():
            raise DefinitionError(f"the server's schema requires {name!r}, and doesn't describe it")
        self._defaults = {
            name: part["default"]
            for name, part in self._properties.items()
            if "default" in part and self._validator.evolve(schema=part).is_valid(part["default"])
        }
        self.kinds: dict[str, Kind] = {
            name: kind_of({"anyOf": list(self._options(part, items=True)) or [{}]}, {})
            for name, part in self._properties.items()
        }
        self.parameters = self._shown(schema)

    def _shown(self, schema: Schema) -> Schema:
        """Providers refuse a union at the top of a schema, so the model sees none; it is still enforced."""
        shown = {"type": "object", "properties": self._properties, "additionalProperties": False}
        if self._required:
            shown["required"] = self._required
        if definitions := schema.get("definitions", {}) | schema.get("$defs", {}):
            shown["$defs"] = definitions
        pinned: Schema = json.loads(json.dumps(shown).replace('"$ref": "#/definitions/', '"$ref": "#/$defs/'))
        return pinned

    def _follow_once(
        self, follow: Any, validator: Any, reference: str, value: Any, schema: Schema
    ) -> Iterator[ValidationError]:
        """Under a union that contains itself, the work would otherwise double at each level."""
        key = id(schema), id(value)
        if key not in self._verdicts:
            errors = list(follow(validator, reference, value, schema))
            # The value is held, so that its id is not reused.
            self._verdicts[key] = value, errors[0].message if errors else None
            yield from errors
        elif (problem := self._verdicts[key][1]) is not None:
            yield ValidationError(problem)

    def freeze(self, sent: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._freeze(sent)
        finally:
            self._verdicts.clear()

    def _freeze(self, sent: dict[str, Any]) -> dict[str, Any]:
        # Whatever the schema says of other names: the gate can't check an argument that it doesn't know,
        # and a server may read `Owner` as `owner`.
        wrong = [
            f"{name[:100]!r}: No such argument (it takes {', '.join(self._properties) or 'none'})"
            for name in sent
            if name not in self._properties
        ]
        frozen = {}
        try:
            for name, part in self._properties.items():
                if name in sent and not self._means_omitted(name, sent[name]):
                    frozen[name] = self._coerce(plain(sent[name], (name,)), [part])
                elif name in self._defaults:
                    frozen[name] = plain(self._defaults[name])
        except Unfit as error:
            wrong += problems(error)
        else:
            for found in islice(self._validator.iter_errors(frozen), MAX_ERRORS):
                best = best_match([found])
                said = best.message if len(best.message) <= 300 else f"...{best.message[-300:]}"
                wrong += problems(Unfit(said, tuple(best.absolute_path)))
        if wrong:
            raise ToolError(f"Fix the arguments and call again. {summary(wrong)}")
        return frozen

    def _means_omitted(self, name: str, value: Any) -> bool:
        """Models write null for an optional argument that they don't want to give."""
        if value is not None or name in self._required:
            return False
        return not self._validator.evolve(schema=self._properties[name]).is_valid(None)

    def _coerce(self, value: Any, schemas: list[Any]) -> Any:
        return self._convert(value, self._all_options(schemas))

    def _all_options(self, schemas: list[Any]) -> list[Schema]:
        distinct = {id(schema): schema for schema in schemas}
        return [option for schema in distinct.values() for option in self._options(schema)]

    def _convert(self, value: Any, options: list[Schema]) -> Any:
        """The spelling that the schema asks for, where there is just one. Validation comes after."""
        if isinstance(value, dict):
            known = [option["properties"] for option in options if "properties" in option]
            return {
                name: self._coerce(part, [named[name] for named in known if name in named])
                for name, part in value.items()
            }
        if isinstance(value, list):
            items = self._all_options([option.get("items") for option in options])
            return [self._convert(item, items) for item in value]
        types = {option.get("type") for option in options}
        if types and None not in types and not types & _TYPES[type(value)]:
            value = _respelt(value, types)
        # JSON Schema takes 7.0 for an integer, but it must name the same object as 7.
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_whole and types & {"integer", "number"} else value

    def _options(self, schema: Any, *, items: bool = False, seen: tuple[str, ...] = ()) -> Iterator[Schema]:
        """The alternatives that a schema comes to, each with one type at most. `items` opens lists too."""
        if not isinstance(schema, dict):
            return
        parts = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
        if "$ref" in schema:
            if (reference := schema["$ref"]) not in seen:
                target = self._resolver.lookup(reference).contents
                yield from self._options(target, items=items, seen=(*seen, reference))
        elif parts and "type" not in schema:
            for part in parts:
                yield from self._options(part, items=items, seen=seen)
        else:
            types = schema.get("type")
            for one in types if isinstance(types, list) else [types]:
                if one == "array" and items:
                    yield from self._options(schema.get("items") or {}, items=True, seen=seen)
                elif items:
                    yield {"type": one, "format": schema.get("format", "")}
                else:
                    yield schema | {"type": one}


def _respelt(value: Any, types: set[Any]) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if types & {"integer", "number"} and _NUMBER.fullmatch(text):
            return json.loads(text)
        if "boolean" in types and text.lower() in ("true", "false"):
            return text.lower() == "true"
    elif type(value) in (int, float) and "string" in types and not types & {"integer", "number"}:
        with suppress(ValueError):  # an integer of thousands of digits
            return str(int(value) if value == int(value) else value)
    return value


def _unique(validator: Any, wanted: bool, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """jsonschema's own compares every object with every other."""
    if wanted and isinstance(value, list) and len(set(map(_spelling, value))) < len(value):
        yield ValidationError("the items should all differ")


def _spelling(value: Any) -> str:
    """The same text for values that JSON Schema holds equal, as it does 1 and 1.0."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: _whole(float(text)))
    return json.dumps(whole, sort_keys=True)


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _references(part)
