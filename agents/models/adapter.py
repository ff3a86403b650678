"""What every adapter does around its one request, whichever API it speaks."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar
from urllib.parse import urlsplit

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest, Usage
from counterfoil.agents.metering import Meter, current_meter
from counterfoil.agents.models.aliases import Aliases
from counterfoil.agents.models.failures import PromptRefused, blaming_files
from counterfoil.agents.models.think_tags import ThinkTags, without_think_tags

Json = dict[str, Any]

_ABOUT_TOOLS = {"tool_choice", "parallel_tool_calls"}
# Elsewhere a schema for the answer may constrain every token, so that the model can't call a tool.
_HOSTS_WITH_SCHEMA_AND_TOOLS = (".api.openai.com", ".openai.azure.com", ".api.anthropic.com")


class Adapter(ABC):
    provider: str
    _reserved: ClassVar[frozenset[str]] = frozenset(
        {"model", "messages", "system", "tools", "functions", "mcp_servers", "stream", "n"}
    )
    """Settings that would get around the gate or the log."""

    def __init__(
        self, name: str, /, *, stream: bool | None, structured_output: bool | None = None, **settings: Any
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError("Give the model's name, as its provider spells it")
        self._check_settings(settings)
        self.name = name
        self._stream, self._structured_output, self._settings = stream, structured_output, settings

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def reply(self, request: ModelRequest, emit: Emit | None = None) -> ModelReply:
        streamed = emit is not None if self._stream is None else self._stream
        meter = current_meter.get() or Meter()
        meter.sent = True
        aliases = Aliases(request.tools if self._needs_plain_names() else ())
        listener = ThinkTags(emit or _ignore)
        try:
            reply = await self._ask(aliases.applied(request), listener.emit if streamed else None, meter)
        except PromptRefused as refusal:
            reply = ModelReply(stop="refusal", provider_data={"refusal": str(refusal)})
        except ModelError as error:
            if error.usage == Usage() or (error.usage is None and meter.answering):  # a reply with no count
                error.usage = meter.estimate(request)
            if any(message.files for message in request.messages):
                raise blaming_files(error) from None
            raise
        listener.finish()
        reply = without_think_tags(aliases.undone(reply), self._label, typed=bool(request.output_schema))
        if not reply.usage.total_tokens:
            written = Meter()
            written.add_reply(reply.model_copy(update={"provider_data": None}))
            reply = reply.model_copy(update={"usage": written.estimate(request)})
        if reply.stop == "done" and not reply.calls and not reply.text.strip():
            raise self._empty(None, reply.usage)
        if emit and not streamed:
            if reply.reasoning:
                emit("reasoning", reply.reasoning)
            if reply.text:
                emit("text", reply.text)
        return reply

    @abstractmethod
    async def _ask(self, request: ModelRequest, emit: Emit | None, meter: Meter) -> ModelReply:
        """One request, which is streamed if there is an `emit`. Raises only ModelError."""

    @property
    def _label(self) -> str:
        return f"{self.provider}:{self.name}"

    def _check_settings(self, settings: Json) -> None:
        if taken := self._reserved & {*settings, *(settings.get("extra_body") or ())}:
            raise DefinitionError(f"{min(taken)}= is not a setting: each request sets it. Remove it")

    def _options(self, request: ModelRequest) -> Json:
        """Providers refuse settings about tools in a request that has none."""
        return {
            name: value for name, value in self._settings.items() if request.tools or name not in _ABOUT_TOOLS
        }

    def _needs_plain_names(self) -> bool:
        """Whether argument names must be ASCII. The model's name tells, through a gateway too."""
        return self.provider == "anthropic" or any(word in self.name.lower() for word in ("claude", "gemini"))

    def _wants_structured_output(self, request: ModelRequest, base_url: str) -> bool:
        if request.output_schema is None or request.output_schema.get("type") != "object":
            return False  # providers take only an object at the top
        if self._structured_output is not None:
            return self._structured_output
        return not request.tools or f".{urlsplit(base_url).hostname}".endswith(_HOSTS_WITH_SCHEMA_AND_TOOLS)

    def _unfinished(self, reason: str | None = None, usage: Usage | None = None) -> ModelError:
        cause = f" ({reason})" if reason else ""
        return ModelError(f"{self._label} broke off its reply{cause}.", retryable=True, usage=usage)

    def _empty(self, reason: str | None, usage: Usage) -> ModelError:
        cause = f" ({reason})" if reason else ""
        message = f"{self._label} replied with no text and no calls{cause}."
        return ModelError(message, retryable=True, usage=usage)


def _ignore(kind: str, text: str) -> None:
    pass
