"""What one user would be offered. The real core starts a run of each agent, which is never saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import anyio

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.decide import decide
from counterfoil.orchestrator.core.evolve import begin, evolve
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.core.state import ROOT
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.operations.model_view import Hidden, hidden_from
from counterfoil.orchestrator.operations.relations import only_reading
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.commands import checked_user
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.relations.snapshot import Snapshot


@dataclass(frozen=True)
class Offer:
    """What one agent gets as a run's entry. As a sub-agent it gets this at most."""

    name: str
    refused: str | None = None
    """Why the user may not run this agent at all."""
    tools: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """Each with the constraints on its arguments."""
    delegates: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each with the tools that it would be given."""
    hidden: Sequence[Hidden] = ()


@dataclass(frozen=True, slots=True)
class Offers:
    user: Principal
    """With the permissions that were judged."""
    revision: int
    agents: list[Offer]


async def offers(services: Services, user: Principal) -> Offers:
    """Nothing is written. A user who carries permissions is taken as given, whatever the source would say."""
    checked_user(user, "user")
    catalogue, graph = services.catalogue, await _graph(services, user.tenant)
    if services.host.has_source and not user.permissions:
        wanted = frozenset[str]().union(*map(catalogue.permissions, catalogue.agents))
        if (held := await services.host.held(user, wanted)) is None:
            raise CounterfoilError(
                "The permission source gave no answer. To do without it, give the user's permissions "
                "(on the command line, --permission)."
            )
        user = held
    reading = only_reading(services)
    facts, agents = Facts(catalogue, graph, catalogue), []
    for name in catalogue.agents:
        request = await _request(reading, user, name)
        agents.append(await anyio.to_thread.run_sync(_offer, request, facts))
    return Offers(user, graph.revision, agents)


async def _graph(services: Services, tenant_name: str) -> Snapshot:
    """The tenant's tuples, under the model that its next run would have."""
    tenant, model = services.log.tenant(tenant_name), services.tenants.model
    graph = tenant.graph.at(await tenant.refresh(trusted=False))
    if model is not None and tenant.configured != model:
        return graph.altered(model=model)
    return graph


async def _request(services: Services, user: Principal, agent: str) -> ev.RunRequested:
    request = ev.RunRequested(
        at=services.log.now(), run="", rules=TODAY.version, catalogue="", agent=agent, prompt="", user=user
    )
    return await asking.about_request(services, request)


def _offer(request: ev.RunRequested, facts: Facts) -> Offer:
    state = begin(request)
    for event in (request, ev.RunStarted(at=request.at, fence=(1, 0), catalogue="")):
        evolve(state, event)
        for decision in decide(state, event, facts):
            evolve(state, decision)
    agent = state.agents.get(ROOT)
    if agent is None or agent.offer is None:
        assert state.ending
        return Offer(request.agent, refused=state.ending.message)
    return Offer(
        request.agent,
        tools={name: agent.grant.tools[name] for name in agent.offer.tools},
        delegates=agent.offer.delegates,
        hidden=hidden_from(state, agent, facts),
    )
