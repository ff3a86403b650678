"""Why a call went as it did. The log doesn't keep that, so the judge is asked again for its trace."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from counterfoil.agents.specs import DELEGATE, AgentSpec, ApprovalSpec, ToolSpec
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.judge import answers_in, judge, judge_approver, judge_entry
from counterfoil.orchestrator.core.state import AgentState, CallState
from counterfoil.orchestrator.core.trace import Trace
from counterfoil.orchestrator.errors import LogError, NotFound
from counterfoil.orchestrator.operations.checklist import Check, approver_checks, call_checks, entry_checks
from counterfoil.orchestrator.operations.model_view import ModelView, model_view
from counterfoil.orchestrator.operations.proofs import Proof, proofs
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.operations.replay import verdict as without_wording
from counterfoil.orchestrator.operations.timeline import subject

_VERDICTS = {
    ev.CallAllowed.type: "allowed",
    ev.GrantIssued.type: "allowed",
    ev.CallDenied.type: "denied",
    ev.ApprovalRequested.type: "needs approval",
    ev.QuestionAsked.type: "allowed",
    ev.ApprovalGranted.type: "approved",
    ev.ApprovalRefused.type: "answer refused",
}
_UNAPPROVED = ("rejected", "approval_expired")
_OVERTAKEN = (
    *_UNAPPROVED,
    *("revoked", "cancelled", "expired", "finished", "agent_changed", "tool_changed", "question_expired"),
    *("refusal", "truncated", "limit"),  # of the reply that held the call
)
"""The reasons for which a call can be denied without being judged."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    verdict: Literal["allowed", "denied", "approval", "queued"]
    """`approval` if it waits for one, and `queued` if it has yet to be judged, or judged again."""
    reason: str | None
    """Why it was denied: a stable code."""
    checks: list[Check]
    """In the order in which they are made."""


@dataclass
class Link:
    """One grant of a chain, as it bears on one tool."""

    grant: str
    agent: str
    holds: bool
    limits: list[str]


@dataclass
class Why:
    """All that bears on one decision. Its fields are those that `show --json` prints."""

    verdict: str
    tool: str | None
    """None if it is the run itself that was judged."""
    arguments: dict[str, Any]
    revision: int
    user: str | None = None
    reason: str | None = None
    detail: str = ""
    told: str | None = None
    """What the model was told."""
    checklist: list[Check] = field(default_factory=list)
    permission: str | None = None
    held: bool = True
    grants: list[Link] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    relations: list[Proof] = field(default_factory=list)
    """The last of the relation checks that were made. The judge stops at the first that fails."""
    checks: int = 0
    """How many relation checks were made."""
    approval: str | None = None


def explain_call(recording: Recording, call_id: str) -> Explanation:
    """A call's latest verdict. One that was approved or retried has been judged more than once."""
    walk, found = Walk(recording), Explanation(verdict="queued", reason=None, checks=[])
    for event in walk:
        if getattr(event, "call", None) != call_id or not isinstance(why := explain(walk, event), Why):
            continue
        if isinstance(event, ev.ApprovalGranted):
            answer = Check("approval", True, why.approval or "")
            found = Explanation(verdict="queued", reason=None, checks=[*found.checks[:-1], answer])
        elif why.reason in _UNAPPROVED:  # it had passed every check but the last
            answer = Check(why.reason, False, why.detail)
            found = Explanation(verdict="denied", reason=why.reason, checks=[*found.checks[:-1], answer])
        elif isinstance(event, ev.CallDenied):
            found = Explanation(verdict="denied", reason=why.reason, checks=why.checklist)
        elif isinstance(event, ev.ApprovalRequested):
            found = Explanation(verdict="approval", reason=None, checks=why.checklist)
        elif not isinstance(event, ev.ApprovalRefused):
            found = Explanation(verdict="allowed", reason=None, checks=why.checklist)
    if call_id not in walk.state.calls:
        raise NotFound(f"Run {recording.run_id} has no call {call_id!r}. Give the id of one of its Calls.")
    return found


def explain(walk: Walk, event: ev.Event) -> ModelView | Why | None:
    """Of the event that the walk stands before."""
    try:
        agent, call = subject(walk.state, event)
        if isinstance(event, ev.ModelRequested) and agent:
            return model_view(walk, agent)
        if call and isinstance(event, ev.Decision) and event.type in _VERDICTS:
            return _about_call(walk, event, call)
        if isinstance(event, ev.GrantIssued):
            return _about_entry(walk, None)
        if isinstance(event, ev.RunEnded) and event.reason == "forbidden":
            return _about_entry(walk, event)
    except Exception as error:  # only a log that was tampered with can lead the core astray
        raise LogError(
            f"Event {walk.seq} doesn't follow from those before it ({error!r}). See `counterfoil replay`."
        ) from error
    return None


