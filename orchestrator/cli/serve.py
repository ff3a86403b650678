"""`counterfoil serve`: an agent's tools for MCP clients."""

from __future__ import annotations

import os
import pkgutil
import socket
import sys
from typing import TYPE_CHECKING, Annotated, Any, TextIO
from urllib.parse import urlsplit

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import APP, Db, KeyFile, Permissions, command
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.cli.sources import (
    application_to_serve,
    check_permission_flags,
    require_server_extra,
)
from counterfoil.orchestrator.errors import BadRequest

if TYPE_CHECKING:
    from pathlib import Path

    from counterfoil.credentials import Principal
    from counterfoil.orchestrator import Orchestrator

commands = typer.Typer()

CONSOLE_SECRET = "COUNTERFOIL_CONSOLE_SECRET"

App = Annotated[str, Argument(metavar="MODULE:NAME", help=APP)]
Stdio = Annotated[bool, Option("--stdio", help="Serve one client on standard input and output.")]
As = Annotated[str | None, Option("--as", metavar="USER", help="With --stdio or --anonymous: the user.")]
Tenant = Annotated[str | None, Option(metavar="NAME", help="That user's tenant.")]
Agent = Annotated[str | None, Option(metavar="NAME", help="With --stdio: the agent, if not the first.")]
Url = Annotated[str | None, Option("--url", metavar="URL", help="Serve HTTP. Where callers reach it.")]
Issuer = Annotated[str | None, Option(metavar="URL", help="The OpenID provider whose tokens it takes.")]
Audience = Annotated[str | None, Option(metavar="NAME", help="Tokens' audience, if not the endpoint's URL.")]
UserFrom = Annotated[
    str | None, Option(metavar="MODULE:NAME", help="A function of a token's claims that returns the user.")
]
ConsoleClient = Annotated[
    str | None,
    Option(metavar="ID", help=f"Serve /console as this client. Its secret is in {CONSOLE_SECRET}."),
]
ConsoleScopes = Annotated[
    list[str] | None, Option("--console-scope", metavar="NAME", help="One that it asks for. Repeatable.")
]
Anonymous = Annotated[bool, Option("--anonymous", help="Serve HTTP with no authentication, on loopback.")]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="To listen on. By default, loopback.")]
Port = Annotated[int | None, Option(min=1, max=65535, help="By default, an http:// URL's own, or else 8000.")]
Origins = Annotated[
    list[str] | None, Option("--origin", metavar="URL", help="A web page that may call it. Repeatable.")
]
ApprovalUrl = Annotated[
    str | None, Option(metavar="URL", help="Your page for an approval, with {run} and {call} in it.")
]
MaxBody = Annotated[int | None, Option(min=1, help="Of one request: 4000000.")]
PerMinute = Annotated[int | None, Option(min=1, help="From one user: 1200.")]
MaxOpen = Annotated[int | None, Option(min=1, help="From one user at once: 32.")]
Drain = Annotated[int, Option(min=0, help="How long running calls may go on after SIGTERM.")]


