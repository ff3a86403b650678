"""Reasoning that a server leaves at the start of the text, as `<think>…</think>`."""

from typing import Literal

from counterfoil.agents.messages import Emit, ModelReply

_OPEN, _CLOSE = "<think>", "</think>"


def without_think_tags(reply: ModelReply, model: str, *, typed: bool) -> ModelReply:
    text = reply.text.lstrip()
    # Some chat templates write the opening tag themselves. Only before JSON is that beyond doubt.
    was_opened = typed and _CLOSE in text and not text.startswith(("{", "[", '"', "```"))
    if not text.startswith(_OPEN) and not was_opened:
        return reply
    reasoning, _, answer = text.removeprefix(_OPEN).partition(_CLOSE)
    return reply.model_copy(
        update={
            "text": answer.lstrip(),
            "reasoning": reply.reasoning + reasoning,
            "provider_data": {**(reply.provider_data or {}), "model": model, "think_tags": True},
        }
    )


class ThinkTags:
    """Does the same for a listener. A tag may arrive in pieces, so what could begin one is held back."""

    def __init__(self, listener: Emit) -> None:
        self._listener = listener
        self._place: Literal["before", "inside", "after", "answer"] = "before"
        self._held = ""

    def emit(self, kind: Literal["text", "reasoning"], piece: str) -> None:
        if kind == "reasoning" or self._place == "answer":
            self._listener(kind, piece)
            return
        self._held += piece
        if self._place == "before":
            start = self._held.lstrip()
            if start.startswith(_OPEN):
                self._place, self._held = "inside", start.removeprefix(_OPEN)
            elif not _OPEN.startswith(start) or len(self._held) > 100:
                self._place = "answer"
        if self._place == "inside":
            reasoning, closed, rest = self._held.partition(_CLOSE)
            if closed:
                self._place = "after"
            else:
                reasoning, rest = reasoning[: -len(_CLOSE)], reasoning[-len(_CLOSE) :]
            self._held = rest
            if reasoning:
                self._listener("reasoning", reasoning)
        if self._place == "after":
            self._held = self._held.lstrip()
            if self._held:
                self._place = "answer"
        if self._place == "answer":
            self.finish()

    def finish(self) -> None:
        held, self._held = self._held, ""
        if held:
            self._listener("reasoning" if self._place == "inside" else "text", held)
