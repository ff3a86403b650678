"""Any model that Pydantic AI reaches. Only its model layer is used: one request, and no agent loop."""

import hashlib
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.extras import require
from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest, ToolCall, Usage
from counterfoil.agents.metering import Meter, current_meter
from counterfoil.agents.models import failures
from counterfoil.agents.models.adapter import Adapter, Json
from counterfoil.agents.models.history import Turn, instructions, is_object, turns
from counterfoil.agents.models.parts import Part
from counterfoil.agents.models.schemas import has_fixed_shape, tool_parameters
from counterfoil.agents.models.sdk import as_text

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponsePart, UserContent
    from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse

_STOPS: dict[str | None, Literal["length", "refusal"]] = {"length": "length", "content_filter": "refusal"}
# Ends of the names of providers' settings that add tools of their own, or keep the history on their side.
_RESERVED_ENDINGS = ("_tools", "_mcp_servers", "_previous_response_id", "_conversation_id", "_message_id")


class PydanticAIModel(Adapter):
    """A Pydantic AI model, or its name there, such as `bedrock:NAME` or `google:NAME`."""

    def __init__(
        self,
        model: "Model | str",
        *,
        stream: bool | None = None,
        structured_output: bool | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are Pydantic AI's model settings. By default a reply streams if someone listens."""
        require("pydantic_ai", "pydantic-ai")
        from pydantic_ai.exceptions import UserError
        from pydantic_ai.models import Model, infer_model

        if not isinstance(model, Model | str):
            raise DefinitionError(f"{model!r} is not a Pydantic AI model. Give one, or 'PROVIDER:NAME'")
        try:
            self._model = infer_model(model)
        except UserError as error:
            raise DefinitionError(str(error)) from None
        self.provider = self._model.system
        super().__init__(
            self._model.model_name, stream=stream, structured_output=structured_output, **settings
        )
        self._check_settings(dict(self._model.settings or {}))
        boto = getattr(getattr(self._model, "client", None), "meta", None)
        if boto and self.provider == "bedrock":
            boto.events.register_first("needs-retry.bedrock-runtime", _no_retry, unique_id="counterfoil")

    def _check_settings(self, settings: Json) -> None:
        super()._check_settings(settings)
        for name, value in settings.items():
            if value and (name == "max_retries" or name.endswith(_RESERVED_ENDINGS)):
                raise DefinitionError(f"{name}= would get around the gate or the log. Remove it")

    async def _ask(self, request: ModelRequest, emit: Emit | None, meter: Meter) -> ModelReply:
        from pydantic_ai.direct import model_request, model_request_stream

        try:
            messages, prefix = await self._messages(request)
            options: Json = {
                "model_settings": self._options(request),
                "model_request_parameters": self._parameters(request),
                "instrument": False,  # the orchestrator makes the span
            }
            if "max_retries" not in self._model.unsupported_settings:
                options["model_settings"]["max_retries"] = 0
            if emit is None:
                return self._reply(await model_request(self._model, messages, **options), prefix)
            async with model_request_stream(self._model, messages, **options) as stream:
                await _listen(stream, emit, meter)
            response = stream.get()
            if _just_stopped(response):
                raise self._unfinished()
            return self._reply(response, prefix)
        except ModelError:
            raise
        except Exception as error:
            raise self._explained(error) from None  # not chained: the error may quote the key

    def _parameters(self, request: ModelRequest) -> "ModelRequestParameters":
        from pydantic_ai.messages import InstructionPart
        from pydantic_ai.models import ModelRequestParameters
        from pydantic_ai.output import OutputObjectDefinition
        from pydantic_ai.tools import ToolDefinition

        text, schema = instructions(request), request.output_schema or {}
        tools = [
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=tool_parameters(tool.parameters, self.name),
                strict=False,
            )
            for tool in request.tools
        ]
        parameters = ModelRequestParameters(
            function_tools=tools, instruction_parts=[InstructionPart(content=text)] if text else []
        )
        if (
            self._wants_structured_output(request, self._model.base_url or "")
            and self._model.profile.get("supports_json_schema_output")
            and has_fixed_shape(schema)
            and "$defs" not in schema  # it contains itself, which some providers refuse
        ):
            answer = OutputObjectDefinition(json_schema=schema, name="answer")
            return replace(parameters, output_mode="native", output_object=answer)
        return parameters

    async def _messages(self, request: ModelRequest) -> tuple["list[ModelMessage]", str]:
        """The history, and a digest of all that is sent."""
        from pydantic_ai import messages as ai

        digest = hashlib.sha256(json.dumps([instructions(request), *map(dict, request.tools)]).encode())
        messages: list[ModelMessage] = []
        names: dict[str | None, str] = {}
        for turn in await turns(request, self._label, "bytes"):
            text = turn.message.content
            names |= {call.id: call.name for call in turn.calls}
            if turn.message.role == "assistant":
                # Claude's reasoning is valid only behind the very content that led to it: see anthropic.py.
                is_stale = "claude" in self.name.lower() and turn.kept.get("prefix") != digest.hexdigest()
                messages.append(_response(turn, with_reasoning=not is_stale))
                digest.update(b"stale" if is_stale else b"")
            else:
                content = [*map(_content, turn.parts)] if turn.attached else text
                part: ai.ModelRequestPart = ai.UserPromptPart(content if turn.parts else "(empty)")
                if turn.message.role == "tool":
                    part = ai.ToolReturnPart(names[turn.answers], content, turn.answers or "")
                # Providers want the results of parallel calls in one message.
                if messages and isinstance(messages[-1], ai.ModelRequest):
                    messages[-1].parts = [*messages[-1].parts, part]
                else:
                    messages.append(ai.ModelRequest([part]))
            digest.update(turn.message.model_dump_json().encode())
        return messages, digest.hexdigest()

    def _reply(self, response: "ModelResponse", prefix: str) -> ModelReply:
        from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse

        usage = Usage(
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            cached_tokens=response.usage.cache_read_tokens,
            reasoning_tokens=response.usage.output_reasoning_tokens,
        )
        finish = response.finish_reason
        if response.state != "complete":  # so its usage isn't complete either
            raise self._unfinished()
        if finish == "error":
            raise self._unfinished(_finish_reason(response), usage)
        text = "".join(part.content for part in response.parts if part.part_kind == "text")
        calls = tuple(
            ToolCall(name=part.tool_name, arguments=as_text(part.args), id=part.tool_call_id)
            for part in response.tool_calls
        )
        if finish not in _STOPS and not calls and not text.strip():
            raise self._empty(_finish_reason(response), usage)
        kept: Json = {"ids": [call.id for call in calls]} if calls else {}
        if any(part.part_kind == "thinking" or part.provider_details for part in response.parts):
            to_send_back = ModelResponse(
                response.parts,
                model_name=response.model_name,
                provider_name=response.provider_name,
                provider_url=_without_credentials(response.provider_url),
                canonical_system=response.canonical_system,
            )
            dumped = ModelMessagesTypeAdapter.dump_python([to_send_back], mode="json", exclude_none=True)
            kept |= {"prefix": prefix, "response": dumped[0]}
        return ModelReply(
            text=text,
            calls=calls,
            reasoning="".join(part.content for part in response.parts if part.part_kind == "thinking"),
            usage=usage,
            stop=_STOPS.get(finish, "done"),
            provider_data={"model": self._label, **kept} if kept else None,
            model=response.model_name,
        )

    def _explained(self, error: Exception) -> ModelError:
        from pydantic_ai import exceptions as ai

        client = getattr(self._model, "client", None)
        host = urlsplit(_without_credentials(self._model.base_url) or "").netloc
        said = failures.quote(str(error), client)
        if isinstance(error, ai.ContentFilterError):
            return failures.PromptRefused(said)
        if isinstance(error, ai.ModelContextWindowExceededError):
            return failures.too_long(self._label, said)
        if isinstance(error, ai.ModelHTTPError):
            hint = "Check the key that its Pydantic AI provider was given."
            return failures.from_answer(
                self._label, error.status_code, error.body or said, error.headers or {}, host, client, hint
            )
        if isinstance(error, ai.UserError | NotImplementedError):  # it knows that the model can't do this
            return failures.BadRequest(f"{self._label} can't take the request: {said}")
        if isinstance(error, ai.ModelConnectionError):
            return failures.no_connection(self._label, host, error)
        if isinstance(error, ai.ModelAPIError):
            lasting = isinstance(error, ai.ModelRequestRejectedError | ai.ModelQuotaExceededError)
            message = f"{self._label} failed while replying: {said}"
            return ModelError(message, retryable=not lasting, retry_after=error.retry_after)
        return failures.unexpected(self._label, error, client)


