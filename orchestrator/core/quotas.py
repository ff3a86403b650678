"""What counts against a quota, and whether it fits.

A run's own quotas are counted here. What a user or a tenant has spent comes in with the inputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from counterfoil.agents.specs import ToolSpec
from counterfoil.credentials.grants import add, amount
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.checks import Case
from counterfoil.orchestrator.core.state import ROOT, AgentState, CallState, State
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.quota import NOTHING, Quota, Spending


def within_quotas(case: Case) -> Refusal | None:
    call = case.call
    if call is None or call.attempts:  # a retry was paid for by its first start
        return None
    for quota in counting(case.facts.catalogue, call):
        for name in sorted(quota.totals.keys() & case.tool.kinds.keys()):
            if amount((call.arguments or {}).get(name)) is None:  # many APIs read that as "everything"
                return _refusal(quota, f"{name} must be given as a number")
        if rule := overspending(quota, spent(case.state, quota), cost_of(call, [quota])):
            return _refusal(quota, rule)
    return None


def _refusal(quota: Quota, rule: str) -> Refusal:
    return Refusal("quota", f"under {quota}, {rule}", hint=f"under a quota, {rule}")


def out_of_tokens(state: State, agent: AgentState, catalogue: Catalogue) -> Quota | None:
    """A quota that lets this agent ask its model no more."""
    for quota in catalogue.quotas:
        if quota.max_tokens is not None and covers(quota, agent):
            tokens = _tokens_of_run(state, quota) if quota.per == "run" else spent(state, quota).tokens
            if tokens >= quota.max_tokens:
                return quota
    return None


def covers(quota: Quota, agent: AgentState) -> bool:
    return quota.agent is None or any(above.name == quota.agent for above in agent.lineage())


def counts(quota: Quota, call: CallState) -> bool:
    return (quota.tools is None or call.tool in quota.tools) and covers(quota, call.agent)


def counting(catalogue: Catalogue, call: CallState) -> list[Quota]:
    """The quotas that bound this call."""
    tool = catalogue.tools[call.tool]
    return [quota for quota in catalogue.quotas if bounds(quota, tool) and covers(quota, call.agent)]


def bounds(quota: Quota, tool: ToolSpec) -> bool:
    """Whether it limits the calls of a tool, when an agent that it covers makes them."""
    if quota.tools is not None and tool.name not in quota.tools:
        return False
    return quota.max_calls is not None or any(name in tool.kinds for name in quota.totals)


def cost_of(call: CallState, quotas: Iterable[Quota]) -> Spending:
    arguments = call.arguments or {}
    names = sorted({name for quota in quotas for name in quota.totals if name in arguments})
    return Spending(calls=1, totals={name: amount(arguments[name]) or Decimal(0) for name in names})


def overspending(quota: Quota, so_far: Spending, cost: Spending) -> str | None:
    """The bound that some calls would pass, in words. Tokens are known only once they are spent."""
    if quota.max_calls is not None and cost.calls and so_far.calls + cost.calls > quota.max_calls:
        return f"all {quota.max_calls} calls are spent"
    for name, total in quota.totals.items():
        if name in cost.totals and add(so_far.totals.get(name, Decimal(0)), cost.totals[name]) > total:
            return f"{name} has {left_of(quota, so_far, name)} left of a total of {total}"
    return None


def left_of(quota: Quota, so_far: Spending, name: str) -> Decimal:
    return max(Decimal(0), add(quota.totals[name], so_far.totals.get(name, Decimal(0)).copy_negate()))


@dataclass(slots=True)
class _Tally:
    """What the first `counted` calls of a run have spent of one quota."""

    counted: int = 0
    spending: Spending = NOTHING


def spent(state: State, quota: Quota) -> Spending:
    if quota.per == "run":
        return _spent_by_run(state, quota)
    charged = state.spending.get(quota.counter, NOTHING)
    # A dry fork's calls are charged to nobody, but it meets the quota where a real run would.
    return charged + _spent_by_run(state, quota) if state.request.dry else charged


def _spent_by_run(state: State, quota: Quota) -> Spending:
    tally, made = state.cached((quota.counter, *quota.totals), _Tally), state.agents[ROOT].made
    for call in (state.calls[id] for id in made[tally.counted :]):
        if counts(quota, call):
            tally.spending += cost_of(call, [quota])
    tally.counted = len(made)
    return tally.spending


def _tokens_of_run(state: State, quota: Quota) -> int:
    """An agent's count includes those below it, so only the topmost that are covered are added up."""
    topmost = (
        agent
        for agent in state.agents.values()
        if covers(quota, agent) and not (agent.parent and covers(quota, agent.parent))
    )
    return sum(agent.tokens_spent for agent in topmost)
