"""Tells Temporal of what only the log knows.

An append and a signal can't share a transaction. The process may die between them, or know nothing of
Temporal.
"""

import asyncio
import math
import time
from dataclasses import dataclass

from counterfoil import store as db
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.temporal.fleet import Fleet

SWEEP_SECONDS = 1.0
PATIENCE_SECONDS = 60.0
"""Before a running run is doubted, or a signal repeated. A needless signal costs one idle activity."""
MOST_READS = 500
"""In one sweep, so that the first sight of many running runs doesn't hold up a queued one."""


@dataclass(slots=True)
class Standstill:
    """A run whose last event has been `seq` since some time, and when it is due for a look."""

    seq: int
    since: float
    due: float


class Sweep:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._log = fleet, fleet.log
        self._seen: dict[str, Standstill] | None = None

    async def forever(self) -> None:
        while True:
            started = time.monotonic()
            found = await self._log.store.streams(RUNS, states=("queued", "running"), limit=2**32)
            listing_seconds = time.monotonic() - started if self._seen else 0
            await self._go_through(found)
            await asyncio.sleep(max(SWEEP_SECONDS, 10 * listing_seconds))

    async def _go_through(self, found: list[db.StreamInfo]) -> None:
        now, seen, due = time.monotonic(), {}, []
        for info in sorted(found, key=lambda info: (info.state != "queued", info.created_at)):
            standstill = self._seen.get(info.name) if self._seen else None
            if standstill is None or standstill.seq != info.head.seq:
                grace = PATIENCE_SECONDS if info.state == "running" else SWEEP_SECONDS
                standstill = Standstill(info.head.seq, now, now if self._seen is None else now + grace)
            seen[info.name] = standstill
            if standstill.due <= now:
                due.append((info.name.removeprefix(RUNS), standstill))
        self._seen = seen
        for run_id, standstill in due[:MOST_READS]:
            standstill.due = await self._look(run_id, max(PATIENCE_SECONDS, now - standstill.since))
            standstill.due += time.monotonic()

    async def _look(self, run_id: str, patience: float) -> float:
        """Wake a run if it can move. Gives the seconds until it needs another look, should it not move."""
        try:
            state = (await Journal.load(self._log, run_id)).state
        except CounterfoilError as error:
            logger.error("Passing over a run that can't be read. %s", error)
            return patience
        ours = state.request.agent in self._fleet.services.catalogue.agents
        if not ours or not self._fleet.wants_driver(state):
            return math.inf
        return patience if await self._fleet.wake(state) else 0
