"""`counterfoil worker`: what it checks at start-up, and how it stops."""

from __future__ import annotations

import gc
import signal
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import Db, KeyFile, command
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.cli.sources import application_to_serve
from counterfoil.orchestrator.errors import BadRequest, Conflict

if TYPE_CHECKING:
    from counterfoil.orchestrator.runtime.temporal.fleet import Fleet

commands = typer.Typer()

App = Annotated[
    str,
    Argument(metavar="MODULE:NAME", help="Your Orchestrator with temporal=, or a function that returns it."),
]
MaxRuns = Annotated[int, Option(min=1, help="Runs to drive at once.")]
Drain = Annotated[int, Option(min=0, help="How long running tools may go on after SIGTERM.")]
Shared = Annotated[
    bool, Option("--shared-store", help="Start even if there are runs of agents that the app lacks.")
]


@commands.command()
@command
async def worker(
    app: App,
    db: Db = None,
    keys: KeyFile = None,
    max_runs: MaxRuns = 200,
    drain_seconds: Drain = 25,
    shared_store: Shared = False,
) -> None:
    """Drive the runs that Temporal hands out.

    It goes on until SIGTERM or Ctrl-C.
    """
    from counterfoil.orchestrator.app import dispatcher_of, setup_of

    loaded = application_to_serve(app, db, keys)
    if setup_of(loaded).temporal is None:
        raise BadRequest(f'{app} drives its own runs. Give its Orchestrator temporal="HOST:PORT".')
    async with loaded:  # first, since it explains a missing temporalio
        from counterfoil.orchestrator.runtime.temporal.fleet import Fleet

        fleet = dispatcher_of(loaded)
        assert isinstance(fleet, Fleet)
        await _check_code(fleet, app, shared_store=shared_store)
        await _work(fleet, max_runs, drain_seconds)


async def _check_code(fleet: Fleet, app: str, *, shared_store: bool) -> None:
    from counterfoil.orchestrator.runtime.temporal import fit

    differences = await fit.differences(fleet.services)  # this also refuses keys that didn't write the log
    if shared_store:
        return
    if missing := await fit.missing_agents(fleet.services):
        needs = ", ".join(f"{agent!r} (run {run})" for agent, run in missing.items())
        raise Conflict(
            f"Unfinished runs need agents that {app} lacks: {needs}. Add the agents or cancel the runs. "
            "If they are another application's, give each its own task_queue= and pass --shared-store."
        )
    if differences:
        say(
            f"Warning: the newest run was asked for by code that differs in {', '.join(differences)}.",
            stderr=True,
        )


async def _work(fleet: Fleet, max_runs: int, drain_seconds: int) -> None:
    import asyncio

    from counterfoil.orchestrator.runtime.temporal.worker import Worker

    working = Worker(fleet, max_runs=max_runs, drain_seconds=drain_seconds)

    def stop() -> None:
        working.stop()
        say("Stopping. Running tools may finish, unless you signal again.", stderr=True)

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop)
    place = f"{fleet.log.store.location}, task queue {fleet.task_queue} at {fleet.settings.address}"
    gc.freeze()  # or each full collection walks every imported module, while all runs wait
    await working.run(lambda: say(f"Ready for {max_runs} runs at once from {place}.", stderr=True))
