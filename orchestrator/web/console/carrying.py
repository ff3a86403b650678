"""Setting a run going again, once a person has given what it waited for."""

import asyncio
import logging

from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import Conflict
from counterfoil.orchestrator.web.chat.threads import began_in_chat
from counterfoil.orchestrator.web.exchange import has_exchange

logger = logging.getLogger("counterfoil")

OUTCOME_SECONDS = 1
"""How long a request waits for the run, so that the next page can usually say how it went."""

_under_way: set[asyncio.Task[bool]] = set()


def is_left_to_chat(run_id: str) -> bool:
    """Only the chat endpoint has the user's token. Without it a call would fail, and spend its approval."""
    return began_in_chat(run_id) and has_exchange()


async def carry_on(app: Orchestrator, run_id: str) -> bool:
    """False if this process can't, as when it lacks the run's agents. The run outlives the request."""
    if is_left_to_chat(run_id):
        return True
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
