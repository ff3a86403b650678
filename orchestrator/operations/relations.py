"""An operator's work on a tenant's graph. Unlike `app.relations`, it refuses a tenant with no model yet."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from counterfoil.credentials.principal import checked_tenant
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RELATIONS
from counterfoil.orchestrator.runtime.relations import Tenants
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.relations.changes import Change
from counterfoil.relations.listing import Listing
from counterfoil.relations.planning import Planner
from counterfoil.relations.snapshot import Params, Snapshot
from counterfoil.relations.sources import ModelSource
from counterfoil.relations.tuples import Triple


async def change_graph(
    log: Log,
    name: str,
    plan: Callable[[Planner, datetime], Change],
    *,
    configured: ModelSource | None,
    brings_model: bool,
) -> tuple[Change, int]:
    """Gives what was written, and its revision. `configured` is the application's `relation_model`."""
    tenant, now = await Tenants(log, configured).use(name), log.now()
    if not await tenant.refresh() and not brings_model:
        raise await _no_model(log, name)
    planned = Change()

    def plan_and_remember(graph: Planner) -> Change:
        nonlocal planned
        planned = plan(graph, moment(now))
        return planned

    revision = await tenant.change(plan_and_remember, now)
    return planned, revision


def only_reading(services: Services) -> Services:
    """With the application's model, a lookup's first question would write that model to the store."""
    return replace(services, tenants=Tenants(services.log))


async def graph_at(log: Log, name: str, at: int | datetime | None) -> tuple[Snapshot, datetime]:
    """The graph at a revision or a time, and the time by which its loans and conditions are judged."""
    tenant, now = log.tenant(checked_tenant(name)), moment(log.now())
    if at is None:
        await tenant.refresh(trusted=False)
    graph = tenant.graph.folded.graph if at is None else await tenant.past(trusted=False)
    if not graph.revision:
        raise await _no_model(log, name)
    if isinstance(at, datetime):
        return graph.at(graph.revision_at(at)), at
    return graph.at(at), graph.time_of(at) if at else now


def reach(graph: Snapshot, question: Triple, params: Params, now: datetime, limit: int | None) -> Listing:
    subject, relation, object = question
    if not (isinstance(subject, str) and isinstance(object, str)) or (":" in subject) == (":" in object):
        raise BadRequest(
            "Give a name at one end and a type at the other: user:ann and order, or user and order:7."
        )
    if ":" in subject:
        return graph.list_objects(subject, relation, object, params=params, now=now, limit=limit)
    return graph.list_users(object, relation, subject, params=params, now=now, limit=limit)


async def _no_model(log: Log, name: str) -> NotFound:
    others = [info.name.removeprefix(RELATIONS) for info in await log.store.streams(RELATIONS, limit=10)]
    hint = f", or give --tenant, such as {', '.join(others)}" if others else ""
    return NotFound(f"Tenant {name!r} has no relation model in {log.store.location}. Load one{hint}.")
