"""Drives one run: feeds inputs to the core, saves the decisions, and only then starts their effects.

Jobs are plain asyncio tasks. A cancelled one is interrupted once, so user code can still await its
own clean-up, which anyio's cancel scopes would interrupt again.
"""

import asyncio
import random
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import anyio

from counterfoil import store as db
from counterfoil.agents.messages import Message
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState, Job, State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.calling import Calling
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.telemetry import spans_for
from counterfoil.orchestrator.runtime.thinking import Thinking
from counterfoil.orchestrator.runtime.updates import Listener, Update, updates
from counterfoil.orchestrator.runtime.wallet import Wallet

COMMIT_BYTES = 16 * 2**20
"""Parallel results, each within its limit, could together pass what the store takes at once."""

Stop = Literal["abandon", "pause", "drain"]
"""`drain` lets running tools finish first. `abandon` marks the run as one that nobody waits for."""


class Opening(NamedTuple):
    """The input that gets a run moving, or says that it can't, and its session's history."""

    draft: ev.Input
    earlier: Sequence[Message] = ()


class Draft(NamedTuple):
    event: ev.Input
    job: Job | None = None


class Driver:
    def __init__(self, services: Services, access: WriteAccess, journal: Journal, fence: ev.Fence) -> None:
        self.journal, self.fence = journal, fence
        self.listeners: list[Listener] = []
        self._services, self._access = services, access
        self._wallet = Wallet(access.issuer, access.catalogue)
        self._calling = Calling(services, access)
        self._thinking: Thinking
        self._spans = spans_for(services, journal, fence)
        self._inbox: list[Draft] = []
        self._looks: int | None = None
        self._tasks: dict[Job | None, asyncio.Task[None]] = {}
        self._dying: set[asyncio.Task[None]] = set()
        self._checked: dict[Job, asyncio.Future[CallState]] = {}
        self._streamed: set[str] = set()
        self._published = journal.head.seq
        self._wake = asyncio.Event()
        self._stale = self._took_over = False
        self._found_abandoned = journal.state.abandoned
        self._stop: Stop | None = None
        self._failure: BaseException | None = None

    def poke(self) -> None:
        """Someone else may have appended, or a deadline may have passed."""
        self._stale = True
        self._wake.set()

    def stop(self, how: Stop) -> None:
        self._stop = how
        self._wake.set()

    async def run(self, opening: Callable[[], Coroutine[Any, Any, Opening]]) -> None:
        """Until the run ends or parks, is stopped, or is taken over."""
        self._spawn(None, self._open, opening)
        try:
            while not self._finished():
                if self._stop and not (self._stop == "drain" and self._tools_running()):
                    await self._pause()
                    return
                await self._wake.wait()
                self._wake.clear()
                if self._failure:
                    raise self._failure
                if self._stop in (None, "drain"):
                    await self._step()
        finally:
            try:
                await self._cancel_jobs()
            finally:
                if self._spans:
                    self._spans.close()

    def _finished(self) -> bool:
        state = self.journal.state
        if self._took_over:
            return state.status != "running" or state.fence != self.fence
        caller_left = state.abandoned and not self._found_abandoned  # in a fleet, from another process
        return state.ending is not None or state.fence >= self.fence or caller_left

    async def _step(self) -> None:
        """Decide everything that is due, save it, and then act on it."""
        while True:
            if self._stale:
                await self._catch_up()
            batch = await self._decide()
            full = self.journal.unsaved_bytes > COMMIT_BYTES
            try:
                await self.journal.commit()
            except db.Conflict:
                self._stale, self._inbox = True, batch + self._inbox
                continue
            # A rival may have logged the same fence, so only this driver's own append counts.
            self._took_over = self._took_over or (bool(batch) and self.journal.state.fence == self.fence)
            if not full:
                break
        if self._spans:
            self._spans.saved()
        self._publish()
        if self._took_over and not self._finished():
            self._act()

    async def _catch_up(self) -> None:
        self._stale, self._looks = False, None
        await self.journal.catch_up()
        if self._finished():
            self._inbox = [draft for draft in self._inbox if self._is_late(draft.event)]
        elif self._took_over and self.journal.state.overdue(self.journal.now()):
            self._inbox.append(Draft(ev.TimePassed()))

    async def _decide(self) -> list[Draft]:
        """Feed the core as much of the inbox as one commit should hold, and give what was fed."""
        batch: list[Draft] = []
        while self._inbox:
            # Results first: one that is in hand must not be given up on by what comes next to it.
            drafts = sorted(self._inbox, key=lambda draft: not isinstance(draft.event, ev.CallReturned))
            self._inbox = []
            revision = await self.journal.tenant.refresh(after=self._looks)
            for position, draft in enumerate(drafts):
                if self.journal.unsaved_bytes > COMMIT_BYTES:
                    self._inbox[:0] = drafts[position:]
                    return batch
                self._feed(draft, revision)
                batch.append(draft)
            if self._start(only="call"):
                await asyncio.sleep(0)  # a check that waits for nothing shares its reply's commit
        return batch

    def _feed(self, draft: Draft, revision: int) -> None:
        journal, event = self.journal, draft.event
        state, now = journal.state, journal.now()
        late = self._is_late(event)
        if not late and self._is_moot(draft):
            return
        if isinstance(event, ev.RunStarted) and state.start:  # a driver with a lower fence was quicker
            event = ev.RunResumed(fence=event.fence, catalogue=event.catalogue)
        stamps = {}
        if isinstance(event, ev.CallPrepared):
            stamps["token"] = self._wallet.verified(state, state.calls[event.call].agent, now)
        # Ahead of the opening, a token from a try that conflicted would make the time at rest count.
        for claims in self._wallet.unlogged[:] if self._took_over or state.fence == self.fence else ():
            if claims.jti not in state.tokens:
                journal.feed(ev.TokenIssued(claims=claims), now, revision)
        if late or not self._is_moot(draft):  # time may have run out just now
            journal.feed(event, now, revision, **stamps)

    def _is_moot(self, draft: Draft) -> bool:
        state = self.journal.state
        return bool(state.ending or (draft.job and draft.job not in state.jobs))

    def _is_late(self, event: ev.Input) -> bool:
        """A result that comes after its call was given up on is still worth recording."""
        return isinstance(event, ev.CallReturned) and self.journal.state.calls[event.call].unknown

    def _act(self) -> None:
        """Everything is saved: make the tasks match the state's jobs."""
        state = self.journal.state
        for claims in self._wallet.unlogged[:]:
            if claims.jti in state.tokens:
                self._wallet.unlogged.remove(claims)
        for job in [job for job in self._tasks if job not in state.jobs]:
            self._cancel(job)
        if self._stop in ("pause", "abandon"):
            return
        for job in [job for job in self._checked if state.calls[job.subject].phase == "running"]:
            self._checked.pop(job).set_result(state.calls[job.subject])
        self._start()

    def _start(self, only: str | None = None) -> bool:
        """Preparing a call has no effect, so that alone may start before a commit."""
        state = self.journal.state
        if self._stop or state.status != "running" or state.fence != self.fence:
            return False
        jobs = [job for job in state.jobs if job not in self._tasks and only in (None, job.kind)]
        for job in jobs:
            if job.kind == "call":
                self._spawn(job, self._call, job, state, state.calls[job.subject])
            else:
                self._spawn(job, self._think if job.kind == "think" else self._wait, job, state)
        return bool(jobs)

    def _spawn(self, job: Job | None, work: Callable[..., Coroutine[Any, Any, ev.Input]], *args: Any) -> None:
        async def report() -> None:
            try:
                self._post(await work(*args), job)
            except Exception as error:
                self._failure = error
                self._wake.set()

        self._tasks[job] = asyncio.create_task(report())

    def _post(self, event: ev.Input, job: Job | None) -> None:
        self._inbox.append(Draft(event, job))
        self._looks = self.journal.tenant.looks  # its decision must see every write that has returned by now
        self._wake.set()

    def _cancel(self, job: Job | None) -> None:
        task = self._tasks.pop(job)
        if job:
            self._checked.pop(job, None)
        if task.cancel():
            self._dying.add(task)
            task.add_done_callback(self._dying.discard)

    async def _cancel_jobs(self) -> None:
        for job in [*self._tasks]:
            self._cancel(job)
        if self._dying:  # a tool that ignores its cancellation must not hold the run for ever
            await asyncio.wait(self._dying, timeout=self._access.catalogue.limits.host_seconds)

    def _tools_running(self) -> bool:
        calls = self.journal.state.calls
        return any(
            job and job.kind == "call" and calls[job.subject].phase == "running" for job in self._tasks
        )

    async def _pause(self) -> None:
        """Keep what has already come back, and leave the run for another driver."""
        self._looks = None
        self._stop = "pause" if self._stop == "drain" else self._stop
        await self._cancel_jobs()
        worth_keeping = ev.ModelReplied | ev.CallReturned
        self._inbox = [draft for draft in self._inbox if isinstance(draft.event, worth_keeping)]
        if self._took_over or not self.journal.state.start:
            self._inbox.append(Draft(ev.RunPaused(abandoned=self._stop == "abandon")))
        await self._step()

    def _publish(self) -> None:
        state, events = self.journal.state, self.journal.events
        for event in events[self._published :] if self.listeners else ():
            streamed = isinstance(event, ev.ModelReplied) and event.grant in self._streamed
            for update in updates(event, state, streamed=streamed):
                self._tell(update)
        self._published = len(events)

    def _tell(self, update: Update) -> None:
        for listener in self.listeners:
            listener(update)

    async def _open(self, opening: Callable[[], Coroutine[Any, Any, Opening]]) -> ev.Input:
        draft, earlier = await opening()
        self._thinking = Thinking(self._services, self._access, earlier)
        return draft

    async def _think(self, job: Job, state: State) -> ev.Input:
        agent = state.agents[job.subject]

        def emit(kind: Literal["text", "reasoning"], text: str) -> None:
            self._streamed.add(job.subject)
            self._tell(Update(kind, agent.name, job.subject, text))

        self._streamed.discard(job.subject)
        return await self._thinking.think(state, agent, emit if self.listeners else None, self._spans)

    async def _wait(self, job: Job, state: State) -> ev.Input:
        await anyio.sleep(job.seconds * random.uniform(1, 1.25))  # so that runs don't all come back at once
        return ev.TimePassed(grant=job.subject)

    async def _call(self, job: Job, state: State, call: CallState) -> ev.Input:
        if self._spans:
            self._spans.enter(call.agent)
        async with self._calling.slot(call):
            prepared = await self._calling.prepare(state, call)
            allowed = self._checked[job] = asyncio.get_running_loop().create_future()
            self._post(prepared, job)
            call = await allowed  # if it isn't, this task is cancelled here
            running = self._calling.execute(self.journal.state, call, partial(self._mint, call))
            return await (self._spans.execute_tool(call, running) if self._spans else running)

    def _mint(self, call: CallState, audience: str) -> str:
        return self._wallet.for_call(self.journal.state, call, audience, self.journal.now())
