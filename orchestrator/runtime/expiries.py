"""Carries on the runs whose approval requests have expired. Nothing is appended then, so nothing else would.

A waiting run holds no task: all that is kept of it is its deadline, and what it demands of an approver.
"""

import asyncio
import math
from contextlib import suppress
from typing import Any, NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator.errors import Gone
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.demands import demands_of
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.host import logger

ROUND_SECONDS = 1.0
LISTED_PER_SECOND = 5_000
"""The rounds slow down with the number of waiting runs, so that listing them has a bounded cost."""
READS_PER_SECOND = 200
RETRY_SECONDS = 10
"""Before an expired run that still waits is tried again."""
UNREADABLE_RETRY_SECONDS = 600


class Deadline(NamedTuple):
    seq: int
    """Of the run's last event. The deadline holds while there is no other."""
    expires_at: float
    """On the orchestrator's clock, which may jump."""
    not_before: float = 0
    """On the event loop's."""


class Expiries:
    def __init__(self, dispatcher: Dispatcher[Any]) -> None:
        self._dispatcher, self._log = dispatcher, dispatcher.log
        self._deadlines: dict[str, Deadline] = {}
        self._demands = dispatcher.services.demands

    async def forever(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS + len(self._deadlines) / LISTED_PER_SECOND)
            with suppress(db.StoreError):  # whoever uses the store is told, and the next round tries again
                await self._round()

    async def _round(self) -> None:
        waiting: set[str] = set()
        async for page in self._log.store.in_state(RUNS, "waiting"):
            waiting.update(page)
            for stream, seq in page.items():
                if self._is_due(self._deadlines.get(stream), seq):
                    self._deadlines[stream] = await self._look(stream.removeprefix(RUNS), seq)
                    await asyncio.sleep(1 / READS_PER_SECOND)
        for stream in self._deadlines.keys() - waiting:
            del self._deadlines[stream]
            self._demands.pop(stream, None)

    def _is_due(self, known: Deadline | None, seq: int) -> bool:
        if known is None or known.seq != seq:
            return True
        return known.expires_at <= self._log.now() and known.not_before <= _loop_time()

    async def _look(self, run_id: str, seq: int) -> Deadline:
        """Set a run going if its time has come, and give when to look again."""
        try:
            journal = await Journal.load(self._log, run_id)
            state = journal.state
            self._demands[journal.stream] = demands_of(journal)
            if (
                state.status != "waiting"
                or state.request.agent not in self._dispatcher.services.catalogue.agents
            ):
                return Deadline(seq, math.inf)
            expires_at = min((call.expires_at or 0 for call in state.waiting.values()), default=math.inf)
            if expires_at > self._log.now():
                return Deadline(seq, expires_at)
            await self._dispatcher.take(journal)
            return Deadline(seq, expires_at, _loop_time() + RETRY_SECONDS)
        except Gone:
            return Deadline(seq, math.inf)
        except db.StoreError:
            return Deadline(seq, -math.inf, _loop_time() + RETRY_SECONDS)
        except Exception as error:  # one run must not end the watch over all the others
            logger.error("The requests of run %s can't be made to expire. %s", run_id, error)
            return Deadline(seq, -math.inf, _loop_time() + UNREADABLE_RETRY_SECONDS)


def _loop_time() -> float:
    return asyncio.get_running_loop().time()
