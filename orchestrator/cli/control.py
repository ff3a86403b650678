"""`counterfoil approvals`, `approve`, `reject`, `revoke`, `cancel` and `resume`."""

from __future__ import annotations

import shlex
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import (
    APP,
    App,
    Db,
    Json,
    KeyFile,
    Permissions,
    Place,
    RunId,
    Tenant,
    command,
)
from counterfoil.orchestrator.cli.output import print_json, say, when
from counterfoil.orchestrator.cli.sources import application, check_permission_flags, find_run, without_agents
from counterfoil.orchestrator.errors import Forbidden
from counterfoil.orchestrator.operations.words import as_text, compact, count, signature

if TYPE_CHECKING:
    from counterfoil.credentials import Principal
    from counterfoil.orchestrator import Orchestrator, Run
    from counterfoil.orchestrator.operations.inbox import Waiting

commands = typer.Typer()

CallId = Annotated[str, Argument(metavar="CALL", help="The waiting call, as `approvals` lists it.")]
Grant = Annotated[str, Argument(metavar="[GRANT]", help="As `show` lists it, such as g2. The root is g1.")]
Approver = Annotated[str, Option(metavar="USER", help="Who answers. The signing key vouches for it.")]
By = Annotated[str | None, Option(metavar="USER", help="Who does this. Recorded, not checked.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why. Recorded, and the model is told a rejection's.")]
Changes = Annotated[str | None, Option(metavar="JSON", help='Those to change, such as {"amount": 250}.')]
After = Annotated[str | None, Option(metavar="RUN/CALL", help="The next page: those after this call.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="The most to list. By default all.")]


@commands.command()
@command
async def approvals(
    by: Annotated[str | None, Option(metavar="USER", help="Only those that this user may answer.")] = None,
    permissions: Permissions = None,
    tenant: Tenant = None,
    after: After = None,
    limit: Limit = None,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
    json: Json = False,
) -> None:
    """List the calls that wait for an approval."""
    from counterfoil.orchestrator.app import dispatcher_of
    from counterfoil.orchestrator.operations.inbox import waiting_calls

    if permissions and by is None:
        raise typer.BadParameter("--permission says what the user in --by holds. Give that too.")
    place = Place(db, keys, app)
    async with without_agents(place) if by is None else application(place) as opened:
        approver = None if by is None else _approver(opened, by, permissions, "default")
        services = dispatcher_of(opened).services
        found = await waiting_calls(services, tenant, approver, after, limit and limit + 1)
    page = [_request_json(waiting) for waiting in found[:limit]]
    if json:
        print_json(page)
        return
    for request in page:
        say(f"{request['run']} {request['call']}", "bold")
        say(f"  {signature(request['tool'], request['arguments'])}")
        say(f"  by {request['agent']} for {request['user'] or 'no user'}, tenant {request['tenant']}")
        say(f"  needs {' and '.join([request['permission'], *request['relations']])}")
        say(f"  expires {when(request['expires_at'])}")
        say()
    say(f"{count(len(page), 'call')} waiting{f' for {by}' if by else ''}.")
    if page:
        say("Answer with: counterfoil approve|reject RUN CALL --by USER --permission NAME", "dim")
    if len(found) > len(page):
        say(f"More: add --after {page[-1]['run']}/{page[-1]['call']}", "dim", stderr=True)


def _request_json(waiting: Waiting) -> dict[str, Any]:
    call, rule = waiting
    return {
        "run": call.run_id,
        "call": call.id,
        "tenant": call.user.tenant if call.user else "default",
        "user": call.user and call.user.id,
        "agent": call.agent,
        "tool": call.tool,
        "arguments": call.arguments,
        "permission": rule.permission,
        "relations": [str(need) for need in rule.requires],
        "expires_at": call.expires_at,
    }


def _approver(app: Orchestrator, user: str, permissions: list[str] | None, tenant: str) -> Principal:
    from counterfoil.credentials import Principal

    check_permission_flags(app, permissions)
    return Principal(user, permissions or [], tenant)


@commands.command()
@command
async def approve(
    run: RunId,
    call: CallId,
    by: Approver,
    permissions: Permissions = None,
    tenant: Tenant = None,
    reason: Reason = "",
    arguments: Changes = None,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Let one waiting call run."""
    from pydantic_core import from_json

    try:
        changes = None if arguments is None else from_json(arguments)
    except ValueError as error:
        raise typer.BadParameter(f"--arguments takes a JSON object, and this is none: {error}.") from None
    if arguments is not None and (not app or not isinstance(changes, dict)):
        raise typer.BadParameter("--arguments takes a JSON object, and needs --app to read it.")
    place = Place(db, keys, app)
    await _answer(place, run, call, by, permissions, tenant, reason, approved=True, changes=changes)


@commands.command()
@command
async def reject(
    run: RunId,
    call: CallId,
    by: Approver,
    permissions: Permissions = None,
    tenant: Tenant = None,
    reason: Reason = "",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Refuse one waiting call."""
    await _answer(Place(db, keys, app), run, call, by, permissions, tenant, reason, approved=False)


async def _answer(
    place: Place,
    run: str,
    call: str,
    by: str,
    permissions: list[str] | None,
    tenant: str | None,
    reason: str,
    *,
    approved: bool,
    changes: dict[str, Any] | None = None,
) -> None:
    app = place.app
    async with application(place, write=True) as opened:
        waiting = await opened.get(await find_run(opened, run))
        if tenant is None:
            tenant = waiting.user.tenant if waiting.user else "default"
        reply = partial(opened.approve, arguments=changes) if approved else opened.reject
        try:
            answered = await reply(
                waiting.id, call, by=_approver(opened, by, permissions, tenant), reason=reason
            )
        except Forbidden as error:
            if not app:
                error.add_note("Without --app, only --permission and the log's own tuples count.")
            raise
    spelled = {pending.id: signature(pending.tool, pending.arguments) for pending in waiting.pending}
    edit = f", with {compact(changes)}" if changes else ""
    say(f"{'Approved' if approved else 'Rejected'} {spelled.get(call, call)}{edit}.")
    _say_status(answered, app)


@commands.command()
@command
async def revoke(
    run: RunId,
    grant: Grant = "g1",
    by: By = None,
    reason: Reason = "",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Stop one agent and all below it."""
    from counterfoil.orchestrator.events import AgentEnded

    async with without_agents(Place(db, keys, app), write=True) as opened:
        revoked = await opened.revoke(await find_run(opened, run), grant, by=_user(by), reason=reason)
    agents = {issued.id: issued.agent for issued in revoked.grants}
    for event in revoked.events:
        if isinstance(event, AgentEnded) and event.grant == grant:
            outcome = "is revoked" if event.reason == "revoked" else "had already ended"
            say(f"Grant {grant} of {agents[grant]} {outcome}.")
    _say_status(revoked, app)


@commands.command()
@command
async def cancel(
    run: RunId, by: By = None, reason: Reason = "", db: Db = None, keys: KeyFile = None, app: App = None
) -> None:
    """End a run, whichever process drives it."""
    async with without_agents(Place(db, keys, app), write=True) as opened:
        ended = await opened.cancel(await find_run(opened, run), by=_user(by), reason=reason)
    say(f"Run {ended.id} {'is' if ended.status == 'cancelled' else 'had already'} {ended.status}.")
    _say_unknown(ended)


@commands.command()
@command
async def resume(
    app: Annotated[str, Option(metavar="MODULE:NAME", help=APP)],
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, or the start of it.")] = None,
    all: Annotated[bool, Option("--all", help="Every run that can move and has no driver.")] = False,
    db: Db = None,
    keys: KeyFile = None,
) -> bool:
    """Carry on a run after an approval or a crash. Exits 1 if it fails."""
    if all == (run is not None):
        raise typer.BadParameter("give either a run or --all.")
    async with application(Place(db, keys, app), write=True, itself=True) as opened:
        if run is None:
            runs = await opened.recover()
        else:
            runs = [await opened.resume(await find_run(opened, run))]
    for moved in runs:
        elsewhere = ", driven by another process" if moved.status in ("queued", "running") else ""
        say(f"Run {moved.id}: {moved.status}{elsewhere}", "bold")
        if (outcome := moved.error or moved.output) is not None:
            say(f"  {as_text(outcome)}")
        for call in moved.pending:
            say(f"  {call.id} waits for an approval: {signature(call.tool, call.arguments)}")
        for question in moved.questions:
            say(f"  {question.id} waits for its user to answer: {question.text}")
        _say_unknown(moved)
    if not runs:
        say("No run is waiting for a driver.")
    return not any(moved.status == "failed" for moved in runs)


def _user(by: str | None) -> Principal | None:
    from counterfoil.credentials import Principal

    return None if by is None else Principal(by)


def _say_status(run: Run, app: str | None) -> None:
    say(f"Run {run.id} is {run.status}.")
    if run.status == "queued":
        say(f"To carry it on: counterfoil resume {run.id} --app {shlex.quote(app or 'MODULE:NAME')}", "dim")


def _say_unknown(run: Run) -> None:
    for call in run.unknown:
        say(f"  Outcome unknown, so check it: {call.id} {signature(call.tool, call.arguments)}", "yellow")
