"""`counterfoil replay`."""

import typer

from counterfoil.orchestrator.cli.filters import Source
from counterfoil.orchestrator.cli.options import Db, Json, command

commands = typer.Typer()


@commands.command()
@command
async def replay(run: Source, db: Db = None, json: Json = False) -> None:
    """Derive a run's decisions again, and compare. Exits 1 if they differ."""
    from dataclasses import asdict

    from counterfoil.orchestrator.audit.replay import replay
    from counterfoil.orchestrator.cli.output import console, print_json, safe
    from counterfoil.orchestrator.cli.showing import recording_of

    result = replay(await recording_of(run, db))
    if json:
        print_json({**asdict(result), "identical": result.identical})
    elif result.identical:
        console().print(f"Identical: {result.decisions} decisions were derived again.")
    else:
        first = result.divergences[0]
        console().print(
            safe(f"Run {result.run_id} diverges at event {first.seq}. {first.message}\n{first.diff}")
        )
    raise typer.Exit(0 if result.identical else 1)
