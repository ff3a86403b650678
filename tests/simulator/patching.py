"""Changing what a function of the library does, in memory and for a while."""

import inspect
import warnings
from contextlib import contextmanager
from pkgutil import resolve_name
from types import FunctionType


def find_function(target):
    """By a name such as "orchestrator.log.journal:Journal.feed". Raises if there is none."""
    found = resolve_name(f"counterfoil.{target}")
    found = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
    if not isinstance(found, FunctionType):
        raise TypeError(f"{target} is no longer a plain function.")
    return found


def _require_same_arguments(target, function, wrapper):
    parameters = inspect.signature(function).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    positional = [None for parameter in required if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    keywords = {parameter.name: None for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    try:
        inspect.signature(wrapper).bind(function, *positional, **keywords)
    except TypeError as error:
        raise TypeError(f"{wrapper.__name__} no longer fits the arguments of {target}: {error}") from None


def _forward(*args, _wrapper, _real, **kwargs):
    return _wrapper(_real, *args, **kwargs)


def _set_code(function, code, keyword_defaults):
    # Python 3.13 warns if a generator or a coroutine function is given a plain function's code.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        function.__code__, function.__kwdefaults__ = code, keyword_defaults


@contextmanager
def wrapped(target, wrapper):
    """Every call of the target becomes `wrapper(real, ...)`.

    The function object stays and its code is changed, so this also reaches the modules that have imported
    it by name, and the tables that hold it.
    """
    function = find_function(target)
    _require_same_arguments(target, function, wrapper)
    real = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    real.__kwdefaults__ = function.__kwdefaults__
    _set_code(function, _forward.__code__, {"_wrapper": wrapper, "_real": real})
    try:
        yield
    finally:
        _set_code(function, real.__code__, real.__kwdefaults__)


@contextmanager
def with_fields(frozen, **fields):
    """Change a frozen dataclass in place, for everyone who holds it."""
    before = {name: getattr(frozen, name) for name in fields}
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            object.__setattr__(frozen, name, value)
