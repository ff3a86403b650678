"""Erasing finished runs. A session goes whole or not at all, since its runs share their history."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.credentials import Principal
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, Gone, LogError, NotFound
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.files import files_stream
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import ERASED, RUNS, SessionJoined, StreamErased, session_stream
from counterfoil.orchestrator.operations.checkpoint import tombstone
from counterfoil.orchestrator.operations.recording import admitted
from counterfoil.orchestrator.operations.search import Query, run_streams

PAGE = 500


class Group(NamedTuple):
    """What is erased in one commit, if no head has moved: a session or one run, with all its files."""

    runs: list[str]
    user: str | None
    tenant: str
    session: str | None
    heads: dict[str, db.Head]
    erasures: dict[str, int]


class Kept(NamedTuple):
    run: str
    why: str


@dataclass
class Erasure:
    """What was erased, or would be."""

    groups: list[Group] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    """What was selected and can't be erased now."""
    idle_since: datetime | None = None
    """The time that `older_than` came to."""

    @property
    def runs(self) -> list[str]:
        return [run for group in self.groups for run in group.runs]


async def erase_matching(
    log: Log,
    *,
    user: Principal | str | None,
    tenant: str | None,
    older_than: timedelta | datetime | None,
    dry_run: bool,
    confirm: Callable[[Erasure], bool] | None,
) -> Erasure:
    """Plan, ask, erase exactly what was planned, and clear out the old bytes."""
    if user is None and tenant is None and older_than is None:
        raise BadRequest("Say what to erase: user=, tenant= or older_than=. Several must all hold.")
    query = Query(user, tenant, until=_cutoff(older_than, moment(log.now())))
    if dry_run:
        return await plan(log, query)
    await log.streams.signer(log.now())  # first, so that the plan checks seals with the real keys
    planned = await plan(log, query)
    if planned.groups and confirm and confirm(planned) is not True:
        raise BadRequest("Not confirmed, so nothing was erased.")
    done = await erase(log, planned)
    try:
        await log.store.scrub()  # even after erasing nothing, to finish what was interrupted
    except db.StoreError as error:
        error.add_note("The runs are erased, but their bytes may remain. Once that is mended, erase again.")
        raise
    return done


def _cutoff(older_than: timedelta | datetime | None, now: datetime) -> datetime | None:
    if isinstance(older_than, timedelta) and older_than >= timedelta(0):
        return now - min(older_than, now - moment(0))
    if older_than is None or (isinstance(older_than, datetime) and older_than.utcoffset() is not None):
        return older_than
    raise BadRequest(
        f"older_than= takes a timedelta from zero up, or a datetime with a time zone, not {older_than!r}."
    )


async def plan(log: Log, query: Query) -> Erasure:
    """All of the conditions must hold, and `until` for the last event of a session's every run."""
    made, seen = Erasure(idle_since=query.until), set[str]()
    async for info in run_streams(log, query):
        if info.state == ERASED or (run_id := info.name.removeprefix(RUNS)) in seen:
            continue
        try:
            group, latest, unfinished = await _group(log, run_id, seen)
        except (LogError, NotFound, Gone) as error:
            if tombstone(await log.store.read(info.name)):
                continue  # another process was first
            # A sealed tombstone would cover up the damage.
            made.kept.append(Kept(run_id, f"it fails verification: {error}"))
            continue
        # The index isn't signed, so the events have the last word on whose run this is.
        if not {("user", group.user), ("tenant", group.tenant)}.issuperset(query.labels):
            continue
        if query.until is not None and latest >= query.until.timestamp():
            continue
        if unfinished:
            made.kept.append(unfinished)
        else:
            made.groups.append(group)
    return made


async def _group(log: Log, run_id: str, seen: set[str]) -> tuple[Group, float, Kept | None]:
    """A run's group, the time of its last event, and a run of it that has not ended."""
    first = await Journal.load(log, run_id, trusted=False)
    request = first.state.request
    group = Group([run_id], request.user.id if request.user else None, first.state.tenant, None, {}, {})
    if request.user and request.session is not None and admitted(first.events):
        stream = session_stream(request.user, request.session)
        events, group.heads[stream] = await log.streams.read(stream, trusted=False)
        runs = [event.run for event in events if isinstance(event, SessionJoined)]
        if run_id not in runs:
            raise LogError("its session doesn't list it.")
        group = group._replace(runs=runs, session=request.session)
        if isinstance(events[0], StreamErased):
            group.erasures[stream] = events[0].erasures
        seen.update(runs)
    if admitted(first.events):
        await _add_files(log, group, files_stream(request))
    latest, unfinished = 0.0, None
    for run in group.runs:
        journal = first if run == run_id else await Journal.load(log, run, trusted=False)
        group.heads[journal.stream], latest = journal.head, max(latest, journal.state.now)
        if not journal.state.ending and not unfinished:
            whole = ", so its whole session stays" if len(group.runs) > 1 else ""
            unfinished = Kept(run, f"it is {journal.state.status}{whole}: let it end, or cancel it")
    return group, latest, unfinished


async def _add_files(log: Log, group: Group, stream: str) -> None:
    page = await log.store.read(stream, limit=1)
    if page.head != db.EMPTY:
        await log.streams.check_seal(stream, page, page.head, trusted=False)
        group.heads[stream] = page.head
        if stone := tombstone(page):
            group.erasures[stream] = stone.erasures


async def erase(log: Log, planned: Erasure) -> Erasure:
    """Gives what was really erased and kept. The old bytes stay in the file until `store.scrub`."""
    done = Erasure([], list(planned.kept), planned.idle_since)
    for start in range(0, len(planned.groups), PAGE):
        groups = planned.groups[start : start + PAGE]
        outcomes = await asyncio.gather(*(_erase(log, group) for group in groups), return_exceptions=True)
        for group, outcome in zip(groups, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                outcome.add_note("Some sessions may be erased already. Erase again to finish.")
                raise outcome
            if outcome:
                done.kept.append(outcome)
            else:
                done.groups.append(group)
    return done


async def _erase(log: Log, group: Group) -> Kept | None:
    for run in group.runs:
        # A cancelled run's driver may still be waiting to record what a tool returned.
        if (lock := await log.store.try_lock(run)) is None:
            return Kept(run, "its driver has not stopped yet: erase again")
        await lock.release()
    now = log.now()
    keys, appends = await log.streams.signer(now), []
    for stream, head in group.heads.items():
        erasures = group.erasures.get(stream, 0) + 1
        stone = StreamErased(at=now, events=head.seq, hash=head.hash.hex(), erasures=erasures)
        append = db.Append(stream, head, [db.Entry(encode(stone))], now, state=ERASED)
        appends.append(log.streams.seal(append, keys, db.EMPTY)[0])
    try:
        await log.store.replace(*appends)
    except db.Conflict:
        return Kept(group.runs[-1], "it or its session changed meanwhile: erase again")
    return None
