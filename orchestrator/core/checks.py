"""The single checks that `judge` puts in order. Each gives a refusal, or None if it passes.

The filter makes some of them too, on a case with no call. They then ask whether any call could pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from counterfoil.agents.specs import AgentSpec, ApprovalSpec, ToolSpec
from counterfoil.credentials import Grant, Principal
from counterfoil.credentials.constraints import admits
from counterfoil.credentials.grants import add, amount
from counterfoil.orchestrator.core.facts import Answers, Facts
from counterfoil.orchestrator.core.known import targets_of
from counterfoil.orchestrator.core.related import never_related, unrelated
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.core.trace import Question, Refusal
from counterfoil.orchestrator.events import Lookups, Target

TRIAL_PERMISSION = "counterfoil:trial"
NO_USER = Refusal("permission", "the run has no user")
NO_ANSWERS = Answers()


@dataclass(slots=True)
class Case:
    """One agent's use of one tool."""

    state: State
    facts: Facts
    agent: AgentState
    name: str
    """Of the tool."""
    call: CallState | None = None
    answers: Answers = NO_ANSWERS
    questions: list[Question] = field(default_factory=list)
    """Those that the checks have put to the graph."""
    child_grant: Grant | None = None
    """Of a delegation that has passed."""
    targets: tuple[Target, ...] = ()
    """Of a call that needs no approval if they are known."""

    @property
    def tool(self) -> ToolSpec:
        return self.facts.catalogue.tools[self.name]

    @property
    def arguments(self) -> Mapping[str, Any] | None:
        return self.call.arguments if self.call else None


# Is the call fit to be judged?


def small_enough(case: Case) -> Refusal | None:
    most = case.facts.catalogue.limits.max_argument_bytes
    if case.call and len(case.call.raw.encode()) > most:
        rule = f"arguments may take at most {most} bytes"
        return Refusal("limit", f"{rule} (Limits.max_argument_bytes)", hint=rule)
    return None


def arguments_readable(case: Case) -> Refusal | None:
    if case.arguments is None:
        problem = case.answers.problem or "the arguments could not be read"
        return Refusal("invalid_arguments", problem, hint=problem)
    return None


def token_valid(case: Case) -> Refusal | None:
    return None if case.answers.token_valid else Refusal("token", "the agent has no valid token")


def host_answered(case: Case) -> Refusal | None:
    return None if case.answers.host_answered else Refusal("host_unavailable", "the host did not answer")


def tool_exists(case: Case) -> Refusal | None:
    """It was on offer, but the run may have resumed on changed code since."""
    if case.name in case.facts.catalogue.own_tools[case.agent.name]:
        return None
    started_before = case.call and case.call.attempts
    detail = f"{case.agent.name} no longer has this tool"
    return Refusal("unknown_tool", detail, hidden=None if started_before else "tool")


# May the user use the agents?


def agents_allowed(case: Case) -> Refusal | None:
    """The user must still be allowed the run, and every agent from the entry down to this one."""
    state, facts = case.state, case.facts
    if not state.rules.rechecks_agents:
        return None
    if refusal := trial_permitted(state):
        return refusal
    for agent in case.agent.lineage():
        lookups = case.answers.agent_lookups.get(agent.name, {}) if case.call else None
        if refusal := agent_refusal(
            state, facts.catalogue.agents[agent.name], facts, lookups, case.questions
        ):
            return refusal._replace(detail=f"{refusal.detail}, which the agent {agent.name} needs")
    return None


def agent_refusal(
    state: State,
    agent: AgentSpec,
    facts: Facts,
    lookups: Lookups | None = None,
    questions: list[Question] | None = None,
) -> Refusal | None:
    """Why the user may not use this agent. Without `lookups`, it is the filter that asks."""
    return agent_permission(state, agent) or agent_relations(state, agent, facts, lookups, questions)


def trial_permitted(state: State) -> Refusal | None:
    return unpermitted(state, TRIAL_PERMISSION) if state.request.trial else None


def agent_permission(state: State, agent: AgentSpec) -> Refusal | None:
    open_to_anyone = not agent.permission and not agent.requires
    return None if open_to_anyone else unpermitted(state, agent.permission)


