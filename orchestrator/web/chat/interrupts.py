"""What a run waits for, as the protocol's interrupts, and a client's answers to them."""

from contextlib import suppress

import anyio
from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, StrictBool, TypeAdapter

from counterfoil.orchestrator.errors import Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.operations.conversations import Said
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.web.addresses import approval_link
from counterfoil.orchestrator.web.chat import messages
from counterfoil.orchestrator.web.chat.threads import Threads


class Decision(BaseModel):
    # A client that sends edited arguments must not have the original ones approved.
    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    reason: str = ""


DECISION = TypeAdapter(Decision)
ANSWER = TypeAdapter[messages.Content](messages.Content)
MISMATCH = 'No such interrupt takes this payload. A question takes text, and an approval {"approved": ...}.'
CLOSED = "That request was answered already, or has lapsed. Resume it with no payload to go on."


async def interrupts_of(threads: Threads, run: Run, approval_url: str | None) -> list[ag.Interrupt]:
    found = [
        ag.Interrupt(
            id=f"{run.id}/{question.id}",
            reason="input_required",
            message=question.text,
            response_schema={"type": "string"},
            expires_at=question.expires_at.isoformat(),
            metadata={"agent": question.agent},
        )
        for question in run.questions
    ]
    for call in run.pending:
        metadata = {"agent": call.agent, "tool": call.tool, "mayAnswer": False}
        with suppress(Forbidden):
            await threads.app.approval(run.id, call.id, by=threads.user)
            metadata["mayAnswer"] = True
        if approval_url:
            metadata["url"] = approval_link(approval_url, run.id, call.id)
        found.append(
            ag.Interrupt(
                id=f"{run.id}/{call.id}",
                reason="confirmation",
                message=f"{call.tool} needs an approval.",
                response_schema=Decision.model_json_schema(),
                expires_at=call.expires_at.isoformat() if call.expires_at else None,
                metadata=metadata,
            )
        )
    return found


async def resume(threads: Threads, run: Run, entries: list[ag.ResumeEntry], said: list[Said]) -> None:
    """`run` is the thread's current one. An answer that was given before counts for nothing."""
    open_ids = [f"{run.id}/{question.id}" for question in run.questions]
    open_ids += [f"{run.id}/{call.id}" for call in run.pending]
    for entry in {entry.interrupt_id: entry for entry in entries}.values():
        run_id, _, call_id = entry.interrupt_id.partition("/")
        if entry.status == "cancelled":
            if entry.interrupt_id in open_ids:
                await threads.app.cancel(run.id, by=threads.user, reason="Its user gave up waiting.")
                return
        elif entry.payload is not None:
            if not any(each.run_id == run_id for each in said):
                raise NotFound("This thread has no such interrupt.")
            give = _decide if isinstance(entry.payload, dict) else _answer
            try:
                await give(threads, run_id, call_id, entry.payload)
            except Forbidden:  # its own words are for the operator
                raise Forbidden("You may not answer this. Resume it with no payload to wait.") from None
            except NotFound:
                raise NotFound(MISMATCH) from None
            except Gone:
                raise Gone(CLOSED) from None


async def _decide(threads: Threads, run_id: str, call_id: str, payload: object) -> None:
    app, decision = threads.app, messages.checked(DECISION, payload, "an answer to an approval")
    give = app.approve if decision.approved else app.reject
    try:
        await give(run_id, call_id, by=threads.user, reason=decision.reason)
    except Conflict:
        status = (await app.approval(run_id, call_id, by=threads.user)).status
        if status != ("approved" if decision.approved else "rejected"):
            raise Conflict(CLOSED) from None


async def _answer(threads: Threads, run_id: str, question_id: str, payload: object) -> None:
    content = messages.checked(ANSWER, payload, "an answer to a question")
    prompt = await anyio.to_thread.run_sync(messages.prompt_of, content, {})
    try:
        await threads.app.answer(run_id, question_id, prompt, by=threads.user)
    except Conflict:
        said = await threads.read((await threads.own_run(run_id)).session or "")
        given = [(each.run_id, each.question_id, each.text) for each in said if each.role == "user"]
        if (run_id, question_id, messages.text_of(content)) not in given:
            raise Conflict(CLOSED) from None
