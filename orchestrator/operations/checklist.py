"""The judge's trace in words. Order and outcomes are the trace's: this only says what each check is about."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from counterfoil.agents.specs import DELEGATE, AgentSpec, ApprovalSpec, RelatedSpec
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.checks import TRIAL_PERMISSION
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.known import in_words
from counterfoil.orchestrator.core.quotas import counting
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.trace import Trace


@dataclass(frozen=True, slots=True)
class Check:
    kind: str
    """What is checked. For the check that failed, it is the denial's reason."""
    passed: bool | None
    """None if it was not reached, or nobody has answered."""
    detail: str


Demands = Mapping[str, str | None]
"""What each check asks for. One that asks for nothing here is left out, unless it failed."""


def call_checks(
    state: State, facts: Facts, call: CallState, trace: Trace, verdict: ev.Decision
) -> list[Check]:
    chain = " → ".join(agent.name for agent in reversed(list(call.agent.lineage())))
    demands: dict[str, str | None] = {
        "offer": f"it is on offer to {call.agent.name}",
        "arguments": "its arguments are valid",
        "token": "the agent's token is valid",
        "agents": f"{_name(state.user)} may use {chain}" if state.rules.rechecks_agents else None,
    }
    if call.tool == DELEGATE:
        demands["sub_agent"] = f"{_name(state.user)} may use the sub-agent"
        demands["scope"] = f"the new grant lies within {call.agent.grant.id}"
        return _checks(trace, demands)
    tool = facts.catalogue.tools.get(call.tool)
    if tool is None:
        return _checks(trace, demands)
    grant = call.agent.grant
    constraints = [f"{name} is {rule}" for name, rule in grant.tools.get(tool.name, {}).items()]
    has_budget = any(a.grant.max_calls is not None or a.grant.totals for a in call.agent.lineage())
    demands |= {
        "permission": "the tool is public" if tool.public else _holding(state.user, tool.permission),
        "scope": f"grant {grant.id} holds {tool.name}",
        "constraint": " and ".join(constraints) or None,
        "budget": "the budgets of its chain cover it" if has_budget else None,
        "trial": "the tool is read-only" if state.request.trial else None,
        "relation": None if state.request.trial else _relating(state.user, tool.requires),
        "quota": " and ".join(f"it fits {quota}" for quota in counting(facts.catalogue, call)) or None,
    }
    checks = _checks(trace, demands)
    if tool.approval:
        checks.append(_approval(call, tool.approval, verdict))
    return checks


def _approval(call: CallState, approval: ApprovalSpec, verdict: ev.Decision) -> Check:
    if call.approved and call.answer:
        reached = isinstance(verdict, ev.CallAllowed)
        return Check("approval", True if reached else None, f"approved by {call.answer.by.id}")
    if isinstance(verdict, ev.CallAllowed):
        known = f": {in_words(verdict.targets)}" if verdict.targets else ""
        return Check("approval", True, f"none, for these arguments{known}")
    targets = verdict.targets if isinstance(verdict, ev.ApprovalRequested) else ()
    unknown = in_words(target for target in targets if not target.known)
    return Check("approval", None, f"by a holder of {approval.permission}{f': {unknown}' if unknown else ''}")


def entry_checks(state: State, entry: AgentSpec, trace: Trace) -> list[Check]:
    trial = state.request.trial
    demands = {
        "trial": _holding(state.user, TRIAL_PERMISSION) if trial else None,
        "permission": _holding(state.user, entry.permission) if entry.permission else "none is needed",
        "relation": None if trial else _relating(state.user, entry.requires),
    }
    return _checks(trace, demands)


def approver_checks(by: Principal, approval: ApprovalSpec, trace: Trace) -> list[Check]:
    demands = {
        "tenant": f"{by.id} is of the run's tenant",
        "self": None if approval.allow_self else f"{by.id} is not the requester",
        "permission": _holding(by, approval.permission),
        "relation": _relating(by, approval.requires),
    }
    return _checks(trace, demands)


def _checks(trace: Trace, demands: Demands) -> list[Check]:
    refusal = trace.refusal
    passed, rest = trace.names[: trace.passed], trace.names[trace.passed :]
    checks = [Check(name, True, demand) for name in passed if (demand := demands.get(name))]
    if refusal:
        detail = f"it was not on offer: {refusal.detail}" if rest[0] == "offer" else refusal.detail
        checks.append(Check(refusal.reason, False, detail))
        rest = [name for name in rest[1:] if name != refusal.reason]
    return checks + [Check(name, None, demand) for name in rest if (demand := demands.get(name))]


def _name(user: Principal | None) -> str:
    return user.id if user else "nobody"


def _holding(user: Principal | None, permission: str | None) -> str:
    return f"{_name(user)} holds {permission}" if permission else "the run has a user"


def _relating(user: Principal | None, needs: Iterable[RelatedSpec]) -> str | None:
    relations = " and ".join(map(str, needs))
    return f"{_name(user)} is {relations}" if relations else None
