"""The dispatcher of an orchestrator whose runs are driven by workers. It follows them in the log."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from counterfoil.agents import DefinitionError
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import Conflict, CounterfoilError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS, session_stream
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.sessions import Sessions
from counterfoil.orchestrator.runtime.temporal.settings import Temporal
from counterfoil.orchestrator.runtime.temporal.workflows import Line, Session
from counterfoil.orchestrator.runtime.updates import Listener, tell_of_events

RPC_TIMEOUT = timedelta(seconds=5)


@dataclass(slots=True)
class Callers:
    count: int = 0
    started: bool = False
    """One of them set the run going. Those who only look on don't pause it by leaving."""


class Fleet(Dispatcher[Journal]):
    def __init__(self, services: Services, settings: Temporal, client: Client) -> None:
        super().__init__(services)
        self.sessions = Sessions(self.log, self._as_it_stands, services.catalogue.limits)
        self.client, self.settings = client, settings
        self.task_queue = settings.task_queue or f"counterfoil-{self.log.store.id}"
        self.takeover = timedelta(seconds=settings.takeover_seconds)
        self._callers: dict[str, Callers] = {}

    @classmethod
    async def connect(cls, services: Services, settings: Temporal) -> Self:
        if services.log.store.location == ":memory:":
            raise DefinitionError("Workers can't reach a store in memory. With temporal=, give store= a URL")
        namespace = settings.namespace
        try:
            async with asyncio.timeout(2 * RPC_TIMEOUT.total_seconds()):
                client = await Client.connect(
                    settings.address, namespace=namespace, tls=settings.tls, api_key=settings.api_key
                )
                await client.workflow_service.describe_namespace(
                    DescribeNamespaceRequest(namespace=namespace)
                )
        except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
            raise CounterfoilError(
                f"Can't use namespace {namespace!r} of Temporal at {settings.address}. Check that the server "
                f"is up, that the namespace exists, and tls= and api_key=. ({str(error) or 'No answer'})"
            ) from error
        return cls(services, settings, client)

    async def wake(self, state: State) -> bool:
        """Have a worker look at a run. The log already says why, so a failure here loses nothing."""
        user, session = state.request.user, state.request.session
        line = session_stream(user, session) if user and session is not None else RUNS + state.id
        try:
            await self.client.start_workflow(
                Session.run,
                Line(),
                id=f"{self.task_queue}/{line}",
                task_queue=self.task_queue,
                task_timeout=self.takeover,
                start_signal="wake",
                start_signal_args=[state.id],
                rpc_timeout=RPC_TIMEOUT,
            )
        except RPCError as error:
            logger.warning("Run %s is recorded, and will go on once Temporal answers: %s", state.id, error)
            return False
        return True

    async def _as_it_stands(self, run_id: str) -> Journal:
        """Where an embedded driver would carry on the run ahead of it, a worker waits for Temporal to."""
        journal = await Journal.load(self.log, run_id)
        if self.wants_driver(journal.state):
            raise Conflict(f"Run {run_id} is ahead in the session, and can move again.")
        return journal

    def wants_driver(self, state: State) -> bool:
        return state.can_move(self.log.now()) and not state.abandoned

    async def start(self, journal: Journal, listener: Listener | None) -> Journal:
        await self.wake(journal.state)
        return journal

    async def notify(self, journal: Journal) -> None:
        if journal.state.status == "queued" and not journal.state.abandoned:  # a driver reads the log itself
            await self.wake(journal.state)

    async def take(self, journal: Journal) -> Journal | None:
        async def wanted_again(state: State) -> ev.Input | None:
            return ev.RunPaused() if state.abandoned and state.status == "queued" else None

        self.require_open()
        self.require_agent(journal)
        await commands.append(journal, wanted_again)
        await self.wake(journal.state)  # even a running one: its driver may have been embedded, and died
        return None if journal.state.status == "running" else journal

    async def settle(
        self,
        run_id: str,
        listener: Listener | None = None,
        *,
        drive: Journal | None = None,
        caller: bool = True,
        follow: bool = True,
    ) -> Journal:
        """Every worker is this dispatcher's, so it always follows."""
        journal = drive or await Journal.load(self.log, run_id)
        callers = self._callers.setdefault(run_id, Callers()) if caller else Callers()
        callers.count += 1
        callers.started |= drive is not None
        try:
            return await self.spawn(self._follow(journal, listener, callers, woken=drive is not None))
        except asyncio.CancelledError:
            if caller and callers.count == 1 and callers.started:
                self.spawn(self._pause(run_id))
            raise
        finally:
            callers.count -= 1
            if caller and not callers.count:
                del self._callers[run_id]

    async def _follow(
        self, journal: Journal, listener: Listener | None, callers: Callers, *, woken: bool
    ) -> Journal:
        told_seq = journal.head.seq
        while journal.state.can_move(self.log.now()):
            if (journal.state.abandoned or not woken) and await self.take(journal):
                callers.started = True
            woken = True
            self.require_open()
            if await self.wait_for_change(journal.stream, journal.head):
                await journal.catch_up()
            if listener:
                tell_of_events(listener, journal, after=told_seq)
            told_seq = journal.head.seq
        return journal

    def abandon(self, drive: Journal) -> None:
        if drive.state.id not in self._callers:
            self.spawn(self._pause(drive.state.id))

    async def _pause(self, run_id: str) -> None:
        """The worker's driver stops when it reads this."""

        async def caller_left(state: State) -> ev.Input | None:
            live = state.status == "running" or not (state.start or state.ending or state.abandoned)
            return ev.RunPaused(abandoned=True) if live else None

        await commands.append(await Journal.load(self.log, run_id), caller_left)
