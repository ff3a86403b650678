"""A streamed Chat Completions reply, put together as a whole one would have come."""

from dataclasses import dataclass, field
from typing import Any

from counterfoil.agents.messages import Emit
from counterfoil.agents.metering import Meter
from counterfoil.agents.models.adapter import Json
from counterfoil.agents.models.history import is_object
from counterfoil.agents.models.sdk import Events, as_text

REASONING = ("reasoning_content", "reasoning")
"""DeepSeek, DashScope and llama.cpp use the first name; vLLM and Ollama the second."""
DETAILS = "reasoning_details"
"""OpenRouter's signed or encrypted reasoning."""
EXTRA = "extra_content"
"""Gemini's thought signatures, on a message or on a call."""

_DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary"}


def text_and_reasoning(message: Json) -> tuple[str, str]:
    """Of a message or a delta. Its content may be a list of parts, where Mistral puts reasoning too."""
    content = message.get("content")
    reasoning = next(filter(None, map(message.get, REASONING)), "")
    if isinstance(content, list) and not reasoning:
        reasoning = "".join(_text(part.get("thinking")) for part in content if isinstance(part, dict))
    return _text(content) or message.get("refusal") or "", reasoning


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content.get("text")) if content.get("type") in (None, "text", "output_text") else ""
    return content or ""


async def gather(chunks: Events, emit: Emit, meter: Meter) -> Json:
    answer: Json = {}
    choice: Json = {"finish_reason": None}
    message = _Message(emit, meter)
    async for chunk in chunks:
        answer |= {name: chunk[name] for name in ("usage", "model") if chunk.get(name)}
        for part in chunk.get("choices") or ():
            choice |= {name: part[name] for name in ("finish_reason", "error") if part.get(name)}
            message.add(part.get("delta") or {})
    return answer | {"choices": [choice | {"message": message.whole()}]}


@dataclass
class _Call:
    id: str | None = None
    name: str = ""
    extra: Any = None
    pieces: list[str] = field(default_factory=list)
    named_again: bool = False
    """Its name has come again since the last piece of its arguments."""


class _Message:
    def __init__(self, emit: Emit, meter: Meter) -> None:
        self._emit, self._meter = emit, meter
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._other: Json = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._calls: list[_Call] = []
        self._open: dict[int | None, _Call] = {}

    def add(self, delta: Json) -> None:
        text, reasoning = text_and_reasoning(delta)
        self._meter.add(text, reasoning)
        if reasoning:
            self._reasoning.append(reasoning)
            self._emit("reasoning", reasoning)
        if text:
            self._text.append(text)
            self._emit("text", text)
        for name in REASONING:
            if delta.get(name) or (delta.get(name) == "" and not self._reasoning):
                self._reasoning_field = name
                break
        self._other |= {name: delta[name] for name in (EXTRA, "refusal") if delta.get(name)}
        for detail in delta.get(DETAILS) or ():
            self._add_detail(detail)
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)

    def whole(self) -> Json:
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        message: Json = self._other | {"content": text, DETAILS: [], "tool_calls": []}
        if self._reasoning_field:
            message[self._reasoning_field] = reasoning
        else:
            message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        for detail, pieces in self._details:
            name = _DETAIL_TEXTS.get(detail.get("type", ""))
            message[DETAILS].append(detail | {name: "".join(pieces)} if name else detail)
        previous = None
        for call in self._calls:
            function = {"name": call.name, "arguments": "".join(call.pieces)}
            whole = {"id": call.id, "function": function}
            if whole != previous or not call.id:  # some servers end by sending the whole call again
                message["tool_calls"].append(whole | {EXTRA: call.extra})
            previous = whole
        return message

    def _add_detail(self, detail: Json) -> None:
        """A block's text comes in pieces, and its signature last. Only the whole block can go back."""
        name = _DETAIL_TEXTS.get(detail.get("type", ""))
        piece = (detail.get(name) or "") if name else ""
        last = self._details[-1][0] if self._details else {}
        continues = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if name and continues and not (piece and last.get("signature")):
            self._meter.add(piece)
            last |= {key: value for key, value in detail.items() if value}
            self._details[-1][1].append(piece)
        else:
            self._meter.add(as_text(detail))
            self._details.append((detail, [piece]))

    def _add_to_call(self, part: Json) -> None:
        index, function = part.get("index"), part.get("function") or {}
        name, piece = function.get("name") or "", as_text(function.get("arguments"))
        call = self._open.get(index)
        if call is None or _starts_another(call, part, name, piece):
            inherited = _Call(id=part.get("id") or call.id, name=call.name) if call and not name else _Call()
            call = self._open[index] = inherited
            self._calls.append(call)
            self._meter.add(name, part.get("id") or "", as_text(part.get(EXTRA)))
        self._meter.add(piece)
        call.id, call.extra = call.id or part.get("id"), call.extra or part.get(EXTRA)
        call.name = call.name or name
        if piece:
            call.pieces.append(piece)
        call.named_again = not piece and (call.named_again or bool(name and call.pieces))


def _starts_another(call: _Call, part: Json, name: str, piece: str) -> bool:
    """Gemini sends no index, and some servers give every call the same index, or the same id too."""
    has_other_id = part.get("id") not in (None, "", call.id)
    if name and call.name and (part.get("index") is None or has_other_id or name != call.name):
        return True
    # Other servers repeat the id and the name with every piece of one call.
    if not (name or call.named_again) or not piece.lstrip().startswith("{"):
        return False
    if not call.pieces or not call.pieces[-1].rstrip().endswith("}"):
        return False
    so_far = "".join(call.pieces)
    return so_far.strip() != "{}" and is_object(so_far)  # `{}` may be a placeholder, which must not run
