"""A gate for LangChain's `create_agent`, and for LangGraph's `ToolNode`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn, Unpack

from counterfoil.agents import DefinitionError, ExternalTool, ToolError
from counterfoil.orchestrator import Gate
from counterfoil.orchestrator.adapters.calling import Call, for_model
from counterfoil.orchestrator.adapters.declaring import (
    Access,
    definitions_to_show,
    missing_extra,
    unseen_tool,
)
from counterfoil.orchestrator.operations.words import as_text

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.tools import tool as make_tool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.errors import GraphBubbleUp, GraphInterrupt
    from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode
    from langgraph.types import Command, interrupt
except ModuleNotFoundError as error:
    raise missing_extra("langgraph") from error

__all__ = ["GateMiddleware", "GatedToolNode", "declare", "visible_tools"]

AnyTool = BaseTool | Callable[..., Any]
Output = ToolMessage | Command[Any]
Execute = Callable[[ToolCallRequest], Awaitable[Output]]


def declare(tool: AnyTool, **access: Unpack[Access]) -> ExternalTool:
    """State who may call a LangChain tool. Its injected arguments are left out, as they are for the model."""
    function = convert_to_openai_tool(_as_tool(tool))["function"]
    description = function.get("description", "")
    return ExternalTool(function["name"], function["parameters"], description=description, **access)


async def visible_tools(tools: Sequence[AnyTool | dict[str, Any]]) -> list[BaseTool]:
    """What to bind to the model now: those of `tools` that the run's gate offers, and our own."""
    theirs = {tool.name: tool for tool in map(_as_tool, tools)}
    shown = []
    for definition in await definitions_to_show(_gate(), theirs):
        name, schema = definition.name, dict(definition.parameters)
        if name in theirs:
            shown.append(theirs[name].model_copy(update={"args_schema": schema}))
        else:
            shown.append(StructuredTool(name=name, description=definition.description, args_schema=schema))
    return shown


class GateMiddleware(AgentMiddleware[Any, Any]):
    """List it last, so that it sees the tools and the arguments as other middleware leaves them."""

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(request.override(tools=[*await visible_tools(request.tools)]))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Execute) -> Output:
        return await _call_through_gate(request, handler)

    def wrap_model_call(self, request: ModelRequest[Any], handler: object) -> NoReturn:
        _refuse_sync(request, handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: object) -> NoReturn:
        _refuse_sync(request, handler)


class GatedToolNode(ToolNode):
    """A `ToolNode` whose calls go through the run's gate."""

    def __init__(self, tools: Sequence[AnyTool], **options: Any) -> None:
        # Given only an async wrapper, a ToolNode would run its tools unwrapped under `invoke`.
        super().__init__(tools, wrap_tool_call=_refuse_sync, awrap_tool_call=_call_through_gate, **options)


async def _call_through_gate(request: ToolCallRequest, execute: Execute) -> Output:
    asked, task = request.tool_call, request.runtime.execution_info
    assert task, "every task of a graph has one"
    output: Output | None = None

    async def run(arguments: dict[str, Any]) -> Any:
        nonlocal output
        output = await execute(request.override(tool_call={**asked, "args": arguments}))
        message = _message_in(output, asked["id"])
        if message and message.status == "error":
            raise ToolError(message.text)
        return message.content if message else None

    call = Call(
        _gate(),
        asked["name"],
        asked["args"],
        origin=(task.task_id, asked["id"]),
        run=run if request.tool else None,
        pauses=(GraphInterrupt,),
        signals=(GraphBubbleUp,),
    )
    while (reply := await call.reply()).status == "waiting":
        # The value that resumes it is ignored. Only the gate knows whether the call was approved.
        interrupt({"run_id": call.gate.run_id, "pending": list(reply.pending), "tool_call": asked})
    if reply.status != "ok":
        return ToolMessage(reply.content, name=asked["name"], tool_call_id=asked["id"], status="error")
    if output is None:  # one of our tools, or a call that had run before
        return ToolMessage(as_text(for_model(reply)), name=asked["name"], tool_call_id=asked["id"])
    message = _message_in(output, asked["id"])
    if message and message.content != for_model(reply):
        message.content = as_text(for_model(reply))
    return output


def _message_in(output: object, call_id: str | None) -> ToolMessage | None:
    """The model's part of a tool's output, which may be a message, a `Command` or a list of those."""
    if isinstance(output, ToolMessage):
        return output if output.tool_call_id == call_id else None
    if isinstance(output, Command):
        return _message_in(output.update, call_id)
    if isinstance(output, dict):
        return _message_in(list(output.values()), call_id)
    if isinstance(output, list):
        return next(filter(None, (_message_in(part, call_id) for part in reversed(output))), None)
    return None


def _as_tool(tool: AnyTool | dict[str, Any]) -> BaseTool:
    if isinstance(tool, dict):
        raise unseen_tool(f"The provider's tool {tool.get('name') or tool.get('type') or [*tool]!r}")
    return tool if isinstance(tool, BaseTool) else make_tool(tool)


def _gate() -> Gate:
    gate = get_config().get("configurable", {}).get("gate")
    if not isinstance(gate, Gate):
        raise DefinitionError('This run has no gate. Pass config={"configurable": {"gate": gate}}.')
    return gate


def _refuse_sync(request: object, handler: object) -> NoReturn:
    raise DefinitionError("A gate is async. Run the graph with `ainvoke` or `astream`.")
