"""Listing the calls that wait for an approval."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

from counterfoil.agents.specs import ApprovalSpec
from counterfoil.credentials import Principal
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import NOT_ENDED, CallState
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.approvals import passes, yes_from
from counterfoil.orchestrator.operations.relations import only_reading
from counterfoil.orchestrator.operations.search import (
    checked_limit,
    passing_over_damage,
    run_stream,
)
from counterfoil.orchestrator.run import Call, describe_call
from counterfoil.orchestrator.runtime.demands import Demand, RunDemands, demands_of, open_requests, rule_of
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.relations import RelationError
from counterfoil.relations.checker import Checker

Listed = tuple[float, int, str, int]
"""A run as the index has it: its time, cursor, stream and length. One that grows is another."""


class Waiting(NamedTuple):
    call: Call
    rule: ApprovalSpec


async def waiting_calls(
    services: Services, tenant: str | None, by: Principal | None, after: str | None, limit: int | None
) -> list[Waiting]:
    """Oldest run first. `by` keeps those that this user may answer, as a member of each run's tenant."""
    if limit is not None:
        checked_limit(limit)
    found, approver = [], None if by is None else _Approver(services, by)
    async for journal, call in _unexpired_requests(services, tenant, after, approver):
        if approver and not await approver.may_answer(journal, call):
            continue
        found.append(Waiting(describe_call(journal.state, call), rule_of(journal, call)))
        if len(found) == limit:
            break
    return found


async def may_answer(services: Services, journal: Journal, call: CallState, by: Principal) -> bool:
    """Or may have, if it no longer waits. Nobody may, once the run's code asks for no such approval."""
    tool = journal.catalogue.tools.get(call.tool)
    return bool(tool and tool.approval) and await _Approver(services, by).may_answer(journal, call)


class _Demands:
    """Of the runs that this process has read. A run that is not for a user need not be read again."""

    def __init__(self) -> None:
        self._of_run: dict[Listed, set[Demand]] = {}
        self.runs: defaultdict[Demand, dict[Listed, str | None]] = defaultdict(dict)
        """Each with its requester, if they may not answer it themselves."""

    def note(self, run: Listed, demands: RunDemands) -> None:
        *_, length = run
        if demands.length == length:
            self._of_run[run] = set(demands.requesters)
            for demand, requester in demands.requesters.items():
                self.runs[demand][run] = requester

    def adopt(self, listed: frozenset[Listed], read_before: Mapping[str, RunDemands]) -> None:
        for run in listed.difference(self._of_run):
            *_, stream, _ = run
            if demands := read_before.get(stream):
                self.note(run, demands)

    def keep_only(self, listed: frozenset[Listed]) -> None:
        for run in set(self._of_run) - listed:
            for demand in self._of_run.pop(run):
                del self.runs[demand][run]
                if not self.runs[demand]:
                    del self.runs[demand]

    def worth_reading(
        self, listed: frozenset[Listed], user_id: str, unmet: Collection[Demand]
    ) -> set[Listed]:
        found = set(listed.difference(self._of_run))
        for demand in self.runs.keys() - unmet:
            found.update(run for run, requester in self.runs[demand].items() if requester != user_id)
        return found & listed  # another request may have noted a run at another length meanwhile


_DEMANDS: WeakKeyDictionary[Log, defaultdict[str | None, _Demands]] = WeakKeyDictionary()


