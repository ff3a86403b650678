"""How calls reach a server: one shared process over stdio, and a session for each call over HTTP."""

import asyncio
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map

from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import NotConnected, ToolError
from counterfoil.agents.mcp.link import Link, Throttled, Transport, logger
from counterfoil.agents.mcp.stdio import pipes
from counterfoil.agents.mcp.tools import RemoteTool, UserToken
from counterfoil.agents.retry_after import retry_after

MAX_EVENT_BYTES = 32 * 2**20
"""Far above Limits.max_result_bytes, which counts only the declared fields."""

THROTTLED_WAITS_SECONDS = (0.5, 1.0, 2.0)
"""The wait before each further try after a 429, unless the server names one."""
MAX_THROTTLED_SECONDS = 30.0
KNOWN_UP_SECONDS = 5.0
"""For this long after a result, a read-only call is sent without first asking which protocol is spoken."""
BUSY = "The tool's service is busy, so the call did not run. Try again later."
NO_TOKEN = "The user's token for this tool's service could not be had, so the call did not run."

_TOKEN = re.compile(r"[!#-\[\]-~]{8,}")
"""Visible ASCII that JSON never escapes, and long enough to be found in a result and removed."""


class Connection(ABC):
    """All that one orchestrator has open towards one server."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._links: set[Link] = set()
        self._closed = False

    @abstractmethod
    async def start(self) -> tuple[list[types.Tool] | None, str]:
        """The server's tools; or None, and why not."""

    @abstractmethod
    async def send(
        self, tool: RemoteTool, arguments: dict[str, Any], ctx: ToolContext
    ) -> types.CallToolResult:
        """Sends a call at most once."""

    async def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()
        if self._links:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([link.task for link in self._links])

    def _open(self, transport: Transport, *, listing: bool, secret: str = "", mode: str = "auto") -> Link:
        if self._closed:
            raise NotConnected
        link = Link(transport, self._seconds, listing=listing, secret=secret, mode=mode)
        self._links.add(link)
        link.task.add_done_callback(lambda _: self._links.discard(link))
        return link


class Stdio(Connection):
    def __init__(self, seconds: float, **process: Any) -> None:
        super().__init__(seconds)
        self._process = StdioServerParameters(**process)
        self._link = self._open(self._transport, listing=True)

    async def start(self) -> tuple[list[types.Tool] | None, str]:
        return self._link.tools if await self._link.usable() else None, self._link.failure

    async def send(
        self, tool: RemoteTool, arguments: dict[str, Any], ctx: ToolContext
    ) -> types.CallToolResult:
        link = self._link
        if not await link.usable():
            if self._link is link:  # calls that waited together share one new process
                logger.warning("Starting the server of %s again: %s.", tool.name, link.failure)
                self._link = self._open(self._transport, listing=True)
            link = self._link
        if await link.usable() and not any(_same(listed, tool.listed) for listed in link.tools):
            logger.warning(
                "%s has changed on its server. Restart the application to take it again.", tool.name
            )
            raise NotConnected
        try:
            return await link.call(tool, arguments)
        except asyncio.CancelledError:
            link.doubt()
            raise

    def _transport(self, link: Link) -> AbstractAsyncContextManager[Any]:
        """A process that ends between calls must not look like one that a call killed."""
        return pipes(self._process, on_end=link.close)


def _same(listed: types.Tool, pinned: types.Tool) -> bool:
    return listed.name == pinned.name and listed.input_schema == pinned.input_schema


