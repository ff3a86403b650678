"""The whole authorization rule. Live runs, what-if and explanations all ask it, so they can't disagree."""

from dataclasses import replace
from typing import NamedTuple

from counterfoil.agents.specs import DELEGATE, ApprovalSpec
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import same_user
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core import checks, delegation, offers, questions, quotas
from counterfoil.orchestrator.core.checks import Case
from counterfoil.orchestrator.core.denials import deny, objects_of
from counterfoil.orchestrator.core.facts import Answers, Facts
from counterfoil.orchestrator.core.related import unrelated
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.trace import Question, Refusal, Rule, Trace, apply


class Verdict(NamedTuple):
    decision: ev.Decision | None
    """None if the call may go on to be prepared."""
    trace: Trace


_ON_OPENING: Rule[Case] = (("offer", offers.was_offered), ("size", checks.small_enough))
_EVERY_CALL: Rule[Case] = (
    *_ON_OPENING,
    ("arguments", checks.arguments_readable),
    ("token", checks.token_valid),
    ("host", checks.host_answered),
    ("agents", checks.agents_allowed),
)
_DELEGATION: Rule[Case] = (
    *_EVERY_CALL,
    ("sub_agent", offers.sub_agent_allowed),
    ("room", delegation.room_for_agent),
    ("scope", delegation.narrows_parent),
)
_QUESTION: Rule[Case] = (*_EVERY_CALL, ("asks", questions.may_ask))
_TOOL_CALL: Rule[Case] = (
    *_EVERY_CALL,
    ("tool", checks.tool_exists),
    ("permission", checks.permission_held),
    ("scope", checks.tool_granted),
    ("constraint", checks.within_constraints),
    ("budget", checks.within_budgets),
    ("trial", checks.fit_for_trial),
    ("relation", checks.user_related),
    ("quota", quotas.within_quotas),
)


def judge(state: State, call: CallState, facts: Facts, answers: Answers | None = None) -> Verdict:
    """Judge a call as it opens, before any user code sees it, and again with `answers` before each start."""
    case = Case(state, facts, call.agent, call.tool, call, answers or checks.NO_ANSWERS)
    is_question = questions.is_question(facts.catalogue, call.tool)
    rule = _TOOL_CALL
    if call.tool == DELEGATE:
        rule = _DELEGATION
    elif is_question:
        rule = _QUESTION
    start, stop = (0, len(_ON_OPENING)) if answers is None else (len(_ON_OPENING), None)
    trace = apply(rule, case, case.questions, start, stop)
    if trace.refusal:
        return Verdict(deny(state, call, trace.refusal, facts), trace)
    if answers is None:
        return Verdict(None, trace)
    if case.child_grant:
        return Verdict(ev.GrantIssued(grant=case.child_grant, call=call.id), trace)
    if is_question:
        expires_at = state.now + facts.catalogue.limits.question_seconds
        return Verdict(ev.QuestionAsked(call=call.id, expires_at=expires_at), trace)
    if approval := checks.approval_needed(case):
        expires_at = state.now + approval.expires_seconds
        return Verdict(ev.ApprovalRequested(call=call.id, expires_at=expires_at, targets=case.targets), trace)
    return Verdict(ev.CallAllowed(call=call.id, objects=objects_of(call, facts), targets=case.targets), trace)


def answers_in(state: State, event: ev.CallPrepared) -> Answers:
    claims = state.tokens.get(event.token or "")
    own = claims and (claims.task, claims.grant) == (state.id, state.calls[event.call].agent.grant.id)
    return Answers(
        problem=event.problem,
        token_valid=bool(claims and own and claims.exp > state.now),
        host_answered=not event.unanswered,
        lookups=event.lookups,
        agent_lookups=event.agent_lookups,
        earlier_targets=event.earlier_targets,
    )


def judge_entry(state: State, facts: Facts, lookups: ev.Lookups) -> Trace:
    """Whether the user may start this run."""
    entry = facts.catalogue.agents[state.request.agent]
    asked: list[Question] = []
    rule: Rule[State] = [
        ("trial", checks.trial_permitted),
        ("permission", lambda state: checks.agent_permission(state, entry)),
        ("relation", lambda state: checks.agent_relations(state, entry, facts, lookups, asked)),
    ]
    return apply(rule, state, asked)


def judge_approver(state: State, answer: ev.ApprovalAnswered, approval: ApprovalSpec, facts: Facts) -> Trace:
    """Whether the one who gave this answer may give it."""
    call, edit = state.calls[answer.call], answer.edit
    asked: list[Question] = []

    def same_tenant(by: Principal) -> Refusal | None:
        return None if by.tenant == state.tenant else Refusal("tenant", f"{by.id} is of another tenant")

    def someone_else(by: Principal) -> Refusal | None:
        if state.user and by.id == state.user.id and not approval.allow_self:
            return Refusal("self", f"{by.id} asked for this run, so someone else has to answer")
        return None

    def permitted(by: Principal) -> Refusal | None:
        if by.has(approval.permission):
            return None
        return checks.lacking(by, approval.permission, host_answered=not answer.unanswered)

    def related(by: Principal) -> Refusal | None:
        """To what the call names, both before and after an edit."""
        refusal = unrelated(state, facts, by, approval.requires, call.arguments or {}, answer.lookups, asked)
        if refusal or not edit or edit.arguments is None:
            return refusal
        return unrelated(state, facts, by, approval.requires, edit.arguments, edit.approver_lookups, asked)

    rule = [("tenant", same_tenant), ("self", someone_else), ("permission", permitted), ("relation", related)]
    if edit:
        rule.append(("edit", lambda by: _edit_refusal(state, call, edit, facts)))
    return apply(rule, answer.by, asked)


def _edit_refusal(state: State, call: CallState, edit: ev.Edit, facts: Facts) -> Refusal | None:
    """So that a bad edit leaves the call waiting. A good one is judged again when the call starts."""
    answers = Answers(
        token_valid=True,
        host_answered=not edit.unanswered,
        lookups=edit.lookups,
        agent_lookups=edit.agent_lookups,
    )
    edited = replace(call, arguments=edit.arguments, approved=True)
    refusal = judge(state, edited, facts, answers).trace.refusal
    return refusal and refusal._replace(detail=f"the edited call would be denied: {refusal.detail}")


def judge_answerer(state: State, answer: ev.QuestionAnswered) -> Refusal | None:
    """An answer counts as the user's own words, so nobody else may give it."""
    if same_user(state.request.user, answer.by):
        return None
    return Refusal("other_user", "only the run's own user can answer its questions")
