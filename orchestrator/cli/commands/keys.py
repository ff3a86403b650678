"""`counterfoil keys`."""

import typer

from counterfoil.orchestrator.cli.options import App, Db, Json, Jwks, KeyFile, Place, Yes, command

commands = typer.Typer()
group = typer.Typer(
    help="Manage the keys that seal the log and sign tokens. If their file is lost, use `keys replace`.",
    no_args_is_help=True,
)
commands.add_typer(group, name="keys")


@group.command("list")
@command
async def list_(db: Db = None, keys: KeyFile = None, app: App = None, json: Json = False) -> None:
    """List the key file's keys and the log's. Works without the file."""
    from counterfoil.orchestrator.cli import keys as work

    await work.list_(Place(db, keys, app), json=json)


@group.command()
@command
async def jwks(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Print the key file's public keys. They are for services, and for `verify --jwks`."""
    from counterfoil.orchestrator.cli import keys as work

    await work.jwks(Place(db, keys, app))


@group.command()
@command
async def rotate(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Sign with a new key. What the old one signed still verifies, and running processes follow."""
    from counterfoil.orchestrator.cli import keys as work

    await work.rotate(Place(db, keys, app))


@group.command()
@command
async def replace(
    jwks: Jwks = None, yes: Yes = False, db: Db = None, keys: KeyFile = None, app: App = None
) -> None:
    """Make a new key file in place of a lost one. It trusts what the old keys signed."""
    from counterfoil.orchestrator.cli import keys as work

    await work.replace(Place(db, keys, app), jwks, yes=yes)
