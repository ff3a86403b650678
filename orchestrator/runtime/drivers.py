"""The drivers at work in one process. Two tasks tell them all of others' appends and of deadlines."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.driver import Driver
from counterfoil.orchestrator.runtime.services import WriteAccess

PACE_SECONDS = 0.1
"""Between two looks at the drivers. No guarantee depends on it."""


class Driving(NamedTuple):
    driver: Driver
    task: "asyncio.Task[None]"


class Drivers:
    def __init__(self, dispatcher: Dispatcher[Any]) -> None:
        self._dispatcher, self._log = dispatcher, dispatcher.log
        self.at_work: dict[str, Driving] = {}
        self._watching: asyncio.Task[None] | None = None
        self._timing: asyncio.Task[None] | None = None

    def start(
        self, access: WriteAccess, journal: Journal, fence: ev.Fence, blocker: str | None = None
    ) -> Driving:
        """The journal becomes the driver's. `blocker` is a run ahead that waits, for which this one fails."""
        dispatcher = self._dispatcher
        driver = Driver(dispatcher.services, access, journal, fence)
        task = dispatcher.spawn(self._run(driver, access.digest, blocker))
        driving = self.at_work[journal.state.id] = Driving(driver, task)
        self._watching = self._watching or dispatcher.spawn_watch(self._watch_appends())
        self._timing = self._timing or dispatcher.spawn_watch(self._watch_deadlines())
        return driving

    async def _run(self, driver: Driver, catalogue: str, blocker: str | None) -> None:
        sessions, state = self._dispatcher.sessions, driver.journal.state
        try:
            await driver.run(partial(sessions.open, state, driver.fence, catalogue, blocker))
            sessions.histories.remember(driver.journal.state)
        finally:
            del self.at_work[state.id]

    async def _watch_appends(self) -> None:
        async with aclosing(self._log.store.watch(RUNS)) as changes:
            async for streams in changes:
                if not self.at_work:
                    self._watching = None
                    return
                with suppress(db.StoreError):  # each driver meets it at its own next append
                    await self._poke_those_behind(streams)
                await self._rest()

    async def _poke_those_behind(self, streams: set[str] | None) -> None:
        drivers = [
            driver
            for driver, _ in self.at_work.values()
            if streams is None or driver.journal.stream in streams
        ]
        if drivers:
            heads = await self._log.store.heads(driver.journal.stream for driver in drivers)
            for driver in drivers:
                if heads[driver.journal.stream].seq > driver.journal.head.seq:
                    driver.poke()

    async def _watch_deadlines(self) -> None:
        """By looking, since the orchestrator's clock may jump."""
        while self.at_work:
            self._poke_those_overdue(self._log.now())
            await self._rest()
        self._timing = None

    def _poke_those_overdue(self, now: float) -> None:
        for driver, _ in self.at_work.values():
            if driver.journal.state.overdue(now):
                driver.poke()

    async def _rest(self) -> None:
        await asyncio.sleep(PACE_SECONDS + len(self.at_work) / 5_000)
