"""One run that an embedded orchestrator has taken on, from the queue until the run ends or waits.

It waits for its turn in its session, then for a slot, and then takes the run's lock and starts a driver. So a
slot is never held by a run that needs another run to move first. While it waits it keeps no journal.
"""

import asyncio
import random
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from counterfoil import store as db
from counterfoil.agents.slots import Slot
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.driver import Driver, Stop
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.updates import Listener
from counterfoil.store.errors import Damaged

if TYPE_CHECKING:
    from counterfoil.orchestrator.runtime.embedded import Embedded

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 8.0


class Drive:
    def __init__(self, embedded: "Embedded", journal: Journal) -> None:
        state, loop = journal.state, asyncio.get_running_loop()
        self.run_id, self._tenant, self._stream = state.id, state.tenant, journal.stream
        self.listeners: list[Listener] = []
        self.callers = 0
        self.has_driven = False
        self.ended: Journal | None = None
        """The run, if it ended under this drive."""
        self.told_seq = journal.head.seq
        """The last event that the listeners have heard of."""
        self.outcome: asyncio.Future[None] = loop.create_future()
        """Of the present attempt. After a failure that will be tried again, there is a new one."""
        self._embedded, self._log = embedded, embedded.log
        self._journal: Journal | None = journal
        self._head, self._fence, self._found_abandoned = journal.head, state.fence, state.abandoned
        self._run_ahead = None if state.start else state.request.after
        self._driver: Driver | None = None
        self._slot: Slot | None = None
        self._stop: Stop | None = None
        self._stopped: asyncio.Future[None] = loop.create_future()
        self._rest_over: asyncio.Event | None = None

    def stop(self, how: Stop) -> None:
        self._stop = how
        if self._driver:
            self._driver.stop(how)
        if not self._stopped.done():
            self._stopped.set_result(None)
        self.hurry()

    def hurry(self) -> None:
        """If it rests after a failure, try again now."""
        if self._rest_over:
            self._rest_over.set()

    async def run(self) -> None:
        try:
            await self._attempt_until_done()
        except Exception as error:
            error.add_note(f"Run {self.run_id} has stopped. Once the cause is mended, resume it.")
            logger.error("Run %s has stopped, and can be resumed: %s", self.run_id, error)
            self._report(error)
        else:
            self.outcome.set_result(None)
        finally:
            self.outcome.cancel()  # it is done already, unless the event loop is shutting down
            self._release_slot()
            del self._embedded.drives[self.run_id]

    async def _attempt_until_done(self) -> None:
        """If the store fails, a run's caller is told, and decides. A run without one goes on by itself."""
        rest_seconds = 0.0
        while True:
            try:
                await self._attempt()
                return
            except db.StoreError as error:
                if self._stop or isinstance(error, Damaged) or (self.callers and not rest_seconds):
                    raise
                error.add_note(f"Run {self.run_id} has stopped. It will go on once the cause is mended.")
                if not rest_seconds:
                    logger.error("Run %s has stopped, and will be tried again: %s", self.run_id, error)
                self._report(error)
                self.outcome = asyncio.get_running_loop().create_future()
            rest_seconds = min(2 * rest_seconds or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
            await self._rest(rest_seconds)

    def _report(self, error: Exception) -> None:
        self.outcome.set_exception(error)
        self.outcome.exception()  # it has been logged, so asyncio needn't complain if nobody waits

    async def _rest(self, seconds: float) -> None:
        """With its slot, so that a long queue doesn't rush at a store that is failing."""
        self._journal, self._rest_over = None, asyncio.Event()
        if self._driver and not self._driver.may_have_results:
            self._driver = None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds * random.uniform(1, 1.25)):
                await self._rest_over.wait()

    async def _attempt(self) -> None:
        if self._driver:
            await self._driver.save_results()
            self._driver = None
        self._release_slot()
        if not await self._queue_and_drive() and self._stop == "abandon":
            await commands.append(await Journal.load(self._log, self.run_id), _abandoned_before_its_start)

    async def _queue_and_drive(self) -> bool:
        """False if it was stopped first, or if the run came to need no driver here."""
        embedded, blocker = self._embedded, None
        if embedded.sessions.must_look_ahead(self._run_ahead):
            turn = embedded.spawn(embedded.sessions.wait_for_turn(self._run_ahead))
            try:
                if not await self._wait_for(turn):
                    return False
            finally:
                turn.cancel()
            blocker = turn.result()
        while True:
            self._slot = embedded.slots.request(self._tenant)
            if not await self._wait_for(self._slot.granted):
                return False
            if self._journal is None:  # it has queued or rested, perhaps with hundreds of others
                await embedded.leaving_queue.wait()
            await embedded.services.tenants.use(self._tenant)
            if lock := await self._log.store.try_lock(self.run_id):
                try:
                    return await self._drive(blocker)
                finally:
                    await lock.release()
            self._release_slot()
            with embedded.locks.when_free(self.run_id) as freed:
                if not await self._wait_for(freed):
                    return False

    async def _wait_for(self, event: "asyncio.Future[Any]") -> bool:
        """False if it is stopped first, or if the run comes to need no driver here."""
        while not event.done() and not self._stop:
            self._journal = None
            head = await self._log.store.wait_for_change(
                self._stream, self._head, unless=(event, self._stopped)
            )
            if head != self._head and not self._needs_driver(await Journal.load(self._log, self.run_id)):
                return False
        return not self._stop

    def _needs_driver(self, journal: Journal) -> bool:
        self._head, state = journal.head, journal.state
        return state.can_move(self._log.now()) and not state.has_changed_hands(
            self._fence, self._found_abandoned
        )

    async def _drive(self, blocker: str | None) -> bool:
        access = await self._embedded.services.write_access()
        journal, self._journal = self._journal, None
        if journal is None:
            journal = await Journal.load(self._log, self.run_id)
        elif journal.state.start:  # for a new run, the driver's first append is check enough
            await journal.catch_up()
        if self._stop or not self._needs_driver(journal):
            return False
        self._fence = (journal.state.fence[0] + 1, 0)
        self._driver, task = self._embedded.drivers.start(access, journal, self._fence, blocker)
        self._driver.publisher.listeners, self.has_driven = self.listeners, True
        try:
            await task
        finally:
            del task  # its error refers to this frame, so only the collector could free a failed driver
        self._driver, self.told_seq = None, journal.head.seq
        self.ended = journal if journal.state.ending else None
        return True

    def _release_slot(self) -> None:
        if self._slot:
            self._slot.release()


async def _abandoned_before_its_start(state: State) -> ev.Input | None:
    return None if state.start or state.ending or state.abandoned else ev.RunPaused(abandoned=True)
