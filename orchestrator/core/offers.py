"""The filter: which tools and sub-agents an agent is shown, and why the others are not."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from counterfoil.agents.specs import ASK, DELEGATE
from counterfoil.credentials import Grant
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core import checks
from counterfoil.orchestrator.core.checks import Case, agent_refusal
from counterfoil.orchestrator.core.delegation import widest_child, within_own_scope
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.questions import may_ask
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.core.trace import Refusal

CAUSES_GIVEN = 3
"""How many sub-agents, and tools of each, a denial gives the cause for."""


def offer(
    state: State, agent: AgentState, facts: Facts
) -> tuple[tuple[str, ...], dict[str, tuple[str, ...]]]:
    """The tools, and the sub-agents with theirs. The order never varies, so that prompt caches hold."""
    if checks.agents_allowed(Case(state, facts, agent, DELEGATE)):
        return (), {}
    held = facts.catalogue.own_tools[agent.name].intersection(agent.grant.tools)
    tools = tuple(name for name in sorted(held) if not unusable(Case(state, facts, agent, name)))
    return tools, _sub_agents(state, agent, facts)


def offers_questions(state: State, agent: AgentState, facts: Facts) -> bool:
    return facts.catalogue.agents[agent.name].asks and not why_hidden(state, agent, ASK, facts)


def unusable(case: Case) -> Refusal | None:
    """Why no call of a tool could pass, whatever its arguments."""
    return (
        checks.permission_held(case)
        or checks.tool_granted(case)
        or checks.within_budgets(case)
        or checks.fit_for_trial(case)
        or checks.user_related(case)
    )


def _sub_agents(state: State, parent: AgentState, facts: Facts) -> dict[str, tuple[str, ...]]:
    """Those that this user may use and that would have something to do, with their tools."""
    catalogue, found = facts.catalogue, dict[str, tuple[str, ...]]()
    if not parent.grant.depth:
        return found
    for name in catalogue.agents[parent.name].delegates:
        if agent_refusal(state, catalogue.agents[name], facts):
            continue
        child = _possible_child(state, parent, name, facts)
        below = list(_subtree(state, child.grant, facts))
        held = {tool for grant in below for tool in catalogue.own_tools[grant.agent] if tool in grant.tools}
        tools = tuple(tool for tool in sorted(held) if not unusable(Case(state, facts, child, tool)))
        # An agent that was never meant to have tools, such as a writer, needs none to be of use.
        if tools or any(not catalogue.reach[grant.agent].tools for grant in below):
            found[name] = tools
    return found


def _possible_child(state: State, parent: AgentState, name: str, facts: Facts) -> AgentState:
    return AgentState(widest_child(state, parent, name, facts.catalogue), parent, None, None)


def _subtree(state: State, top: Grant, facts: Facts) -> Iterator[Grant]:
    """Who could work under a grant, with which tools. Paths that meet are merged, as there can be many."""
    catalogue, level = facts.catalogue, [top]
    for _ in range(top.depth + 1):
        yield from level
        passed_on: dict[tuple[str, int], dict[str, Any]] = {}
        for grant in level:
            for name in catalogue.agents[grant.agent].delegates if grant.depth else ():
                passed_on.setdefault((name, grant.depth - 1), {}).update(grant.tools)
        level = []
        for (name, depth), tools in passed_on.items():
            if not agent_refusal(state, catalogue.agents[name], facts):
                grant = top.model_copy(update={"agent": name, "tools": tools, "depth": depth})
                level.append(within_own_scope(state, grant, catalogue))


# The judge's checks that a call asks only for what was on offer.


def was_offered(case: Case) -> Refusal | None:
    state, facts, agent = case.state, case.facts, case.agent
    if _lists(agent.offer, case.name):
        return None
    refusal = why_hidden(state, agent, case.name, facts)
    if not refusal and case.name == DELEGATE:
        refusal = _not_offered(state, agent, facts.catalogue.agents[agent.name].delegates, facts)
    refusal = refusal or Refusal("not_offered", f"{case.name} was not on offer")
    return refusal._replace(hidden="tool")


def _lists(offered: ev.ToolsOffered | None, name: str) -> bool:
    if offered is None:
        return False
    if name == DELEGATE:
        return bool(offered.delegates)
    return name in offered.tools or (name == ASK and offered.asks)


def sub_agent_allowed(case: Case) -> Refusal | None:
    state, facts, parent, name = case.state, case.facts, case.agent, (case.arguments or {})["agent"]
    if name not in facts.catalogue.agents[parent.name].delegates:
        refusal: Refusal | None = Refusal("unknown_agent", f"{parent.name} has no sub-agent {name}")
    elif not facts.catalogue.agents[name].has_model and not (case.call and case.call.outside):
        return Refusal(
            "unknown_agent", f"{name} has no model, so only `gate.delegate` can start it", hidden="agent"
        )
    else:
        spec = facts.catalogue.agents[name]
        refusal = agent_refusal(state, spec, facts, case.answers.lookups, case.questions)
    if parent.offer and name in parent.offer.delegates:
        return refusal
    refusal = refusal or _not_offered(state, parent, [name], facts)
    return refusal._replace(hidden="agent")


# For the operator: why something was not on offer.


def why_hidden(state: State, agent: AgentState, name: str, facts: Facts) -> Refusal | None:
    catalogue, case = facts.catalogue, Case(state, facts, agent, name)
    if name == DELEGATE and catalogue.agents[agent.name].delegates:
        if not agent.grant.depth:
            return Refusal("depth", f"grant {agent.grant.id} can't be passed on")
        return checks.agents_allowed(case)
    if name == ASK and catalogue.agents[agent.name].asks:
        return may_ask(case) or checks.agents_allowed(case)
    if name not in catalogue.tools:
        return Refusal("unknown_tool", "no tool has this name")
    if name not in catalogue.own_tools[agent.name]:
        return Refusal("not_offered", f"{name} is not one of {agent.name}'s own tools")
    return checks.agents_allowed(case) or unusable(case)


def _not_offered(state: State, parent: AgentState, names: Sequence[str], facts: Facts) -> Refusal:
    causes = {name: why_agent_hidden(state, parent, name, facts) for name in names[:CAUSES_GIVEN]}
    detail = "; ".join(f"{name} was not on offer: {cause.detail}" for name, cause in causes.items())
    return Refusal(_reason_among(causes.values(), otherwise="not_offered"), detail)


def why_agent_hidden(state: State, parent: AgentState, name: str, facts: Facts) -> Refusal:
    """What keeps the user from a sub-agent, or the sub-agent from its first few tools."""
    if refusal := agent_refusal(state, facts.catalogue.agents[name], facts):
        return refusal
    if refusal := why_hidden(state, parent, DELEGATE, facts):
        return refusal
    child, causes = _possible_child(state, parent, name, facts), {}
    for tool in sorted(facts.catalogue.reach[name].tools)[:CAUSES_GIVEN]:
        if refusal := unusable(Case(state, facts, child, tool)):
            causes[tool] = refusal
    detail = "none of its tools can be passed to it"
    if causes:
        detail += f" ({'; '.join(f'{tool}: {cause.detail}' for tool, cause in causes.items())})"
    return Refusal(_reason_among(causes.values(), otherwise="no_tools"), detail)


def _reason_among(causes: Iterable[Refusal], otherwise: str) -> str:
    """An outage must not pass for a lack of rights."""
    outage = any(cause.reason == "host_unavailable" for cause in causes)
    return "host_unavailable" if outage else otherwise
