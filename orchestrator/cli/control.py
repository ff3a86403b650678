"""Answering, stopping and resuming runs from the shell, under the same rules as in Python."""

import shlex
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from counterfoil.credentials import Principal
from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import print_json, say, when
from counterfoil.orchestrator.cli.sources import application, checking_keys, find_run, log_of, open_log
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import BadRequest, Forbidden
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.operations.words import compact, count, signature
from counterfoil.orchestrator.run import Run, describe
from counterfoil.orchestrator.runtime import commands, recovery
from counterfoil.orchestrator.runtime.services import Services


class Approver(NamedTuple):
    id: str
    permissions: list[str]
    tenant: str | None

    def principal(self, state: State, services: Services | None) -> Principal:
        if self.permissions and services and services.host.source:
            raise BadRequest(
                "This application's permission source says what users hold. Leave --permission out."
            )
        return Principal(self.id, self.permissions, state.tenant if self.tenant is None else self.tenant)


async def approvals(place: Place, by: Approver | None, tenant: str | None, *, json: bool) -> None:
    found = []
    async with AsyncExitStack() as stack:
        setup = application(place)._setup if place.app else None
        log = await stack.enter_async_context(log_of(setup) if setup else open_log(place))
        keys = await checking_keys(log)
        services = await replace(setup, keys=keys).services(stack) if setup and by else None
        log = services.log if services else Log(log.store, keys, log.now)
        labels = [] if tenant is None else [("tenant", tenant)]
        async for journal in recovery.unfinished(log, [*labels, ("had", "approval")]):
            approver = by and by.principal(journal.state, services)
            for call in journal.state.waiting.values():
                if (call.expires_at or 0) > journal.now() and (
                    approver is None or await commands.may_answer(services, journal, call, approver)
                ):
                    found.append(_request(journal, call))
    if json:
        print_json(found)
        return
    for request in found:
        say(f"{request['run']} {request['call']}", "bold")
        say(f"  {signature(request['tool'], request['arguments'])}")
        say(f"  by {request['agent']} for {request['user'] or 'no user'}, tenant {request['tenant']}")
        say(f"  needs {' and '.join([request['permission'], *request['relations']])}")
        say(f"  expires {when(request['expires_at'])}")
        say()
    say(f"{count(len(found), 'call')} waiting{f' for {by.id}' if by else ''}.")
    if found:
        say("Answer with: counterfoil approve|reject RUN CALL --by USER --permission NAME", "dim")


def _request(journal: Journal, call: CallState) -> dict[str, Any]:
    state, rule = journal.state, journal.catalogue.tools[call.tool].approval
    assert rule
    return {
        "run": state.id,
        "call": call.id,
        "tenant": state.tenant,
        "user": state.request.user and state.request.user.id,
        "agent": call.agent.name,
        "tool": call.tool,
        "arguments": call.arguments or {},
        "permission": rule.permission,
        "relations": [f"{need.relation} of {need.object}" for need in rule.requires],
        "expires_at": moment(call.expires_at or 0),
    }


async def answer(place: Place, run: str, call_id: str, by: Approver, reason: str, *, approved: bool) -> None:
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(application(place, write=True)) if place.app else None
        services = app._owner.services if app else None
        log = services.log if services else await stack.enter_async_context(open_log(place, write=True))
        journal = await Journal.load(log, await find_run(log, run))
        run_id, approver = journal.state.id, by.principal(journal.state, services)
        try:
            journal = await commands.answer(
                log, services, run_id, call_id, approver, approved=approved, reason=reason
            )
        except Forbidden as error:
            if not app:
                error.add_note("Without --app, only --permission and the log's own tuples count.")
            raise
        if app:
            await app._owner.notify(journal)
    call = journal.state.calls[call_id]
    say(f"{'Approved' if approved else 'Rejected'} {signature(call.tool, call.arguments or {})}.")
    _say_status(journal.state, place.app)


async def revoke(place: Place, run: str, grant: str, by: str | None, reason: str) -> None:
    async with open_log(place, write=True) as log:
        state = (await commands.revoke(log, await find_run(log, run), grant, _user(by), reason)).state
    if (agent := state.agents.get(grant)) and agent.ending:
        outcome = "is revoked" if agent.ending.reason == "revoked" else "had already ended"
        say(f"Grant {grant} of {agent.name} {outcome}.")
    _say_status(state, place.app)


async def cancel(place: Place, run: str, by: str | None, reason: str) -> None:
    async with open_log(place, write=True) as log:
        journal = await commands.cancel(log, await find_run(log, run), _user(by), reason)
    ended = describe(journal.state, (), {})
    say(f"Run {ended.id} {'is' if ended.status == 'cancelled' else 'had already'} {ended.status}.")
    _say_unknown(ended)


async def resume(place: Place, run: str | None) -> bool:
    """Without `run`, all that can move. Gives whether none failed."""
    async with application(place, write=True, itself=True) as app:
        runs = await app.recover() if run is None else [await app.resume(await find_run(app._owner.log, run))]
    for moved in runs:
        elsewhere = ", driven by another process" if moved.status in ("queued", "running") else ""
        say(f"Run {moved.id}: {moved.status}{elsewhere}", "bold")
        if (outcome := moved.error or moved.output) is not None:
            say(f"  {outcome if isinstance(outcome, str) else compact(outcome)}")
        for call in moved.pending:
            say(f"  {call.id} waits for an approval: {signature(call.tool, call.arguments)}")
        _say_unknown(moved)
    if not runs:
        say("No run is waiting for a driver.")
    return all(moved.status != "failed" for moved in runs)


def _user(by: str | None) -> str | None:
    return None if by is None else Principal(by).id


def _say_status(state: State, app: str | None) -> None:
    say(f"Run {state.id} is {state.status}.")
    if state.status == "queued":
        say(f"To carry it on: counterfoil resume {state.id} --app {shlex.quote(app or 'MODULE:NAME')}", "dim")


def _say_unknown(run: Run) -> None:
    for call in run.unknown:
        say(f"  Outcome unknown, so check it: {call.id} {signature(call.tool, call.arguments)}", "yellow")
