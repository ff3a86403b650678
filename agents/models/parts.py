"""A message with files as the parts that every provider takes: text, images and PDFs."""

import json
from functools import partial
from typing import Literal, NamedTuple

from counterfoil.agents.files import File, as_base64, described, is_text
from counterfoil.agents.messages import Message, ModelError
from counterfoil.agents.threads import in_thread_if_large

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"

Encoding = Literal["data_url", "base64", "bytes"]


class Media(NamedTuple):
    """An image or a PDF."""

    file: File
    data: str | bytes

    @property
    def is_image(self) -> bool:
        return self.file.media_type in _IMAGES

    @property
    def pdf_name(self) -> str:
        """OpenAI needs a name, and goes by its ending."""
        name = self.file.name or "document"
        return name if name.endswith(".pdf") else f"{name}.pdf"


Part = str | Media


async def parts_of(message: Message, model: str, encoding: Encoding) -> tuple[Part, ...]:
    """What follows the message's own text: for each file a line that describes it, and then its content."""
    parts: list[Part] = []
    for file in message.files:
        label = f"File {json.dumps(described(file), ensure_ascii=False)}"
        try:
            parts += [f"{label}:", await _content(file, encoding)]
        except _Unfit as why:
            if message.role == "user":
                raise ModelError(f"{model} can't take this file: {why}. {label}", file_refused=True) from None
            # The tool has had its effect, and its file may be meant for the user. So the run goes on.
            parts.append(f"{label} can't be shown to you: {why}.")
    return tuple(parts)


class _Unfit(Exception):
    pass


async def _content(file: File, encoding: Encoding) -> Part:
    if not is_text(file) and file.media_type not in (*_IMAGES, _PDF):
        raise _Unfit("only PNG, JPEG, GIF, WebP, PDF and text are sent to a model")
    if not file.size:
        raise _Unfit("it is empty")
    data = await file.read()
    if is_text(file):
        try:
            text = await in_thread_if_large(file.size, partial(data.decode, "utf-8-sig"))
        except UnicodeDecodeError:
            raise _Unfit("its text is not saved as UTF-8") from None
        return text if text.strip() else "(empty)"
    if encoding == "bytes":
        return Media(file, data)
    start = f"data:{file.media_type};base64," if encoding == "data_url" else ""
    return Media(file, await as_base64(data, start))