@commands.command()
@command
async def serve(
    app: App,
    stdio: Stdio = False,
    user_id: As = None,
    permissions: Permissions = None,
    tenant: Tenant = None,
    agent: Agent = None,
    url: Url = None,
    issuer: Issuer = None,
    audience: Audience = None,
    user_from: UserFrom = None,
    console_client: ConsoleClient = None,
    console_scopes: ConsoleScopes = None,
    anonymous: Anonymous = False,
    host: Host = None,
    port: Port = None,
    origins: Origins = None,
    approval_url: ApprovalUrl = None,
    max_body_bytes: MaxBody = None,
    requests_per_minute: PerMinute = None,
    max_open_requests: MaxOpen = None,
    drain_seconds: Drain = 25,
    db: Db = None,
    keys: KeyFile = None,
) -> None:
    """Serve an agent's tools to MCP clients.

    Give --stdio for one client on this machine, or --url and --issuer for many over HTTP.
    It goes on until SIGTERM or Ctrl-C.
    """
    if [stdio, bool(issuer), anonymous].count(True) != 1 or stdio == bool(url):
        raise BadRequest(
            "Give --stdio, or --url with --issuer. On loopback, --url with --anonymous needs no provider."
        )
    limits = {
        "max_body_bytes": max_body_bytes,
        "requests_per_minute": requests_per_minute,
        "max_open_requests": max_open_requests,
    }
    _needs("--stdio", stdio, agent=agent)
    _needs("--url", url, host=host, port=port, origin=origins, **limits)
    _needs("--issuer", issuer, audience=audience, user_from=user_from, console_client=console_client)
    _needs("--console-client", console_client, console_scope=console_scopes)
    secret = os.environ.get(CONSOLE_SECRET, "")
    _needs(f"its secret in {CONSOLE_SECRET}", secret, console_client=console_client)
    _needs("--stdio or --anonymous", not issuer, **{"as": user_id})
    _needs("--as", user_id, permission=permissions, tenant=tenant)
    wire = _take_standard_streams() if stdio else None
    require_server_extra()
    loaded, user = _load(app, db, keys), _user(user_id, permissions, tenant)
    check_permission_flags(loaded, permissions)
    if wire:
        await _serve_stdio(loaded, agent, user, wire, approval_url, drain_seconds)
        return

    from counterfoil.orchestrator import web
    from counterfoil.orchestrator.web.asgi import Service
    from counterfoil.orchestrator.web.processes import serve_http

    assert url
    user_function = _import_function(user_from) if user_from else None
    service = web.service(
        loaded,
        url=url,
        authenticate=web.OIDC(issuer, audience=audience, user=user_function)
        if issuer
        else web.Anonymous(user),
        console=web.SignIn(console_client, secret, scopes=console_scopes or ()) if console_client else False,
        origins=origins or (),
        approval_url=approval_url,
        **{name: value for name, value in limits.items() if value},  # type: ignore[arg-type]
    )
    assert isinstance(service, Service)
    with _listen(url, host, port, anonymous=anonymous) as listener:
        async with loaded:
            host, port = listener.getsockname()[:2]
            say(f"Serving {service.url}/mcp on {host}, port {port}.", stderr=True)
            await serve_http(service, listener, drain_seconds)


def _needs(flag: str, is_given: object, **dependents: object) -> None:
    """A flag that would be ignored is refused, since someone may count on it."""
    for name, value in dependents.items():
        if value and not is_given:
            raise BadRequest(f"--{name.replace('_', '-')} needs {flag}.")


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """Before any user code runs. What it prints then goes to standard error, and it reads nothing."""
    incoming = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
    outgoing = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n", closefd=False)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return incoming, outgoing


def _load(name: str, db: str | None, keys: Path | None) -> Orchestrator:
    from counterfoil.orchestrator.app import setup_of

    app = application_to_serve(name, db, keys)
    if setup_of(app).store == ":memory:":
        say("Warning: the log is in memory, and will be lost. Give --db, or store=.", "yellow", stderr=True)
    return app


def _user(id: str | None, permissions: list[str] | None, tenant: str | None) -> Principal | None:
    from counterfoil.credentials import Principal

    return None if id is None else Principal(id, permissions or (), tenant or "default")


def _import_function(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise BadRequest(f"Can't load {name}: {error!r}. Give module:name, such as myapp:user_of.") from error


def _listen(url: str, host: str | None, port: int | None, *, anonymous: bool) -> socket.socket:
    from counterfoil.orchestrator.web.addresses import is_loopback
    from counterfoil.orchestrator.web.processes import listen

    address = urlsplit(url)
    is_direct = address.scheme == "http"  # and so on loopback, where no proxy comes between
    host = host or (address.hostname if is_direct else None) or "127.0.0.1"
    port = port or (address.port or 80 if is_direct else 8000)
    if anonymous and not is_loopback(host):
        raise BadRequest("--anonymous listens only on loopback. Leave out --host, or give --issuer.")
    return listen(host, port)


async def _serve_stdio(
    app: Orchestrator,
    agent: str | None,
    user: Principal | None,
    wire: tuple[TextIO, TextIO],
    approval_url: str | None,
    drain_seconds: int,
) -> None:
    from counterfoil.orchestrator.app import setup_of
    from counterfoil.orchestrator.web.addresses import check_approval_url
    from counterfoil.orchestrator.web.mcp_tools import ServedTools
    from counterfoil.orchestrator.web.processes import serve_stdio

    names = [each.name for each in setup_of(app).agents]
    if not names or agent not in (None, *names):
        raise BadRequest(
            f"Only an agent listed in Orchestrator(...) is served: {', '.join(names) or 'none'}."
        )
    check_approval_url(approval_url)
    async with app:
        await serve_stdio(ServedTools(app, approval_url), agent or names[0], user, wire, drain_seconds)
