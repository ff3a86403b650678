"""`counterfoil revoke`, `cancel` and `resume`."""

from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.orchestrator.cli.options import App, Db, KeyFile, RunId, command

if TYPE_CHECKING:
    from counterfoil.orchestrator import Run

commands = typer.Typer()

By = Annotated[str | None, typer.Option(metavar="USER", help="Who does this. Recorded, not checked.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why. Recorded.")]


@commands.command()
@command
async def revoke(
    run: RunId,
    grant: Annotated[
        str, typer.Argument(metavar="[GRANT]", help="As `show` lists it, such as g2. The root is g1.")
    ] = "g1",
    by: By = None,
    reason: Reason = "",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Stop one agent and all below it, also in a run that another process drives."""
    from counterfoil.orchestrator.cli.answering import say_status
    from counterfoil.orchestrator.cli.operating import keyed_log, say
    from counterfoil.orchestrator.cli.sources import find_run
    from counterfoil.orchestrator.runtime.commands import revoke

    async with keyed_log(app, db, keys) as log:
        state = (await revoke(log, await find_run(log, run), grant, _user(by), reason)).state
    if (agent := state.agents.get(grant)) and agent.ending:
        outcome = "is revoked" if agent.ending.reason == "revoked" else "had already ended"
        say(f"Grant {grant} of {agent.name} {outcome}.")
    say_status(state, app)


@commands.command()
@command
async def cancel(
    run: RunId, by: By = None, reason: Reason = "", db: Db = None, keys: KeyFile = None, app: App = None
) -> None:
    """End a run, also one that another process drives."""
    from counterfoil.orchestrator.cli.operating import keyed_log, say
    from counterfoil.orchestrator.cli.sources import find_run
    from counterfoil.orchestrator.run import describe
    from counterfoil.orchestrator.runtime.commands import cancel

    async with keyed_log(app, db, keys) as log:
        journal = await cancel(log, await find_run(log, run), _user(by), reason)
    ended = describe(journal.state, (), {})
    say(f"Run {ended.id} {'is' if ended.status == 'cancelled' else 'had already'} {ended.status}.")
    _say_unknown(ended)


@commands.command()
@command
async def resume(
    app: Annotated[str, typer.Option(metavar="MODULE:NAME", help="Your Orchestrator, whose code will run.")],
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, or the start of it.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every run that can move and has no driver.")] = False,
    db: Db = None,
    keys: KeyFile = None,
) -> None:
    """Carry on a run here, after an approval or a crash. Exits 1 if one fails."""
    from counterfoil.orchestrator.cli.operating import application, line, say
    from counterfoil.orchestrator.cli.output import compact, signature
    from counterfoil.orchestrator.cli.sources import find_run
    from counterfoil.orchestrator.errors import BadRequest

    if every == (run is not None):
        raise BadRequest("Give either a run or --all.")
    async with application(app, db, keys, write=True) as opened:
        log = opened._owner.log
        runs = await opened.recover() if run is None else [await opened.resume(await find_run(log, run))]
    for moved in runs:
        elsewhere = ", driven by another process" if moved.status in ("queued", "running") else ""
        say(f"Run {moved.id}: {moved.status}{elsewhere}", "bold")
        if (outcome := moved.error or moved.output) is not None:
            say(line(f"  {outcome if isinstance(outcome, str) else compact(outcome)}"))
        for call in moved.pending:
            say(line(f"  {call.id} waits for an approval: {signature(call.tool, call.arguments)}"))
        _say_unknown(moved)
    if not runs:
        say("No run is waiting for a driver.")
    if any(moved.status == "failed" for moved in runs):
        raise typer.Exit(1)


def _user(by: str | None) -> str | None:
    from counterfoil.credentials import Principal

    return None if by is None else Principal(by).id


def _say_unknown(run: "Run") -> None:
    from counterfoil.orchestrator.cli.operating import line, say
    from counterfoil.orchestrator.cli.output import signature

    for call in run.unknown:
        say(
            line(f"  Outcome unknown, so check it: {call.id} {signature(call.tool, call.arguments)}"),
            "yellow",
        )
