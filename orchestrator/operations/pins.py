"""From the values that an argument had, the constraint to propose for it, or why it stays free.

An argument is pinned to its exact values unless something shows that it is an amount, a time, a path or text.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from counterfoil.agents.specs import ToolSpec, template_fields
from counterfoil.credentials import Constraint, OneOf, Range, ScopeError, Under
from counterfoil.credentials.constraints import NUMERIC, admits, fit
from counterfoil.credentials.values import Scalar, point, scalar

MOST_VALUES = 100
"""Each value travels in the agent's tokens, and in every request to its model."""
LONGEST_VALUE = 500
MOST_PATHS = 3
"""More paths than this become the folder that holds them all."""
FEWEST_WORDS_OF_PROSE = 6

# Each is matched against the last word of an argument's name, in the singular.
_ID_NAME = re.compile("id|number|no|code|key")
_AMOUNT_NAME = re.compile("amount|cent|count|day|hour|limit|minute|price|qty|quantity|second|size|sum|total")
_TEXT_NAME = re.compile(
    "body|comment|content|description|message|note|prompt|query|question|reason|subject|summary|text|title"
)

# This one is matched against the end of a name's letters, so that api_key, apiKey and APIKEY are alike.
_SECRET_NAME = re.compile(
    "(credential|passphrase|passwd|password|secret|token"
    "|(access|api|auth|encryption|hmac|license|master|private|secret|session|signing|ssh)key"
    ")s?$"
)


def is_named_like_secret(argument: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub("[^a-z]", "", argument.lower())))


def _is_named(argument: str, pattern: re.Pattern[str]) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", argument)
    return bool(words and pattern.fullmatch(words[-1].lower().removesuffix("s")))


def _is_target(tool: ToolSpec, argument: str) -> bool:
    """Whether the tool's own declaration says so."""
    if tool.approval and argument in tool.approval.known:
        return True
    return any(argument in template_fields(need.object) for need in tool.requires)


def is_amount(tool: ToolSpec, argument: str) -> bool:
    kind = tool.kinds[argument]
    if kind not in NUMERIC or _is_target(tool, argument) or _is_named(argument, _ID_NAME):
        return False
    return kind != "integer" or _is_named(argument, _AMOUNT_NAME)


class Values:
    """Those that one argument of one tool had."""

    def __init__(self, tool: ToolSpec, argument: str) -> None:
        self._argument, self._kind = argument, tool.kinds[argument]
        self._is_target, self._is_amount = _is_target(tool, argument), is_amount(tool, argument)
        self._seen: dict[tuple[bool, Scalar], None] = {}
        """Each with whether it is a boolean, since true equals 1 in Python."""
        self._why_free = self._why_free_by_name()

    def _why_free_by_name(self) -> str | None:
        if not self._argument.strip():
            return "a scope can't name it"
        if self._is_target:
            return None
        if self._kind in ("string", "other") and is_named_like_secret(self._argument):
            return "it is named like a secret, which should not be printed"
        if self._kind == "string" and _is_named(self._argument, _TEXT_NAME):
            return "it is named like free text"
        return None

    def __len__(self) -> int:
        return len(self._seen)

    def __iter__(self) -> Iterator[Scalar]:
        return (value for _, value in self._seen)

    def __contains__(self, value: Scalar) -> bool:
        return (isinstance(value, bool), value) in self._seen

    def add_from(self, arguments: dict[str, Any]) -> None:
        if self._argument not in arguments:
            self._leave_free("a call left it out, which no constraint admits")
        elif (value := arguments[self._argument]) == []:
            self._leave_free("a call gave an empty list, which no constraint admits")
        else:
            for item in value if isinstance(value, list) else [value]:
                self.add(item)

    def add(self, value: Any) -> None:
        if self._why_free:
            return
        if isinstance(value, str) and len(value) > LONGEST_VALUE:
            self._leave_free(f"a value had more than {LONGEST_VALUE} characters")
            return
        try:
            self._seen[isinstance(value, bool), scalar(value)] = None
        except ScopeError:
            self._leave_free("it holds objects or nested lists, which no constraint admits")

    def _leave_free(self, why: str) -> None:
        self._why_free, self._seen = self._why_free or why, {}

    def pin(self) -> Constraint | str:
        """A constraint that admits every value, or else why there is none."""
        if self._why_free:
            return self._why_free
        if self._is_prose():
            return "its values are free text"
        for constraint in self._candidates():
            if all(admits(constraint, value, self._kind) for value in self):
                return fit(constraint, self._kind)
        if len(self) > MOST_VALUES:
            return f"it had more than {MOST_VALUES} values: bound it with a relation, or with Known"
        return "no constraint admits all of its values"

    def _is_prose(self) -> bool:
        """All of them, so that one odd value can't set a target free."""
        return not self._is_target and all(
            isinstance(value, str) and len(value.split()) >= FEWEST_WORDS_OF_PROSE for value in self
        )

    def _candidates(self) -> Iterator[Constraint]:
        values = list(self)
        if self._is_amount or (self._kind in ("date", "datetime") and not self._is_target):
            points = [found for value in values if (found := point(value))]
            if len({found.axis for found in points}) == 1:
                yield Range(min(points).spell(), max(points).spell())
        if self._kind == "string" and len(values) > MOST_PATHS and (folder := _common_folder(values)):
            yield folder
        if len(values) <= MOST_VALUES:
            yield OneOf(values)


def _common_folder(values: list[Scalar]) -> Under | None:
    levels = zip(*(str(value).split("/") for value in values), strict=False)
    folder = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    try:
        return Under(folder) if folder.strip("/") else None
    except ScopeError:
        return None


def example_of(constraint: Constraint) -> Scalar:
    if isinstance(constraint, OneOf):
        return constraint.one_of[0]
    if isinstance(constraint, Under):
        return constraint.under
    return constraint.max if constraint.min is None else constraint.min
