"""The ways of knowing who a visitor is: the host's function, or a link that works once."""

import json
import secrets
import zlib
from abc import ABC, abstractmethod
from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from counterfoil.credentials import Principal
from counterfoil.orchestrator.errors import Forbidden
from counterfoil.orchestrator.web.callers import Authenticate, Resource, identify
from counterfoil.orchestrator.web.console.rendering import render
from counterfoil.orchestrator.web.console.visit import AUDIT, OPERATE

Endpoints = list[tuple[str, str, Callable[[Request], Awaitable[Response]]]]
MAX_COOKIE_CHARACTERS = 4000
LINK_SESSION_SECONDS = 12 * 3600


class Cookie:
    """Encrypted and signed. Any process with the same secret and URL can read it, so none keeps a session."""

    def __init__(self, purpose: str, url: str, secret: str, seconds: int) -> None:
        key = HKDF(SHA256(), 32, None, f"{purpose} {url}".encode()).derive(secret.encode())
        self._fernet, self._seconds = Fernet(urlsafe_b64encode(key)), seconds
        self._is_secure = url.startswith("https:")
        # Browsers let no other host of the same domain set a cookie with this prefix. It needs the path "/".
        prefix, self._path = ("__Host-", "/") if self._is_secure else ("", urlsplit(url).path)
        self._name = f"{prefix}counterfoil-{purpose}-{sha256(url.encode()).hexdigest()[:8]}"

    def read(self, request: Request) -> Any:
        """None if it is missing, too old, or not ours."""
        try:
            sealed = request.cookies.get(self._name, "").encode()
            return json.loads(zlib.decompress(self._fernet.decrypt(sealed, self._seconds)))
        except InvalidToken:
            return None

    def write(self, response: Response, value: Any) -> Response:
        sealed = self._fernet.encrypt(zlib.compress(json.dumps(value).encode())).decode()
        if len(sealed) > MAX_COOKIE_CHARACTERS:
            raise Forbidden("You hold more permissions than fit in a cookie. Use permission_source=.")
        return self._set(response, sealed, self._seconds)

    def clear(self, response: Response) -> Response:
        return self._set(response, "", 0)

    def _set(self, response: Response, text: str, seconds: int) -> Response:
        response.set_cookie(self._name, text, seconds, path=self._path, secure=self._is_secure, httponly=True)
        return response


class Door(ABC):
    url: str
    can_sign_out = False
    grants: frozenset[str] = frozenset()
    """The console's own permissions, if whoever comes through holds them."""

    @abstractmethod
    async def user(self, request: Request) -> Principal | None: ...

    @abstractmethod
    def ask_to_sign_in(self, request: Request) -> Response: ...

    def endpoints(self) -> Endpoints:
        return []


class HostDoor(Door):
    def __init__(self, authenticate: Authenticate, resource: Resource) -> None:
        self.url, self._authenticate, self._resource = resource.url, authenticate, resource

    async def user(self, request: Request) -> Principal | None:
        caller = await identify(request, self._authenticate, self._resource)
        return caller.user if caller else None

    def ask_to_sign_in(self, request: Request) -> Response:
        message = "Sign in to the application that this console belongs to, and load this page again."
        return render(request, "sign_in.html", 401, message=message)


class LinkDoor(Door):
    """For one operator, who could read the log and sign with its key anyway."""

    grants = frozenset([AUDIT, OPERATE])

    def __init__(self, url: str, operator: Principal) -> None:
        self.url, self._operator, self._code, self._is_used = url, operator, secrets.token_urlsafe(24), False
        self.link = f"{url}/enter?code={self._code}"
        self._session = Cookie("session", url, secrets.token_hex(), LINK_SESSION_SECONDS)

    async def user(self, request: Request) -> Principal | None:
        return self._operator if self._session.read(request) else None

    def ask_to_sign_in(self, request: Request) -> Response:
        message = "Open the link that the command printed. If it has been used, run the command again."
        return render(request, "sign_in.html", 401, message=message)

    def endpoints(self) -> Endpoints:
        return [("GET", "/enter", self._enter)]

    async def _enter(self, request: Request) -> Response:
        inside = RedirectResponse(f"{self.url}/overview", 303)
        if self._session.read(request):
            return inside
        is_right = secrets.compare_digest(request.query_params.get("code", "").encode(), self._code.encode())
        if self._is_used or not is_right:
            raise Forbidden("This link is wrong, or has been used. Run the command again for another.")
        self._is_used = True
        return self._session.write(inside, True)
