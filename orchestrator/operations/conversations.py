"""A user's own sessions, and what was said in them. Nothing here is too private for that user's browser."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

from counterfoil.agents import File
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import ROOT, Status
from counterfoil.orchestrator.errors import BadRequest, Gone, NotFound
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.copies import last_joined
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal, checked_id
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS, session_stream
from counterfoil.orchestrator.operations.search import Query, checked_limit, passing_over_damage, run_ids

PREVIEW_CHARACTERS = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class Said:
    """One message of a transcript."""

    role: Literal["user", "assistant"]
    text: str
    files: tuple[File, ...] = ()
    run_id: str
    status: Status
    """Its run's."""
    at: datetime
    cursor: str
    """`watch(run_id, after=cursor)` yields what followed this message."""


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
    """Each run names the one before it under its seal, so only the page's own runs are read."""
    _require_user(user)
    checked_limit(limit)
    if not isinstance(session, str):
        raise BadRequest(f"Give the session's name as text, not a {type(session).__name__}.")
    if before is None:
        run_id = await _latest_run(log, user, session)
    else:
        run_id = (await _own_request(log, before, user, session)).after
    runs: list[list[Said]] = []
    with suppress(Gone):  # the session was erased just now, as a whole
        while run_id and len(runs) < limit:
            journal = await Journal.load(log, run_id, trusted=False)
            runs.append(await _said(journal))
            run_id = journal.state.request.after
        return [said for run in reversed(runs) for said in run]
    return []


async def _said(journal: Journal) -> list[Said]:
    state, files, found = journal.state, Files(journal.log, journal.state.request), list[Said]()
    async for seq, event in paced(enumerate(journal.events, 1)):
        said = partial(Said, run_id=state.id, status=state.status, cursor=str(seq))
        if isinstance(event, ev.RunRequested):
            attached = files.readable(event.files)
            found.append(said(role="user", text=event.prompt, files=attached, at=moment(event.at)))
        elif isinstance(event, ev.ModelReplied) and _is_for_the_user(event):
            found.append(said(role="assistant", text=event.reply.text, at=moment(event.at)))
    return found


def _is_for_the_user(event: ev.ModelReplied) -> bool:
    return event.grant == ROOT and bool(event.reply.text) and event.problem is None


async def sessions(log: Log, user: Principal, before: str | None, limit: int) -> list[Session]:
    """Goes back through the user's runs, and lists a session where it meets its latest run."""
    _require_user(user)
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
        is_own = request.user is not None and (request.user.id, request.user.tenant) == (user.id, user.tenant)
        if is_own and session in (None, request.session):
            return request
    raise NotFound("before= names no run of this list. Give a `run_id` from the page that you have.")


def _require_user(user: Principal) -> None:
    if not isinstance(user, Principal):
        raise BadRequest('user= takes the Principal whom you authenticated, such as Principal("user:ann").')
