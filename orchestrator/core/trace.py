"""Checks that are made in order until one refuses, and the record of how each went."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from counterfoil.relations import RelationTuple

T = TypeVar("T")


class Refusal(NamedTuple):
    reason: str
    """A stable code."""
    detail: str
    """For the operator."""
    hint: str = ""
    """What the model may be told."""
    hidden: Literal["tool", "agent"] | None = None
    """The model was not shown this, so it must hear the same as if it didn't exist."""


class Question(NamedTuple):
    """One check that the relation graph answered."""

    subject: str
    relation: str
    object: str
    params: Mapping[str, Any]
    extra_tuples: tuple[RelationTuple, ...]


Rule = Sequence[tuple[str, Callable[[T], Refusal | None]]]
"""Each check's name, and the function that makes it."""


class Trace(NamedTuple):
    rule: Rule[Any]
    passed: int
    """How many of its checks passed. A refusal is the next one's, and the rest were not reached."""
    refusal: Refusal | None
    questions: list[Question]

    @property
    def names(self) -> list[str]:
        """Of all the checks of the rule."""
        return [name for name, _ in self.rule]


def apply(
    rule: Rule[T], case: T, questions: list[Question], start: int = 0, stop: int | None = None
) -> Trace:
    """Make the checks from `start` up to `stop`. Those before `start` have passed already."""
    passed = start
    for _, check in rule[start:stop]:
        if refusal := check(case):
            return Trace(rule, passed, refusal, questions)
        passed += 1
    return Trace(rule, passed, None, questions)
