"""Anthropic's Messages API.

A thinking block is signed together with all that was sent before it, and the API answers 400 if any
of that has changed. Here it does change: the filter hides a tool, or history is cut. So each reply
keeps a digest of its request, and its thinking goes back only behind exactly the same content. The
API's own remedy, `prefix_mismatch_behavior`, is a beta that compatible servers refuse.
"""

import hashlib
import json
from typing import Any, Literal

from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest, ToolCall, Usage
from counterfoil.agents.metering import Meter
from counterfoil.agents.models.adapter import Json
from counterfoil.agents.models.history import Turn, instructions, is_object, turns
from counterfoil.agents.models.parts import Part
from counterfoil.agents.models.schemas import has_fixed_shape
from counterfoil.agents.models.sdk import Events, SdkAdapter, as_text, read_stream, read_whole

MAX_TOKENS = 16_000
"""The API has no default of its own."""

_THINKING = ("thinking", "redacted_thinking")
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_STOPS: dict[str, Literal["done", "length", "refusal"]] = {
    "end_turn": "done",
    "tool_use": "done",
    "stop_sequence": "done",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class AnthropicModel(SdkAdapter):
    """A model behind the `anthropic` SDK: Claude, or any compatible server at `base_url`."""

    provider = "anthropic"
    _client_class = "AsyncAnthropic"

    def _with_format(self, options: Json, schema: Json) -> Json | None:
        config = options.get("output_config") or {}
        if "format" in config or not has_fixed_shape(schema):
            return None
        try:
            output_format = {"type": "json_schema", "schema": self._sdk.transform_schema(schema)}
        except ValueError:  # such as an enum whose values are lists
            return None
        return options | {"output_config": config | {"format": output_format}}

    async def _send(
        self, client: Any, request: ModelRequest, options: Json, emit: Emit | None, meter: Meter
    ) -> ModelReply:
        content, prefix = await _content(request, self._label)
        body = {"max_tokens": MAX_TOKENS, **options, **content, "model": self.name}
        if (body.get("thinking") or {}).get("type") == "enabled" and _turn_lacks_thinking(body["messages"]):
            del body["thinking"]  # with a fixed budget, a turn has to start with its thinking block
        if emit is None:
            return self._reply(await read_whole(client.messages, body, meter), prefix)
        async with read_stream(client.messages, body, meter) as events:
            return self._reply(await _gather(events, emit, meter), prefix)

    def _reply(self, message: Json, prefix: str) -> ModelReply:
        if "content" not in message:
            raise ValueError("the answer holds no reply; check base_url and the model's name")
        if not (stop := message.get("stop_reason")):
            raise self._unfinished()
        blocks, usage = message["content"] or [], _usage(message.get("usage") or {})
        if stop not in _STOPS:
            raise ModelError(
                f"{self._label} stopped without an answer ({stop}).",
                retryable=stop == "schema_enforcement_failed",
                usage=usage,
            )
        calls = tuple(_call(block) for block in blocks if block["type"] == "tool_use")
        kept: Json = {"ids": [call.id for call in calls]} if calls else {}
        thinking = [index for index, block in enumerate(blocks) if block["type"] in _THINKING]
        # A block that was cut off has no signature, and would be refused.
        if thinking and all(blocks[i].get("signature") or blocks[i].get("data") for i in thinking):
            kept |= {"prefix": prefix, "blocks": blocks}
        return ModelReply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=calls,
            reasoning="".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
            usage=usage,
            stop=_STOPS[stop],
            provider_data={"model": self._label, **kept} if kept else None,
            model=message.get("model") or None,
        )


def _usage(usage: Json) -> Usage:
    return Usage(
        input_tokens=sum(usage.get(name) or 0 for name in _INPUT_TOKENS),
        output_tokens=usage.get("output_tokens") or 0,
        cached_tokens=usage.get("cache_read_input_tokens") or 0,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
    )


