"""One connection to a server, held by a task of its own.

The SDK's client has to be left by the task that entered it, and its failures cancel that task. So
neither the orchestrator's task nor a call's ever enters it, and no call waits for it to close.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from counterfoil.agents.errors import NotConnected, ToolError
from counterfoil.agents.mcp.tools import RemoteTool

MAX_PAGES = 200
UNKNOWN = (
    "The service failed during the call, so its outcome is unknown: it may have taken effect. "
    "Check before you repeat it."
)

logger = logging.getLogger("counterfoil.mcp")

Transport = Callable[["Link"], AbstractAsyncContextManager[Any]]


class Throttled(Exception):
    """The server answered 429, and the call is known not to have run."""

    def __init__(self, retry_after: float | None) -> None:
        self.retry_after = retry_after


class Link:
    def __init__(
        self, transport: Transport, seconds: float, *, listing: bool, secret: str = "", mode: str = "auto"
    ) -> None:
        self.mode = mode
        """The SDK's `mode`. It becomes the protocol's version, if that needs no handshake."""
        self.tools: list[types.Tool] = []
        self.status: int | None = None
        """Over HTTP, that of the latest answer."""
        self.retry_after: float | None = None
        """Over HTTP, the seconds that the latest answer asked to wait."""
        self.calls_taken = 0
        """Over HTTP, the requests for a call that were sent and not turned away."""
        self._seconds, self._secret = seconds, secret
        self._cause = "it closed the connection"
        self._client: Client | None = None
        self._settled, self._doubted = asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope()
        # It may outlive the call that made it, so it gets none of that call's context variables.
        self.task = asyncio.create_task(self._hold(transport, listing), context=Context())

    @property
    def failure(self) -> str:
        return f"it answered {self.status}" if (self.status or 0) >= 400 else self._cause

    async def usable(self) -> bool:
        """Waits until the server has answered, or the connection has been cleared away."""
        await self._settled.wait()
        return self._client is not None

    def close(self) -> None:
        if not self.task.done():
            self._client = None
            self._settled.clear()
            self._scope.cancel()

    def doubt(self) -> None:
        """A call hung. Further calls wait until the server shows that it still answers."""
        if self._client is not None:
            self._settled.clear()
            self._doubted.set()

    async def _hold(self, transport: Transport, listing: bool) -> None:
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + self._seconds
                # Results are checked against what `returns` declares, and not against the server's word.
                async with Client(
                    transport(self), mode=self.mode, cache=None, validate_tool_results=False
                ) as client:
                    if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                        self.mode = client.protocol_version
                    self.tools = await _all_tools(client) if listing else []
                    while not self._scope.cancel_called:
                        self._scope.deadline = math.inf
                        self._client = client
                        self._doubted.clear()
                        self._settled.set()
                        await self._doubted.wait()
                        self._scope.deadline = anyio.current_time() + self._seconds
                        await client.list_tools()
            if anyio.current_time() >= self._scope.deadline:
                self._cause = f"it gave no answer in {self._seconds:g} seconds"
        except Exception as error:
            self._cause = self._describe(error)
        finally:
            self._client = None
            self._settled.set()

    async def call(self, tool: RemoteTool, arguments: dict[str, Any]) -> types.CallToolResult:
        await self.usable()
        if self._client is None:
            logger.warning("The server of %s is not connected: %s.", tool.name, self.failure)
            raise self._refusal() or NotConnected()
        try:
            return await self._client.call_tool(tool.listed.name, arguments)
        except Exception as error:
            cause = self._describe(error)
            lost = isinstance(error, ConnectionClosedError) or self.status in (502, 503, 504)
            code = error.code if isinstance(error, MCPError) else None
        logger.warning("The call of %s failed: %s.", tool.name, cause)
        if refusal := self._refusal():
            raise refusal
        # A 429 that gets here answered a later request, after the server had taken the call.
        was_rejected = 400 <= (self.status or 0) < 500 and self.status != 429
        never_ran = was_rejected or code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
        if not never_ran and not tool.read_only:
            raise ToolError(UNKNOWN, 504)
        raise NotConnected() if lost else RuntimeError(cause)

    def _refusal(self) -> Exception | None:
        if self.status in (401, 403):
            return ToolError("The tool's service refused this call.", 403)
        if self.status == 429 and not self.calls_taken:
            return Throttled(self.retry_after)
        return None

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        # Other errors quote what they choked on, which may be a header or a whole result.
        said = f": {error}" if isinstance(error, MCPError | OSError | RuntimeError) else ""
        text = type(error).__name__ + (said.replace(self._secret, "[redacted]") if self._secret else said)
        return " ".join(text.split())[:500]


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise RuntimeError(f"its list of tools has more than {MAX_PAGES} pages")
