"""JSON Schemas in the forms that providers take. Calls and answers are still checked against the original."""

import json
from copy import deepcopy

from counterfoil.agents.models.adapter import Json
from counterfoil.credentials.subschemas import nested

_TYPE_KEYWORDS = {"type", "anyOf", "oneOf", "$ref", "enum", "const"}
_STRICT_KEYWORDS = {
    *("type", "anyOf", "$ref", "$defs", "enum", "const", "description"),
    *("properties", "required", "additionalProperties", "items"),
}


def tool_parameters(schema: Json, model: str) -> Json:
    """For OpenAI's two APIs, and for Gemini behind them."""
    is_gemini = "gemini" in model.lower()
    parts = nested(schema)
    if not any(_lacks_items(part) or (is_gemini and _has_other_values(part)) for part in parts):
        return schema
    schema = deepcopy(schema)
    for part in nested(schema):
        if _lacks_items(part):  # Gemini also wants to know their type
            any_value = [{"type": name} for name in ("string", "number", "boolean", "object")]
            part["items"] = {"anyOf": any_value} if is_gemini else {}
        if is_gemini and _has_other_values(part):
            values = part.pop("enum", None) or [part.get("const")]
            part.pop("const", None)
            _add_to_description(part, "One of", values)
    return schema


def has_fixed_shape(schema: Json) -> bool:
    """Whether every value has a type and every object lists its fields, as constrained decoding needs."""
    for part in nested(schema):
        is_open = not part.get("properties") or part.get("additionalProperties", False) is not False
        if not part.keys() & _TYPE_KEYWORDS or _lacks_items(part) or "prefixItems" in part:
            return False
        if part.get("type") == "object" and is_open:
            return False
    return True


def openai_format(schema: Json, model: str) -> Json:
    """Strict mode has no optional fields, so a schema that needs them is sent as guidance only."""
    if has_fixed_shape(schema) and (strict := _strict(schema)):
        return {"name": "answer", "schema": tool_parameters(strict, model), "strict": True}
    return {"name": "answer", "schema": tool_parameters(schema, model), "strict": False}


def _strict(schema: Json) -> Json | None:
    schema = deepcopy(schema)
    for part in nested(schema):  # an object comes before its fields, which then lose their defaults
        if fields := part.get("properties"):
            optional = fields.keys() - set(part.get("required", ()))
            # Writing null is the same as leaving out a field whose default is None.
            if any(fields[name].get("default", "none given") is not None for name in optional):
                return None
            part.update(required=list(fields), additionalProperties=False)
        if "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
        part.pop("default", None)
        if bounds := {name: part.pop(name) for name in sorted(part.keys() - _STRICT_KEYWORDS)}:
            _add_to_description(part, "Must fit", bounds)
        if "$ref" in part and part.keys() - {"$ref", "$defs"}:  # a reference has to stand alone
            part["anyOf"] = [{"$ref": part.pop("$ref")}]
    return schema


def _lacks_items(part: Json) -> bool:
    types = part.get("type")
    return "array" in (types if isinstance(types, list) else [types]) and not part.get("items")


def _has_other_values(part: Json) -> bool:
    """Whether it lists values in a way that Gemini refuses: it takes only an `enum` of text."""
    return "const" in part or any(not isinstance(value, str) for value in part.get("enum", ()))


def _add_to_description(part: Json, label: str, value: object) -> None:
    note = f"{label}: {json.dumps(value, ensure_ascii=False)}."
    part["description"] = f"{part.get('description', '')} {note}".strip()
