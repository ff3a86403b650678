"""A driver's inputs, from their arrival until they and their decisions are saved."""

import asyncio
from collections.abc import Callable, Collection
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import Job
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.wallet import Wallet

COMMIT_BYTES = 16 * 2**20
"""Parallel results, each within its limit, could together pass what the store takes at once."""

StartChecks = Callable[[], Collection[Job]]
"""Starts the checks that are due, and gives their jobs."""


class Draft(NamedTuple):
    """An input that has no time yet, and the job that it came from."""

    event: ev.Input
    job: Job | None = None


def _results_first(draft: Draft) -> bool:
    """One that is in hand must not be given up on by what comes next to it."""
    return not isinstance(draft.event, ev.CallReturned)


class Tenure:
    """One driver's hold on a run. It begins when the driver has saved its fence."""

    def __init__(self, journal: Journal, fence: ev.Fence) -> None:
        self.fence, self.begun = fence, False
        self._journal, self._found_abandoned = journal, journal.state.abandoned

    @property
    def has_fence(self) -> bool:
        """Whether the run's fence is this driver's, perhaps unsaved."""
        return self._journal.state.fence == self.fence

    @property
    def over(self) -> bool:
        state = self._journal.state
        if self.begun:
            return state.status != "running" or not self.has_fence
        caller_left = state.abandoned and not self._found_abandoned  # in a fleet, from another process
        return state.ending is not None or state.fence >= self.fence or caller_left


class Inbox:
    def __init__(self, journal: Journal, tenure: Tenure, wallet: Wallet, *, checks_ask_host: bool) -> None:
        self._journal, self._tenure, self._wallet = journal, tenure, wallet
        self._checks_ask_host = checks_ask_host
        self._drafts: list[Draft] = []
        self._stale = False
        self._deposed = False
        """The log has shown that another driver has the run."""
        self._just_started: Collection[Job] = ()
        """The checks that it has paused for, while it does."""
        self._head_reads: int | None = None
        """`Streams.head_reads` when the newest input arrived."""

    def post(self, event: ev.Input, job: Job | None = None) -> None:
        self._drafts.append(Draft(event, job))
        # The host's code may have waited without yielding, by blocking the event loop.
        if self._checks_ask_host or job not in self._just_started:
            self._head_reads = self._journal.log.streams.head_reads

    @property
    def about_to_decide(self) -> bool:
        return bool(self._just_started)

    def mark_stale(self) -> None:
        """Someone else may have appended, or a deadline may have passed."""
        self._stale = True

    def keep_only(self, *kinds: type[ev.Input]) -> None:
        self._drafts = [draft for draft in self._drafts if isinstance(draft.event, kinds)]
        self._head_reads = None

    @property
    def empty(self) -> bool:
        return not self._drafts and not self._tokens_due()

    async def save(self, start_checks: StartChecks) -> None:
        """Decide everything that is due, and commit it."""
        while True:
            if self._stale:
                await self._catch_up()
            batch: list[Draft] = []
            try:
                await self._decide(batch, start_checks)
                full = self._journal.unsaved_bytes > COMMIT_BYTES
                await self._journal.commit()
            except db.StoreError as error:
                self._stale, self._drafts = True, batch + self._drafts
                if isinstance(error, db.Conflict):
                    continue
                raise
            # A rival may have logged the same fence, so only this driver's own append counts.
            if batch and self._tenure.has_fence:
                self._tenure.begun = True
            self._wallet.note_saved()
            if not full:
                return

    async def _catch_up(self) -> None:
        self._stale, self._head_reads = False, None
        try:
            await self._journal.catch_up()
        except db.StoreError:
            self._stale = True
            raise
        except CounterfoilError:
            # Under newer rules, say, this driver can neither see a revocation nor log a token.
            self._stale = True
            self._wallet.close()
            raise
        if self._tenure.over:
            self._deposed = not self._tenure.has_fence
            self._drafts = [draft for draft in self._drafts if self._is_late_result(draft.event)]
        elif self._tenure.begun and self._journal.state.overdue(self._journal.now()):
            self._drafts.append(Draft(ev.TimePassed()))

    async def _decide(self, batch: list[Draft], start_checks: StartChecks) -> None:
        """Feed the core as much as one commit should hold, and move what was fed to `batch`."""
        journal = self._journal
        while not self.empty:
            # An input that arrives during this read waits for the next, so that it sees every earlier write.
            due, reads_before = len(self._drafts), journal.log.streams.head_reads
            arrival = self._head_reads if due else None
            await journal.read_quotas([draft.event for draft in self._drafts], after=arrival)
            revision = await journal.tenant.refresh(after=arrival)
            drafts = sorted(self._drafts[:due], key=_results_first)
            del self._drafts[:due]
            for position, draft in enumerate(drafts):
                if journal.unsaved_bytes > COMMIT_BYTES:
                    self._drafts[:0] = drafts[position:]
                    return
                self._feed(draft, revision)
                batch.append(draft)
            if self._tokens_due():
                self._feed_tokens(journal.now(), revision)
            if started := start_checks():
                await self._let_checks_run(started, reads_before)

    async def _let_checks_run(self, started: Collection[Job], head_reads: int) -> None:
        """One that waits for nothing shares its reply's commit.

        If it asks the host nothing, it also shares any read of the graph or of an account that began since
        that reply was taken up.
        """
        if not self._drafts:  # or those have arrived since, and need a later read
            self._head_reads = head_reads
        self._just_started = set(started)
        try:
            await asyncio.sleep(0)
        finally:
            self._just_started = ()

    def _feed(self, draft: Draft, revision: int) -> None:
        journal, event = self._journal, draft.event
        state, now = journal.state, journal.now()
        late = self._is_late_result(event)
        if not late and self._is_obsolete(draft):
            return
        if isinstance(event, ev.RunStarted) and state.start:  # a driver with a lower fence was quicker
            event = ev.RunResumed(fence=event.fence, catalogue=event.catalogue)
        stamps = {}
        if isinstance(event, ev.CallPrepared):
            stamps["token"] = self._wallet.verified(state.calls[event.call].agent, now)
        if self._tokens_due():
            self._feed_tokens(now, revision)
        if late or not self._is_obsolete(draft):  # time may have run out just now
            journal.feed(event, now, revision, **stamps)

    def _tokens_due(self) -> bool:
        # Ahead of the opening, a token from a try that conflicted would make the time at rest count.
        opened = self._tenure.begun or (self._tenure.has_fence and bool(self._journal.unsaved_bytes))
        return opened and bool(self._wallet.unlogged())

    def _feed_tokens(self, now: float, revision: int) -> None:
        for claims in self._wallet.unlogged():
            self._journal.feed(ev.TokenIssued(claims=claims), now, revision)

    def _is_obsolete(self, draft: Draft) -> bool:
        """A deposed driver's job may have the id of one that its successor has opened for another call."""
        state = self._journal.state
        return bool(self._deposed or state.ending or (draft.job and draft.job not in state.jobs))

    def _is_late_result(self, event: ev.Input) -> bool:
        """A result that comes after its call was given up on is still worth recording."""
        return isinstance(event, ev.CallReturned) and self._journal.state.calls[event.call].unknown
