"""The dispatcher of an orchestrator that drives its own runs, at most `Limits.max_runs` at once.

A run has one driver. It holds a lock that dies with its process, and records a rising fence, so that
one whose lock was lost finds out at its next append.
"""

import asyncio
from functools import partial

from counterfoil.agents.slots import Slots
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.drive import Drive
from counterfoil.orchestrator.runtime.drivers import Drivers
from counterfoil.orchestrator.runtime.run_locks import RunLocks
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.sessions import Sessions
from counterfoil.orchestrator.runtime.updates import Listener, tell_of_events
from counterfoil.store.batching import Turnstile


class Embedded(Dispatcher[Drive]):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        settle = partial(self.settle, caller=False, carry_abandoned=False)
        self.sessions = Sessions(self.log, settle, services.catalogue.limits)
        self.slots = Slots(services.catalogue.limits.max_runs)
        self.leaving_queue = Turnstile(per_round=1)
        """Short runs that start one at a time end before the slots fill, which keeps the heap small."""
        self.drivers, self.locks = Drivers(self), RunLocks(self)
        self.drives: dict[str, Drive] = {}

    async def start(self, journal: Journal, listener: Listener | None) -> Drive:
        # A repeat of the request may have found the run in the log already.
        drive = self.drives.get(journal.state.id) or self._take_on(journal)
        if listener:
            drive.listeners.append(listener)
        return drive

    async def take(self, journal: Journal) -> Drive | None:
        """The journal becomes the drive's."""
        run_id = journal.state.id
        self.require_agent(journal)
        await self.services.write_access()
        self.require_open()
        if run_id in self.drives or not await self.locks.is_free(run_id) or run_id in self.drives:
            return None
        return self._take_on(journal)

    def _take_on(self, journal: Journal) -> Drive:
        drive = self.drives[journal.state.id] = Drive(self, journal)
        if self.closing:
            drive.stop("pause")
        self.spawn(drive.run())
        return drive

    async def notify(self, journal: Journal) -> None:
        if driving := self.drivers.at_work.get(journal.state.id):
            driving.driver.poke(journal.state)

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
        told_seq = 0
        while True:
            if drive := drive or self.drives.get(run_id):
                journal = None  # the run may queue for long
                await self._join(drive, listener, caller=caller)
                if drive.ended:
                    return drive.ended
                self.require_open()
                told_seq, drive = max(told_seq, drive.told_seq), None
            if journal:
                await journal.catch_up()
            else:
                journal = await Journal.load(self.log, run_id)
            if listener and told_seq:
                tell_of_events(listener, journal, after=told_seq)
            told_seq = journal.head.seq
            if run_id in self.drives:
                continue
            if not journal.state.can_move(self.log.now()) or (
                journal.state.abandoned and not carry_abandoned
            ):
                return journal
            if (drive := await self.take(journal)) or run_id in self.drives:
                continue
            # A started run that is queued and locked is between drivers: the next try will tell.
            if not follow and (journal.state.status == "running" or not journal.state.start):
                return journal
            with self.locks.when_free(run_id) as freed:
                await self.wait_for_change(journal.stream, journal.head, freed)
            self.require_open()

    async def wait_for_room(self, tenant: str) -> None:
        place_in_queue = self.slots.request(tenant)
        try:
            await place_in_queue.granted
        finally:
            place_in_queue.release()

    async def recover(self, run_id: str, drive: Drive) -> Journal | None:
        await self._join(drive, None, caller=False)
        if not drive.has_driven:
            self.require_open()
            return None
        return await super().recover(run_id, drive)

    async def _join(self, drive: Drive, listener: Listener | None, *, caller: bool) -> None:
        drive.callers += caller
        if listener and listener not in drive.listeners:
            drive.listeners.append(listener)
        drive.hurry()
        try:
            await asyncio.shield(drive.outcome)
        except asyncio.CancelledError:
            if caller and drive.callers == 1:
                drive.stop("abandon")
            raise
        finally:
            drive.callers -= caller
            if listener:
                drive.listeners.remove(listener)

    def abandon(self, drive: Drive) -> None:
        if not drive.callers:
            drive.stop("abandon")

    async def close(self) -> None:
        for drive in self.drives.values():
            drive.stop("pause")
        await super().close()
