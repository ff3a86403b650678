"""The decisions of a gate: a run whose first agent works in another program, and has no turns here.

No process drives a gate as a whole. Each call has a holder, which does the jobs of that call and, if it is a
delegation to one of our own agents, of all below it. A call that only an approval can move on has none.
"""

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core import lifecycle
from counterfoil.orchestrator.core.calls import on_opened
from counterfoil.orchestrator.core.denials import deny, interrupt
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.core.turns import filter_tools, stop_calls

FINISHED = "The agent has finished."


def on_gate_opened(state: State, event: ev.GateOpened, facts: Facts) -> Decisions:
    if not state.agents:
        yield from lifecycle.on_started(state, event, facts)
    elif facts.previous is not facts.catalogue:
        yield from lifecycle.apply_changed_code(state, facts, driver_lost=False)


def on_tools_requested(state: State, event: ev.ToolsRequested, facts: Facts) -> Decisions:
    agent = state.agents[event.grant]
    if not agent.ending:
        yield from filter_tools(state, agent, facts)


def on_call_opened(state: State, event: ev.CallOpened, facts: Facts) -> Decisions:
    yield from open_outside_call(state, state.calls[event.call], facts)


def open_outside_call(state: State, call: CallState, facts: Facts) -> Decisions:
    """An attempt after the agent's end is denied like any other, so that it is in the log."""
    most = facts.catalogue.limits.max_calls_per_turn
    if call.phase == "settled":  # its grant expired just now
        return
    if ending := call.agent.ending:
        refusal = Refusal(
            ending.reason or "finished", ending.message or FINISHED, hint="the agent was stopped"
        )
        yield deny(state, call, refusal, facts)
    elif len(call.agent.open_calls) > most:
        rule = f"at most {most} calls may be open at once"
        yield deny(state, call, Refusal("limit", f"{rule} (Limits.max_calls_per_turn)", hint=rule), facts)
    else:
        yield from filter_tools(state, call.agent, facts)
        yield from on_opened(state, call, facts)


def on_call_claimed(state: State, event: ev.CallClaimed, facts: Facts) -> Decisions:
    """Whatever is still running was the last holder's, and that one is gone."""
    for call in list(state.calls[event.call].with_those_below()):
        if call.phase == "running" and not call.child:
            yield interrupt(call, facts, retry=True)


def on_agent_finished(state: State, event: ev.AgentFinished, facts: Facts) -> Decisions:
    agent = state.agents[event.grant]
    if not agent.ending:
        yield from stop_calls(state, agent, "finished", FINISHED, facts)
        yield ev.AgentEnded(grant=event.grant)


def park_calls(state: State) -> Decisions:
    """Let go of each call that only an approver can move on."""
    if not state.waiting:
        return
    busy = {state.outside_call_of(job) for job in state.jobs}
    for call in dict.fromkeys(waiting.outside_call for waiting in state.waiting.values()):
        if call.holder and call not in busy:
            yield ev.CallParked(call=call.id)
