"""Long loops that let the event loop's other tasks run."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")
ITEMS_PER_SLICE = 50
SLICE_SECONDS, REST_SECONDS = 0.008, 0.001


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For work of some microseconds an item. It counts items, and not time, so that runs are repeatable."""
    for number, item in enumerate(items, 1):
        yield item
        if number % ITEMS_PER_SLICE == 0:
            await asyncio.sleep(0)


class Pacer:
    """For work of seconds, in steps of uneven size. Jobs that share `turns` run one slice at a time.

    It goes by the loop's clock, so that under virtual time it is repeatable too.
    """

    def __init__(self, turns: asyncio.Lock) -> None:
        self._turns = turns
        self._clock = asyncio.get_running_loop().time
        self._slice_began = self._clock()

    async def pause(self) -> None:
        if self._clock() - self._slice_began > SLICE_SECONDS:
            async with self._turns:
                # A real wait, since the database's threads can only run while this one lets go of the GIL.
                await asyncio.sleep(REST_SECONDS)
            self._slice_began = self._clock()
