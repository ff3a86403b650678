"""A run at a glance: its figures, its answer and the tree of its agents."""

from typing import Any, NamedTuple

from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import ROOT, AgentState, State
from counterfoil.orchestrator.operations.words import as_text


def summary(state: State) -> dict[str, Any]:
    request, calls = state.request, state.calls.values()
    return {
        "id": state.id,
        "requested_at": moment(request.at),
        "user": request.user and request.user.id,
        "tenant": state.tenant,
        "session": request.session,
        "agent": request.agent,
        "trial": request.trial,
        "client": request.client,
        "forked_from": request.fork and request.fork.run,
        "dry": request.dry,
        "status": state.status,
        "reason": state.ending and state.ending.reason,
        "error": state.ending and state.ending.message,
        "prompt": request.prompt,
        "output": state.agents[ROOT].output if state.status == "completed" and ROOT in state.agents else None,
        "calls": sum(call.attempts > 0 for call in calls),
        "denials": sum(call.denial is not None for call in calls),
        "pending": sum(call.question is None for call in state.waiting.values()),
        "unknown": sum(call.unknown for call in calls),
    }


def answer(state: State) -> str:
    """The run's answer, or why it has none."""
    if state.status == "completed" and (root := state.agents.get(ROOT)):
        return as_text(root.output)
    return (state.ending and state.ending.message) or ""


class Hop(NamedTuple):
    grant: str
    parent: str | None
    agent: str
    level: int
    tools: int
    gave_up: list[str]
    outcome: str | None


def hops(state: State) -> list[Hop]:
    """Every agent, each followed by those it delegated to."""
    children: dict[AgentState | None, list[AgentState]] = {}
    for agent in state.agents.values():
        children.setdefault(agent.parent, []).append(agent)
    found, pending = [], [(root, 0) for root in children.get(None, [])]
    while pending:
        agent, level = pending.pop()
        grant, parent = agent.grant, agent.parent.grant if agent.parent else None
        outcome = (agent.ending.reason or "finished") if agent.ending else None
        gave_up = [*map(_as_a_limit, grant.gave_up(parent))] if parent else []
        found.append(
            Hop(
                grant.id, parent.id if parent else None, agent.name, level, len(grant.tools), gave_up, outcome
            )
        )
        pending += [(child, level + 1) for child in reversed(children.get(agent, []))]
    return found


def _as_a_limit(phrase: str) -> str:
    """Among what an agent gave up, "a time limit" would read as one that was lifted."""
    return f"under {phrase}" if phrase.endswith("time limit") else phrase
