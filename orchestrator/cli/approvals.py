"""`counterfoil approvals`, `approve` and `reject`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import App, Db, Json, KeyFile, RunId, command

commands = typer.Typer()

CallId = Annotated[str, typer.Argument(metavar="CALL", help="The waiting call, as `approvals` lists it.")]
By = Annotated[str, typer.Option(metavar="USER", help="Who answers, such as user:boss.")]
Permissions = Annotated[
    list[str] | None,
    typer.Option("--permission", metavar="NAME", help="One that the approver holds. Can be repeated."),
]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="The approver's. By default the run's.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Recorded. The model is told a rejection's.")]


@commands.command()
@command
async def approvals(
    by: Annotated[
        str | None, typer.Option(metavar="USER", help="Only those that this user may answer.")
    ] = None,
    permissions: Permissions = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
    json: Json = False,
) -> None:
    """List the calls that wait for an approval, oldest first, with their exact arguments."""
    from counterfoil.orchestrator.cli.answering import Approver, inbox

    await inbox(Approver(by, permissions or [], tenant), app, db, keys, json=json)


def _answering(name: str, help: str) -> None:
    @commands.command(name, help=help)
    @command
    async def answer(
        run: RunId,
        call: CallId,
        by: By,
        permissions: Permissions = None,
        tenant: Tenant = None,
        reason: Reason = "",
        db: Db = None,
        keys: KeyFile = None,
        app: App = None,
    ) -> None:
        from counterfoil.orchestrator.cli.answering import Approver, answer

        approver = Approver(by, permissions or [], tenant)
        await answer(approver, run, call, reason, app, db, keys, approved=name == "approve")


_answering("approve", "Let one waiting call run. Whoever holds the signing key vouches for --by.")
_answering("reject", "Refuse one waiting call. Whoever holds the signing key vouches for --by.")
