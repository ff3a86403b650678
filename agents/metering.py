"""Measuring a model's reply while it arrives: to stop one that is too large, and to charge a broken one."""

import json
import math
from contextvars import ContextVar
from dataclasses import dataclass

from counterfoil.agents.files import is_text
from counterfoil.agents.messages import ModelError, ModelReply, ModelRequest, Usage

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE_OR_PDF = 1_500


@dataclass(slots=True)
class Meter:
    max_bytes: int | None = None
    received_bytes: int = 0
    sent: bool = False
    """One of our adapters has sent the request, and counts what comes back."""
    answering: bool = False
    """The reply has begun, even if all of it so far is hidden reasoning."""

    def add(self, *pieces: str) -> None:
        """Raises ModelError once the reply is too large."""
        self.answering = True
        for piece in pieces:
            if self.max_bytes is not None and len(piece) > self.max_bytes:
                self.received_bytes += self.max_bytes
                raise self.too_large()  # before encoding, which would copy it
            self.received_bytes += len(piece.encode(errors="replace"))
            if self.max_bytes is not None and self.received_bytes > self.max_bytes:
                raise self.too_large()

    def add_reply(self, reply: ModelReply) -> None:
        self.add(reply.text, reply.reasoning)
        for call in reply.calls:
            self.add(call.name, call.arguments, call.id or "")
        if reply.provider_data:
            self.add(json.dumps(reply.provider_data, ensure_ascii=False, default=str, skipkeys=True))

    def too_large(self) -> ModelError:
        return ModelError(
            f"The reply is larger than {self.max_bytes:,} bytes (Limits.max_reply_bytes). "
            "Raise that limit, or set the model's own limit on output tokens."
        )

    def estimate(self, request: ModelRequest) -> Usage:
        """For when a provider reports no usage, which must not get around a grant's `max_tokens`."""
        file_tokens = sum(
            file.size // _BYTES_PER_TOKEN if is_text(file) else _TOKENS_PER_IMAGE_OR_PDF
            for message in request.messages
            for file in message.files
        )
        return Usage(
            input_tokens=len(request.model_dump_json()) // _BYTES_PER_TOKEN + file_tokens,
            output_tokens=math.ceil(self.received_bytes / _BYTES_PER_TOKEN),
        )


current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)
"""Set by the orchestrator around `Model.reply`, so that it reaches an adapter inside a user's wrapper too."""
