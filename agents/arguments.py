"""From what a model sent to the values that are checked: lenient about form, strict about content."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any, get_args

from pydantic import ValidationError

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.schemas import branches_again, describe, kind_of, nested
from counterfoil.agents.values import Unfit, members, options, plain, typed

MAX_PROBLEMS = 5
_NUMBER = re.compile(r"\s*[-+]?[\d.]+\s*")


class Input:
    """A type whose values come from a model: an argument, or an agent's answer."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._adapter, self.schema = describe(annotation, "validation")
        self.kind = kind_of(self.schema, self.schema.get("$defs", {}))
        if self.kind == "number" and _holds_decimal(annotation):
            self.kind = "decimal"
        self._is_text = self.kind == "string" and not any("format" in part for part in nested(self.schema))
        if any(part.get("format") == "password" for part in nested(self.schema)):
            raise DefinitionError("it would put a secret in the log. Pass secrets through ctx.deps")
        if branches_again(self.schema):
            raise DefinitionError(
                "it has a union that contains itself, where each level of nesting would double the time to "
                "read it. Give the classes a Literal tag, and the union Field(discriminator=...)"
            )

    def freeze(self, sent: Any, *, strict_names: bool = True) -> Any:
        """Runs the type's validators, once. Raises ValidationError or Unfit."""
        sent = _as_text(plain(sent)) if self._is_text else plain(sent)
        value = self._adapter.validate_json(
            json.dumps(sent), extra="forbid" if strict_names else None, by_alias=False, by_name=True
        )
        _refuse_guesses(sent, value, ())
        rebuilt = typed(self.annotation, plain(value))
        _refuse_twins(value, rebuilt)
        return plain(rebuilt)

    def settle(self, value: Any) -> Any:
        """The JSON that `thaw` gives back unchanged, even for a loose default such as `Decimal = 0`."""
        return plain(typed(self.annotation, plain(value)))

    def thaw(self, frozen: Any) -> Any:
        value = typed(self.annotation, frozen)
        if plain(value) != frozen:
            raise Unfit(f"The checked value can't be rebuilt exactly as {self.annotation}")
        return value


def _as_text(sent: Any) -> Any:
    """Models drop the quotes from ids that look like numbers."""
    if isinstance(sent, list):
        return [_as_text(item) for item in sent]
    if isinstance(sent, bool) or not isinstance(sent, int | float):
        return sent
    return str(int(sent) if sent == int(sent) else sent)


def _holds_decimal(annotation: Any) -> bool:
    """In the schema it is just a number, but it is frozen as text."""
    return any(one is Decimal or any(map(_holds_decimal, get_args(one))) for one in options(annotation))


def _refuse_twins(valid: Any, rebuilt: Any) -> None:
    """JSON doesn't say which class of a union was meant, and a debit must not run as a credit."""
    if isinstance(valid, set | frozenset) and isinstance(rebuilt, set | frozenset):
        valid, rebuilt = (sorted(items, key=lambda item: repr(plain(item))) for items in (valid, rebuilt))
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(valid, list | tuple | deque) and isinstance(rebuilt, list | tuple | deque):
        pairs = zip(valid, rebuilt, strict=False)
    elif (parts := members(valid)) is not None and (others := members(rebuilt)) is not None:
        are_classes = not isinstance(valid, Mapping) and not isinstance(rebuilt, Mapping)
        if are_classes and not isinstance(valid, type(rebuilt)):
            raise TypeError(
                f"{type(valid).__name__} and {type(rebuilt).__name__} have the same fields, so one "
                "would be taken for the other. Give each a Literal tag."
            )
        pairs = ((part, others.get(name)) for name, part in parts.items())
    for pair in pairs:
        _refuse_twins(*pair)


def _refuse_guesses(sent: Any, value: Any, path: tuple[str | int, ...]) -> None:
    """Pydantic reads true as the number 1, and 20250301 as a moment in 1970."""
    value = getattr(value, "root", value) if hasattr(value, "__pydantic_root_model__") else value
    if isinstance(sent, bool):
        if type(plain(value)) in (int, float):
            raise Unfit("Input should be a number, not true or false", path)
    elif isinstance(sent, dict):
        parts = members(value) or {}
        by_name = {str(plain(key)): part for key, part in parts.items()}
        for name in sent.keys() & by_name.keys():
            _refuse_guesses(sent[name], by_name[name], (*path, name))
    elif isinstance(sent, list) and isinstance(value, list | tuple | deque):
        for index, (item, built) in enumerate(zip(sent, value, strict=False)):
            _refuse_guesses(item, built, (*path, index))
    elif isinstance(sent, list) and isinstance(value, set | frozenset) and value:
        example = min(value, key=lambda item: isinstance(item, str))
        for index, item in enumerate(sent):
            _refuse_guesses(item, example, (*path, index))
    elif isinstance(value, date | time) and _NUMBER.fullmatch(str(sent)):
        raise Unfit("Input should be in ISO 8601 form, such as 2025-03-01 or 2025-03-01T09:30:00", path)


def problems(error: ValueError, *prefix: str) -> list[str]:
    """Each place that is wrong, with what it should be. The values themselves are left out."""
    if isinstance(error, ValidationError):
        found = [(item["loc"], item["msg"]) for item in error.errors(include_url=False, include_input=False)]
    else:
        found = [(getattr(error, "path", ()), str(error))]
    places = [(".".join(map(str, (*prefix, *path))), problem) for path, problem in found]
    return [f"{place[:100]!r}: {problem}" if place else problem for place, problem in places]


def summary(found: list[str]) -> str:
    more = len(found) - MAX_PROBLEMS
    return "; ".join(found[:MAX_PROBLEMS]) + (f"; and {more} more." if more > 0 else ".")


def explain(error: ValueError) -> str:
    return summary(problems(error))
