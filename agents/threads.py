"""Keeping work that may take long off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

LARGE_BYTES = 10_000
"""Less JSON than this is read faster than the event loop would notice, so it is not worth a thread."""


async def in_thread(work: Callable[[], T]) -> T:
    """Cancelling the wait abandons the thread, which doesn't keep the process alive."""
    outcome: Future[T] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(work())
        except StopIteration as error:  # an asyncio future refuses to hold this one
            outcome.set_exception(RuntimeError(f"The function raised {error!r}."))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def in_thread_if_large(size_bytes: int, work: Callable[[], T]) -> T:
    """For work whose time follows the size of some JSON."""
    return await in_thread(work) if size_bytes > LARGE_BYTES else work()
