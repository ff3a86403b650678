"""A worker process: what it checks at start-up, and how it stops."""

import asyncio
import logging
import signal
from pathlib import Path

from counterfoil.orchestrator.cli.output import SafeFormatter, console, safe
from counterfoil.orchestrator.cli.sources import load_app
from counterfoil.orchestrator.errors import BadRequest, Conflict
from counterfoil.orchestrator.runtime.temporal import fit


def say(text: str) -> None:
    console(stderr=True).print(safe(text), soft_wrap=True)


async def work(
    app: str, db: str | None, keys: Path | None, *, max_runs: int, drain_seconds: int, shared_store: bool
) -> None:
    loaded = load_app(app, db, keys, write=True, itself=True)
    if loaded._setup.temporal is None:
        raise BadRequest(f'{app} drives its own runs. Give its Orchestrator temporal="HOST:PORT".')
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])  # unless the app has its own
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
