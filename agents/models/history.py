"""History as providers accept it. The log keeps what a model really wrote."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from counterfoil.agents.access import NAME
from counterfoil.agents.messages import Message, ModelRequest, ToolCall
from counterfoil.agents.models.parts import Encoding, Part, parts_of

# Not a tidied spelling: that could be a real tool's name, beside a result that says it doesn't exist.
_INVALID_NAME = "invalid_tool_name"
# Another server with a model of the same name has its own rules for ids, and its own encryption keys.
_FOR_ONE_HOST = ("ids", "items")


@dataclass(frozen=True, slots=True)
class Turn:
    message: Message
    calls: tuple[ToolCall, ...]
    """Each with a valid name, a JSON object for arguments, and an id that no other call has."""
    answers: str | None
    """On a tool's message: the id that its call was given."""
    kept: dict[str, Any]
    """What this same model asked to have back. Another's would be refused."""
    attached: tuple[Part, ...]
    """What its files come to."""

    @property
    def parts(self) -> tuple[Part, ...]:
        """Its text, unless that is blank, and its files."""
        text = self.message.content
        return (text, *self.attached) if text.strip() else self.attached


def instructions(request: ModelRequest) -> str:
    """The schema always goes in as text, since a server may refuse or ignore structured output."""
    if request.output_schema is None:
        return request.instructions.strip()
    schema = json.dumps(request.output_schema, ensure_ascii=False)
    rule = f"Give your final answer as JSON that fits this JSON Schema, with no other text:\n{schema}"
    return f"{request.instructions}\n\n{rule}".strip()


async def turns(request: ModelRequest, model: str, encoding: Encoding, host: str = "") -> list[Turn]:
    found = []
    used: set[str] = set()
    renamed: dict[str | None, str] = {}
    for message in request.messages:
        if message.role == "assistant" and not message.calls and not message.content.strip():
            continue
        data = message.provider_data or {}
        kept = data if data.get("model") == model else {}
        if kept.get("host", host) != host:
            kept = {name: value for name, value in kept.items() if name not in _FOR_ONE_HOST}
        if kept.get("think_tags") and message.calls:  # such a model expects them back between its calls
            content = f"<think>{message.reasoning}</think>{message.content}"
            message = message.model_copy(update={"content": content})
        # Some providers read their own ids, or sign them along with the reasoning.
        theirs = dict(enumerate(kept.get("ids", ())))
        calls = []
        for index, call in enumerate(message.calls):
            sent_id = theirs.get(index)
            while not sent_id or sent_id in used:
                sent_id = _portable_id(f"{call.id} {len(used)} {sent_id}")
            used.add(sent_id)
            renamed[call.id] = sent_id
            name = call.name if NAME.fullmatch(call.name) else _INVALID_NAME
            # Servers parse old arguments again, and would refuse every later request for one broken call.
            arguments = call.arguments if is_object(call.arguments) else "{}"
            calls.append(ToolCall(name=name, arguments=arguments, id=sent_id))
        answers = renamed.get(message.call_id, message.call_id)
        found.append(Turn(message, tuple(calls), answers, kept, await parts_of(message, model, encoding)))
    return found


def _portable_id(seed: str) -> str:
    """Nine letters and digits: Mistral takes no other form, and every other provider takes this one."""
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def is_object(arguments: str) -> bool:
    try:
        value = from_json(arguments)
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError):
        return False
    return isinstance(value, dict)
