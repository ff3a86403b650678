"""MCP over streamable HTTP, for requests that have been let in."""

import asyncio
import math
from collections.abc import Iterable
from contextlib import AsyncExitStack

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from counterfoil.orchestrator.app import Orchestrator, dispatcher_of
from counterfoil.orchestrator.web.callers import Caller
from counterfoil.orchestrator.web.mcp_tools import Context, ServedTools


class McpEndpoints:
    """They last as long as their orchestrator stays open, since a mounted application has no lifespan."""

    def __init__(
        self, app: Orchestrator, agents: Iterable[str], approval_url: str | None, max_body_bytes: int
    ) -> None:
        self.dispatcher, self.tools = dispatcher_of(app), ServedTools(app, approval_url)
        self._managers = {
            agent: StreamableHTTPSessionManager(
                self.tools.server(agent, _caller_of),
                json_response=True,
                stateless=True,
                max_request_body_size=max_body_bytes,
            )
            for agent in agents
        }
        self._started = asyncio.Event()
        self.dispatcher.spawn_watch(self._run())

    async def _run(self) -> None:
        """The SDK's managers have to be left by the task that entered them."""
        async with AsyncExitStack() as stack:
            for manager in self._managers.values():
                await stack.enter_async_context(manager.run())
            self._started.set()
            await asyncio.sleep(math.inf)

    async def handle(self, agent: str, scope: Scope, receive: Receive, send: Send) -> None:
        await self._started.wait()
        await self._managers[agent].handle_request(scope, receive, send)


def _caller_of(ctx: Context) -> Caller:
    assert ctx.request
    caller: Caller = ctx.request.state.caller
    return caller
