"""Every tool and agent of one orchestrator, checked once at start-up."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from types import MappingProxyType
from typing import Literal, cast

from counterfoil.agents import access
from counterfoil.agents.access import Lookup, Related
from counterfoil.agents.agent import Agent, Models
from counterfoil.agents.errors import DefinitionError, defining
from counterfoil.agents.functions import tools_of
from counterfoil.agents.messages import Model
from counterfoil.agents.models import provider_and_name, resolve, warn_of_many_tools
from counterfoil.agents.specs import ASK, AgentSpec, ToolSpec, template_fields
from counterfoil.agents.tools import Tool, ToolSource
from counterfoil.agents.workflows import Workflow
from counterfoil.credentials import Scope
from counterfoil.credentials.constraints import NUMERIC
from counterfoil.credentials.subschemas import nested

LEAST_HISTORY_TOKENS = 400
"""With fewer, a summary has no room to say anything."""


@asynccontextmanager
async def open_toolkit(
    agents: Iterable[Agent],
    *,
    guards: Mapping[str, Related] | None = None,
    models: Mapping[str, Models] | None = None,
) -> AsyncIterator["Toolkit"]:
    """Connects the tool sources and checks every declaration. Raises DefinitionError."""
    found = _find_agents(agents)
    stack = AsyncExitStack()
    try:
        opened: dict[int, Sequence[Tool]] = {}
        offered: dict[str, list[Tool]] = {name: [] for name in found}
        for name, agent in found.items():
            for item in agent.tools:
                if isinstance(item, Agent):
                    raise DefinitionError(f"Agent {name!r}: {item.name!r} is an agent. Move it to delegates=")
                if id(item) not in opened and isinstance(item, ToolSource):
                    opened[id(item)] = await stack.enter_async_context(item.connect())
                elif id(item) not in opened:
                    with defining(f"Agent {name!r}"):
                        opened[id(item)] = tools_of(item)
                offered[name] += opened[id(item)]
        yield Toolkit(found, offered, guards or {}, models or {})
    finally:
        # Not `async with`: a source's task group would wrap the caller's exception in a group.
        await stack.aclose()


class Toolkit:
    """Holds nothing of any user or run."""

    def __init__(
        self,
        agents: Mapping[str, Agent],
        offered: Mapping[str, Sequence[Tool]],
        guards: Mapping[str, Related],
        models: Mapping[str, Models],
    ) -> None:
        tools = _by_name(tool for own in offered.values() for tool in own)
        self.tool_specs = {name: tool.spec() for name, tool in tools.items()}
        _check_guards(guards, self.tool_specs.values())
        for name, spec in self.tool_specs.items():
            if applying := [guard for argument, guard in guards.items() if argument in spec.kinds]:
                tools[name] = tools[name].guarded(applying)
                self.tool_specs[name] = tools[name].spec()
        self.tools: Mapping[str, Tool] = MappingProxyType(tools)
        self.agents: Mapping[str, Agent] = MappingProxyType(dict(agents))
        for name in models.keys() - agents.keys():
            raise DefinitionError(
                f"models= names {name!r}, which is no agent. Use one of: {', '.join(agents)}"
            )
        self._models = {name: _in_order(models.get(name, agent.model)) for name, agent in agents.items()}
        self.agent_specs: dict[str, AgentSpec] = {}
        for name, agent in agents.items():
            with defining(f"Agent {name!r}"):
                own, declared = self._models[name], _agent_spec(agent, offered[name], agents)
                counted = {"has_model": own is not None, "models": len(own or [None])}
                self.agent_specs[name] = declared.model_copy(update=counted)
                if agent.asks and ASK in tools:
                    raise DefinitionError(f"asks=True needs the name {ASK!r}. Rename that tool with name=")
                if own is None:
                    _check_without_model(agent)
                    continue
                _check_models(own, agent)
                for child in declared.delegates:
                    if self._models[child] is None:
                        raise DefinitionError(
                            f"it delegates to {child!r}, which has no model. Give that one model="
                        )
            tool_count = len(self.agent_specs[name].tools) + bool(agent.delegates) + agent.asks
            for model in own:
                warn_of_many_tools(name, model, tool_count)
        for name, agent in agents.items():
            if agent.scope is not None:
                with defining(f"Agent {name!r}"):
                    _check_scope(agent.scope, self._reachable(name))

    def model(self, agent: str, position: int = 0) -> Model:
        """A model given by name is made on first use, so that loading an app needs no API key."""
        models = self._models[agent]
        assert models, "an agent without one never takes a turn"
        position %= len(models)  # a run may have resumed on code with fewer
        if isinstance(model := models[position], str):
            model = models[position] = resolve(model)
        return model

    def lookups(self, name: str, part: Literal["tool", "approval", "agent"]) -> tuple[Lookup | None, ...]:
        """The lookup of each of the spec's requirements, in order."""
        if part == "approval":
            approval = self.tools[name].approval
            requires = None if approval is None else approval.requires
        else:
            requires = self.agents[name].requires if part == "agent" else self.tools[name].requires
        return tuple(related.lookup for related in access.each(requires))

    def check_scope(self, scope: Scope) -> None:
        """Refuses a host's scope with a misspelt name, which would not limit what it was meant to."""
        with defining("scope="):
            _check_scope(scope, self.tool_specs)

    def _reachable(self, agent: str) -> dict[str, ToolSpec]:
        names = [agent]
        for name in names:
            names += [child for child in self.agent_specs[name].delegates if child not in names]
        return {tool: self.tool_specs[tool] for name in names for tool in self.agent_specs[name].tools}


