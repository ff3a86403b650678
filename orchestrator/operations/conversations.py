"""A user's own sessions, and what was said in them. Nothing here is too private for that user's browser."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import zip_longest
from typing import Literal

from counterfoil.agents import File
from counterfoil.agents.messages import Message, is_prompt
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import same_user
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import ROOT, Status
from counterfoil.orchestrator.errors import BadRequest, Gone, NotFound
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.copies import last_joined
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal, checked_id, run_before
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS, SessionJoined, session_stream
from counterfoil.orchestrator.operations.search import Query, checked_limit, passing_over_damage, run_ids
from counterfoil.orchestrator.runtime.commands import checked_user
from counterfoil.orchestrator.runtime.updates import checked_answer, is_shown

PREVIEW_CHARACTERS = 200
Role = Literal["user", "assistant"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Said:
    """One message of a transcript."""

    role: Role
    text: str
    files: tuple[File, ...] = ()
    run_id: str
    status: Status
    """Its run's."""
    at: datetime
    cursor: str
    """`watch(run_id, after=cursor)` yields what followed this message."""
    question_id: str | None = None
    """On a question that an agent asked, and on its answer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Session:
    """All but its name come from its latest run."""

    name: str
    agent: str
    run_id: str
    status: Status
    at: datetime
    preview: str
    """The start of the prompt."""


async def transcript(log: Log, session: str, user: Principal, before: str | None, limit: int) -> list[Said]:
    """Each run names the one before it under its seal, so a page reads only its own and one more."""
    checked_user(user, "user")
    checked_limit(limit)
    if not isinstance(session, str):
        raise BadRequest(f"Give the session's name as text, not a {type(session).__name__}.")
    runs: list[list[Said]] = []
    with suppress(Gone):  # the session was erased just now, as a whole
        if before is not None:
            found = await run_before(log, await _own_request(log, before, user, session), 1, trusted=False)
        elif run_id := await _latest_run(log, user, session):
            latest = await Journal.load(log, run_id, trusted=False)
            found = latest, len(latest.events)
        else:
            return []
        while found and len(runs) < limit:
            journal, last_event = found
            request = journal.state.request
            found = await run_before(log, request, last_event, trusted=False)
            said = await _said(journal, last_event, has_original=bool(request.fork and found))
            runs += [said] if said else []
        return [said for run in reversed(runs) for said in run]
    return []


async def _said(journal: Journal, last_event: int, *, has_original: bool) -> list[Said]:
    """With `has_original`, what a fork copied is left to the runs that it came from."""
    state, request = journal.state, journal.state.request
    files, at, found = Files(journal.log, request), moment(request.at), list[Said]()

    def say(seq: int, role: Role, text: str, attached: Sequence[File] = (), id: str | None = None) -> None:
        said = partial(Said, run_id=state.id, status=state.status, at=at, cursor=str(seq), question_id=id)
        found.append(said(role=role, text=text, files=files.readable(attached)))

    for role, message in () if has_original else _spoken(request.history):
        say(0, role, message.content, message.files)
    async for seq in paced(range(1, last_event + 1)):
        event = journal.events[seq - 1]
        at = moment(event.at) if isinstance(event, ev.Input) else at
        match event:
            case ev.RunRequested() if not (has_original and event.fork and event.fork.progress):
                say(seq, "user", event.prompt, event.files)
            case ev.ModelReplied() if event.grant == ROOT and event.problem is None:
                if event.reply.text and is_shown(event, state):
                    say(seq, "assistant", event.reply.text)
            case ev.AgentEnded() if event.grant == ROOT and (text := checked_answer(event, state)):
                say(seq, "assistant", text)
            case ev.QuestionAsked():
                say(seq, "assistant", state.calls[event.call].question or "", id=event.call)
            case ev.AnswerAccepted() if given := state.calls[event.call].user_answer:
                say(seq, "user", given[1].text, given[1].files, event.call)
    return found


def _spoken(history: Sequence[Message]) -> Iterator[tuple[Role, Message]]:
    """The prompts, and the answers that were not sent back."""
    for message, following in zip_longest(history, history[1:]):
        was_sent_back = following is not None and following.correction and following.keeps is None
        if is_prompt(message):
            yield "user", message
        elif message.role == "assistant" and message.content and not message.calls and not was_sent_back:
            yield "assistant", message


async def sessions(log: Log, user: Principal, before: str | None, limit: int) -> list[Session]:
    """Goes back through the user's runs, and lists a session where it meets its latest run."""
    checked_user(user, "user")
    checked_limit(limit)
    if before is not None:
        await _own_request(log, before, user)
    found: list[Session] = []
    latest_runs: dict[str, str | None] = {}
    async for run_id in run_ids(log, Query(user=user), before):
        with passing_over_damage():
            request = await _unchecked_request(log, run_id)
            if request is None or (name := request.session) is None:
                continue
            if name not in latest_runs:
                latest_runs[name] = await _latest_run(log, user, name)
            if latest_runs[name] == run_id:
                found.append(_session(name, await Journal.load(log, run_id, trusted=False)))
        if len(found) == limit:
            break
    return found


def _session(name: str, journal: Journal) -> Session:
    request = journal.state.request
    return Session(
        name=name,
        agent=request.agent,
        run_id=request.run,
        status=journal.state.status,
        at=moment(request.at),
        preview=request.prompt[:PREVIEW_CHARACTERS],
    )


async def _latest_run(log: Log, user: Principal, session: str) -> str | None:
    """A session's stream is named after its user and is sealed, so it lists nobody else's runs."""
    joined, _ = await last_joined(log.streams, session_stream(user, session))
    return joined.run if joined else None


async def _unchecked_request(log: Log, run_id: str) -> ev.RunRequested | None:
    """One record is read, and no seal. It only says where to look."""
    for record in (await log.store.read(RUNS + run_id, limit=1)).records:
        if isinstance(event := decode(record.body), ev.RunRequested):
            return event
    return None


async def _own_request(log: Log, run_id: str, user: Principal, session: str | None = None) -> ev.RunRequested:
    """Another's run gets the same answer as one that doesn't exist."""
    with suppress(NotFound, Gone):
        request = (await Journal.load(log, checked_id(run_id), trusted=False)).state.request
        is_own = same_user(request.user, user)
        if is_own and (session in (None, request.session) or await _began_as_fork(log, user, session or "")):
            return request
    raise NotFound("before= names no run of this list. Give a `run_id` from the page that you have.")


async def _began_as_fork(log: Log, user: Principal, session: str) -> bool:
    """Then its transcript goes on into another of the user's sessions. A tombstone may come first."""
    for record in (await log.store.read(session_stream(user, session), limit=2)).records:
        if isinstance(event := decode(record.body), SessionJoined):
            request = await _unchecked_request(log, event.run)
            return request is not None and request.fork is not None
    return False
