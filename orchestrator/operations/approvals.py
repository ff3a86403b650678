"""Listing the calls that wait for an approval, and answering them."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from counterfoil.agents.specs import ApprovalSpec
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.judge import judge_approver
from counterfoil.orchestrator.core.related import moment, named
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.edits import read_edit
from counterfoil.orchestrator.operations.search import checked_limit, passing_over_damage, run_stream
from counterfoil.orchestrator.run import Call, describe_call
from counterfoil.orchestrator.runtime import asking, commands
from counterfoil.orchestrator.runtime.recovery import UNFINISHED
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.relations import RelationError
from counterfoil.relations.checker import Checker
from counterfoil.store import Head, StreamInfo

IDS_PER_QUERY = 1000


class Waiting(NamedTuple):
    call: Call
    rule: ApprovalSpec


async def answer(
    services: Services,
    run_id: str,
    call_id: str,
    by: Principal,
    *,
    approved: bool,
    reason: str,
    changes: Mapping[str, Any] | None = None,
) -> Journal:
    journal = await Journal.load(services.log, run_id)
    if by.tenant != journal.state.tenant:
        raise Forbidden(f"{by.id} is of tenant {by.tenant!r}, and may answer only that tenant's requests.")

    async def make(state: State) -> ev.Input:
        call = _still_waiting(state, call_id, journal.now())
        held = await services.host.held(by, frozenset([_rule(journal, call).permission]))
        given = await _answer_of(services, journal, call, held or Principal(by.id, tenant=by.tenant))
        details = {
            "approved": approved,
            "reason": commands.checked_reason(reason),
            "unanswered": held is None,
        }
        given = given.model_copy(update=details)
        if changes is None:
            return given
        # No validator or lookup runs for someone who may not answer. Their edit is logged without arguments,
        # so that it is refused even if they gain the right just now.
        edit: ev.Edit | None = ev.Edit(arguments=None)
        if await _passes(journal, call, given):
            edit = await read_edit(services, journal, call, changes, given.by)
        return given.model_copy(update={"edit": edit})

    for decision in await commands.append(journal, make):
        if isinstance(decision, ev.ApprovalRefused):
            raise Forbidden(f"{by.id} may not answer this request: {decision.detail}.")
    if (denial := journal.state.calls[call_id].denial) and denial.reason == "approval_expired":
        raise _expired(call_id)
    return journal


def _still_waiting(state: State, call_id: str, now: float) -> CallState:
    call = state.calls.get(call_id)
    if call is None or call.expires_at is None or call.question is not None:
        waiting = ", ".join(_requests(state)) or "none"
        raise NotFound(f"Run {state.id} has no approval request {call_id}. Those that wait: {waiting}.")
    if call.phase == "waiting" and call.expires_at > now:
        return call
    if call.phase == "waiting" or (call.denial and call.denial.reason == "approval_expired"):
        raise _expired(call_id)
    if call.answer:
        raise Conflict(f"Request {call_id} was already answered, by {call.answer.by.id}.")
    raise Conflict(f"Request {call_id} no longer waits: {call.denial.detail if call.denial else 'it ended'}")


def _requests(state: State) -> dict[str, CallState]:
    """The calls that wait for an approver, and not for the user's answer."""
    return {id: call for id, call in state.waiting.items() if call.question is None}


async def _passes(journal: Journal, call: CallState, given: ev.ApprovalAnswered) -> bool:
    """Whether the judge would take this answer now."""
    graph = journal.tenant.graph.at(await journal.tenant.refresh(trusted=False))
    facts = Facts(journal.catalogue, graph, journal.catalogue)
    state = replace(journal.state, now=journal.now(), rules=TODAY)
    return judge_approver(state, given, _rule(journal, call), facts).refusal is None


def _expired(call_id: str) -> Gone:
    return Gone(f"Request {call_id} has expired. The user has to ask again.")


def _rule(journal: Journal, call: CallState) -> ApprovalSpec:
    rule = journal.catalogue.tools[call.tool].approval
    assert rule
    return rule


async def _answer_of(
    services: Services, journal: Journal, call: CallState, by: Principal
) -> ev.ApprovalAnswered:
    """A yes from `by`. It names only the one permission that matters, if they hold it."""
    permission = _rule(journal, call).permission
    if not by.has(permission):
        return ev.ApprovalAnswered(call=call.id, approved=True, by=Principal(by.id, tenant=by.tenant))
    lookups = await asking.about_approver(services, journal.catalogue, journal.state, call, by)
    approver = Principal(by.id, [permission], by.tenant)
    return ev.ApprovalAnswered(call=call.id, approved=True, by=approver, lookups=lookups)


async def waiting_calls(
    services: Services, tenant: str | None, by: Principal | None, after: str | None, limit: int | None
) -> list[Waiting]:
    """Oldest run first. `by` keeps those that this user may answer, as a member of each run's tenant."""
    if limit is not None:
        checked_limit(limit)
    found, approver = [], None if by is None else _Approver(services, by)
    async for journal, call in _unexpired_requests(services.log, tenant, after, approver):
        if approver and not await approver.may_answer(journal, call):
            continue
        found.append(Waiting(describe_call(journal.state, call), _rule(journal, call)))
        if len(found) == limit:
            break
    return found


async def may_answer(services: Services, journal: Journal, call: CallState, by: Principal) -> bool:
    """Or may have, if it no longer waits. Nobody may, once the run's code asks for no such approval."""
    tool = journal.catalogue.tools.get(call.tool)
    return bool(tool and tool.approval) and await _Approver(services, by).may_answer(journal, call)