def _find_agents(given: Iterable[Agent]) -> dict[str, Agent]:
    found: dict[str, Agent] = {}
    queue = list(given)
    if not queue:
        raise DefinitionError("There is no agent. Give at least one")
    for agent in queue:
        if isinstance(agent, list | tuple):
            raise DefinitionError("Agents are given one by one, not in a list: write Orchestrator(*agents)")
        if not isinstance(agent, Agent):
            raise DefinitionError(
                f"{agent!r} is not an Agent. Wrap tools in one: Agent(name, model=, tools=[...])"
            )
        if agent.name not in found:
            found[agent.name] = agent
            queue += [child for child in agent.delegates if not isinstance(child, str)]
        elif found[agent.name] is not agent:
            raise DefinitionError(f"Two different agents are called {agent.name!r}. Rename one")
    return found


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool).identity != tool.identity:
            raise DefinitionError(
                f"Tool {tool.name!r}: two different tools have this name. Rename one with name=; "
                "agents that share a group of tools must share one instance of it"
            )
    return named


def _check_guards(guards: Mapping[str, Related], specs: Iterable[ToolSpec]) -> None:
    for argument, guard in guards.items():
        with defining(f"The guard on {argument!r}"):
            if not isinstance(guard, Related):
                raise DefinitionError(f"it must be a Related(...), not {guard!r}")
            if (fields := template_fields(guard.spec.object)) and argument not in fields:
                raise DefinitionError(
                    f"{guard.object!r} checks another argument. Put {{{argument}}} in its id"
                )
            for spec in specs:
                if any(argument in part.get("properties", ()) for part in nested(spec.parameters)[1:]):
                    raise DefinitionError(
                        f"tool {spec.name!r} has a field of that name inside an argument, where the guard "
                        "can't check it. Make it an argument of its own, or rename the field"
                    )
            if not any(argument in spec.kinds or spec.absent for spec in specs):
                raise DefinitionError(
                    "no tool has that argument, so it guards nothing. Correct it or remove it"
                )


def _in_order(given: Models | None) -> list[Model | str] | None:
    if given is None:
        return None
    return list(given) if isinstance(given, list | tuple) else [cast(Model | str, given)]


def _check_without_model(agent: Agent) -> None:
    if agent.checks:
        raise DefinitionError("it has no model, so its checks would never run. Give it model=")


def _check_models(models: Sequence[object], agent: Agent) -> None:
    if not models:
        raise DefinitionError("model= is an empty list. Give at least one")
    for model in models:
        _check_model(model)
        if isinstance(model, Workflow) and agent.max_history_tokens is not None:
            raise DefinitionError("a workflow can't write a summary. Leave max_history_tokens= out")


