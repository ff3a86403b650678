"""OpenAI's Chat Completions API, which most other providers and local servers also speak."""

from itertools import groupby
from typing import Any, Literal

from counterfoil.agents.messages import Emit, ModelReply, ModelRequest, ToolCall, Usage
from counterfoil.agents.metering import Meter
from counterfoil.agents.models.adapter import Json
from counterfoil.agents.models.chunks import DETAILS, EXTRA, REASONING, gather, text_and_reasoning
from counterfoil.agents.models.failures import ErrorInReply
from counterfoil.agents.models.history import Turn, instructions, is_object, turns
from counterfoil.agents.models.parts import Part
from counterfoil.agents.models.schemas import openai_format, tool_parameters
from counterfoil.agents.models.sdk import SdkAdapter, as_text, read_stream, read_whole

# Parts of a finish reason, in lower case. Gateways pass on their providers' own.
_BROKEN_OFF = ("error", "abort", "malformed", "insufficient_system_resource")
_STOPS: dict[str, Literal["length", "refusal"]] = {
    "length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
    "safety": "refusal",
    "sensitive": "refusal",
    "prohibited_content": "refusal",
    "recitation": "refusal",
    "refusal": "refusal",
}


class OpenAIModel(SdkAdapter):
    """A model behind Chat Completions: any compatible server at `base_url`, or OpenAI's older models."""

    provider = "openai"
    _client_class = "AsyncOpenAI"

    def _with_format(self, options: Json, schema: Json) -> Json | None:
        if "response_format" in options:
            return None
        output_format = {"type": "json_schema", "json_schema": openai_format(schema, self.name)}
        return options | {"response_format": output_format}

    async def _send(
        self, client: Any, request: ModelRequest, options: Json, emit: Emit | None, meter: Meter
    ) -> ModelReply:
        host = client.base_url.netloc.decode()
        system = [{"role": "system", "content": text}] if (text := instructions(request)) else []
        messages = system + _messages(await turns(request, self._label, "data_url", host))
        body = options | {"model": self.name, "messages": messages}
        if request.tools:
            functions = [
                tool.model_dump() | {"parameters": tool_parameters(tool.parameters, self.name)}
                for tool in request.tools
            ]
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        if emit is None:
            return self._reply(await read_whole(client.chat.completions, body, meter), host)
        body.setdefault("stream_options", {"include_usage": True})
        async with read_stream(client.chat.completions, body, meter) as chunks:
            answer = await gather(chunks, emit, meter)
        if not answer["choices"][0]["finish_reason"] and not chunks.ended_with_done:
            raise self._unfinished()
        return self._reply(answer, host)

    def _reply(self, answer: Json, host: str) -> ModelReply:
        if "choices" not in answer:
            raise ValueError("the answer holds no reply; check base_url and the model's name")
        choice = answer["choices"][0] if answer["choices"] else {}
        message, usage = choice.get("message") or {}, _usage(answer.get("usage") or {})
        if choice.get("error"):
            raise ErrorInReply(choice["error"], usage)
        finish = choice.get("finish_reason") or ""
        calls = tuple(map(_call, message.get("tool_calls") or ()))
        is_cut_off = not finish and not all(is_object(call.arguments) for call in calls)
        if is_cut_off or any(word in finish.lower() for word in _BROKEN_OFF):
            raise self._unfinished(finish, usage)
        text, reasoning = text_and_reasoning(message)
        stop = "refusal" if message.get("refusal") else _stop(finish)
        if stop == "done" and not calls and not text.strip():
            raise self._empty(f"finish_reason: {finish or 'none'}" if message else "no message", usage)
        kept = _to_send_back(message)
        return ModelReply(
            text=text,
            calls=calls,
            reasoning=reasoning,
            usage=usage,
            stop=stop,
            provider_data={"model": self._label, "host": host, **kept} if kept else None,
            model=answer.get("model") or None,
        )


def _stop(finish: str) -> Literal["done", "length", "refusal"]:
    return next((stop for word, stop in _STOPS.items() if word in finish.lower()), "done")


def _usage(usage: Json) -> Usage:
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    # Gemini and xAI count reasoning in the total only.
    unlisted = max(0, (usage.get("total_tokens") or 0) - prompt - completion)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return Usage(
        input_tokens=prompt,
        output_tokens=completion + unlisted,
        cached_tokens=cached or usage.get("prompt_cache_hit_tokens") or 0,
        reasoning_tokens=reasoning or (unlisted if prompt else 0),
    )


def _call(call: Json) -> ToolCall:
    function = call.get("function") or {}
    return ToolCall(
        name=function.get("name") or "", arguments=as_text(function.get("arguments")), id=call.get("id")
    )


def _to_send_back(message: Json) -> Json:
    calls = message.get("tool_calls") or []
    extras = [call.get(EXTRA) for call in calls]
    kept = {
        "ids": [call.get("id") for call in calls],
        "reasoning_field": next((name for name in REASONING if message.get(name) is not None), None),
        DETAILS: message.get(DETAILS),
        "extra": message.get(EXTRA),
        "call_extras": extras if any(extras) else None,
    }
    return {name: value for name, value in kept.items() if value}


def _messages(history: list[Turn]) -> list[Json]:
    """A tool's message takes only text, so its files go in a user's message after the turn's last result."""
    messages: list[Json] = []
    for role, group in groupby(history, key=lambda turn: turn.message.role):
        returned: list[Part] = []
        for turn in group:
            messages.append(_message(turn))
            if role == "tool" and turn.attached:
                returned += [f"From the result of call {turn.answers}, not from the user:", *turn.attached]
        if returned:
            messages.append({"role": "user", "content": [*map(_part, returned)]})
    return messages


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.data}}
    return {"type": "file", "file": {"filename": part.pdf_name, "file_data": part.data}}


def _message(turn: Turn) -> Json:
    message, kept = turn.message, turn.kept
    sent: Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        sent["tool_call_id"] = turn.answers
    elif turn.attached:
        sent["content"] = [*map(_part, turn.parts)]
    if turn.calls:
        sent["content"] = message.content or None
        sent["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
        for call, extra in zip(sent["tool_calls"], kept.get("call_extras", ()), strict=False):
            if extra:
                call[EXTRA] = extra
    if field := kept.get("reasoning_field"):
        sent[field] = message.reasoning
    if details := kept.get(DETAILS):
        sent[DETAILS] = details
    if extra := kept.get("extra"):
        sent[EXTRA] = extra
    return sent
