"""The relation graph, as applications and tools use it."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING

from counterfoil.agents.errors import DefinitionError
from counterfoil.credentials.principal import checked_tenant
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.log.large_changes import TUPLES_PER_PIECE
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.tenant import Tenant
from counterfoil.relations import Decision
from counterfoil.relations.changes import Change
from counterfoil.relations.errors import InvalidRequest, quoted
from counterfoil.relations.listing import Listing
from counterfoil.relations.planning import Planner
from counterfoil.relations.reading import TupleFilter, candidates, plan_replacement
from counterfoil.relations.snapshot import Params, Snapshot
from counterfoil.relations.sources import ModelLike, ModelSource
from counterfoil.relations.tuples import RelationTuple, TupleLike

if TYPE_CHECKING:
    import networkx as nx


def check_requirements(catalogue: Catalogue, graph: Snapshot) -> None:
    for need, asker in catalogue.requirements.items():
        kind = need.object.partition(":")[0]
        if not graph.defines(kind, need.relation):
            raise DefinitionError(
                f"{asker} requires {need.relation!r} on {kind!r}, which the relation model lacks. "
                "Define it in relation_model=, or correct the Related(...)"
            )


class Tenants:
    """Gives each tenant the application's model on first use, and when that model has changed."""

    def __init__(self, log: Log, model: ModelSource | None = None) -> None:
        self.log, self.model = log, model
        self._configured: set[str] = set()

    async def use(self, name: str) -> Tenant:
        tenant, model = self.log.tenant(name), self.model
        await tenant.open()
        if model is not None and name not in self._configured:
            now = self.log.now()

            def plan(graph: Planner) -> Change | None:
                return None if tenant.configured == model else graph.plan(model=model, now=moment(now))

            await tenant.change(plan, now, configured=True)
            self._configured.add(name)
        return tenant


async def _batches(tuples: Iterable[TupleLike], pacer: Pacer) -> list[tuple[TupleLike, ...]]:
    batches, remaining = [], iter(tuples)
    while batch := tuple(islice(remaining, TUPLES_PER_PIECE)):
        batches.append(batch)
        await pacer.pause()
    return batches


class Relations:
    """One tenant's graph. A write is durable and sealed when it returns, and gives the new revision."""

    def __init__(self, tenants: Tenants, tenant: str) -> None:
        self._tenants, self._name = tenants, tenant

    async def _change(self, plan: Callable[[Planner, datetime], Change]) -> int:
        tenant, now = await self._tenants.use(self._name), self._tenants.log.now()
        return await tenant.change(lambda graph: plan(graph, moment(now)), now)

    async def _at(self, revision: int | None) -> Snapshot:
        tenant = await self._tenants.use(self._name)
        newest = await tenant.refresh()
        is_past = isinstance(revision, int) and 0 <= revision < newest
        return (await tenant.past() if is_past else tenant.graph).at(revision)

    def _now(self, now: datetime | None) -> datetime:
        return now or moment(self._tenants.log.now())

    async def set_model(self, model: ModelLike) -> int:
        return await self._change(lambda graph, now: graph.plan(model=model, now=now))

    async def write(self, tuples: Iterable[TupleLike], delete: Iterable[TupleLike] = ()) -> int:
        """All or nothing."""
        pacer = self._tenants.log.tenant(self._name).pacer()
        written, deleted = await _batches(tuples, pacer), await _batches(delete, pacer)
        tenant, now = await self._tenants.use(self._name), self._tenants.log.now()
        revision = await tenant.change_in_pieces(
            lambda graph: graph.plan_in_pieces(written, deleted, moment(now)), now
        )
        for batches in written, deleted:
            while batches:  # freeing a million tuples at once would stall the loop
                batches.pop()
                await pacer.pause()
        return revision

    async def delete(self, tuples: Iterable[TupleLike]) -> int:
        return await self.write((), tuples)

    async def replace(self, object: str, tuples: Iterable[TupleLike], *, relation: str | None = None) -> int:
        """Make these the object's only tuples, or its only ones of one relation, in one revision."""
        old = TupleFilter(relation=relation, object=object)
        new = await _batches(tuples, self._tenants.log.tenant(self._name).pacer())
        tenant, now = await self._tenants.use(self._name), self._tenants.log.now()
        return await tenant.change_in_pieces(
            lambda graph: plan_replacement(graph, old, new, moment(now)), now
        )

    async def read(
        self,
        subject: str | None = None,
        relation: str | None = None,
        object: str | None = None,
        *,
        after: TupleLike | None = None,
        limit: int = 100,
    ) -> list[RelationTuple]:
        """The written tuples that match all that is given. `after` is the last one of the page before."""
        if type(limit) is not int or limit < 1:
            raise InvalidRequest(f"limit must be a whole number from 1, not {quoted(limit)}")
        wanted, tenant = TupleFilter(subject, relation, object), await self._tenants.use(self._name)
        await tenant.refresh()
        found, pacer = [], tenant.pacer()
        for item in candidates(tenant.graph.folded.graph, wanted, after):
            if wanted.matches(item):
                found.append(item)
            if len(found) == limit:
                break
            await pacer.pause()
        return found

    async def lend(
        self,
        lender: str,
        borrower: str,
        relation: str,
        object: str,
        *,
        expires: datetime | timedelta,
        depth: int = 0,
        extra_tuples: Iterable[TupleLike] = (),
    ) -> int:
        """`extra_tuples` show that the lender holds the relation, where only a lookup would know."""
        extra = list(extra_tuples)

        def plan(graph: Planner, now: datetime) -> Change:
            until = now + expires if isinstance(expires, timedelta) else expires
            return graph.plan_lend(
                lender, borrower, relation, object, expires=until, depth=depth, now=now, extra_tuples=extra
            )

        return await self._change(plan)

    async def withdraw(self, lender: str, borrower: str, relation: str, object: str) -> int:
        """End a loan, and those that were passed on from it."""
        return await self._change(
            lambda graph, now: graph.plan_withdraw(lender, borrower, relation, object, now=now)
        )

    async def check(
        self,
        subject: str,
        relation: str,
        object: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
    ) -> Decision:
        graph = await self._at(revision)
        return graph.check(
            subject, relation, object, params=params, extra_tuples=extra_tuples, now=self._now(now)
        )

    async def list_objects(
        self,
        subject: str,
        relation: str,
        type: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        return (await self._at(revision)).list_objects(
            subject, relation, type, params=params, extra_tuples=extra_tuples, now=self._now(now), limit=limit
        )

    async def list_users(
        self,
        object: str,
        relation: str,
        filter: str,
        *,
        params: Params = None,
        extra_tuples: Iterable[TupleLike] = (),
        revision: int | None = None,
        now: datetime | None = None,
        limit: int | None = None,
    ) -> Listing:
        return (await self._at(revision)).list_users(
            object,
            relation,
            filter,
            params=params,
            extra_tuples=extra_tuples,
            now=self._now(now),
            limit=limit,
        )

    async def neighbourhood(
        self, name: str, *, radius: int = 2, revision: int | None = None, limit: int = 1000
    ) -> "nx.MultiDiGraph[str]":
        return (await self._at(revision)).neighbourhood(name, radius=radius, limit=limit)


class AllRelations(Relations):
    """The default tenant's graph, and the way to the others'. A tool gets only its own tenant's."""

    def tenant(self, name: str) -> Relations:
        return Relations(self._tenants, checked_tenant(name))
