"""Drivers in this process, and how others wait for them.

A run has one driver. It holds a lock that dies with its process, and records a rising fence, so that
one whose lock was lost finds out at its next append.
"""

import asyncio
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial

import anyio

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.dispatch import POLL_SECONDS, Dispatcher
from counterfoil.orchestrator.runtime.driver import Driver, Stop
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.sessions import Sessions
from counterfoil.orchestrator.runtime.updates import Listener, updates


@dataclass(slots=True)
class Drive:
    driver: Driver
    task: "asyncio.Task[None]"
    callers: int = 0


class Owner(Dispatcher[Drive]):
    def __init__(self, services: Services, sessions: Sessions | None = None) -> None:
        super().__init__(services)
        self.sessions = sessions or Sessions(
            self.log, partial(self.settle, caller=False, carry_abandoned=False)
        )
        self.drives: dict[str, Drive] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def claim(self, run_id: str) -> db.Lock | None:
        self._require_open()
        return await self.log.store.try_lock(run_id)

    async def start(
        self, access: WriteAccess, journal: Journal, lock: db.Lock | None, listener: Listener | None
    ) -> Drive | None:
        if lock is None:
            return None
        drive = self.launch(access, journal, lock)
        drive.driver.publisher.listeners += [listener] if listener else []
        return drive

    def launch(
        self, access: WriteAccess, journal: Journal, lock: db.Lock | None, fence: ev.Fence | None = None
    ) -> Drive:
        """Start a driver, which releases the lock when it stops."""
        if lock and (drive := self.drives.get(journal.state.id)):
            self.spawn(lock.release())  # the driver here lost its lock with a connection, and still works
            return drive
        driver = Driver(self.services, access, journal, fence or (journal.state.fence[0] + 1, 0))
        if self._closing:
            driver.stop(self._closing)
        drive = self.drives[journal.state.id] = Drive(driver, self.spawn(self._drive(driver, access, lock)))
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch(), context=Context())
        return drive

    async def _drive(self, driver: Driver, access: WriteAccess, lock: db.Lock | None) -> None:
        run_id = driver.journal.state.id
        try:
            await driver.run(partial(self.sessions.open, driver.journal.state, driver.fence, access.digest))
            self.sessions.histories.remember(driver.journal.state)
        except Exception as error:
            error.add_note(f"Run {run_id} has stopped. Once the cause is mended, resume it.")
            logger.error("Run %s has stopped, and can be resumed: %s", run_id, error)
            raise
        finally:
            try:
                if lock:
                    await lock.release()
            finally:
                if (drive := self.drives.get(run_id)) and drive.driver is driver:
                    del self.drives[run_id]

    async def notify(self, journal: Journal) -> None:
        if drive := self.drives.get(journal.state.id):
            drive.driver.poke(journal.state)

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(POLL_SECONDS + len(self.drives) / 5_000)
            drivers = [drive.driver for drive in self.drives.values()]
            with suppress(db.StoreError):  # each driver meets it at its own next append
                heads = (
                    await self.log.store.heads(driver.journal.stream for driver in drivers) if drivers else {}
                )
                now = self.log.now()
                for driver in drivers:
                    journal = driver.journal
                    if heads[journal.stream].seq > journal.head.seq or journal.state.overdue(now):
                        driver.poke()

    async def settle(
        self,
        run_id: str,
        listener: Listener | None = None,
        *,
        drive: Drive | None = None,
        caller: bool = True,
        follow: bool = True,
        carry_abandoned: bool = True,
    ) -> Journal:
        """Drives the run here if nobody else does."""
        journal: Journal | None = None
        seen = None
        while True:
            if drive := drive or self.drives.get(run_id):
                await self._join(drive, listener, caller=caller)
                if drive.driver.journal.state.ending:
                    return drive.driver.journal
                seen, drive = drive.driver.journal.head.seq, None
            if journal:
                await journal.catch_up()
            journal = journal or await Journal.load(self.log, run_id)
            if listener and seen:
                for event in journal.events[seen:]:
                    for update in updates(event, journal.state):
                        listener(update)
            seen = journal.head.seq
            state = journal.state
            if not state.can_move(self.log.now()) or (state.abandoned and not carry_abandoned):
                return journal
            if drive := await self.take(journal):
                journal = None
                continue
            if run_id in self.drives:
                continue
            # A started run that is queued and locked is between drivers: the next try will tell.
            if not follow and (state.status == "running" or not state.start):
                return journal
            await anyio.sleep(POLL_SECONDS / 4)

    async def take(self, journal: Journal) -> Drive | None:
        """The journal becomes the driver's."""
        self.require_agent(journal)
        state = journal.state
        access = await self.services.write_access()
        await self.services.tenants.use(state.tenant)
        if (lock := await self.claim(state.id)) is None:
            return None
        try:
            await journal.catch_up()
        except BaseException:
            self.spawn(lock.release())
            raise
        return self.launch(access, journal, lock)

    async def _join(self, drive: Drive, listener: Listener | None, *, caller: bool) -> None:
        drive.callers += caller
        if listener and listener not in drive.driver.publisher.listeners:
            drive.driver.publisher.listeners.append(listener)
        try:
            await asyncio.shield(drive.task)
        finally:
            drive.callers -= caller
            if listener:
                drive.driver.publisher.listeners.remove(listener)
            if caller:
                self.abandon(drive)

    def abandon(self, drive: Drive) -> None:
        if not drive.callers and not drive.task.done():
            drive.driver.stop("abandon")

    async def close(self, how: Stop = "pause") -> None:
        for drive in self.drives.values():
            drive.driver.stop(how)
        await super().close(how)
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
