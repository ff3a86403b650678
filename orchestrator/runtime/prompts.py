"""A caller's prompt as the text and the files that a model is sent, and the words that are the user's own."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from counterfoil.agents.calls import to_text
from counterfoil.agents.files import File, NoContent, in_memory
from counterfoil.agents.targets import Quoted
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.limits import Limits

Part = str | BaseModel | Quoted | File
Prompt = Part | Sequence[Part]


class PromptText(NamedTuple):
    text: str
    own_words: tuple[str, ...] | None
    """None if all of it is."""
    files: tuple[File, ...]


def read_prompt(prompt: Prompt) -> PromptText:
    given = prompt if isinstance(prompt, list | tuple) else [prompt]
    files = tuple(part for part in given if isinstance(part, File))
    parts = [part for part in given if not isinstance(part, File)]
    texts = [_text_of(part) for part in parts]
    own = tuple(text for part, text in zip(parts, texts, strict=True) if not isinstance(part, Quoted))
    return PromptText("\n\n".join(texts), None if len(own) == len(parts) else own, files)


async def take_files(files: Sequence[File], limits: Limits) -> tuple[File, ...]:
    """A prompt's files, ready to be stored. None is read or hashed unless all are within the limits."""
    if len(files) > limits.max_files:
        raise BadRequest(f"A prompt may have at most {limits.max_files} files (Limits.max_files).")
    if (size := sum(file.size for file in files)) > limits.max_file_bytes:
        raise BadRequest(
            f"A prompt's files may take at most {limits.max_file_bytes:,} bytes together "
            f"(Limits.max_file_bytes), and these take {size:,}."
        )
    try:
        return tuple([await in_memory(file) for file in files])
    except NoContent as error:
        raise BadRequest(str(error)) from None


def _text_of(part: object) -> str:
    if isinstance(part, BaseModel):
        try:
            return to_text(part)
        except ValueError as error:
            raise BadRequest(f"The prompt can't be sent as JSON: {error}") from None
    text = part.text if isinstance(part, Quoted) else part
    if not isinstance(text, str):
        raise BadRequest("A prompt is text or a pydantic model, or a list of those, Quoted(text) and File.")
    return text
