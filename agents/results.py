"""What may leave a tool: the declared fields, within the limits, and nothing else."""

import asyncio
import json
import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, get_origin

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from counterfoil.agents.files import TICKET, File, Tickets
from counterfoil.agents.problems import explain
from counterfoil.agents.result_schemas import Declared, Fields
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.agents.values import SCALARS, is_root_model, nests_deeper

SHRINK_ALLOWANCE = 10
"""How many times the limit a returned value may be, where its declared type can still make it smaller."""

_ITEM_BYTES = len("0, ")
_STEPS_BETWEEN_PAUSES = 1_000
_MANY_ROWS = 5_000
"""A longer list is converted in parts. It is always large enough to be converted off the event loop."""
_ROWS_AT_ONCE = 500
_PAUSE_SECONDS = 0.0002

_as_json = json.JSONEncoder(ensure_ascii=False).encode


class TooLarge(Exception):
    """The message completes "The result could not be returned: ...". `limit` names the field of Limits."""

    def __init__(self, problem: str, limit: str) -> None:
        super().__init__(problem)
        self.limit = limit


@dataclass(frozen=True, slots=True)
class ResultLimits:
    max_bytes: int = 2**48
    max_nesting: int = 2**48
    max_file_bytes: int = 2**48
    max_files: int = 2**48

    def too_many_bytes(self) -> TooLarge:
        return TooLarge(f"it takes more than {self.max_bytes} bytes", "max_result_bytes")

    def check_json(self, result: Any) -> None:
        if nests_deeper(result, self.max_nesting):
            raise TooLarge(f"it is nested more than {self.max_nesting} deep", "max_nesting")
        if len(_as_json(result).encode(errors="replace")) > self.max_bytes:
            raise self.too_many_bytes()

    def check_files(self, count: int, size_bytes: int) -> None:
        if count > self.max_files:
            raise TooLarge(f"it has more than {self.max_files} files", "max_files")
        if size_bytes > self.max_file_bytes:
            raise TooLarge(f"its files take more than {self.max_file_bytes} bytes", "max_file_bytes")


UNLIMITED = ResultLimits()


class WithFiles(NamedTuple):
    """What `project` gives for a result that holds files. Its JSON describes each in its place."""

    result: Any
    files: tuple[File, ...]


