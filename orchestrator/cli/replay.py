"""`counterfoil replay`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.filters import Add, Model, Remove, Since, Tenant, Until, User
from counterfoil.orchestrator.cli.options import App, Db, Json, command

commands = typer.Typer()


@commands.command()
@command
async def replay(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, the start of it, or an exported file.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every run, or those that the filters pick.")] = False,
    app: App = None,
    what_if: Annotated[
        bool, typer.Option("--what-if", help="With --app: list the calls that today's code would flip.")
    ] = False,
    model: Model = None,
    add: Add = None,
    remove: Remove = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="PERMISSION", help="What if nobody held this permission.")
    ] = None,
    user: User = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Derive past decisions again and compare, or list those that a change would flip.

    Exits 0 if nothing differs, and 1 if something does or can't be told.
    """
    from counterfoil.orchestrator.audit.search import Query
    from counterfoil.orchestrator.cli import replaying

    query, supposing = (
        Query(user=user, tenant=tenant, since=since, until=until),
        bool(model or add or remove or without),
    )
    if all == (run is not None):
        raise typer.BadParameter("give either a run or --all.")
    if query != Query() and not all:
        raise typer.BadParameter("--user, --tenant, --since and --until go with --all.")
    if what_if and not (app or supposing):
        raise typer.BadParameter("--what-if needs a change: --app, --model, --add, --remove or --without.")
    async with replaying.supposed(app, db, model, add, remove, without) as (changes, place):
        if run is not None:
            same = await replaying.one(run, place, changes, flips=what_if or supposing, json=json)
        else:
            same = await replaying.many(query, place, changes, flips=what_if or supposing, json=json)
    raise typer.Exit(0 if same else 1)
