"""`counterfoil console`: the console, for one operator on this machine."""

import getpass
import socket
from typing import Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import App, Db, KeyFile, Permissions, Place, command
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.cli.sources import application
from counterfoil.orchestrator.errors import BadRequest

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
    try:
        from counterfoil.orchestrator.web.console.local import serve_locally
    except ImportError as error:
        raise BadRequest(str(error)) from None
    from counterfoil.credentials import Principal
    from counterfoil.credentials.principal import EVERYTHING
    from counterfoil.orchestrator.app import setup_of
    from counterfoil.relations import encode_id

    loaded = application(Place(db, keys, app), write=True, itself=True)
    has_source = setup_of(loaded).permission_source is not None
    if permissions and has_source:
        raise BadRequest("This application's permission source says what users hold. Leave --permission out.")
    held = [] if has_source else permissions or [EVERYTHING]
    async with loaded:
        newest = [run.user.tenant for run in await loaded.runs(limit=1) if run.user]
        tenant = tenant or (newest[0] if newest else "default")
        operator = Principal(user_id or f"user:{encode_id(getpass.getuser())}", held, tenant)

        def announce(link: str) -> None:
            say(f"The console shows tenant {tenant} to {operator.id}. Open this link, which works once:")
            print(link, flush=True)

        with socket.create_server(("127.0.0.1", port)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
            await serve_locally(loaded, operator, listener, announce)
