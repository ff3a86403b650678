"""What the adapters over the `openai` and `anthropic` SDKs share: a client, and reading within bounds."""

import asyncio
import inspect
import json
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, ClassVar

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.extras import require
from counterfoil.agents.messages import Emit, ModelError, ModelReply, ModelRequest
from counterfoil.agents.metering import Meter
from counterfoil.agents.models.adapter import Adapter, Json
from counterfoil.agents.models.failures import BadRequest, ErrorInReply, explained

_DONE = re.compile(rb"\ndata: ?\[DONE\]\s*$")

_pools: dict[tuple[asyncio.AbstractEventLoop, str], tuple[Any, AsyncGenerator[Any]]] = {}


class SdkAdapter(Adapter):
    """`provider` names the SDK, its extra, and the prefix in `provider:NAME`."""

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
        """`settings` are `structured_output`, and keywords of the SDK's `create`.

        By default a reply streams if someone listens.
        """
        self._sdk = require(self.provider, self.provider)
        super().__init__(name, stream=stream, **settings)
        if client is not None:
            if base_url is not None or api_key is not None:
                raise DefinitionError("Give base_url= and api_key= to the client, or leave client= out")
            if not inspect.iscoroutinefunction(getattr(client, "close", None)):
                raise DefinitionError(f"client= takes an async client, such as {self._client_class}(...)")
            client = client.with_options(max_retries=0)
        self._given = client
        # The key in the environment is for the address in the environment, and no other.
        self._address = {"base_url": base_url, "api_key": api_key or (base_url and "no-api-key")}
        self._made: tuple[Any, Any] = None, None
        self._refused_schemas: list[Json | None] = []

    async def _ask(self, request: ModelRequest, emit: Emit | None, meter: Meter) -> ModelReply:
        client = None
        try:
            client = self._given or await self._own_client()
            return await self._ask_for_format(client, request, emit, meter)
        except ModelError:
            raise
        except Exception as error:
            # Not chained: the SDK's error may quote the key.
            raise explained(error, self._label, self._sdk, client) from None

    async def _ask_for_format(
        self, client: Any, request: ModelRequest, emit: Emit | None, meter: Meter
    ) -> ModelReply:
        """Only asking tells which models and schemas a server's structured output takes."""
        schema, options = request.output_schema, self._options(request)
        structured = None
        if self._wants_structured_output(request, str(client.base_url)):
            structured = self._with_format(options, schema or {})
        if structured is None or schema in self._refused_schemas:
            return await self._send(client, request, options, emit, meter)
        try:
            return await self._send(client, request, structured, emit, meter)
        except self._sdk.APIStatusError as error:
            is_bad_request = isinstance(explained(error, self._label, self._sdk, client), BadRequest)
            if self._structured_output or meter.answering or not is_bad_request:
                raise
        # No token was spent, and the instructions hold the schema too.
        reply = await self._send(client, request, options, emit, meter)
        self._refused_schemas.append(schema)
        return reply

    @abstractmethod
    def _with_format(self, options: Json, schema: Json) -> Json | None:
        """The options with structured output. None if the schema won't do, or the user has set a format."""

    @abstractmethod
    async def _send(
        self, client: Any, request: ModelRequest, options: Json, emit: Emit | None, meter: Meter
    ) -> ModelReply: ...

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
    from http.cookiejar import CookieJar, DefaultCookiePolicy  # slow to import, and few programs need it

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


async def read_whole(endpoint: Any, body: Json, meter: Meter) -> Json:
    """The JSON of a reply that is not streamed."""
    async with endpoint.with_streaming_response.create(**body) as response:
        _BoundedBody(response.http_response, meter)
        answer = _plain(await response.parse())
    if answer.get("error") and "output" not in answer:  # a response that failed has its own usage
        raise ErrorInReply(answer)
    return answer


@asynccontextmanager
async def read_stream(endpoint: Any, body: Json, meter: Meter) -> AsyncIterator["Events"]:
    async with await endpoint.create(**body, stream=True) as stream:
        yield Events(stream, meter)


class Events(AsyncIterable[Json]):
    """The JSON of each event of a stream."""

    def __init__(self, stream: Any, meter: Meter) -> None:
        self._stream, self._meter = aiter(stream), meter
        self._body = _BoundedBody(stream.response, meter)

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> Json:
        event = await anext(self._stream)
        self._body.unparsed_bytes = 0
        self._meter.answering = True
        return _plain(event)

    @property
    def ended_with_done(self) -> bool:
        """Whether the server closed with `[DONE]`, which the SDK doesn't pass on."""
        return bool(_DONE.search(self._body.tail))


class _BoundedBody:
    """Stands between a response and the SDK, which would hold a body or one event of any size."""

    def __init__(self, response: Any, meter: Meter) -> None:
        self.unparsed_bytes, self.tail = 0, b""
        self._meter, self._request_bytes = meter, int(response.request.headers.get("content-length", 0))
        self._read = response.aiter_bytes
        response.aiter_bytes = self._chunks

    async def _chunks(self, *arguments: Any) -> AsyncIterator[bytes]:
        async with aclosing(self._read(*arguments)) as chunks:
            async for chunk in chunks:
                self.unparsed_bytes += len(chunk)
                self.tail = (self.tail + chunk[-32:])[-32:]
                limit = self._meter.max_bytes
                # JSON's escapes make text longer, and the Responses API repeats much of the request.
                if limit is not None and self.unparsed_bytes > 6 * (limit + self._request_bytes) + 2**20:
                    self._meter.answering = True
                    self._meter.received_bytes = limit
                    raise self._meter.too_large()
                yield chunk


def _plain(answer: Any) -> Json:
    """An SDK's object as the JSON that was sent, with the fields that the SDK doesn't know."""
    if not hasattr(answer, "to_dict"):
        raise ValueError("the answer is not in this API's format; check base_url")
    data: Json = answer.to_dict(warnings=False)
    return data


def as_text(arguments: Any) -> str:
    """A call's arguments, which some servers send as an object."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
