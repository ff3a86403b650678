"""The pipes to a server's process.

The SDK's own transport takes a message of any size, and parses it on the event loop.
"""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from anyio.streams.text import TextReceiveStream
from mcp import StdioServerParameters, types
from mcp.client.stdio import get_default_environment
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage

from counterfoil.agents.mcp.link import logger
from counterfoil.agents.mcp.long_json import parse_message
from counterfoil.agents.threads import in_thread_if_large

MAX_MESSAGE_CHARACTERS = 300_000_000
"""Room for the largest files that Limits can allow, in base64."""
EXIT_SECONDS = 2.0
"""For the process to end by itself once its input is closed, and as long again after SIGTERM."""
_PIPE_GONE = anyio.BrokenResourceError, anyio.ClosedResourceError, OSError


@asynccontextmanager
async def pipes(server: StdioServerParameters, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """`on_end` is called when the process can no longer be heard or spoken to."""
    process = await anyio.open_process(
        [server.command, *server.args],
        env=get_default_environment() | (server.env or {}),
        cwd=server.cwd,
        stderr=sys.__stderr__,  # sys.stderr may have been replaced by something that a process can't write to
        start_new_session=True,
    )
    deliver, received = anyio.create_memory_object_stream[SessionMessage]()
    send, to_write = anyio.create_memory_object_stream[SessionMessage]()
    try:
        with deliver, received, send, to_write:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_read, process, deliver, on_end)
                tasks.start_soon(_write, process, to_write, on_end)
                yield received, send
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process)


async def _read(
    process: Process, deliver: MemoryObjectSendStream[SessionMessage], on_end: Callable[[], None]
) -> None:
    assert process.stdout
    pieces: list[str] = []
    length = 0
    with suppress(*_PIPE_GONE):
        async for text in TextReceiveStream(process.stdout, errors="replace"):
            *line_ends, rest = text.split("\n")
            for end in line_ends:
                line = await in_thread_if_large(length, partial("".join, [*pieces, end]))
                pieces, length = [], 0
                if message := await in_thread_if_large(len(line), partial(_message, line)):
                    await deliver.send(message)
                else:
                    await anyio.sleep(0)  # thousands of such lines may have arrived together
            pieces.append(rest)
            length += len(rest)
            if length > MAX_MESSAGE_CHARACTERS:
                logger.error(
                    "A server is stopped: it sent over %d characters at once.", MAX_MESSAGE_CHARACTERS
                )
                break
    on_end()


def _message(line: str) -> SessionMessage | None:
    try:
        fields = parse_message(line)
        return SessionMessage(types.jsonrpc_message_adapter.validate_python(fields, by_name=False))
    except (ValueError, RecursionError):  # the error would quote the line, which may hold a result
        logger.warning("A server wrote a line that is no JSON-RPC message. It should log to stderr.")
        return None


async def _write(
    process: Process, to_write: MemoryObjectReceiveStream[SessionMessage], on_end: Callable[[], None]
) -> None:
    assert process.stdin
    with suppress(*_PIPE_GONE):
        async for outgoing in to_write:
            line = outgoing.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
            await process.stdin.send(line.encode())
        return
    on_end()


async def _stop(process: Process) -> None:
    """In the order that the protocol asks for: close its input, then SIGTERM, then SIGKILL."""
    assert process.stdin
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_discard_output, process)
        with anyio.move_on_after(EXIT_SECONDS):
            with suppress(*_PIPE_GONE):
                await process.stdin.aclose()
            while process.returncode is None:  # `wait` may also wait for a child that has inherited the pipes
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    if process.returncode is None:
        await terminate_posix_process_tree(process, EXIT_SECONDS)
    with anyio.move_on_after(EXIT_SECONDS), suppress(*_PIPE_GONE):
        await process.aclose()


async def _discard_output(process: Process) -> None:
    """A process that can't write may never see that its input has ended."""
    assert process.stdout
    with suppress(*_PIPE_GONE):
        async for _ in process.stdout:
            pass
