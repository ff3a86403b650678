"""How calls reach a server: one shared process over stdio, and a session for each call over HTTP."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import NotConnected
from counterfoil.agents.mcp.link import Link, Transport, logger
from counterfoil.agents.mcp.tools import RemoteTool

MAX_EVENT_BYTES = 32 * 2**20
"""Far above Limits.max_result_bytes, which counts only the declared fields."""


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

    def _open(self, transport: Transport, *, listing: bool, secret: str = "") -> Link:
        if self._closed:
            raise NotConnected
        link = Link(transport, self._seconds, listing=listing, secret=secret)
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

    @asynccontextmanager
    async def _transport(self, link: Link) -> AsyncIterator[Any]:
        """The SDK's, watched: a process that ends between calls must not look like one that a call killed."""
        forward, received = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await forward.send(message)
            link.close()

        # sys.stderr may have been replaced by something that a process can't write to.
        async with (
            forward,
            received,
            stdio_client(self._process, sys.__stderr__ or sys.stderr) as (read, write),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(relay)
            yield received, write
            tasks.cancel_scope.cancel()


def _same(listed: types.Tool, pinned: types.Tool) -> bool:
    return listed.name == pinned.name and listed.input_schema == pinned.input_schema


class Http(Connection):
    """No two calls share a session, a cookie or a socket, so none can go out under another's token."""

    def __init__(self, seconds: float, url: str, audience: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(seconds)
        self._url, self._audience, self._headers = url, audience, headers
        self._tls = httpx2.create_ssl_context()

    async def start(self) -> tuple[list[types.Tool] | None, str]:
        link = self._connect(None, listing=True)
        tools = link.tools if await link.usable() else None
        link.close()
        return tools, link.failure

    async def send(
        self, tool: RemoteTool, arguments: dict[str, Any], ctx: ToolContext
    ) -> types.CallToolResult:
        link = self._connect(None if self._audience is None else ctx.token(self._audience), listing=False)
        try:
            return await link.call(tool, arguments)
        finally:
            link.close()

    def _connect(self, token: str | None, *, listing: bool) -> Link:
        headers = httpx2.Headers(self._headers)
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        secret = headers.get("Authorization", "").rpartition(" ")[2]
        return self._open(partial(self._transport, headers), listing=listing, secret=secret)

    @asynccontextmanager
    async def _transport(self, headers: httpx2.Headers, link: Link) -> AsyncIterator[Any]:
        # The SDK reports every failed status alike, but a refused call differs from a lost one.
        async def sending(request: httpx2.Request) -> None:
            if request.method == "POST":
                link.status = None

        async def answered(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                link.status = response.status_code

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
