"""An agent's `checks`: the host sees each prompt before the model does, and each answer before it counts."""

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.core.turns import send_back, stop


def on_checked(state: State, event: ev.CheckAnswered, facts: Facts) -> Decisions:
    agent = state.agents[event.grant]
    if agent.ending:
        return
    if event.outcome == "passed":
        if agent.checking == "answer":
            yield ev.AgentEnded(grant=event.grant)
    elif event.outcome == "sent_back" and agent.checking == "answer":
        yield from send_back(state, agent, event.message, facts, unusable_prompt=True)
    elif event.outcome == "unanswered":
        message = f"The check {event.check} of {agent.name} gave no answer."
        yield from stop(state, agent, "host_unavailable", message, facts, unusable_prompt=True)
    else:
        yield from stop(state, agent, "check_refused", event.message, facts, unusable_prompt=True)