class Http(Connection):
    """No two calls share a session, a cookie or a socket, so none can go out under another's token."""

    def __init__(
        self,
        seconds: float,
        url: str,
        audience: str | None,
        headers: Mapping[str, str],
        user_token: UserToken | None,
    ) -> None:
        super().__init__(seconds)
        self._url, self._audience, self._headers, self._user_token = url, audience, headers, user_token
        self._tls = httpx2.create_ssl_context()
        self._mode, self._known_up_until = "auto", -math.inf

    async def start(self) -> tuple[list[types.Tool] | None, str]:
        link = self._connect(None, {}, listing=True)
        tools = link.tools if await link.usable() else None
        link.close()
        return tools, link.failure

    async def send(
        self, tool: RemoteTool, arguments: dict[str, Any], ctx: ToolContext
    ) -> types.CallToolResult:
        # A timeout during a wait would make the outcome unknown, so the waits take half of it at most.
        seconds_left = min(MAX_THROTTLED_SECONDS, (tool.timeout or math.inf) / 2)
        for usual_wait in (*THROTTLED_WAITS_SECONDS, None):
            try:
                return await self._send_once(tool, arguments, ctx)
            except Throttled as throttled:
                asked_wait = throttled.retry_after
            if usual_wait is None:
                break
            wait = usual_wait if asked_wait is None else asked_wait
            if wait > seconds_left:
                break
            seconds_left -= wait
            await asyncio.sleep(wait)
        raise ToolError(BUSY, 429)

    async def _send_once(
        self, tool: RemoteTool, arguments: dict[str, Any], ctx: ToolContext
    ) -> types.CallToolResult:
        token = await self._token_for(tool, ctx)
        # A write always asks first, so that a server which is down leaves no outcome unknown.
        mode = self._mode if tool.read_only and time.monotonic() < self._known_up_until else "auto"
        link = self._connect(token, _argument_headers(tool.listed, arguments), listing=False, mode=mode)
        try:
            result = await link.call(tool, arguments)
            self._mode, self._known_up_until = link.mode, time.monotonic() + KNOWN_UP_SECONDS
        except BaseException:
            self._mode = "auto"
            raise
        finally:
            link.close()
        return _without_token(result, token) if token and self._user_token else result

    async def _token_for(self, tool: RemoteTool, ctx: ToolContext) -> str | None:
        if self._user_token is None:
            return None if self._audience is None else ctx.token(self._audience)
        try:
            # A wait that used up the tool's own time would make the outcome unknown.
            async with asyncio.timeout(min(self._seconds, (tool.timeout or math.inf) / 2)):
                token = await self._user_token(ctx)
        except ToolError:
            raise
        except Exception as error:  # its text may hold a token
            logger.error("token= raised %s for a call of %s.", type(error).__name__, tool.name)
            raise ToolError(NO_TOKEN, 503) from None
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            logger.error("token= must return the token alone: 8 or more visible ASCII characters.")
            raise ToolError(NO_TOKEN, 503)
        return token

    def _connect(
        self, token: str | None, call_headers: Mapping[str, str], *, listing: bool, mode: str = "auto"
    ) -> Link:
        headers = httpx2.Headers(self._headers)
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        secret = headers.get("Authorization", "").rpartition(" ")[2]
        transport = partial(self._transport, headers, call_headers)
        return self._open(transport, listing=listing, secret=secret, mode=mode)

    @asynccontextmanager
    async def _transport(
        self, headers: httpx2.Headers, call_headers: Mapping[str, str], link: Link
    ) -> AsyncIterator[Any]:
        # The SDK reports every failed status alike, but a refused call differs from a lost one.
        async def sending(request: httpx2.Request) -> None:
            if request.method == "POST":
                link.status = None
            if await _is_call(request):
                link.calls_taken += 1
                request.headers.update(call_headers)

        async def answered(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                link.status, link.retry_after = response.status_code, retry_after(response.headers)
            if (response.status_code == 429 or response.is_redirect) and await _is_call(response.request):
                link.calls_taken -= 1

        async with (
            httpx2.AsyncClient(
                headers=headers,
                verify=self._tls,
                timeout=httpx2.Timeout(self._seconds, read=None),  # the tool's own timeout bounds a call
                event_hooks={"request": [sending], "response": [answered]},
            ) as client,
            streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def _without_token(result: types.CallToolResult, token: str) -> types.CallToolResult:
    """The orchestrator removes the tokens that it minted itself, and never sees this one."""
    text = result.model_dump_json(by_alias=True, exclude_unset=True)
    if token not in text:
        return result
    return types.CallToolResult.model_validate_json(text.replace(token, "[redacted]"))


async def _is_call(request: httpx2.Request) -> bool:
    """Mistaking another request for a call can only keep a throttled call from being tried again."""
    return request.method == "POST" and b'"tools/call"' in await request.aread()


def _argument_headers(listed: types.Tool, arguments: dict[str, Any]) -> dict[str, str]:
    """The headers for arguments marked `x-mcp-header`.

    The SDK adds them only for tools that it has listed in the same session, and a call's session lists none.
    """
    if find_invalid_x_mcp_header(listed.input_schema) is not None:
        return {}
    return mcp_param_headers(x_mcp_header_map(listed.input_schema), arguments)
