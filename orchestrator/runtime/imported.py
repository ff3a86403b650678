"""A caller's `history=` as messages that every model can be sent."""

from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from counterfoil.agents.files import File
from counterfoil.agents.messages import Message
from counterfoil.agents.problems import explain
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.events import RunRequested
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.runtime.prompts import take_files

Imported = Iterable[object]
"""Each a `Message`, a dict of its fields, or an entry of a transcript."""

MAX_FILE_BYTES = 50_000_000
"""Of all the files in a history, which are stored in one commit with its run's request."""
OPENING = Message(role="user", content="(The conversation begins.)", correction=True)
"""Put before a greeting, since some providers want the user to speak first. No transcript shows it."""
FORM = 'Give a list such as [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'


def read_imported(given: Imported, max_bytes: int) -> tuple[Message, ...]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise BadRequest(f"history= takes messages. {FORM}")
    messages: list[Message] = []
    unanswered: dict[str | None, str] = {}
    """The latest calls that have no result yet: by the caller's id, ours."""
    asked: list[str | None] = []
    size_bytes = 0
    for number, item in enumerate(given, 1):
        message = _as_message(item, number)
        if message.role == "tool" and message.call_id not in unanswered:
            raise BadRequest(f"Message {number} of the history answers no call just before it. Leave it out.")
        if message.role != "tool" and unanswered:
            break
        calls = []
        for position, call in enumerate(message.calls if message.role == "assistant" else (), 1):
            if call.id in unanswered:
                raise BadRequest(f"Message {number} of the history has two calls with one id. Rename one.")
            unanswered[call.id] = f"h{number}-{position}"
            calls.append(call.model_copy(update={"id": unanswered[call.id]}))
        answers = unanswered.pop(message.call_id) if message.role == "tool" else None
        # Reasoning and a provider's own data are good only in the conversation that they came from.
        messages.append(
            Message(
                role=message.role,
                content=message.content,
                calls=tuple(calls),
                call_id=answers,
                files=message.files,
            )
        )
        if calls:
            asked = [call.id for call in calls]
        elif answers and not unanswered:  # a turn's results go in the order of its calls, as our own do
            results = {result.call_id: result for result in messages[-len(asked) :]}
            messages[-len(asked) :] = [results[id] for id in asked]
        texts = [message.role, message.content, *(call.name + call.arguments for call in calls)]
        size_bytes += sum(len(text.encode(errors="replace")) for text in texts)
        if size_bytes > max_bytes:
            raise BadRequest(
                f"The history may take at most {max_bytes} bytes (Limits.max_history_bytes). Give its end."
            )
    if unanswered:
        raise BadRequest(
            f"The call {next(iter(unanswered))!r} in the history has no result right after it. "
            'Add a message with role="tool" and that call_id, or leave the call out.'
        )
    return (OPENING, *messages) if messages and messages[0].role == "assistant" else tuple(messages)


def _as_message(item: object, number: int) -> Message:
    if isinstance(item, Message):
        return item
    if hasattr(item, "role") and hasattr(item, "text"):
        item = {"role": item.role, "content": item.text, "files": getattr(item, "files", ())}
    if isinstance(item, Mapping) and item.get("role") in ("system", "developer"):
        raise BadRequest(f"Message {number} of the history is an instruction. Move it to the agent's own.")
    try:
        return Message.model_validate(item)
    except ValidationError as error:
        raise BadRequest(f"Message {number} of the history can't be read. {explain(error)} {FORM}") from None


async def take_history_files(request: RunRequested, limits: Limits) -> tuple[RunRequested, tuple[File, ...]]:
    """The request with the files of its earlier messages ready to be stored, and those files."""
    progress = request.fork.progress if request.fork else ()
    messages = [*request.history, *progress]
    if not any(message.files for message in messages):
        return request, ()
    if sum(file.size for message in messages for file in message.files) > MAX_FILE_BYTES:
        raise BadRequest(f"A history's files may take at most {MAX_FILE_BYTES:,} bytes. Leave some out.")
    held = [each.model_copy(update={"files": await take_files(each.files, limits)}) for each in messages]
    count = len(request.history)
    fork = request.fork and request.fork.model_copy(update={"progress": tuple(held[count:])})
    request = request.model_copy(update={"history": tuple(held[:count]), "fork": fork})
    return request, tuple(file for message in held for file in message.files)
