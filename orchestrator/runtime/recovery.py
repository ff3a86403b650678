"""Finding the runs that can move and have no driver, and carrying them on."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from counterfoil import store as db
from counterfoil.orchestrator.errors import Gone, LogError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.dispatch import D, Dispatcher
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.store.errors import Damaged

UNFINISHED = ("queued", "running", "waiting")
IDS_PER_QUERY = 1_000
QUEUED_AT_ONCE = 50
"""Of one tenant. The rest wait as bare ids, since each queued run makes a full garbage collection longer."""
RETRY_SECONDS = 2
T = TypeVar("T")


async def recover(dispatcher: Dispatcher[D], describe: Callable[[Journal], T]) -> list[T]:
    """Oldest first. Another application's runs in the same store are left alone."""
    await dispatcher.services.write_access()
    recovery = _Recovery(dispatcher)
    run_ids = await _unfinished(dispatcher.log)
    backlogs: dict[str, list[str]] = {}
    for run_id in run_ids:
        if journal := await recovery.load_if_due(run_id):
            backlogs.setdefault(journal.state.tenant, []).append(run_id)
    await recovery.work_off(backlogs)
    # Only now, so that the garbage collector never has to go through both the results and the drivers.
    settled = (await _load(dispatcher.log, run_id) for run_id in run_ids if run_id in recovery.settled)
    return [describe(journal) async for journal in settled if journal]


async def _load(log: Log, run_id: str) -> Journal | None:
    """A damaged run is reported, and doesn't hold up the others."""
    await asyncio.sleep(0)  # SQLite may answer without letting other tasks run
    try:
        return await Journal.load(log, run_id)
    except Gone:
        return None
    except LogError as error:
        logger.error("Passing over a run that can't be trusted. %s", error)
        return None


async def _unfinished(log: Log) -> list[str]:
    run_ids: list[str] = []
    before = None
    while page := await log.store.streams(RUNS, states=UNFINISHED, before=before, limit=IDS_PER_QUERY):
        run_ids += (info.name.removeprefix(RUNS) for info in page)
        before = page[-1].cursor
    return run_ids[::-1]


class _Recovery(Generic[D]):
    """Once begun, it goes on without its caller, and through failures of the store."""

    def __init__(self, dispatcher: Dispatcher[D]) -> None:
        self._dispatcher = dispatcher
        self.settled: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._caller_may_go = asyncio.Event()

    async def load_if_due(self, run_id: str) -> Journal | None:
        log = self._dispatcher.log
        if (journal := await _load(log, run_id)) is None:
            return None
        is_ours = journal.state.request.agent in self._dispatcher.services.catalogue.agents
        return journal if is_ours and journal.state.can_move(log.now()) else None

    async def work_off(self, backlogs: dict[str, list[str]]) -> None:
        for tenant, run_ids in backlogs.items():
            self._track(self._dispatcher.spawn_watch(self._queue(tenant, run_ids)))
        if self._tasks:
            await self._caller_may_go.wait()
        if isinstance(self._failure, asyncio.CancelledError):
            self._dispatcher.require_open()
        if self._failure:
            raise self._failure

    def _track(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        self._failure = self._failure or (asyncio.CancelledError() if task.cancelled() else task.exception())
        if not self._tasks:
            self._caller_may_go.set()

    async def _queue(self, tenant: str, run_ids: list[str]) -> None:
        for number, run_id in enumerate(run_ids):
            if number and number % QUEUED_AT_ONCE == 0:
                await self._dispatcher.wait_for_room(tenant)
            while not await self._try_to_take(run_id):
                await asyncio.sleep(RETRY_SECONDS)

    async def _try_to_take(self, run_id: str) -> bool:
        """False if the store failed. That may last, so the caller is told at once."""
        try:
            if (journal := await self.load_if_due(run_id)) and (
                drive := await self._dispatcher.take(journal)
            ):
                self._track(self._dispatcher.spawn(self._settle(run_id, drive)))
        except db.StoreError as error:
            self._failure = self._failure or error
            self._caller_may_go.set()
            return isinstance(error, Damaged)
        return True

    async def _settle(self, run_id: str, drive: D) -> None:
        if await self._dispatcher.recover(run_id, drive):
            self.settled.add(run_id)
