"""Finding the runs that can move and have no driver."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from counterfoil.orchestrator.errors import Gone, LogError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.dispatch import D, Dispatcher
from counterfoil.orchestrator.runtime.host import logger

UNFINISHED = ("queued", "running", "waiting")
IDS_PER_QUERY = 1_000
T = TypeVar("T")


async def unfinished(log: Log) -> AsyncIterator[Journal]:
    """Oldest first, and one at a time. A damaged run is reported, and doesn't hold up the others."""
    names: list[str] = []
    before = None
    while page := await log.store.streams(RUNS, states=UNFINISHED, before=before, limit=IDS_PER_QUERY):
        names += (info.name for info in page)
        before = page[-1].cursor
    for name in reversed(names):
        await asyncio.sleep(0)  # SQLite may answer without letting other tasks run
        try:
            yield await Journal.load(log, name.removeprefix(RUNS))
        except Gone:
            continue
        except LogError as error:
            logger.error("Passing over a run that can't be trusted. %s", error)


async def recover(dispatcher: Dispatcher[D], describe: Callable[[Journal], T]) -> list[T]:
    """Another application's runs in the same store are left alone."""

    async def settle(run_id: str, drive: D) -> T | None:
        journal = await dispatcher.recover(run_id, drive)
        return describe(journal) if journal else None

    await dispatcher.services.write_access()
    settling = []
    async for journal in unfinished(dispatcher.log):
        state = journal.state
        ours = state.request.agent in dispatcher.services.catalogue.agents
        if ours and state.can_move(dispatcher.log.now()) and (drive := await dispatcher.take(journal)):
            settling.append(dispatcher.spawn(settle(state.id, drive)))
    if settling:
        await asyncio.wait(settling)
    return [described for task in settling if (described := task.result()) is not None]
