"""Typed values to plain JSON and back, without running a user's validator or serializer.

The gate checks the JSON, and the function runs on typed values. Validating the JSON a second time
would let a validator that is not idempotent change an amount after it was checked.
"""

import dataclasses
import json
import math
import sys
from collections import abc, deque
from copy import deepcopy
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, NotRequired, Required, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

COLLECTIONS: dict[Any, type] = {
    list: list,
    set: set,
    frozenset: frozenset,
    deque: deque,
    abc.Iterable: list,
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Unfit(ValueError):
    """A value that can't be logged, or doesn't fit its type. `path` leads to it."""

    def __init__(self, problem: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(problem)
        self.path = path


def members(value: object) -> abc.Mapping[Any, Any] | None:
    """The named parts of a mapping, a model or a dataclass."""
    if isinstance(value, abc.Mapping):
        return value
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def plain(value: Any, path: tuple[str | int, ...] = ()) -> Any:
    """A fresh JSON value that reads the same in every process, and survives the log unchanged."""
    match value:
        case None | bool():
            return value
        case Enum():
            return plain(value.value, path)
        case int():
            return int(value)
        case str():
            try:
                return value.encode().decode()
            except UnicodeEncodeError:
                raise Unfit("Input should be valid Unicode text", path) from None
        case float() if math.isfinite(value):
            return float(value)
        # Unbounded, the 11 characters of 1e999999999 would be written out as a gigabyte.
        case Decimal() if value.is_finite() and abs(value.adjusted()) <= sys.float_info.max_10_exp:
            return format(value, "f")
        case float() | Decimal():
            raise Unfit("Input should be a finite number of ordinary size", path)
        case date() | time():
            return value.isoformat()
        case list() | tuple() | deque():
            return [plain(item, (*path, index)) for index, item in enumerate(value)]
        case set() | frozenset():
            return sorted((plain(item, path) for item in value), key=_order)
        case RootModel():
            return plain(value.root, path)
    if (parts := members(value)) is not None:
        return {(name := str(plain(key, path))): plain(part, (*path, name)) for key, part in parts.items()}
    return plain(to_jsonable_python(value), path)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, int | float):
        return 0, value
    return (1, value) if isinstance(value, str) else (2, json.dumps(value, sort_keys=True))


def bare(annotation: Any) -> Any:
    """The type itself, without `Annotated`, `NewType` or an alias around it."""
    while True:
        if get_origin(annotation) in (Annotated, Required, NotRequired, ReadOnly):
            annotation = get_args(annotation)[0]
        elif hasattr(annotation, "__supertype__"):
            annotation = annotation.__supertype__
        elif type(get_origin(annotation) or annotation).__name__ == "TypeAliasType":
            given = get_args(annotation)
            annotation = annotation.__value__[given] if given else annotation.__value__
        else:
            return Any if isinstance(annotation, TypeVar | ForwardRef | str) else annotation


def options(annotation: Any) -> list[Any]:
    """The types of a union other than None, or else the one type."""
    annotation = bare(annotation)
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [] if annotation in (None, NoneType) else [annotation]


def typed(annotation: Any, value: Any) -> Any:
    """The value of that type for which `value` is the JSON. It shares nothing with `value`."""
    if value is None or (type(value) is annotation and not isinstance(value, list | dict)):
        return value
    choices = options(annotation)
    if len(choices) == 1:
        return _build(choices[0], value)
    fitting = []
    for choice in choices:
        try:
            built = _build(choice, value)
        except ValueError:
            continue
        # As text, since 1, 1.0 and true are equal in Python.
        if json.dumps(plain(built), sort_keys=True) == json.dumps(value, sort_keys=True):
            return built
        fitting.append(built)
    if not fitting:
        raise Unfit(f"Input doesn't fit {annotation}")
    return fitting[0]


def _build(annotation: Any, value: Any) -> Any:
    cls, given = get_origin(annotation) or annotation, get_args(annotation)
    if cls in (Any, object):
        return deepcopy(value)
    if isinstance(cls, type) and issubclass(cls, RootModel):
        return _model(cls, {"root": typed(cls.model_fields["root"].annotation, value)})
    if (fields := _fields(annotation)) is not None:
        return _record(cls, fields, value)
    if isinstance(value, list) and cls in COLLECTIONS:
        return COLLECTIONS[cls](typed(given[0] if given else Any, item) for item in value)
    if isinstance(value, list) and cls is tuple:
        if not given or given[-1] is ...:
            given = (given[0] if given else Any,) * len(value)
        return tuple(typed(kind, item) for kind, item in zip(given, value, strict=True))
    if isinstance(value, dict) and cls in MAPPINGS:
        keys, values = given or (Any, Any)
        return {typed(keys, key): typed(values, item) for key, item in value.items()}
    if cls in COLLECTIONS or cls in (tuple, *MAPPINGS):
        raise Unfit(f"Input doesn't fit {annotation}")
    return _leaf(annotation).validate_python(deepcopy(value))


@lru_cache(maxsize=1024)
def _leaf(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@lru_cache(maxsize=1024)
def _class_fields(cls: type) -> dict[str, Any] | None:
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if is_typeddict(cls):
        return get_type_hints(cls)
    if dataclasses.is_dataclass(cls):
        hints = get_type_hints(cls, localns={cls.__name__: cls})
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return None


def _fields(annotation: Any) -> dict[str, Any] | None:
    cls = get_origin(annotation) or annotation
    fields = _class_fields(cls) if isinstance(cls, type) else None
    if fields is None or cls is annotation:
        return fields
    bound = dict(zip(cls.__parameters__, get_args(annotation), strict=True))
    return {name: _bind(hint, bound) for name, hint in fields.items()}


def _bind(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, Any)
    free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(bound.get(variable, Any) for variable in free)] if free else hint


def _record(cls: Any, fields: dict[str, Any], value: Any) -> Any:
    required = cls.__required_keys__ if is_typeddict(cls) else fields.keys()
    if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
        raise Unfit(f"Input doesn't have the fields of {cls.__name__}")
    # Scalars first: a union's tag then rules out the wrong class before its whole subtree is built.
    order = sorted(value, key=lambda name: isinstance(value[name], list | dict))
    built = {name: typed(fields[name], value[name]) for name in order}
    parts = {name: built[name] for name in fields if name in built}
    if is_typeddict(cls):
        return parts
    if issubclass(cls, BaseModel):
        return _model(cls, parts)
    record = object.__new__(cls)
    for name, part in parts.items():
        object.__setattr__(record, name, part)
    return record


def _model(cls: type[BaseModel], parts: dict[str, Any]) -> BaseModel:
    # A field at its default counts as unset, or `exclude_unset` would blank a row's other columns.
    given = {name for name, part in parts.items() if not _is_default(cls.model_fields[name], part)}
    # model_post_init has to run, for private attributes, and may change whatever it is handed.
    handed = deepcopy(parts) if cls.__pydantic_post_init__ else parts
    model = cls.model_construct(_fields_set=given, **handed)
    model.__dict__.update(parts)
    return model


def _is_default(field: FieldInfo, part: Any) -> bool:
    # Any other factory may have an effect, such as taking the next ticket number.
    return not part if field.default_factory in (list, dict, set, tuple) else bool(part == field.default)
