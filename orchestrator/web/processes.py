"""Serving as a whole process, which drains on SIGTERM."""

import asyncio
import gc
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, TextIO, cast

import anyio
import uvicorn
from mcp.server.stdio import stdio_server
from starlette.types import ASGIApp

from counterfoil.credentials import Principal
from counterfoil.orchestrator.runtime.gates.opening import MAX_CLIENT_CHARACTERS
from counterfoil.orchestrator.web.asgi import Service
from counterfoil.orchestrator.web.callers import Caller
from counterfoil.orchestrator.web.mcp_tools import Context, ServedTools

LAST_REPLIES_SECONDS = 0.2
"""The SDK drops the replies that are on their way when its input ends."""


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # asyncio sets this only on sockets that it made. Without it, each reply's body waits some 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _on_signal(stop: Callable[[], None]) -> None:
    """A second signal ends the process at once."""
    loop, numbers = asyncio.get_running_loop(), (signal.SIGTERM, signal.SIGINT)

    def first() -> None:
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        stop()

    for number in numbers:
        loop.add_signal_handler(number, first)


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again when it has stopped, before the orchestrator could close."""
        yield


async def serve_http(service: Service, listener: socket.socket, drain_seconds: int) -> None:
    stopped_at = await serve_until_signal(service, listener, drain_seconds)
    await service.drain(stopped_at + drain_seconds - time.monotonic())  # those whose callers have left


async def serve_until_signal(site: ASGIApp, listener: socket.socket, drain_seconds: int) -> float:
    """Gives the time of the signal."""
    config = uvicorn.Config(
        site, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=drain_seconds
    )
    server, stopped_at = _Uvicorn(config), time.monotonic()

    def stop() -> None:
        nonlocal stopped_at
        server.should_exit, stopped_at = True, time.monotonic()

    _on_signal(stop)
    gc.freeze()  # or each full collection walks every imported module, while all calls wait
    await server.serve([listener])
    return stopped_at


async def serve_stdio(
    tools: ServedTools, agent: str, user: Principal | None, wire: tuple[TextIO, TextIO], drain_seconds: int
) -> None:
    """Until the client closes its end, or a signal comes."""
    incoming, outgoing = wire
    loop, unread = asyncio.get_running_loop(), asyncio.Queue[str | None]()
    _on_signal(lambda: unread.put_nowait(None))

    def read() -> None:
        with suppress(RuntimeError):  # the loop has closed
            for line in chain(incoming, [None]):
                loop.call_soon_threadsafe(unread.put_nowait, line)

    # The SDK's own reader can't be interrupted, and would keep the process alive after a signal.
    threading.Thread(target=read, daemon=True).start()

    async def lines() -> AsyncIterator[str]:
        while line := await unread.get():
            yield line
        await asyncio.sleep(LAST_REPLIES_SECONDS)  # the last request may not have become a call yet
        await tools.drain(drain_seconds)
        await asyncio.sleep(LAST_REPLIES_SECONDS)

    def caller_of(ctx: Context) -> Caller:
        named = ctx.session.client_params
        return Caller(user, named.client_info.name[:MAX_CLIENT_CHARACTERS] if named else None)

    server = tools.server(agent, caller_of)
    gc.freeze()  # as for HTTP
    async with stdio_server(cast(Any, lines()), anyio.wrap_file(outgoing)) as (received, to_send):
        await server.run(received, to_send, server.create_initialization_options())
