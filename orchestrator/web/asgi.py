"""The service's routes, and its start and end."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil import store as db
from counterfoil.agents import DefinitionError
from counterfoil.orchestrator.app import Orchestrator, dispatcher_of, is_open, setup_of
from counterfoil.orchestrator.errors import Unavailable
from counterfoil.orchestrator.web.addresses import check_approval_url, is_loopback, origin_of, secure_url
from counterfoil.orchestrator.web.callers import Anonymous, Authenticate, Resource
from counterfoil.orchestrator.web.chat.endpoint import ChatEndpoint
from counterfoil.orchestrator.web.console.doors import Door, HostDoor
from counterfoil.orchestrator.web.console.sign_in import ProviderDoor, SignIn
from counterfoil.orchestrator.web.console.site import Console
from counterfoil.orchestrator.web.guard import Guard, Guarded, require_open
from counterfoil.orchestrator.web.mcp_http import McpEndpoints
from counterfoil.orchestrator.web.oidc import OIDC
from counterfoil.orchestrator.web.throttle import Throttle

METADATA = "/.well-known/oauth-protected-resource"
HEALTH_SECONDS = 2
DRAIN_SECONDS = 25
MAX_BODY_BYTES = 4_000_000
REQUESTS_PER_MINUTE = 1_200
MAX_OPEN_REQUESTS = 32


def service(
    app: Orchestrator,
    *,
    url: str,
    authenticate: Authenticate | Anonymous,
    issuer: str | None = None,
    console: SignIn | bool = False,
    origins: Iterable[str] = (),
    approval_url: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    requests_per_minute: int = REQUESTS_PER_MINUTE,
    max_open_requests: int = MAX_OPEN_REQUESTS,
) -> ASGIApp:
    """An ASGI application that serves the agents' tools at `/mcp` and `/mcp/NAME`, and a chat at `/chat`.

    `url` is where callers reach it. `authenticate` is `OIDC(...)`, or your own `async (request)` that
    returns a Principal or None. With your own, `issuer` tells clients where to get a token.
    `console` adds pages for people at `/console`: `SignIn(...)` with `OIDC`, or True with your own function.
    `origins` are the web pages, besides its own, that may call it. The limits on requests are per user.
    """
    address = secure_url(url, "The service's URL")
    if address.query:
        raise DefinitionError("The service's URL may hold no query")
    _check_authentication(app, authenticate, address.host)
    check_approval_url(approval_url)
    if not all(type(n) is int and n > 0 for n in (max_body_bytes, requests_per_minute, max_open_requests)):
        raise DefinitionError("A limit on requests is a whole number from 1")
    if isinstance(origins, str):
        raise DefinitionError("origins= takes a list, such as ['https://chat.example.com']")
    pages = [origin_of(secure_url(origin, "An origin")) for origin in origins]
    throttle = Throttle(requests_per_minute, max_open_requests)
    guard = Guard(authenticate, {origin_of(address), *pages}, throttle, max_body_bytes)
    path = (address.path or "").rstrip("/").removesuffix("/mcp")
    issuer = issuer or getattr(authenticate, "issuer", None)
    console_routes = []
    if console:
        place = Resource(f"{origin_of(address)}{path}/console", setup_of(app).permission_source is not None)
        console_routes = Console(app, _door(authenticate, console, place), throttle, max_body_bytes).routes()
        approval_url = approval_url or place.url + "/approvals/{run}/{call}"
    return Service(app, origin_of(address), path, guard, issuer, approval_url, console_routes)


def _door(authenticate: Authenticate | Anonymous, console: SignIn | bool, place: Resource) -> Door:
    if isinstance(authenticate, Anonymous):
        raise DefinitionError(
            "With no authentication, an agent could approve itself. Run counterfoil console"
        )
    if isinstance(authenticate, OIDC) and isinstance(console, SignIn):
        return ProviderDoor(authenticate, console, place)
    if not isinstance(authenticate, OIDC) and console is True:
        return HostDoor(authenticate, place)
    raise DefinitionError("console= takes SignIn(id, secret) with OIDC(...), and True with your own function")


def _check_authentication(app: Orchestrator, authenticate: object, host: str | None) -> None:
    if not isinstance(authenticate, Anonymous):
        if not callable(authenticate):
            raise DefinitionError("authenticate= takes OIDC(issuer), or an async function of the request")
    elif not is_loopback(host):
        raise DefinitionError("A service with no authentication must have a URL on loopback")
    elif authenticate.user and authenticate.user.permissions and setup_of(app).permission_source:
        raise DefinitionError("With permission_source=, a user carries no permissions. Leave them out")


class Service:
    def __init__(
        self,
        app: Orchestrator,
        origin: str,
        path: str,
        guard: Guard,
        issuer: str | None,
        approval_url: str | None,
        console_routes: list[BaseRoute],
    ) -> None:
        self._app, self._guard, self._issuer, self._approval_url = app, guard, issuer, approval_url
        self.url, self._agents = origin + path, [agent.name for agent in setup_of(app).agents]
        if not self._agents:
            raise DefinitionError("This orchestrator has no agent to serve. Give it your agents")
        self._endpoints: McpEndpoints | None = None
        routes: list[BaseRoute] = [Route("/health", self._health), *self._mcp_routes("/mcp", self._agents[0])]
        for agent in self._agents:
            routes += self._mcp_routes(f"/mcp/{agent}", agent)
        routes += self._chat_routes() + console_routes
        if path:  # for a proxy that leaves it in
            routes.append(Mount(path, routes=list(routes)))
        self._router = CORSMiddleware(
            Router(routes, redirect_slashes=False, lifespan=self._lifespan),
            allow_origins=list(guard.origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["WWW-Authenticate", "Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def drain(self, seconds: float) -> None:
        if self._endpoints:
            await self._endpoints.tools.drain(seconds)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        """Served by itself, it opens its orchestrator. Mounted, it is given no lifespan."""
        async with AsyncExitStack() as stack:
            if not is_open(self._app):
                await stack.enter_async_context(self._app)
                stack.push_async_callback(self.drain, DRAIN_SECONDS)
            self._mcp()
            yield

    def _mcp(self) -> McpEndpoints:
        require_open(self._app, "service")
        if self._endpoints is None or self._endpoints.dispatcher is not dispatcher_of(self._app):
            most_bytes = self._guard.max_body_bytes
            self._endpoints = McpEndpoints(self._app, self._agents, self._approval_url, most_bytes)
        return self._endpoints

    def _mcp_routes(self, path: str, agent: str) -> list[BaseRoute]:
        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await self._mcp().handle(agent, scope, receive, send)

        return [Route(path, self._guarded(path, handle)), *self._metadata_routes(path, agent)]

    def _chat_routes(self) -> list[BaseRoute]:
        setup, routes = setup_of(self._app), list[BaseRoute]()
        names = [agent.name for agent in setup.agents if (setup.models or {}).get(agent.name, agent.model)]
        paths = [("/chat", name) for name in names[:1]] + [(f"/chat/{name}", name) for name in names]
        for path, agent in paths:
            endpoint = ChatEndpoint(self._app, agent, self.url + path, self._approval_url)
            routes += endpoint.routes(path, partial(self._guarded, path)) + self._metadata_routes(path, agent)
        return routes

    def _resource(self, path: str) -> Resource:
        return Resource(self.url + path, setup_of(self._app).permission_source is not None)

    def _guarded(self, path: str, handle: ASGIApp) -> ASGIApp:
        return Guarded(handle, self._guard, self._resource(path), self.url + METADATA + path)

    def _metadata_routes(self, path: str, agent: str) -> list[BaseRoute]:
        if isinstance(self._guard.authenticate, Anonymous):
            return []
        return [Route(METADATA + path, partial(self._metadata, self._resource(path), agent))]

    async def _metadata(self, resource: Resource, agent: str, _: Request) -> Response:
        """RFC 9728: where a client gets a token, and what it should ask for."""
        document: dict[str, Any] = {"resource": resource.url, "bearer_methods_supported": ["header"]}
        if self._issuer:
            document["authorization_servers"] = [self._issuer]
        if not resource.has_permission_source and is_open(self._app):
            permissions = dispatcher_of(self._app).services.catalogue.permissions(agent)
            if permissions:
                document["scopes_supported"] = sorted(permissions)
        return JSONResponse(document)

    async def _health(self, _: Request) -> Response:
        """The provider is left out: its outage would take every replica out of service at once."""
        try:
            async with asyncio.timeout(HEALTH_SECONDS):
                await self._mcp().dispatcher.log.store.head("health")
        except (Unavailable, db.StoreError, TimeoutError):
            return JSONResponse({"status": "unavailable"}, 503)
        return JSONResponse({"status": "ok"})
