"""Answering a call that waits for an approval."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.judge import judge_approver
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.operations.edits import read_edit
from counterfoil.orchestrator.runtime import asking, commands
from counterfoil.orchestrator.runtime.demands import open_requests, rule_of
from counterfoil.orchestrator.runtime.services import Services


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
        held = await services.host.held(by, frozenset([rule_of(journal, call).permission]))
        given = await yes_from(services, journal, call, held or Principal(by.id, tenant=by.tenant))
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
        if await passes(journal, call, given):
            edit = await read_edit(services, journal, call, changes, given.by)
        return given.model_copy(update={"edit": edit})

    for decision in await commands.append(journal, make):
        if isinstance(decision, ev.ApprovalRefused):
            raise Forbidden(f"{by.id} may not answer this request: {decision.detail}.")
    # The request, or the grant of the agent that made it, may have been found expired by this very append.
    if (denial := journal.state.calls[call_id].denial) and denial.reason in ("approval_expired", "expired"):
        raise _expired(call_id)
    return journal


def _still_waiting(state: State, call_id: str, now: float) -> CallState:
    call = state.calls.get(call_id)
    if call is None or not asked_for_approval(call):
        waiting = ", ".join(open_requests(state)) or "none"
        raise NotFound(f"Run {state.id} has no approval request {call_id}. Those that wait: {waiting}.")
    if call.waits_at(now):
        return call
    if call.phase == "waiting" or (call.denial and call.denial.reason == "approval_expired"):
        raise _expired(call_id)
    if call.answer:
        raise Conflict(f"Request {call_id} was already answered, by {call.answer.by.id}.")
    raise Conflict(f"Request {call_id} no longer waits: {call.denial.detail if call.denial else 'it ended'}")


def asked_for_approval(call: CallState) -> bool:
    """Now or earlier. A question to the user has a deadline too, and is no such request."""
    return call.expires_at is not None and call.question is None


async def passes(journal: Journal, call: CallState, given: ev.ApprovalAnswered) -> bool:
    """Whether the judge would take this answer now."""
    graph = journal.tenant.graph.at(await journal.tenant.refresh(trusted=False))
    facts = Facts(journal.catalogue, graph, journal.catalogue)
    state = replace(journal.state, now=journal.now(), rules=TODAY)
    return judge_approver(state, given, rule_of(journal, call), facts).refusal is None


def _expired(call_id: str) -> Gone:
    return Gone(f"Request {call_id} has expired. The user has to ask again.")


async def yes_from(
    services: Services, journal: Journal, call: CallState, by: Principal
) -> ev.ApprovalAnswered:
    """A yes from `by`. It names only the one permission that matters, if they hold it."""
    permission = rule_of(journal, call).permission
    if not by.has(permission):
        return ev.ApprovalAnswered(call=call.id, approved=True, by=Principal(by.id, tenant=by.tenant))
    lookups = await asking.about_approver(services, journal.catalogue, journal.state, call, by)
    approver = Principal(by.id, [permission], by.tenant)
    return ev.ApprovalAnswered(call=call.id, approved=True, by=approver, lookups=lookups)
