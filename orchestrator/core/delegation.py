"""Grants: the root's, a child's, and which children are on offer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from counterfoil.agents.specs import AgentSpec
from counterfoil.credentials import Grant, Scope, ScopeError
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.facts import Facts, Refusal
from counterfoil.orchestrator.core.gate import agent_gate, gate
from counterfoil.orchestrator.core.state import ROOT, AgentState, CallState, State

EXPLAINED = 3
"""How many sub-agents, and tools of each, a denial gives the cause for."""


def root_grant(state: State, catalogue: Catalogue) -> Grant:
    entry = catalogue.agents[state.request.agent]
    tools = catalogue.reach[entry.name].usable_by(state.user)
    grant = Grant.root(ROOT, entry.name, tools, catalogue.max_depth)
    for scope in (entry.scope, state.request.scope):
        if scope is not None:
            grant = grant.narrow(scope, catalogue.known_kinds, state.now, strict=False)
    return grant


def child_grant(state: State, call: CallState, facts: Facts, lookups: ev.Lookups) -> Grant | Refusal:
    parent, catalogue, arguments = call.agent, facts.catalogue, call.arguments or {}
    name = arguments["agent"]
    if name not in catalogue.agents or name not in catalogue.agents[parent.name].delegates:
        return Refusal("unknown_agent", f"{parent.name} has no sub-agent {name}")
    if refusal := agent_gate(state, catalogue.agents[name], facts, lookups):
        return refusal
    if not parent.offer or name not in parent.offer.delegates:
        return not_offered(state, parent, [name], facts)
    if len(state.agents) >= catalogue.limits.max_agents:
        rule = f"a run may have at most {catalogue.limits.max_agents} agents"
        return Refusal("limit", f"{rule} (Limits.max_agents)", rule)
    asked = asked_scope(arguments)
    if missing := [tool for tool in asked.tools or () if tool not in parent.grant.tools]:
        rule = f"you cannot pass on {', '.join(missing)}"
        return Refusal("scope", f"grant {parent.grant.id} does not hold {', '.join(missing)}", rule)
    grant = _widest_child(state, parent, catalogue.agents[name], catalogue)
    if asked.tools is not None:
        asked = asked_scope({**arguments, "tools": [tool for tool in asked.tools if tool in grant.tools]})
    try:
        return grant.narrow(asked, catalogue.known_kinds, state.now, strict=True)
    except ScopeError as error:
        return Refusal("scope" if error.reason == "not_held" else "invalid_arguments", str(error), str(error))


def asked_scope(arguments: Mapping[str, Any]) -> Scope:
    return Scope.model_validate({k: v for k, v in arguments.items() if k not in ("agent", "task")})


def on_offer(state: State, parent: AgentState, facts: Facts) -> dict[str, tuple[str, ...]]:
    """The sub-agents that this user may use and that would have something to do, with their tools."""
    catalogue = facts.catalogue
    offer = {}
    for name in catalogue.agents[parent.name].delegates if parent.grant.depth else ():
        if agent_gate(state, catalogue.agents[name], facts):
            continue
        grant = _widest_child(state, parent, catalogue.agents[name], catalogue)
        child, below = AgentState(grant, parent, None, None), [*_subtree(state, grant, facts)]
        own = {tool for held in below for tool in catalogue.own_tools[held.agent] if tool in held.tools}
        tools = tuple(tool for tool in sorted(own) if not gate(state, child, catalogue.tools[tool], facts))
        # An agent that was never meant to have tools, such as a writer, needs none to be of use.
        if tools or any(not catalogue.reach[held.agent].tools for held in below):
            offer[name] = tools
    return offer


def not_offered(state: State, parent: AgentState, names: Sequence[str], facts: Facts) -> Refusal:
    causes = []
    for name in names[:EXPLAINED]:
        closed = agent_gate(state, facts.catalogue.agents[name], facts)
        cause = closed.detail if closed else why_idle(state, parent, name, facts)
        causes.append(f"{name} was not on offer: {cause}")
    return Refusal("not_offered", "; ".join(causes))


def why_idle(state: State, parent: AgentState, name: str, facts: Facts) -> str:
    """For the operator: what keeps a sub-agent from its first few tools."""
    catalogue, causes = facts.catalogue, []
    if parent.grant.depth:
        grant = _widest_child(state, parent, catalogue.agents[name], catalogue)
        child = AgentState(grant, parent, None, None)
        for tool in sorted(catalogue.reach[name].tools)[:EXPLAINED]:
            if refusal := gate(state, child, catalogue.tools[tool], facts):
                causes.append(f"{tool}: {refusal.detail}")
    return "none of its tools can be passed to it" + (f" ({'; '.join(causes)})" if causes else "")


def _subtree(state: State, top: Grant, facts: Facts) -> Iterator[Grant]:
    """Who could work under a grant, with which tools. Paths that meet are merged, as there can be many."""
    catalogue, level = facts.catalogue, [top]
    for _ in range(top.depth + 1):
        yield from level
        passed: dict[tuple[str, int], dict[str, Any]] = {}
        for grant in level:
            for name in catalogue.agents[grant.agent].delegates if grant.depth else ():
                passed.setdefault((name, grant.depth - 1), {}).update(grant.tools)
        level = [
            _scoped(state, top.model_copy(update={"agent": name, "tools": tools, "depth": depth}), catalogue)
            for (name, depth), tools in passed.items()
            if not agent_gate(state, catalogue.agents[name], facts)
        ]


def _widest_child(state: State, parent: AgentState, spec: AgentSpec, catalogue: Catalogue) -> Grant:
    grant = parent.grant.child(f"g{len(state.agents) + 1}", spec.name, catalogue.reach[spec.name].tools)
    return _scoped(state, grant, catalogue)


def _scoped(state: State, grant: Grant, catalogue: Catalogue) -> Grant:
    scope = catalogue.agents[grant.agent].scope
    return grant if scope is None else grant.narrow(scope, catalogue.known_kinds, state.now, strict=False)
