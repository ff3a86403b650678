"""`counterfoil view`."""

from pathlib import Path
from typing import Annotated

import typer

from counterfoil.orchestrator.cli.filters import Source
from counterfoil.orchestrator.cli.options import Db, command

commands = typer.Typer()


@commands.command()
@command
async def view(
    run: Source,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as incident.html.")],
    db: Db = None,
) -> None:
    """Write a run as one self-contained web page."""
    from counterfoil.orchestrator.audit.export import save
    from counterfoil.orchestrator.cli.output import print_lines, safe
    from counterfoil.orchestrator.cli.showing import recording_of
    from counterfoil.orchestrator.viewer.page import MARK, page

    recording = await recording_of(run, db)
    save(output, page(recording).encode(), MARK)
    print_lines([safe(f"Wrote run {recording.run_id} to {output}. Open it in a browser.", width=2000)])
