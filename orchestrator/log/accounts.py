"""What a user or a tenant has spent of a quota, as a stream of charges.

A charge is written in the same commit as the decision that spends it, on condition that the stream has not
moved. So no call is allowed uncounted, and two processes can't both spend the last of a quota.

The runs of one process don't take turns. Each charge is chained to those that are still on their way, so
they can all go in one commit. If one of those fails, the rest no longer fit the stream, and are made again.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from weakref import WeakValueDictionary

from counterfoil import store as db
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core import quotas
from counterfoil.orchestrator.core.state import AgentState, CallState
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.records import QuotaCharged, quota_stream
from counterfoil.orchestrator.log.streams import BrokenLog, Streams, decode_all
from counterfoil.orchestrator.quota import NOTHING, Quota, Spending

SUMMARY_EVERY = 64
"""Every so many charges, one also sums up those before it, so that a reader need go back no further.

Readers compute where the last summary is, so this is part of the stored format.
"""
SLICES = 64
"""A summary of more charges than this merges those in one slice of the window, at the time of the last."""

Charge = tuple[float, Spending]


@dataclass(slots=True, eq=False)
class Draft:
    """A charge that is on its way to the store."""

    event: QuotaCharged
    append: db.Append
    head: db.Head
    """The stream's, once it has landed."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Account:
    """One user's or tenant's spending under one counter. All the runs of a process share it."""

    def __init__(self, streams: Streams, name: str, quota: Quota) -> None:
        self.name, self._reading = name, asyncio.Lock()
        self._streams, self._head = streams, db.EMPTY
        self._finished_read = 0
        self._window = quota.window.total_seconds() if quota.window else None
        self._charges: deque[Charge] = deque()
        self._total = NOTHING
        self._drafts: deque[Draft] = deque()
        """The first follows `_head`, and each other the one before it."""
        self.drafted = NOTHING
        """The sum of their costs."""

    def spent(self, now: float) -> Spending:
        spending = self._total
        for _, cost in takewhile(lambda charge: self._has_lapsed(charge, now), self._charges):
            spending -= cost
        return spending

    def _has_lapsed(self, charge: Charge, now: float) -> bool:
        return self._window is not None and charge[0] + self._window <= now

    async def refresh(self, *, trusted: bool = True, after: int | None = None) -> None:
        """Catch up with every charge that has been committed, in any process.

        `after` is `Streams.head_reads` as it stood at the moment that matters.
        """
        if after is not None and after < self._finished_read:
            return
        this_read = self._streams.count_head_read()
        known = self._head
        newest = await self._streams.store.head(self.name)
        if newest.seq <= known.seq and newest != known:
            raise BrokenLog(self.name, newest.seq, "it was rewritten or cut since this process read it")
        if own := next((draft for draft in self._drafts if draft.head == newest), None):
            self._take_drafts_up_to(own)  # they have landed, and their runs have yet to hear of it
        while self._head.seq < newest.seq:
            async with self._reading:  # so that the runs of a process share one read
                await self._read_up_to(newest.seq, trusted=trusted)
        if trusted:
            self._finished_read = max(self._finished_read, this_read)

    async def _read_up_to(self, seq: int, *, trusted: bool) -> None:
        known, last_summary = self._head, seq - seq % SUMMARY_EVERY
        if known.seq >= seq:
            return
        if last_summary > known.seq:
            events, head = await self._streams.read_from(self.name, last_summary, trusted=trusted)
        else:
            events, head = await self._streams.read(self.name, known, trusted=trusted)
        if head.seq < seq:
            raise BrokenLog(self.name, head.seq + 1, "it is missing")
        if self._head == known:  # or a charge of this process has moved it meanwhile
            self._take(events, head)

    async def read_as_of(self, time: float) -> None:
        """For an account that has read nothing yet. Charges are stored in the order of their times."""
        # Bisect for the number of the last summary that is no later. The stream's start is number 0.
        low, high = 0, (await self._streams.store.head(self.name)).seq // SUMMARY_EVERY
        while low < high:
            middle = (low + high + 1) // 2
            is_no_later = await self._charges_until(time, middle * SUMMARY_EVERY, 1)
            low, high = (middle, high) if is_no_later else (low, middle - 1)
        first = max(1, low * SUMMARY_EVERY)
        if charges := await self._charges_until(time, first, SUMMARY_EVERY):
            self._take(charges, db.Head(first + len(charges) - 1, b""))

    async def _charges_until(self, time: float, seq: int, count: int) -> list[ev.Event]:
        page = await self._streams.store.read(self.name, seq - 1, limit=count)
        events = await decode_all(page.records)
        return [event for event in events if not isinstance(event, QuotaCharged) or event.at <= time]

    def _take(self, events: Sequence[ev.Event], head: db.Head) -> None:
        charges = [event for event in events if isinstance(event, QuotaCharged)]
        # The seal covers the stream's length, so a reader can't be made to start after the last summary.
        skips_charges = head.seq - len(events) != self._head.seq
        if len(charges) != len(events) or (skips_charges and (not charges or charges[0].earlier is None)):
            raise BrokenLog(self.name, head.seq, "it holds more than charges, or lacks their summary")
        for event in charges:
            if event.earlier is not None:
                self._charges = deque(event.earlier)
                self._total = sum((cost for _, cost in event.earlier), NOTHING)
            while self._charges and self._has_lapsed(self._charges[0], event.at):
                self._total -= self._charges.popleft()[1]
            self._charges.append((event.at, event.cost))
            self._total += event.cost
        self._head = head
        while self._drafts and self._drafts[0].append.after != head:  # it has landed, or now never will
            self._uncount(self._drafts.popleft())

    def _uncount(self, draft: Draft) -> None:
        self.drafted = self.drafted - draft.event.cost if self._drafts else NOTHING

    def draft(self, cost: Spending, now: float) -> Draft:
        """It has to be given to the store before any other is drafted, and then to `settle`."""
        if self._drafts:
            after, at = self._drafts[-1].head, max(now, self._drafts[-1].event.at)
        else:
            after, at = self._head, max(now, self._charges[-1][0]) if self._charges else now
        sums_up = (after.seq + 1) % SUMMARY_EVERY == 0
        event = QuotaCharged(at=at, cost=cost, earlier=self._summary(at) if sums_up else None)
        body = encode(event)
        self._drafts.append(
            Draft(event, db.Append(self.name, after, [db.Entry(body)], at), db.chain(after, body))
        )
        self.drafted += cost
        return self._drafts[-1]

    def settle(self, draft: Draft, *, landed: bool) -> None:
        """If it has landed, so have those before it. If not, those after it won't."""
        if landed:
            self._take_drafts_up_to(draft)
        while draft in self._drafts:
            self._uncount(self._drafts.pop())
        draft.settled.set()

    def _take_drafts_up_to(self, last: Draft) -> None:
        while last in self._drafts:
            self._take([self._drafts[0].event], self._drafts[0].head)

    async def wait_for_drafts(self) -> None:
        if self._drafts:
            await self._drafts[-1].settled.wait()

    def _summary(self, now: float) -> tuple[Charge, ...]:
        charges = [*self._charges, *((draft.event.at, draft.event.cost) for draft in self._drafts)]
        live = [charge for charge in charges if not self._has_lapsed(charge, now)]
        if self._window and len(live) <= SLICES:
            return tuple(live)
        width = self._window / SLICES if self._window else float("inf")
        slices = (list(group) for _, group in groupby(live, key=lambda charge: charge[0] // width))
        return tuple((each[-1][0], sum((cost for _, cost in each), NOTHING)) for each in slices)


class Accounts:
    """Those that some run of this process is using."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._open: WeakValueDictionary[str, Account] = WeakValueDictionary()

    async def spent_at(self, quota: Quota, user: Principal | None, time: float) -> Spending:
        """For reports. It reads one summary and the charges after it, and checks no seal."""
        account = Account(self._streams, quota_stream(quota, user), quota)
        await account.read_as_of(time)
        return account.spent(time)

    def of(self, quota: Quota, user: Principal | None) -> Account:
        name = quota_stream(quota, user)
        return self._open.get(name) or self._open.setdefault(name, Account(self._streams, name, quota))


@dataclass
class _Unsaved:
    cost: Spending = NOTHING
    bounds: list[Quota] = field(default_factory=list)
    """Those of the calls among the cost."""


class Bill:
    """One run's accounts, and what its unsaved decisions will charge to them."""

    def __init__(self, accounts: Accounts, user: Principal | None) -> None:
        self._all_accounts, self._user = accounts, user
        self._accounts: dict[str, Account] = {}
        self._unsaved: dict[str, _Unsaved] = {}

    def _account(self, quota: Quota) -> Account:
        if quota.counter not in self._accounts:
            self._accounts[quota.counter] = self._all_accounts.of(quota, self._user)
        return self._accounts[quota.counter]

    async def refresh(self, catalogue: Catalogue, after: int | None) -> None:
        for sharing in catalogue.shared_quotas.values():
            await self._account(sharing[0]).refresh(after=after)

    def spending(self, catalogue: Catalogue, now: float) -> dict[str, Spending]:
        """By counter, with what is not saved yet."""
        found = {}
        for counter, sharing in catalogue.shared_quotas.items():
            found[counter] = self._account(sharing[0]).spent(now)
            if unsaved := self._unsaved.get(counter):
                found[counter] += unsaved.cost
        return found

    def add_call(self, catalogue: Catalogue, call: CallState) -> None:
        bounding = quotas.counting(catalogue, call)
        for counter in catalogue.shared_quotas:
            if bounds := [quota for quota in bounding if quota.counter == counter]:
                self._add(bounds[0], quotas.cost_of(call, bounds)).bounds += bounds

    def add_tokens(self, catalogue: Catalogue, agent: AgentState, tokens: int) -> None:
        for sharing in catalogue.shared_quotas.values():
            bounded = any(quota.max_tokens is not None for quota in sharing)
            if tokens > 0 and bounded and quotas.covers(sharing[0], agent):
                self._add(sharing[0], Spending(tokens=tokens))

    def _add(self, quota: Quota, cost: Spending) -> _Unsaved:
        self._account(quota)
        unsaved = self._unsaved.setdefault(quota.counter, _Unsaved())
        unsaved.cost += cost
        return unsaved

    def forget_unsaved(self) -> None:
        self._unsaved = {}

    async def commit(self, streams: Streams, append: db.Append, *others: db.Append) -> db.Head:
        """Write a run's append with its charges. Raises `Conflict` if it has to be decided again."""
        if not self._unsaved:
            return await streams.append(append, *others)
        owed = {self._accounts[counter]: unsaved for counter, unsaved in self._unsaved.items()}
        while True:
            try:
                return await self._write(streams, owed, append, *others)
            except _Overspent:
                # Once the charges on their way have landed, the run is judged on them too.
                for account in owed:
                    await account.wait_for_drafts()
                raise
            except db.Conflict:
                # A busy account has always moved, so that says nothing of the other streams.
                for own in append, *others:
                    if await streams.store.head(own.stream) != own.after:
                        raise
                for account in owed:
                    await account.wait_for_drafts()  # those may be about to fail for the same cause
                    await account.refresh()

    async def _write(self, streams: Streams, owed: dict[Account, _Unsaved], *appends: db.Append) -> db.Head:
        drafts, landed = {}, False
        try:
            for account, unsaved in owed.items():
                drafts[account] = _draft(account, unsaved, appends[0].at)
            head = await streams.append(*appends, *(draft.append for draft in drafts.values()))
            self._unsaved, landed = {}, True
            return head
        finally:
            for account, draft in drafts.items():
                account.settle(draft, landed=landed)


class _Overspent(db.Conflict):
    pass


def _draft(account: Account, unsaved: _Unsaved, now: float) -> Draft:
    so_far = account.spent(now) + account.drafted
    if any(quotas.overspending(quota, so_far, unsaved.cost) for quota in unsaved.bounds):
        raise _Overspent(f"Another run has spent what was left in {account.name}.")
    return account.draft(unsaved.cost, now)
