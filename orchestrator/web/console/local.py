"""The console by itself, on loopback, behind a link that works once."""

import socket
from collections.abc import Callable

from starlette.responses import RedirectResponse
from starlette.routing import Route, Router

from counterfoil.credentials import Principal
from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.web.asgi import MAX_BODY_BYTES, MAX_OPEN_REQUESTS, REQUESTS_PER_MINUTE
from counterfoil.orchestrator.web.console.doors import LinkDoor
from counterfoil.orchestrator.web.console.site import Console
from counterfoil.orchestrator.web.processes import serve_until_signal
from counterfoil.orchestrator.web.throttle import Throttle

DRAIN_SECONDS = 5


async def serve_locally(
    app: Orchestrator, operator: Principal, listener: socket.socket, announce: Callable[[str], None]
) -> None:
    host, port = listener.getsockname()
    door = LinkDoor(f"http://{host}{'' if port == 80 else f':{port}'}/console", operator)
    console = Console(app, door, Throttle(REQUESTS_PER_MINUTE, MAX_OPEN_REQUESTS), MAX_BODY_BYTES)
    site = Router([*console.routes(), Route("/", RedirectResponse("/console"))], redirect_slashes=False)
    announce(door.link)
    await serve_until_signal(site, listener, DRAIN_SECONDS)
