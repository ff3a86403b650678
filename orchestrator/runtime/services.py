"""What all the runs of one orchestrator share. None of it belongs to a user."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import anyio

from counterfoil.agents.context import ToolContext
from counterfoil.agents.threads import Threads
from counterfoil.agents.toolkit import Toolkit
from counterfoil.credentials import Issuer, Keys, Principal
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.events import RunRequested
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.runtime.advice import Advice
from counterfoil.orchestrator.runtime.demands import RunDemands
from counterfoil.orchestrator.runtime.host import Host
from counterfoil.orchestrator.runtime.live import LiveRuns
from counterfoil.orchestrator.runtime.relations import Relations, Tenants
from counterfoil.store.batching import Turnstile


@dataclass(frozen=True, slots=True)
class WriteAccess:
    """What exists only once the orchestrator has had to write."""

    keys: Keys
    issuer: Issuer
    catalogue: Catalogue
    """As it reads back from the log."""
    digest: str


@dataclass
class Services:
    log: Log
    tenants: Tenants
    toolkit: Toolkit
    catalogue: Catalogue
    host: Host
    issuer_name: str
    tracer_provider: Any = None
    live: LiveRuns = field(default_factory=LiveRuns)
    deciding: Turnstile = field(default_factory=Turnstile)
    """So that hundreds of replies that arrive together are not all decided in one round of the event loop."""
    demands: dict[str, RunDemands] = field(default_factory=dict)
    """By stream. Waiting runs are read for their deadlines anyway, which spares the first inbox the work."""
    tool_threads: Threads = field(init=False)
    instruction_threads: Threads = field(init=False)
    """Apart from the tools', which may be busy for longer than a request can wait."""
    _access: WriteAccess | None = None
    _lock: anyio.Lock = field(default_factory=anyio.Lock)

    def __post_init__(self) -> None:
        limits = self.catalogue.limits
        threads = partial(Threads, limits.max_threads, limits.max_abandoned_threads)
        sync_tools = [tool for tool in self.toolkit.tools.values() if tool.blocking]
        instructed = [
            each for each in self.catalogue.agents.values() if each.instructions is None or each.checks
        ]
        self.tool_threads = threads(one_function=len(sync_tools) == 1)
        self.instruction_threads = threads(one_function=len(instructed) == 1)

    @cached_property
    def advice(self) -> Advice:
        return Advice(self.catalogue)

    @cached_property
    def checks_ask_host(self) -> bool:
        """Whether a call's check may ask a permission source, a lookup or an instructions function."""
        has_lookups = any(need.lookup for need in self.catalogue.requirements)
        instructs = any(agent.instructions is None for agent in self.catalogue.agents.values())
        return self.host.has_source or has_lookups or instructs

    def close(self) -> None:
        self.tool_threads.close()
        self.instruction_threads.close()

    async def instruct(self, agent: str, ctx: ToolContext) -> str:
        return await self.host.instruct(self.toolkit.agents[agent], ctx, partial(self.in_thread, agent))

    async def in_thread(self, agent: str, work: Callable[[], Any]) -> Any:
        """For an agent's own sync functions: its instructions and its checks."""
        threads = self.instruction_threads
        async with threads.slot(agent):
            if not threads.has_room(agent):
                raise CounterfoilError(
                    f"The instructions of {agent}, or its checks, were not run: too many earlier calls still "
                    "hang (Limits.max_abandoned_threads). Give what the function waits for a timeout."
                )
            return await threads.run(agent, work)

    async def write_access(self) -> WriteAccess:
        if self._access is None:
            async with self._lock:
                if self._access is None:
                    digest = await self.log.save(self.catalogue)
                    keys = await self.log.streams.keys()
                    issuer = Issuer(keys, issuer=self.issuer_name)
                    self._access = WriteAccess(keys, issuer, self.log.catalogues[digest], digest)
        return self._access

    def context(self, request: RunRequested, user: Principal | None) -> ToolContext:
        tenant = tenant_of(user)
        return ToolContext(
            user=user,
            tenant=tenant,
            context={} if request.context is None else deepcopy(request.context),
            relations=Relations(self.tenants, tenant),
            run_id=request.run,
        )
