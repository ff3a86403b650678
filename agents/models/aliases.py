"""Stand-in names for arguments such as `工号`. Claude and Gemini refuse a request that has one."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

from counterfoil.agents.messages import ModelReply, ModelRequest, ToolCall, ToolDefinition
from counterfoil.agents.models.history import is_object

_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Aliases:
    """Only the provider sees an alias. The gate and the log get the real name."""

    def __init__(self, tools: Sequence[ToolDefinition]) -> None:
        self._by_tool: dict[str, dict[str, str]] = {}
        for tool in tools:
            for name in tool.parameters.get("properties", ()):
                if not _PLAIN.fullmatch(name):
                    alias = f"arg_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
                    self._by_tool.setdefault(tool.name, {})[name] = alias

    def applied(self, request: ModelRequest) -> ModelRequest:
        if not self._by_tool:
            return request
        tools = [_with_aliases(tool, self._by_tool.get(tool.name, {})) for tool in request.tools]
        messages = [
            message.model_copy(update={"calls": _renamed(message.calls, self._by_tool)})
            for message in request.messages
        ]
        return request.model_copy(update={"tools": tuple(tools), "messages": tuple(messages)})

    def undone(self, reply: ModelReply) -> ModelReply:
        if not self._by_tool:
            return reply
        real_names = {
            tool: {alias: name for name, alias in aliases.items()} for tool, aliases in self._by_tool.items()
        }
        return reply.model_copy(update={"calls": _renamed(reply.calls, real_names)})


def _with_aliases(tool: ToolDefinition, aliases: Mapping[str, str]) -> ToolDefinition:
    if not aliases:
        return tool
    properties = {}
    for name, schema in tool.parameters["properties"].items():
        if name in aliases:  # the tool's description and its errors use the real name
            schema = schema if isinstance(schema, dict) else {}
            schema = schema | {"description": f"`{name}`. {schema.get('description', '')}".strip()}
        properties[aliases.get(name, name)] = schema
    required = [aliases.get(name, name) for name in tool.parameters.get("required", ())]
    parameters = tool.parameters | {"properties": properties, "required": required}
    return tool.model_copy(update={"parameters": parameters})


def _renamed(calls: Sequence[ToolCall], by_tool: Mapping[str, Mapping[str, str]]) -> tuple[ToolCall, ...]:
    result = []
    for call in calls:
        if (names := by_tool.get(call.name)) and is_object(call.arguments):
            given = json.loads(call.arguments)
            renamed = {names.get(name, name): value for name, value in given.items()}
            if len(renamed) == len(given):  # an argument given under both names is left for the gate to deny
                call = call.model_copy(update={"arguments": json.dumps(renamed, ensure_ascii=False)})
        result.append(call)
    return tuple(result)