class _Demand(NamedTuple):
    """Some of what a waiting call asks of its approver. Keeping it spares reading the run again."""

    tenant: str
    catalogue: str
    permission: str
    excluded: str | None
    """The requester, unless they may answer themselves."""
    relations: tuple[tuple[str, str], ...]
    """Each with its object. Those that the host may know more of are left out."""


def _demand(journal: Journal, call: CallState) -> _Demand:
    state, rule = journal.state, _rule(journal, call)
    needs = [need for need in rule.requires if not need.lookup]
    objects = named(needs, call.arguments or {}, journal.catalogue.limits.max_objects)
    relations = tuple((need.relation, name) for need, names in objects.items() for name in names)
    excluded = state.user.id if state.user and not rule.allow_self else None
    return _Demand(state.tenant, state.catalogue, rule.permission, excluded, relations)


Demands = dict[str, tuple[Head, list[_Demand]]]
"""By a run's stream. They hold for as long as it has that head."""

_DEMANDS: WeakKeyDictionary[Log, dict[str | None, Demands]] = WeakKeyDictionary()


class _Approver:
    """The host is asked once for a tenant, and again only for a run of older code with its own permission."""

    def __init__(self, services: Services, user: Principal) -> None:
        self._services, self._user = services, user
        self._asked: dict[str, frozenset[str]] = {}
        self._answers: dict[str, Principal] = {}
        self._checkers: dict[str, Checker] = {}
        self._meets: dict[_Demand, bool] = {}

    async def may_answer(self, journal: Journal, call: CallState) -> bool:
        by = await self._in_tenant(journal.state.tenant, journal.catalogue)
        return await _passes(journal, call, await _answer_of(self._services, journal, call, by))

    async def might_meet(self, demands: list[_Demand]) -> bool:
        """False only where the judge would refuse every one. It spares reading runs, and allows nothing."""
        for demand in demands:
            if demand.excluded == self._user.id:
                continue
            demand = demand._replace(excluded=None) if demand.excluded else demand
            if demand not in self._meets:
                self._meets[demand] = await self._might_meet(demand)
            if self._meets[demand]:
                return True
        return False

    async def _might_meet(self, demand: _Demand) -> bool:
        log = self._services.log
        by = await self._in_tenant(demand.tenant, log.catalogues[demand.catalogue])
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

    async def _in_tenant(self, tenant: str, catalogue: Catalogue) -> Principal:
        asked, needed = self._asked.get(tenant, frozenset()), _approvers_permissions(catalogue)
        if not needed <= asked:
            self._asked[tenant] = wanted = asked | needed | _approvers_permissions(self._services.catalogue)
            held = await self._services.host.held(
                Principal(self._user.id, self._user.permissions, tenant), wanted
            )
            self._answers[tenant] = held or Principal(self._user.id, tenant=tenant)
        return self._answers[tenant]


def _approvers_permissions(catalogue: Catalogue) -> frozenset[str]:
    return frozenset(tool.approval.permission for tool in catalogue.tools.values() if tool.approval)


async def _unexpired_requests(
    log: Log, tenant: str | None, after: str | None, approver: _Approver | None
) -> AsyncIterator[tuple[Journal, CallState]]:
    """Runs are read one at a time, so a page reads only as many as it needs."""
    if after is not None and not (isinstance(after, str) and "/" in after):
        raise BadRequest(f'To page, give the last call that you have as "RUN/CALL", not {after!r:.80}.')
    last_run, _, last_call = (after or "").partition("/")
    candidates = await _candidates(log, tenant, await run_stream(log, last_run) if after else None)
    known = _DEMANDS.setdefault(log, {}).setdefault(tenant, {})
    if after is None:
        for stream in known.keys() - {info.name for info in candidates}:
            del known[stream]
    async for info in paced(candidates):
        head, demands = known.get(info.name, (None, []))
        if approver and head == info.head and not await approver.might_meet(demands):
            continue
        run_id, journal = info.name.removeprefix(RUNS), None
        with passing_over_damage():
            journal = await Journal.load(log, run_id, trusted=False)
        if journal is None or tenant not in (None, journal.state.tenant):  # the index is not signed
            continue
        requests = {} if journal.state.request.dry else _requests(journal.state)  # a rehearsal asks nobody
        known[info.name] = journal.head, [_demand(journal, call) for call in requests.values()]
        call_ids = list(journal.state.calls)
        if run_id == last_run and last_call in call_ids:
            call_ids = call_ids[call_ids.index(last_call) + 1 :]
        for call_id in call_ids:
            call = requests.get(call_id)
            if call and (call.expires_at or 0) > journal.now():
                yield journal, call


async def _candidates(log: Log, tenant: str | None, first: StreamInfo | None) -> list[StreamInfo]:
    """From the index alone: the unfinished runs that have asked for an approval, oldest first."""
    labels = [("had", "approval")] if tenant is None else [("had", "approval"), ("tenant", tenant)]
    since, before, newest_first = first.created_at if first else None, None, []
    while page := await log.store.streams(
        RUNS, labels=labels, states=(*UNFINISHED, "open"), since=since, before=before, limit=IDS_PER_QUERY
    ):
        for info in page:
            if first is None or (info.created_at, info.cursor) >= (first.created_at, first.cursor):
                newest_first.append(info)
        before = page[-1].cursor
    return newest_first[::-1]
