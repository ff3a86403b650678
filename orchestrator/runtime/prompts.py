"""A caller's prompt as the text that a model is sent, and the parts of it that are the user's own."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from counterfoil.agents.calls import to_text
from counterfoil.agents.targets import Quoted
from counterfoil.orchestrator.errors import BadRequest

Part = str | BaseModel | Quoted
Prompt = Part | Sequence[Part]


class PromptText(NamedTuple):
    text: str
    own_words: tuple[str, ...] | None
    """None if all of it is."""


def read_prompt(prompt: Prompt) -> PromptText:
    parts = prompt if isinstance(prompt, list | tuple) else [prompt]
    texts = [_text_of(part) for part in parts]
    own = tuple(text for part, text in zip(parts, texts, strict=True) if not isinstance(part, Quoted))
    return PromptText("\n\n".join(texts), None if len(own) == len(parts) else own)


def _text_of(part: object) -> str:
    if isinstance(part, BaseModel):
        try:
            return to_text(part)
        except ValueError as error:
            raise BadRequest(f"The prompt can't be sent as JSON: {error}") from None
    text = part.text if isinstance(part, Quoted) else part
    if not isinstance(text, str):
        raise BadRequest("A prompt is text or a pydantic model, or a list of those and of Quoted(text).")
    return text
