"""Long loops that let the event loop's other tasks run."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")
ITEMS_PER_SLICE = 200


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For work of some microseconds an item. It counts items, and not time, so that runs are repeatable."""
    for number, item in enumerate(items, 1):
        yield item
        if number % ITEMS_PER_SLICE == 0:
            await asyncio.sleep(0)
