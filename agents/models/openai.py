"""OpenAI's Chat Completions API, which most other providers and local servers also speak."""

import json
from collections.abc import AsyncIterable
from typing import Any, Literal

from counterfoil.agents.messages import Emit, ModelReply, ModelRequest, ToolCall, Usage
from counterfoil.agents.models.adapter import Adapter, Json, plain
from counterfoil.agents.models.history import Turn, instructions, turns

# DeepSeek, DashScope and llama.cpp use the first name; vLLM and Ollama the second.
_REASONING = ("reasoning_content", "reasoning")
# Gemini's thought signatures, on a message or on a call.
_EXTRA = "extra_content"
_BROKEN_OFF = (None, "", "error", "abort", "insufficient_system_resource")
_STOPS: dict[str, Literal["length", "refusal"]] = {"length": "length", "content_filter": "refusal"}


class OpenAIModel(Adapter):
    """A model behind the `openai` SDK: OpenAI's own, or any compatible server at `base_url`."""

    provider = "openai"
    _client_class = "AsyncOpenAI"

    async def _ask(self, client: Any, request: ModelRequest, emit: Emit | None) -> ModelReply:
        system = [{"role": "system", "content": text}] if (text := instructions(request)) else []
        body = self._options(request) | {
            "model": self.name,
            "messages": system + [_message(turn) for turn in turns(request, self._label)],
        }
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool.model_dump()} for tool in request.tools]
        if emit is None:
            answer = plain(await client.chat.completions.create(**body))
            if not answer.get("choices"):
                raise ValueError("the answer holds no reply; check base_url and the model's name")
            choice = answer["choices"][0]
            return self._reply(choice["message"], choice.get("finish_reason"), answer.get("usage"))
        body.setdefault("stream_options", {"include_usage": True})
        async with await client.chat.completions.create(**body, stream=True) as chunks:
            return self._reply(*await _gather(chunks, emit))

    def _reply(self, message: Json, finish: str | None, usage: Json | None) -> ModelReply:
        if finish in _BROKEN_OFF:
            raise self._unfinished(finish)
        calls, usage = message.get("tool_calls") or [], usage or {}
        field = next((name for name in _REASONING if message.get(name) is not None), None)
        extras = [call.get(_EXTRA) for call in calls]
        kept = {
            "ids": [call.get("id") for call in calls],
            "reasoning_field": field,
            "extra": message.get(_EXTRA),
            "call_extras": extras if any(extras) else None,
        }
        kept = {name: value for name, value in kept.items() if value}
        return ModelReply(
            text=message.get("content") or message.get("refusal") or "",
            calls=tuple(map(_call, calls)),
            reasoning=message[field] if field else "",
            usage=Usage(
                input_tokens=usage.get("prompt_tokens") or 0,
                output_tokens=usage.get("completion_tokens") or 0,
            ),
            stop="refusal" if message.get("refusal") else _STOPS.get(finish or "", "done"),
            provider_data={"model": self._label, **kept} if kept else None,
        )


def _message(turn: Turn) -> Json:
    message, kept = turn.message, turn.kept
    sent: Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        sent["tool_call_id"] = turn.answers
    if turn.calls:
        sent["content"] = message.content or None
        sent["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
        for call, extra in zip(sent["tool_calls"], kept.get("call_extras", ()), strict=False):
            if extra:
                call[_EXTRA] = extra
    if field := kept.get("reasoning_field"):
        sent[field] = message.reasoning
    if extra := kept.get("extra"):
        sent[_EXTRA] = extra
    return sent


def _call(call: Json) -> ToolCall:
    function = call.get("function") or {}
    return ToolCall(
        name=function.get("name") or "", arguments=_text(function.get("arguments")), id=call.get("id")
    )


def _text(arguments: Any) -> str:
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


async def _gather(chunks: AsyncIterable[Any], emit: Emit) -> tuple[Json, str | None, Json | None]:
    """The message, the finish reason and the usage, as a reply that was not streamed has them."""
    texts: dict[str, list[str]] = {}
    message: Json = {}
    calls = _Calls()
    finish = usage = None
    async for streamed in chunks:
        chunk = plain(streamed)
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            for name in (*_REASONING, "content", "refusal"):
                if delta.get(name) is not None:
                    texts.setdefault(name, []).append(delta[name])
            if piece := next(filter(None, map(delta.get, _REASONING)), None):
                emit("reasoning", piece)
            if piece := delta.get("content") or delta.get("refusal"):
                emit("text", piece)
            if delta.get(_EXTRA):
                message[_EXTRA] = delta[_EXTRA]
            for part in delta.get("tool_calls") or ():
                calls.add(part)
    message |= {name: "".join(pieces) for name, pieces in texts.items()}
    return message | {"tool_calls": calls.whole()}, finish, usage


class _Calls:
    """Calls from their pieces. Gemini sends no index, and some servers give every call the index 0."""

    def __init__(self) -> None:
        self._calls: list[Json] = []
        self._open: dict[int | None, Json] = {}

    def add(self, part: Json) -> None:
        index, function = part.get("index"), part.get("function") or {}
        call = self._open.get(index)
        is_another = index is None or part.get("id") not in (None, "", call and call["id"])
        if call is None or (function.get("name") and call["name"] and is_another):
            call = self._open[index] = {"id": None, "name": "", "pieces": [], _EXTRA: None}
            self._calls.append(call)
        for name, value in (
            ("id", part.get("id")),
            ("name", function.get("name")),
            (_EXTRA, part.get(_EXTRA)),
        ):
            call[name] = call[name] or value
        call["pieces"].append(_text(function.get("arguments")))

    def whole(self) -> list[Json]:
        return [
            call | {"function": {"name": call["name"], "arguments": "".join(call["pieces"])}}
            for call in self._calls
        ]
