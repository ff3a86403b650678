"""Signing in at an OpenID provider, by the code flow with PKCE."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from counterfoil.agents import DefinitionError
from counterfoil.credentials import Principal
from counterfoil.credentials.verifier import MAX_AGE_SECONDS, TIMEOUT_SECONDS
from counterfoil.orchestrator.errors import BadRequest, Forbidden, Unavailable
from counterfoil.orchestrator.web.callers import Resource, identify
from counterfoil.orchestrator.web.console.doors import Cookie, Door, Endpoints
from counterfoil.orchestrator.web.console.rendering import render
from counterfoil.orchestrator.web.oidc import LEEWAY_SECONDS, OIDC
from counterfoil.orchestrator.web.provider import ALGORITHMS, FAILURES, Provider

logger = logging.getLogger("counterfoil")

MIN_SECRET_CHARACTERS = 24
ATTEMPT_SECONDS = 600
MOST_ATTEMPTS = 3
"""One browser may have this many tabs at the provider's page."""
MAX_PAGE_CHARACTERS = 600


@dataclass(frozen=True)
class SignIn:
    """The console as a client of the service's OpenID provider. Its redirect URI is `{url}/console/callback`.

    The secret also seals the session's cookie, so every replica that has it takes the same sign-in.
    `scopes` are asked for besides `openid`. After `lifetime`, the provider is asked again.
    """

    client_id: str
    client_secret: str = field(repr=False)
    _: KW_ONLY
    scopes: Sequence[str] = ()
    lifetime: timedelta = timedelta(hours=1)

    def __post_init__(self) -> None:
        if not isinstance(self.client_id, str) or not self.client_id.strip():
            raise DefinitionError("SignIn takes the id that the provider gave the console as its client")
        if not isinstance(self.client_secret, str) or len(self.client_secret) < MIN_SECRET_CHARACTERS:
            raise DefinitionError(
                f"SignIn takes the client's secret, of {MIN_SECRET_CHARACTERS} characters or more"
            )
        if isinstance(self.scopes, str):
            raise DefinitionError("scopes= takes a list, such as ['profile', 'groups']")
        if not isinstance(self.lifetime, timedelta) or self.lifetime < timedelta(seconds=1):
            raise DefinitionError("lifetime= takes a timedelta, such as timedelta(hours=1)")