def _check_model(model: object) -> None:
    if isinstance(model, str):
        provider_and_name(model, DefinitionError)
    elif isinstance(model, type) or not isinstance(model, Model):
        raise DefinitionError(
            f"{model!r} is not a model. Give an object with `async def reply(request, emit)`; "
            "a generator function goes in Workflow(...)"
        )


def _agent_spec(agent: Agent, tools: Sequence[Tool], agents: Mapping[str, Agent]) -> AgentSpec:
    access.check_name(agent.name)
    if agent.permission is not None:
        access.check_permission(agent.permission)
    if not isinstance(agent.instructions, str) and not callable(agent.instructions):
        raise DefinitionError("instructions= takes text, or a function of (user, context)")
    if not isinstance(agent.description, str):
        raise DefinitionError("description= takes text")
    if not isinstance(agent.scope, Scope | None):
        raise DefinitionError("scope= takes a Scope(...)")
    if agent.max_history is not None and (type(agent.max_history) is not int or agent.max_history < 0):
        raise DefinitionError("max_history= takes a number of messages, zero or more")
    if (tokens := agent.max_history_tokens) is not None:
        if type(tokens) is not int or tokens < LEAST_HISTORY_TOKENS:
            raise DefinitionError(f"max_history_tokens= takes a whole number, {LEAST_HISTORY_TOKENS} or more")
        if agent.max_history is not None:
            raise DefinitionError("give max_history=, which drops old messages, or max_history_tokens=")
    if type(agent.asks) is not bool:
        raise DefinitionError("asks= takes True or False")
    for check in agent.checks:
        try:
            inspect.signature(check).bind("message", "ctx")
        except (TypeError, ValueError):
            raise DefinitionError("checks= takes functions of (message, ctx)") from None
    if agent.output is not None and {"type": "null"} in (agent.output_schema or {}).get("anyOf", ()):
        raise DefinitionError("an answer can't be None. Give output= a model with an optional field")
    delegates = [child if isinstance(child, str) else child.name for child in agent.delegates]
    for name in delegates:
        if name not in agents:
            raise DefinitionError(
                f"it delegates to {name!r}, and no agent has that name. Pass it to the orchestrator too"
            )
    return AgentSpec(
        name=agent.name,
        description=agent.description,
        instructions=agent.instructions if isinstance(agent.instructions, str) else None,
        tools=tuple(dict.fromkeys(tool.name for tool in tools)),
        delegates=tuple(dict.fromkeys(delegates)),
        permission=agent.permission,
        requires=access.related_specs(agent.requires, None),
        scope=agent.scope,
        output_schema=agent.output_schema,
        max_history=agent.max_history,
        max_history_tokens=agent.max_history_tokens,
        asks=agent.asks,
        checks=tuple(map(name_of_check, agent.checks)),
    )


def name_of_check(check: Callable[..., object]) -> str:
    return getattr(check, "__name__", type(check).__name__)


def _check_scope(scope: Scope, reachable: Mapping[str, ToolSpec]) -> None:
    for name in scope.tools or ():
        if name not in reachable:
            raise DefinitionError(
                f"the scope lists {name!r}, which is no tool within reach. Correct it or remove it"
            )
    kept = list(reachable.values()) if scope.tools is None else [reachable[name] for name in scope.tools]
    for key, constraint in scope.arguments.items():
        tool, argument = key.split(".", 1) if "." in key else (None, key)
        meant = [spec for spec in kept if tool in (None, spec.name)]
        having = [spec for spec in meant if argument in spec.kinds and not spec.absent]
        if not having and not any(spec.absent for spec in meant):
            raise DefinitionError(
                f"the scope constrains {key!r}, which is no argument of its tools. Correct it or remove it"
            )
        for spec in having:
            with defining(f"tool {spec.name!r}"):
                access.fitted(argument, constraint, spec.kinds[argument])
    for name in scope.totals:
        if not any(spec.kinds.get(name) in NUMERIC or spec.absent for spec in kept):
            raise DefinitionError(
                f"the scope totals {name!r}, which none of its tools has as a number. Correct or remove it"
            )
