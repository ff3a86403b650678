"""What every stress case shares: how it is declared, and how its cost and the loop's stalls are measured."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

TICK_SECONDS = 0.005


@dataclass
class Trial:
    """One case at one size."""

    factor: int
    """1 for the usual size, and 10 for ten times that."""
    folder: Path
    """Empty, for databases."""
    seconds: float = 0
    stall_seconds: float = 0
    figures: dict[str, float] = field(default_factory=dict)
    """Whatever else the case wants printed, such as {"MB": 12}."""

    @asynccontextmanager
    async def measured(self) -> AsyncIterator[None]:
        """Around the part that counts. What comes before it is set-up."""
        gc.collect()
        last_tick = started = time.perf_counter()

        def note_stall() -> None:
            nonlocal last_tick
            now = time.perf_counter()
            self.stall_seconds = max(self.stall_seconds, now - last_tick - TICK_SECONDS)
            last_tick = now

        async def tick() -> None:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                note_stall()

        ticker = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticker.cancel()
            note_stall()
            self.seconds += time.perf_counter() - started


Work = Callable[[Trial], Awaitable[None]]


@dataclass(frozen=True)
class Case:
    work: Work
    size: str
    """What is multiplied by ten, at its usual size."""
    most_growth: float | None
    """How many times longer ten times the size may take. None where only the stall is held to a bound."""


CASES: dict[str, Case] = {}


def case(size: str, most_growth: float | None = None) -> Callable[[Work], Work]:
    def register(work: Work) -> Work:
        CASES[work.__name__] = Case(work, size, most_growth)
        return work

    return register
