"""Which of a conversation's files go with a request to a model."""

import json

from counterfoil.agents.files import described
from counterfoil.agents.messages import ModelRequest
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.log.files import Files

LEFT_OUT = "These files are no longer attached"


def attach(request: ModelRequest, files: Files, limits: Limits, start: int = 0) -> ModelRequest:
    """The request with its newest files readable, as many as the limits allow, and a note for the others.

    Messages before position `start` keep none. So a request's size is bounded, however long the session.
    """
    positions = [position for position, message in enumerate(request.messages) if message.files]
    if not positions:
        return request
    messages, count, size_bytes = list(request.messages), 0, 0
    for position in reversed(positions):
        message = messages[position]
        count += len(message.files)
        size_bytes += sum(file.size for file in message.files)
        if position >= start and count <= limits.max_files and size_bytes <= limits.max_file_bytes:
            messages[position] = message.model_copy(update={"files": files.readable(message.files)})
        else:
            listed = json.dumps([described(file) for file in message.files], ensure_ascii=False)
            content = f"{message.content}\n\n[{LEFT_OUT}: {listed}]".lstrip()
            messages[position] = message.model_copy(update={"files": (), "content": content})
    return request.model_copy(update={"messages": tuple(messages)})
