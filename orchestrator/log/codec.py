"""Events to bytes and back."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar, cast, overload

from pydantic_core import PydanticSerializationError, from_json

from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.events import Event

E = TypeVar("E", bound=Event)


def encode(event: Event) -> bytes:
    fields = event.__pydantic_serializer__.to_json(event, exclude_defaults=event.compact)
    return _opening(type(event)) + (b"}" if fields == b"{}" else b"," + fields[1:])


def decode(body: bytes) -> Event:
    try:
        fields = from_json(body, allow_inf_nan=False)
        name, version = fields.pop("type"), fields.pop("v")
        kind = _KINDS.get(name) or _find(name)
        if kind is None or version not in range(1, kind.version + 1):
            raise LogError(f"version {version!r} of {name!r} is unknown here: upgrade Counterfoil")
        return kind.model_validate(fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LogError(f"it is not a valid event ({type(error).__name__})") from error


def storable(event: E, redact: Callable[[str], str]) -> E:
    """The event as it will read back from the log, with no token or key in it."""
    try:
        text = event.__pydantic_serializer__.to_json(event, exclude_defaults=True).decode()
        if redact(text) == text:
            return cast(E, event.__pydantic_validator__.validate_json(text))
    except PydanticSerializationError:  # a lone surrogate
        pass
    cleaned = _clean(event.model_dump(exclude_defaults=True), redact)
    return type(event).model_validate_json(json.dumps(cleaned, default=str))


def _clean(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return redact(value.encode(errors="backslashreplace").decode())
    if isinstance(value, dict):
        return {_clean(key, redact): _clean(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_clean(item, redact) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@cache
def _opening(kind: type[Event]) -> bytes:
    return f'{{"type":"{kind.type}","v":{kind.version}'.encode()


_KINDS: dict[str, type[Event]] = {}


def _find(name: str) -> type[Event] | None:
    _KINDS.update((kind.type, kind) for kind in kinds())
    return _KINDS.get(name)


def kinds(base: type[Event] = Event) -> Iterator[type[Event]]:
    for kind in base.__subclasses__():
        if hasattr(kind, "type"):
            yield kind
        yield from kinds(kind)


class Events(Sequence[Event]):
    """A run's events. Those given as bytes are decoded when asked for.

    A driver seldom looks back, and as objects they would be most of its memory and collection time.
    """

    def __init__(self, items: Iterable[Event | bytes] = ()) -> None:
        self.items = list(items)

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if isinstance(item := self.items[index], bytes):
            item = self.items[index] = decode(item)
        return item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
