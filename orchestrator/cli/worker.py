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
    """Drive the runs that Temporal hands out, until SIGTERM or Ctrl-C."""
    import asyncio
    import logging
    import signal

    from counterfoil.orchestrator.cli.output import console, safe
    from counterfoil.orchestrator.cli.sources import load_app
    from counterfoil.orchestrator.errors import BadRequest, Conflict
    from counterfoil.orchestrator.runtime.temporal import fit

    def say(text: str) -> None:
        console(stderr=True).print(safe(text), soft_wrap=True)

    loaded = load_app(app, db, keys, write=True, itself=True)
    if loaded._setup.temporal is None:
        raise BadRequest(f'{app} drives its own runs. Give its Orchestrator temporal="HOST:PORT".')
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")  # unless the app has its own
    async with loaded:
        from counterfoil.orchestrator.runtime.temporal.fleet import Fleet
        from counterfoil.orchestrator.runtime.temporal.worker import Worker

        fleet = loaded._owner
        assert isinstance(fleet, Fleet)
        differences = await fit.differences(fleet.services)  # and refuses keys that didn't write this log
        if not shared_store and (missing := await fit.missing_agents(fleet.services)):
            needs = ", ".join(f"{agent!r} (run {run})" for agent, run in missing.items())
            raise Conflict(
                f"Unfinished runs need agents that {app} lacks: {needs}. Add the agents or cancel the runs. "
                "If they are another application's, give each its own task_queue= and pass --shared-store."
            )
        if differences and not shared_store:
            say(f"Warning: the newest run was asked for by code that differs in {', '.join(differences)}.")
        working = Worker(fleet, max_runs=max_runs, drain_seconds=drain_seconds)

        def stop() -> None:
            working.stop()
            say("Stopping. Running tools may finish, unless you signal again.")

        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop)
        place = f"{fleet.log.store.location}, task queue {fleet.task_queue} at {fleet.settings.address}"
        await working.run(lambda: say(f"Ready for {max_runs} runs at once from {place}."))
