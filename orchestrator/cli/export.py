"""`counterfoil export`."""

from __future__ import annotations

import typer

from counterfoil.orchestrator.cli.options import (
    Add,
    App,
    Db,
    KeyFile,
    Model,
    Output,
    Place,
    Remove,
    RunId,
    command,
    tuples,
)
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.cli.sources import application, find_run

commands = typer.Typer()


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
    async with application(Place(db, keys, app)) as opened:
        run_id = await find_run(opened, run)
        await opened.export(run_id, output, model=model, add=tuples(add), remove=tuples(remove))
        client = (await opened.get(run_id)).client
    shown = f"run {run_id}, a gate of {client}," if client else f"run {run_id}"
    say(f"Wrote {shown} to {output}. It holds prompts and tool results: share it with care.")
