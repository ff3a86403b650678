"""An application's configuration, and how it is started."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterfoil.agents import Agent, DefinitionError, Related
from counterfoil.agents.agent import Models
from counterfoil.agents.toolkit import Toolkit, open_toolkit
from counterfoil.credentials import Keys
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.log.log import Clock, Log
from counterfoil.orchestrator.quota import Quota
from counterfoil.orchestrator.runtime.bounds import check_quotas, warn_of_loose_bounds
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.embedded import Embedded
from counterfoil.orchestrator.runtime.expiries import Expiries
from counterfoil.orchestrator.runtime.host import Deps, Host, PermissionSource, check_host
from counterfoil.orchestrator.runtime.metrics import metrics_for
from counterfoil.orchestrator.runtime.relations import Tenants, check_requirements
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.temporal.settings import Temporal
from counterfoil.relations import Graph
from counterfoil.relations.sources import ModelSource, read_model
from counterfoil.store import Store

DEEPEST = 32


@dataclass(frozen=True, kw_only=True)
class Setup:
    agents: tuple[Agent, ...]
    store: str | os.PathLike[str] | Store
    relation_model: str | Path | None
    permission_source: PermissionSource | None
    guards: Mapping[str, Related] | None
    deps: Deps | None
    max_depth: int
    limits: Limits
    keys: Keys | str | os.PathLike[str] | None
    issuer: str
    clock: Clock
    models: Mapping[str, Models] | None
    temporal: str | Temporal | None = None
    tracer_provider: Any
    meter_provider: Any = None
    quotas: Sequence[Quota] = ()
    one_shot: bool = False
    """It is opened for one command, and must drive no run that the command doesn't name."""

    async def code(self, stack: AsyncExitStack) -> tuple[Toolkit, Catalogue, ModelSource | None]:
        """Check every declaration. This touches neither the store nor a model."""
        if type(self.max_depth) is not int or not 0 <= self.max_depth <= DEEPEST:
            raise DefinitionError(f"max_depth= takes a whole number from 0 to {DEEPEST}")
        if not isinstance(self.limits, Limits):
            raise DefinitionError("limits= takes a Limits(...), such as Limits(max_turns=50)")
        if not callable(self.clock):
            raise DefinitionError("clock= takes a function that returns a datetime or a Unix time")
        check_host(self.permission_source, self.deps)
        if self.agents or self.store == ":memory:":  # which is refused if it has no agent either
            opening = open_toolkit(self.agents, guards=self.guards, models=self.models)
            toolkit = await stack.enter_async_context(opening)
        else:
            toolkit = Toolkit({}, {}, {}, {})
        if not isinstance(self.quotas, list | tuple) or not all(isinstance(q, Quota) for q in self.quotas):
            raise DefinitionError('quotas= takes a list, such as [Quota(per="run", max_calls=50)]')
        catalogue = Catalogue(
            tools=toolkit.tool_specs,
            agents=toolkit.agent_specs,
            limits=self.limits,
            max_depth=self.max_depth,
            quotas=tuple(self.quotas),
        )
        check_quotas(catalogue)
        warn_of_loose_bounds(catalogue)
        model = None if self.relation_model is None else read_model(self.relation_model)
        if model:
            check_requirements(catalogue, Graph(model).at())
        return toolkit, catalogue, model

    async def dispatcher(self, stack: AsyncExitStack) -> Dispatcher[Any]:
        dispatcher = await self._dispatcher(await self.services(stack))
        if metrics := metrics_for(dispatcher.log, self.meter_provider):
            dispatcher.log.on_commit = metrics.committed
            if self.agents and not self.one_shot:
                dispatcher.spawn_watch(metrics.count_waiting_forever())
        return dispatcher

    async def _dispatcher(self, services: Services) -> Dispatcher[Any]:
        if services.log.store.read_only:
            return Embedded(services)  # a reader starts no run
        if self.temporal is None:
            embedded = Embedded(services)
            if self.agents and not self.one_shot:
                embedded.spawn_watch(Expiries(embedded).forever())
            return embedded
        settings = self.temporal if isinstance(self.temporal, Temporal) else Temporal(self.temporal)
        try:
            from counterfoil.orchestrator.runtime.temporal.fleet import Fleet
        except ModuleNotFoundError as error:
            raise DefinitionError(
                'temporal= needs temporalio. In a checkout of Counterfoil, run: pip install ".[temporal]"'
            ) from error
        return await Fleet.connect(services, settings)

    def host(self) -> Host:
        return Host(self.permission_source, self.deps, self.limits)

    def log(self, *, create: bool) -> Log:
        """Its store is not yet open. `create` lets it make a missing database and its first key."""
        store = self.store if isinstance(self.store, Store) else Store(self.store, create=create)
        keys = self.keys if isinstance(self.keys, Keys | None) else Path(self.keys)
        return Log(store, keys, self.clock, create_keys=create and not store.read_only)

    async def services(self, stack: AsyncExitStack) -> Services:
        toolkit, catalogue, model = await self.code(stack)
        log = self.log(create=bool(self.agents))  # with no agent, it is there to work on a log that exists
        await stack.enter_async_context(log.store)
        services = Services(
            log, Tenants(log, model), toolkit, catalogue, self.host(), self.issuer, self.tracer_provider
        )
        stack.callback(services.close)
        return services
