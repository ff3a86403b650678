"""JSON doesn't say which class of a union was meant, and a debit must not run as a credit."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from counterfoil.agents.annotations import fields_of, options, shared
from counterfoil.agents.schemas import adapter_for
from counterfoil.agents.values import SCALARS, are_scalars, is_root_model, members, plain

SEQUENCES = (list, tuple, deque)
Steps = tuple[str | int, ...]
Position = tuple[Steps, int | None]
"""The steps to a value in the JSON. A `RootModel` takes none, so it also has its depth among such models."""


def has_choice(annotation: Any) -> bool:
    """Whether the type may have a union anywhere, other than one of plain numbers and text."""
    met = [annotation]
    for each in met:
        choices = options(each)
        if len(choices) > 1 and not are_scalars(choices):
            return True
        for choice in choices:
            is_named_tuple = hasattr(get_origin(choice) or choice, "_fields")
            if is_named_tuple:  # its fields' types are not read here
                return True
            fields = fields_of(choice)
            met += [part for part in (fields.values() if fields else get_args(choice)) if part not in met]
    return False


def classes_in(value: Any) -> dict[Position, type]:
    return {position: type(part) for position, part in _objects(value)}


def refuse_twins(meant: Mapping[Position, type], rebuilt: Any) -> None:
    """`meant` is `classes_in` the value as it was validated."""
    for position, part in _objects(rebuilt):
        built, wanted = type(part), meant.get(position)
        if issubclass(built, Mapping):
            continue
        if wanted and not issubclass(wanted, Mapping):
            if not issubclass(wanted, built):
                raise TypeError(
                    f"{wanted.__name__} and {built.__name__} have the same fields, so one "
                    "would be taken for the other. Give each a Literal tag."
                )
        elif not _is_valid(part):
            raise TypeError(
                f"A value that {built.__name__} refuses would be taken for one, since another type of "
                "its union has the same form. Use classes, and give each a Literal tag."
            )


def _is_valid(value: Any) -> bool:
    try:
        shared(adapter_for, type(value)).validate_json(json.dumps(plain(value)), by_alias=False, by_name=True)
    except ValidationError:
        return False
    return True


def _objects(value: Any, steps: Steps = ()) -> Iterator[tuple[Position, Any]]:
    """Each model, dataclass or mapping in a value."""
    depth = 0
    while is_root_model(value):
        yield (steps, depth), value
        value, depth = value.root, depth + 1
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: repr(plain(item)))
    parts: Iterable[tuple[str | int, Any]] = ()
    if isinstance(value, SEQUENCES):
        parts = enumerate(value)
    elif (named := members(value)) is not None:
        yield (steps, None), value
        parts = ((str(plain(name)), part) for name, part in named.items())  # a key may have become a date
    for step, part in parts:
        if type(part) not in SCALARS:
            yield from _objects(part, (*steps, step))
