"""`counterfoil show`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.filters import Source
from counterfoil.orchestrator.cli.options import Db, Json, command

commands = typer.Typer()


@commands.command()
@command
async def show(
    run: Source,
    at: Annotated[
        int | None,
        typer.Option(metavar="N", help="One event: the model's exact request, or a decision's full reason."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on printing until the run ends.")] = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show a run: who asked for what, the outcome, its agents and its timeline."""
    from counterfoil.orchestrator.cli import showing

    if at is None:
        await showing.show_run(run, db, follow=follow, json=json)
    elif follow:
        raise typer.BadParameter("--at shows one event, so leave out --follow.")
    else:
        await showing.show_event(run, db, at, json=json)
