"""The console's routes, and what every request passes: its origin, its sign-in and the limits."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl, urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, Forbidden, NotFound
from counterfoil.orchestrator.web.console import access, approvals, overview, runs
from counterfoil.orchestrator.web.console.doors import Door
from counterfoil.orchestrator.web.console.rendering import ASSETS, render
from counterfoil.orchestrator.web.console.visit import AUDIT, OPERATE, Visit
from counterfoil.orchestrator.web.guard import read_body, require_open
from counterfoil.orchestrator.web.throttle import Throttle
from counterfoil.store import StoreError

logger = logging.getLogger("counterfoil")

Page = Callable[[Visit], Awaitable[Response]]
Endpoint = Callable[[Request], Awaitable[Response]]

PAGES: list[tuple[str, str, Page]] = [
    ("GET", "", approvals.inbox),
    ("GET", "/", approvals.inbox),
    ("GET", "/approvals", approvals.inbox),
    ("GET", "/approvals/{run}/{call}", approvals.show),
    ("POST", "/approvals/{run}/{call}", approvals.answer),
    ("GET", "/approvals/{run}/{call}/files/{number:int}", approvals.download),
    ("GET", "/runs", runs.find_runs),
    ("GET", "/runs/{run}", runs.show),
    ("GET", "/runs/{run}/data", runs.data),
    ("GET", "/runs/{run}/files/{number:int}", runs.download),
    ("POST", "/runs/{run}/cancel", runs.cancel),
    ("POST", "/runs/{run}/revoke", runs.revoke),
    ("GET", "/calls", runs.find_calls),
    ("GET", "/access", access.reach),
    ("GET", "/access/check", access.check),
    ("GET", "/access/tools", access.tools),
    ("GET", "/access/what-if", access.what_if),
    ("GET", "/overview", overview.show),
]
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with none at all, a form's Origin would be "null"
    "Cache-Control": "no-store",
}


class Console:
    """`door.url` is the console's public address, which ends in /console."""

    def __init__(self, app: Orchestrator, door: Door, throttle: Throttle, max_body_bytes: int) -> None:
        self._app, self._door, self._throttle, self._max_body_bytes = app, door, throttle, max_body_bytes
        address = urlsplit(door.url)
        self._origin, self._base = f"{address.scheme}://{address.netloc}", address.path

    def routes(self) -> list[BaseRoute]:
        endpoints: list[tuple[str, str, Endpoint]] = [
            *((method, path, partial(self._visit, page)) for method, path, page in PAGES),
            *self._door.endpoints(),
            ("GET", "/assets/{name}", _asset),
            ("GET", "/{rest:path}", _no_page),
        ]
        return [
            Route("/console" + path, partial(self._serve, endpoint), methods=[method])
            for method, path, endpoint in endpoints
        ]

    async def _serve(self, endpoint: Endpoint, request: Request) -> Response:
        request.state.base = self._base
        try:
            # A browser names the page that a form was sent from, and no page can change that.
            if request.method == "POST" and request.headers.getlist("origin") != [self._origin]:
                raise Forbidden(f"Only the console's own pages, at {self._door.url}, may send this form.")
            response = await endpoint(request)
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception as error:
            response = _refusal(request, error)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _visit(self, page: Page, request: Request) -> Response:
        require_open(self._app, "console")
        user = await self._door.user(request)
        if user is None:
            return self._door.ask_to_sign_in(request)
        with self._throttle.admit(user):
            held = self._door.grants or await self._app.permissions(user, [AUDIT, OPERATE])
            form = _form(await read_body(request, self._max_body_bytes))
            visit = Visit(self._app, request, form, user, held, self._door.can_sign_out)
            request.state.visit = visit
            return await page(visit)


def _form(body: bytes) -> dict[str, str]:
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=2000))
    except ValueError:
        raise BadRequest("The form can't be read. Load its page again.") from None


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, CounterfoilError) and error.status != 500:
        return render(request, "refusal.html", error.status, message=str(error))
    # Its text may name another tenant's run, or a database.
    logger.error("The console failed to answer.", exc_info=error)
    status = 503 if isinstance(error, StoreError) else 500
    return render(request, "refusal.html", status, message="The server's log has the cause.")


async def _asset(request: Request) -> Response:
    if (asset := ASSETS.get(request.path_params["name"])) is None:
        return await _no_page(request)
    is_this_version = request.query_params.get("v") == asset.version
    caching = {"Cache-Control": "max-age=31536000, immutable"} if is_this_version else {}
    return Response(asset.text, media_type=asset.media_type, headers=caching)


async def _no_page(_: Request) -> Response:
    raise NotFound("The console has no such page.")