def agent_relations(
    state: State, agent: AgentSpec, facts: Facts, lookups: Lookups | None, questions: list[Question] | None
) -> Refusal | None:
    if not agent.requires or state.request.trial:
        return None
    if state.user is None:
        return NO_USER
    if lookups is None:
        return never_related(state, facts, state.user, agent.requires)
    return unrelated(state, facts, state.user, agent.requires, {}, lookups, questions)


# May the user use the tool, and may the agent?


def permission_held(case: Case) -> Refusal | None:
    tool = case.tool
    return None if tool.public else unpermitted(case.state, tool.permission)


def unpermitted(state: State, permission: str | None) -> Refusal | None:
    """Why the run's user doesn't count as holding a permission. Without one, any user will do."""
    if state.user is None:
        return NO_USER
    if not permission or state.holds(permission):
        return None
    return lacking(state.user, permission, host_answered=not state.request.unanswered)


def lacking(user: Principal, permission: str, *, host_answered: bool) -> Refusal:
    if host_answered:
        return Refusal("permission", f"{user.id} lacks {permission}")
    return Refusal("host_unavailable", f"the permission source did not say if {user.id} holds {permission}")


def tool_granted(case: Case) -> Refusal | None:
    grant = case.agent.grant
    if case.name in grant.tools:
        return None
    return Refusal("scope", f"grant {grant.id} does not hold {case.name}")


def within_constraints(case: Case) -> Refusal | None:
    grant = case.agent.grant
    if name := grant.violation(case.name, case.arguments or {}, case.tool.kinds):
        rule = f"{name} must be {grant.tools[case.name][name]}"
        return Refusal("constraint", f"under grant {grant.id}, {rule}", hint=rule)
    return None


def within_budgets(case: Case) -> Refusal | None:
    if case.call and case.call.attempts:  # a retry was paid for by its first start
        return None
    for payer in case.agent.lineage():
        grant = payer.grant
        if grant.max_calls is not None and payer.calls_spent >= grant.max_calls:
            detail = f"grant {grant.id} has made its {grant.max_calls} calls"
            return Refusal("budget", detail, hint="no calls are left")
        if case.arguments is not None and (rule := _total_passed(payer, case.tool, case.arguments)):
            return Refusal("budget", f"under grant {grant.id}, {rule}", hint=rule)
    return None


def _total_passed(payer: AgentState, tool: ToolSpec, arguments: Mapping[str, Any]) -> str | None:
    for name, total in payer.grant.totals.items():
        if name not in tool.kinds:
            continue
        left = add(total, payer.totals_spent.get(name, Decimal(0)).copy_negate())
        rule = f"{name} has {left} left of a total of {total}"
        cost = amount(arguments.get(name))
        if cost is None:  # A missing amount is denied, because many APIs read it as "everything".
            return f"{rule}, and must be given as a number"
        if cost > left:
            return rule
    return None


def fit_for_trial(case: Case) -> Refusal | None:
    if case.state.request.trial and not case.tool.read_only:
        return Refusal("trial", "a trial run has read-only tools only")
    return None


def user_related(case: Case) -> Refusal | None:
    state, needs = case.state, case.tool.requires
    if not needs or state.request.trial:
        return None
    if state.user is None:
        return NO_USER
    if case.arguments is None:
        return never_related(state, case.facts, state.user, needs)
    return unrelated(
        state, case.facts, state.user, needs, case.arguments, case.answers.lookups, case.questions
    )


# Does it wait?


def approval_needed(case: Case) -> ApprovalSpec | None:
    """Sets the case's `targets`."""
    tool, approval, call, arguments = case.tool, case.tool.approval, case.call, case.arguments or {}
    if approval is None or call is None or call.approved:
        return None
    if not approval.unless and not approval.known:
        return approval
    if approval.known:
        case.targets = targets_of(case.state, case.facts.catalogue, call, case.answers.earlier_targets)
    constraints_hold = all(
        name in arguments and admits(constraint, arguments[name], tool.kinds[name])
        for name, constraint in approval.unless.items()
    )
    return None if constraints_hold and all(target.known for target in case.targets) else approval
