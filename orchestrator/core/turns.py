"""A model's turns: the request, the reply with the calls that it opens, and how the agent ends."""

from operator import is_

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.calls import on_opened
from counterfoil.orchestrator.core.denials import deny, interrupt
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.offers import offer, offers_questions
from counterfoil.orchestrator.core.quotas import out_of_tokens
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.limits import Limits

_LOST_AUTHORITY = {"revoked", "expired", "cancelled", "budget", "quota", "check_refused"}


def go_on(state: State, agent: AgentState, facts: Facts) -> Decisions:
    """An agent is ready. Any check of the host's that is due comes before its next turn."""
    if agent.checking == "answer":  # the last driver's check is lost
        yield ev.CheckRequested(grant=agent.grant.id, subject="answer")
    elif agent.unchecked and facts.catalogue.agents[agent.name].checks:
        yield ev.CheckRequested(grant=agent.grant.id, subject="prompt")
    else:
        yield from take_turn(state, agent, facts)


def take_turn(state: State, agent: AgentState, facts: Facts) -> Decisions:
    most = facts.catalogue.limits.max_turns
    if agent.replies >= most:
        message = f"{agent.name} used all of its {most} turns (Limits.max_turns)."
        yield from stop(state, agent, "limit", message, facts)
    elif any(_has_spent_its_tokens(payer) for payer in agent.lineage()):
        yield from stop(state, agent, "budget", f"{agent.name}'s budget of model tokens is spent.", facts)
    elif quota := out_of_tokens(state, agent, facts.catalogue):
        yield from stop(state, agent, "quota", f"The model tokens of {quota} are spent.", facts)
    else:
        yield from filter_tools(state, agent, facts)
        yield ev.ModelRequested(grant=agent.grant.id, history=agent.history)


def filter_tools(state: State, agent: AgentState, facts: Facts) -> Decisions:
    filtered = facts.filter_answers.filtered
    before = filtered.get(agent.grant.id)
    if before and all(map(is_, before, _read_by_filter(state, agent, facts))):
        return
    tools, delegates = offer(state, agent, facts)
    asks, last = offers_questions(state, agent, facts), agent.offer
    if not last or (last.tools, last.delegates, last.asks) != (tools, delegates, asks):
        yield ev.ToolsOffered(grant=agent.grant.id, tools=tools, delegates=delegates, asks=asks)
    if all(payer.grant.max_calls is None for payer in agent.lineage()):  # or each call may change the offer
        filtered[agent.grant.id] = _read_by_filter(state, agent, facts)


def _read_by_filter(state: State, agent: AgentState, facts: Facts) -> tuple[object, ...]:
    """While these and the graph's answers are the very same objects, the last offer stands."""
    return agent, agent.offer, state.user, state.rules, facts.catalogue


def _has_spent_its_tokens(agent: AgentState) -> bool:
    return agent.grant.max_tokens is not None and agent.tokens_spent >= agent.grant.max_tokens


def on_replied(state: State, event: ev.ModelReplied, facts: Facts) -> Decisions:
    agent, reply = state.agents[event.grant], event.reply
    if agent.ending or event.summary:
        return
    if reply.stop == "refusal":
        message = f"{agent.name}'s model refused to answer."
        yield from stop(state, agent, "refusal", message, facts, unusable_prompt=True)
    elif reply.calls:
        refusal = _unusable_reply(event, facts)
        for call in tuple(agent.awaited):
            if refusal:
                yield deny(state, call, refusal, facts)
            else:
                yield from on_opened(state, call, facts)
    elif reply.stop == "length":
        message = f"{agent.name}'s answer was cut off at the model's length limit."
        yield from stop(state, agent, "truncated", message, facts)
    elif event.problem is not None:
        yield from send_back(state, agent, event.problem, facts)
    elif facts.catalogue.agents[agent.name].checks:
        yield ev.CheckRequested(grant=event.grant, subject="answer")
    else:
        yield ev.AgentEnded(grant=event.grant)


