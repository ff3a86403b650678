"""`counterfoil console`: the console, for one operator on this machine."""

import getpass
from typing import Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import App, Db, KeyFile, Permissions, Place, command
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.cli.sources import application, check_permission_flags, require_server_extra

commands = typer.Typer()

As = Annotated[str | None, Option("--as", metavar="USER", help="Who answers. By default, your login name.")]
Tenant = Annotated[
    str | None, Option(metavar="NAME", help="The tenant to show. By default, the newest run's.")
]
Port = Annotated[int, Option(min=0, max=65535, help="By default, any that is free.")]


@commands.command()
@command
async def console(
    user_id: As = None,
    permissions: Permissions = None,
    tenant: Tenant = None,
    port: Port = 0,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Open the log in a browser.

    It prints a link that works once, and goes on until Ctrl-C. You hold every permission, unless
    --permission or the application's source says otherwise. With --app, a run goes on once you answer it.
    """
    require_server_extra()
    from counterfoil.credentials import Principal
    from counterfoil.credentials.principal import EVERYTHING
    from counterfoil.orchestrator.app import setup_of
    from counterfoil.orchestrator.web.console.local import serve_locally
    from counterfoil.orchestrator.web.processes import listen
    from counterfoil.relations import encode_id

    loaded = application(Place(db, keys, app), write=True, itself=True)
    check_permission_flags(loaded, permissions)
    has_source = setup_of(loaded).permission_source is not None
    held = [] if has_source else permissions or [EVERYTHING]
    async with loaded:
        newest = [run.user.tenant for run in await loaded.runs(limit=1) if run.user]
        tenant = tenant or (newest[0] if newest else "default")
        operator = Principal(user_id or f"user:{encode_id(getpass.getuser())}", held, tenant)

        def announce(link: str) -> None:
            say(f"The console shows tenant {tenant} to {operator.id}. Open this link, which works once:")
            print(link, flush=True)

        with listen("127.0.0.1", port) as listener:
            await serve_locally(loaded, operator, listener, announce)
