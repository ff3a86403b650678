"""Between the protocol's messages and ours: what a client sends, and what it is shown."""

import base64
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeVar

from ag_ui import core as ag
from pydantic import TypeAdapter, ValidationError

from counterfoil.agents import File
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.conversations import Said

T = TypeVar("T")
Content = str | list[ag.ContentPart]

OUR_MESSAGE = "counterfoil/"
"""Begins the id of each message that we send, so that none is taken for a new one when it comes back."""
OUR_RUN = "chat-"
PICTURES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})


def checked(shape: TypeAdapter[T], given: Any, what: str) -> T:
    """Bytes are read as JSON."""
    try:
        return shape.validate_json(given) if isinstance(given, bytes) else shape.validate_python(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the top"
        raise BadRequest(f"This is not {what}. At {place:.200}: {first['msg']:.200}.") from None


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text for part in content if isinstance(part, ag.TextPart))


def prompt_of(content: Content, kept: Mapping[str, File]) -> list[str | File]:
    """`kept` has the files that may be named by their URL, and not sent again."""
    text, parts = text_of(content), [] if isinstance(content, str) else content
    files = [_file(part.source, part.metadata, kept) for part in parts if not isinstance(part, ag.TextPart)]
    if not text.strip() and not files:
        raise BadRequest("The message is empty. Send text or a file.")
    return [text, *files]


def _file(source: ag.PartSource, metadata: Any, kept: Mapping[str, File]) -> File:
    if not isinstance(source, ag.DataSource):
        if source.value in kept:
            return kept[source.value]
        raise BadRequest('This service fetches nothing. Send the file itself, in a source of type "data".')
    try:
        data = base64.b64decode(source.value, validate=True)
    except ValueError:
        raise BadRequest("A file's value must be base64, with no line breaks and no data: prefix.") from None
    try:
        return File(data, source.mime_type, metadata.get("filename") if isinstance(metadata, dict) else None)
    except (TypeError, ValueError) as error:
        raise BadRequest(str(error)) from None


def file_url(endpoint: str, run_id: str, file: File) -> str:
    return f"{endpoint}/files/{run_id}/{file.sha256}"


def prompt_id(run_id: str) -> str:
    return f"{OUR_MESSAGE}{run_id}/prompt"


def shown(transcript: Sequence[Said], endpoint: str) -> list[ag.Message]:
    return [
        _message(said, number, endpoint)
        for _, of_run in groupby(transcript, lambda said: said.run_id)
        for number, said in enumerate(of_run)
    ]


def _message(said: Said, number: int, endpoint: str) -> ag.Message:
    # A run that the host began may have a context that only the host can vouch for, so it is not forked here.
    editable = number == 0 and said.run_id.startswith(OUR_RUN)
    id = prompt_id(said.run_id) if editable else f"{OUR_MESSAGE}{said.run_id}/{number}"
    metadata = {"run": said.run_id, "status": said.status, "at": said.at.isoformat(), "editable": editable}
    if said.role == "assistant":
        return ag.AssistantMessage(id=id, content=said.text, metadata=metadata)
    parts: list[ag.ContentPart] = [ag.TextPart(text=said.text)]
    for file in said.files:
        source = ag.UrlSource(value=file_url(endpoint, said.run_id, file), mime_type=file.media_type)
        part = ag.ImagePart if file.media_type in PICTURES else ag.DocumentPart
        parts.append(part(source=source, metadata={"filename": file.name, "size": file.size}))
    return ag.UserMessage(id=id, content=parts if said.files else said.text, metadata=metadata)
