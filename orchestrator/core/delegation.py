"""Grants: the root's, and a child's."""

from collections.abc import Mapping
from typing import Any

from counterfoil.credentials import Grant, Scope, ScopeError
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.checks import Case
from counterfoil.orchestrator.core.state import ROOT, AgentState, State
from counterfoil.orchestrator.core.trace import Refusal


def root_grant(state: State, catalogue: Catalogue) -> Grant:
    entry = state.request.agent
    tools = catalogue.reach[entry].usable_by(state.user)
    grant = within_own_scope(state, Grant.root(ROOT, entry, tools, catalogue.max_depth), catalogue)
    if state.request.scope is None:
        return grant
    return grant.narrow(state.request.scope, catalogue.known_kinds, state.now, strict=False)


def widest_child(state: State, parent: AgentState, name: str, catalogue: Catalogue) -> Grant:
    """The grant that a sub-agent gets if its parent narrows nothing."""
    grant = parent.grant.child(f"g{len(state.agents) + 1}", name, catalogue.reach[name].tools)
    return within_own_scope(state, grant, catalogue)


def within_own_scope(state: State, grant: Grant, catalogue: Catalogue) -> Grant:
    scope = catalogue.agents[grant.agent].scope
    return grant if scope is None else grant.narrow(scope, catalogue.known_kinds, state.now, strict=False)


def asked_scope(arguments: Mapping[str, Any]) -> Scope:
    narrowing = {name: value for name, value in arguments.items() if name not in ("agent", "task")}
    return Scope.model_validate(narrowing)


def room_for_agent(case: Case) -> Refusal | None:
    most = case.facts.catalogue.limits.max_agents
    if len(case.state.agents) < most:
        return None
    rule = f"a run may have at most {most} agents"
    return Refusal("limit", f"{rule} (Limits.max_agents)", hint=rule)


def narrows_parent(case: Case) -> Refusal | None:
    """Sets the case's `child_grant` if it passes."""
    state, parent, catalogue, arguments = case.state, case.agent, case.facts.catalogue, case.arguments or {}
    asked = asked_scope(arguments)
    if missing := ", ".join(tool for tool in asked.tools or () if tool not in parent.grant.tools):
        detail = f"grant {parent.grant.id} does not hold {missing}"
        return Refusal("scope", detail, hint=f"you cannot pass on {missing}")
    widest = widest_child(state, parent, arguments["agent"], catalogue)
    if asked.tools is not None:  # a tool that the parent holds and the child can't use is just left out
        asked = asked_scope({**arguments, "tools": [tool for tool in asked.tools if tool in widest.tools]})
    try:
        case.child_grant = widest.narrow(asked, catalogue.known_kinds, state.now, strict=True)
    except ScopeError as error:
        reason = "scope" if error.reason == "not_held" else "invalid_arguments"
        return Refusal(reason, str(error), hint=str(error))
    return None
