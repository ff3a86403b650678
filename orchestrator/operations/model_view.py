"""What a model was sent, and what was kept from it. The log holds neither: both are derived on demand."""

from dataclasses import dataclass
from typing import NamedTuple

from counterfoil.agents.messages import ModelRequest
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.offers import why_agent_hidden, why_hidden
from counterfoil.orchestrator.core.requests import definitions, model_request
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.log.history import History
from counterfoil.orchestrator.operations.recording import Walk

_UNEXPLAINED = Refusal("unexplained", "the rules would show it: see `counterfoil replay`")


class Hidden(NamedTuple):
    kind: str
    name: str
    reason: str
    detail: str


@dataclass
class ModelView:
    request: ModelRequest
    hidden: list[Hidden]
    earlier: int
    """How many of the request's messages are from the session's earlier runs."""
    missing: str | None
    """Why those messages can't be read, if they can't."""


def model_view(walk: Walk, agent: AgentState) -> ModelView:
    state, catalogue, history = walk.state, walk.facts.catalogue, walk.recording.earlier
    messages = history.messages if isinstance(history, History) else ()
    request, _ = model_request(state, agent, catalogue, messages, definitions(state, agent, catalogue))
    return ModelView(
        request=request,
        hidden=hidden_from(state, agent, walk.facts),
        earlier=max(0, len(request.messages) - len(agent.messages)),
        missing=None if agent.parent or isinstance(history, History) else str(history),
    )


def hidden_from(state: State, agent: AgentState, facts: Facts) -> list[Hidden]:
    """Each of its own tools and sub-agents that is not in its offer, and why."""
    catalogue, offer, hidden = facts.catalogue, agent.offer, []
    assert offer
    for name in sorted(catalogue.own_tools[agent.name].difference(offer.tools)):
        refusal = why_hidden(state, agent, name, facts) or _UNEXPLAINED
        hidden.append(Hidden("tool", name, refusal.reason, refusal.detail))
    for name in catalogue.agents[agent.name].delegates:
        if name not in offer.delegates:
            refusal = why_agent_hidden(state, agent, name, facts)
            hidden.append(Hidden("agent", name, refusal.reason, refusal.detail))
    return hidden