def _about_call(walk: Walk, event: ev.Decision, call: CallState) -> Why:
    state, facts, cause = walk.state, walk.facts, walk.cause
    why = Why(_VERDICTS[event.type], call.tool, call.shown_arguments, cause.revision)
    why.reason, why.detail = getattr(event, "reason", None), getattr(event, "detail", "")
    if isinstance(event, ev.CallDenied):
        why.told = f"{event.code} {event.message}"
    tool = facts.catalogue.tools.get(call.tool)
    if isinstance(event, ev.ApprovalGranted | ev.ApprovalRefused) or why.reason == "rejected":
        assert isinstance(cause, ev.ApprovalAnswered) and tool and tool.approval
        return _about_answer(walk, why, cause, tool.approval)
    trace = _trace_behind(walk, event, call)
    if trace is None:
        assert why.reason in _OVERTAKEN, "the judge decides otherwise"
        why.checklist = [Check(why.reason or "", False, why.detail)]
    else:
        why.checklist = call_checks(state, facts, call, trace, event)
    spec = facts.catalogue.agents.get(str(why.arguments.get("agent"))) if call.tool == DELEGATE else tool
    if spec:
        why.grants = [_link(walk, agent, call) for agent in reversed(list(call.agent.lineage()))]
    if call.approved and call.answer:
        why.approval = f"approved by {call.answer.by.id}"
    elif tool and tool.approval and not why.reason:
        why.approval = why.checklist[-1].detail
    why = _with_requirements(walk, why, state.user, spec, trace)
    return replace(why, held=not why.permission or state.holds(why.permission))


def _trace_behind(walk: Walk, event: ev.Decision, call: CallState) -> Trace | None:
    """None if something else overtook the call, such as a revocation."""
    cause = walk.cause
    if isinstance(cause, ev.CallPrepared) and cause.call == call.id:
        verdict = judge(walk.state, call, walk.facts, answers_in(walk.state, cause))
    elif getattr(event, "reason", None) in set(_OVERTAKEN) - {"limit"}:
        return None
    else:
        verdict = judge(walk.state, call, walk.facts)
    return verdict.trace if without_wording(verdict.decision) == without_wording(event) else None


def _about_answer(walk: Walk, why: Why, answer: ev.ApprovalAnswered, approval: ApprovalSpec) -> Why:
    trace = judge_approver(walk.state, answer, approval, walk.facts)
    why.checklist = approver_checks(answer.by, approval, trace)
    if why.reason == "rejected":
        why.checklist.append(Check("rejected", False, why.detail))
    elif not trace.refusal:
        why.approval = f"approved by {answer.by.id}"
    return _with_requirements(walk, why, answer.by, approval, trace)


def _about_entry(walk: Walk, refused: ev.RunEnded | None) -> Why:
    state, request = walk.state, walk.state.request
    spec, trace = walk.facts.catalogue.agents[request.agent], judge_entry(state, walk.facts, request.lookups)
    why = Why("allowed", None, {"agent": request.agent}, walk.cause.revision)
    if refused:
        why.verdict, why.reason, why.detail = "denied", refused.reason, refused.message or ""
    why.checklist = entry_checks(state, spec, trace)
    return _with_requirements(walk, why, state.user, spec, trace)


def _with_requirements(
    walk: Walk,
    why: Why,
    user: Principal | None,
    spec: ToolSpec | AgentSpec | ApprovalSpec | None,
    trace: Trace | None,
) -> Why:
    why.user = user.id if user else None
    if trace:
        why.checks, why.relations = len(trace.questions), proofs(walk.state, walk.facts, trace.questions)
    if spec:
        why.permission = spec.permission
        why.held = not spec.permission or bool(user and user.has(spec.permission))
        why.requires = [str(need) for need in spec.requires]
    return why


def _link(walk: Walk, agent: AgentState, call: CallState) -> Link:
    grant = agent.grant
    if call.tool == DELEGATE:
        return Link(grant.id, agent.name, grant.depth > 0, [f"further hops: {grant.depth}"])
    limits = [f"{name} {constraint}" for name, constraint in grant.tools.get(call.tool, {}).items()]
    if grant.max_calls is not None:
        limits.append(f"{agent.calls_spent} of {grant.max_calls} calls made")
    for name in sorted(grant.totals.keys() & walk.facts.catalogue.kinds[call.tool].keys()):
        limits.append(f"{name}: {agent.totals_spent.get(name, 0)} of {grant.totals[name]:f} spent")
    return Link(grant.id, agent.name, call.tool in grant.tools, limits)
