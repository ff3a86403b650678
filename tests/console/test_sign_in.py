"""Signing in, with a provider that can be made to answer wrongly."""

import time
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from starlette.responses import JSONResponse

from counterfoil.orchestrator.web import OIDC, SignIn, service
from tests.console.desk import SERVE, Desk, refund, request_path, words
from tests.web.support import Provider, listening, signed_in, told

pytestmark = pytest.mark.anyio
URL = "https://agents.example.com"
SIGN_IN = SignIn("console", "s" * 32, lifetime=timedelta(minutes=10))


class SigningIn(Provider):
    """Its token endpoint gives the ID token in `self.id_token`."""

    async def _discovery(self, request):
        paths = {"jwks_uri": "/keys", "token_endpoint": "/token", "authorization_endpoint": "/auth"}
        return JSONResponse({"issuer": self.url} | {name: self.url + path for name, path in paths.items()})

    async def _exchange(self, request):
        answer = {"access_token": "opaque", "token_type": "Bearer", "scope": "openid counterfoil:audit"}
        return JSONResponse(answer | ({"id_token": self.id_token} if self.id_token else {}))


@pytest.fixture(scope="module")
async def provider():
    async with listening((provider := SigningIn()).app):
        yield provider


@pytest.fixture
def browser(desk, provider):
    site = service(desk.app, url=URL, authenticate=OIDC(provider.url), console=SIGN_IN)
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(site), base_url=f"{URL}/console")


async def sign_in(browser, provider, audience="console", **changes):
    asked = dict(parse_qsl(urlsplit((await browser.get("/sign-in")).headers["location"]).query))
    claims = {"nonce": asked["nonce"], "iat": int(time.time()), "header": {"typ": "JWT"}} | changes
    provider.id_token = audience and provider.token(audience, **claims)
    return await browser.get("/callback", params={"code": "any", "state": asked["state"]})


async def test_only_a_fresh_id_token_of_this_provider_for_this_attempt_signs_in(browser, provider):
    for wrong in [
        {"audience": None},
        {"audience": "another-client"},
        {"iss": "https://elsewhere.example"},
        {"nonce": "another"},
        {"exp": time.time() - 600},
        {"key": provider.new_key(), "header": {"kid": provider.keys[0].kid}},
    ]:
        assert (await sign_in(browser, provider, **wrong)).status_code == 403, wrong
    assert (await browser.get("/overview")).status_code == 401
    cookie = (await sign_in(browser, provider)).headers.get_list("set-cookie")[-1]
    assert cookie.startswith("__Host-") and "Secure" in cookie
    assert "user:ann" in words(await browser.get("/overview"))


async def test_a_sign_in_lapses_and_a_bearer_token_is_none(browser, provider, desk, monkeypatch):
    path, token = request_path(await desk.ask(refund())), provider.token(f"{URL}/console", scope="a")
    assert (await browser.get("/runs", headers={"Authorization": f"Bearer {token}"})).status_code == 401
    await sign_in(browser, provider)
    kept, later = "; ".join(f"{name}={value}" for name, value in browser.cookies.items()), time.time() + 660
    assert (await browser.get("/runs", headers={"Cookie": kept})).status_code == 200
    monkeypatch.setattr(time, "time", lambda: later)
    lapsed = await browser.post(path, data={"answer": "approve"}, headers={"Cookie": kept, "Origin": URL})
    assert lapsed.status_code == 401 and "nothing was done" in words(lapsed)


async def test_an_mcp_client_is_given_the_requests_page(provider):
    async with (
        Desk(entry="clerk").opened() as desk,
        signed_in(desk.app, provider, SERVE, console=SIGN_IN) as client,
    ):
        waiting = told(await client.call_tool("mail_invoice", {"order_id": 7, "to": "a@b.example"}))
        [call] = (await desk.app.runs())[0].pending
    [link] = waiting["links"]
    assert link.endswith(f"/console/approvals/{call.run_id}/{call.id}")
