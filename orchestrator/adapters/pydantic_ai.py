"""A gate for a Pydantic AI agent, as a capability of each run."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from counterfoil.agents import ExternalTool
from counterfoil.orchestrator import Gate
from counterfoil.orchestrator.adapters.calling import Call, log_attempt
from counterfoil.orchestrator.adapters.declaring import (
    Access,
    definitions_to_show,
    missing_extra,
    unseen_tool,
)

try:
    from pydantic_ai import ModelResponse, RunContext, Tool, ToolDefinition, ToolReturn
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import (
        ApprovalRequired,
        CallDeferred,
        ModelRetry,
        SkipToolExecution,
        ToolFailed,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
except ModuleNotFoundError as error:
    raise missing_extra("pydantic-ai") from error

__all__ = ["Gated", "declare"]

ANY_OBJECT = SchemaValidator(core_schema.dict_schema())
"""The gate judges the model's own JSON. The tool's validators run afterwards, on what was judged."""


def declare(tool: Tool[Any] | ToolDefinition | Callable[..., Any], **access: Unpack[Access]) -> ExternalTool:
    """State who may call a Pydantic AI tool, or the function behind one."""
    if not isinstance(tool, ToolDefinition):
        tool = (tool if isinstance(tool, Tool) else Tool(tool)).tool_def
    return ExternalTool(tool.name, tool.parameters_json_schema, description=tool.description or "", **access)


@dataclass
class Gated(AbstractCapability[Any]):
    """`agent.run(..., capabilities=[Gated(gate)])` puts all of that run's tools behind the gate."""

    gate: Gate

    def get_ordering(self) -> CapabilityOrdering:
        """Around every other capability, since those may add tools."""
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GatedToolset(toolset, self.gate)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        for tool in request_context.model_request_parameters.native_tools:
            # Pydantic AI adds this search by itself. It only finds tools that the gate has offered.
            if not tool.optional or tool.kind != "tool_search":
                raise unseen_tool(f"The provider's tool {tool.kind!r}")
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        parameters = request_context.model_request_parameters
        shown = {tool.name for tool in (*parameters.function_tools, *parameters.output_tools)}
        for part in response.tool_calls:
            if part.tool_name not in shown:
                origin = (response.timestamp.isoformat(), part.tool_call_id)
                await log_attempt(Call(self.gate, part.tool_name, part.args or {}, origin))
        return response


@dataclass(kw_only=True)
class _GatedTool(ToolsetTool[Any]):
    theirs: ToolsetTool[Any] | None
    """None for one of our own tools."""


@dataclass
class _GatedToolset(WrapperToolset[Any]):
    gate: Gate

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        shown: dict[str, ToolsetTool[Any]] = {}
        for offered in await definitions_to_show(self.gate, tools):
            theirs = tools.get(offered.name)
            if theirs and theirs.tool_def.kind == "external":
                raise unseen_tool(f"The deferred tool {offered.name!r}")
            definition = (
                theirs.tool_def
                if theirs
                else ToolDefinition(name=offered.name, description=offered.description)
            )
            shown[offered.name] = _GatedTool(
                toolset=self,
                tool_def=replace(definition, parameters_json_schema=dict(offered.parameters)),
                max_retries=theirs.max_retries if theirs else ctx.max_retries,
                args_validator=ANY_OBJECT,
                theirs=theirs,
            )
        return shown

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _GatedTool)
        theirs = tool.theirs
        returned: Any = None

        async def run(arguments: dict[str, Any]) -> Any:
            nonlocal returned
            assert theirs
            # Resuming after the gate's wait doesn't answer a question that the function has yet to ask.
            has_asked = call.times_paused > 0 or theirs.tool_def.kind == "unapproved"
            context = replace(ctx, tool_call_approved=ctx.tool_call_approved and has_asked)
            validated = await _validate(theirs, arguments, context)
            returned = await self.wrapped.call_tool(name, validated, context, theirs)
            return returned.return_value if isinstance(returned, ToolReturn) else returned

        response = next(message for message in reversed(ctx.messages) if isinstance(message, ModelResponse))
        call = Call(
            self.gate,
            name,
            tool_args,
            origin=(response.timestamp.isoformat(), ctx.tool_call_id),
            run=run if theirs else None,
            pauses=(ApprovalRequired, CallDeferred),
            signals=(ModelRetry, ToolFailed, SkipToolExecution, ValidationError),
        )
        reply = await call.reply()
        if reply.status == "waiting":
            raise ApprovalRequired({"run_id": self.gate.run_id, "pending": list(reply.pending)})
        if reply.status != "ok":
            raise ToolFailed(reply.content)
        result = call.result(reply)
        return replace(returned, return_value=result) if isinstance(returned, ToolReturn) else result


async def _validate(
    tool: ToolsetTool[Any], arguments: dict[str, Any], ctx: RunContext[Any]
) -> dict[str, Any]:
    validated: dict[str, Any] = tool.args_validator.validate_json(
        json.dumps(arguments), context=ctx.validation_context
    )
    if tool.args_validator_func and inspect.isawaitable(check := tool.args_validator_func(ctx, **validated)):
        await check
    return validated
