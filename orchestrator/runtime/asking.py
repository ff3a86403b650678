"""What the host is asked about a request, a call or an approver. Its answers go into the core's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from counterfoil.agents.specs import DELEGATE, AgentSpec, RelatedSpec, ToolSpec
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core import checks, known
from counterfoil.orchestrator.core.checks import TRIAL_PERMISSION, Case
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.log.journal import run_before
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.relations import Graph

Fields = dict[str, Any]
"""Of an input."""
_NO_GRAPH = Graph().at()


async def about_request(services: Services, request: ev.RunRequested) -> ev.RunRequested:
    """The request with the user's permissions, and with the lookups that its entry agent needs."""
    if request.user and request.sourced:
        wanted = services.catalogue.permissions(request.agent)
        if request.trial:
            wanted |= {TRIAL_PERMISSION}
        held = await services.host.held(request.user, wanted)
        request = request.model_copy(update={"user": held} if held else {"unanswered": True})
    entry = services.catalogue.agents[request.agent]
    if entry.requires and may_use(request.user, entry):
        lookups = await _look_up(services, request, request.user, "agent", entry.name, entry.requires, {})
        request = request.model_copy(update={"lookups": lookups})
    return request


def may_use(user: Principal | None, agent: AgentSpec) -> bool:
    """Whether the agent's own code may run for this user, before the core has judged the request."""
    if not agent.permission and not agent.requires:
        return True
    return user is not None and (not agent.permission or user.has(agent.permission))


async def about_call(
    services: Services, catalogue: Catalogue, state: State, call: CallState, arguments: Mapping[str, Any]
) -> Fields:
    """It stops asking as soon as the call is sure to be denied."""
    has_past = state.request.after or state.request.fork
    if not (services.checks_ask_host or has_past):
        return {}
    target = _target(catalogue, call, arguments)
    chain = [catalogue.agents[name] for name in dict.fromkeys(agent.name for agent in call.agent.lineage())]
    needed = [spec.permission for spec in (*chain, target) if spec]
    if state.request.trial:
        needed.append(TRIAL_PERMISSION)
    if doubt := await _confirm(services, state, needed):
        return doubt
    fields: Fields = {}
    if any(checks.agent_permission(state, agent) for agent in chain):
        return fields
    user = current_user(state, catalogue)
    look_up = partial(_look_up, services, state.request, user)
    for agent in chain:
        if _has_lookup(state, agent):
            found = await look_up("agent", agent.name, agent.requires, {})
            fields.setdefault("agent_lookups", {})[agent.name] = found
    if isinstance(target, ToolSpec):
        if _has_lookup(state, target) and _passes_without_graph(state, catalogue, call, arguments):
            fields["lookups"] = await look_up("tool", target.name, target.requires, arguments)
        if has_past and target.approval and target.approval.known and not call.approved:
            fields["earlier_targets"] = await _search_session(services.log, catalogue, state, call, arguments)
    elif target and not checks.agent_permission(state, target):
        if _has_lookup(state, target):
            fields["lookups"] = await look_up("agent", target.name, target.requires, {})
        if target.instructions is None and not call.outside:
            instruct = partial(services.instruct, target.name, services.context(state.request, user))
            fields["instructions"] = await services.host.ask(f"The instructions of {target.name}", instruct)
            fields["unanswered"] = fields["instructions"] is None
    return fields


def current_user(state: State, catalogue: Catalogue) -> Principal | None:
    """The user as user code should see them: once a permission is withheld, `*:*:*` is no longer true."""
    user = state.user
    if user and state.withheld and EVERYTHING in user.permissions:
        return Principal(user.id, catalogue.permissions(state.request.agent) - state.withheld, user.tenant)
    return user


def _target(
    catalogue: Catalogue, call: CallState, arguments: Mapping[str, Any]
) -> ToolSpec | AgentSpec | None:
    if call.tool != DELEGATE:
        return catalogue.tools.get(call.tool)
    offer, name = call.agent.offer, arguments["agent"]
    return catalogue.agents.get(name) if offer and name in offer.delegates else None


async def _confirm(services: Services, state: State, permissions: Sequence[str | None]) -> Fields:
    """Ask again about permissions that the user had when the run began. Empty if they all still hold."""
    user = state.request.user  # what `state.user` has lost may be unsaved, and come back in a conflict
    if user is None or not services.host.has_source:
        return {}
    wanted = frozenset(name for name in permissions if name and user.has(name))
    held = await services.host.held(user, wanted)
    if held is None:
        return {"unanswered": True}
    withheld = sorted(wanted - held.permissions)
    return {"withheld": tuple(withheld)} if withheld else {}


def _has_lookup(state: State, spec: ToolSpec | AgentSpec) -> bool:
    return not state.request.trial and any(need.lookup for need in spec.requires)


def _passes_without_graph(
    state: State, catalogue: Catalogue, call: CallState, arguments: Mapping[str, Any]
) -> bool:
    """No lookup runs on arguments that the user's permissions or the agent's grant would refuse."""
    facts = Facts(catalogue, _NO_GRAPH, catalogue)
    case = Case(state, facts, call.agent, call.tool, replace(call, arguments=arguments))
    return not (
        checks.permission_held(case)
        or checks.tool_granted(case)
        or checks.within_constraints(case)
        or checks.within_budgets(case)
    )


async def _search_session(
    log: Log, catalogue: Catalogue, state: State, call: CallState, arguments: Mapping[str, Any]
) -> tuple[ev.Target, ...]:
    """What the session's earlier runs know of the targets that this run doesn't."""
    wanted = known.aimed_at(catalogue.tools[call.tool], call, arguments)
    if len(wanted) > catalogue.limits.max_objects:
        return ()
    here = known.sources(state, catalogue)
    unknown = {target: need for target, need in wanted if not here.vouching(target, need)}
    found = {target: target for target in unknown}
    request, last_event = state.request, state.seq
    while unknown and (before := await run_before(log, request, last_event, trusted=True)):
        journal, last_event = before
        # A result from after a fork's start would be found first, and hide a prompt that counts.
        results = [result for result in journal.state.results if result[0] <= last_event]
        earlier = replace(journal.state, results=results)
        there = known.sources(earlier, catalogue)
        for number, (target, need) in enumerate(list(unknown.items())):
            seen = there.vouching(target, need)
            if not seen and number < known.MOST_TRACED:
                seen = there.first_appearance(target)
            if seen and (seen.event or 0) <= last_event:
                found[target] = seen.model_copy(update={"run": earlier.id})
                if seen.known:
                    del unknown[target]
        request = earlier.request
    return tuple(found.values())


async def about_approver(
    services: Services,
    catalogue: Catalogue,
    state: State,
    call: CallState,
    by: Principal | None,
    edited: Mapping[str, Any] | None = None,
) -> ev.Lookups:
    """The host's tuples on an approver, if today's code asks for the same relations as the run's."""
    approval = catalogue.tools[call.tool].approval
    today = services.catalogue.tools.get(call.tool)
    if not (approval and today and today.approval and today.approval.requires == approval.requires):
        return {}
    arguments = (call.arguments or {}) if edited is None else edited
    return await _look_up(services, state.request, by, "approval", call.tool, approval.requires, arguments)


async def _look_up(
    services: Services,
    request: ev.RunRequested,
    user: Principal | None,
    part: Literal["tool", "approval", "agent"],
    name: str,
    needs: Sequence[RelatedSpec],
    arguments: Mapping[str, Any],
) -> ev.Lookups:
    context = partial(services.context, request, user)
    return await services.host.look_up(needs, services.toolkit.lookups(name, part), arguments, context)
