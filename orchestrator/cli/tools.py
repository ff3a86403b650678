"""`counterfoil tools`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import Db, Json, command

commands = typer.Typer()


@commands.command()
@command
async def tools(
    app: Annotated[
        str, typer.Argument(metavar="MODULE:NAME", help="Your Orchestrator, or a function that returns it.")
    ],
    user: Annotated[
        str | None,
        typer.Option("--as", metavar="USER", help="Show what this user is offered, and why not the rest."),
    ] = None,
    permissions: Annotated[
        list[str] | None,
        typer.Option(
            "--permission",
            metavar="NAME",
            help="One that the user holds. Can be repeated. Without it, the permission source is asked.",
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The user's.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Print all that an application's agents can reach. Calls no model and writes nothing."""
    from contextlib import AsyncExitStack

    from counterfoil.credentials import Principal
    from counterfoil.orchestrator.cli import offers, surface
    from counterfoil.orchestrator.cli.operating import application
    from counterfoil.orchestrator.cli.output import print_json
    from counterfoil.orchestrator.errors import BadRequest

    if user is None and (permissions or tenant is not None):
        raise BadRequest("--permission and --tenant describe the user in --as. Give that too.")
    setup = application(app, db, None, write=False)._setup
    async with AsyncExitStack() as stack:
        if user is None:
            found = surface.describe((await setup.code(stack))[1])
        else:
            principal = Principal(user, permissions or (), "default" if tenant is None else tenant)
            found = await offers.describe(setup, principal, stack)
    (print_json if json else surface.show if user is None else offers.show)(found)
