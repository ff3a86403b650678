"""What a user or a tenant has spent of a quota, as a stream of charges.

A charge is written in the same commit as the decision that spends it, on condition that the stream has not
moved. So no call is allowed uncounted, and two processes can't both spend the last of a quota.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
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
from counterfoil.orchestrator.log.streams import BrokenLog, Streams
from counterfoil.orchestrator.quota import NOTHING, Quota, Spending

SUMMARY_EVERY = 64
"""Every so many charges, one also sums up those before it, so that a reader need go back no further.

Readers compute where the last summary is, so this is part of the stored format.
"""
SLICES = 64
"""A summary of more charges than this merges those in one slice of the window, at the time of the last."""

Charge = tuple[float, Spending]


class Account:
    """One user's or tenant's spending under one counter. All the runs of a process share it."""

    def __init__(self, streams: Streams, name: str, quota: Quota) -> None:
        self.name, self.writing, self._reading = name, asyncio.Lock(), asyncio.Lock()
        self._streams, self._head = streams, db.EMPTY
        self._window = quota.window.total_seconds() if quota.window else None
        self._charges: deque[Charge] = deque()
        self._total = NOTHING

    def spent(self, now: float) -> Spending:
        spending = self._total
        for _, cost in takewhile(lambda charge: self._has_lapsed(charge, now), self._charges):
            spending -= cost
        return spending

    def _has_lapsed(self, charge: Charge, now: float) -> bool:
        return self._window is not None and charge[0] + self._window <= now

    async def refresh(self, *, trusted: bool = True) -> None:
        """Catch up with every charge that has been committed, in any process."""
        known = self._head
        newest = await self._streams.store.head(self.name)
        if newest.seq <= known.seq and newest != known:
            raise BrokenLog(self.name, newest.seq, "it was rewritten or cut since this process read it")
        while self._head.seq < newest.seq:
            async with self._reading:  # so that the runs of a process share one read
                await self._read_up_to(newest.seq, trusted=trusted)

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

    def draft(self, cost: Spending, now: float) -> tuple[QuotaCharged, db.Append]:
        at = max(now, self._charges[-1][0]) if self._charges else now
        sums_up = (self._head.seq + 1) % SUMMARY_EVERY == 0
        event = QuotaCharged(at=at, cost=cost, earlier=self._summary(at) if sums_up else None)
        return event, db.Append(self.name, self._head, [db.Entry(encode(event))], at)

    def note_written(self, event: QuotaCharged, append: db.Append) -> None:
        if self._head == append.after:  # or a refresh has read it already
            self._take([event], db.chain(append.after, append.entries[0].body))

    def _summary(self, now: float) -> tuple[Charge, ...]:
        live = [charge for charge in self._charges if not self._has_lapsed(charge, now)]
        if self._window and len(live) <= SLICES:
            return tuple(live)
        width = self._window / SLICES if self._window else float("inf")
        slices = (list(charges) for _, charges in groupby(live, key=lambda charge: charge[0] // width))
        return tuple((charges[-1][0], sum((cost for _, cost in charges), NOTHING)) for charges in slices)


class Accounts:
    """Those that some run of this process is using."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._open: WeakValueDictionary[str, Account] = WeakValueDictionary()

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

    async def refresh(self, catalogue: Catalogue) -> None:
        for sharing in catalogue.shared_quotas.values():
            await self._account(sharing[0]).refresh()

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
        async with _locked(owed):
            while True:
                drafts = {account: _draft(account, unsaved, append.at) for account, unsaved in owed.items()}
                try:
                    head = await streams.append(append, *others, *(charge for _, charge in drafts.values()))
                except db.Conflict:
                    # A busy account has always moved, so that says nothing of the other streams.
                    for own in append, *others:
                        if await streams.store.head(own.stream) != own.after:
                            raise
                    for account in owed:
                        await account.refresh()
                else:
                    for account, (event, charge) in drafts.items():
                        account.note_written(event, charge)
                    self._unsaved = {}
                    return head


def _draft(account: Account, unsaved: _Unsaved, now: float) -> tuple[QuotaCharged, db.Append]:
    so_far = account.spent(now)
    if any(quotas.overspending(quota, so_far, unsaved.cost) for quota in unsaved.bounds):
        raise db.Conflict(f"Another run has spent what was left in {account.name}.")
    return account.draft(unsaved.cost, now)


@asynccontextmanager
async def _locked(accounts: Mapping[Account, object]) -> AsyncIterator[None]:
    """The runs of one process take turns, where they would otherwise all conflict but one."""
    async with AsyncExitStack() as stack:
        for account in sorted(accounts, key=lambda account: account.name):
            await stack.enter_async_context(account.writing)
        yield