async def _content(request: ModelRequest, model: str) -> tuple[Json, str]:
    """The system prompt, the tools and the messages, with their digest."""
    content: Json = {}
    if system := instructions(request):
        content["system"] = system
    if request.tools:
        content["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
    digest = hashlib.sha256(json.dumps(content).encode())
    messages: list[Json] = []
    for turn in await turns(request, model, "base64"):
        role = "assistant" if turn.message.role == "assistant" else "user"
        blocks = _assistant_blocks(turn, digest.hexdigest()) if role == "assistant" else _user_blocks(turn)
        # A message has its files' hashes, which stand for their bytes.
        sent = turn.message.model_dump_json() if turn.attached else json.dumps([role, blocks])
        digest.update(sent.encode())
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return content | {"messages": messages}, digest.hexdigest()


def _user_blocks(turn: Turn) -> list[Json]:
    text, blocks = turn.message.content, [*map(_block, turn.parts or ["(empty)"])]
    if turn.message.role == "user":
        return blocks
    content = blocks if turn.attached else text
    result: Json = {"type": "tool_result", "tool_use_id": turn.answers, "content": content}
    return [result | {"is_error": True} if text.startswith('{"status": "ERROR"') else result]


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.file.media_type, "data": part.data}
    return {"type": "image" if part.is_image else "document", "source": source}


def _assistant_blocks(turn: Turn, prefix: str) -> list[Json]:
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in turn.calls
    ]
    if turn.kept.get("prefix") == prefix and (blocks := _with_thinking(turn.kept["blocks"], uses)):
        return blocks
    text = turn.message.content
    return [{"type": "text", "text": text}, *uses] if text.strip() else uses


def _with_thinking(received: list[Json], uses: list[Json]) -> list[Json] | None:
    """The reply in its own order. None if a call had to be mended ahead of a thinking block."""
    blocks, mended, remaining = [], False, iter(uses)
    for block in received:
        if block["type"] == "tool_use":
            use = next(remaining)
            mended |= any(block.get(name) != value for name, value in use.items())
            blocks.append(use)
        elif block["type"] in _THINKING and mended:
            return None
        elif block["type"] != "text" or block["text"].strip():
            blocks.append(block)
    return blocks


def _turn_lacks_thinking(messages: list[Json]) -> bool:
    """Whether the request continues a turn, through tool results, that has no thinking at its start."""
    first = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            first = message["content"][0]
        elif message["content"][0]["type"] != "tool_result":
            break
    return first is not None and first["type"] not in _THINKING


def _call(block: Json) -> ToolCall:
    arguments = as_text(block.get("input", {}))
    return ToolCall(name=block.get("name") or "", arguments=arguments, id=block.get("id"))


async def _gather(events: Events, emit: Emit, meter: Meter) -> Json:
    """The message, as a reply that was not streamed has it.

    The SDK's own accumulator completes half-written arguments, which would then pass for whole ones.
    """
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    usage: Json = {}
    stop = model = None
    async for event in events:
        if event["type"] == "message_start":
            usage, model = event["message"].get("usage") or {}, event["message"].get("model")
        elif event["type"] == "content_block_start":
            block = blocks[event["index"]] = event["content_block"]
            meter.add(*(block.get(name) or "" for name in ("text", "thinking", "data", "name")))
        elif event["type"] == "content_block_delta":
            delta = event["delta"]
            for name in ("text", "thinking", "signature", "partial_json"):
                if piece := delta.get(name):
                    meter.add(piece)
                    pieces.setdefault((event["index"], name), []).append(piece)
                    if name in ("text", "thinking"):
                        emit("text" if name == "text" else "reasoning", piece)
        elif event["type"] == "message_delta":
            stop = event["delta"].get("stop_reason") or stop
            usage |= {name: count for name, count in (event.get("usage") or {}).items() if count}
    for (index, name), parts in pieces.items():
        block, text = blocks[index], "".join(parts)
        if name == "partial_json":
            block["input"] = _input(text)
        else:
            block[name] = (block.get(name) or "") + text
    return {"content": list(blocks.values()), "stop_reason": stop, "usage": usage, "model": model}


def _input(text: str) -> Json | str:
    """Arguments that are no JSON object stay text, for the gate to refuse in its own words."""
    return json.loads(text) if is_object(text) else text
