"""What there is to know of one approval, gathered from the events that it is spread over."""

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.known import in_words
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import CallState
from counterfoil.orchestrator.operations.approvals import asked_for_approval
from counterfoil.orchestrator.operations.recording import Walk
from counterfoil.orchestrator.operations.timeline import spelled
from counterfoil.orchestrator.operations.waiting import needed_of_approver, why_it_waits


def approval_facts(walk: Walk, event: ev.Event, call: CallState) -> list[tuple[str, str]]:
    """Those that this event adds, each with its name. The walk has taken the event in."""
    if not asked_for_approval(call):
        return []
    match event:
        case ev.ApprovalRequested():
            tool, user = walk.facts.catalogue.tools[call.tool], walk.state.request.user
            return [
                ("Asked", f"{spelled(call)}, for {user.id if user else 'no user'}"),
                ("Why it waits", " ".join(why_it_waits(tool, call))),
                *([("Targets", in_words(event.targets))] if event.targets else []),
                ("Who may answer", needed_of_approver(tool, call)),
                ("Expires", f"{moment(event.expires_at):%Y-%m-%d %H:%M:%S} UTC"),
            ]
        case ev.ApprovalRefused() if isinstance(walk.cause, ev.ApprovalAnswered):
            return [("Refused answer", f"by {walk.cause.by.id}: {event.detail}")]
        case ev.ApprovalGranted() if call.answer:
            edit = [("Changed to", spelled(call))] if call.answer.edit else []
            return [("Approved", _by(call.answer)), *edit]
        case ev.CallDenied(reason="rejected") if call.answer:
            return [("Rejected", _by(call.answer))]
        case ev.CallDenied():
            return [("Denied", f"{event.reason}: {event.detail}")]
        case ev.CallAllowed():
            return [("Started", spelled(call))]
        case ev.CallReturned():
            return [("Outcome", "it succeeded" if event.code is None else f"it failed with {event.code}")]
    return []


def _by(answer: ev.ApprovalAnswered) -> str:
    return f"by {answer.by.id}: {answer.reason}" if answer.reason else f"by {answer.by.id}"
