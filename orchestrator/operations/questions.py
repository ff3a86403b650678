"""Answering a question that an agent has put to its user."""

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.judge import judge_answerer
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.prompts import Prompt, read_prompt, take_files
from counterfoil.orchestrator.runtime.services import Services


async def answer(services: Services, run_id: str, question_id: str, text: Prompt, by: Principal) -> Journal:
    journal = await Journal.load(services.log, run_id)
    if by.tenant != journal.state.tenant:
        raise Forbidden(f"{by.id} is of tenant {by.tenant!r}, and may answer only that tenant's questions.")
    said, most = read_prompt(text), journal.catalogue.limits.max_prompt_bytes
    if len(said.text.encode(errors="replace")) > most:
        raise BadRequest(f"An answer may take at most {most} bytes (Limits.max_prompt_bytes).")
    files = await take_files(said.files, journal.catalogue.limits)

    async def make(state: State) -> ev.Input:
        _require_open(state, question_id, journal.now())
        given = ev.QuestionAnswered(call=question_id, by=Principal(by.id, tenant=by.tenant), text="")
        if judge_answerer(state, given):  # the attempt is logged, but nobody else's words get into the run
            return given
        await Files(services.log, state.request).save(files)
        return given.model_copy(update={"text": said.text, "own_words": said.own_words, "files": files})

    for decision in await commands.append(journal, make):
        if isinstance(decision, ev.AnswerRefused):
            raise Forbidden(f"{by.id} may not answer this question: {decision.detail}.")
    if journal.state.calls[question_id].denial:  # its time ran out during the append
        _require_open(journal.state, question_id, journal.now())
    return journal


def _require_open(state: State, question_id: str, now: float) -> None:
    call = state.calls.get(question_id) if isinstance(question_id, str) else None
    if call is None or call.question is None:
        open_ones = ", ".join(id for id, call in state.waiting.items() if call.question is not None)
        raise NotFound(f"Run {state.id} has no question {question_id}. Those open: {open_ones or 'none'}.")
    if call.waits_at(now):
        return
    if call.phase == "waiting" or (call.denial and call.denial.reason == "question_expired"):
        raise Gone(f"Question {question_id} has expired. Send the answer as a new prompt.")
    if call.denial:
        raise Conflict(f"Question {question_id} is no longer open: {call.denial.detail}")
    raise Conflict(f"Question {question_id} was already answered.")
