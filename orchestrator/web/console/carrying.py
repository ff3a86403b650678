"""Setting a run going again, once a person has given what it waited for."""

import asyncio
import logging

from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import Conflict

logger = logging.getLogger("counterfoil")

OUTCOME_SECONDS = 1
"""How long a request waits for the run, so that the next page can usually say how it went."""

_under_way: set[asyncio.Task[bool]] = set()


async def carry_on(app: Orchestrator, run_id: str) -> bool:
    """False if this process can't, as when it lacks the run's agents. The run outlives the request."""
    task = asyncio.create_task(_drive(app, run_id))
    _under_way.add(task)
    task.add_done_callback(_under_way.discard)
    await asyncio.wait([task], timeout=OUTCOME_SECONDS)
    return not task.done() or task.result()


async def _drive(app: Orchestrator, run_id: str) -> bool:
    try:
        await app.wait(run_id)
    except Conflict:
        return False
    except Exception as error:
        logger.error("Run %s could not be carried on.", run_id, exc_info=error)
        return False
    return True
