"""Forgiving the form of what a model sent, for functions, MCP tools and answers alike.

Nothing here guesses. A value changes only if its place can't take it as it stands, and it has exactly
one reading there. Validation comes afterwards, and the gate judges what is left.
"""

import json
from typing import Any

from counterfoil.agents.places import JSON_TYPES, Place

EXACT_BELOW = 2**53
"""A larger float may be the rounded neighbour of the number that was written."""

_TIME_FORMATS = frozenset({"date", "date-time", "time", "duration"})


class _Written(float):
    """A number whose digits a float may not give back: as text, version 3.10 is not version 3.1."""

    text: str


def read_json(text: str) -> Any:
    """A model's JSON, in which a string may hold a raw line break or tab. Raises ValueError."""
    return _DECODER.decode(text)


def _read_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    written = _Written(number)
    written.text = text
    return written


_DECODER = json.JSONDecoder(strict=False, parse_float=_read_float)


def forgive(value: Any, place: Place) -> Any:
    """The value in the form that its place asks for, or else as it was. `value` is left unchanged."""
    if place.takes_anything:
        return value
    if isinstance(value, list):
        return [forgive(item, place.item(index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            name: forgive(part, place.field(name))
            for name, part in value.items()
            if part is not None or not _null_means_omitted(name, place)
        }
    if _fits(value, place):
        return value
    if isinstance(value, str):
        return _read_text(value, place)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _read_number(value, place)
    return value


def whole(number: Any) -> Any:
    """7.0 as 7. Any other value stays as it is."""
    is_whole = isinstance(number, float) and number.is_integer() and abs(number) < EXACT_BELOW
    return int(number) if is_whole else number


def _fits(value: Any, place: Place) -> bool:
    return JSON_TYPES.get(float if isinstance(value, float) else type(value)) in place.types


def _null_means_omitted(name: str, place: Place) -> bool:
    """Models write null for an optional field that they don't want to give."""
    return name in place.fields and name not in place.required and not place.fields[name].takes_null


def _read_text(text: str, place: Place) -> Any:
    """Models put quotes around numbers and booleans, and around whole lists and objects."""
    inner = text.strip()
    try:
        value = read_json(inner.lower() if inner.lower() in ("true", "false") else inner)
    except (ValueError, RecursionError):
        return text
    return forgive(value, place) if _fits(value, place) or _fits(whole(value), place) else text


def _read_number(number: float, place: Place) -> Any:
    """Models drop the quotes from ids that look like numbers, and write 7.0 for 7."""
    could_be_a_time = bool(place.formats & _TIME_FORMATS)
    could_be_a_boolean = "boolean" in place.types and number in (0, 1)
    if "integer" in place.types or "string" not in place.types or could_be_a_time or could_be_a_boolean:
        return whole(number)
    try:
        text = number.text if isinstance(number, _Written) else json.dumps(number, allow_nan=False)
    except ValueError:  # NaN or Infinity, which is no id
        return number
    return text.removesuffix(".0")
