"""A generator in the place of a model. It keeps no state that the history doesn't hold."""

import inspect
import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from counterfoil.agents.annotations import shared
from counterfoil.agents.calls import to_text
from counterfoil.agents.errors import DefinitionError, defining
from counterfoil.agents.messages import (
    CallMade,
    Emit,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    ToolCall,
    is_prompt,
)
from counterfoil.agents.problems import explain
from counterfoil.agents.schemas import adapter_for
from counterfoil.agents.signatures import resolve

T = TypeVar("T")

MAX_LIVE = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class CallResult:
    """How a workflow's call or delegation ended."""

    ok: bool
    value: Any = None
    """The result as JSON data, if `ok`."""
    code: int | None = None
    message: str = ""
    calls: tuple[CallMade, ...] = ()
    """For a delegation: the calls that were really made under it."""
    edited_arguments: dict[str, Any] | None = None
    """The arguments that took the place of the workflow's own, if an approver changed them."""

    def parse(self, cls: type[T]) -> T:
        """The value as that type. Raises ValueError if the call failed."""
        if not self.ok:
            raise ValueError(f"The call failed with {self.code}, so it has no value: {self.message}")
        adapter: TypeAdapter[T] = shared(adapter_for, cls)
        return adapter.validate_json(json.dumps(self.value), by_alias=False, by_name=True)


@dataclass(slots=True)
class _Progress:
    steps: Generator[Any, Any, Any]
    seen: tuple[Message, ...]
    """The history that `reply` answers."""
    reply: ModelReply
    single: bool = False


class Workflow:
    """A model whose replies come from `fn(prompt)`, a generator.

    It yields a call, a delegation or a list of them, is sent a `CallResult` or a list of them, and
    returns the answer. It may be run again from the start, so it must depend on those alone.
    """

    def __init__(self, fn: Callable[[Any], Generator[Any, Any, Any]]) -> None:
        self._fn = fn
        self._name = f"Workflow {getattr(fn, '__name__', repr(fn))!r}"
        self._live: dict[str, _Progress] = {}
        with defining(self._name):
            if not inspect.isgeneratorfunction(inspect.unwrap(fn)):
                raise DefinitionError("it must be a generator: a plain def that yields its calls")
            signature = inspect.signature(fn)
            try:
                (name,) = signature.bind("prompt").arguments
            except TypeError:
                raise DefinitionError("it must take one argument, the prompt") from None
            hint = resolve(fn, signature.parameters[name].annotation)
        self._prompt_type = hint if isinstance(hint, type) and issubclass(hint, BaseModel) else None

    async def reply(self, request: ModelRequest, emit: Emit | None = None) -> ModelReply:
        messages = request.messages
        progress = self._live.pop(request.conversation, None)
        if progress is None or not _continues(progress.seen, messages):
            progress = self._start(messages)
        for index in range(len(progress.seen), len(messages)):
            if messages[index].role == "assistant":
                self._follow(progress, messages, index)
        progress.seen = messages
        if progress.reply.calls:
            # Only a shortcut: without it, every step would run the generator from the start.
            self._live[request.conversation] = progress
            if len(self._live) > MAX_LIVE:
                del self._live[next(iter(self._live))]
        elif emit is not None and progress.reply.text:
            emit("text", progress.reply.text)
        return progress.reply

    def _start(self, messages: tuple[Message, ...]) -> _Progress:
        start = max(index for index, message in enumerate(messages) if is_prompt(message))
        prompt: str | BaseModel = messages[start].content
        if self._prompt_type is not None:
            try:
                prompt = self._prompt_type.model_validate_json(messages[start].content, by_name=True)
            except ValidationError as error:
                raise ModelError(
                    f"{self._name} takes {self._prompt_type.__name__} as JSON. {explain(error)}"
                ) from error
        progress = _Progress(self._fn(prompt), messages[: start + 1], ModelReply())
        self._advance(progress, None)
        return progress

    def _follow(self, progress: _Progress, messages: tuple[Message, ...], index: int) -> None:
        recorded, asked = messages[index].calls, progress.reply.calls
        if len(recorded) != len(asked) or not all(map(_same, recorded, asked)):
            raise ModelError(
                f"{self._name} took another path on resume: the history holds {_show(recorded)}, and it now "
                f"gives {_show(asked)}. It must depend only on its prompt and its results, so get the time, "
                "random values and data through tools, and let its runs end before changing its steps."
            )
        if asked:
            results = [_result(message) for message in messages[index + 1 : index + 1 + len(asked)]]
            self._advance(progress, results[0] if progress.single else results)

    def _advance(self, progress: _Progress, sent: CallResult | list[CallResult] | None) -> None:
        try:
            step = progress.steps.send(sent)
            while isinstance(step, list | tuple) and not step:
                step = progress.steps.send([])
        except StopIteration as stop:
            answer = "" if stop.value is None else stop.value
            progress.reply = ModelReply(text=answer if isinstance(answer, str) else to_text(answer))
            return
        progress.single = not isinstance(step, list | tuple)
        calls = (step,) if progress.single else tuple(step)
        for item in calls:
            if not isinstance(item, ToolCall):
                raise ModelError(
                    f"{self._name} yielded a {type(item).__name__}. Yield call(...), delegate(...) or a "
                    "list of them, and return the answer."
                )
        progress.reply = ModelReply(calls=calls)


def _continues(seen: tuple[Message, ...], messages: tuple[Message, ...]) -> bool:
    # The name alone isn't trusted: two stores can each hold a run with the same id.
    return messages[: len(seen)] == seen and not any(map(is_prompt, messages[len(seen) :]))


def _same(recorded: ToolCall, asked: ToolCall) -> bool:
    if recorded.name != asked.name:
        return False
    try:
        return recorded.arguments == asked.arguments or bool(
            json.loads(recorded.arguments) == json.loads(asked.arguments)
        )
    except ValueError:
        return False


def _show(calls: Sequence[ToolCall]) -> str:
    return ", ".join(f"{call.name}({call.arguments[:200]})" for call in calls) or "its final answer"


def _result(message: Message) -> CallResult:
    envelope = json.loads(message.content)
    return CallResult(
        ok=envelope["status"] == "SUCCESS",
        value=envelope.get("result"),
        code=envelope.get("code"),
        message=envelope.get("message", ""),
        calls=message.calls_made,
        edited_arguments=envelope.get("edited_arguments"),
    )
