"""Finding the runs that can move and have no driver, and carrying them on."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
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
Found = tuple[str, ev.Fence, bool]
"""A run's id, with its fence and whether it was abandoned, as they stood when it was found."""


async def recover(dispatcher: Dispatcher[D], describe: Callable[[Journal], T]) -> list[T]:
    """Oldest first. Another application's runs in the same store are left alone."""
    await dispatcher.services.write_access()
    recovery = _Recovery(dispatcher, describe)
    run_ids = await _unfinished(dispatcher.log)
    await recovery.carry_on(run_ids)
    described = recovery.parked
    # Only now, so that the garbage collector never has to go through both the results and the drivers.
    for run_id in recovery.ended:
        if journal := await _load(dispatcher.log, run_id):
            described[run_id] = describe(journal)
    return [described[run_id] for run_id in run_ids if run_id in described]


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


class _Recovery(Generic[D, T]):
    """Once begun, it goes on without its caller, and through failures of the store."""

    def __init__(self, dispatcher: Dispatcher[D], describe: Callable[[Journal], T]) -> None:
        self._dispatcher, self._describe = dispatcher, describe
        self.ended: list[str] = []
        self.parked: dict[str, T] = {}
        """As they stood when they came to wait, since an answer may set them going again."""
        self._backlogs: dict[str, deque[Found]] = {}
        """By tenant. Each has a task that works it off."""
        self._queued: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._caller_may_go = asyncio.Event()

    async def carry_on(self, run_ids: list[str]) -> None:
        self._spawn(self._find_all(run_ids))
        await self._caller_may_go.wait()
        if isinstance(self._failure, asyncio.CancelledError):
            self._dispatcher.require_open()
        if self._failure:
            raise self._failure

    async def _find_all(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            await self._until_store_answers(partial(self._find, run_id))

    async def _find(self, run_id: str) -> None:
        if journal := await self._load_if_due(run_id):
            state = journal.state
            if state.tenant not in self._backlogs:
                self._backlogs[state.tenant] = deque()
                self._spawn(self._work_off(state.tenant))
            self._backlogs[state.tenant].append((run_id, state.fence, state.abandoned))

    async def _load_if_due(self, run_id: str) -> Journal | None:
        log = self._dispatcher.log
        if (journal := await _load(log, run_id)) is None:
            return None
        is_ours = journal.state.request.agent in self._dispatcher.services.catalogue.agents
        return journal if is_ours and journal.state.can_move(log.now()) else None

    async def _work_off(self, tenant: str) -> None:
        while backlog := self._backlogs[tenant]:
            if self._queued[tenant] == QUEUED_AT_ONCE:
                await self._dispatcher.wait_for_room(tenant)
                del self._queued[tenant]
            self._queued[tenant] += 1
            await self._until_store_answers(partial(self._take, *backlog.popleft()))
        del self._backlogs[tenant]

    async def _take(self, run_id: str, fence: ev.Fence, was_abandoned: bool) -> None:
        journal = await self._load_if_due(run_id)
        if journal is None or journal.state.has_changed_hands(fence, was_abandoned):
            return
        if drive := await self._dispatcher.take(journal):
            self._track(self._dispatcher.spawn(self._settle(run_id, drive)))

    async def _settle(self, run_id: str, drive: D) -> None:
        journal = await self._dispatcher.recover(run_id, drive)
        if journal and journal.state.ending:
            self.ended.append(run_id)
        elif journal:
            self.parked[run_id] = self._describe(journal)

    async def _until_store_answers(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await work()
            except db.StoreError as error:
                self._note_failure(error)
                if isinstance(error, Damaged):
                    return None
            await asyncio.sleep(RETRY_SECONDS)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._track(self._dispatcher.spawn_watch(work))

    def _track(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            self._note_failure(error)
        if not self._tasks:
            self._caller_may_go.set()

    def _note_failure(self, error: BaseException) -> None:
        self._failure = self._failure or error
        if isinstance(error, db.StoreError):  # that may last, so the caller doesn't wait for the other runs
            self._caller_may_go.set()
