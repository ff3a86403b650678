"""An event loop with virtual time, no threads and no entropy, so that a seed decides everything."""

import asyncio
import contextvars
import gc
import logging
import random
import selectors
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from counterfoil.agents import threads
from counterfoil.agents.context import CURRENT

MAX_TURNS = 200_000


class Stuck(Exception):
    """The loop has nothing left to do, or goes round without end."""


class _Selector(selectors.SelectSelector):
    now, turns = 0.0, 0

    def select(self, timeout=None):
        self.turns += 1
        if timeout is None or self.turns > MAX_TURNS:
            raise Stuck("every task waits for another" if timeout is None else "the tasks spin without end")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual = _Selector()
        super().__init__(self._virtual)

    def time(self):
        return self._virtual.now

    def run_in_executor(self, executor, func, *args):
        raise AssertionError("A real thread would make the simulation depend on more than its seed.")

    def shut_down(self):
        """Crashed processes leave tasks behind, and their clean-up may block again."""
        self.set_exception_handler(lambda *_: None)
        self._virtual.turns = 0
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.call_soon(self.stop)
            self.run_forever()
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()


class _Collector(logging.Handler):
    def __init__(self, collect):
        super().__init__()
        self.emit = lambda record: collect(record.getMessage())


@contextmanager
def sealed_off(seed, thread_delay, on_log):
    """Replace what the library takes from outside the loop: threads, random ids, jitter and collections."""
    ids = random.Random(f"ids {seed}")

    async def run_sync(func, *args, **_):
        try:
            return contextvars.copy_context().run(func, *args)
        finally:
            await asyncio.sleep(thread_delay())

    def submit(pool, work):
        """The work is done at once, and a tool's is heard of later."""
        outcome = Future()
        report = threads._attempt(partial(contextvars.copy_context().run, work), outcome)
        delay = thread_delay() if CURRENT.get() else 0
        asyncio.get_running_loop().call_later(delay, report, context=contextvars.Context())
        return outcome

    def token(size=32):
        return ids.randbytes(size).hex()

    logger = logging.getLogger("counterfoil")
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        gc.disable()  # a collection empties weak caches, at a moment that the seed doesn't decide
        stack.callback(gc.enable)
        stack.enter_context(patch("anyio.to_thread.run_sync", run_sync))
        stack.enter_context(patch.object(threads.Pool, "submit", submit))
        stack.enter_context(patch.multiple("secrets", token_hex=token, token_urlsafe=token))
        stack.enter_context(patch.multiple(logger, handlers=[_Collector(on_log)], propagate=False))
        yield
