"""The three constraints on an argument, their meet, and what they admit."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property, lru_cache
from os import PathLike, fspath
from typing import Annotated, Any, Literal

from pydantic import GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema

from counterfoil.credentials.errors import ScopeError
from counterfoil.credentials.values import Point, Scalar, point, scalar, show, storable

Kind = Literal["integer", "number", "decimal", "string", "boolean", "date", "datetime", "other"]
"""What an argument holds; for a list, what its items hold."""

NUMERIC: frozenset[Kind] = frozenset({"integer", "number", "decimal"})
MAX_VALUES = 10_000

_AXES: dict[Kind, tuple[str, ...]] = {
    **dict.fromkeys(NUMERIC, ("number",)),
    "date": ("date",),
    "datetime": ("datetime", "local datetime"),
}
_WANTED: dict[Kind, str] = {
    "integer": "whole numbers",
    "number": "numbers",
    "decimal": "numbers",
    "string": "strings",
    "boolean": "true or false",
    "date": 'dates such as "2030-01-31"',
    "datetime": 'times such as "2030-01-31T09:00:00Z"',
    "other": "values of several types",
}
_FORMS = 'write {"one_of": [...]}, {"min": ..., "max": ...} (either or both) or {"under": "/path"}'
# Whatever some file system or web server reads as "go up" or as a separator.
_ESCAPE = re.compile(r"(?i)[\\\x00-\x1f\x7f]|%(?:25)*(?:2e|2f|5c|00)|(?:^|/) *\.\.[. ]*(?:[/;?#]|$)")


def _key(value: Scalar) -> tuple[int, Any]:
    """Sorts mixed values, and keeps true apart from 1."""
    if value is None:
        return 3, 0
    return (2 if isinstance(value, bool) else 1 if isinstance(value, str) else 0), value


@dataclass(frozen=True, init=False, eq=False)
class OneOf:
    """Admits exactly the values listed."""

    one_of: tuple[Scalar, ...]

    def __init__(self, one_of: Iterable[object]) -> None:
        if isinstance(one_of, str | bytes | Mapping) or not isinstance(one_of, Iterable):
            raise ScopeError("one_of takes a list of values, such as [7]")
        values = list(one_of)
        if not 0 < len(values) <= MAX_VALUES:
            raise ScopeError(f"one_of takes from 1 to {MAX_VALUES} values, not {len(values)}")
        unique = {_key(value): value for value in map(scalar, values)}
        object.__setattr__(self, "one_of", tuple(unique[key] for key in sorted(unique)))

    @cached_property
    def _keys(self) -> frozenset[tuple[int, Any]]:
        return frozenset(map(_key, self.one_of))

    def _holds(self, value: Scalar) -> bool:
        return _key(value) in self._keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OneOf) and self._keys == other._keys

    def __hash__(self) -> int:
        return hash(self._keys)

    def __repr__(self) -> str:
        return f"OneOf({list(self.one_of)!r})"

    def __str__(self) -> str:
        shown, more = ", ".join(map(show, self.one_of[:10])), len(self.one_of) - 10
        if len(self.one_of) == 1:
            return f"exactly {shown}"
        return f"one of {shown} and {more} more" if more > 0 else f"one of {shown}"


@dataclass(frozen=True, init=False)
class Range:
    """Admits the numbers, dates or datetimes from `min` to `max`, both included."""

    min: int | float | str | None
    max: int | float | str | None

    def __init__(
        self,
        min: float | Decimal | date | str | None = None,
        max: float | Decimal | date | str | None = None,
    ) -> None:
        low, high = _bound("min", min), _bound("max", max)
        if not low and not high:
            raise ScopeError("a range needs min, max or both")
        if low and high and low.axis != high.axis:
            raise ScopeError(f"min is a {low.axis} and max is a {high.axis}: write both the same way")
        if low and high and low > high:
            raise ScopeError(f"min {low.spell()} is above max {high.spell()}, so nothing would be allowed")
        object.__setattr__(self, "min", low.spell() if low else None)
        object.__setattr__(self, "max", high.spell() if high else None)

    @cached_property
    def _ends(self) -> tuple[Point | None, Point | None]:
        return point(self.min), point(self.max)

    @cached_property
    def _axis(self) -> str:
        return next(end.axis for end in self._ends if end)

    def _holds(self, value: Scalar) -> bool:
        found, (low, high) = point(value), self._ends
        return found is not None and found.axis == self._axis and (low or found) <= found <= (high or found)

    def __str__(self) -> str:
        numeric = self._axis == "number"
        if self.min is None:
            return f"{'at most' if numeric else 'no later than'} {self.max}"
        if self.max is None:
            return f"{'at least' if numeric else 'no earlier than'} {self.min}"
        return f"from {self.min} to {self.max}"


def _bound(name: str, value: object) -> Point | None:
    if value is None:
        return None
    if found := point(spelt := scalar(value)):
        return found
    raise ScopeError(f"{name} must be a finite number, or an ISO date or datetime, not {show(spelt)}")


@dataclass(frozen=True, init=False)
class Under:
    """Admits a path and those below it. It reads the text only, and follows no links."""

    under: str

    def __init__(self, under: str | PathLike[str]) -> None:
        path = fspath(under) if isinstance(under, PathLike) else under
        if not isinstance(path, str) or not path.strip():
            raise ScopeError('under takes a path, such as "/data"')
        if _escapes(storable(path)):
            raise ScopeError(f'write the path {show(path)} plainly: with "/", and without ".." or escapes')
        object.__setattr__(self, "under", path.rstrip("/") or "/")

    def _holds(self, value: Scalar) -> bool:
        if not isinstance(value, str) or not value.startswith(self.under):
            return False
        rest = value[len(self.under.rstrip("/")) :]
        # After "//" the rest is an absolute path to anyone who strips the prefix and joins.
        return rest[:1] in ("", "/") and "//" not in rest and not _escapes(value)

    def __repr__(self) -> str:
        return f"Under({self.under!r})"

    def __str__(self) -> str:
        return f"under {show(self.under)}"


def _escapes(path: str) -> bool:
    if not path.isascii():
        # Character by character: normalizing a whole run of combining marks takes quadratic time.
        folded = {ord(character): unicodedata.normalize("NFKC", character) for character in set(path)}
        path = path.translate(folded)
    return _ESCAPE.search(path) is not None


def _parse(form: object) -> OneOf | Range | Under:
    if isinstance(form, OneOf | Range | Under):
        return form
    if not isinstance(form, Mapping):
        raise ScopeError(f"not a constraint: {_FORMS}")
    for key in form:
        if key not in ("one_of", "min", "max", "under"):
            raise ScopeError(f"unknown key {show(str(key))}: {_FORMS}")
    given = {key: value for key, value in form.items() if value is not None}
    if given.keys() == {"one_of"}:
        return OneOf(**given)
    if given.keys() == {"under"}:
        return Under(**given)
    if given and given.keys() <= {"min", "max"}:
        return Range(**given)
    raise ScopeError(f"a constraint has exactly one form: {_FORMS}")


def _dump(constraint: OneOf | Range | Under) -> dict[str, Any]:
    if isinstance(constraint, OneOf):
        return {"one_of": list(constraint.one_of)}
    if isinstance(constraint, Under):
        return {"under": constraint.under}
    return {key: end for key, end in (("min", constraint.min), ("max", constraint.max)) if end is not None}


Constraint = Annotated[
    OneOf | Range | Under,
    GetPydanticSchema(
        lambda _type, _handler: core_schema.no_info_plain_validator_function(
            _parse, serialization=core_schema.plain_serializer_function_ser_schema(_dump)
        )
    ),
    WithJsonSchema(
        {
            "type": "object",
            "description": "Give one_of, or min and/or max, or under.",
            "properties": {
                "one_of": {"type": "array", "items": {"type": ["string", "number", "boolean", "null"]}},
                "min": {"type": ["number", "string"]},
                "max": {"type": ["number", "string"]},
                "under": {"type": "string"},
            },
            "additionalProperties": False,
        }
    ),
]


def meet(a: Constraint, b: Constraint) -> Constraint | None:
    """The constraint that admits just what both do, or None if nothing is left.

    Values are taken as written, so 7 and "7" differ; a grant fits both sides to the argument first.
    """
    if isinstance(b, OneOf):
        a, b = b, a
    if isinstance(a, OneOf):
        kept = [value for value in a.one_of if b._holds(value)]
        return a if len(kept) == len(a.one_of) else OneOf(kept) if kept else None
    if isinstance(a, Under) and isinstance(b, Under):
        return a if b._holds(a.under) else b if a._holds(b.under) else None
    if isinstance(a, Range) and isinstance(b, Range) and a._axis == b._axis:
        low = max((end for end in (a._ends[0], b._ends[0]) if end), default=None)
        high = min((end for end in (a._ends[1], b._ends[1]) if end), default=None)
        if not (low and high and low > high):
            return Range(low.spell() if low else None, high.spell() if high else None)
    return None


@lru_cache(maxsize=256)
def fit(constraint: Constraint, kind: Kind) -> Constraint:
    """The constraint in the terms of an argument of this kind, or a ScopeError if it makes no sense there."""
    if isinstance(constraint, OneOf):
        return OneOf([_fit_value(value, kind) for value in constraint.one_of])
    if isinstance(constraint, Under) and kind == "string":
        return constraint
    if isinstance(constraint, Range) and constraint._axis in _AXES.get(kind, ()):
        if kind != "integer":
            return constraint
        low, high = constraint._ends
        least, most = math.ceil(low.at) if low else None, math.floor(high.at) if high else None
        if least is None or most is None or least <= most:
            return Range(least, most)
    forms = "one_of or under" if kind == "string" else "one_of, min or max" if kind in _AXES else "one_of"
    raise ScopeError(f"it takes {_WANTED[kind]}, so it can't be {constraint}: use {forms} with such values")


def _fit_value(value: Scalar, kind: Kind) -> Scalar:
    """Lenient, since people and models write constraints by hand."""
    if kind == "string" and type(value) is int:
        return str(value)
    if kind == "boolean" and value in ("true", "false"):
        return value == "true"
    return _read(value.strip() if kind in _AXES and isinstance(value, str) else value, kind)


def _read(value: Scalar, kind: Kind) -> Scalar:
    """The one spelling of a value of this kind."""
    if value is None or kind == "other":
        return value
    if (kind == "string" and isinstance(value, str)) or (kind == "boolean" and isinstance(value, bool)):
        return value
    if (found := point(value)) and found.axis in _AXES.get(kind, ()):
        spelt = found.spell()
        if kind != "integer" or isinstance(spelt, int):
            return spelt
    raise ScopeError(f"it takes {_WANTED[kind]}, and {show(value)} is not one of those")


def _items(value: object) -> list[object]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise ScopeError('an empty list often means "all", so no constraint admits it')
    return items


def _deciding(items: list[Any], constraint: Constraint, kind: Kind) -> Iterator[object]:
    """Some of the items, which are all allowed only if every item is. A list may hold half a million."""
    for cls in set(map(type, items)):  # type by type, since 1, 1.0 and true are equal in Python
        alike: list[Any] = [item for item in items if type(item) is cls]
        # Between two whole floats there may lie one that is not whole, and NaN lies nowhere.
        is_ordered = cls is int or (cls is float and kind != "integer" and all(map(math.isfinite, alike)))
        if is_ordered and isinstance(constraint, Range):
            yield from (min(alike), max(alike))
        else:
            yield from set(alike) if cls in (int, float, str) else alike


def admits(constraint: Constraint, value: object, kind: Kind) -> bool:
    """Whether a coerced JSON value is allowed. A list needs at least one item, and all of them allowed."""
    try:
        fitted = fit(constraint, kind)
        for item in map(scalar, _deciding(_items(value), fitted, kind)):
            if kind in ("integer", "number") and isinstance(item, str):
                return False  # it wasn't coerced, so the tool would run on text
            if not fitted._holds(_read(item, kind)):
                return False
        return True
    except ScopeError:
        return False


def admits_fitted(constraint: Constraint, value: object) -> bool:
    """`admits` for a token's reader, who has a fitted constraint and doesn't know the argument's kind.

    Text may stand for a decimal or a time. A string argument gains nothing by that, as its constraint
    holds no numbers: "007" can't pass for "7".
    """
    try:
        return all(
            constraint._holds(item)
            or (isinstance(constraint, OneOf) and (found := point(item)) and constraint._holds(found.spell()))
            for item in map(scalar, _items(value))
        )
    except ScopeError:
        return False
