"""One spelling and one order for the values that constraints speak of.

Equal values are spelt alike, so equal constraints are stored as equal bytes.
"""

import json
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from counterfoil.credentials.errors import ScopeError

Scalar = None | bool | int | float | str

MAX_DIGITS = 400
"""On each side of the point. Every float fits, and "1e999999999" never becomes an integer."""

_TOO_LARGE = 10**MAX_DIGITS
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,4})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_DATETIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:\d\d)?", re.ASCII)


class Point(NamedTuple):
    """A value that has an order. Points compare only along one axis."""

    axis: str
    at: Any

    def spell(self) -> int | float | str:
        if not isinstance(self.at, Decimal):
            return str(self.at.isoformat())
        if self.at == int(self.at):
            return int(self.at)
        if Decimal(repr(float(self.at))) == self.at:
            return float(self.at)
        return format(self.at, "f").rstrip("0")


def number(value: object) -> Decimal | None:
    """The finite number that a value is or spells. A float counts as it is printed: 0.1 is a tenth."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return Decimal(value) if abs(value) < _TOO_LARGE else None
    if not isinstance(value, str | float | Decimal):
        return None
    text = str(value)
    if len(text) > 3 * MAX_DIGITS or not _NUMBER.fullmatch(text):
        return None
    exact = Decimal(text)
    fits = exact.adjusted() < MAX_DIGITS and int(exact.as_tuple().exponent) >= -MAX_DIGITS
    return exact if fits else None


def point(value: object) -> Point | None:
    """Where a JSON value lies, if it is or spells a number, a date or a datetime."""
    if (exact := number(value)) is not None:
        return Point("number", exact)
    if not isinstance(value, str):
        return None
    try:
        if _DATE.fullmatch(value):
            return Point("date", date.fromisoformat(value))
        if _DATETIME.fullmatch(value):
            moment = datetime.fromisoformat(value)
            if moment.tzinfo is None:
                return Point("local datetime", moment)
            return Point("datetime", moment.astimezone(UTC))
    except (ValueError, OverflowError):
        pass
    return None


def scalar(value: object) -> Scalar:
    """A Python value as the JSON value that stands for it."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, UUID | PurePath):
        value = str(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, date | int | float | Decimal):
        if found := point(value.isoformat() if isinstance(value, date) else value):
            return found.spell()
        raise ScopeError(
            f"a number must be finite with at most {MAX_DIGITS} digits, and a time must be valid"
        )
    raise ScopeError(f"expected a string, number, boolean, date or null, not a {type(value).__name__}")


def storable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ScopeError(f"{show(text)} is not valid Unicode: remove the lone surrogate") from None
    return text


def show(value: Scalar) -> str:
    """A value for a message: short, quoted, and with nothing that a terminal would act on."""
    if not isinstance(value, str):
        return json.dumps(value)
    text = value if len(value) <= 120 else value[:119] + "…"
    return json.dumps(text, ensure_ascii=not text.isprintable())
