"""Typed values to plain JSON, without running a user's serializer."""

import dataclasses
import json
import math
import sys
from collections import abc, deque
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from counterfoil.agents.files import File

SCALARS = frozenset({NoneType, bool, int, float, str})


class Unfit(ValueError):
    """A value that can't be logged, or doesn't fit its type. `path` leads to it."""

    def __init__(self, problem: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(problem)
        self.path = path

    def under(self, step: str | int) -> "Unfit":
        """The same problem, seen from the list or object that holds the value."""
        return Unfit(str(self), (step, *self.path))


def members(value: Any) -> abc.Mapping[Any, Any] | None:
    """The named parts of a mapping, a model or a dataclass."""
    cls: type = type(value)
    names = _field_names(cls)
    if names is not None:
        return {name: getattr(value, name) for name in names}
    return value if isinstance(value, abc.Mapping) else None


@lru_cache(maxsize=1024)
def _field_names(cls: type) -> tuple[str, ...] | None:
    if issubclass(cls, abc.Mapping):
        return None
    if issubclass(cls, BaseModel):
        return tuple(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def are_scalars(annotations: abc.Iterable[Any]) -> bool:
    return all(isinstance(one, type) and one in SCALARS for one in annotations)


def is_root_model(value: object) -> bool:
    """Several times faster than `isinstance(value, RootModel)`."""
    return bool(getattr(type(value), "__pydantic_root_model__", False))


def plain(value: Any) -> Any:
    """A fresh JSON value that reads the same in every process, and survives the log unchanged."""
    # The commonest types come first, since one argument may hold half a million values.
    cls = type(value)
    if cls is int or (cls is str and value.isascii()) or cls is bool or value is None:
        return value
    if cls is float and math.isfinite(value):
        return value
    if cls is dict:
        return _plain_object(value)
    match value:
        case Enum():
            return plain(value.value)
        case list() | tuple() | deque():
            return _plain_list(value)
        case float() if math.isfinite(value):
            return float(value)
        case int():
            return int(value)
        case str() | bytes() | bytearray():
            return _plain_text(value)
        # Unbounded, the 11 characters of 1e999999999 would be written out as a gigabyte.
        case Decimal() if value.is_finite() and abs(value.adjusted()) <= sys.float_info.max_10_exp:
            return format(value, "f")
        case float() | Decimal():
            raise Unfit("Input should be a finite number of ordinary size")
        case date() | time():
            return value.isoformat()
        case set() | frozenset():
            return sorted(map(plain, value), key=_order)
        case File():
            raise Unfit("A File can't be a field here. A prompt takes it in a list: [model, file]")
    if is_root_model(value):
        return plain(value.root)
    if (parts := members(value)) is not None:
        return _plain_object(parts)
    return plain(to_jsonable_python(value))


def _plain_text(text: str | bytes | bytearray) -> str:
    try:
        return (text.encode() if isinstance(text, str) else text).decode()
    except UnicodeEncodeError:
        raise Unfit("Input should be valid Unicode text") from None
    except UnicodeDecodeError:
        raise Unfit("Bytes should be UTF-8 text. Encode others, as pydantic's Base64Bytes does") from None


def _plain_list(items: abc.Iterable[Any]) -> list[Any]:
    copy: list[Any] = []
    try:
        for item in items:
            copy.append(plain(item))
    except Unfit as error:
        raise error.under(len(copy)) from None
    return copy


def _plain_object(parts: abc.Mapping[Any, Any]) -> dict[str, Any]:
    copy = {}
    for key, part in parts.items():
        name = key if type(key) is str and key.isascii() else str(plain(key))
        try:
            copy[name] = plain(part)
        except Unfit as error:
            raise error.under(name) from None
    return copy


def nests_deeper(value: Any, most: int) -> bool:
    """Whether JSON data has more than `most` levels of lists and objects."""
    level = [value]
    for _ in range(most + 1):
        level = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not level:
            return False
        level = [item for part in level for item in (part.values() if isinstance(part, dict) else part)]
    return True


def parse_json(text: str) -> Any:
    # The hook is Python code, so other threads get their turn while a long text is parsed.
    return json.loads(text, object_hook=lambda fields: fields)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, int | float):
        return 0, value
    return (1, value) if isinstance(value, str) else (2, json.dumps(value, sort_keys=True))
