"""`counterfoil keys`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from counterfoil.orchestrator.cli.options import App, Db, Json, Jwks, KeyFile, Place, Yes, command
from counterfoil.orchestrator.cli.output import confirm, print_json, print_rows, say, when
from counterfoil.orchestrator.cli.sources import open_log

if TYPE_CHECKING:
    from counterfoil.credentials import Keys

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
    from counterfoil.orchestrator.operations.keys import list_keys

    async with open_log(Place(db, keys, app)) as log:
        found = await list_keys(log)
    if json:
        print_json([key._asdict() for key in found])
    else:
        rows = ((kid, role, when(published) if published else "no") for kid, role, published in found)
        print_rows(["KEY", "ROLE", "PUBLISHED"], rows)


@group.command()
@command
async def jwks(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Print the key file's public keys. They are for services, and for `verify --jwks`."""
    async with open_log(Place(db, keys, app)) as log:
        print_json((await log.streams.keys()).jwks())


@group.command()
@command
async def rotate(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Sign with a new key. What the old one signed still verifies, and running processes follow."""
    from counterfoil.orchestrator.operations.keys import rotate_keys

    async with open_log(Place(db, keys, app), write=True) as log:
        old, new = await rotate_keys(log)
    say(f"Key {new} signs from now on, and {old} is retired.")
    say("Back up the key file, and renew any copy of `counterfoil keys jwks` that is kept elsewhere.")


@group.command()
@command
async def replace(
    jwks: Jwks = None, yes: Yes = False, db: Db = None, keys: KeyFile = None, app: App = None
) -> None:
    """Make a new key file in place of a lost one. It trusts what the old keys signed."""
    from counterfoil.orchestrator.operations.keys import key_ids, read_key_set, replace_keys

    def ask(path: Path, trusted: Keys) -> None:
        say(f"The new file will trust: {', '.join(key_ids(trusted))}")
        if not jwks:
            say("That is on the log's own word. If someone has edited the log and added a key,", "yellow")
            say("their seals, approvals and tokens become trusted too. --jwks avoids that.", "yellow")
        confirm(f"Make a new signing key at {path}?", yes=yes)

    async with open_log(Place(db, keys, app), write=True) as log:
        made = await replace_keys(log, read_key_set(jwks) if jwks else None, ask)
    path = log.streams.key_file
    say(f"Key {made.kid} signs from now on. Back up {path}, and give it to every process that writes.")
