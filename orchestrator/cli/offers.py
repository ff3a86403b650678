"""What one user would be offered. The real core starts a run of each agent, which is never saved."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import print_json, say
from counterfoil.orchestrator.cli.sources import application
from counterfoil.orchestrator.cli.tools import block, constraints
from counterfoil.orchestrator.core.decide import decide
from counterfoil.orchestrator.core.evolve import begin, evolve
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.gate import unpermitted
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.operations.explain import hidden_from
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.setup import Setup
from counterfoil.store import Store
from counterfoil.store.errors import Missing


async def offers(place: Place, user: str, permissions: list[str], tenant: str, *, json: bool) -> None:
    async with AsyncExitStack() as stack:
        found = await _describe(application(place)._setup, Principal(user, permissions, tenant), stack)
    (print_json if json else _show)(found)


async def _describe(setup: Setup, user: Principal, stack: AsyncExitStack) -> dict[str, Any]:
    assert isinstance(setup.store, Store)
    try:
        stored: str | None = (await stack.enter_async_context(setup.store)).location
    except Missing:
        stored, setup = None, replace(setup, store=":memory:")
    services = await setup.services(stack)
    catalogue, model, tenant = services.catalogue, services.tenants.model, services.log.tenant(user.tenant)
    services.tenants.model = None  # or a lookup's first question would write it to the store
    graph = tenant.graph.at(await tenant.refresh(trusted=False))
    if model is not None and tenant.configured != model:
        graph = graph.altered(model=model)
    if services.host.source and not user.permissions:
        wanted = frozenset[str]().union(*map(catalogue.permissions, catalogue.agents))
        if (held := await services.host.held(user, wanted)) is None:
            raise CounterfoilError("The permission source gave no answer. --permission stands in for it.")
        user = held
    facts = Facts(catalogue, graph, catalogue)
    return {
        "user": user.id,
        "tenant": user.tenant,
        "permissions": sorted(user.permissions),
        "store": stored,
        "revision": graph.revision,
        "agents": [_offer(await _start(services, facts, user, name), facts) for name in catalogue.agents],
    }


async def _start(services: Services, facts: Facts, user: Principal, name: str) -> State:
    spec, now = facts.catalogue.agents[name], services.log.now()
    request = ev.RunRequested(at=now, run="", rules=ev.RULES, catalogue="", agent=name, prompt="", user=user)
    if spec.requires and not unpermitted(user, spec.permission):
        lookups, context = services.toolkit.lookups(name, "agent"), partial(services.context, request, user)
        request = request.model_copy(
            update={"lookups": await services.host.look_up(spec.requires, lookups, {}, context)}
        )
    state = begin(request)
    for event in (request, ev.RunStarted(at=now, fence=(1, 0), catalogue="")):
        evolve(state, event)
        for decision in decide(state, event, facts):
            evolve(state, decision)
    return state


def _offer(state: State, facts: Facts) -> dict[str, Any]:
    spec, agent = facts.catalogue.agents[state.request.agent], state.agents.get(ROOT)
    found: dict[str, Any] = {"name": spec.name, "refused": None, "tools": {}, "delegates": {}, "hidden": []}
    if agent is None or agent.offer is None:
        assert state.ending
        return found | {"refused": state.ending.message}
    return found | {
        "tools": {name: agent.grant.tools[name] for name in agent.offer.tools},
        "delegates": agent.offer.delegates,
        "hidden": [entry._asdict() for entry in hidden_from(state, agent, facts)],
    }


def _show(found: Mapping[str, Any]) -> None:
    graph = f"revision {found['revision']} in {found['store']}" if found["store"] else "none: no store yet"
    fields = [("tenant", [found["tenant"]]), ("holds", found["permissions"] or ["no permission"])]
    block(found["user"], "", [*fields, ("tuples", [graph])])
    for agent in found["agents"]:
        if agent["refused"]:
            block(agent["name"], "", [("refused", [agent["refused"]])])
            continue
        tools = [
            f"{name}, where {' and '.join(constraints(rules))}" if rules else name
            for name, rules in agent["tools"].items()
        ]
        delegates = [
            f"{name}, with {', '.join(passed) or 'no tools'}" for name, passed in agent["delegates"].items()
        ]
        hidden = [
            f"{'agent ' * (item['kind'] == 'agent')}{item['name']}: {item['detail']}"
            for item in agent["hidden"]
        ]
        block(
            agent["name"],
            "",
            [("offered", tools or ["no tools"]), ("delegates", delegates), ("hidden", hidden)],
        )
    say()
    say("Each agent is shown as a run's entry. As a sub-agent it gets this at most.", "dim")
