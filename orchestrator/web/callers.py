"""Who is calling. Every route that acts for a user goes through `identify`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.requests import Request

from counterfoil.credentials import Principal
from counterfoil.orchestrator.errors import CounterfoilError, Forbidden
from counterfoil.orchestrator.runtime.host import report
from counterfoil.orchestrator.web.addresses import is_loopback

Authenticate = Callable[[Request], Awaitable[Principal | None]]


class InvalidToken(CounterfoilError):
    """Its message goes into a header, so it never quotes the token."""

    status = 401


class Resource(NamedTuple):
    """What a request is for. An authenticator finds it in `request.state.resource`."""

    url: str
    has_permission_source: bool


@dataclass(frozen=True, slots=True)
class Caller:
    user: Principal | None
    client: str | None
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Anonymous:
    """No authentication: every program on this machine acts as `user`. Only on loopback."""

    user: Principal | None = None


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


async def identify(
    request: Request, authenticate: Authenticate | Anonymous, resource: Resource
) -> Caller | None:
    """None if the request has no credentials that count."""
    if isinstance(authenticate, Anonymous):
        # The name is checked too: a web page can make its own name lead to loopback.
        if not (request.client and is_loopback(request.client.host) and is_loopback(request.url.hostname)):
            raise Forbidden("This service has no authentication, so it answers only on loopback.")
        return Caller(authenticate.user, None)
    token = bearer_token(request)
    request.state.resource, request.state.client = resource, None
    try:
        user = await authenticate(request)
        _check_user(user, resource)
    except CounterfoilError:
        raise
    except Exception as error:
        report(
            "Authentication failed.", error, lambda text: text.replace(token, "[redacted]") if token else text
        )
        raise CounterfoilError("Authentication failed. The server's log has the cause.") from None
    return None if user is None else Caller(user, request.state.client, token)


def _check_user(user: object, resource: Resource) -> None:
    if not isinstance(user, Principal | None):
        raise TypeError(f"authenticate= must give a Principal or None, not a {type(user).__name__}.")
    if user and user.permissions and resource.has_permission_source:
        raise ValueError("With permission_source=, a Principal carries no permissions. Leave them out.")
