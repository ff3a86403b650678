"""Which of a conversation's files go with a request to a model."""

import json
from collections.abc import Sequence

from counterfoil.agents.files import described
from counterfoil.agents.messages import Message, ModelRequest
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.log.files import Files

LEFT_OUT = "These files are no longer attached"


def attached_from(messages: Sequence[Message], limits: Limits) -> int:
    """The first position from which all files fit the limits. So a long session's requests stay bounded."""
    count = size_bytes = 0
    for position in reversed(range(len(messages))):
        count += len(files := messages[position].files)
        size_bytes += sum(file.size for file in files)
        if count > limits.max_files or size_bytes > limits.max_file_bytes:
            return position + 1
    return 0


def attach(request: ModelRequest, files: Files, limits: Limits, start: int = 0) -> ModelRequest:
    """The request with its newest files readable, as many as the limits allow, and a note for the others.

    Messages before position `start` keep none.
    """
    positions = [position for position, message in enumerate(request.messages) if message.files]
    if not positions:
        return request
    messages, start = list(request.messages), max(start, attached_from(request.messages, limits))
    for position in positions:
        message = messages[position]
        if position >= start:
            messages[position] = message.model_copy(update={"files": files.readable(message.files)})
        else:
            listed = json.dumps([described(file) for file in message.files], ensure_ascii=False)
            content = f"{message.content}\n\n[{LEFT_OUT}: {listed}]".lstrip()
            messages[position] = message.model_copy(update={"files": (), "content": content})
    return request.model_copy(update={"messages": tuple(messages)})
