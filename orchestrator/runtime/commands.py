"""Approving, revoking and cancelling: what any process with the signing key can do to a run."""

from collections.abc import Awaitable, Callable, Sequence

from counterfoil import store as db
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import ROOT, CallState, State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.services import Services

MAX_REASON_CHARACTERS = 10_000


async def append(journal: Journal, make: Callable[[State], Awaitable[ev.Input | None]]) -> Sequence[ev.Event]:
    """Append what `make` makes of the newest state, and give the decisions."""
    redact = (await journal.log.streams.keys()).redact
    while (draft := await make(journal.state)) is not None:
        revision = await journal.tenant.refresh()
        decisions = journal.feed(storable(draft, redact), journal.now(), revision)
        try:
            await journal.commit()
        except db.Conflict:
            await journal.catch_up()
        else:
            return decisions
    return ()


def checked_reason(reason: str) -> str:
    if not isinstance(reason, str) or len(reason) > MAX_REASON_CHARACTERS:
        raise BadRequest(f"A reason is text of at most {MAX_REASON_CHARACTERS} characters.")
    return reason


def checked_user(by: Principal) -> Principal:
    if not isinstance(by, Principal):
        raise BadRequest('by= takes a Principal, such as Principal("user:ann", permissions={...}).')
    return by


def id_of(by: Principal | None) -> str | None:
    return None if by is None else checked_user(by).id


async def cancel(
    log: Log, run_id: str, by: str | None, reason: str, only_if: Callable[[State], bool] = lambda _: True
) -> Journal:
    async def make(state: State) -> ev.Input | None:
        return (
            None
            if state.ending or not only_if(state)
            else ev.RunCancelled(by=by, reason=checked_reason(reason))
        )

    journal = await Journal.load(log, run_id)
    await append(journal, make)
    return journal


async def revoke(log: Log, run_id: str, grant_id: str | None, by: str | None, reason: str) -> Journal:
    grant = ROOT if grant_id is None else grant_id

    async def make(state: State) -> ev.Input | None:
        agent = state.agents.get(grant)
        if agent is None and grant != ROOT:
            raise NotFound(f"Run {run_id} has no grant {grant}. It has: {', '.join(state.agents) or ROOT}.")
        if state.ending or (agent and agent.ending):
            return None
        return ev.GrantRevoked(grant=grant, by=by, reason=checked_reason(reason))

    journal = await Journal.load(log, run_id)
    await append(journal, make)
    return journal


async def answer(
    log: Log,
    services: Services | None,
    run_id: str,
    call_id: str,
    by: Principal,
    *,
    approved: bool,
    reason: str,
) -> Journal:
    """Without `services` there is no permission source and no lookup: `by` is taken as given."""
    journal = await Journal.load(log, run_id)
    if by.tenant != journal.state.tenant:
        raise Forbidden(f"{by.id} is of tenant {by.tenant!r}, and may answer only that tenant's requests.")

    async def make(state: State) -> ev.Input:
        call = _waiting(state, call_id, journal.now())
        given = await answer_of(services, journal, call, by, approved=approved)
        return given.model_copy(update={"reason": checked_reason(reason)})

    for decision in await append(journal, make):
        if isinstance(decision, ev.ApprovalRefused):
            raise Forbidden(f"{by.id} may not answer this request: {decision.detail}.")
    if (denial := journal.state.calls[call_id].denial) and denial.reason == "approval_expired":
        raise _expired(call_id)
    return journal


def _waiting(state: State, call_id: str, now: float) -> CallState:
    call = state.calls.get(call_id)
    if call is None or call.expires_at is None:
        waiting = ", ".join(state.waiting) or "none"
        raise NotFound(f"Run {state.id} has no approval request {call_id}. Those that wait: {waiting}.")
    if call.phase == "waiting" and call.expires_at > now:
        return call
    if call.phase == "waiting" or (call.denial and call.denial.reason == "approval_expired"):
        raise _expired(call_id)
    if call.answer:
        raise Conflict(f"Request {call_id} was already answered, by {call.answer.by.id}.")
    raise Conflict(f"Request {call_id} no longer waits: {call.denial.detail if call.denial else 'it ended'}")


def _expired(call_id: str) -> Gone:
    return Gone(f"Request {call_id} has expired. The user has to ask again.")


async def answer_of(
    services: Services | None, journal: Journal, call: CallState, by: Principal, *, approved: bool
) -> ev.ApprovalAnswered:
    """The approver has the one permission that matters, if they hold it."""
    approval = journal.catalogue.tools[call.tool].approval
    assert approval
    held = await services.host.held(by, frozenset([approval.permission])) if services else by
    if held is None or not held.has(approval.permission):
        approver = Principal(by.id, tenant=by.tenant)
        return ev.ApprovalAnswered(call=call.id, approved=approved, by=approver, unanswered=held is None)
    lookups = await asking.about_approver(services, journal.catalogue, journal.state, call, held)
    approver = Principal(by.id, [approval.permission], by.tenant)
    return ev.ApprovalAnswered(call=call.id, approved=approved, by=approver, lookups=lookups)
