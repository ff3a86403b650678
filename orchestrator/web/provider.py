"""An OpenID provider: its discovery document and its signing keys."""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx2
import jwt

from counterfoil.credentials.verifier import MAX_AGE_SECONDS, REFETCH_SECONDS, TIMEOUT_SECONDS
from counterfoil.orchestrator.errors import Unavailable
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.orchestrator.web.addresses import secure_url

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
"""Only those with a private half: whoever can read a shared secret can sign with it."""
OUTAGE = "The identity provider gave no answer, so the token can't be checked. Try again."
FAILURES = httpx2.HTTPError, ValueError, TimeoutError

KeyName = tuple[str | None, str]
"""A token's `kid` and `alg`."""


class Provider:
    def __init__(self, issuer: str) -> None:
        secure_url(issuer, "The issuer")
        self.issuer = issuer
        self._tls = httpx2.create_ssl_context()

    def client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(verify=self._tls, timeout=TIMEOUT_SECONDS)

    async def discover(self, client: httpx2.AsyncClient, endpoint: str) -> str:
        """The address that the provider gives under this name."""
        document = await _get(client, f"{self.issuer.rstrip('/')}/.well-known/openid-configuration")
        if (named := document.get("issuer")) != self.issuer:
            raise ValueError(f"it calls itself {named!r:.200}. Give the issuer exactly as it does")
        return str(secure_url(document.get(endpoint, ""), f"Its {endpoint}"))


class SigningKeys:
    """Fetched when first needed, when old, and when a token names a new one."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._keys: Mapping[KeyName, jwt.PyJWK] = {}
        self._fetched_at = -math.inf
        """When the last fetch that succeeded began."""
        self._rest_until, self._last_failed = -math.inf, False
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, name: KeyName) -> jwt.PyJWK | None:
        """However many unknown keys are named, fetches are `REFETCH_SECONDS` apart.

        An unknown key waits for the next fetch, so that a token is never refused for being too new.
        """
        asked_at = time.monotonic()
        while self._fetched_at < (asked_at - MAX_AGE_SECONDS if name in self._keys else asked_at):
            if self._last_failed and time.monotonic() < self._rest_until:
                raise Unavailable(OUTAGE)
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._fetch())
            await asyncio.shield(self._fetching)
        return self._keys.get(name)

    async def _fetch(self) -> None:
        await asyncio.sleep(max(0, self._rest_until - time.monotonic()))
        began = time.monotonic()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._provider.client() as client:
                published = await _get(client, await self._provider.discover(client, "jwks_uri"))
            self._keys, self._fetched_at, self._last_failed = _read_keys(published), began, False
        except FAILURES as error:
            logger.error("The keys of %s can't be fetched: %r", self._provider.issuer, error)
            self._last_failed = True
        self._rest_until = time.monotonic() + REFETCH_SECONDS


async def _get(client: httpx2.AsyncClient, url: str) -> dict[str, Any]:
    document = (await client.get(url)).raise_for_status().json()
    if not isinstance(document, dict):
        raise ValueError(f"{url} gave no JSON object")
    return document


def _read_keys(published: Mapping[str, Any]) -> dict[KeyName, jwt.PyJWK]:
    listed = published.get("keys")
    if not isinstance(listed, list):
        raise ValueError("its key set has no list of keys")
    signing = [key for key in listed if isinstance(key, dict) and key.get("use", "sig") == "sig"]
    keys: dict[KeyName, jwt.PyJWK] = {}
    for key in signing:
        for algorithm in ALGORITHMS:
            if key.get("alg", algorithm) == algorithm:
                with suppress(jwt.PyJWTError, TypeError, ValueError):  # of another kind, or damaged
                    keys[key.get("kid"), algorithm] = jwt.PyJWK(key, algorithm)
    if len(signing) == 1:  # a token need not name the only key
        keys |= {(None, algorithm): key for (_, algorithm), key in keys.items()}
    return keys
