"""Finding runs and calls through the store's indexes, newest first, a page at a time."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

from counterfoil.credentials import Principal
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import Status
from counterfoil.orchestrator.errors import BadRequest, Gone, LogError, NotFound
from counterfoil.orchestrator.log.journal import Journal, checked_id
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.log.streams import notices
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.run import Call, describe_call
from counterfoil.store import EMPTY, Found, StreamInfo
from counterfoil.store.errors import BadCursor

Had = Literal["denial", "approval", "unknown"]
COUNTABLE = ("tool", "user", "reason", "agent", "tenant")
PAGE = 200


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
    # Of runs and calls:
    client: str | None = None

    def __post_init__(self) -> None:
        for name, choices in ("had", get_args(Had)), ("status", get_args(Status)):
            if getattr(self, name) not in (None, *choices):
                raise BadRequest(f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.allowed not in (None, True, False):
            raise BadRequest(f"allowed is True, False or None, not {self.allowed!r}.")
        for key, value in *self.labels, ("object", self.object), ("reason", self.reason):
            if not isinstance(value, str | None):
                raise BadRequest(f"{key} takes text, not a {type(value).__name__}.")
        for time in self.since, self.until:
            if time is not None and (not isinstance(time, datetime) or time.utcoffset() is None):
                raise BadRequest(f"since and until take a datetime with a time zone, not {time!r}.")

    @property
    def labels(self) -> list[tuple[str, str]]:
        labels = [
            (key, getattr(self, key)) for key in ("tenant", "session", "agent", "client", "tool", "had")
        ]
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


async def newest_run_ids(log: Log, query: Query, limit: int | None) -> AsyncIterator[str]:
    left = math.inf if limit is None else checked_limit(limit)
    async for run_id in run_ids(log, query):
        await asyncio.sleep(0)  # SQLite may answer without letting other tasks run
        yield run_id
        if not (left := left - 1):
            return


async def run_streams(
    log: Log, query: Query, before: str | None = None, page: int = PAGE
) -> AsyncIterator[StreamInfo]:
    cursor = None if before is None else (await run_stream(log, checked_id(before))).cursor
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


async def run_stream(log: Log, run_id: str) -> StreamInfo:
    """The run that a page ended with."""
    cursor = None
    while found := await log.store.streams(RUNS + run_id, before=cursor):  # longer ids may start with it
        for info in found:
            if info.name == RUNS + run_id:
                return info
        cursor = found[-1].cursor
    raise NotFound(f"There is no run {run_id}. To page, give the id of the last run that you have.")


async def run_by_prefix(log: Log, prefix: str) -> str:
    if await log.store.head(RUNS + prefix) != EMPTY:
        return prefix
    found = [info.name.removeprefix(RUNS) for info in await log.store.streams(RUNS + prefix, limit=4)]
    if not found or not prefix:
        raise NotFound(
            f"No run in {log.store.location} starts with {prefix!r}. `counterfoil runs` lists them."
        )
    if len(found) > 1:
        raise BadRequest(
            f"Several runs start with {prefix!r}, such as {', '.join(found)}. Give more of the id."
        )
    return found[0]


@contextmanager
def passing_over_damage() -> Iterator[None]:
    """One erased or damaged run doesn't hide the others. A damaged one is reported."""
    try:
        yield
    except Gone:
        pass
    except (LogError, NotFound) as error:
        notices.error("Passing over a run that can't be read. %s", error)


def checked_limit(limit: int) -> int:
    if type(limit) is not int or limit < 1:
        raise BadRequest(f"limit is a whole number from 1, not {limit!r}.")
    return limit


async def runs(log: Log, query: Query, before: str | None, limit: int) -> list[Journal]:
    """Erased runs are left out."""
    found = []
    async for run_id in run_ids(log, query, before, min(checked_limit(limit), PAGE)):
        with passing_over_damage():
            found.append(await Journal.load(log, run_id, trusted=False))
        if len(found) == limit:
            break
    return found


