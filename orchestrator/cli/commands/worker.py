"""`counterfoil worker`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import Db, KeyFile, command

commands = typer.Typer()


@commands.command()
@command
async def worker(
    app: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:NAME", help="Your Orchestrator with temporal=, or a function that returns it."
        ),
    ],
    db: Db = None,
    keys: KeyFile = None,
    max_runs: Annotated[int, typer.Option(min=1, help="Runs to drive at once.")] = 200,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long running tools may go on after SIGTERM.")
    ] = 25,
    shared_store: Annotated[
        bool,
        typer.Option("--shared-store", help="Start even if there are runs of agents that the app lacks."),
    ] = False,
) -> None:
    """Drive the runs that Temporal hands out.

    It goes on until SIGTERM or Ctrl-C.
    """
    from counterfoil.orchestrator.cli.worker import work

    await work(app, db, keys, max_runs=max_runs, drain_seconds=drain_seconds, shared_store=shared_store)
