"""A gate's state in one event, so that another process can go on without reading all that came before.

A summary is a cache. It holds what the next decisions read, apart from past calls: whoever needs those, for a
known target, a quota per run or an old key, reads the whole run. Replay passes over it.
"""

from dataclasses import fields

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.evolve import begin
from counterfoil.orchestrator.core.rules import VERSIONS
from counterfoil.orchestrator.core.state import AgentState, CallState, State

_CALL_FIELDS = {field.name for field in fields(CallState)} & ev.CallSummary.model_fields.keys() - {"agent"}
_AGENT_FIELDS = ("offer", "calls_spent", "tokens_spent", "totals_spent", "ending")
_RUN_FIELDS = ("user", "catalogue", "usage", "opened_calls")


def summarize(state: State) -> ev.GateSummarized | None:
    """None while one of our own agents is at work, since its conversation would have to go in."""
    if state.ending or any(not agent.outside and not agent.ending for agent in state.agents.values()):
        return None
    calls = {call.id: call for agent in state.agents.values() for call in agent.open_calls.values()}
    calls |= state.uncollected
    return ev.GateSummarized(
        request=state.request.model_copy(update={"prompt": "", "own_words": None, "files": ()}),
        rules=state.rules.version,
        withheld=tuple(sorted(state.withheld)),
        last_revision_hash=state.revision_hash,
        last_spending=dict(state.spending),
        agents=tuple(map(_agent_summary, state.agents.values())),
        calls=tuple(map(_call_summary, calls.values())),
        waiting=tuple(state.waiting),
        approved=tuple(state.approved),
        uncollected=tuple(state.uncollected),
        tokens=tuple(
            claims for claims in state.tokens.values() if claims.call is None and claims.exp > state.now
        ),
        **{name: getattr(state, name) for name in _RUN_FIELDS},
    )


def _agent_summary(agent: AgentState) -> ev.AgentSummary:
    return ev.AgentSummary(
        grant=agent.grant,
        call=agent.call and agent.call.id,
        outside=agent.outside,
        **{name: getattr(agent, name) for name in _AGENT_FIELDS},
    )


def _call_summary(call: CallState) -> ev.CallSummary:
    return ev.CallSummary(agent=call.agent.grant.id, **{name: getattr(call, name) for name in _CALL_FIELDS})


def restore(summary: ev.GateSummarized, seq: int) -> State:
    """The state just before the summary, which is event `seq`."""
    state = begin(summary.request)
    state.status, state.seq, state.rules = "open", seq - 1, VERSIONS[summary.rules]
    state.revision_hash, state.spending = summary.last_revision_hash, summary.last_spending
    state.withheld = frozenset(summary.withheld)
    for name in _RUN_FIELDS:
        setattr(state, name, getattr(summary, name))
    state.tokens = {claims.jti: claims for claims in summary.tokens}
    for kept in summary.agents:
        parent = state.agents[kept.grant.parent] if kept.grant.parent else None
        agent = state.agents[kept.grant.id] = AgentState(kept.grant, parent, None, None, outside=kept.outside)
        for name in _AGENT_FIELDS:
            setattr(agent, name, getattr(kept, name))
        agent.totals_spent = dict(kept.totals_spent)
        if agent.grant.expires_at is not None and not agent.ending:
            state.expiring[agent.grant.id] = agent
    for call in summary.calls:
        _restore_call(state, call)
    for kept in summary.agents:
        if delegation := state.calls.get(kept.call or ""):
            delegation.child = state.agents[kept.grant.id]
            delegation.child.call = delegation
    state.waiting = {id: state.calls[id] for id in summary.waiting}
    state.approved = {id: state.calls[id] for id in summary.approved}
    state.uncollected = {id: state.calls[id] for id in summary.uncollected}
    return state


def _restore_call(state: State, kept: ev.CallSummary) -> None:
    agent = state.agents[kept.agent]
    call = state.calls[kept.id] = CallState(
        agent=agent, **{name: getattr(kept, name) for name in _CALL_FIELDS}
    )
    if call.key is not None:
        state.keys[agent.grant.id, call.key] = call
    if call.holder:
        state.held[call.holder] = call
    if call.phase != "settled":
        agent.open_calls[call.id] = call
    is_delegated = call.phase == "running" and not call.attempts
    if call.phase in ("queued", "running") and not is_delegated:
        call.job = call.next_job()
        state.jobs[call.job] = None
