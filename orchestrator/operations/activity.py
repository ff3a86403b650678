"""A tenant's figures over time.

Each event is read once by a process, which keeps a tally for each hour. Asking again costs only what is new.
"""

import asyncio
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from weakref import WeakKeyDictionary

from counterfoil import store as db
from counterfoil.agents.messages import Usage
from counterfoil.credentials.principal import checked_tenant, tenant_of
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import NOT_ENDED
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.search import PAGE, passing_over_damage

HOUR = 3600
LONGEST = timedelta(days=92)
LATE_SECONDS = 60
"""A run may come into the log this long after its time, through a slow commit or another machine's clock."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Period:
    """What became of the runs that were asked for from `start` on, until the next period's."""

    start: datetime
    runs: int
    allowed: int
    """Verdicts that let a tool's call start."""
    denials: Mapping[str, int]
    """By reason."""
    answers: int
    """Requests that were approved or rejected."""
    median_wait: timedelta | None
    """From a request to its answer."""
    usage: Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    periods: list[Period]
    """Oldest first. The last is under way."""
    total: Period
    counted_since: datetime
    """The first period's start, unless `max_seconds` ran out. Earlier figures are then too low."""


@dataclass(slots=True)
class _Hour:
    runs: int = 0
    allowed: int = 0
    denials: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)
    tokens: Counter[str] = field(default_factory=Counter)
    """By the fields of Usage."""
    seen: set[int] = field(default_factory=set)
    """The cursors of the runs that have been listed."""


@dataclass(slots=True)
class _Run:
    """How far one run has been counted."""

    hour: _Hour
    head: db.Head = db.EMPTY
    now: float = 0
    asked_at: dict[str, float] = field(default_factory=dict)
    """Of its approval requests, by call."""

    def count(self, event: ev.Event) -> None:
        hour = self.hour
        if isinstance(event, ev.Input):
            self.now = event.at
        match event:
            case ev.RunRequested():
                hour.runs += 1
            case ev.CallAllowed():
                hour.allowed += 1
            case ev.ApprovalRequested():
                self.asked_at[event.call] = self.now
            case ev.ApprovalGranted():
                self._answered(event.call)
            case ev.CallDenied():
                hour.denials[event.reason] += 1
                if event.reason == "rejected":
                    self._answered(event.call)
            case ev.ModelReplied():
                hour.tokens.update(event.reply.usage.model_dump())
            case ev.ModelFailed() if event.usage:
                hour.tokens.update(event.usage.model_dump())

    def _answered(self, call_id: str) -> None:
        if call_id in self.asked_at:
            self.hour.waits.append(self.now - self.asked_at.pop(call_id))


@dataclass(slots=True)
class _Gap:
    """A span of time whose runs have yet to be listed. It shrinks from its end."""

    since: float
    until: float
    before: int | None = None


class _Tally:
    def __init__(self, tenant: str, now: float) -> None:
        self.tenant, self.lock = tenant, asyncio.Lock()
        self.hours: defaultdict[int, _Hour] = defaultdict(_Hour)
        self._unfinished: dict[str, _Run] = {}
        self._gaps = [_Gap(-math.inf, math.inf)]
        """The newest is last."""
        self._updated_at = now

    async def update(self, log: Log, since: float, deadline: float) -> float:
        """Gives the time from which on all runs are counted."""
        now = log.now()
        self._gaps.append(_Gap(self._updated_at - LATE_SECONDS, math.inf))
        self._updated_at = now
        for number in [number for number in self.hours if number * HOUR < now - LONGEST.total_seconds()]:
            del self.hours[number]
        listed = await log.store.all_in_states(NOT_ENDED, [("tenant", self.tenant)])
        lengths = {stream: length for _, _, stream, length in listed}
        grown = [stream for stream, run in self._unfinished.items() if run.head.seq != lengths.get(stream)]
        for stream in grown:
            await self._read(log, stream, self._unfinished[stream])
            if time.monotonic() > deadline:
                return now
        while self._gaps and self._gaps[-1].until >= since:
            if await self._shrink(log, self._gaps[-1], since, deadline):
                self._gaps.pop()
            elif time.monotonic() > deadline:
                return max(since, min(now, self._gaps[-1].until))
        return since

    async def _shrink(self, log: Log, gap: _Gap, since: float, deadline: float) -> bool:
        """By a page of runs at most. Gives whether the gap is closed."""
        labels = [("tenant", self.tenant)]
        page = await log.store.streams(RUNS, labels=labels, since=gap.since, before=gap.before, limit=PAGE)
        for info in page:
            if info.created_at < since:
                gap.until = info.created_at
                return False
            hour = self.hours[int(info.created_at // HOUR)]
            is_new = info.cursor not in hour.seen
            if is_new:
                await self._read(log, info.name, _Run(hour))
                hour.seen.add(info.cursor)
            gap.until, gap.before = info.created_at, info.cursor
            if is_new and time.monotonic() > deadline:
                return False
        return len(page) < PAGE

    async def _read(self, log: Log, stream: str, run: _Run) -> None:
        await asyncio.sleep(0)  # SQLite may answer without letting other tasks run
        events: Sequence[ev.Event] = ()
        with passing_over_damage():
            events, run.head = await log.streams.read(stream, run.head, trusted=False)
        self._unfinished.pop(stream, None)
        if not events or (not run.now and _tenant_of(events[0]) != self.tenant):  # the index is not signed
            return
        for event in events:
            run.count(event)
        if not any(isinstance(event, ev.RunEnded) for event in events):
            self._unfinished[stream] = run


def _tenant_of(first: ev.Event) -> str | None:
    if not isinstance(first, ev.RunRequested):  # it has been erased
        return None
    return tenant_of(first.user)


_TALLIES: WeakKeyDictionary[Log, dict[str, _Tally]] = WeakKeyDictionary()


async def activity(
    log: Log, tenant: str, step: timedelta, periods: int, max_seconds: float | None
) -> Activity:
    if not isinstance(step, timedelta) or step <= timedelta(0) or step % timedelta(hours=1):
        raise BadRequest("step= takes a timedelta of whole hours, such as timedelta(days=1).")
    if type(periods) is not int or not 0 < periods <= LONGEST / step:
        raise BadRequest(f"periods= takes a whole number from 1. They may span {LONGEST.days} days at most.")
    deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
    width = step // timedelta(hours=1)
    end = (int(log.now() // HOUR) // width + 1) * width
    first = end - periods * width
    tally = _TALLIES.setdefault(log, {}).setdefault(checked_tenant(tenant), _Tally(tenant, log.now()))
    async with tally.lock:
        counted_since = await tally.update(log, first * HOUR, deadline)
    return Activity(
        periods=[_period(tally.hours, range(start, start + width)) for start in range(first, end, width)],
        total=_period(tally.hours, range(first, end)),
        counted_since=moment(counted_since),
    )


def _period(by_number: Mapping[int, _Hour], numbers: range) -> Period:
    hours = [by_number[number] for number in numbers if number in by_number]
    waits = [wait for hour in hours for wait in hour.waits]
    return Period(
        start=moment(numbers.start * HOUR),
        runs=sum(hour.runs for hour in hours),
        allowed=sum(hour.allowed for hour in hours),
        denials=dict(_added(hour.denials for hour in hours).most_common()),
        answers=len(waits),
        median_wait=timedelta(seconds=statistics.median(waits)) if waits else None,
        usage=Usage(**_added(hour.tokens for hour in hours)),
    )


def _added(counters: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return total
