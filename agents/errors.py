"""The programmer's mistakes, and the failures that a model is meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class DefinitionError(ValueError):
    """A tool or an agent is declared in a way that can't be run safely."""


class ToolError(Exception):
    """A failure whose message and code go to the model. Any other exception is a plain 500 to it."""

    def __init__(self, message: str, code: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class NotConnected(ToolError):
    """The service behind a tool is absent from this deployment."""

    def __init__(self, message: str = "This tool's service is not connected.") -> None:
        super().__init__(message, 501)


class Refuse(Exception):
    """Raised by one of an agent's `checks`: the agent stops, with this reason."""


class SendBack(Exception):
    """Raised by one of an agent's `checks`: the model is told this, and answers again."""


@contextmanager
def defining(subject: str) -> Iterator[None]:
    """Names the subject in any refusal from inside, so that the checks needn't each know it."""
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"{subject}: {error}") from error.__cause__