class _Approver:
    """The host is asked once for a tenant, and again only for a run of older code with its own permission."""

    def __init__(self, services: Services, user: Principal) -> None:
        self._services, self.user = only_reading(services), user
        self._asked: dict[str, frozenset[str]] = {}
        self._answers: dict[str, Principal] = {}
        self._covered: set[tuple[str, str]] = set()
        """The tenants and catalogues whose permissions are among those asked for."""
        self._checkers: dict[str, Checker] = {}

    async def may_answer(self, journal: Journal, call: CallState) -> bool:
        by = await self._in_tenant(journal.state.tenant, journal.state.catalogue)
        return await passes(journal, call, await yes_from(self._services, journal, call, by))

    async def might_meet(self, demand: Demand) -> bool:
        """False only where the judge would refuse. It allows nothing."""
        log, by = self._services.log, await self._in_tenant(demand.tenant, demand.catalogue)
        if not by.has(demand.permission):
            return False
        if demand.tenant not in self._checkers:
            tenant = log.tenant(demand.tenant)
            graph = tenant.graph.at(await tenant.refresh(trusted=False))
            self._checkers[demand.tenant] = graph.checker(by.id, now=moment(log.now()))
        try:
            return all(starmap(self._checkers[demand.tenant].could, demand.relations))
        except RelationError:
            return True

    async def _in_tenant(self, tenant: str, digest: str) -> Principal:
        if (tenant, digest) not in self._covered:
            asked = self._asked.get(tenant, frozenset())
            needed = _approvers_permissions(self._services.log.catalogues[digest])
            if not needed <= asked:
                self._asked[tenant] = wanted = (
                    asked | needed | _approvers_permissions(self._services.catalogue)
                )
                held = await self._services.host.held(
                    Principal(self.user.id, self.user.permissions, tenant), wanted
                )
                self._answers[tenant] = held or Principal(self.user.id, tenant=tenant)
            self._covered.add((tenant, digest))
        return self._answers[tenant]


def _approvers_permissions(catalogue: Catalogue) -> frozenset[str]:
    return frozenset(tool.approval.permission for tool in catalogue.tools.values() if tool.approval)


async def _unexpired_requests(
    services: Services, tenant: str | None, after: str | None, approver: _Approver | None
) -> AsyncIterator[tuple[Journal, CallState]]:
    """Runs are read one at a time, so a page reads only as many as it needs."""
    if after is not None and not (isinstance(after, str) and "/" in after):
        raise BadRequest(f'To page, give the last call that you have as "RUN/CALL", not {after!r:.80}.')
    log = services.log
    last_run, _, last_call = (after or "").partition("/")
    first = await run_stream(log, last_run) if after else None
    demands = _DEMANDS.setdefault(log, defaultdict(_Demands))[tenant]
    for run in await _candidates(services, tenant, demands, approver):
        if first and run < (first.created_at, first.cursor):
            continue
        *_, stream, _ = run
        run_id, journal = stream.removeprefix(RUNS), None
        await asyncio.sleep(0)  # SQLite may answer without letting other tasks run
        with passing_over_damage():
            journal = await Journal.load(log, run_id, trusted=False)
        if journal is None or tenant not in (None, journal.state.tenant):  # the index is not signed
            continue
        # Nobody is asked to approve the calls of a dry fork, since none of them will run.
        requests = {} if journal.state.request.dry else open_requests(journal.state)
        demands.note(run, demands_of(journal))
        call_ids = list(journal.state.calls)
        if run_id == last_run and last_call in call_ids:
            call_ids = call_ids[call_ids.index(last_call) + 1 :]
        for call_id in call_ids:
            call = requests.get(call_id)
            if call and call.waits_at(journal.now()):
                yield journal, call


async def _candidates(
    services: Services, tenant: str | None, demands: _Demands, approver: _Approver | None
) -> list[Listed]:
    """The unfinished runs that have asked for an approval, oldest first."""
    labels = [("had", "approval")] if tenant is None else [("had", "approval"), ("tenant", tenant)]
    listed = await services.log.store.all_in_states(NOT_ENDED, labels)
    demands.keep_only(listed)
    if approver is None:
        return sorted(listed)
    demands.adopt(listed, services.demands)
    unmet = {demand async for demand in paced([*demands.runs]) if not await approver.might_meet(demand)}
    return sorted(demands.worth_reading(listed, approver.user.id, unmet))
