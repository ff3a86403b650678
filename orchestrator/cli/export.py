"""`counterfoil export`."""

from pathlib import Path
from typing import Annotated

import typer

from counterfoil.orchestrator.cli.filters import Add, Model, Remove
from counterfoil.orchestrator.cli.options import App, Db, KeyFile, RunId, command

commands = typer.Typer()


@commands.command()
@command
async def export(
    run: RunId,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as incident.json.")],
    app: App = None,
    model: Model = None,
    add: Add = None,
    remove: Remove = None,
    db: Db = None,
    keys: KeyFile = None,
) -> None:
    """Write a run to one signed file, which show, replay, verify and view read without a database.

    Of the relation graph, it holds only what the run's checks read. Name a fix with --app, --model, --add
    or --remove, and it also holds what they would read under that fix.
    """
    from counterfoil.orchestrator.audit.export import export
    from counterfoil.orchestrator.cli.output import print_lines, safe
    from counterfoil.orchestrator.cli.replaying import supposed
    from counterfoil.orchestrator.cli.sources import find_run

    async with supposed(app, db, model, add, remove, keys=keys) as (changes, place), place.open() as log:
        run_id = await find_run(log, run)
        await export(log, run_id, output, [changes] if app or model or add or remove else [])
    print_lines(
        [safe(f"Wrote run {run_id} to {output}. It holds prompts and tool results: share it with care.")]
    )
