"""Finding the runs that something is owed to: a driver, or an approver's answer."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from counterfoil.orchestrator.errors import Gone, LogError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.dispatch import D, Dispatcher
from counterfoil.orchestrator.runtime.host import logger

UNFINISHED = ("queued", "running", "waiting")


async def unfinished(
    log: Log, labels: Iterable[tuple[str, str]] = (), *, trusted: bool = True
) -> AsyncIterator[Journal]:
    """Oldest first. One damaged run is reported, and doesn't hold up the others."""
    for info in reversed(await log.store.streams(RUNS, labels=labels, states=UNFINISHED, limit=2**32)):
        try:
            yield await Journal.load(log, info.name.removeprefix(RUNS), trusted=trusted)
        except Gone:
            continue
        except LogError as error:
            logger.error("Passing over a run that can't be trusted. %s", error)


async def recover(owner: Dispatcher[D]) -> list[Journal]:
    """Another application's runs in the same store are left alone."""
    await owner.services.write_access()
    settling = []
    async for journal in unfinished(owner.log):
        state = journal.state
        ours = state.request.agent in owner.services.catalogue.agents
        if ours and state.can_move(owner.log.now()) and (drive := await owner.take(journal)):
            settling.append(owner.spawn(owner.settle(state.id, drive=drive, caller=False)))
    if settling:
        await asyncio.wait(settling)
    return [task.result() for task in settling]
