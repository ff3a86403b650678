"""Libraries that come with an extra."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs the package {module}. In a checkout of Counterfoil, run: pip install ".[{extra}]"'
        ) from error
