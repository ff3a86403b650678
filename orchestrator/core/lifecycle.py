"""A run as a whole: admitted, started, resumed, revoked, cancelled, and overtaken by time."""

from copy import deepcopy

from counterfoil.agents.specs import ToolSpec
from counterfoil.credentials import ScopeError
from counterfoil.credentials.subschemas import nested
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.delegation import root_grant
from counterfoil.orchestrator.core.denials import deny, interrupt
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.judge import judge_entry
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.core.turns import stop

_UNAPPROVED = Refusal("approval_expired", "nobody approved it in time", hint="nobody approved it in time")
_UNANSWERED = Refusal("question_expired", "the user gave no answer", hint="The user gave no answer in time.")


def on_requested(state: State, event: ev.Input, facts: Facts) -> Decisions:
    name = state.request.agent
    if name not in facts.catalogue.agents:
        yield ev.RunEnded(status="failed", reason="agent_changed", message=f"{name} no longer exists.")
    elif refusal := judge_entry(state, facts, state.request.lookups).refusal:
        message = f"{name} is not allowed: {refusal.detail}."
        yield ev.RunEnded(status="failed", reason="forbidden", message=message)


def on_started(state: State, event: ev.Input, facts: Facts) -> Decisions:
    yield from on_requested(state, event, facts)  # again, since the run may have queued for long
    if state.ending:
        return
    try:
        grant = root_grant(state, facts.catalogue)
    except ScopeError as error:
        message = f"The tools have changed since the run was asked for, and its scope {error}."
        yield ev.RunEnded(status="failed", reason="agent_changed", message=message)
    else:
        yield ev.GrantIssued(grant=grant)


def on_resumed(state: State, event: ev.RunResumed, facts: Facts) -> Decisions:
    if state.expiring and state.idle_seconds > 0:
        yield ev.DeadlinesShifted(seconds=state.idle_seconds)
    yield from apply_changed_code(state, facts, driver_lost=True)


def apply_changed_code(state: State, facts: Facts, *, driver_lost: bool) -> Decisions:
    """With `driver_lost`, every running call is interrupted, and not only one whose tool has changed."""
    for agent in state.agents.values():
        if not agent.ending and agent.name not in facts.catalogue.agents:
            yield from stop(state, agent, "agent_changed", f"{agent.name} no longer exists.", facts)
    calls = [call for agent in state.agents.values() for call in agent.open_calls.values() if not call.child]
    for call in calls:
        changed = _has_changed(state, call.tool, facts)
        if call.phase == "running":
            if driver_lost or changed:
                yield interrupt(call, facts, retry=not changed)
        elif changed:
            rule = "the tool has changed since the call was made"
            yield deny(state, call, Refusal("tool_changed", rule, hint=rule), facts)


def _has_changed(state: State, tool: str, facts: Facts) -> bool:
    before, now = facts.previous.tools.get(tool), facts.catalogue.tools.get(tool)
    if before and now and before != now and state.rules.ignores_wording:
        return bearing_on_calls(before) != bearing_on_calls(now)
    return before != now


def bearing_on_calls(tool: ToolSpec) -> ToolSpec:
    """A tool's types, access and flags, without its wording and without what it returns."""
    parameters = deepcopy(tool.parameters)
    for schema in nested(parameters):
        for wording in ("description", "title", "examples"):
            schema.pop(wording, None)
    ignored = {"description": "", "result_fields": (), "vouches": ()}
    return tool.model_copy(update={"parameters": parameters, **ignored})


def on_blocked(state: State, event: ev.SessionBlocked, facts: Facts) -> Decisions:
    message = f"Run {event.by} of this session waits for an approval or an answer."
    yield ev.RunEnded(status="failed", reason="session_busy", message=message)


def on_revoked(state: State, event: ev.GrantRevoked, facts: Facts) -> Decisions:
    yield from _end_grant(state, event.grant, "revoked", "The grant was revoked.", facts)


def on_cancelled(state: State, event: ev.RunCancelled, facts: Facts) -> Decisions:
    yield from _end_grant(state, ROOT, "cancelled", "The run was cancelled.", facts)


def _end_grant(state: State, grant: str, reason: str, message: str, facts: Facts) -> Decisions:
    if not state.agents:
        yield ev.RunEnded(status="cancelled", reason=reason, message=message)
    elif not state.agents[grant].ending:
        yield from stop(state, state.agents[grant], reason, message, facts)


def expire(state: State, facts: Facts) -> Decisions:
    for agent in tuple(state.expiring.values()):
        if not agent.ending and (agent.grant.expires_at or 0) <= state.active_at:
            yield from stop(state, agent, "expired", "The grant expired.", facts)
    for call in tuple(state.waiting.values()):
        if (call.expires_at or 0) <= state.now:
            yield deny(state, call, _UNAPPROVED if call.question is None else _UNANSWERED, facts)
    for call in tuple(state.approved.values()):
        if (call.expires_at or 0) <= state.now:
            rule = "it was approved, and not repeated in time"
            yield deny(state, call, Refusal("approval_expired", rule, hint=rule), facts)


def conclude(state: State) -> Decisions:
    """End the run with its first agent, or park it when only people can move it on."""
    root = state.agents.get(ROOT)
    if state.ending or not root:
        return
    if ending := root.ending:
        if ending.reason is None:
            yield ev.RunEnded(status="completed")
        elif ending.reason in ("revoked", "cancelled"):
            yield ev.RunEnded(status="cancelled", reason=ending.reason, message=ending.message)
        else:
            yield ev.RunEnded(status="failed", reason=ending.reason, message=ending.message)
    elif not state.jobs and not state.ready and state.status not in ("waiting", "open"):
        yield ev.RunWaiting()
