"""One request for an approval: what its approver needs to decide, and no more of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from counterfoil.agents.files import File
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState
from counterfoil.orchestrator.errors import Forbidden, NotFound
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.operations.approvals import asked_for_approval
from counterfoil.orchestrator.operations.inbox import may_answer
from counterfoil.orchestrator.operations.waiting import needed_of_approver, why_it_waits
from counterfoil.orchestrator.run import Call, describe_call
from counterfoil.orchestrator.runtime.services import Services

Status = Literal["waiting", "approved", "rejected", "expired", "withdrawn"]
Outcome = Literal["queued", "running", "succeeded", "failed", "unknown", "denied"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    call: Call
    """Without its result."""
    prompt: str
    """The user's last before the call."""
    own_words: tuple[str, ...] | None
    """The parts of the prompt that are not quoted. None if no part is."""
    files: tuple[File, ...]
    """The prompt's."""
    questions: tuple[tuple[str, str], ...]
    """What agents had asked the user in this run, each with the user's own words in answer."""
    agents: tuple[str, ...]
    """From the run's first agent to the one that made the call."""
    gate: bool
    """The call came from another program, and runs only when that repeats it."""
    client: str | None
    description: str
    """The tool's."""
    parameters: Mapping[str, Any]
    """The JSON Schema of the tool's arguments."""
    reasons: tuple[str, ...]
    """Why it waits, in sentences."""
    approvers: str
    """Who may answer, in words."""
    status: Status
    """`withdrawn` if it stopped waiting without an answer, as when its run was cancelled."""
    answered_by: str | None
    answer_reason: str
    outcome: Outcome | None
    """Of a call that was approved."""


async def approval_request(services: Services, run_id: str, call_id: str, by: Principal) -> ApprovalRequest:
    """Another tenant's request is as one that doesn't exist."""
    missing = NotFound(f"There is no approval request {call_id} in run {run_id}.")
    try:
        journal = await Journal.load(services.log, run_id, trusted=False)
    except NotFound:
        raise missing from None
    state, call = journal.state, journal.state.calls.get(call_id)
    if state.tenant != by.tenant or call is None or not asked_for_approval(call):
        raise missing
    catalogue, prompt, questions = await _when_asked(journal, call_id)
    tool = (await services.log.catalogue(catalogue)).tools[call.tool]
    if not await may_answer(services, journal, call, by):
        raise Forbidden(f"{by.id} may not answer this request. Someone else has to.")
    return ApprovalRequest(
        call=replace(describe_call(state, call), result=None, files=(), detail=""),
        prompt=prompt.prompt,
        own_words=prompt.own_words,
        files=Files(services.log, state.request).readable(prompt.files),
        questions=tuple(questions),
        agents=tuple(agent.name for agent in call.agent.lineage())[::-1],
        gate=state.request.gate,
        client=state.request.client,
        description=tool.description,
        parameters=tool.parameters,
        reasons=tuple(why_it_waits(tool, call)),
        approvers=needed_of_approver(tool, call),
        status=_status(call, journal.now()),
        answered_by=call.answer.by.id if call.answer else None,
        answer_reason=call.answer.reason if call.answer else "",
        outcome=_outcome(call) if call.approved else None,
    )


class _Moment(NamedTuple):
    catalogue: str
    prompt: ev.RunRequested | ev.UserPrompted
    questions: list[tuple[str, str]]


async def _when_asked(journal: Journal, call_id: str) -> _Moment:
    """The code that asked for the approval, and what the user had said by then."""
    state, answers = journal.state, {}
    then = _Moment(state.request.catalogue, state.request, [])
    async for event in paced(journal.events):
        match event:
            case ev.ApprovalRequested() if event.call == call_id:
                break
            case ev.UserPrompted():
                then = then._replace(prompt=event)
            case ev.RunStarted() | ev.RunResumed() | ev.GateOpened():
                then = then._replace(catalogue=event.catalogue)
            case ev.QuestionAnswered():
                answers[event.call] = event.text if event.own_words is None else "\n\n".join(event.own_words)
            case ev.AnswerAccepted():
                then.questions.append((state.calls[event.call].question or "", answers[event.call]))
    return then


def _status(call: CallState, now: float) -> Status:
    if call.approved:
        return "approved"
    if call.denial is None:
        return "waiting" if call.waits_at(now) else "expired"
    if call.denial.reason == "approval_expired":
        return "expired"
    return "rejected" if call.denial.reason == "rejected" else "withdrawn"


def _outcome(call: CallState) -> Outcome:
    if call.unknown:
        return "unknown"
    if call.denial:
        return "denied"
    if call.phase == "settled":
        return "succeeded" if call.returned and call.returned.code is None else "failed"
    return "running" if call.phase == "running" else "queued"