class ProviderDoor(Door):
    """It takes no bearer token: an agent that holds its user's could approve its own calls."""

    can_sign_out = True

    def __init__(self, oidc: OIDC, settings: SignIn, resource: Resource) -> None:
        self.url, self._oidc, self._settings, self._resource = resource.url, oidc, settings, resource
        secret, seconds = settings.client_secret, int(settings.lifetime.total_seconds())
        self._session = Cookie("session", self.url, secret, seconds)
        self._attempts = Cookie("attempts", self.url, secret, ATTEMPT_SECONDS)
        self._scope = " ".join(dict.fromkeys(["openid", *settings.scopes]))
        self._provider, self._tls = Provider(oidc.issuer), httpx2.create_ssl_context()
        self._kept: tuple[Any, float] | None = None

    async def user(self, request: Request) -> Principal | None:
        held = self._session.read(request)
        return Principal(*held) if held else None

    def ask_to_sign_in(self, request: Request) -> Response:
        """A page, and no redirect, since the content policy lets no form lead to another host."""
        page = re.split(r"/console(?=/|$)", request.url.path, maxsplit=1)[-1]
        if is_reading := request.method == "GET":
            page += f"?{request.url.query}" if request.url.query else ""
        elif page.startswith("/runs/"):
            page = page.rpartition("/")[0]
        message = (
            "Your company's account opens the console."
            if is_reading
            else "Your sign-in had lapsed, so nothing was done."
        )
        query = urlencode({"page": page})
        return render(request, "sign_in.html", 401, message=message, query=query, at_once=is_reading)

    def endpoints(self) -> Endpoints:
        return [
            ("GET", "/sign-in", self._begin),
            ("GET", "/callback", self._finish),
            ("POST", "/sign-out", self._sign_out),
        ]

    async def _client(self) -> Any:
        """Kept for a while, so that visitors who have not signed in can't flood the provider through us."""
        if self._kept is None or time.monotonic() > self._kept[1] + MAX_AGE_SECONDS:
            self._kept = await self._new_client(), time.monotonic()
        return self._kept[0]

    async def _new_client(self) -> Any:
        """Discovery is ours, which insists on this very issuer, and on https."""
        async with self._provider.client() as http:
            names = "authorization_endpoint", "token_endpoint", "jwks_uri"
            addresses: dict[str, Any] = {name: await self._provider.discover(http, name) for name in names}
        options = {"code_challenge_method": "S256", "verify": self._tls, "timeout": TIMEOUT_SECONDS}
        return OAuth().register(
            "provider",
            client_id=self._settings.client_id,
            client_secret=self._settings.client_secret,
            client_kwargs={"scope": self._scope, **options},
            issuer=self._oidc.issuer,
            id_token_signing_alg_values_supported=list(ALGORITHMS),
            **addresses,
        )

    async def _begin(self, request: Request) -> Response:
        again = {"prompt": "login"} if "again" in request.query_params else {}
        try:
            client = await self._client()
        except FAILURES as error:
            raise self._outage(error) from None
        attempt = await client.create_authorization_url(f"{self.url}/callback", **again)
        page = request.query_params.get("page", "")
        attempt["page"] = page if page.startswith("/") and len(page.encode()) <= MAX_PAGE_CHARACTERS else ""
        response = RedirectResponse(attempt.pop("url"), 303)
        attempts = [*(self._attempts.read(request) or []), attempt]
        return self._attempts.write(response, attempts[-MOST_ATTEMPTS:])

    async def _finish(self, request: Request) -> Response:
        given, attempts = request.query_params, self._attempts.read(request) or []
        attempt = next((attempt for attempt in attempts if attempt["state"] == given.get("state")), None)
        if attempt is None:
            raise BadRequest("This sign-in was not begun in this browser, or took too long. Try again.")
        if "code" not in given:
            raise Forbidden(f"The provider did not sign you in: {given.get('error', 'no reason')[:80]}.")
        claims = await self._claims(given["code"], attempt)
        caller = await identify(
            request, lambda _: self._oidc._user_of(claims, self._resource), self._resource
        )
        assert caller and caller.user
        user, response = caller.user, RedirectResponse(self.url + attempt["page"], 303)
        self._attempts.write(response, [other for other in attempts if other is not attempt])
        return self._session.write(response, [user.id, sorted(user.permissions), user.tenant])

    async def _claims(self, code: str, attempt: dict[str, str]) -> dict[str, Any]:
        """The ID token's, and the scopes that were granted."""
        try:
            client = await self._client()
            token = await client.fetch_access_token(
                f"{self.url}/callback", code=code, code_verifier=attempt["code_verifier"]
            )
            claims = await client.parse_id_token(token, attempt["nonce"], leeway=LEEWAY_SECONDS)
        except AuthlibBaseError as error:
            logger.error("A sign-in at %s failed: %r", self._oidc.issuer, error)
            claims = None
        except FAILURES as error:
            raise self._outage(error) from None
        if not claims:
            raise Forbidden("The provider's answer was not accepted. Try again, or see the server's log.")
        return {**claims, "scope": token.get("scope", self._scope)}  # RFC 6749 leaves it out if all were

    def _outage(self, error: Exception) -> Unavailable:
        logger.error("The identity provider %s can't be used: %r", self._oidc.issuer, error)
        return Unavailable("The identity provider gave no answer. Try again.")

    async def _sign_out(self, request: Request) -> Response:
        page = render(request, "sign_in.html", message="You have signed out.", query="again", at_once=False)
        return self._session.clear(page)
