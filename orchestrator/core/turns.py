"""An agent's turns: the filter, the request, the reply, and how the agent ends."""

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.calls import deny, interrupt, screen
from counterfoil.orchestrator.core.delegation import on_offer
from counterfoil.orchestrator.core.facts import Decisions, Facts, Refusal
from counterfoil.orchestrator.core.gate import gate
from counterfoil.orchestrator.core.state import AgentState, State

_CODES = {"revoked": 403, "expired": 403, "cancelled": 403, "budget": 403}


def take_turn(state: State, agent: AgentState, facts: Facts) -> Decisions:
    most = facts.catalogue.limits.max_turns
    if agent.replies >= most:
        message = f"{agent.name} used all of its {most} turns (Limits.max_turns)."
        yield from stop(state, agent, "limit", message, facts)
    elif any(
        a.grant.max_tokens is not None and a.tokens_spent >= a.grant.max_tokens for a in agent.lineage()
    ):
        yield from stop(state, agent, "budget", f"{agent.name}'s budget of model tokens is spent.", facts)
    else:
        tools, delegates = offered(state, agent, facts), on_offer(state, agent, facts)
        if not agent.offer or (agent.offer.tools, agent.offer.delegates) != (tools, delegates):
            yield ev.ToolsOffered(grant=agent.grant.id, tools=tools, delegates=delegates)
        yield ev.ModelRequested(grant=agent.grant.id, history=agent.history)


def offered(state: State, agent: AgentState, facts: Facts) -> tuple[str, ...]:
    """The filter. Its order never varies, so that providers' prompt caches hold."""
    catalogue = facts.catalogue
    held = catalogue.own_tools[agent.name].intersection(agent.grant.tools)
    return tuple(name for name in sorted(held) if not gate(state, agent, catalogue.tools[name], facts))


def on_replied(state: State, event: ev.ModelReplied, facts: Facts) -> Decisions:
    agent, reply, limits = state.agents[event.grant], event.reply, facts.catalogue.limits
    if agent.ending:
        return
    if reply.stop == "refusal":
        yield from stop(state, agent, "refusal", f"{agent.name}'s model refused to answer.", facts)
    elif reply.calls:
        refusal = None
        if reply.stop == "length":
            rule = "your reply was cut off at the length limit, so none of its calls ran: make it shorter"
            refusal = Refusal("truncated", "the reply was cut off at the length limit", rule)
        elif len(reply.calls) > limits.max_calls_per_turn:
            rule = f"a reply may hold at most {limits.max_calls_per_turn} calls"
            refusal = Refusal("limit", f"{rule} (Limits.max_calls_per_turn)", rule)
        for call in tuple(agent.calls):
            if denial := deny(call, refusal, facts) if refusal else screen(state, call, facts):
                yield denial
    elif reply.stop == "length":
        message = f"{agent.name}'s answer was cut off at the model's length limit."
        yield from stop(state, agent, "truncated", message, facts)
    elif event.problem is None:
        yield ev.AgentEnded(grant=event.grant)
    elif agent.corrections < limits.max_corrections:
        yield ev.OutputRejected(grant=event.grant, message=event.problem)
    else:
        message = f"{agent.name} gave no valid answer: {event.problem}"
        yield from stop(state, agent, "invalid_output", message, facts)


def on_failed(state: State, event: ev.ModelFailed, facts: Facts) -> Decisions:
    agent, limits = state.agents[event.grant], facts.catalogue.limits
    if agent.ending:
        return
    backoff = min(limits.backoff_seconds * 2 ** min(agent.failures - 1, 30), limits.max_backoff_seconds)
    seconds = max(backoff, event.retry_after or 0)
    if (
        event.retryable
        and agent.failures < limits.max_model_attempts
        and seconds <= limits.max_backoff_seconds
    ):
        yield ev.ModelPostponed(grant=event.grant, seconds=seconds)
    else:
        # The cause is for the operator: a parent's model hears only that it failed.
        cause = "." if agent.parent else f": {event.error}"
        yield from stop(state, agent, "model_error", f"{agent.name}'s model failed{cause}", facts)


def stop(state: State, agent: AgentState, reason: str, message: str, facts: Facts) -> Decisions:
    """End an agent and its subtree, leaving every call with exactly one result."""
    for call in tuple(agent.calls):
        if call.phase == "settled":
            continue
        if call.child:
            yield from stop(state, call.child, reason, message, facts)
        elif call.phase == "running":
            yield interrupt(call, facts, retry=False)
        else:
            yield deny(call, Refusal(reason, message, "the agent was stopped"), facts)
    yield ev.AgentEnded(grant=agent.grant.id, reason=reason, code=_CODES.get(reason, 500), message=message)
