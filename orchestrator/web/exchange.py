"""Trading a caller's token for one that an upstream server takes (RFC 8693)."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote_plus
from weakref import WeakSet

import httpx2

from counterfoil.agents import DefinitionError, ToolContext, ToolError
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.web.provider import FAILURES, Provider

GRANT = "urn:ietf:params:oauth:grant-type:token-exchange"
ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
KEPT_TOKENS = 10_000
MAX_KEPT_SECONDS = 300
MARGIN_SECONDS = 30
"""A token with less time left is not used again."""
REFUSED = "The user has no access to this tool's service, so the call did not run."
UNAVAILABLE = "The identity provider gave no answer, so the call did not run. Try again later."

_callers_tokens: dict[str, list[str]] = {}
"""Those of the calls under way, by run. They are kept out of `ToolContext`, which every tool gets."""
_exchanges: "WeakSet[TokenExchange]" = WeakSet()


def has_exchange() -> bool:
    """Whether any tool in this process may need a caller's token. A function can wrap an exchange unseen."""
    return bool(_exchanges)


@contextmanager
def lending_token(run_id: str, token: str | None) -> Iterator[None]:
    """Let an exchange use a caller's token while their call lasts."""
    if token is None:
        yield
        return
    tokens = _callers_tokens.setdefault(run_id, [])
    tokens.append(token)
    try:
        yield
    finally:
        tokens.remove(token)
        if not tokens:
            del _callers_tokens[run_id]


class _Issued(NamedTuple):
    token: str
    good_until: float


class TokenExchange:
    """For `HttpServer(token=)`. It asks the provider for a token of the calling user, as this client.

    `resource` (a URL) or `audience` (the provider's name for it) says which server the token is for.
    """

    def __init__(
        self,
        issuer: str,
        *,
        client_id: str,
        client_secret: str,
        resource: str | None = None,
        audience: str | None = None,
        scope: str | None = None,
    ) -> None:
        if not (resource or audience):
            raise DefinitionError("Give resource= or audience=, so that the token is for one server alone")
        self._provider = Provider(issuer)
        self._credentials = quote_plus(client_id), quote_plus(client_secret)  # RFC 6749, section 2.3.1
        wanted = {"resource": resource, "audience": audience, "scope": scope}
        self._form = {"grant_type": GRANT, "subject_token_type": ACCESS_TOKEN}
        self._form |= {"requested_token_type": ACCESS_TOKEN}
        self._form |= {name: value for name, value in wanted.items() if value}
        self._endpoint: str | None = None
        self._issued: OrderedDict[bytes, _Issued] = OrderedDict()
        """By the hash of the caller's token, oldest first."""
        _exchanges.add(self)

    async def __call__(self, ctx: ToolContext) -> str:
        tokens = _callers_tokens.get(ctx.run_id)
        if not tokens:
            logger.warning("Run %s has no caller with a bearer token, so none was exchanged.", ctx.run_id)
            raise ToolError(REFUSED, 403)
        callers_token = tokens[-1]
        key = hashlib.sha256(callers_token.encode()).digest()
        issued = self._issued.get(key)
        if issued is None or issued.good_until <= time.monotonic():
            issued = self._issued[key] = await self._exchange(callers_token)
            self._issued.move_to_end(key)
            if len(self._issued) > KEPT_TOKENS:
                self._issued.popitem(last=False)
        return issued.token

    async def _exchange(self, callers_token: str) -> _Issued:
        try:
            async with self._provider.client() as client:
                self._endpoint = self._endpoint or await self._provider.discover(client, "token_endpoint")
                form = self._form | {"subject_token": callers_token}
                response = await client.post(self._endpoint, data=form, auth=self._credentials)
            if response.status_code in (400, 401, 403):
                logger.warning("%s refused an exchange: %s.", self._provider.issuer, _refusal(response))
                raise ToolError(REFUSED, 403)
            return _read(response.raise_for_status().json(), callers_token)
        except FAILURES as error:
            logger.error("%s exchanged no token: %s: %s", self._provider.issuer, type(error).__name__, error)
            raise ToolError(UNAVAILABLE, 503) from None


def _refusal(response: httpx2.Response) -> str:
    """Only a standard code is repeated, since the provider's own words may quote the token."""
    codes = "invalid_client", "invalid_grant", "invalid_request", "invalid_scope", "invalid_target"
    codes_of_setup = "unauthorized_client", "unsupported_grant_type"
    named = [code for code in (*codes, *codes_of_setup) if f'"{code}"' in response.text]
    return named[0] if named else f"status {response.status_code}"


def _read(answer: Any, callers_token: str) -> _Issued:
    token = answer.get("access_token") if isinstance(answer, dict) else None
    if not isinstance(token, str) or str(answer.get("token_type")).lower() != "bearer":
        raise ValueError("its answer holds no bearer token")
    if token == callers_token:
        raise ValueError("it gave the caller's own token back, which is never passed on")
    seconds = answer.get("expires_in")
    kept_seconds = min(seconds - MARGIN_SECONDS, MAX_KEPT_SECONDS) if isinstance(seconds, int) else 0
    return _Issued(token, time.monotonic() + kept_seconds)
