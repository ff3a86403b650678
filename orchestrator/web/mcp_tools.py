"""An agent's tools as an MCP server, on any transport."""

import asyncio
import json
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.shared.inbound import validate_mcp_param_headers
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from counterfoil import store as db
from counterfoil.agents import File, ToolDefinition
from counterfoil.agents.files import as_base64
from counterfoil.orchestrator.app import Orchestrator, dispatcher_of
from counterfoil.orchestrator.core.denials import UNKNOWN
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, Forbidden, Unavailable
from counterfoil.orchestrator.operations.words import as_text
from counterfoil.orchestrator.runtime.gates.visits import Reply, digest_of
from counterfoil.orchestrator.runtime.host import report
from counterfoil.orchestrator.web.addresses import approval_link
from counterfoil.orchestrator.web.callers import Caller
from counterfoil.orchestrator.web.exchange import lending_token
from counterfoil.orchestrator.web.hourly_gates import Entrance, HourlyGates
from counterfoil.orchestrator.web.old_gates import finish_old_gates_forever

UNNAMED_CLIENT = "mcp"
NO_SUCH_TOOL = "This tool is not supported."
"""What a gate says of a tool that is hidden or doesn't exist."""
NO_GATE = "The log can't be read or written, so nothing was run. Try again later."

Context = ServerRequestContext[Any, Any]


class ServedTools:
    """It lasts for as long as its orchestrator stays open."""

    def __init__(self, app: Orchestrator, approval_url: str | None) -> None:
        self._dispatcher, self._approval_url = dispatcher_of(app), approval_url
        self._services, self._gates = self._dispatcher.services, HourlyGates(app)
        self._calls: set[asyncio.Task[types.CallToolResult]] = set()
        self._dispatcher.spawn_watch(finish_old_gates_forever(self._dispatcher.log))

    def server(self, agent: str, caller_of: Callable[[Context], Caller]) -> Server[Any]:
        async def list_tools(ctx: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
            return types.ListToolsResult(tools=await self._list(caller_of(ctx), agent))

        async def call_tool(ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
            caller = caller_of(ctx)
            await self._check_headers(ctx, caller, agent, params)
            # A call goes on if its caller leaves, and `drain` has to know of it.
            call = asyncio.create_task(self._call(caller, agent, params))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            return await asyncio.shield(call)

        return Server(
            agent,
            version=version("counterfoil"),
            on_list_tools=list_tools,
            on_call_tool=call_tool,
            get_tool_input_schema=lambda name: None,  # or else the SDK lists the tools before every call
        )

    async def drain(self, seconds: float) -> None:
        """Wait for the calls that are under way."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    async def _list(self, caller: Caller, agent: str) -> list[types.Tool]:
        try:
            gate = await self._gates.for_listing(_entrance(caller, agent))
            return [self._listed(definition) for definition in await gate.tools(external=False)]
        except (CounterfoilError, db.StoreError) as error:
            status, message = _told_before_call(error)
            raise MCPError(
                types.INTERNAL_ERROR if status >= 500 else types.INVALID_REQUEST, message
            ) from None

    def _listed(self, definition: ToolDefinition) -> types.Tool:
        spec = self._services.catalogue.tools.get(definition.name)
        hints = spec and types.ToolAnnotations(read_only_hint=spec.read_only, idempotent_hint=spec.idempotent)
        return types.Tool(
            name=definition.name,
            description=definition.description,
            input_schema=definition.parameters,
            annotations=hints,
        )

    async def _check_headers(
        self, ctx: Context, caller: Caller, agent: str, params: types.CallToolRequestParams
    ) -> None:
        """An argument marked `x-mcp-header` must match its header. A hidden tool gives no sign of that."""
        spec = self._services.catalogue.tools.get(params.name)
        if spec and ctx.request and ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            wrong = validate_mcp_param_headers(spec.parameters, params.arguments or {}, ctx.request.headers)
            if wrong and any(tool.name == params.name for tool in await self._list(caller, agent)):
                raise MCPError(wrong.code, wrong.message)

    async def _call(
        self, caller: Caller, agent: str, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        name, arguments = params.name, json.dumps(params.arguments or {}, ensure_ascii=False)
        spec = self._services.catalogue.tools.get(name)
        read_only = spec is not None and spec.read_only
        try:
            digest = digest_of(name, arguments, outside=False)
            gate = await self._gates.for_call(_entrance(caller, agent), digest, read_only=read_only)
        except (CounterfoilError, db.StoreError) as error:
            return _error(*_told_before_call(error))
        if gate.is_external(name):
            return _error(400, NO_SUCH_TOOL)
        try:
            with lending_token(gate.run_id, caller.token):
                reply = await gate.call(name, arguments)
            files = [await _content_of(file) for file in reply.files]
        except BadRequest as error:
            return _error(400, str(error))
        except (CounterfoilError, db.StoreError) as error:
            report(f"A call in run {gate.run_id} was interrupted.", error)
            return _error(504, UNKNOWN)
        return self._waiting(gate.run_id, reply) if reply.status == "waiting" else _result(reply, files)

    def _waiting(self, run_id: str, reply: Reply) -> types.CallToolResult:
        told = json.loads(reply.content) | {"run": run_id, "requests": reply.pending}
        if template := self._approval_url:
            told["links"] = [approval_link(template, run_id, id) for id in reply.pending]
        return _text(json.dumps(told), is_error=True)


def _entrance(caller: Caller, agent: str) -> Entrance:
    return Entrance(caller.user, caller.client or UNNAMED_CLIENT, agent)


def _told_before_call(error: Exception) -> tuple[int, str]:
    """The log's own errors name its place and its keys, so only the operator reads those."""
    if isinstance(error, Forbidden | Unavailable):
        return error.status, str(error)
    report("A caller's gate can't be opened.", error)
    return 503, NO_GATE


def _result(reply: Reply, files: list[types.ContentBlock]) -> types.CallToolResult:
    if reply.status != "ok":
        return _text(reply.content, is_error=True)
    value = reply.result
    result = _text(as_text(value), is_error=False)
    result.content += files
    if reply.edited_arguments is not None:
        note = {name: told for name, told in json.loads(reply.content).items() if name != "result"}
        result.content.append(types.TextContent(text=json.dumps(note, ensure_ascii=False)))
    if isinstance(value, dict):
        result.structured_content = value
    return result


async def _content_of(file: File) -> types.ContentBlock:
    data = await as_base64(await file.read())
    if file.media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=file.media_type)
    if file.media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=file.media_type)
    uri = f"urn:sha256:{file.sha256}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=file.media_type, blob=data)
    )


def _error(code: int, message: str) -> types.CallToolResult:
    """In the form that a gate gives its own."""
    return _text(json.dumps({"status": "ERROR", "code": code, "message": message}), is_error=True)


def _text(text: str, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)
