"""A server's JSON Schema, pinned: what the model is shown, and what its arguments must fit."""

import json
from typing import Any

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.leniency import forgive, whole
from counterfoil.agents.mcp.validation import Validator
from counterfoil.agents.places import Place
from counterfoil.agents.problems import bad_arguments, problems, unknown_names
from counterfoil.agents.schemas import kind_of
from counterfoil.agents.values import Unfit, plain
from counterfoil.credentials import Kind
from counterfoil.credentials.subschemas import Schema, alternatives


class Arguments:
    def __init__(self, schema: Schema) -> None:
        self._validator = Validator(schema)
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
            if "default" in part and self._validator.fits(part["default"], part)
        }
        self._places = {
            name: Place([part], self._validator.follow) for name, part in self._properties.items()
        }
        self.kinds = {name: self._kind(part) for name, part in self._properties.items()}
        self.parameters = self._shown(schema)

    def _kind(self, part: Schema) -> Kind:
        """Kinds are stored, and a server's tuple has always had none of its own."""
        follow = self._validator.follow
        for option in alternatives(part, follow):
            if isinstance(option.get("items"), list) or ("prefixItems" in option and not option.get("items")):
                return "other"
        return kind_of(alternatives(part, follow, open_lists=True))

    def _shown(self, schema: Schema) -> Schema:
        """Providers refuse a union at the top of a schema, so the model sees none; it is still enforced."""
        shown = {"type": "object", "properties": self._properties, "additionalProperties": False}
        if self._required:
            shown["required"] = self._required
        if definitions := schema.get("definitions", {}) | schema.get("$defs", {}):
            shown["$defs"] = definitions
        pinned: Schema = json.loads(json.dumps(shown).replace('"$ref": "#/definitions/', '"$ref": "#/$defs/'))
        return pinned

    def freeze(self, sent: dict[str, Any]) -> dict[str, Any]:
        # Whatever the schema says of other names: the gate can't check an argument that it doesn't know,
        # and a server may read `Owner` as `owner`.
        wrong = unknown_names(sent, self._properties)
        given = {}
        for name in self._properties:
            if name in sent and not self._means_omitted(name, sent[name]):
                given[name] = self._read(name, sent[name])
            elif name in self._defaults:
                given[name] = self._defaults[name]
        try:
            frozen: dict[str, Any] = plain(given)
        except Unfit as error:
            raise bad_arguments(wrong + problems(error)) from None
        for problem in self._validator.problems(frozen):
            wrong += problems(problem)
        if wrong:
            raise bad_arguments(wrong)
        return frozen

    def _means_omitted(self, name: str, value: Any) -> bool:
        """Models write null for an optional argument that they don't want to give."""
        if value is not None or name in self._required:
            return False
        return not self._validator.fits(None, self._properties[name])

    def _read(self, name: str, sent: Any) -> Any:
        value = forgive(sent, self._places[name])
        # A schema can allow more than its types say, as where one branch of a union takes any field.
        if value != sent and self._is_valid(name, sent):
            value = sent
        if self.kinds[name] != "number":
            return value
        # 7.0 must name the same object as 7.
        return [whole(item) for item in value] if isinstance(value, list) else whole(value)

    def _is_valid(self, name: str, sent: Any) -> bool:
        try:
            return self._validator.fits(plain(sent), self._properties[name])
        except Unfit:
            return False
