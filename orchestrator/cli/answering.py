"""Approval requests from the shell, under the same rules as in Python."""

import shlex
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from counterfoil.credentials import Principal
from counterfoil.orchestrator.cli.operating import application, count, keyless_log, line, say
from counterfoil.orchestrator.cli.output import print_json, signature, when
from counterfoil.orchestrator.cli.sources import find_run, open_log
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import BadRequest, Forbidden
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime import commands, recovery
from counterfoil.orchestrator.runtime.services import Services


class Approver(NamedTuple):
    id: str | None
    permissions: list[str]
    tenant: str | None

    def principal(self, state: State, services: Services | None) -> Principal:
        assert self.id is not None
        if self.permissions and services and services.host.source:
            raise BadRequest(
                "This application's permission source says what users hold. Leave --permission out."
            )
        return Principal(self.id, self.permissions, state.tenant if self.tenant is None else self.tenant)


async def inbox(by: Approver, name: str | None, db: str | None, keys: Path | None, *, json: bool) -> None:
    if by.permissions and by.id is None:
        raise BadRequest("--permission says what the user in --by holds. Give that too.")
    found = []
    async with AsyncExitStack() as stack:
        services = None
        if name and by.id is not None:
            services = await application(name, db, keys, write=False)._setup.services(stack)
        log = services.log if services else await stack.enter_async_context(keyless_log(name, db))
        tenant = [] if by.tenant is None else [("tenant", by.tenant)]
        async for journal in recovery.unfinished(log, [*tenant, ("had", "approval")]):
            for call in journal.state.waiting.values():
                if (call.expires_at or 0) > journal.now() and (
                    by.id is None
                    or await commands.may_answer(
                        services, journal, call, by.principal(journal.state, services)
                    )
                ):
                    found.append(_request(journal, call))
    if json:
        print_json(found)
        return
    for request in found:
        say(f"{request['run']} {request['call']}", "bold")
        say(line(f"  {signature(request['tool'], request['arguments'])}"))
        say(line(f"  by {request['agent']} for {request['user'] or 'no user'}, tenant {request['tenant']}"))
        say(line(f"  needs {' and '.join([request['permission'], *request['relations']])}"))
        say(f"  expires {when(request['expires_at'])}\n")
    say(f"{count(len(found), 'call')} waiting{'' if by.id is None else f' for {line(by.id)}'}.")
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


async def answer(
    by: Approver,
    run: str,
    call_id: str,
    reason: str,
    name: str | None,
    db: str | None,
    keys: Path | None,
    *,
    approved: bool,
) -> None:
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(application(name, db, keys, write=True)) if name else None
        services = app._owner.services if app else None
        log = services.log if services else await stack.enter_async_context(open_log(db, keys, write=True))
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
            await app._told(journal)
    call = journal.state.calls[call_id]
    say(line(f"{'Approved' if approved else 'Rejected'} {signature(call.tool, call.arguments or {})}."))
    say_status(journal.state, name)


def say_status(state: State, app: str | None) -> None:
    say(f"Run {state.id} is {state.status}.")
    if state.status == "queued":
        say(f"To carry it on: counterfoil resume {state.id} --app {shlex.quote(app or 'MODULE:NAME')}", "dim")
