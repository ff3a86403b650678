"""OpenAI's Responses API, used without state: the log holds the conversation, and OpenAI is told not to."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from counterfoil.agents.messages import Emit, ModelReply, ModelRequest, ToolCall, Usage
from counterfoil.agents.metering import Meter
from counterfoil.agents.models.adapter import Json
from counterfoil.agents.models.failures import ErrorInReply
from counterfoil.agents.models.history import Turn, instructions, turns
from counterfoil.agents.models.parts import Part
from counterfoil.agents.models.schemas import openai_format, tool_parameters
from counterfoil.agents.models.sdk import Events, SdkAdapter, as_text, read_stream, read_whole

# These models don't reason, and refuse a request for encrypted reasoning.
_WITHOUT_REASONING = re.compile(r"(ft:)?(gpt-[34]|chatgpt-|gpt-5-chat)")
_STOPS: dict[str, Literal["length", "refusal"]] = {"max_output_tokens": "length", "content_filter": "refusal"}
_DELTAS: dict[str, Literal["text", "reasoning"]] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# What goes back of each kind of item. A call's name, arguments and id come from the history.
_KEPT_FIELDS = {
    "reasoning": ("type", "id", "summary", "content", "encrypted_content"),
    "message": ("type", "id", "role", "status", "content", "phase"),
    "function_call": ("type", "id"),
}


class OpenAIResponsesModel(SdkAdapter):
    """A model behind the Responses API: OpenAI's own, or a compatible server's at `base_url`."""

    provider = "openai"
    _client_class = "AsyncOpenAI"
    _reserved = SdkAdapter._reserved.union(
        ["input", "instructions", "prompt", "store", "background", "conversation", "previous_response_id"]
    )

    def _with_format(self, options: Json, schema: Json) -> Json | None:
        text = options.get("text") or {}
        if "format" in text:
            return None
        output_format = {"type": "json_schema", **openai_format(schema, self.name)}
        return options | {"text": text | {"format": output_format}}

    async def _send(
        self, client: Any, request: ModelRequest, options: Json, emit: Emit | None, meter: Meter
    ) -> ModelReply:
        host = client.base_url.netloc.decode()
        items = [
            item for turn in await turns(request, self._label, "data_url", host) for item in _items(turn)
        ]
        body = options | {"model": self.name, "input": items, "store": False}
        if not _WITHOUT_REASONING.match(self.name):
            body.setdefault("include", ["reasoning.encrypted_content"])
        if text := instructions(request):
            body["instructions"] = text
        if request.tools:
            # Left to itself, the API makes a tool strict, and so makes its optional arguments required.
            body["tools"] = [
                tool.model_dump()
                | {"type": "function", "parameters": tool_parameters(tool.parameters, self.name)}
                | {"strict": False}
                for tool in request.tools
            ]
        if emit is None:
            return self._reply(await read_whole(client.responses, body, meter), host)
        async with read_stream(client.responses, body, meter) as events:
            response = await _gather(events, emit, meter)
        if response is None:
            raise self._unfinished()
        return self._reply(response, host)

    def _reply(self, response: Json, host: str) -> ModelReply:
        usage = _usage(response.get("usage") or {})
        if response.get("error"):
            raise ErrorInReply(response["error"], usage)
        if "output" not in response:
            raise ValueError("the answer holds no reply; check base_url and the model's name")
        items, status = response["output"] or [], response.get("status") or "completed"
        reason = (response.get("incomplete_details") or {}).get("reason") or status
        is_whole = all(item.get("status") != "incomplete" for item in items)
        if reason not in _STOPS and (status != "completed" or not is_whole):
            raise self._unfinished(reason, usage)

        calls = tuple(_call(item) for item in items if item["type"] == "function_call")
        messages = [item for item in items if item["type"] == "message"]
        # Remarks ahead of a final answer are no part of it.
        answers = [item for item in messages if item.get("phase") == "final_answer"] or messages
        thoughts = [
            item for item in items if item["type"] in ("reasoning", "message") and item not in answers
        ]
        is_refusal = any(part["type"] == "refusal" for item in messages for part in item["content"])
        kept: Json = {"ids": [call.id for call in calls]} if calls else {}
        if any(item["type"] == "reasoning" or item.get("phase") for item in items):
            kept["items"] = _to_send_back(items)
        return ModelReply(
            text="".join(text for item in answers for text in _texts(item)),
            calls=calls,
            reasoning="\n\n".join(text for item in thoughts for text in _texts(item)),
            usage=usage,
            stop="refusal" if is_refusal else _STOPS.get(reason, "done"),
            provider_data={"model": self._label, "host": host, **kept} if kept else None,
            model=response.get("model") or None,
        )


def _items(turn: Turn) -> Iterator[Json]:
    message = turn.message
    calls = (
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in turn.calls
    )
    content = [*map(_part, turn.parts)] if turn.attached else message.content
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": turn.answers, "output": content}
    elif kept := turn.kept.get("items"):
        for item in kept:
            yield item | next(calls) if item["type"] == "function_call" else item
    else:
        if message.role == "user" or message.content.strip():
            yield {"type": "message", "role": message.role, "content": content}
        yield from calls


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.data, "detail": "auto"}
    return {"type": "input_file", "filename": part.pdf_name, "file_data": part.data}


def _to_send_back(items: list[Json]) -> list[Json]:
    """The API refuses reasoning that it would have to look up, and reasoning with nothing after it."""
    kept = [
        {name: item[name] for name in _KEPT_FIELDS[item["type"]] if item.get(name) is not None}
        for item in items
        if item["type"] in _KEPT_FIELDS
    ]
    while kept and kept[-1]["type"] == "reasoning":
        kept.pop()
    reasoning = [item for item in kept if item["type"] == "reasoning"]
    return kept if all(item.get("encrypted_content") or item.get("content") for item in reasoning) else []


def _texts(item: Json) -> list[str]:
    parts = item.get("content") or item.get("summary") or ()
    return [part.get("text") or part.get("refusal") or "" for part in parts]


def _call(item: Json) -> ToolCall:
    return ToolCall(
        name=item.get("name") or "", arguments=as_text(item.get("arguments")), id=item.get("call_id")
    )


def _usage(usage: Json) -> Usage:
    input_tokens = usage.get("input_tokens") or 0
    return Usage(
        input_tokens=input_tokens,
        output_tokens=max(usage.get("output_tokens") or 0, (usage.get("total_tokens") or 0) - input_tokens),
        cached_tokens=(usage.get("input_tokens_details") or {}).get("cached_tokens") or 0,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


async def _gather(events: Events, emit: Emit, meter: Meter) -> Json | None:
    """The response that the last event holds, or None if the stream ended before that."""
    response, items, item_bytes = None, [], Meter(meter.max_bytes)
    async for event in events:
        kind = event.get("type", "")
        if kind.endswith(".delta"):
            meter.add(event.get("delta") or "")
            if kind in _DELTAS and event.get("delta"):
                emit(_DELTAS[kind], event["delta"])
        elif kind == "response.output_item.done":
            item = event["item"]
            item_bytes.add(*_texts(item), as_text(item.get("arguments")), item.get("encrypted_content") or "")
            items.append(item)
        elif kind == "error":
            raise ErrorInReply(event)
        elif kind in _LAST_EVENTS:
            # Some gateways leave the items out of the last event.
            response = event["response"] | {"output": event["response"].get("output") or items}
    return response
