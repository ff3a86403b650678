"""Drives one run: has its inputs decided and saved, and only then lets their effects start."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Literal

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import Job, State
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.inbox import Inbox, Tenure
from counterfoil.orchestrator.runtime.jobs import Jobs, Opener
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.telemetry import spans_for
from counterfoil.orchestrator.runtime.updates import Publisher
from counterfoil.orchestrator.runtime.wallet import Wallet

Stop = Literal["abandon", "pause", "drain"]
"""`drain` lets running tools finish first. `abandon` marks the run as one that nobody waits for."""


class Driver:
    def __init__(self, services: Services, access: WriteAccess, journal: Journal, fence: ev.Fence) -> None:
        self.journal, self.fence = journal, fence
        self.publisher = Publisher(journal, services.live.of(journal.state.id))
        self._wake, self._turnstile = asyncio.Event(), services.deciding
        self._spans = spans_for(services, journal, fence)
        self._tenure = Tenure(journal, fence)
        self._wallet = Wallet(access, journal, self._wake.set)
        self._inbox = Inbox(journal, self._tenure, self._wallet, checks_ask_host=services.checks_ask_host)
        self._failures: list[Exception] = []
        # Not a method: with no reference back to the driver, a finished run is freed without the collector.
        receive = partial(_receive, self._inbox, self._failures, self._wake)
        self._jobs = Jobs(services, access, journal, self._wallet, self.publisher, self._spans, receive)
        self._stop: Stop | None = None
        self._leaving = False

    def poke(self, newer: State | None = None) -> None:
        """Someone else may have appended, or a deadline may have passed. `newer` is the run after it."""
        if newer:
            self._wallet.note_endings(newer)
        self._inbox.mark_stale()
        self._wake.set()

    def stop(self, how: Stop) -> None:
        self._stop = how
        self._wake.set()

    async def run(self, opener: Opener) -> None:
        """Until the run ends or parks, is stopped, or is taken over."""
        self._jobs.open(opener)
        try:
            try:
                await self._drive()
            except Exception:
                await self._finish_writes()
                with suppress(db.StoreError, CounterfoilError):
                    await self._leave(ev.CallReturned)
                raise
            if not self._tenure.over:
                await self._pause()
                return
            if not self._tenure.has_fence:
                await self._finish_writes()
            await self._leave(ev.CallReturned)
        finally:
            try:
                self._wallet.close()
                await self._jobs.cancel_all()
            finally:
                if self._spans:
                    self._spans.close()

    @property
    def may_have_results(self) -> bool:
        return not self._inbox.empty or self._jobs.left_some_running

    async def save_results(self) -> None:
        """After `run` has raised a `StoreError`: try again to record what its tools returned."""
        await self._leave(ev.CallReturned)

    async def _drive(self) -> None:
        while not self._tenure.over and not self._must_stop():
            await self._wake.wait()
            await self._turnstile.wait()
            self._wake.clear()
            if self._failures:
                raise self._failures[-1]
            if self._tools_may_go_on():
                await self._save()
                if self._tenure.begun and not self._tenure.over:
                    self._act()

    def _tools_may_go_on(self) -> bool:
        return self._stop in (None, "drain")

    def _must_stop(self) -> bool:
        if self._stop == "drain":
            return not self._jobs.executing
        return self._stop is not None

    async def _save(self) -> None:
        await self._inbox.save(self._start_checks)
        if self._spans:
            self._spans.saved()
        self.publisher.publish()

    def _start_checks(self) -> list[Job]:
        """Preparing a call has no effect, so that alone may start before a commit."""
        running_here = self.journal.state.status == "running" and self._tenure.has_fence
        return self._jobs.start("call") if running_here and not self._stop and not self._leaving else []

    def _act(self) -> None:
        """Everything is saved: make the tasks match the state's jobs."""
        self._jobs.cancel(keep=self.journal.state.jobs.__contains__)
        if self._tools_may_go_on():
            self._jobs.run_allowed_calls()
        if not self._stop:
            self._jobs.start()

    async def _finish_writes(self) -> None:
        """This driver has lost the run, or the log. That is no reason to stop a write half-way."""
        self._leaving = True
        self._inbox.keep_only(ev.CallReturned)
        while self._tools_may_go_on():
            self._jobs.cancel(keep=self._jobs.is_allowed_write)
            if not self._jobs.executing:
                return
            await self._wake.wait()
            self._wake.clear()
            self._inbox.keep_only(ev.CallReturned)
            with suppress(db.StoreError, CounterfoilError):  # what is in hand is kept for the next try
                await self._save()

    async def _pause(self) -> None:
        """Keep what has already come back, and leave the run for another driver."""
        paused = None
        if self._tenure.begun or not self.journal.state.start:
            paused = ev.RunPaused(abandoned=self._stop == "abandon")
        await self._leave(ev.ModelReplied, ev.CallReturned, last=paused)

    async def _leave(self, *worth_keeping: type[ev.Input], last: ev.Input | None = None) -> None:
        """Stop every job, and save the tokens that they were given and those of their inputs that matter."""
        self._leaving = True
        await self._jobs.cancel_all()
        self._wallet.close()
        self._inbox.keep_only(*worth_keeping)
        if last:
            self._inbox.post(last)
        if not self._inbox.empty:
            await self._save()


def _receive(
    inbox: Inbox,
    failures: list[Exception],
    wake: asyncio.Event,
    outcome: ev.Input | Exception,
    job: Job | None,
) -> None:
    if isinstance(outcome, Exception):
        failures.append(outcome)
        wake.set()
    else:
        inbox.post(outcome, job)
        if not inbox.about_to_decide:
            wake.set()