@dataclass(frozen=True, slots=True, kw_only=True)
class FoundCall(Call):
    """A call as one verdict left it. One that was retried has several."""

    seq: int
    """The verdict's position in its run."""
    cursor: str
    """Given as `before`, it finds the calls after this one in the list."""


async def calls(log: Log, query: Query, before: str | None, limit: int | None) -> list[FoundCall]:
    if limit is not None:
        checked_limit(limit)
    if not isinstance(before, str | None):
        raise BadRequest("before= takes the `cursor` of the last call that you have.")
    found = []
    async for call, match in _matching_calls(log, query, before):
        values = {field.name: getattr(call, field.name) for field in fields(call)}
        found.append(FoundCall(**values, seq=match.record.seq, cursor=match.cursor))
        if len(found) == limit:
            break
    return found


async def count_calls(
    log: Log, query: Query, before: str | None, by: Sequence[str]
) -> Counter[tuple[Any, ...]]:
    """How many calls there are for each combination of these fields' values."""
    if not set(by) <= set(COUNTABLE):
        raise BadRequest(f"Calls are counted by any of {','.join(COUNTABLE)}, not by {','.join(by)!r}.")
    counts: Counter[tuple[Any, ...]] = Counter()
    async for call, _ in _matching_calls(log, query, before):
        values = {
            "tool": call.tool,
            "user": call.user.id if call.user else None,
            "reason": call.reason,
            "agent": call.agent,
            "tenant": tenant_of(call.user),
        }
        counts[tuple(values[name] for name in by)] += 1
    return counts


async def _matching_calls(log: Log, query: Query, before: str | None) -> AsyncIterator[tuple[Call, Found]]:
    """Each run is read once, and kept only until the search has gone back past its request."""
    verdict = {None: None, True: "allowed", False: "denied"}[query.allowed]
    wanted = {"call": verdict, "tool": query.tool, "object": query.object, "reason": query.reason}
    labels = [(key, value) for key, value in wanted.items() if value is not None]
    searches = [labels] if labels else [[("call", "allowed")], [("call", "denied")]]
    opened: dict[str, _RunVerdicts] = {}
    while page := await _page(log, searches, replace(query, tool=None), before):
        for found in page:
            stream = found.record.stream
            if stream not in opened:
                opened[stream] = await _read_verdicts(log, stream.removeprefix(RUNS))
            call = opened[stream].by_seq.get(found.record.seq)
            if call and query.agent in (None, call.agent):
                yield call, found
        before, reached = page[-1].cursor, page[-1].order[0]
        opened = {stream: run for stream, run in opened.items() if run.requested_at <= reached}


async def _page(
    log: Log, searches: Sequence[list[tuple[str, str]]], query: Query, before: str | None
) -> list[Found]:
    found: list[Found] = []
    since, until = query.span
    try:
        for labels in searches:
            found += await log.store.find(
                labels, stream_labels=query.labels, since=since, until=until, before=before, limit=PAGE
            )
    except BadCursor as error:
        raise BadRequest(str(error)) from None
    return sorted(found, key=lambda item: item.order, reverse=True)[:PAGE]


class _RunVerdicts(NamedTuple):
    requested_at: float
    by_seq: dict[int, Call]


async def _read_verdicts(log: Log, run_id: str) -> _RunVerdicts:
    with passing_over_damage():
        events, _ = await log.streams.read_long(RUNS + run_id, trusted=False)
        walk = Walk(Recording(run_id, events))
        verdicts = [
            (walk.seq, walk.cause.at, event.call, isinstance(event, ev.CallAllowed))
            async for event in paced(walk)
            if isinstance(event, ev.CallAllowed | ev.CallDenied)
        ]
        by_seq = {}
        async for seq, at, call_id, allowed in paced(verdicts):
            call = replace(describe_call(walk.state, walk.state.calls[call_id]), at=moment(at))
            if call.reason and allowed:  # it was denied only when tried again
                call = replace(call, reason=None, detail="")
            by_seq[seq] = call
        return _RunVerdicts(walk.state.request.at, by_seq)
    return _RunVerdicts(-math.inf, {})  # kept to the end, so that its damage is reported once