def _content(part: Part) -> "UserContent":
    from pydantic_ai.messages import BinaryContent

    if isinstance(part, str):
        return part
    assert isinstance(part.data, bytes)
    # Without an identifier it would hash the bytes again, on the event loop.
    return BinaryContent(part.data, media_type=part.file.media_type, identifier=part.file.sha256[:6])


def _response(turn: Turn, *, with_reasoning: bool) -> "ModelResponse":
    from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart

    calls = (ToolCallPart(call.name, call.arguments, call.id or "") for call in turn.calls)
    if "response" not in turn.kept or not with_reasoning:
        text = turn.message.content
        return ModelResponse([TextPart(text), *calls] if text.strip() else [*calls])
    (kept,) = ModelMessagesTypeAdapter.validate_python([turn.kept["response"]])
    assert kept.kind == "response"
    parts: list[ModelResponsePart] = []
    was_mended = False
    for part in kept.parts:
        if isinstance(part, ToolCallPart):
            call = next(calls)
            was_mended |= (part.tool_name, part.tool_call_id) != (call.tool_name, call.tool_call_id)
            was_mended |= not is_object(as_text(part.args))
            origin: Json = {name: getattr(part, name) for name in ("id", "provider_name", "provider_details")}
            parts.append(replace(call, **origin))
        elif part.part_kind != "thinking" or not was_mended:  # its signature may cover the call before it
            parts.append(part)
    return replace(kept, parts=parts)


