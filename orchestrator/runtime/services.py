"""What all the runs of one orchestrator share. None of it belongs to a user."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import anyio

from counterfoil.agents.context import ToolContext
from counterfoil.agents.toolkit import Toolkit
from counterfoil.credentials import Issuer, Keys, Principal
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.events import RunRequested
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.runtime.host import Host
from counterfoil.orchestrator.runtime.relations import Relations, Tenants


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
    threads: anyio.Semaphore = field(init=False)
    _access: WriteAccess | None = None
    _lock: anyio.Lock = field(default_factory=anyio.Lock)

    def __post_init__(self) -> None:
        self.threads = anyio.Semaphore(self.catalogue.limits.max_threads, fast_acquire=True)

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
        tenant = user.tenant if user else "default"
        return ToolContext(
            user=user,
            tenant=tenant,
            context={} if request.context is None else deepcopy(request.context),
            relations=Relations(self.tenants, tenant),
            run_id=request.run,
        )
