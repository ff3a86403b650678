"""How a run gets a driver: the one thing in which an embedded orchestrator and a fleet differ."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from counterfoil import store as db
from counterfoil.orchestrator.errors import Conflict
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.driver import Stop
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.sessions import Sessions
from counterfoil.orchestrator.runtime.telemetry import fresh_context
from counterfoil.orchestrator.runtime.updates import Listener

POLL_SECONDS = 0.1
"""How often to look for what other processes have appended. No guarantee depends on it."""
T = TypeVar("T")
D = TypeVar("D")
"""A dispatcher's own handle on a run that it has set going."""


class Dispatcher(ABC, Generic[D]):
    sessions: Sessions

    def __init__(self, services: Services) -> None:
        self.services, self.log = services, services.log
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: Stop | None = None

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Work that outlives its caller, and sees none of the caller's context variables."""
        task = asyncio.create_task(work, context=fresh_context())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # whoever still waits is given it; a driver has logged its own

    def _require_open(self) -> None:
        if self._closing:
            raise Conflict("This orchestrator is closing. Another can resume the run, or wait for it.")

    def require_agent(self, journal: Journal) -> None:
        request = journal.state.request
        if request.agent not in self.services.catalogue.agents:
            raise Conflict(f"Run {request.run} is of agent {request.agent!r}, which this application lacks.")

    async def close(self, how: Stop = "pause") -> None:
        self._closing = how
        while self._tasks:
            await asyncio.wait(self._tasks)

    @abstractmethod
    async def claim(self, run_id: str) -> db.Lock | None:
        """Called before a new run is recorded. The lock is for `start`."""

    @abstractmethod
    async def start(
        self, access: WriteAccess, journal: Journal, lock: db.Lock | None, listener: Listener | None
    ) -> D | None:
        """Set going a run that has just been recorded. With a handle, the lock is no longer the caller's."""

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

    @abstractmethod
    def abandon(self, drive: D) -> None:
        """Pause a run, unless a caller still waits for it."""

    @abstractmethod
    async def notify(self, journal: Journal) -> None:
        """A command has been appended to a run."""
