"""What passes between the orchestrator and a model."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import BaseModel, ConfigDict

from counterfoil.agents.files import LoggedFile


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ToolCall(Frozen):
    """A model's request for a call. `arguments` is its raw text, which may not be JSON."""

    name: str
    arguments: str = "{}"
    id: str | None = None


class CallMade(Frozen):
    """A call that a sub-agent really made, whatever its answer claims."""

    agent: str
    tool: str
    arguments: dict[str, Any]
    ok: bool


class Message(Frozen):
    """One turn of a conversation. Call ids here are Counterfoil's own, unique in the conversation."""

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    """On an assistant's message."""
    reasoning: str = ""
    provider_data: dict[str, Any] | None = None
    """On an assistant's message: what its provider needs back unchanged."""
    call_id: str | None = None
    """On a tool's message: the call that it answers."""
    calls_made: tuple[CallMade, ...] = ()
    """On a delegation's result: the calls of the sub-agent and its own sub-agents."""
    correction: bool = False
    """On a user message: it is not a new prompt. It asks for a better answer, or is a summary."""
    keeps: int | None = None
    """On a summary: how many of the messages before it are still sent. It stands for the rest."""
    files: tuple[LoggedFile, ...] = ()
    """On a user's or a tool's message. They follow its content."""


class ToolDefinition(Frozen):
    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Frozen):
    instructions: str
    messages: tuple[Message, ...]
    tools: tuple[ToolDefinition, ...]
    turn: int
    """How many replies this agent has given, the session's earlier runs included."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema of the final answer, if the agent has an output type."""
    conversation: str = ""
    """Names this agent in this run, and no other."""
    summarizing: bool = False
    """It asks for a summary of older messages, and is not one of the agent's turns."""


class Usage(Frozen):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's cache."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that went on reasoning."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )


class ModelReply(Frozen):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    usage: Usage = Usage()
    stop: Literal["done", "length", "refusal"] = "done"
    """Calls in a reply that stopped at the length limit, or in a refusal, are never run."""
    provider_data: dict[str, Any] | None = None
    model: str | None = None
    """The name of the model that answered, as its provider gives it."""


class ModelError(Exception):
    """A model could not answer. If `retryable`, it is asked again, no sooner than `retry_after` seconds.

    `usage` is what the attempt spent, or an estimate of it. `too_long` says that the request doesn't fit
    the model's context, and `file_refused` that the model can't take one of the request's files.
    """

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        usage: Usage | None = None,
        too_long: bool = False,
        file_refused: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.usage = usage
        self.too_long = too_long
        self.file_refused = file_refused


Emit = Callable[[Literal["text", "reasoning"], str], None]


@runtime_checkable
class Model(Protocol):
    """All that a model adapter has to be."""

    async def reply(self, request: ModelRequest, emit: Emit | None) -> ModelReply:
        """Answer once, without retrying. `emit` takes pieces as they arrive; it is None if nobody listens."""
        ...


def is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.correction


def count_replies(messages: Iterable[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)