def send_back(
    state: State, agent: AgentState, problem: str, facts: Facts, *, unusable_prompt: bool = False
) -> Decisions:
    if agent.corrections < facts.catalogue.limits.max_corrections:
        yield ev.OutputRejected(grant=agent.grant.id, message=problem)
    else:
        message = f"{agent.name} gave no valid answer: {problem}"
        yield from stop(state, agent, "invalid_output", message, facts, unusable_prompt=unusable_prompt)


def _unusable_reply(event: ev.ModelReplied, facts: Facts) -> Refusal | None:
    """Why none of a reply's calls may run."""
    most = facts.catalogue.limits.max_calls_per_turn
    if event.reply.stop == "length":
        hint = "your reply was cut off at the length limit, so none of its calls ran: make it shorter"
        return Refusal("truncated", "the reply was cut off at the length limit", hint=hint)
    if len(event.reply.calls) > most:
        rule = f"a reply may hold at most {most} calls"
        return Refusal("limit", f"{rule} (Limits.max_calls_per_turn)", hint=rule)
    return None


def on_failed(state: State, event: ev.ModelFailed, facts: Facts) -> Decisions:
    """An agent's models are tried in turn. It backs off, or gives up, only when they have all failed."""
    agent = state.agents[event.grant]
    if agent.ending:
        return
    models = facts.catalogue.agents[agent.name].models
    rounds, tried_since = divmod(len(agent.failures), models)
    last_round = agent.failures[-models:]
    seconds = 0.0 if tried_since else _seconds_to_next_round(last_round, rounds, facts.catalogue.limits)
    if seconds is None:
        # The cause is for the operator: a parent's model hears only that it failed.
        cause = "." if agent.parent else f": {event.error}"
        message = f"{agent.name}'s model failed{cause}"
        unusable = any(failure.too_long or failure.file_refused for failure in last_round)
        yield from stop(state, agent, "model_error", message, facts, unusable_prompt=unusable)
        return
    if models > 1:
        yield ev.ModelSwitched(grant=event.grant, model=(agent.model + 1) % models)
    yield ev.ModelPostponed(grant=event.grant, seconds=seconds)


def _seconds_to_next_round(last_round: list[ev.ModelFailed], rounds: int, limits: Limits) -> float | None:
    """None if there is to be none."""
    backoff = min(limits.backoff_seconds * 2.0 ** min(rounds - 1, 30), limits.max_backoff_seconds)
    waits = [max(backoff, failure.retry_after or 0) for failure in last_round if failure.retryable]
    if waits and rounds < limits.max_model_attempts and min(waits) <= limits.max_backoff_seconds:
        return min(waits)
    return None


def stop(
    state: State, agent: AgentState, reason: str, message: str, facts: Facts, *, unusable_prompt: bool = False
) -> Decisions:
    """End an agent and its subtree, leaving every call with exactly one result."""
    yield from stop_calls(state, agent, reason, message, facts)
    # Otherwise cancelling at the right moment would get a prompt past the checks, as the next run's history.
    unusable_prompt = unusable_prompt or (agent.is_checked and agent.holds_unchecked)
    has_history = agent.parent is None and state.request.session is not None
    yield ev.AgentEnded(
        grant=agent.grant.id,
        reason=reason,
        code=403 if reason in _LOST_AUTHORITY else 500,
        message=message,
        withdrawn=unusable_prompt and has_history and state.rules.withdraws_unusable_prompts,
    )


def stop_calls(state: State, agent: AgentState, reason: str, message: str, facts: Facts) -> Decisions:
    for call in tuple(agent.open_calls.values()):
        if call.child:
            yield from stop(state, call.child, reason, message, facts)
        elif call.phase == "running":
            yield interrupt(call, facts, retry=False)
        else:
            yield deny(state, call, Refusal(reason, message, hint="the agent was stopped"), facts)
