"""From what a model sent to the values that are checked: lenient about form, strict about content."""

import json
import re
from collections.abc import Iterable
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from typing import Any, get_args

from pydantic_core import core_schema

from counterfoil.agents.annotations import options
from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.leniency import forgive
from counterfoil.agents.places import Place, listed_values
from counterfoil.agents.rebuilding import Build, builder
from counterfoil.agents.schemas import Compact, branches_again, describe, kind_of
from counterfoil.agents.twins import SEQUENCES, classes_in, has_choice, refuse_twins
from counterfoil.agents.values import SCALARS, Unfit, is_root_model, members, plain
from counterfoil.credentials.subschemas import Schema, alternatives, map_children, nested, within

_NUMBER = re.compile(r"\s*[-+]?[\d.]+\s*")
_AS_SENT = "x-as-sent"


class Input:
    """A type whose values come from a model: an argument, or an agent's answer."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._adapter, self.schema = describe(annotation, "validation")
        self.kind = kind_of(alternatives(self.schema, within(self.schema), open_lists=True))
        if self.kind == "number" and _holds_decimal(annotation):
            self.kind = "decimal"
        self._formats = {part["format"] for part in nested(self.schema) if "format" in part}
        if "password" in self._formats:
            raise DefinitionError("it would put a secret in the log. Pass secrets through ctx.deps")
        if branches_again(self.schema):
            raise DefinitionError(
                "it has a union that contains itself, where each level of nesting would double the time to "
                "read it. Give the classes a Literal tag, and the union Field(discriminator=...)"
            )

    @property
    def takes_null(self) -> bool:
        return self._accepted.takes_null

    def freeze(self, sent: Any, *, drop_unknown_fields: bool = False) -> Any:
        """Runs the type's validators, once. Raises ValidationError or Unfit."""
        # A validator of text, such as one that normalizes an id, is always handed text.
        is_text = self.kind == "string" and not self._formats
        sent = plain(forgive(sent, self._shown if is_text else self._accepted))
        text = json.dumps(sent)
        valid = self._validate(text, drop_unknown_fields)
        as_json = plain(valid)
        if drop_unknown_fields and _fell_through(sent, as_json, self._shown):
            # This says what is wrong with the class that was meant.
            valid = self._validate(text, drop_unknown_fields=False)
            as_json = plain(valid)
        _refuse_guesses(sent, valid)
        meant = classes_in(valid) if self._has_choice else {}
        del valid  # two copies of a large value would make a full garbage collection stall the event loop
        rebuilt = self._build(as_json)
        if self._has_choice:
            refuse_twins(meant, rebuilt)
        return plain(rebuilt)

    def settle(self, value: Any) -> Any:
        """The JSON that `thaw` gives back unchanged, even for a loose default such as `Decimal = 0`."""
        return plain(self._build(plain(value)))

    def thaw(self, frozen: Any) -> Any:
        value = self._build(frozen)
        if plain(value) != frozen:
            raise Unfit(f"The checked value can't be rebuilt exactly as {self.annotation}")
        return value

    def _validate(self, text: str, drop_unknown_fields: bool) -> Any:
        return self._adapter.validate_json(
            text, extra=None if drop_unknown_fields else "forbid", by_alias=False, by_name=True
        )

    @cached_property
    def _build(self) -> Build:
        return builder(self.annotation)

    @cached_property
    def _has_choice(self) -> bool:
        return has_choice(self.annotation)

    @cached_property
    def _shown(self) -> Place:
        """What the model is asked to send."""
        return Place([self.schema], within(self.schema))

    @cached_property
    def _accepted(self) -> Place:
        """What the type may take as it stands, which can be more."""
        schema = _opened(describe(self.annotation, "validation", _Accepted)[1])
        return Place([schema], within(schema))


class _Accepted(Compact):
    """Marks the places whose values must reach pydantic as they were sent."""

    def generate_inner(self, schema: Any) -> Schema:
        described = super().generate_inner(schema)
        validator_reads_it = schema["type"] in ("function-before", "function-wrap", "function-plain")
        is_strict = schema.get("strict") or schema.get("config", {}).get("strict")
        return described | {_AS_SENT: True} if validator_reads_it or is_strict else described

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        return {"type": ["number", "string"]}  # as a float, "19.90" would lose a digit


def _opened(schema: Schema) -> Schema:
    """Each marked place takes anything, so that nothing there is changed."""
    return {} if _AS_SENT in schema else map_children(schema, _opened)


def _holds_decimal(annotation: Any) -> bool:
    """In the schema it is just a number, but it is frozen as text."""
    return any(one is Decimal or any(map(_holds_decimal, get_args(one))) for one in options(annotation))


def _fell_through(sent: Any, kept: Any, place: Place) -> bool:
    """Whether an object passed as one class of a union only because what it said was dropped.

    A bad `Flight` would otherwise pass as a `NoFlight` that requires nothing.
    """
    if isinstance(sent, list) and isinstance(kept, list):
        pairs = enumerate(zip(sent, kept, strict=False))
        return any(_fell_through(item, other, place.item(index)) for index, (item, other) in pairs)
    if not isinstance(sent, dict) or not isinstance(kept, dict):
        return False
    used = sent.keys() & kept.keys()
    dropped = {name for name in sent.keys() - used if sent[name] is not None}
    if dropped and len(place.objects) > 1 and not any(_is_tag(name, sent[name], place) for name in used):
        is_another_classes = not dropped.isdisjoint(place.fields)
        if is_another_classes or not used:
            return True
    return any(_fell_through(sent[name], kept[name], place.field(name)) for name in used)


def _is_tag(name: str, value: Any, place: Place) -> bool:
    """Whether every class lists the values of this field, and only one of them lists this value."""
    listed = [listed_values(option.get("properties", {}).get(name)) for option in place.objects]
    return all(listed) and sum(value in values for values in listed) == 1


def _refuse_guesses(sent: Any, value: Any) -> None:
    """Pydantic reads true as the number 1, and 20250301 as a moment in 1970."""
    if is_root_model(value):
        value = value.root
    if isinstance(sent, bool):
        if type(plain(value)) in (int, float):
            raise Unfit("Input should be a number, not true or false")
    elif isinstance(value, date | time):
        if _NUMBER.fullmatch(str(sent)):
            raise Unfit("Input should be in ISO 8601 form, such as 2025-03-01 or 2025-03-01T09:30:00")
    else:
        for step, (part, built) in _side_by_side(sent, value):
            if type(part) is type(built) and type(part) in SCALARS:
                continue
            try:
                _refuse_guesses(part, built)
            except Unfit as error:
                raise error.under(step) from None


def _side_by_side(sent: Any, value: Any) -> Iterable[tuple[str | int, tuple[Any, Any]]]:
    """The name or index of each part that was sent, with that part and what it became."""
    if isinstance(sent, dict):
        by_name = members(value) or {}
        if by_name is value:  # a dict, whose keys may have become dates or numbers
            by_name = {str(plain(key)): part for key, part in by_name.items()}
        return ((name, (part, by_name[name])) for name, part in sent.items() if name in by_name)
    if isinstance(sent, list) and isinstance(value, SEQUENCES):
        return enumerate(zip(sent, value, strict=False))
    if isinstance(sent, list) and isinstance(value, set | frozenset) and value:
        # A set doesn't say which item became which, so one that is not text stands for all.
        example = min(value, key=lambda item: isinstance(item, str))
        return enumerate((item, example) for item in sent)
    return ()
