"""The thread that writes to a SQLite file. Crossing to an executor's instead costs a tenth of a lone step."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Jobs = SimpleQueue[tuple[Callable[[], Any], "asyncio.Future[Any]"] | None]
"""Each with the future for its outcome. None ends the thread."""


class WriterThread:
    """Does its jobs in order, and each even if its caller has stopped waiting."""

    def __init__(self) -> None:
        self._jobs: Jobs = SimpleQueue()
        self._unfinished: set[asyncio.Future[Any]] = set()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        """The jobs that it has been given are done first."""
        self.stop.atexit = False  # a host's own exit handler may still write to the store, and close it
        # A daemon, so that a store that was never closed doesn't keep its process alive.
        threading.Thread(
            target=_serve, args=(self._jobs, self._unfinished), name="counterfoil-write", daemon=True
        ).start()

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._unfinished.add(outcome)
        self._jobs.put((job, outcome))
        return outcome


def _serve(jobs: Jobs, unfinished: "set[asyncio.Future[Any]]") -> None:
    while item := jobs.get():
        _do(*item, unfinished)
        del item  # or the last job would keep its store from being collected


def _do(job: Callable[[], T], outcome: "asyncio.Future[T]", unfinished: "set[asyncio.Future[Any]]") -> None:
    settle: Callable[[Any], None]
    result: Any
    try:
        settle, result = outcome.set_result, job()
    except BaseException as error:
        settle, result = outcome.set_exception, error
    unfinished.remove(outcome)
    with suppress(RuntimeError):  # its event loop has closed
        outcome.get_loop().call_soon_threadsafe(_unless_cancelled, outcome, settle, result)


def _unless_cancelled(outcome: "asyncio.Future[Any]", settle: Callable[[Any], None], result: object) -> None:
    if not outcome.cancelled():
        settle(result)
