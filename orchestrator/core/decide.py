"""From an input to its decisions. Live runs, resumed runs and replay all come through here."""

from collections.abc import Callable
from typing import Any

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core import calls, host_checks, lifecycle, outside, turns
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.state import State

_HANDLERS: dict[type[ev.Input], Callable[[State, Any, Facts], Decisions]] = {
    ev.RunRequested: lifecycle.on_requested,
    ev.RunStarted: lifecycle.on_started,
    ev.SessionBlocked: lifecycle.on_blocked,
    ev.GrantRevoked: lifecycle.on_revoked,
    ev.RunCancelled: lifecycle.on_cancelled,
    ev.ModelReplied: turns.on_replied,
    ev.ModelFailed: turns.on_failed,
    ev.CheckAnswered: host_checks.on_checked,
    ev.CallPrepared: calls.on_prepared,
    ev.CallTimedOut: calls.on_timed_out,
    ev.ApprovalAnswered: calls.on_answered,
    ev.QuestionAnswered: calls.on_question_answered,
    ev.GateOpened: outside.on_gate_opened,
    ev.ToolsRequested: outside.on_tools_requested,
    ev.CallOpened: outside.on_call_opened,
    ev.CallClaimed: outside.on_call_claimed,
    ev.AgentFinished: outside.on_agent_finished,
}


def decide(state: State, event: ev.Input, facts: Facts) -> Decisions:
    """`state` already holds `event`. Fold in each decision before asking for the next."""
    if state.ending and isinstance(event, ev.CallOpened):
        yield from outside.on_call_opened(state, event, facts)
    if state.ending or isinstance(event, ev.RulesChanged | ev.GateSummarized):
        return
    if isinstance(event, ev.RunResumed):  # before expiry: the time that the run stood still doesn't count
        yield from lifecycle.on_resumed(state, event, facts)
    if state.expiring or state.waiting or state.approved:
        yield from lifecycle.expire(state, facts)
    if handler := _HANDLERS.get(type(event)):
        yield from handler(state, event, facts)
    while state.ready and state.status in ("running", "open"):
        yield from turns.go_on(state, next(iter(state.ready.values())), facts)
    if state.request.gate:
        yield from outside.park_calls(state)
    yield from lifecycle.conclude(state)
