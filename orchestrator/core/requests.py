"""The request that a model is sent, built from the state alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.agents.messages import Message, ModelRequest, ToolDefinition
from counterfoil.agents.specs import DELEGATE, ToolSpec
from counterfoil.credentials import Constraint
from counterfoil.credentials.schemas import narrow_schema
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.state import AgentState, State

WITHDRAWN = Message(role="user", content="This run is left out of later requests.", correction=True)
"""Ends the messages of a run that its model refused, or that was too long for it. It is never sent."""

_TOOLS_OR_NONE = "Only these of its tools. Leave it out to pass on all: an empty list gives it no tools."
_NARROWING: dict[str, Any] = {
    "tools": {"type": "array", "items": {"type": "string"}, "description": "Only these of its tools."},
    "arguments": {
        "type": "object",
        "description": (
            'Limits by "argument" or "tool.argument": {"one_of": [...]}, {"min": x, "max": y} or '
            '{"under": "/path"}. Tools without a limited argument are dropped unless listed in `tools`.'
        ),
        "additionalProperties": {"type": "object"},
    },
    "totals": {
        "type": "object",
        "description": "The most that a numeric argument may add up to over all calls, by its name.",
        "additionalProperties": {"type": "number"},
    },
    "ttl": {"type": "number", "description": "Seconds that it may work for."},
    "depth": {"type": "integer", "description": "How many times it may delegate further down."},
    "max_calls": {"type": "integer", "description": "The most tool calls."},
    "max_tokens": {"type": "integer", "description": "The most model tokens."},
}


def model_request(
    state: State,
    agent: AgentState,
    catalogue: Catalogue,
    earlier: Sequence[Message],
    tools: tuple[ToolDefinition, ...],
) -> ModelRequest:
    """`earlier` is the session's history, which only the first agent sees."""
    spec = catalogue.agents[agent.name]
    history = () if agent.parent else _recent(usable(earlier), spec.max_history)
    return ModelRequest.model_construct(
        instructions=(agent.instructions or "") if spec.instructions is None else spec.instructions,
        messages=(*history, *agent.messages),
        tools=tools,
        turn=agent.turn,
        output_schema=spec.output_schema,
        conversation=f"{state.id}/{agent.grant.id}",
    )


def usable(history: Sequence[Message]) -> list[Message]:
    """A session's messages without those of its withdrawn runs."""
    kept: list[Message] = []
    run_start = 0
    for message in history:
        if _is_prompt(message):
            run_start = len(kept)
        if message.correction and message == WITHDRAWN:
            del kept[run_start:]
        else:
            kept.append(message)
    return kept


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.correction


def _recent(messages: Sequence[Message], most: int | None) -> Sequence[Message]:
    """Cut at a prompt, so that no call is parted from its result."""
    if most is None:
        return messages
    for start in range(max(0, len(messages) - most), len(messages)):
        if _is_prompt(messages[start]):
            return messages[start:]
    return ()


def definitions(state: State, agent: AgentState, catalogue: Catalogue) -> tuple[ToolDefinition, ...]:
    offer = agent.offer
    assert offer
    tools = tuple(
        _narrowed(catalogue.tools[name], limits)
        if (limits := agent.grant.tools[name])
        else catalogue.definitions[name]
        for name in offer.tools
    )
    delegates = {name: held for name, held in offer.delegates.items() if catalogue.agents[name].has_model}
    return (*tools, _delegate(state, delegates, catalogue)) if delegates else tools


def _narrowed(tool: ToolSpec, constraints: Mapping[str, Constraint]) -> ToolDefinition:
    properties = {
        name: narrow_schema(schema, constraints[name], tool.kinds[name], tool.parameters)
        if name in constraints
        else schema
        for name, schema in tool.parameters.get("properties", {}).items()
    }
    # An argument whose default is out of bounds has lost it, and can no longer be left out.
    needed = [name for name in constraints if name in properties and "default" not in properties[name]]
    required = list(dict.fromkeys([*tool.parameters.get("required", ()), *needed]))
    parameters = {**tool.parameters, "properties": properties, "required": required}
    return ToolDefinition(name=tool.name, description=tool.description, parameters=parameters)


def _delegate(state: State, delegates: Mapping[str, Sequence[str]], catalogue: Catalogue) -> ToolDefinition:
    lines = ["Hand a task to a sub-agent and get its answer. Give it no more authority than the task needs."]
    for name, tools in delegates.items():
        signatures = ", ".join(f"{tool}({', '.join(catalogue.kinds[tool])})" for tool in tools)
        lines.append(f"- {name}: {catalogue.agents[name].description} Tools: {signatures or 'none'}.")
    properties = {
        "agent": {"type": "string", "enum": list(delegates)},
        "task": {"type": "string", "description": "All that it needs to know: it sees nothing else."},
        **_NARROWING,
    }
    if state.rules.explains_no_tools:
        properties["tools"] = {**_NARROWING["tools"], "description": _TOOLS_OR_NONE}
    schema = {"type": "object", "properties": properties, "required": ["agent", "task"]}
    return ToolDefinition(name=DELEGATE, description="\n".join(lines), parameters=schema)
