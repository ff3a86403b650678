"""A gate for an agent of the OpenAI Agents SDK.

The SDK can interrupt a run only from a tool's `needs_approval`, before its guardrails and hooks. So a call is
handed to the gate there. If it is allowed, its body waits until the SDK invokes the tool.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple, TypeVar, Unpack
from uuid import uuid4

from pydantic_core import from_json

from counterfoil.agents import DefinitionError, ExternalTool, ToolDefinition
from counterfoil.orchestrator import Gate
from counterfoil.orchestrator.adapters.calling import Call, log_attempt
from counterfoil.orchestrator.adapters.declaring import (
    Access,
    definitions_to_show,
    missing_extra,
    unseen_tool,
)
from counterfoil.orchestrator.operations.words import as_text

try:
    import agents as sdk
    from agents.tool import (
        get_function_tool_origin,
        invoke_function_tool,
        maybe_invoke_function_tool_failure_error_function,
        set_function_tool_failure_error_function,
    )
    from agents.tool_context import ToolContext
except ModuleNotFoundError as error:
    if error.name == "agents.tool":
        raise ImportError(
            f"{sdk!r} hides the OpenAI Agents SDK, which is also `agents`. Rename it."
        ) from error
    raise missing_extra("openai-agents") from error

__all__ = ["GatedAgent", "declare", "through"]

C = TypeVar("C")
Context = sdk.RunContextWrapper[Any]


class _Block(NamedTuple):
    gate: Gate
    calls: dict[tuple[str, str], "_HeldCall"]
    """Those that the SDK has yet to invoke, by its run and the model's id."""
    shown: dict[str, set[str]]
    """The names of the tools that each run's model was last shown."""


_BLOCK: ContextVar[_Block] = ContextVar("counterfoil_gate")


def declare(tool: sdk.FunctionTool, **access: Unpack[Access]) -> ExternalTool:
    """State who may call a function tool."""
    tool = _require_gateable(tool)
    return ExternalTool(tool.name, tool.params_json_schema, description=tool.description, **access)


@asynccontextmanager
async def through(gate: Gate) -> AsyncIterator[None]:
    """Every `GatedAgent` that is run or restored inside this block uses this gate."""
    block = _Block(gate, calls={}, shown={})
    token = _BLOCK.set(block)
    try:
        yield
    finally:
        _BLOCK.reset(token)
        await asyncio.gather(*(call.release() for call in block.calls.values()))


class GatedAgent(sdk.Agent[C]):
    """An `Agent` whose tools, those of its MCP servers included, are behind the gate given to `through`."""

    async def get_all_tools(self, run_context: sdk.RunContextWrapper[C]) -> list[sdk.Tool]:
        """The SDK asks before each model call, and when a run is resumed."""
        block, run = _block(), _run_name(run_context)
        for skipped in [key for key in block.calls if key[0] == run]:
            await block.calls.pop(skipped).release()
        for target in self.handoffs:
            if isinstance(target, sdk.Agent):
                _require_gated(target)
        if not isinstance(self.hooks, _Hooks):
            self.hooks = _Hooks(self.hooks)
        vars(run_context)["get_approval_status"] = partial(_approval_status, run_context)
        theirs = {tool.name: _require_gateable(tool) for tool in await super().get_all_tools(run_context)}
        shown = await definitions_to_show(block.gate, theirs)
        block.shown[run] = {definition.name for definition in shown}
        return [_gated_tool(definition, theirs.get(definition.name)) for definition in shown]


class _Skipped(Exception):
    """The SDK never invoked an allowed call, as when a guardrail rejects it."""


class _HeldCall:
    """A call that the gate has been given, and whose body waits for the SDK."""

    def __init__(
        self, name: str, arguments: Any, origin: tuple[str, str], theirs: sdk.FunctionTool | None
    ) -> None:
        loop = asyncio.get_running_loop()
        self._theirs = theirs
        self._allowed = loop.create_future()
        self._context: asyncio.Future[ToolContext[Any] | None] = loop.create_future()
        run = self._run if theirs else None
        self._call = Call(_block().gate, name, arguments, origin, run, pauses=(_Skipped,))
        self._reply = asyncio.create_task(self._call.reply())

    async def waits_for_approval(self) -> bool:
        await asyncio.wait([self._reply, self._allowed], return_when=asyncio.FIRST_COMPLETED)
        return self._reply.done() and self._reply.result().status == "waiting"

    async def invoke(self, context: ToolContext[Any]) -> Any:
        self._context.set_result(context)
        try:
            reply = await self._reply
        except Exception as error:
            if self._theirs and self._allowed.done() and not isinstance(error, sdk.ToolTimeoutError):
                message = await maybe_invoke_function_tool_failure_error_function(
                    function_tool=self._theirs, context=context, error=error
                )
                if message is not None:
                    return message
            raise
        if reply.status != "ok":
            return reply.content
        result = self._call.result(reply)
        return as_text(result) if result is reply.result else result

    async def release(self) -> None:
        self._context.set_result(None)
        await asyncio.gather(self._reply, return_exceptions=True)

    async def _run(self, arguments: dict[str, Any]) -> Any:
        assert self._theirs
        if not self._allowed.done():  # the gate may retry
            self._allowed.set_result(None)
        context = await asyncio.shield(self._context)
        if context is None:
            raise _Skipped
        context.tool_arguments = json.dumps(arguments)
        # The SDK would turn an exception into a result, which the log would then show as a success.
        tool = set_function_tool_failure_error_function(copy(self._theirs), None)
        return await invoke_function_tool(
            function_tool=tool, context=context, arguments=context.tool_arguments
        )


