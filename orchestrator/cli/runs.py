"""`counterfoil runs` and `counterfoil calls`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.filters import Agent, Limit, Session, Since, Tenant, Tool, Until, User
from counterfoil.orchestrator.cli.options import Db, Json, command

commands = typer.Typer()


@commands.command()
@command
async def runs(
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    status: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="queued, running, waiting, completed, failed or cancelled."),
    ] = None,
    had: Annotated[
        str | None,
        typer.Option(metavar="WHAT", help="denial, approval, or unknown: a call whose outcome is unknown."),
    ] = None,
    since: Since = None,
    until: Until = None,
    before: Annotated[str | None, typer.Option(metavar="RUN", help="The page after this run.")] = None,
    limit: Limit = 20,
    db: Db = None,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    from counterfoil.orchestrator.audit.search import Query
    from counterfoil.orchestrator.cli.listing import list_runs

    query = Query(
        user=user,
        tenant=tenant,
        session=session,
        agent=agent,
        tool=tool,
        status=status,
        had=had,
        since=since,
        until=until,
    )
    await list_runs(db, query, before, limit, json=json)


@commands.command()
@command
async def calls(
    object: Annotated[
        str | None, typer.Option(metavar="TYPE:ID", help="Only calls that named it, such as employee:42.")
    ] = None,
    allowed: Annotated[
        bool | None, typer.Option("--allowed/--denied", help="Only these. By default both.")
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="CODE", help="Only denials for this reason, such as relation.")
    ] = None,
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    since: Since = None,
    until: Until = None,
    count: Annotated[
        str | None,
        typer.Option(metavar="FIELDS", help="Count all matches, by any of tool,user,reason,agent,tenant."),
    ] = None,
    before: Annotated[str | None, typer.Option(metavar="CURSOR", help="The page after this cursor.")] = None,
    limit: Limit = 20,
    db: Db = None,
    json: Json = False,
) -> None:
    """List or count tool calls, allowed and denied, newest first."""
    from counterfoil.orchestrator.audit import search
    from counterfoil.orchestrator.cli.listing import count_calls, list_calls
    from counterfoil.orchestrator.cli.output import complain
    from counterfoil.orchestrator.cli.sources import open_log

    query = search.Query(
        user=user, tenant=tenant, session=session, agent=agent, tool=tool, since=since, until=until
    )
    async with open_log(db) as log:
        found = search.calls(
            log, query, allowed=allowed, object=object, reason=reason, before=before, damaged=complain
        )
        await (list_calls(found, limit, json=json) if count is None else count_calls(found, count, json=json))
