"""`counterfoil replay` and `export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import (
    App,
    Db,
    Json,
    KeyFile,
    Output,
    Place,
    RunId,
    Since,
    Tenant,
    Until,
    User,
    command,
)

commands = typer.Typer()

Source = Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, its start, or an exported file.")]
All = Annotated[bool, Option("--all", help="Every run, or those that the filters pick.")]
WhatIf = Annotated[bool, Option("--what-if", help="With --app: list the calls that today's code would flip.")]
Model = Annotated[Path | None, Option(metavar="FILE", help="What if the relation model were this one.")]
Add = Annotated[list[str] | None, Option(metavar="TUPLE", help='What if with "user:ann viewer order:7".')]
Remove = Annotated[list[str] | None, Option(metavar="TUPLE", help="What if there were not this tuple.")]
Without = Annotated[list[str] | None, Option(metavar="PERMISSION", help="What if nobody held this.")]


@commands.command()
@command
async def replay(
    run: Source = None,
    all: All = False,
    app: App = None,
    what_if: WhatIf = False,
    model: Model = None,
    add: Add = None,
    remove: Remove = None,
    without: Without = None,
    user: User = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    db: Db = None,
    json: Json = False,
) -> bool:
    """Derive past decisions again, or see what a change flips.

    Exits 0 if nothing differs, and 1 if something does or can't be told.
    """
    from counterfoil.orchestrator.cli import replay
    from counterfoil.orchestrator.operations.search import Query

    place, supposed = Place(db, app=app), replay.Supposed(model, add, remove, without)
    query = Query(user, tenant, since=since, until=until)
    if all == (run is not None):
        raise typer.BadParameter("give either a run or --all.")
    if query != Query() and not all:
        raise typer.BadParameter("--user, --tenant, --since and --until go with --all.")
    if what_if and not (app or any(supposed)):
        raise typer.BadParameter("--what-if needs a change: --app, --model, --add, --remove or --without.")
    if run is None:
        return await replay.many(place, supposed, query, flips=what_if or any(supposed), json=json)
    return await replay.one(place, supposed, run, flips=what_if or any(supposed), json=json)


@commands.command()
@command
async def export(
    run: RunId,
    output: Output,
    model: Model = None,
    add: Add = None,
    remove: Remove = None,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Write a run to one signed file that needs no database.

    Of the relation graph, it holds only what the run's checks read. Name a fix with --app, --model, --add
    or --remove, and it also holds what they would read under that fix.
    """
    from counterfoil.orchestrator.cli import replay

    await replay.export(Place(db, keys, app), replay.Supposed(model, add, remove), run, output)
