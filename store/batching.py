"""Serves at once all the callers who arrived while the last batch was under way."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Generic, TypeVar

from counterfoil.store.errors import StoreError

Item = TypeVar("Item")
Result = TypeVar("Result")

WOKEN_AT_ONCE = 32
"""The event loop runs all that is ready before it looks at timers and sockets, so a crowd would stall it."""


class Batcher(Generic[Item, Result]):
    """Runs `serve` in a task of its own, so cancelling a caller never interrupts the database.

    No item joins a batch that has begun. One that is cancelled before its batch begins is dropped.
    """

    def __init__(
        self, serve: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], capacity: int
    ) -> None:
        self._serve = serve
        self._capacity = capacity
        self._waiting: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item, weight: int = 1) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((item, weight, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._run(), context=Context())
        return future

    async def drain(self) -> None:
        if self._task and not self._task.done():
            await asyncio.wait([self._task])

    async def cancel(self) -> None:
        """Interrupt the batch under way, and drop the rest."""
        if self._task:
            self._task.cancel()
        await self.drain()

    def _take(self) -> dict[asyncio.Future[Result], Item]:
        batch, room = {}, self._capacity
        while self._waiting and room > 0:
            item, weight, future = self._waiting.popleft()
            if not future.done():
                batch[future] = item
                room -= weight
        return batch

    async def _run(self) -> None:
        while batch := self._take():
            results: Sequence[Result | Exception]
            try:
                results = await self._serve(list(batch.values()))
            except StoreError as error:
                results = [own_copy(error) for _ in batch]
            except Exception as error:
                results = [error] * len(batch)
            except BaseException:
                while batch:
                    for future in batch:
                        future.cancel()
                    batch = self._take()
                raise
            _hand_over(list(zip(batch, results, strict=True)))


def _hand_over(results: list[tuple[asyncio.Future[Result], Result | Exception]]) -> None:
    """Some now, and the rest in the loop's next rounds."""
    for future, result in results[:WOKEN_AT_ONCE]:
        if future.done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
    if rest := results[WOKEN_AT_ONCE:]:
        asyncio.get_running_loop().call_soon(_hand_over, rest)


class Turnstile:
    """Lets only so many tasks by in one round of the event loop, in the order in which they came."""

    def __init__(self, per_round: int = WOKEN_AT_ONCE) -> None:
        self._per_round, self._passed = per_round, 0
        self._queue: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._passed:
            loop.call_soon(self._next_round)
        if self._passed < self._per_round:
            self._passed += 1
        else:
            self._queue.append(turn := loop.create_future())
            await turn

    def _next_round(self) -> None:
        self._passed = min(len(self._queue), self._per_round)
        for _ in range(self._passed):
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
        if self._passed:
            asyncio.get_running_loop().call_soon(self._next_round)


def own_copy(error: StoreError) -> StoreError:
    """One exception raised in many tasks would collect all their tracebacks."""
    copy = StoreError(*error.args)
    copy.__cause__ = error.__cause__
    return copy
