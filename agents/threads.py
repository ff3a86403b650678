"""Keeping work that may take long off the event loop.

A thread can't be stopped, so cancelling the wait for one abandons it. These are daemon threads, unlike those
of anyio's and asyncio's pools, and an abandoned one doesn't keep the process alive.
"""

import asyncio
import atexit
import contextvars
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio._core._eventloop import claim_worker_thread, get_async_backend, threadlocals

from counterfoil.agents.slots import Slots

T = TypeVar("T")
Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
"""One thread's next work, with the future for its outcome. None ends the thread."""

LARGE_BYTES = 10_000
"""Less JSON than this is read faster than the event loop would notice, so it is not worth a thread."""
EXIT_GRACE_SECONDS = 5
"""So that a shutdown doesn't cut off a write that is merely under way."""


async def in_thread(work: Callable[[], T]) -> T:
    """In a thread of its own, with no bound on their number."""
    pool = Pool()
    try:
        return await asyncio.wrap_future(pool.submit(work))
    finally:
        pool.close()


async def in_thread_if_large(size_bytes: int, work: Callable[[], T]) -> T:
    """For work whose time follows the size of some JSON."""
    return await in_thread(work) if size_bytes > LARGE_BYTES else work()


class Pool:
    """As many threads as there is work. They are reused, since a function may keep a connection in one."""

    def __init__(self) -> None:
        self._idle: list[Inbox] = []
        self._closed = False
        self._guard = threading.Lock()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        with self._guard:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            serve = partial(contextvars.Context().run, self._serve, inbox)
            threading.Thread(target=serve, name="counterfoil", daemon=True).start()
        inbox.put((partial(contextvars.copy_context().run, work), outcome))
        return outcome

    def close(self) -> None:
        """Idle threads end now, and the others when their work does."""
        with self._guard:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _serve(self, inbox: Inbox) -> None:
        while job := inbox.get():
            report = _attempt(*job)
            with self._guard:  # before the report, so that the caller's next work finds this thread idle
                if self._closed:
                    inbox.put(None)
                else:
                    self._idle.append(inbox)
            report()
            del job, report  # an idle thread keeps nothing of its last user's


def _attempt(work: Callable[[], T], outcome: Future[T]) -> Callable[[], None]:
    """Do the work, and give the function that reports how it went."""
    if not outcome.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(outcome.set_result, work())
    except StopIteration as error:  # an asyncio future refuses to hold this one
        return partial(outcome.set_exception, RuntimeError(f"The function raised {error!r}."))
    except BaseException as error:
        return partial(outcome.set_exception, error)


class Abandoned(NamedTuple):
    name: str
    outcome: Future[Any]
    wait_until: float
    """Until when an exit of the process waits for it."""


class Threads:
    """Bounded threads for users' named functions. One that hangs leaves room for the others."""

    def __init__(self, max_running: int, max_abandoned: int, *, one_function: bool) -> None:
        self._slots = Slots(max_running, one_taker=one_function)
        self._most_alive = max_running + max_abandoned
        self._pool = Pool()
        self._abandoned: list[Abandoned] = []

    @asynccontextmanager
    async def slot(self, name: str) -> AsyncIterator[None]:
        """Wait for a turn. `has_room` and `run` are called inside."""
        slot = self._slots.request(name)
        try:
            await slot.granted
            yield
        finally:
            slot.release()

    def has_room(self, name: str) -> bool:
        """A function that has abandoned threads gets at most half of what the other functions leave."""
        self._abandoned = [thread for thread in self._abandoned if not thread.outcome.done()]
        free = self._most_alive - len(self._abandoned) - self._slots.held.total()
        own_abandoned = sum(thread.name == name for thread in self._abandoned)
        return free >= (own_abandoned + self._slots.held[name] if own_abandoned else 0)

    async def run(self, name: str, work: Callable[[], T], *, finish_seconds: float = 0) -> T:
        """If it is abandoned within `finish_seconds` of its start, the process's exit waits a little."""
        finish_by = time.monotonic() + finish_seconds
        outcome = self._pool.submit(_as_in_anyios_pool(work))
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            if not outcome.done():
                wait_until = min(finish_by, time.monotonic() + EXIT_GRACE_SECONDS)
                self._abandoned.append(Abandoned(name, outcome, wait_until))

    def close(self) -> None:
        self._pool.close()
        if self._abandoned:
            atexit.register(_let_finish, self._abandoned)


def _let_finish(abandoned: list[Abandoned]) -> None:
    for thread in abandoned:
        futures.wait([thread.outcome], timeout=max(0, thread.wait_until - time.monotonic()))


def _as_in_anyios_pool(work: Callable[[], T]) -> Callable[[], T]:
    """So that a sync function can call `anyio.from_thread.run`. There is no public way to allow that."""
    backend, loop, scope = get_async_backend("asyncio"), asyncio.get_running_loop(), anyio.CancelScope()

    def claimed() -> T:
        with claim_worker_thread(backend, loop):
            threadlocals.current_cancel_scope = scope
            try:
                return work()
            finally:
                del threadlocals.current_cancel_scope

    return claimed