class Result:
    """A declared result type."""

    def __init__(self, annotation: Any, open_keys: bool = False) -> None:
        self._declared = Declared(annotation, open_keys)
        self.fields = tuple(self._declared.fields.paths())
        self.vouches = tuple(self._declared.fields.vouching())
        self.is_list = self._declared.types - {"null"} == {"array"}
        self.is_text = "string" in self._declared.types and self._declared.types.isdisjoint(
            {"array", "object"}
        )
        """Text is among its forms, and no list or object is: `str | None` or a date, for example."""
        self.may_be_none = "null" in self._declared.types
        self.has_files = self._declared.has_files
        self._rows_stand_alone = get_origin(annotation) is list and not self._declared.may_change

    def fits(self, value: Any) -> bool:
        try:
            self._validated(value)
        except Exception:  # a validator that expects another type may raise anything
            return False
        return True

    def project(self, value: Any, limits: ResultLimits) -> Any:
        value = self._collected(value, limits)
        self._check_size(value, limits)
        return self._convert(value, limits)

    async def project_on_loop(self, value: Any, limits: ResultLimits) -> Any:
        """A large result is converted in a thread.

        It is measured here, with pauses, since an ORM row must load its columns in the tool's own thread.
        """
        value = self._collected(value, limits)
        size = 0
        for step, size in enumerate(self._sizes(value, limits), start=1):  # noqa: B007
            if step % _STEPS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        return await in_thread_if_large(size, partial(self._convert, value, limits))

    def _allowance(self, limits: ResultLimits) -> int:
        return limits.max_bytes * (SHRINK_ALLOWANCE if self._declared.may_change else 1)

    def _collected(self, value: Any, limits: ResultLimits) -> Any:
        """A generator, a cursor or a list, as a new list that other tasks can't change.

        If there are too many rows, it holds just enough to be refused.
        """
        if self._declared.fields.is_list and (isinstance(value, Iterator) or type(value) is list):
            return list(islice(value, self._allowance(limits) // _ITEM_BYTES + 1))
        return value

    def _check_size(self, value: Any, limits: ResultLimits) -> None:
        for _ in self._sizes(value, limits):
            pass

    def _sizes(self, value: Any, limits: ResultLimits) -> Iterator[int]:
        """Visits each list and object that is declared, and yields the least that the JSON takes so far.

        That counts keys and punctuation, because the cost of validating follows those and not long texts.
        """
        total, allowance = 0, self._allowance(limits)
        unvisited = [iter([(value, self._declared.fields)])]
        while unvisited:
            for part, fields in unvisited[-1]:
                if type(part) not in SCALARS:
                    size, inner = _visit(part, fields)
                    total += size
                    if total > allowance:
                        raise limits.too_many_bytes()
                    unvisited.append(inner)
                    yield total
                    break
            else:
                unvisited.pop()

    def _convert(self, value: Any, limits: ResultLimits) -> Any:
        if value is None:
            return None
        keeper = _Keeper(limits)
        if self._rows_stand_alone and type(value) is list and len(value) > _MANY_ROWS:
            kept = self._kept_in_parts(value, keeper, limits)
        else:
            kept = self._kept(value, keeper, limits)
        limits.check_json(kept)
        return WithFiles(kept, tuple(keeper.files)) if keeper.files else kept

    def _kept_in_parts(self, rows: list[Any], keeper: "_Keeper", limits: ResultLimits) -> list[Any]:
        """A model for every row at once would set off a full garbage collection, which stops the loop."""
        kept = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            where = f"Only rows 0 to {start + len(part) - 1} were checked. Counting from row {start}: "
            kept += self._kept(part, keeper, limits, where)
            # Each dump drops Python's global lock and takes it straight back, which starves the event loop.
            time.sleep(_PAUSE_SECONDS)
        return kept

    def _validated(self, value: Any) -> Any:
        return self._declared.adapter.validate_python(
            value, from_attributes=True, extra="ignore", by_name=True
        )

    def _kept(self, value: Any, keeper: "_Keeper", limits: ResultLimits, where: str = "") -> Any:
        # Pydantic's own errors quote the value, with its undeclared fields, and would end up in logs.
        try:
            valid = self._validated(value)
        except ValidationError as error:
            raise TypeError(f"The result doesn't fit its declared type. {where}{explain(error)}") from None
        if self._declared.may_change:  # a validator may have brought in rows that are not loaded yet
            self._check_size(valid, limits)
        tickets = keeper.tickets if self.has_files else None
        try:
            dumped = self._declared.adapter.dump_python(
                valid, mode="json", by_alias=False, warnings="error", context=tickets
            )
        except (PydanticSerializationError, UnicodeError):
            raise TypeError("A field of the result can't be serialized as its declared type.") from None
        # Pydantic alone would let through the extras of a ready-made instance, and whatever a
        # subclass or a custom serializer adds.
        return keeper.keep(dumped, self._declared.fields)


def _visit(value: Any, fields: Fields) -> tuple[int, Iterator[tuple[Any, Fields]]]:
    """The least that one list or object takes by itself, and its declared parts."""
    if is_root_model(value):
        return 0, iter([(value.root, fields)])
    if isinstance(value, Mapping):
        if any_key := fields.named.get("*"):
            return _ITEM_BYTES * len(value), _each(value.values(), any_key)
        parts = [(value[name], inner) for name, inner in fields.sources.items() if name in value]
        return max(1, fields.least_bytes), iter(parts)
    is_named_row = not fields.sources.keys().isdisjoint(getattr(type(value), "_fields", ()))
    is_collection = isinstance(value, Collection) and not isinstance(value, str | bytes | bytearray)
    if fields.is_list and is_collection and not is_named_row:
        return _ITEM_BYTES * len(value), _each(value, fields)
    # A SQLModel row passes as its declared base class, and after a commit its `__dict__` is empty.
    # Reading its columns loads them.
    is_row = hasattr(type(value), "__table__")
    parts = [
        (getattr(value, name, None), inner)
        for name, inner in fields.sources.items()
        if is_row or inner.is_object or inner.is_list
    ]
    return max(1, fields.least_bytes), iter(parts)


def _each(items: Collection[Any], fields: Fields) -> Iterator[tuple[Any, Fields]]:
    """Starts only once the length has passed. It copies, as other tasks run during a pause."""
    for item in [item for item in items if type(item) not in SCALARS]:
        yield item, fields


class _Keeper:
    """Copies the declared fields of one result, and gives up as soon as their text is too long."""

    def __init__(self, limits: ResultLimits) -> None:
        self._limits = limits
        self._characters = 0
        self.tickets = Tickets()
        self.files: list[File] = []
        """Those in the fields that were kept."""

    def keep(self, value: Any, fields: Fields) -> Any:
        if type(value) is int:
            return value
        if isinstance(value, str):
            self._characters += len(value)
            if self._characters > self._limits.max_bytes:
                raise self._limits.too_many_bytes()
            # The effect has happened, so a lone surrogate must not make its result impossible to log.
            return value.encode(errors="replace").decode()
        if isinstance(value, list):
            return [self.keep(item, fields) for item in value]
        if isinstance(value, dict):
            if not fields.is_object:
                raise TypeError("The result holds an object where a scalar was declared.")
            if self.tickets and isinstance(ticket := value.get(TICKET), str) and ticket in self.tickets:
                self.files.append(self.tickets[value.pop(TICKET)])
                self._limits.check_files(len(self.files), sum(file.size for file in self.files))
            named, any_key = fields.named, fields.named.get("*")
            return {
                key: self.keep(part, inner)
                for key, part in value.items()
                if (inner := named.get(key, any_key))
            }
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return value
