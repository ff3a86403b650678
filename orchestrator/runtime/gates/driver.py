"""Drives the calls of one gate that this process holds. Other processes may drive others at the same time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from counterfoil import store as db
from counterfoil.agents.specs import DELEGATE
from counterfoil.agents.tools import Tool
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState, Job, State
from counterfoil.orchestrator.errors import Conflict, CounterfoilError
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.runtime.gates.holders import Holders
from counterfoil.orchestrator.runtime.gates.inbox import GateInbox
from counterfoil.orchestrator.runtime.gates.visits import Outcome, Visit, outcome_of
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.jobs import Jobs
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.telemetry import Spans, fresh_context
from counterfoil.orchestrator.runtime.updates import Publisher
from counterfoil.orchestrator.runtime.wallet import Wallet

WATCH_AFTER_SECONDS = 0.05
"""A call that takes longer is watched for what other processes append. Most are over by then."""
RECHECK_SECONDS = 1.0
"""How often a caller looks whether the holder that it waits for has died, and a failed log is tried again."""


T = TypeVar("T")


class _Arrival(NamedTuple):
    event: ev.Input | None
    read: Callable[[State], Any]
    saved: "asyncio.Future[Any]"


class GateDriver:
    """It has a task only while it has work. What it tells its callers is always saved."""

    def __init__(
        self, services: Services, access: WriteAccess, journal: GateJournal, holders: Holders
    ) -> None:
        self.journal, self.access, self._holders = journal, access, holders
        self._visits: dict[str, Visit] = {}
        """By their holders' names."""
        self._arrivals: list[_Arrival] = []
        self._waiting: dict[Visit, asyncio.Future[Outcome | None]] = {}
        self._wallet = Wallet(access, journal, self._wake_up)
        self._inbox = GateInbox(
            journal, self._wallet, access.digest, self._visits, checks_ask_host=services.checks_ask_host
        )
        publisher = Publisher(journal, services.live.of(journal.state.id))
        self._jobs = Jobs(services, access, journal, self._wallet, publisher, None, self._receive)
        self._jobs.calling.body_of, self._jobs.spans_of = self._body_of, self._spans_of
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._closed = False

    async def append(self, event: ev.Input | None, read: Callable[[State], T]) -> T:
        """Save an input, or only catch up. `read` is given the state at a moment when all of it is saved."""
        self._require_open()
        saved: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._arrivals.append(_Arrival(event, read, saved))
        self._wake_up()
        return await saved

    async def attend(self, visit: Visit) -> Outcome:
        """Until the call has a result, has a sub-agent that is the caller's, or waits for an approval."""
        self._require_open()
        self._visits[visit.holder] = visit
        outcome: asyncio.Future[Outcome | None] | None = None
        try:
            while True:
                await self._look_around(visit)
                self._require_open()
                outcome = asyncio.get_running_loop().create_future()
                self._waiting[visit] = outcome
                self._inbox.expect(visit)
                self._wake_up()
                if found := await outcome:
                    return found
        finally:
            visit.caller_left = True  # a call that it holds goes on, and is recorded
            self._waiting.pop(visit, None)
            if self._task is None:
                self._visits.pop(visit.holder, None)
            elif outcome and outcome.cancelled():  # the task may have waited for this caller alone
                self._wake.set()

    def poke(self, newer: State | None = None) -> None:
        if newer:
            self._wallet.note_endings(newer)
        if self._task:
            self._inbox.mark_stale()
            self._wake.set()

    async def close(self) -> None:
        """Interrupts the calls that it holds. Whoever repeats one is told that its outcome is unknown."""
        self._closed = True
        if task := self._task:
            self._wake.set()
            await asyncio.wait([task])

    def _require_open(self) -> None:
        if self._closed:
            raise Conflict(
                "This orchestrator is closing. Open the gate in another, and repeat the call there."
            )

    async def _look_around(self, visit: Visit) -> None:
        """Find out what the visit needs to know and the state doesn't hold."""
        journal, opening = self.journal, visit.opening
        if holder := visit.doubted:
            here = self._holders.is_here(holder)
            visit.alive[holder] = holder in self._visits if here else not await self._holders.has_died(holder)
        if not journal.keeps_all and self._reads_past_calls(opening):
            journal.keeps_all = True
        if opening.key is not None and not journal.keeps_all:
            first = journal.first
            if await journal.may_have_dropped(opening.grant, opening.key):
                journal.keeps_all = True
            visit.keys_known_from = first
        # A repeated call may append nothing, and so would not find out that the state is old.
        if visit.is_saved or visit.earlier_call(journal.state):
            self._inbox.mark_stale()

    def _reads_past_calls(self, opening: ev.CallOpened) -> bool:
        catalogue = self.access.catalogue
        if opening.tool == DELEGATE:
            return not opening.outside
        tool = catalogue.tools.get(opening.tool)
        has_known_targets = bool(tool and tool.approval and tool.approval.known)
        return has_known_targets or any(quota.per == "run" for quota in catalogue.quotas)

    def _body_of(self, call: CallState) -> Tool | None:
        visit = self._visits.get(call.holder or "")
        return visit.body if visit else None

    def _spans_of(self, job: Job) -> Spans | None:
        state = self.journal.state
        call = state.outside_call_of(job) if job in state.jobs else None
        visit = self._visits.get(call.holder or "") if call else None
        if call and visit and visit.spans:
            visit.spans.hold(call)
            return visit.spans
        return None

    def _report_spans(self) -> None:
        """Everything is saved. A visit's spans end once it has a call that nobody holds."""
        for visit in self._visits.values():
            if visit.spans and visit.is_saved and visit.call_id:
                visit.spans.saved()
                call = self.journal.state.calls[visit.call_id]
                if call.holder is None and not visit.should_claim(self.journal.state, call):
                    visit.spans.finish(call)

    def _drop_visits(self) -> None:
        for visit in self._visits.values():
            if visit.spans:
                visit.spans.finish(None)
        self._visits.clear()

    def _receive(self, outcome: ev.Input | Exception, job: Job | None) -> None:
        if isinstance(outcome, Exception):
            self._failure = outcome
        else:
            self._inbox.post(outcome, job)
        self._wake_up()

    def _wake_up(self) -> None:
        self._wake.set()
        if self._task is None and not self._closed:
            self._task = asyncio.create_task(self._work(), context=fresh_context())

    async def _work(self) -> None:
        watching: list[asyncio.Task[None]] = []
        timer = asyncio.get_running_loop().call_later(
            WATCH_AFTER_SECONDS, lambda: watching.append(asyncio.create_task(self._watch()))
        )
        try:
            while self._has_work() and not self._closed:
                await self._wake.wait()
                self._wake.clear()
                if not self._closed:
                    await self._step()
            if self._closed:
                await self._shut_down()
        finally:
            self._task = None
            timer.cancel()
            for task in watching:
                task.cancel()

    def _has_work(self) -> bool:
        callers = self._arrivals or self._waiting or self._jobs.executing
        holds_a_call = any(holder in self.journal.state.held for holder in self._visits)
        # After a failed append, a call that this state has let go of may still be held in the log.
        may_hold_a_call = self._visits and self.journal.unsaved_bytes
        return bool(callers or holds_a_call or may_hold_a_call or self._failure or not self._inbox.empty)

    async def _step(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for arrival in arrivals:
            if arrival.event:
                self._inbox.post(arrival.event)
            else:
                self._inbox.mark_stale()
        fed = self._inbox.post_expected()
        self.journal.needed_calls = self._calls_in_use()
        if self.journal.keeps_all and (fed or arrivals):  # a conflict would cost a read of the whole run
            self._inbox.mark_stale()
        try:
            if failure := self._failure:
                raise failure
            await self._inbox.save(self._start_checks)
            for visit in fed:
                visit.is_saved = visit.call_id is not None
            self._report_spans()
            self._act()
            self._tell_of_saved(arrivals)
            self.journal.needed_calls = self._calls_in_use()
            self.journal.drop_old_calls()
        except Exception as error:
            self._fail(error, arrivals)

    def _start_checks(self) -> list[Job]:
        """A task whose check was dropped would wait for ever, so it makes way for a new one."""
        if dropped := self._inbox.take_dropped_checks():
            self._jobs.cancel(keep=lambda job: not (job in dropped and self._jobs.awaits_verdict(job)))
        return self._jobs.start("call", self._inbox.is_ours)

    def _tell_of_saved(self, arrivals: list[_Arrival]) -> None:
        for arrival in arrivals:
            if not arrival.saved.done():
                arrival.saved.set_result(arrival.read(self.journal.state))
        for visit, outcome in list(self._waiting.items()):
            if not outcome.done() and not self._inbox.expects(visit):
                self._answer(visit, outcome)
            if outcome.done():
                del self._waiting[visit]

    def _calls_in_use(self) -> set[str]:
        visited = {visit.call_id for visit in self._visits.values() if visit.call_id and visit.is_saved}
        return visited | {job.subject for job in self._jobs.executing} | self._inbox.returned_calls()

    def _act(self) -> None:
        """Everything is saved: make the tasks match the jobs of the calls that are held here."""
        state = self.journal.state
        for holder, visit in list(self._visits.items()):
            if visit.caller_left and holder not in state.held:
                del self._visits[holder]
        self._jobs.cancel(keep=lambda job: self._inbox.is_ours(job) or self._jobs.is_allowed_write(job))
        self._jobs.run_allowed_calls(but=self._inbox.unsaved_checks())
        self._jobs.start(None, self._inbox.is_ours)

    def _answer(self, visit: Visit, outcome: "asyncio.Future[Outcome | None]") -> None:
        """None sends the visit round again. One that waits for a holder gets nothing yet."""
        state = self.journal.state
        call = state.calls[visit.call_id] if visit.call_id else None
        if visit.conflict:
            outcome.set_exception(visit.conflict)
        elif call is None or visit.should_claim(state, call):
            outcome.set_result(None)
        elif call.holder is None:
            outcome.set_result(outcome_of(call))
        elif call.holder != visit.holder and call.holder not in visit.alive:
            outcome.set_result(None)

    def _fail(self, error: Exception, arrivals: list[_Arrival]) -> None:
        """Tell every caller. Writes that are under way go on, and their results are kept for the next try."""
        self._failure = None
        self._tell_callers(error, arrivals)
        self._inbox.mark_stale()
        if isinstance(error, db.StoreError):
            # The log may be away for long, so a call that has not started is checked afresh.
            self._inbox.drop_checks()
            self._jobs.cancel(keep=lambda job: not self._jobs.awaits_verdict(job))
            asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._wake.set)
            return
        logger.error("The gate of run %s has stopped: %s", self.journal.state.id, error)
        self._jobs.cancel(keep=self._jobs.is_allowed_write)
        self._drop_visits()
        self._inbox.abandon()

    def _tell_callers(self, error: Exception, arrivals: list[_Arrival]) -> None:
        for visit in self._waiting:
            visit.caller_left = True
        for future in (*(arrival.saved for arrival in arrivals), *self._waiting.values()):
            if not future.done():
                future.set_exception(error)
        self._waiting.clear()

    async def _watch(self) -> None:
        journal, loop = self.journal, asyncio.get_running_loop()
        rechecked_at = loop.time()
        while True:
            head = journal.head
            with suppress(TimeoutError, db.StoreError):
                async with asyncio.timeout(
                    min(RECHECK_SECONDS, journal.state.seconds_to_deadline(journal.now()))
                ):
                    head = await journal.log.store.wait_for_change(journal.stream, head)
            if head.seq > journal.head.seq or journal.state.overdue(journal.now()):
                self.poke()
            if loop.time() - rechecked_at >= RECHECK_SECONDS:
                rechecked_at = loop.time()
                for visit in self._waiting:
                    if visit.alive:
                        visit.alive = {}
                        self._wake.set()
            await asyncio.sleep(WATCH_AFTER_SECONDS)

    async def _shut_down(self) -> None:
        try:
            await self._jobs.cancel_all()
            self._wallet.close()
            self._inbox.keep_only(ev.CallReturned, ev.ModelReplied)
            with suppress(db.StoreError, CounterfoilError):
                await self._inbox.save(lambda: ())
        finally:
            closing = Conflict(
                "This orchestrator has closed. Open the gate in another, and repeat the call there."
            )
            self._tell_callers(closing, self._arrivals)
            self._drop_visits()
