"""`counterfoil tools`."""

from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import APP, Db, Json, Permissions, Place, command

commands = typer.Typer()


@commands.command()
@command
async def tools(
    app: Annotated[str, Argument(metavar="MODULE:NAME", help=APP)],
    user: Annotated[
        str | None, Option("--as", metavar="USER", help="Only what this user is offered.")
    ] = None,
    permissions: Permissions = None,
    tenant: Annotated[str | None, Option(metavar="NAME", help="The user's.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Print all that an application's agents can reach. Calls no model and writes nothing."""
    from counterfoil.orchestrator.cli import offers, tools

    if user is not None:
        await offers.offers(
            Place(db, app=app), user, permissions or [], "default" if tenant is None else tenant, json=json
        )
    elif permissions or tenant is not None:
        raise typer.BadParameter("--permission and --tenant describe the user in --as. Give that too.")
    else:
        await tools.tools(Place(db, app=app), json=json)
