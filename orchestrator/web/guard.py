"""What every request that acts for a user has to pass: its origin, its credentials and the limits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.orchestrator.app import Orchestrator, is_open
from counterfoil.orchestrator.errors import CounterfoilError, Forbidden, Unavailable
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.web.callers import (
    Anonymous,
    Authenticate,
    Caller,
    InvalidToken,
    Resource,
    bearer_token,
    identify,
)
from counterfoil.orchestrator.web.throttle import Throttle, TooManyRequests


class TooLarge(CounterfoilError):
    status = 413


@dataclass(frozen=True)
class Guard:
    authenticate: Authenticate | Anonymous
    origins: Collection[str]
    throttle: Throttle
    max_body_bytes: int


@dataclass(frozen=True)
class Guarded:
    """An ASGI application behind a guard. It finds the caller in `request.state.caller`."""

    app: ASGIApp
    guard: Guard
    resource: Resource
    metadata_url: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            caller = request.state.caller = await self._caller(request)
            with self.guard.throttle.admit(caller.user):
                body = await read_body(request, self.guard.max_body_bytes)
                await self.app(scope, _replaying(body, receive), send)
        except CounterfoilError as error:
            await self._refusal(request, error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _caller(self, request: Request) -> Caller:
        if any(origin not in self.guard.origins for origin in request.headers.getlist("origin")):
            raise Forbidden("Pages of this origin may not use this service.")
        caller = await identify(request, self.guard.authenticate, self.resource)
        if caller is None:
            raise InvalidToken("This service needs a valid access token.")
        return caller

    def _refusal(self, request: Request, error: CounterfoilError) -> Response:
        headers = {}
        if isinstance(error, InvalidToken):
            challenge = f'Bearer resource_metadata="{self.metadata_url}"'
            if bearer_token(request):  # RFC 6750 names no error to a request that had no token
                challenge += f', error="invalid_token", error_description="{error}"'
            headers["WWW-Authenticate"] = challenge
        elif isinstance(error, TooManyRequests):
            headers["Retry-After"] = str(error.retry_seconds)
        elif isinstance(error, Unavailable):
            headers["Retry-After"] = "1"
        return JSONResponse({"error": str(error)}, error.status, headers)


def require_open(app: Orchestrator, part: Literal["service", "console"]) -> None:
    if not is_open(app):
        logger.error("The %s's orchestrator is not open. Open it in your application's lifespan.", part)
        raise Unavailable("The service is not running.")


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    too_large = TooLarge(f"A request's body may take at most {max_bytes} bytes (max_body_bytes).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
