"""Plain JSON back to typed values, without running a user's validator.

The gate checks the JSON, and the function runs on typed values. Validating the JSON a second time
would let a validator that is not idempotent change an amount after it was checked.
"""

import json
from collections import abc, deque
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic.fields import FieldInfo

from counterfoil.agents.annotations import fields_of, options, required_keys, shared
from counterfoil.agents.values import SCALARS, Unfit, are_scalars, plain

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

Build = Callable[[Any], Any]


def builder(annotation: Any) -> Build:
    """A function from JSON to the value of that type that it stands for. The two share nothing.

    The type is read once, here, and not again for each item of a long list.
    """
    choices = options(annotation)
    if len(choices) == 1:
        build = _builder_of_one(choices[0])
    else:
        build = partial(_first_that_fits, annotation, [_builder_of_one(choice) for choice in choices])
    # Beside a date or an enum, text may stand for one of those.
    ready = {NoneType, *choices} if are_scalars(choices) else {NoneType}
    return lambda value: value if type(value) in ready else build(value)


def _builder_when_needed(annotation: Any) -> Callable[[], Build]:
    """A type may contain itself, so its parts are read when a value first reaches them."""
    return cache(partial(shared, builder, annotation))


def _first_that_fits(annotation: Any, builders: list[Build], value: Any) -> Any:
    fitting = []
    for build in builders:
        try:
            built = build(value)
        except ValueError:
            continue
        # As text, since 1, 1.0 and true are equal in Python.
        if json.dumps(plain(built), sort_keys=True) == json.dumps(value, sort_keys=True):
            return built
        fitting.append(built)
    if not fitting:
        raise Unfit(f"Input doesn't fit {annotation}")
    return fitting[0]


def _builder_of_one(annotation: Any) -> Build:
    cls, given = get_origin(annotation) or annotation, get_args(annotation)
    if cls in (Any, object):
        return plain
    if isinstance(cls, type) and issubclass(cls, RootModel):
        root = _builder_when_needed(cls.model_fields["root"].annotation)
        return lambda value: _model(cls, {"root": root()(value)})
    if (fields := fields_of(annotation)) is not None:
        return partial(_record, cls, {name: _builder_when_needed(hint) for name, hint in fields.items()})
    if cls is tuple and given and given[-1] is not ...:
        return partial(_fixed_tuple, [_builder_when_needed(hint) for hint in given])
    if cls is tuple or cls in COLLECTIONS:
        return partial(
            _collection, COLLECTIONS.get(cls, tuple), _builder_when_needed(given[0] if given else Any)
        )
    if cls in MAPPINGS:
        return partial(_mapping, *map(_builder_when_needed, given or (Any, Any)))
    adapter = cache(partial(TypeAdapter, annotation))
    return lambda value: adapter().validate_python(plain(value))


def _collection(cls: type, items: Callable[[], Build], value: Any) -> Any:
    if not isinstance(value, list):
        raise Unfit("Input should be a list")
    return cls(map(items(), value))


def _fixed_tuple(items: list[Callable[[], Build]], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise Unfit("Input should be a list")
    return tuple(build()(item) for build, item in zip(items, value, strict=True))


def _mapping(keys: Callable[[], Build], values: Callable[[], Build], value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise Unfit("Input should be an object")
    return dict(zip(map(keys(), value), map(values(), value.values()), strict=True))


def _record(cls: Any, fields: dict[str, Callable[[], Build]], value: Any) -> Any:
    is_typed_dict = issubclass(cls, dict)
    required = required_keys(cls) if is_typed_dict else fields.keys()
    if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
        raise Unfit(f"Input doesn't have the fields of {cls.__name__}")
    # Scalars first: a union's tag then rules out the wrong class before its whole subtree is built.
    order = sorted(value, key=lambda name: type(value[name]) not in SCALARS)
    built = {name: fields[name]()(value[name]) for name in order}
    parts = {name: built[name] for name in fields if name in built}
    if is_typed_dict:
        return parts
    if issubclass(cls, BaseModel):
        return _model(cls, parts)
    record = object.__new__(cls)
    for name, part in parts.items():
        object.__setattr__(record, name, part)
    return record


def _model(cls: type[BaseModel], parts: dict[str, Any]) -> BaseModel:
    # A field at its default counts as unset, or `exclude_unset` would blank a row's other columns.
    fields = cls.model_fields
    given = {name for name, part in parts.items() if not _is_default(fields[name], part)}
    # model_post_init has to run, for private attributes, and may change whatever it is handed.
    handed = deepcopy(parts) if cls.__pydantic_post_init__ else parts
    model = cls.model_construct(_fields_set=given, **handed)
    model.__dict__.update(parts)
    return model


def _is_default(field: FieldInfo, part: Any) -> bool:
    # Any other factory may have an effect, such as taking the next ticket number.
    return not part if field.default_factory in (list, dict, set, tuple) else bool(part == field.default)
