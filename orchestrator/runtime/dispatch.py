"""How a run gets a driver: the one thing in which an embedded orchestrator and a fleet differ."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from counterfoil import store as db
from counterfoil.orchestrator.errors import Conflict
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.sessions import Sessions
from counterfoil.orchestrator.runtime.telemetry import fresh_context
from counterfoil.orchestrator.runtime.updates import Listener

T = TypeVar("T")
D = TypeVar("D")
"""A dispatcher's own handle on a run that it has set going."""


class Dispatcher(ABC, Generic[D]):
    sessions: Sessions

    def __init__(self, services: Services) -> None:
        self.services, self.log = services, services.log
        self.closing = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._watches: set[asyncio.Future[Any]] = set()
        """What closing cancels."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Work that outlives its caller, and sees none of the caller's context variables."""
        task = asyncio.create_task(work, context=fresh_context())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def spawn_watch(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Like `spawn`, for work that may never end by itself. Closing cancels it."""
        task = self.spawn(work)
        self._watches.add(task)
        if self.closing:
            task.cancel()
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        self._watches.discard(task)
        if not task.cancelled():
            task.exception()  # whoever still waits is given it; a driver has logged its own

    async def wait_for_change(self, stream: str, known: db.Head, *others: "asyncio.Future[Any]") -> bool:
        """Until a stream changes, one of `others` is done, or this closes. Gives whether it changed."""
        if self.closing:
            return False
        closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watches.add(closed)
        try:
            return await self.log.store.wait_for_change(stream, known, unless=(closed, *others)) != known
        finally:
            self._watches.discard(closed)

    def require_open(self) -> None:
        if self.closing:
            raise Conflict("This orchestrator is closing. Another can resume the run, or wait for it.")

    def require_agent(self, journal: Journal) -> None:
        request = journal.state.request
        if request.agent not in self.services.catalogue.agents:
            raise Conflict(f"Run {request.run} is of agent {request.agent!r}, which this application lacks.")

    async def close(self) -> None:
        self.closing = True
        for watch in self._watches:
            watch.cancel()
        await asyncio.sleep(0)  # so that those who wait for a change hear of this before the store closes
        while self._tasks:
            await asyncio.wait(self._tasks)

    @abstractmethod
    async def start(self, journal: Journal, listener: Listener | None) -> D | None:
        """Set going a run that has just been recorded."""

    @abstractmethod
    async def take(self, journal: Journal) -> D | None:
        """Set going a run that can move, unless it has a driver."""

    @abstractmethod
    async def settle(
        self,
        run_id: str,
        listener: Listener | None = None,
        *,
        drive: D | None = None,
        caller: bool = True,
        follow: bool = True,
    ) -> Journal:
        """Wait until a run has ended or parked, seeing to it that it has a driver.

        When the last `caller` goes away, the run is abandoned. Without `follow`, a run whose driver is
        none of this dispatcher's is returned as it stands.
        """

    async def wait_for_room(self, tenant: str) -> None:
        """Until the runs of this tenant that have queued here so far have had their turn."""

    async def recover(self, run_id: str, drive: D) -> Journal | None:
        """Settle a run that `take` has set going. None if another process came to drive it first."""
        return await self.settle(run_id, drive=drive, caller=False)

    @abstractmethod
    def abandon(self, drive: D) -> None:
        """Pause a run, unless a caller still waits for it."""

    @abstractmethod
    async def notify(self, journal: Journal) -> None:
        """A command has been appended to a run."""
