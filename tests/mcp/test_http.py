"""Against the SDK's own server, with and without sessions."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import anyio
import pytest
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.shared.message import ServerMessageMetadata
from starlette.responses import Response

from counterfoil.agents import DefinitionError
from counterfoil.agents.mcp import HttpServer
from counterfoil.credentials import Principal, Verifier
from tests.mcp.support import OBEYING, attempt, listed, orchestrator, take

pytestmark = pytest.mark.anyio

IN_REGION = OBEYING | {"region": {"type": "string", "x-mcp-header": "Region"}}


class Service:
    def __init__(self, sessions):
        self.sessions, self.port = sessions, 0
        self.requests, self.calls, self.statuses = [], [], {}
        self.throttles, self.methods = [], []
        self.together = asyncio.Barrier(1)
        self.hung, self.released = asyncio.Event(), asyncio.Event()

    def declared(self, audience="orders", timeout=None, **options):
        tools = [take("read", read_only=True), take("write", timeout=timeout)]
        return HttpServer(f"http://127.0.0.1:{self.port}/mcp", audience=audience, tools=tools, **options)

    async def list_tools(self, ctx, params):
        return types.ListToolsResult.model_validate({"tools": [listed("read"), listed("write", IN_REGION)]})

    async def call_tool(self, ctx, params):
        token = ctx.request.headers.get("authorization", "").removeprefix("Bearer ")
        self.calls.append((token, params.name, params.arguments))
        await self.together.wait()
        if params.arguments.get("do") == "ping":  # the client answers in a request of its own
            self.statuses = {None: 429}
            with anyio.move_on_after(0.3):
                await ctx.session.send_request(
                    types.PingRequest(),
                    types.EmptyResult,
                    metadata=ServerMessageMetadata(related_request_id=ctx.request_id),
                )
            self.crash()
        if params.arguments.get("do") == "hang":
            self.hung.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.released.set()
        content = [types.TextContent(type="text", text=f"You sent {token}")]
        return types.CallToolResult(content=content, is_error=params.arguments.get("do") == "fail")

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        self.requests.append({name.decode(): value.decode() for name, value in scope["headers"]})
        first = [await receive()]
        while first[-1].get("more_body"):
            first.append(await receive())
        method = json.loads(b"".join(part.get("body", b"") for part in first) or "{}").get("method")
        self.methods.append(method)
        if self.throttles and method == self.throttles[0][0]:
            _, headers = self.throttles.pop(0)
            return await Response(status_code=429, headers=headers)(scope, receive, send)
        if status := 400 if self.sessions and method == "server/discover" else self.statuses.get(method):
            return await Response(status_code=status)(scope, receive, send)

        async def again():
            return first.pop(0) if first else await receive()

        return await self.app(scope, again, send)

    @asynccontextmanager
    async def running(self):
        server = Server("orders", on_list_tools=self.list_tools, on_call_tool=self.call_tool)
        self.app = server.streamable_http_app()
        config = uvicorn.Config(self, lifespan="off", log_config=None, ws="none", interface="asgi3")
        config.load()
        state = uvicorn.server.ServerState()
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port = listener.getsockname()[1]
            async with server.session_manager.run():
                self.listening = await asyncio.get_running_loop().create_server(
                    lambda: config.http_protocol_class(config=config, server_state=state, app_state={}),
                    sock=listener,
                )
                self.connections = state.connections
                yield self
                self.crash()
            await asyncio.gather(*state.tasks)

    def crash(self):
        self.listening.close()
        for connection in list(self.connections):
            connection.transport.abort()


@pytest.fixture(params=[False, True], ids=["stateless", "sessions"])
async def service(request):
    async with Service(request.param).running() as service:
        yield service


async def test_calls_in_flight_together_each_carry_their_own_token(service):
    users = [Principal(f"user:{n}", permissions={"use"}) for n in range(6)]
    service.together = asyncio.Barrier(len(users))
    async with orchestrator(
        service.declared(headers={"authorization": "Bearer lister", "X-App": "1"})
    ) as app:
        at_start = len(service.requests)
        results = await asyncio.gather(*(attempt(app, "write", user, code=n) for n, user in enumerate(users)))
        verifier = Verifier(await app.jwks(), audience="orders")
    assert [seen["status"] for _, seen in results] == ["SUCCESS"] * len(users)
    assert len(service.calls) == len(users)
    for token, tool, arguments in service.calls:
        claims = verifier.verify(token, tool=tool, arguments=arguments, permission="use")
        assert (claims.sub, claims.task) == (f"user:{arguments['code']}", results[arguments["code"]][0].id)
    assert {headers["authorization"] for headers in service.requests[:at_start]} == {"Bearer lister"}
    assert {headers["x-app"] for headers in service.requests} == {"1"}
    sessions = {(h["mcp-session-id"], h["authorization"]) for h in service.requests if "mcp-session-id" in h}
    assert len(sessions) == len(dict(sessions)) == (len(users) + 1 if service.sessions else 0)


@pytest.mark.parametrize("do", ["echo", "fail"])
async def test_a_token_that_the_server_sends_back_reaches_neither_model_nor_log(service, do):
    async with orchestrator(service.declared()) as app:
        run, _ = await attempt(app, "read", do=do)
    assert "You sent" in run.output
    assert service.calls[0][0].rpartition(".")[2] not in repr(run.events)


async def test_without_an_audience_only_the_given_credential_is_sent(service):
    async with orchestrator(service.declared(None, headers={"Authorization": "Bearer own"})) as app:
        await attempt(app, "read")
    assert service.calls == [("own", "read", {})]


async def test_a_refused_call_differs_from_a_lost_one(service):
    cases = [(401, "write", 403), (400, "write", 500), (502, "write", 504), (503, "read", 501)]
    async with orchestrator(service.declared()) as app:
        for status, tool, code in cases:
            service.statuses = {"tools/call": status}
            assert (await attempt(app, tool))[1]["code"] == code
        for status, code in [(403, 403), (503, 501)]:
            service.statuses = {"server/discover": status, "initialize": status}
            assert (await attempt(app, "write"))[1]["code"] == code


async def test_only_a_read_that_follows_a_result_skips_discovery(monkeypatch):
    async def discovers(tool):
        service.methods.clear()
        await attempt(app, tool)
        return "server/discover" in service.methods

    monkeypatch.setattr("counterfoil.agents.mcp.connections.KNOWN_UP_SECONDS", 3600)
    async with Service(sessions=False).running() as service, orchestrator(service.declared()) as app:
        assert [await discovers(tool) for tool in ("read", "read", "write")] == [True, False, True]
        service.statuses = {"tools/call": 400}
        assert [await discovers("read"), await discovers("read")] == [False, True]
        service.statuses = {}
        await attempt(app, "read")
        service.crash()
        assert (await attempt(app, "read"))[1]["code"] == 501


async def test_a_throttled_call_is_sent_again_and_runs_once(service):
    handshake = "initialize" if service.sessions else "server/discover"
    async with orchestrator(service.declared()) as app:
        past = {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}
        service.throttles = [(handshake, {"Retry-After": "0"}), ("tools/call", past), ("tools/call", past)]
        _, seen = await attempt(app, "write")
    assert (seen["status"], service.throttles, len(service.calls)) == ("SUCCESS", [], 1)


@pytest.mark.parametrize(("wait", "tries"), [("0", 4), ("3600", 1)])
async def test_a_server_that_stays_busy_is_given_up_on_with_a_known_outcome(service, wait, tries):
    service.throttles = [("tools/call", {"Retry-After": wait})] * 10
    async with orchestrator(service.declared()) as app:
        run, seen = await attempt(app, "write")
    assert (seen["code"], run.unknown, service.methods.count("tools/call")) == (429, [], tries)
    assert "did not run" in seen["message"]


async def test_a_429_after_the_server_has_taken_a_write_does_not_repeat_it():
    async with Service(sessions=True).running() as service, orchestrator(service.declared()) as app:
        run, seen = await attempt(app, "write", do="ping")
    assert (seen["code"], len(run.unknown), len(service.calls)) == (504, 1, 1)


async def test_an_argument_marked_as_a_header_is_there_on_the_first_try(service):
    async with orchestrator(service.declared()) as app:
        _, seen = await attempt(app, "write", region="Zürich")
    sent = zip(service.methods, service.requests, strict=True)
    marked = [(method, h["mcp-param-region"]) for method, h in sent if "mcp-param-region" in h]
    assert (seen["status"], marked) == ("SUCCESS", [("tools/call", "=?base64?WsO8cmljaA==?=")])
    assert service.methods.count("tools/call") == service.methods.count("tools/list") == 1


async def test_a_listing_that_is_refused_stops_start_up(service):
    service.statuses = {"tools/list": 401}
    with pytest.raises(DefinitionError, match="it answered 401"):
        async with orchestrator(service.declared()):
            pass


@pytest.mark.long
async def test_a_hung_call_times_out_and_the_server_is_told(service):
    async with orchestrator(service.declared(timeout=2)) as app:
        run, _ = await attempt(app, "write", do="hang")
        await service.released.wait()
    assert len(run.unknown) == len(service.calls) == 1


async def test_a_crash_leaves_a_write_unknown_and_then_answers_501_until_the_server_is_back(service):
    async with orchestrator(service.declared()) as app:
        writing = asyncio.create_task(attempt(app, "write", do="hang"))
        await service.hung.wait()
        service.crash()
        run, seen = await writing
        assert (seen["code"], len(run.unknown)) == (504, 1)
        run, seen = await attempt(app, "write")
        assert (seen["code"], run.unknown) == (501, [])
        again = Service(service.sessions)
        again.port = service.port
        async with again.running():
            assert (await attempt(app, "write"))[1]["status"] == "SUCCESS"
