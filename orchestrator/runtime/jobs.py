"""A driver's tasks: one for each job of the run, which ends by posting an input.

They are plain asyncio tasks. A cancelled one is interrupted once, so user code can still await its own
clean-up, which anyio's cancel scopes would interrupt again.
"""

import asyncio
import random
from collections.abc import Callable, Container, Coroutine, Sequence
from typing import Any, NamedTuple

import anyio

from counterfoil.agents.messages import Message
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState, Job, State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.calling import Calling
from counterfoil.orchestrator.runtime.host_checks import run_checks
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.telemetry import Spans
from counterfoil.orchestrator.runtime.thinking import Thinking
from counterfoil.orchestrator.runtime.updates import Publisher
from counterfoil.orchestrator.runtime.wallet import Wallet


class Opening(NamedTuple):
    """The input that gets a run moving, or says that it can't, and its session's history."""

    draft: ev.Input
    earlier: Sequence[Message] = ()


Opener = Callable[[], Coroutine[Any, Any, Opening]]
Work = Callable[..., Coroutine[Any, Any, ev.Input]]
Report = Callable[[ev.Input | Exception, Job | None], None]


class Jobs:
    def __init__(
        self,
        services: Services,
        access: WriteAccess,
        journal: Journal,
        wallet: Wallet,
        publisher: Publisher,
        spans: Spans | None,
        report: Report,
    ) -> None:
        self._services, self._access, self._journal = services, access, journal
        self._publisher, self._report = publisher, report
        self.spans_of: Callable[[Job], Spans | None] = lambda job: spans
        """In a gate, each caller has its own."""
        self.calling = Calling(services, access, wallet)
        self._thinking = Thinking(services, access, ())
        self._tasks: dict[Job | None, asyncio.Task[None]] = {}
        """The opening's is under None."""
        self._cancelled: set[asyncio.Task[None]] = set()
        self._awaiting_verdict: dict[Job, asyncio.Future[CallState]] = {}
        self.executing: dict[Job, CallState] = {}
        """The calls that are inside their tools."""
        self.left_some_running = False
        """A task has outlasted its cancellation, and may still report."""

    def open(self, opener: Opener) -> None:
        self._spawn(None, self._open, opener)

    def start(self, kind: str | None = None, only: Callable[[Job], bool] | None = None) -> list[Job]:
        """Start each job that has no task, or only those of one kind, and give them."""
        state = self._journal.state
        new = [job for job in state.jobs if job not in self._tasks and kind in (None, job.kind)]
        new = list(filter(only, new)) if only else new
        for job in new:
            self._spawn(job, _WORK[job.kind], self, job, state)
        return new

    def run_allowed_calls(self, but: Container[Job | None] = ()) -> None:
        """Only once the decisions that allow them are saved."""
        for job in list(self._awaiting_verdict):
            if job not in but and (call := self._journal.state.calls[job.subject]).phase == "running":
                self.executing[job] = call
                self._awaiting_verdict.pop(job).set_result(call)

    def cancel(self, keep: Callable[[Job], bool]) -> None:
        for job in [job for job in self._tasks if job is None or not keep(job)]:
            task = self._tasks.pop(job)
            if job:
                self._awaiting_verdict.pop(job, None)
                self.executing.pop(job, None)
            if task.cancel():
                self._cancelled.add(task)
                task.add_done_callback(self._cancelled.discard)

    def awaits_verdict(self, job: Job) -> bool:
        return job in self._awaiting_verdict

    def is_allowed_write(self, job: Job) -> bool:
        """Whether a tool is in the middle of a write that nobody has withdrawn the authority for."""
        call = self.executing.get(job)
        if call is None or self._access.catalogue.tools[call.tool].read_only:
            return False
        ending = self._journal.state.agents[call.agent.grant.id].ending
        return ending is None or ending.reason not in ("revoked", "cancelled", "expired")

    async def cancel_all(self) -> None:
        self.cancel(keep=lambda job: False)
        if self._cancelled:  # a tool that ignores its cancellation must not hold the run for ever
            _, running = await asyncio.wait(
                self._cancelled, timeout=self._access.catalogue.limits.host_seconds
            )
            self.left_some_running |= bool(running)
            self._cancelled.clear()

    def _spawn(self, job: Job | None, work: Work, *args: Any) -> None:
        self._tasks[job] = asyncio.create_task(self._work_and_report(job, work, *args))

    async def _work_and_report(self, job: Job | None, work: Work, *args: Any) -> None:
        outcome: ev.Input | Exception
        try:
            outcome = await work(*args)
        except Exception as error:
            outcome = error
        if job:
            self.executing.pop(job, None)
        self._report(outcome, job)

    async def _open(self, opener: Opener) -> ev.Input:
        draft, earlier = await opener()
        self._thinking = Thinking(self._services, self._access, earlier)
        return draft

    async def _think(self, job: Job, state: State) -> ev.Input:
        agent = state.agents[job.subject]
        return await self._thinking.think(state, agent, self._publisher.emitter(agent), self.spans_of(job))

    async def _check(self, job: Job, state: State) -> ev.Input:
        return await run_checks(self._services, self._access, state, state.agents[job.subject])

    async def _wait(self, job: Job, state: State) -> ev.Input:
        await anyio.sleep(job.seconds * random.uniform(1, 1.25))  # so that runs don't all come back at once
        return ev.TimePassed(grant=job.subject)

    async def _call(self, job: Job, state: State) -> ev.Input:
        call = state.calls[job.subject]
        if spans := self.spans_of(job):
            spans.enter(call.agent)
        async with self.calling.slot(call):
            prepared = await self.calling.prepare(state, call)
            allowed = self._awaiting_verdict[job] = asyncio.get_running_loop().create_future()
            self._report(prepared, job)
            call = await allowed  # if it is not allowed, this task is cancelled here
            running = self.calling.execute(self._journal.state, call)
            return await (spans.execute_tool(call, running) if spans else running)


_WORK = {"think": Jobs._think, "wait": Jobs._wait, "check": Jobs._check, "call": Jobs._call}
