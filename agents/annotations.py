"""Reading Python's type annotations."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, NotRequired, Required, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

T = TypeVar("T")


def shared(build: Callable[..., T], annotation: Any, *settings: object) -> T:
    """`build(annotation, *settings)`, made once. Most tools reuse a few types."""
    try:
        hash(annotation)
    except TypeError:
        return build(annotation, *settings)
    # The text is in the key because `int | str == str | int`, and their order matters.
    return _built(build, annotation, repr(annotation), settings)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _built(build: Callable[..., Any], annotation: Any, text: str, settings: tuple[object, ...]) -> Any:
    return build(annotation, *settings)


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


@lru_cache(maxsize=1024)
def class_fields(cls: type) -> dict[str, Any] | None:
    """The annotations of a model, a TypedDict or a dataclass."""
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if is_typeddict(cls):
        return get_type_hints(cls, localns={cls.__name__: cls})
    if dataclasses.is_dataclass(cls):
        hints = get_type_hints(cls, localns={cls.__name__: cls})
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return None


@lru_cache(maxsize=1024)
def required_keys(cls: Any) -> frozenset[str]:
    """Of a TypedDict. Python's own answer misses a `NotRequired` that is written as a string."""
    hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    qualifiers: dict[str, object] = {name: get_origin(hint) for name, hint in hints.items()}
    return frozenset(name for name in cls.__required_keys__ if qualifiers[name] is not NotRequired)


def fields_of(annotation: Any) -> dict[str, Any] | None:
    """The same for a type such as `Box[int]`, with its variables filled in."""
    cls = get_origin(annotation) or annotation
    fields = class_fields(cls) if isinstance(cls, type) else None
    if fields is None or cls is annotation:
        return fields
    bound = dict(zip(cls.__parameters__, get_args(annotation), strict=True))
    return {name: _bind(hint, bound) for name, hint in fields.items()}


def _bind(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, Any)
    free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(bound.get(variable, Any) for variable in free)] if free else hint
