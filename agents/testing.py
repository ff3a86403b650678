"""A model that follows a script, for tests and demonstrations."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

from pydantic import BaseModel

from counterfoil.agents.calls import to_text
from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest, ToolCall
from counterfoil.agents.tools import Tool

__all__ = ["ScriptedModel"]

SUMMARY = "The scripted summary."
"""What a list of turns gives when it is asked for one, since that takes no turn."""

Answer = str | ToolCall | Sequence[str | ToolCall] | ModelReply | BaseModel
Answerer = Callable[[ModelRequest], Answer | Awaitable[Answer]]


class ScriptedModel:
    """Gives `turns[request.turn]`, so one instance serves concurrent and resumed runs.

    A turn is final text, a call, a delegation, a list of those, a typed answer, a `ModelReply`, or a
    function of the request that returns one. `turns` may itself be such a function.
    """

    def __init__(self, turns: Sequence[Answer | Answerer] | Answerer, record: bool = True) -> None:
        if isinstance(turns, str | BaseModel):
            raise TypeError("ScriptedModel takes a list of turns. Put a single turn in brackets.")
        self._turns = turns if callable(turns) else tuple(turns)
        for turn in [self._turns] if callable(self._turns) else self._turns:
            if isinstance(turn, Tool):  # as a function of the request, it would be run with no check
                raise TypeError(f"A turn asks for a tool with call({turn.name!r}, ...), and is not the tool.")
        self._record = record
        self._used: set[int] = set()
        self.requests: list[ModelRequest] = []
        """Every request so far, unless `record` is false."""

    @property
    def unused(self) -> list[Answer | Answerer]:
        """The turns that no request has reached."""
        if callable(self._turns):
            return []
        return [turn for index, turn in enumerate(self._turns) if index not in self._used]

    async def reply(self, request: ModelRequest, emit: Emit | None = None) -> ModelReply:
        if self._record:
            self.requests.append(request)
        turn = self._pick(request)
        answer = turn(request) if callable(turn) else turn
        reply = _as_reply(await answer if inspect.isawaitable(answer) else answer)
        if emit is not None and reply.reasoning:
            emit("reasoning", reply.reasoning)
        if emit is not None and reply.text:
            emit("text", reply.text)
        return reply

    def _pick(self, request: ModelRequest) -> Answer | Answerer:
        if callable(self._turns):
            return self._turns
        if request.summarizing:
            return SUMMARY
        if request.turn >= len(self._turns):
            raise ModelError(
                f"The script has run out: turn {request.turn + 1} was asked for, and it has "
                f"{len(self._turns)}. Add a turn; the last is usually the final text."
            )
        self._used.add(request.turn)
        return self._turns[request.turn]


def _as_reply(answer: object) -> ModelReply:
    if isinstance(answer, ModelReply):
        return answer
    if isinstance(answer, ToolCall):
        return ModelReply(calls=(answer,))
    if isinstance(answer, BaseModel):
        return ModelReply(text=to_text(answer))
    parts = answer if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(part, str | ToolCall) for part in parts):
        raise ModelError(
            f"A scripted turn is text, call(...), delegate(...) or a list of those, not {answer!r}."
        )
    return ModelReply(
        text="".join(part for part in parts if isinstance(part, str)),
        calls=tuple(part for part in parts if isinstance(part, ToolCall)),
    )
