"""The whole authorization rule. The filter asks it without arguments, and the check with them."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from counterfoil.agents.specs import AgentSpec, ApprovalSpec, ToolSpec
from counterfoil.credentials import Grant, Principal
from counterfoil.credentials.grants import add, amount
from counterfoil.orchestrator.core.facts import Facts, Refusal
from counterfoil.orchestrator.core.related import unrelated
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.events import Lookups

TRIAL_PERMISSION = "counterfoil:trial"


def gate(
    state: State,
    agent: AgentState,
    tool: ToolSpec,
    facts: Facts,
    call: CallState | None = None,
    lookups: Lookups | None = None,
) -> Refusal | None:
    """Why this agent may not use this tool, or make this call. None if it may."""
    arguments = call.arguments if call else None
    if refusal := without_graph(state, agent, tool, arguments, paid=bool(call and call.attempts)):
        return refusal
    if state.request.trial:
        return None if tool.read_only else Refusal("trial", "a trial run has read-only tools only")
    return unrelated(state.user, tool.requires, facts, state.now, arguments, lookups)


def without_graph(
    state: State, agent: AgentState, tool: ToolSpec, arguments: Mapping[str, Any] | None, *, paid: bool
) -> Refusal | None:
    """The user's permissions and the agent's grant. No lookup runs until these have passed."""
    return (
        (None if tool.public else unpermitted(state.user, tool.permission))
        or ungranted(agent.grant, tool, arguments)
        or (None if paid else overspent(agent, tool, arguments))
    )


def unpermitted(user: Principal | None, permission: str | None) -> Refusal | None:
    if user is None:
        return Refusal("permission", "the run has no user")
    if permission and not user.has(permission):
        return Refusal("permission", f"{user.id} lacks {permission}")
    return None


def ungranted(grant: Grant, tool: ToolSpec, arguments: Mapping[str, Any] | None) -> Refusal | None:
    if tool.name not in grant.tools:
        return Refusal("scope", f"grant {grant.id} does not hold {tool.name}")
    if arguments is not None and (name := grant.violation(tool.name, arguments, tool.kinds)):
        rule = f"{name} must be {grant.tools[tool.name][name]}"
        return Refusal("constraint", f"under grant {grant.id}, {rule}", hint=rule)
    return None


def overspent(agent: AgentState, tool: ToolSpec, arguments: Mapping[str, Any] | None) -> Refusal | None:
    for payer in agent.lineage():
        grant = payer.grant
        if grant.max_calls is not None and payer.calls_spent >= grant.max_calls:
            return Refusal(
                "budget", f"grant {grant.id} has made its {grant.max_calls} calls", "no calls are left"
            )
        for name, total in grant.totals.items():
            if arguments is None or name not in tool.kinds:
                continue
            left = add(total, payer.totals_spent.get(name, Decimal(0)).copy_negate())
            if (cost := amount(arguments.get(name))) is None or cost > left:  # none often means "all"
                rule = f"{name} has {left} left of a total of {total}"
                rule += ", and must be given as a number" if cost is None else ""
                return Refusal("budget", f"under grant {grant.id}, {rule}", hint=rule)
    return None


def agent_gate(
    state: State, agent: AgentSpec, facts: Facts, lookups: Lookups | None = None
) -> Refusal | None:
    """Why this user may not talk to this agent. Without `lookups`, it is the filter that asks."""
    if not agent.permission and not agent.requires:
        return None
    if (refusal := unpermitted(state.user, agent.permission)) or state.request.trial:
        return refusal
    return unrelated(state.user, agent.requires, facts, state.now, None if lookups is None else {}, lookups)


def approver_gate(
    state: State,
    call: CallState,
    rule: ApprovalSpec,
    by: Principal,
    facts: Facts,
    now: float,
    lookups: Lookups,
) -> Refusal | None:
    """Why `by` may not answer this approval request."""
    if by.tenant != state.tenant:
        return Refusal("tenant", f"{by.id} is of another tenant")
    if state.user and by.id == state.user.id and not rule.allow_self:
        return Refusal("self", f"{by.id} asked for this run, so someone else has to answer")
    return unpermitted(by, rule.permission) or unrelated(
        by, rule.requires, facts, now, call.arguments, lookups
    )
