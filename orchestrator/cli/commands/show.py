"""`counterfoil show` and `view`."""

from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import Db, Json, Output, Place, command

commands = typer.Typer()

Source = Annotated[str, Argument(metavar="RUN", help="A run's id, the start of it, or an exported file.")]
At = Annotated[int | None, Option(metavar="N", help="One event: a model's request, or a decision's reason.")]
Follow = Annotated[bool, Option("--follow", help="Go on printing until the run ends.")]


@commands.command()
@command
async def show(run: Source, at: At = None, follow: Follow = False, db: Db = None, json: Json = False) -> None:
    """Show a run's outcome, agents and timeline."""
    from counterfoil.orchestrator.cli import show

    if at is None:
        await show.show_run(Place(db), run, follow=follow, json=json)
    elif follow:
        raise typer.BadParameter("--at shows one event, so leave out --follow.")
    else:
        await show.show_event(Place(db), run, at, json=json)


@commands.command()
@command
async def view(run: Source, output: Output, db: Db = None) -> None:
    """Write a run as one self-contained web page."""
    from counterfoil.orchestrator.cli import show

    await show.view(Place(db), run, output)
