"""Erasing finished runs. A session goes whole or not at all, since its runs share their history."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator.errors import Gone, LogError, NotFound
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import ERASED, RUNS, SessionJoined, StreamErased, session_stream
from counterfoil.orchestrator.operations.checkpoint import tombstone
from counterfoil.orchestrator.operations.search import Query, run_streams
from counterfoil.orchestrator.operations.verify import admitted

PAGE = 500


class Group(NamedTuple):
    """What is erased in one commit, if no head has moved: a session and its runs, or one run."""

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
class Plan:
    groups: list[Group] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    """What was selected and can't be erased now."""


async def plan(log: Log, *, user: str | None, tenant: str | None, before: datetime | None) -> Plan:
    """All of the conditions must hold, and `before` for the last event of a session's every run."""
    made, seen = Plan(), set[str]()
    async for info in run_streams(log, Query(user, tenant, until=before)):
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
        if user not in (None, group.user) or tenant not in (None, group.tenant):
            continue
        if before is not None and latest >= before.timestamp():
            continue
        if unfinished:
            made.kept.append(unfinished)
        else:
            made.groups.append(group)
    return made


async def _group(log: Log, run_id: str, seen: set[str]) -> tuple[Group, float, Kept | None]:
    """A run's group, the time of its last event, and a run of it that has not ended."""
    first = await Journal.load(log, run_id)
    request = first.state.request
    group = Group([run_id], request.user.id if request.user else None, first.state.tenant, None, {}, {})
    if request.user and request.session is not None and admitted(first.events):
        stream = session_stream(request.user, request.session)
        events, group.heads[stream] = await log.streams.read(stream, trusted=True)
        runs = [event.run for event in events if isinstance(event, SessionJoined)]
        if run_id not in runs:
            raise LogError("its session doesn't list it.")
        group = group._replace(runs=runs, session=request.session)
        if isinstance(events[0], StreamErased):
            group.erasures[stream] = events[0].erasures
        seen.update(runs)
    latest, unfinished = 0.0, None
    for run in group.runs:
        journal = first if run == run_id else await Journal.load(log, run)
        group.heads[journal.stream], latest = journal.head, max(latest, journal.state.now)
        if not journal.state.ending and not unfinished:
            whole = ", so its whole session stays" if len(group.runs) > 1 else ""
            unfinished = Kept(run, f"it is {journal.state.status}{whole}: let it end, or cancel it")
    return group, latest, unfinished


async def erase(log: Log, planned: Plan) -> Plan:
    """Gives what was really erased and kept. The old bytes stay in the file until `store.scrub`."""
    done = Plan(kept=list(planned.kept))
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
