"""A worker: it starts the embedded driver on the runs that Temporal gives it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio import worker as sdk
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import Conflict, Gone, NotFound
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.drivers import Drivers
from counterfoil.orchestrator.runtime.expiries import Expiries
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.temporal.fleet import RPC_TIMEOUT, Fleet
from counterfoil.orchestrator.runtime.temporal.sweep import PATIENCE_SECONDS, Sweep
from counterfoil.orchestrator.runtime.temporal.workflows import DRIVE, SWEEP, Outcome, Session, Sweeper, Turn

T = TypeVar("T")


class Worker:
    def __init__(self, fleet: Fleet, *, max_runs: int = 200, drain_seconds: float = 25) -> None:
        self._fleet, self._log = fleet, fleet.log
        self._max_runs, self._drain_seconds = max_runs, drain_seconds
        self._drivers = Drivers(fleet)
        self._sweep_queue = f"{fleet.task_queue}/sweep"  # of its own, so that it takes no run's slot
        self._beat = fleet.takeover / 5
        self._stopping = asyncio.Event()

    async def run(self, ready: Callable[[], object]) -> None:
        """Until `stop`. Running tools may then finish, and the runs are left to other workers."""
        await self._fleet.services.write_access()
        make = partial(
            sdk.Worker,
            self._fleet.client,
            build_id="counterfoil",  # the default is a hash of every loaded module
            max_heartbeat_throttle_interval=self._beat,
            graceful_shutdown_timeout=timedelta(days=1),  # `_drain` keeps the time
        )
        driving = make(
            task_queue=self._fleet.task_queue,
            workflows=[Session, Sweeper],
            activities=[self._drive],
            max_concurrent_activities=self._max_runs,
            # How long a workflow waits for the worker that has it cached, which may be dead. With no cache
            # at all, the SDK does one workflow task at a time, and a burst of them times out.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        async with driving, make(task_queue=self._sweep_queue, activities=[self._sweep]):
            try:
                await self._start_sweeper()
                ready()
                while not await _within(PATIENCE_SECONDS, self._stopping):
                    await self._start_sweeper()  # in case Temporal has lost it
            finally:
                self._stopping.set()
                await asyncio.gather(driving.shutdown(), self._drain())

    def stop(self) -> None:
        """A second call doesn't wait for running tools."""
        if self._stopping.is_set():
            for driver, _ in self._drivers.at_work.values():
                driver.stop("pause")
        self._stopping.set()

    async def _drain(self) -> None:
        deadline = asyncio.get_running_loop().call_later(self._drain_seconds, self.stop)
        try:
            at_work = list(self._drivers.at_work.values())
            for driver, _ in at_work:
                driver.stop("drain")
            if at_work:
                await asyncio.wait([task for _, task in at_work])
        finally:
            deadline.cancel()

    async def _start_sweeper(self) -> None:
        try:
            await self._fleet.client.start_workflow(
                Sweeper.run,
                self._sweep_queue,
                id=self._sweep_queue,
                task_queue=self._fleet.task_queue,
                task_timeout=self._fleet.takeover,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                rpc_timeout=RPC_TIMEOUT,
            )
        except RPCError as error:
            logger.warning("Temporal doesn't answer: %s", error)

    @activity.defn(name=SWEEP)
    async def _sweep(self) -> None:
        async def until_shutdown() -> None:
            async with (
                _beside(Sweep(self._fleet).forever()) as sweep,
                _beside(Expiries(self._fleet).forever()) as expiries,
                _beside(self._stopping.wait()) as stop,
            ):
                done, _ = await asyncio.wait([sweep, expiries, stop], return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()

        await self._attend(until_shutdown(), "The sweep")

    @activity.defn(name=DRIVE)
    async def _drive(self, turn: Turn) -> Outcome:
        work = self._take_turn(turn.run, (turn.number, activity.info().attempt))
        return await self._attend(work, f"Run {turn.run}")

    async def _attend(self, work: Coroutine[Any, Any, T], subject: str) -> T:
        """Heartbeat meanwhile. An exception's text can hold anything, so Temporal gets none of it."""
        async with _beside(self._heartbeat()):
            try:
                return await work
            except Exception as error:
                logger.warning("%s will be tried again: %s: %s", subject, type(error).__name__, error)
        raise ApplicationError(f"{subject} has stopped. The worker's own log says why.")

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(self._beat.total_seconds())
            activity.heartbeat()

    async def _take_turn(self, run_id: str, fence: ev.Fence) -> Outcome:
        fleet, at_work = self._fleet, self._drivers.at_work
        while (earlier := at_work.get(run_id)) and earlier.driver.fence < fence:
            earlier.driver.stop("drain")  # this worker was given up on, and then given the run again
            await asyncio.wait([earlier.task])
        try:
            journal = await Journal.load(self._log, run_id)
        except (Gone, NotFound):
            return Outcome()
        if not self._fleet.wants_driver(journal.state):
            return Outcome()
        if ahead := await self._ahead(journal.state):
            return Outcome([*ahead, run_id])
        fleet.require_agent(journal)
        await self._leave_to_embedded(journal.state)
        access = await fleet.services.write_access()
        access.keys.refresh()
        await fleet.services.tenants.use(journal.state.tenant)
        blocker = (
            None if journal.state.start else await fleet.sessions.wait_for_turn(journal.state.request.after)
        )
        if journal.state.fence < fence and not self._stopping.is_set() and run_id not in at_work:
            driver, task = self._drivers.start(access, journal, fence, blocker)
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:  # Temporal has given the run to another, or soon will
                driver.stop("drain")
                raise
        return Outcome([run_id] if fleet.wants_driver(journal.state) else [], journal.state.fence[0])

    async def _ahead(self, state: State) -> list[str]:
        """The runs that must have their turns first. Signals come in any order; the log has the true one."""
        found = []
        while not state.start and (after := state.request.after):
            if not self._fleet.sessions.must_look_ahead(after):
                break
            state = (await Journal.load(self._log, after)).state
            if self._fleet.wants_driver(state):
                found.append(after)
        return found[::-1]

    async def _leave_to_embedded(self, state: State) -> None:
        """Without this, a live embedded driver and a worker would evict each other in turn."""
        if state.status == "running" and state.fence[1] == 0:
            if (lock := await self._log.store.try_lock(state.id)) is None:
                raise Conflict(f"Run {state.id} is being driven by an orchestrator without temporal=.")
            await lock.release()


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


@asynccontextmanager
async def _beside(work: Coroutine[Any, Any, object]) -> AsyncIterator["asyncio.Task[object]"]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
