"""`counterfoil approvals`, `approve`, `reject`, `revoke`, `cancel` and `resume`."""

from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import (
    APP,
    App,
    Db,
    Json,
    KeyFile,
    Permissions,
    Place,
    RunId,
    Tenant,
    command,
)

commands = typer.Typer()

CallId = Annotated[str, Argument(metavar="CALL", help="The waiting call, as `approvals` lists it.")]
Grant = Annotated[str, Argument(metavar="[GRANT]", help="As `show` lists it, such as g2. The root is g1.")]
Approver = Annotated[str, Option(metavar="USER", help="Who answers. The signing key vouches for it.")]
By = Annotated[str | None, Option(metavar="USER", help="Who does this. Recorded, not checked.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why. Recorded, and the model is told a rejection's.")]


@commands.command()
@command
async def approvals(
    by: Annotated[str | None, Option(metavar="USER", help="Only those that this user may answer.")] = None,
    permissions: Permissions = None,
    tenant: Tenant = None,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
    json: Json = False,
) -> None:
    """List the calls that wait for an approval."""
    from counterfoil.orchestrator.cli import control

    if permissions and by is None:
        raise typer.BadParameter("--permission says what the user in --by holds. Give that too.")
    approver = None if by is None else control.Approver(by, permissions or [], tenant)
    await control.approvals(Place(db, keys, app), approver, tenant, json=json)


def _answering(name: str, help: str) -> None:
    @commands.command(name, help=help)
    @command
    async def answer(
        run: RunId,
        call: CallId,
        by: Approver,
        permissions: Permissions = None,
        tenant: Tenant = None,
        reason: Reason = "",
        db: Db = None,
        keys: KeyFile = None,
        app: App = None,
    ) -> None:
        from counterfoil.orchestrator.cli import control

        approver = control.Approver(by, permissions or [], tenant)
        await control.answer(Place(db, keys, app), run, call, approver, reason, approved=name == "approve")


_answering("approve", "Let one waiting call run.")
_answering("reject", "Refuse one waiting call.")


@commands.command()
@command
async def revoke(
    run: RunId,
    grant: Grant = "g1",
    by: By = None,
    reason: Reason = "",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Stop one agent and all below it."""
    from counterfoil.orchestrator.cli import control

    await control.revoke(Place(db, keys, app), run, grant, by, reason)


@commands.command()
@command
async def cancel(
    run: RunId, by: By = None, reason: Reason = "", db: Db = None, keys: KeyFile = None, app: App = None
) -> None:
    """End a run, whichever process drives it."""
    from counterfoil.orchestrator.cli import control

    await control.cancel(Place(db, keys, app), run, by, reason)


@commands.command()
@command
async def resume(
    app: Annotated[str, Option(metavar="MODULE:NAME", help=APP)],
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, or the start of it.")] = None,
    all: Annotated[bool, Option("--all", help="Every run that can move and has no driver.")] = False,
    db: Db = None,
    keys: KeyFile = None,
) -> bool:
    """Carry on a run after an approval or a crash. Exits 1 if it fails."""
    from counterfoil.orchestrator.cli import control

    if all == (run is not None):
        raise typer.BadParameter("give either a run or --all.")
    return await control.resume(Place(db, keys, app), run)
