"""The decisions on one call: when it opens, is prepared, times out or is answered. No turn is needed."""

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.denials import deny, interrupt
from counterfoil.orchestrator.core.facts import Decisions, Facts
from counterfoil.orchestrator.core.judge import answers_in, judge, judge_answerer, judge_approver
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.trace import Refusal


def on_opened(state: State, call: CallState, facts: Facts) -> Decisions:
    if denial := judge(state, call, facts).decision:
        yield denial


def on_prepared(state: State, event: ev.CallPrepared, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    # A gate checks an allowed call again if it never started, since its verdict's append seemed to fail.
    is_repeat = call.phase == "running" and state.request.gate
    if call.phase == "queued" or is_repeat:
        decision = judge(state, call, facts, answers_in(state, event)).decision
        if decision and (not is_repeat or isinstance(decision, ev.CallDenied)):
            yield decision


def on_timed_out(state: State, event: ev.CallTimedOut, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase == "running":
        yield interrupt(call, facts, retry=True)


def on_answered(state: State, event: ev.ApprovalAnswered, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase != "waiting" or call.question is not None:
        return
    approval = facts.catalogue.tools[call.tool].approval
    assert approval, "a call whose tool has changed no longer waits"
    if refusal := judge_approver(state, event, approval, facts).refusal:
        yield ev.ApprovalRefused(call=call.id, reason=refusal.reason, detail=refusal.detail)
    elif event.approved:
        yield ev.ApprovalGranted(call=call.id)
    else:
        because = f": {event.reason}" if event.reason else ""
        rejection = Refusal(
            "rejected", f"{event.by.id} rejected it{because}", hint=f"it was rejected{because}"
        )
        yield deny(state, call, rejection, facts)


def on_question_answered(state: State, event: ev.QuestionAnswered, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase != "waiting" or call.question is None:
        return
    if refusal := judge_answerer(state, event):
        yield ev.AnswerRefused(call=call.id, reason=refusal.reason, detail=refusal.detail)
    else:
        yield ev.AnswerAccepted(call=call.id)
