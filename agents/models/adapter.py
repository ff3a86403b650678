"""What the two adapters share: a client, one attempt, and an error that a person can act on."""

import asyncio
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, ClassVar

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.extras import require
from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest, Usage
from counterfoil.agents.models.failures import explained

Json = dict[str, Any]

_OURS = {"model", "messages", "system", "tools", "functions", "mcp_servers", "stream", "n"}
_ABOUT_TOOLS = {"tool_choice", "parallel_tool_calls"}
_BYTES_PER_TOKEN = 4

_pools: dict[tuple[asyncio.AbstractEventLoop, str], tuple[Any, AsyncGenerator[Any]]] = {}


class Adapter(ABC):
    provider: ClassVar[str]
    """The name of the SDK, of its extra, and of the prefix in `provider:NAME`."""
    _client_class: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        stream: bool | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are keywords of the SDK's `create`. By default a reply streams if someone listens."""
        self._sdk = require(self.provider, self.provider)
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError("Give the model's name, as its provider spells it")
        if taken := _OURS & {*settings, *(settings.get("extra_body") or ())}:
            raise DefinitionError(f"{min(taken)}= is not a setting: each request sets it. Remove it")
        if client is not None:
            if base_url is not None or api_key is not None:
                raise DefinitionError("Give base_url= and api_key= to the client, or leave client= out")
            if not inspect.iscoroutinefunction(getattr(client, "close", None)):
                raise DefinitionError(f"client= takes an async client, such as {self._client_class}(...)")
            client = client.with_options(max_retries=0)
        self.name = name
        self._given, self._stream, self._settings = client, stream, settings
        # The key in the environment is for the address in the environment, and no other.
        self._address = {"base_url": base_url, "api_key": api_key or (base_url and "no-api-key")}
        self._made: tuple[Any, Any] = None, None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def _label(self) -> str:
        return f"{self.provider}:{self.name}"

    async def reply(self, request: ModelRequest, emit: Emit | None = None) -> ModelReply:
        streamed = emit is not None if self._stream is None else self._stream
        client = None
        try:
            client = self._given or await self._own_client()
            reply = await self._ask(client, request, (emit or _ignore) if streamed else None)
        except ModelError:
            raise
        except Exception as error:
            # Not chained: the SDK's error may quote the key.
            raise explained(error, self._label, self._sdk, client) from None
        if emit and not streamed:
            if reply.reasoning:
                emit("reasoning", reply.reasoning)
            if reply.text:
                emit("text", reply.text)
        if reply.usage.total_tokens:
            return reply
        return reply.model_copy(update={"usage": _estimate(request, reply)})

    @abstractmethod
    async def _ask(self, client: Any, request: ModelRequest, emit: Emit | None) -> ModelReply:
        """One request, which is streamed if there is an `emit`."""

    def _options(self, request: ModelRequest) -> Json:
        """Providers refuse settings about tools in a request that has none."""
        return {
            name: value for name, value in self._settings.items() if request.tools or name not in _ABOUT_TOOLS
        }

    def _unfinished(self, reason: str | None = None) -> ModelError:
        return ModelError(
            f"{self._label} broke off its reply{f' ({reason})' if reason else ''}.", retryable=True
        )

    async def _own_client(self) -> Any:
        pool = await _pool(self._sdk)
        made_for, client = self._made
        if made_for is not pool:
            client = getattr(self._sdk, self._client_class)(
                **{name: value for name, value in self._address.items() if value},
                http_client=pool,
                max_retries=0,
                timeout=self._sdk.Timeout(None, connect=10),  # Limits.model_seconds bounds the rest
            )
            self._made = pool, client
        return client


async def _pool(sdk: Any) -> Any:
    """This event loop's connections. They can't serve another loop, and are closed with this one."""
    key = asyncio.get_running_loop(), sdk.__name__

    async def hold() -> AsyncGenerator[Any]:
        # Adapters with different keys share it, so it keeps no cookies.
        pool = sdk.DefaultAsyncHttpxClient(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))
        try:
            yield pool
        finally:  # a loop closes its unfinished generators as it shuts down
            del _pools[key]
            await pool.aclose()

    if key not in _pools:
        holder = hold()
        _pools[key] = await anext(holder), holder
    return _pools[key][0]


def plain(answer: Any) -> Json:
    """An SDK's object as the JSON that was sent, with the fields that the SDK doesn't know."""
    if not hasattr(answer, "to_dict"):
        raise ValueError("the answer is not in this API's format; check base_url")
    data: Json = answer.to_dict(warnings=False)
    return data


def _ignore(kind: str, text: str) -> None:
    pass


def _estimate(request: ModelRequest, reply: ModelReply) -> Usage:
    """A server that reports no usage must not get around a grant's `max_tokens`."""
    written = json.dumps([reply.text, reply.reasoning, *(call.arguments for call in reply.calls)])
    return Usage(
        input_tokens=len(request.model_dump_json()) // _BYTES_PER_TOKEN,
        output_tokens=len(written) // _BYTES_PER_TOKEN,
    )
