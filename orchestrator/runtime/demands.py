"""What a run's waiting calls ask of their approvers, in a form that is small enough to keep for every run."""

from typing import NamedTuple

from counterfoil.agents.specs import ApprovalSpec
from counterfoil.orchestrator.core.related import named
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.log.journal import Journal


class Demand(NamedTuple):
    """Some of what one call asks. Whoever doesn't meet it can't answer."""

    tenant: str
    catalogue: str
    permission: str
    relations: tuple[tuple[str, str], ...]
    """Each with its object. Those that the host may know more of are left out."""


class RunDemands(NamedTuple):
    length: int
    """The run's number of events. One that grows may demand something else."""
    requesters: dict[Demand, str | None]
    """With each demand, its requester, if they may not answer it themselves."""


def open_requests(state: State) -> dict[str, CallState]:
    """The calls that wait for an approver, and not for the user's answer."""
    return {id: call for id, call in state.waiting.items() if call.question is None}


def rule_of(journal: Journal, call: CallState) -> ApprovalSpec:
    rule = journal.catalogue.tools[call.tool].approval
    assert rule
    return rule


def demands_of(journal: Journal) -> RunDemands:
    state, found = journal.state, RunDemands(journal.head.seq, {})
    for call in open_requests(state).values():
        rule = rule_of(journal, call)
        needs = [need for need in rule.requires if not need.lookup]
        objects = named(needs, call.arguments or {}, journal.catalogue.limits.max_objects)
        relations = tuple((need.relation, name) for need, names in objects.items() for name in names)
        demand = Demand(state.tenant, state.catalogue, rule.permission, relations)
        if rule.allow_self or state.user is None:
            found.requesters[demand] = None
        else:
            found.requesters.setdefault(demand, state.user.id)
    return found