def _gated_tool(definition: ToolDefinition, theirs: sdk.FunctionTool | None) -> sdk.FunctionTool:
    async def needs_approval(context: Context, arguments: dict[str, Any], call_id: str) -> bool:
        calls, origin = _block().calls, (_run_name(context), call_id)
        if origin not in calls:
            calls[origin] = _HeldCall(definition.name, arguments, origin, theirs)
        return await calls[origin].waits_for_approval()

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        origin = (_run_name(context), context.tool_call_id)
        call = _block().calls.pop(origin, None) or _HeldCall(definition.name, arguments, origin, theirs)
        return await call.invoke(context)

    if theirs:
        tool = copy(theirs)  # with its guardrails
    else:
        tool = sdk.FunctionTool(definition.name, definition.description, {}, invoke, strict_json_schema=False)
    tool.params_json_schema = deepcopy(dict(definition.parameters))
    tool.on_invoke_tool, tool.needs_approval = invoke, needs_approval
    tool.timeout_seconds = None  # it applies inside the gate's call
    return copy(tool)  # a copy makes the schema strict, if the tool is


def _approval_status(context: Context, tool_name: str, call_id: str, **options: Any) -> bool | None:
    """The SDK skips `needs_approval` after `state.approve`, which must not count. `state.reject` stands."""
    if type(context).get_approval_status(context, tool_name, call_id, **options) is False:
        return False
    # On resuming, it first picks the calls to take up, and then asks about each of them as about a new one.
    if options.get("existing_pending"):
        return True
    # It would also interrupt for arguments that it can't read. Let those through, for the gate to deny.
    invocation = options.get("current_invocation")
    return True if invocation and not _is_json_object(invocation.arguments or "") else None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except ValueError:
        return False


class _Hooks(sdk.AgentHooks[Any]):
    """Ours, around the agent's own."""

    def __init__(self, theirs: sdk.AgentHooks[Any] | None) -> None:
        self._theirs = theirs or sdk.AgentHooks()
        for name in dir(self._theirs):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(self._theirs, name))

    async def on_handoff(self, context: Context, agent: sdk.Agent[Any], source: sdk.Agent[Any]) -> None:
        _require_gated(agent)  # a `Handoff` object shows its agent only now
        await self._theirs.on_handoff(context, agent, source)

    async def on_llm_end(self, context: Context, agent: sdk.Agent[Any], response: sdk.ModelResponse) -> None:
        block, run = _block(), _run_name(context)
        handoffs = {
            target.tool_name if isinstance(target, sdk.Handoff) else sdk.Handoff.default_tool_name(target)
            for target in agent.handoffs
        }
        expected = handoffs | block.shown[run]
        for item in response.output:
            if item.type == "function_call" and item.name not in expected:
                await log_attempt(Call(block.gate, item.name, item.arguments, (run, item.call_id)))
        await self._theirs.on_llm_end(context, agent, response)


def _run_name(context: Context) -> str:
    """The SDK keeps call ids apart only within a run, and runs have no id. `tool_input` is saved with one."""
    if context.tool_input is None:
        context.tool_input = {"counterfoil_run": uuid4().hex}
    return json.dumps(context.tool_input, sort_keys=True, default=str)


def _block() -> _Block:
    if block := _BLOCK.get(None):
        return block
    raise DefinitionError(
        "This run has no gate. Run and restore a GatedAgent in `async with through(gate):`."
    )


def _require_gated(agent: sdk.Agent[Any]) -> None:
    if not isinstance(agent, GatedAgent):
        raise DefinitionError(
            f"A handoff to {agent.name!r} would leave the gate. Make that a GatedAgent too."
        )


def _require_gateable(tool: sdk.Tool) -> sdk.FunctionTool:
    if not isinstance(tool, sdk.FunctionTool):
        raise unseen_tool(f"The {type(tool).__name__}")
    origin = get_function_tool_origin(tool)
    if origin and origin.type == sdk.ToolOriginType.AGENT_AS_TOOL:
        raise DefinitionError(f"The gate can't follow the agent inside {tool.name!r}. Use a handoff.")
    if tool.qualified_name != tool.name:
        raise DefinitionError(f"The gate knows no namespaces. Take {tool.qualified_name!r} out of its own.")
    if tool.output_json_schema is not None:
        raise DefinitionError(
            f"A denial wouldn't fit the output schema of {tool.name!r}. Declare that with returns= instead."
        )
    if tool.needs_approval is not False:
        raise DefinitionError(
            f"{tool.name!r} asks for the SDK's approval, which a gate ignores. "
            "Remove that, and declare the tool with approval=Approval(...)."
        )
    return tool
