"""Every way in which the graph refuses."""

import reprlib
from collections.abc import Iterable
from typing import NamedTuple

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120
_BRIEF.maxlevel = 2


class RelationError(Exception):
    """A request was invalid or could not be answered. It never means "allowed"."""


class Problem(NamedTuple):
    file: str
    line: int  # 0 in a model as JSON, where the cause names the type or condition instead
    cause: str

    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        return f"{self.file or 'model'}{line}: {self.cause}"


class InvalidModel(RelationError):
    """A model was refused. `problems` holds the file, line and cause of each fault."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InvalidFile(RelationError):
    """A file of tuples, modules or tests could not be read."""


class InvalidTuple(RelationError):
    """A tuple is malformed, or the model doesn't allow it."""


class InvalidRequest(RelationError):
    """A question is malformed, or names a type, relation or revision that doesn't exist."""


class LoanRefused(RelationError):
    """The lender may not make this loan."""


class ConditionError(RelationError):
    """The answer depends on a condition that could not be evaluated."""


class MissingParameter(ConditionError):
    """The answer depends on a condition that lacks a parameter."""


class TooDeep(RelationError):
    """The answer depends on a chain of tuples that is longer than the limit."""


class TooManySteps(RelationError):
    """The question used up its step budget."""


def quoted(value: object) -> str:
    """Someone else's value, made short and harmless enough for a message."""
    return _BRIEF.repr(value)


def choices(names: Iterable[str]) -> str:
    known = sorted(names)
    return ", ".join(known[:20]) + (", …" if len(known) > 20 else "") or "none"