async def _listen(stream: "StreamedResponse", emit: Emit, meter: Meter) -> None:
    async for event in stream:
        if event.event_kind == "part_start":
            kind: str = event.part.part_kind
            piece = getattr(event.part, "content", None) or getattr(event.part, "args", None)
        elif event.event_kind == "part_delta":
            kind = event.delta.part_delta_kind
            piece = getattr(event.delta, "content_delta", None) or getattr(event.delta, "args_delta", None)
        else:
            continue
        if kind not in ("text", "thinking"):
            meter.add(as_text(piece))
        elif piece:
            meter.add(piece)
            emit("text" if kind == "text" else "reasoning", piece)


def _just_stopped(response: "ModelResponse") -> bool:
    """Pydantic AI takes a stream that stops early for a whole one, with some providers.

    A server's last events hold its finish reason and its usage. A model without a URL has no server.
    """
    has_ending = "finish_reason" in (response.provider_details or {}) or response.usage.output_tokens
    return bool(response.provider_url) and response.finish_reason in (None, "stop") and not has_ending


def _no_retry(**_: object) -> bool | None:
    """For botocore, which has no setting for one request. The client's other users keep their retries."""
    return False if current_meter.get() else None


def _finish_reason(response: "ModelResponse") -> str | None:
    """In the provider's own words, where Pydantic AI has kept them."""
    return (response.provider_details or {}).get("finish_reason") or response.finish_reason


def _without_credentials(url: str | None) -> str | None:
    if url is None:
        return None
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
