"""A run that is watched as it goes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.dispatch import D, Dispatcher
from counterfoil.orchestrator.runtime.intake import Intake, RunRequest
from counterfoil.orchestrator.runtime.updates import Update


class Stream:
    """Iterate for updates, until the run ends or waits."""

    run_id: str

    def __init__(
        self, run_id: str, updates: "asyncio.Queue[Update | None]", result: Callable[[], Awaitable[Run]]
    ) -> None:
        self.run_id = run_id
        self._updates, self._result = updates, result

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Update:
        if update := await self._updates.get():
            return update
        self._updates.put_nowait(None)
        await self.result()  # raises whatever stopped the run
        raise StopAsyncIteration

    async def result(self) -> Run:
        return await self._result()


@asynccontextmanager
async def stream(
    dispatcher: Dispatcher[D], intake: Intake[D], asked: RunRequest, finish: Callable[[Journal], Run]
) -> AsyncIterator[Stream]:
    updates: asyncio.Queue[Update | None] = asyncio.Queue()
    listener = updates.put_nowait
    run_id, drive = await intake.admit(asked, listener)
    settled = dispatcher.spawn(dispatcher.settle(run_id, listener, drive=drive))
    settled.add_done_callback(lambda _: updates.put_nowait(None))

    async def result() -> Run:
        return finish(await asyncio.shield(settled))

    async def leave() -> None:
        try:
            journal = await commands.cancel(
                dispatcher.log,
                run_id,
                None,
                "Its stream was closed.",
                only_if=lambda state: state.status != "waiting",
            )
            await dispatcher.notify(journal)
            await asyncio.wait([settled])
        finally:
            settled.cancel()

    try:
        yield Stream(run_id, updates, result)
    finally:
        if not settled.done():
            with anyio.CancelScope(shield=True):
                await asyncio.shield(dispatcher.spawn(leave()))
