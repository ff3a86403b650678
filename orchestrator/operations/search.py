"""Finding runs and calls through the store's indexes, newest first, a page at a time."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import Status
from counterfoil.orchestrator.errors import BadRequest, Gone, LogError, NotFound
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.run import Call, describe_call
from counterfoil.store import Found, StreamInfo

Had = Literal["denial", "approval", "unknown"]
Damaged = Callable[[LogError], None]
PAGE = 200


def log_damage(error: LogError) -> None:
    logging.getLogger("counterfoil").error("Passing over a run that can't be read. %s", error)


@dataclass(frozen=True)
class Query:
    user: Principal | str | None = None
    tenant: str | None = None
    session: str | None = None
    agent: str | None = None
    tool: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    # Of runs only:
    status: str | None = None
    had: str | None = None
    # Of calls only:
    allowed: bool | None = None
    object: str | None = None
    reason: str | None = None

    def __post_init__(self) -> None:
        for name, choices in ("had", get_args(Had)), ("status", get_args(Status)):
            if getattr(self, name) not in (None, *choices):
                raise BadRequest(f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for time in self.since, self.until:
            if time is not None and (not isinstance(time, datetime) or time.utcoffset() is None):
                raise BadRequest(f"since and until take a datetime with a time zone, not {time!r}.")

    @property
    def labels(self) -> list[tuple[str, str]]:
        labels = [(key, getattr(self, key)) for key in ("tenant", "session", "agent", "tool", "had")]
        if isinstance(self.user, Principal):  # another tenant may have a user of the same name
            labels += [("user", self.user.id), ("tenant", self.user.tenant)]
        else:
            labels.append(("user", self.user))
        return [(key, value) for key, value in labels if value is not None]

    @property
    def span(self) -> tuple[float | None, float | None]:
        return self.since.timestamp() if self.since else None, self.until.timestamp() if self.until else None


async def run_ids(log: Log, query: Query, before: str | None = None, page: int = PAGE) -> AsyncIterator[str]:
    async for info in run_streams(log, query, before, page):
        yield info.name.removeprefix(RUNS)


async def run_streams(
    log: Log, query: Query, before: str | None = None, page: int = PAGE
) -> AsyncIterator[StreamInfo]:
    cursor = None if before is None else await _cursor(log, before)
    (since, until), states = query.span, [query.status] if query.status else []
    while True:
        found = await log.store.streams(
            RUNS, labels=query.labels, states=states, since=since, until=until, before=cursor, limit=page
        )
        for info in found:
            yield info
        if len(found) < page:
            return
        cursor = found[-1].cursor


async def _cursor(log: Log, run_id: str) -> int:
    cursor = None
    while found := await log.store.streams(RUNS + run_id, before=cursor):  # longer ids may start with it
        for info in found:
            if info.name == RUNS + run_id:
                return info.cursor
        cursor = found[-1].cursor
    raise NotFound(f"There is no run {run_id}. To page, give the id of the last run that you have.")


async def _open(log: Log, run_id: str, damaged: Damaged) -> Journal | None:
    try:
        return await Journal.load(log, run_id, trusted=False)
    except Gone:
        pass
    except (LogError, NotFound) as error:
        damaged(LogError(str(error)))
    return None


async def runs(
    log: Log, query: Query, before: str | None, limit: int, damaged: Damaged = log_damage
) -> list[Journal]:
    """Erased runs are left out."""
    if type(limit) is not int or limit < 1:
        raise BadRequest(f"limit is a whole number from 1, not {limit!r}.")
    found = []
    async for run_id in run_ids(log, query, before, min(limit, PAGE)):
        if journal := await _open(log, run_id, damaged):
            found.append(journal)
            if len(found) == limit:
                break
    return found


class Verdict(NamedTuple):
    """A call as one check left it. One that was retried has several."""

    call: Call
    seq: int
    cursor: str


async def calls(log: Log, query: Query, before: str | None, damaged: Damaged) -> AsyncIterator[Verdict]:
    verdict = None if query.allowed is None else "allowed" if query.allowed else "denied"
    wanted = {"call": verdict, "tool": query.tool, "object": query.object, "reason": query.reason}
    labels = [(key, value) for key, value in wanted.items() if value is not None]
    searches = [labels] if labels else [[("call", "allowed")], [("call", "denied")]]
    while page := await _page(log, searches, replace(query, tool=None), before):
        opened: dict[str, Journal | None] = {}
        for found in page:
            run_id = found.record.stream.removeprefix(RUNS)
            if run_id not in opened:
                opened[run_id] = await _open(log, run_id, damaged)
            call = (journal := opened[run_id]) and _call(journal, found.record.seq)
            if call and query.agent in (None, call.agent):
                yield Verdict(call, found.record.seq, found.cursor)
        before = page[-1].cursor


async def _page(
    log: Log, searches: Sequence[list[tuple[str, str]]], query: Query, before: str | None
) -> list[Found]:
    found: list[Found] = []
    since, until = query.span
    for labels in searches:
        found += await log.store.find(
            labels, stream_labels=query.labels, since=since, until=until, before=before, limit=PAGE
        )
    return sorted(found, key=lambda item: item.order, reverse=True)[:PAGE]


def _call(journal: Journal, seq: int) -> Call | None:
    events = journal.events
    event = events[seq - 1] if seq <= len(events) else None
    if not isinstance(event, ev.CallAllowed | ev.CallDenied):
        return None
    at = next(cause.at for index in range(seq - 1, -1, -1) if isinstance(cause := events[index], ev.Input))
    call = replace(describe_call(journal.state, journal.state.calls[event.call]), at=moment(at))
    return (
        replace(call, reason=None, detail="") if call.reason and isinstance(event, ev.CallAllowed) else call
    )
