"""`counterfoil verify` and `counterfoil checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import App, Db, Json, KeyFile, command

commands = typer.Typer()


@commands.command()
@command
async def verify(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="Only this run and what it rests on, or an exported file."),
    ] = None,
    jwks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Public keys kept elsewhere, from `counterfoil keys jwks`."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="TEXT|FILE", help="What `counterfoil checkpoint` printed, once or many times."),
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Check that the log is as it was written, with public keys alone. Exits 1 if it is not."""
    from counterfoil.orchestrator.audit.export import is_file
    from counterfoil.orchestrator.audit.verify import verify
    from counterfoil.orchestrator.cli import inputs
    from counterfoil.orchestrator.cli.exported import verify_file
    from counterfoil.orchestrator.cli.findings import report
    from counterfoil.orchestrator.cli.sources import find_run, open_log

    keys = None if jwks is None else inputs.public_keys(jwks)
    if run is not None and is_file(run):
        if checkpoint is not None:
            raise typer.BadParameter("a checkpoint covers a database, not an exported file.")
        raise typer.Exit(0 if verify_file(run, keys, json=json) else 1)
    kept = [] if checkpoint is None else inputs.checkpoints(checkpoint)
    async with open_log(db) as log:
        run_id = None if run is None else await find_run(log, run)
        found = await verify(log.store, keys, run_id=run_id, checkpoints=kept)
    report(found, outside_keys=keys is not None, checkpoints=[line.number for line in kept], json=json)
    if found.findings:
        raise typer.Exit(1)


@commands.command()
@command
async def checkpoint(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Print a signed line to keep elsewhere. With it, `verify` finds what was deleted or rolled back."""
    from counterfoil.orchestrator.audit.checkpoint import take
    from counterfoil.orchestrator.cli.operating import keyed_log

    async with keyed_log(app, db, keys) as log:
        print(await take(log))
