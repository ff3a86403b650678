"""Seeing through decorators, `functools.partial` and objects with `__call__` to the function inside."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


def layers(function: Any) -> Iterator[Any]:
    """A callable and all that it wraps, from the outside in."""
    while callable(function) or isinstance(function, classmethod):
        yield function
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def innermost(function: Callable[..., Any]) -> Any:
    """What holds the annotations and does the work."""
    *_, last = layers(function)
    return last if inspect.isroutine(last) or inspect.isclass(last) else last.__call__


def is_async(function: Callable[..., Any]) -> bool:
    """Whether any layer is an `async def`."""
    return any(
        inspect.iscoroutinefunction(layer) or inspect.iscoroutinefunction(type(layer).__call__)
        for layer in layers(function)
    )


def name_of(function: Callable[..., Any]) -> str:
    for layer in layers(function):
        if hasattr(layer, "__name__"):
            return str(layer.__name__)
    return type(layer).__name__


def docstring_of(function: Callable[..., Any]) -> str:
    """That of the outermost layer that has one. For an object, `__call__` comes before the class."""
    for layer in layers(function):
        call = type(layer).__call__
        is_plain_object = inspect.isfunction(call) and not hasattr(layer, "__wrapped__")
        docstring = inspect.getdoc(call if is_plain_object and call.__doc__ else layer) or ""
        # Python supplies one for a partial, and for a dataclass one that shows its fields' defaults.
        is_supplied = layer.__doc__ == partial.__doc__ or docstring.startswith(f"{type(layer).__name__}(")
        if docstring and not is_supplied:
            return docstring
    return ""


def open_signature(function: Callable[..., Any], *, skip_self: bool = False) -> inspect.Signature:
    """The parameters that are left for a caller to give.

    `inspect.signature` keeps a keyword that a partial has bound, since a caller may override it. A model
    must not.
    """
    outer = inspect.unwrap(function, stop=_sets_the_signature)
    if isinstance(outer, partial):
        signature = open_signature(outer.func, skip_self=skip_self)
        bound = set(signature.bind_partial(*outer.args).arguments)
    else:
        signature = inspect.signature(outer)
        bound = set(list(signature.parameters)[:skip_self])
    bound.update(name for layer in layers(function) if isinstance(layer, partial) for name in layer.keywords)
    return signature.replace(
        parameters=[one for one in signature.parameters.values() if one.name not in bound]
    )


def _sets_the_signature(layer: Any) -> bool:
    return isinstance(layer, partial) or inspect.ismethod(layer) or hasattr(layer, "__signature__")
