"""An OpenID provider, a server and a client, all on loopback."""

import asyncio
import base64
import json
import secrets
import socket
import time
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import httpx2
import uvicorn
from joserfc import jwt
from joserfc.jwk import ECKey
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from counterfoil.orchestrator.web import OIDC, service

http_client = partial(httpx2.AsyncClient, verify=False, timeout=30)  # loading certificates is slow


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def listening(make_app, lifespan="off"):
    """Serves `make_app(url)`, and gives that URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(make_app(url), log_config=None, lifespan=lifespan, ws="none")
        config.load()
        server = _Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])
        try:
            yield url
        finally:
            await server.shutdown()


class Provider:
    """It signs with joserfc, so that the library which verifies is not the one that signed."""

    def __init__(self):
        self.keys = [self.new_key()]
        self.is_down, self.key_fetches = False, 0
        self.exchanges, self.issued = [], {}
        self.exchange_answer = None

    @staticmethod
    def new_key():
        return ECKey.generate_key("P-256", {"kid": secrets.token_hex(4)})

    def app(self, url):
        self.url = url
        routes = [
            Route("/.well-known/openid-configuration", self._discovery),
            Route("/keys", self._keys),
            Route("/token", self._exchange, methods=["POST"]),
        ]
        return Starlette(routes=routes)

    def token(self, audience, sub="ann", *, key=None, header=None, **claims):
        """A claim or a header that is None is left out."""
        key = key or self.keys[-1]
        header = {"alg": "ES256", "typ": "at+jwt", "kid": key.kid} | (header or {})
        usual = {
            "iss": self.url,
            "aud": audience,
            "sub": sub,
            "client_id": "editor",
            "exp": time.time() + 600,
        }
        present = [
            {name: value for name, value in part.items() if value is not None}
            for part in (header, usual | claims)
        ]
        return jwt.encode(*present, key, algorithms=[header["alg"]], default_type=None)

    async def _discovery(self, request):
        document = {"issuer": self.url, "jwks_uri": f"{self.url}/keys", "token_endpoint": f"{self.url}/token"}
        return JSONResponse(document)

    async def _keys(self, request):
        self.key_fetches += 1
        keys = [key.as_dict(private=False) for key in self.keys]
        return JSONResponse({"keys": keys}, 500 if self.is_down else 200)

    async def _exchange(self, request):
        form = dict(await request.form())
        self.exchanges.append(
            form | {"client": base64.b64decode(request.headers["authorization"][6:]).decode()}
        )
        if self.exchange_answer:
            return JSONResponse(*self.exchange_answer(form["subject_token"]))
        sub = jwt.decode(form["subject_token"], self.keys[-1]).claims["sub"]
        token = self.token(form["resource"], sub)
        self.issued[token] = sub
        return JSONResponse({"access_token": token, "token_type": "Bearer", "expires_in": 600})


def serving(app, provider, **options):
    options.setdefault("authenticate", OIDC(provider.url))
    return listening(lambda url: service(app, url=url, **options))


@asynccontextmanager
async def connected(endpoint, token=None, mode="auto"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        http_client(headers=headers) as http,
        Client(streamable_http_client(endpoint, http_client=http), mode=mode) as client,
    ):
        yield client


@asynccontextmanager
async def signed_in(app, provider, scope, **options):
    """Ann's client, on a server of its own."""
    async with (
        serving(app, provider, **options) as url,
        connected(f"{url}/mcp", provider.token(f"{url}/mcp", scope=scope)) as client,
    ):
        yield client


async def post(endpoint, token=None, *, headers=None, **request):
    """One request, as a 2025 client would send it. By default it lists the tools."""
    sent = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    sent |= ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
    async with http_client() as http:
        request = request or {"json": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}}
        return await http.post(endpoint, headers=sent, **request)


def told(result):
    """What an error result says."""
    assert result.is_error
    return json.loads(result.content[0].text)


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def eventually(check):
    """For what another task or process does, and gives no sign of."""
    async with asyncio.timeout(30):
        while not (found := await check()):
            await asyncio.sleep(0.01)
    return found
