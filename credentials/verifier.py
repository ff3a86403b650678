"""What a downstream service needs to accept a token."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from counterfoil.credentials.claims import (
    Claims,
    Detail,
    check,
    decode,
    digest,
    plain,
    unknown_key,
    unmet_constraint,
)
from counterfoil.credentials.errors import TokenError, UnknownKey
from counterfoil.credentials.keys import Keys
from counterfoil.credentials.values import point, show

REFETCH_SECONDS = 1
"""The least time between fetches for unknown keys, so that made-up tokens can't flood the issuer."""
MAX_AGE_SECONDS = 300
"""A key that the issuer withdraws is accepted for at most this long."""
TIMEOUT_SECONDS = 5

Jwks = Mapping[str, Any]


class Verifier:
    """Checks tokens with public keys alone: a key set, a function that returns one, or its URL.

    Threads may share one. A fetch blocks, so with a URL call `verify` from a worker thread.
    """

    def __init__(
        self, jwks: Jwks | Callable[[], Jwks] | str, *, audience: str, issuer: str = "counterfoil"
    ) -> None:
        self.audience, self.issuer = audience, issuer
        if isinstance(jwks, str):
            import jwt

            if not jwks.startswith(("https://", "http://")):
                raise ValueError("jwks must be an http(s) URL, a key set, or a function that returns one")
            jwks = jwt.PyJWKClient(jwks, cache_jwk_set=False, timeout=TIMEOUT_SECONDS).fetch_data
        self._keys = _Published(jwks) if callable(jwks) else Keys.from_jwks(jwks)

    def verify(
        self,
        token_text: str,
        *,
        tool: str | None = None,
        arguments: Mapping[str, object] | None = None,
        permission: str | None = None,
        now: float | None = None,
    ) -> Claims:
        """The token's claims, or a TokenError. Of `tool`, `arguments` and `permission`, pass all you can."""
        now = time.time() if now is None else now
        try:
            keys = self._keys
            claims = decode(token_text, keys) if isinstance(keys, Keys) else keys.decode(token_text, now)
        except UnknownKey as error:
            raise unknown_key(error) from None
        check(claims, issuer=self.issuer, audience=self.audience, now=now)
        if permission is not None and not claims.has(permission):
            raise TokenError(f"the token lacks the permission {show(permission)}", "not_allowed")
        if tool is None and arguments is not None:
            if claims.call is None:
                raise TokenError("to check arguments against an agent's token, name the tool", "not_allowed")
            (tool,) = claims.tools
        if tool is not None:
            if (detail := claims.detail(tool)) is None:
                raise TokenError(f"the token doesn't allow the tool {show(tool)}", "not_allowed")
            if arguments is not None and (problem := _problem(detail, arguments)):
                raise TokenError(problem, "not_allowed")
        return claims


class _Published:
    """The issuer's keys, fetched when first needed, when old, and when a token names a new one."""

    def __init__(self, source: Callable[[], Jwks]) -> None:
        self._source = source
        self._keys: Keys | None = None
        self._fetched_at = self._refetch_after = self._retry_after = -math.inf
        self._lock = threading.Lock()

    def decode(self, text: str, now: float) -> Claims:
        keys = self._fresh(now)
        if keys is None:
            with self._lock:
                keys = self._fresh(now) or self._fetch(now)
            return decode(text, keys)
        try:
            return decode(text, keys)
        except UnknownKey:
            with self._lock:
                if not _too_soon(now, self._refetch_after):
                    started = time.monotonic()
                    self._fetch(now)
                    self._refetch_after = _rest_until(now, started)
            return decode(text, self._keys or keys)

    def _fresh(self, now: float) -> Keys | None:
        return self._keys if abs(now - self._fetched_at) < MAX_AGE_SECONDS else None

    def _fetch(self, now: float) -> Keys:
        if _too_soon(now, self._retry_after):
            raise TokenError("the issuer's keys could not be fetched a moment ago", "unavailable")
        started = time.monotonic()
        try:
            self._keys = Keys.from_jwks(self._source())
        except Exception as error:
            self._retry_after = _rest_until(now, started)
            raise TokenError("the issuer's keys can't be fetched or read", "unavailable") from error
        self._fetched_at = now
        return self._keys


def _rest_until(now: float, started: float) -> float:
    """Counted from a fetch's end, or the threads that queued behind a slow one would each repeat it."""
    return now + time.monotonic() - started + REFETCH_SECONDS


def _too_soon(now: float, until: float) -> bool:
    return 0 < until - now < MAX_AGE_SECONDS  # a clock that is set far back must not stop all fetching


def _problem(detail: Detail, arguments: Mapping[str, object]) -> str | None:
    try:
        values = plain(arguments)
    except ValueError:
        return "the arguments must be JSON values, with finite numbers"
    if unmet := unmet_constraint(detail, values):
        return f"the token needs {unmet}"
    if detail.type == "tools":
        return None
    bound = detail.arguments.keys() | detail.digests.keys()
    if missing := bound - values.keys():
        return f"the token is for a call that also has the argument {show(min(missing))}"
    for name, value in arguments.items():
        if name not in bound:
            return f"the token is for a call without the argument {show(name)}"
        if name in detail.digests:
            same = digest(value) == detail.digests[name]
        else:
            same = _same(value, detail.arguments[name])
        if not same:
            return f"the token is for another value of {show(name)}"
    return None


def _same(given: object, signed: object) -> bool:
    """Text must match as text. A service's own Decimal, date or datetime is compared by what it means."""
    if isinstance(given, Decimal | date):
        return (found := point(plain(given))) is not None and found == point(signed)
    if isinstance(given, BaseModel):
        given = given.model_dump()
    if isinstance(given, Mapping):
        return (
            isinstance(signed, dict)
            and {str(key) for key in given} == signed.keys()
            and all(_same(item, signed[str(key)]) for key, item in given.items())
        )
    if isinstance(given, list | tuple):
        return isinstance(signed, list) and len(given) == len(signed) and all(map(_same, given, signed))
    value = plain(given)
    return value == signed and isinstance(value, bool) == isinstance(signed, bool)
