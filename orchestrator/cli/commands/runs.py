"""`counterfoil runs` and `calls`."""

from typing import Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import Db, Json, Place, Since, Tenant, Until, User, command

commands = typer.Typer()

Session = Annotated[str | None, Option(metavar="NAME", help="Only this session's.")]
Agent = Annotated[str | None, Option(metavar="NAME", help="Only with this agent.")]
Tool = Annotated[str | None, Option(metavar="NAME", help="Only with a call of this tool.")]
Status = Annotated[
    str | None, Option(metavar="NAME", help="queued, running, waiting, completed, failed or cancelled.")
]
Had = Annotated[str | None, Option(metavar="WHAT", help="denial, approval, or unknown (an outcome).")]
Object = Annotated[str | None, Option(metavar="TYPE:ID", help="Only calls that named it, as employee:42.")]
Allowed = Annotated[bool | None, Option("--allowed/--denied", help="Only these. By default both.")]
Code = Annotated[str | None, Option(metavar="CODE", help="Only denials for this, such as relation.")]
Count = Annotated[str | None, Option(metavar="FIELDS", help="Count all, by tool,user,reason,agent,tenant.")]
Before = Annotated[str | None, Option(metavar="CURSOR", help="The next page, as the last one named it.")]
Limit = Annotated[int, Option(min=1, metavar="N", help="The most to list.")]


@commands.command()
@command
async def runs(
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    status: Status = None,
    had: Had = None,
    since: Since = None,
    until: Until = None,
    before: Before = None,
    limit: Limit = 20,
    db: Db = None,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    from counterfoil.orchestrator.cli import runs
    from counterfoil.orchestrator.operations.search import Query

    query = Query(user, tenant, session, agent, tool, since, until, status=status, had=had)
    await runs.runs(Place(db), query, before, limit, json=json)


@commands.command()
@command
async def calls(
    object: Object = None,
    allowed: Allowed = None,
    reason_code: Code = None,
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    since: Since = None,
    until: Until = None,
    count: Count = None,
    before: Before = None,
    limit: Limit = 20,
    db: Db = None,
    json: Json = False,
) -> None:
    """List or count tool calls, allowed and denied."""
    from counterfoil.orchestrator.cli import runs
    from counterfoil.orchestrator.operations.search import Query

    query = Query(
        user, tenant, session, agent, tool, since, until, allowed=allowed, object=object, reason=reason_code
    )
    await runs.calls(Place(db), query, before, limit, count, json=json)
