"""One agent's chat routes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from urllib.parse import quote

import anyio
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from pydantic import TypeAdapter
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil import store as db
from counterfoil.orchestrator.app import Orchestrator, is_open
from counterfoil.orchestrator.errors import BadRequest, Conflict, CounterfoilError, Forbidden, Unavailable
from counterfoil.orchestrator.runtime.host import report
from counterfoil.orchestrator.web.chat.events import Following
from counterfoil.orchestrator.web.chat.interrupts import resume
from counterfoil.orchestrator.web.chat.messages import PICTURES, checked, shown
from counterfoil.orchestrator.web.chat.threads import Threads
from counterfoil.orchestrator.web.exchange import lending_token
from counterfoil.orchestrator.web.guard import require_open

Handler = Callable[[Request, Threads], Awaitable[Response]]
INPUT = TypeAdapter(ag.RunAgentInput)
PAGE_THREADS = 20
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class ChatEndpoint:
    def __init__(self, app: Orchestrator, agent: str, url: str, approval_url: str | None) -> None:
        self._app, self._agent, self._url, self._approval_url = app, agent, url, approval_url
        self._drives: dict[str, asyncio.Task[None]] = {}

    def routes(self, path: str, guarded: Callable[[ASGIApp], ASGIApp]) -> list[BaseRoute]:
        """Only the endpoint itself takes a POST, so an agent may have the name of any other route."""
        handlers: list[tuple[str, str, Handler]] = [
            ("POST", "", self._run),
            ("DELETE", "/run", _stop),
            ("GET", "/threads", _threads),
            ("GET", "/messages", _messages),
            ("GET", "/files/{run}/{sha256}", _file),
        ]
        return [
            Route(path + rest, guarded(partial(self._serve, handler)), methods=[method])
            for method, rest, handler in handlers
        ]

    async def _serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        require_open(self._app, "service")
        if (user := request.state.caller.user) is None:
            raise Forbidden("A thread belongs to a user, and this service has none. Give it Anonymous(user).")
        async with AsyncExitStack() as request.state.afterwards:
            try:
                response = await handler(request, Threads(self._app, self._agent, user, self._url))
            except Exception as error:
                raise _for_the_user(error) from None
            response.headers.update(HEADERS)
            await response(scope, receive, send)

    async def _run(self, request: Request, threads: Threads) -> Response:
        body = await request.body()
        asked = await anyio.to_thread.run_sync(checked, INPUT, body, "AG-UI's RunAgentInput")
        drive = partial(self._drive, request.state.caller.token)
        said = await threads.read(asked.thread_id)
        if asked.resume and (waiting := await threads.current(asked.thread_id, said)):
            request.state.afterwards.callback(drive, waiting.id)  # even if the client leaves at once
            await resume(threads, waiting, asked.resume, said)
        if run := await threads.send(asked, said):
            drive(run.id)
        run = run or await threads.current(asked.thread_id, said)
        stream = _encoded(Following(threads, asked, self._approval_url, drive).events(run, said))
        request.state.afterwards.push_async_callback(stream.aclose)
        return EventSourceResponse(stream, sep="\n")  # the official client splits at no other line end

    def _drive(self, token: str | None, run_id: str) -> None:
        """See that the run has a driver, and the caller's token, until it ends or waits."""

        async def drive() -> None:
            try:
                with lending_token(run_id, token):
                    await self._app.wait(run_id)
            except Exception as error:
                if is_open(self._app) and not isinstance(error, Conflict):  # or else it is closing
                    report(f"Run {run_id} could not be carried on.", error)
            finally:
                if self._drives.get(run_id) is task:
                    del self._drives[run_id]

        earlier = self._drives.get(run_id)
        task = self._drives[run_id] = asyncio.create_task(drive())
        if earlier:
            earlier.cancel()  # which leaves the run going


def _for_the_user(error: Exception) -> CounterfoilError:
    if isinstance(error, CounterfoilError) and error.status < 500:
        return error
    report("A chat request failed.", error)
    if isinstance(error, Unavailable | db.StoreError):
        return Unavailable("The service is unavailable. Send the same request again.")
    return CounterfoilError("The request failed. The server's log has the cause.")


async def _encoded(events: AsyncGenerator[ag.BaseEvent, None]) -> AsyncGenerator[bytes, None]:
    encoder = EventEncoder()
    try:
        async with aclosing(events):
            async for event in events:
                yield encoder.encode(event).encode()
    except Exception as error:
        _for_the_user(error)
        lost = ag.RunErrorEvent(message="The run can't be followed. Connect again.", code="disconnected")
        yield encoder.encode(lost).encode()


def _thread_in(request: Request) -> str:
    if not (thread := request.query_params.get("thread")):
        raise BadRequest("Name the thread, as ?thread=ID.")
    return thread


async def _stop(request: Request, threads: Threads) -> Response:
    await threads.stop(_thread_in(request))
    return Response(status_code=204)


async def _threads(request: Request, threads: Threads) -> Response:
    before = request.query_params.get("before")
    sessions = await threads.app.sessions(user=threads.user, before=before, limit=PAGE_THREADS)
    listed = [
        {"id": each.name, "status": each.status, "at": each.at.isoformat(), "preview": each.preview}
        for each in sessions
        if each.agent == threads.agent
    ]
    older = sessions[-1].run_id if len(sessions) == PAGE_THREADS else None
    return JSONResponse({"threads": listed, "before": older})


async def _messages(request: Request, threads: Threads) -> Response:
    said = await threads.read(_thread_in(request), request.query_params.get("before"))
    listed = [each.model_dump(mode="json", by_alias=True) for each in shown(said, threads.endpoint)]
    return JSONResponse({"messages": listed, "before": said[0].run_id if said else None})


async def _file(request: Request, threads: Threads) -> Response:
    """Its media type is only its sender's word, so nothing that a browser could run keeps it."""
    file = await threads.file(request.path_params["run"], request.path_params["sha256"])
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name or 'file', safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    media_type = file.media_type if file.media_type in PICTURES else "application/octet-stream"
    return Response(await file.read(), headers=headers, media_type=media_type)
