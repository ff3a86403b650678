"""Who gets in, and how much they may ask."""

import asyncio
import time
from types import SimpleNamespace

import httpx2
import pytest
from joserfc.jwk import OctKey, RSAKey

from counterfoil.agents import DefinitionError
from counterfoil.credentials import Principal
from counterfoil.orchestrator.web import OIDC, Anonymous, service
from counterfoil.orchestrator.web import provider as keys
from counterfoil.relations import encode_id
from tests.web.shop import Shop
from tests.web.support import eventually, http_client, listening, post, serving

pytestmark = pytest.mark.anyio

SHIP = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "ship", "arguments": {"order_id": 1}},
}


@pytest.fixture
async def app():
    async with Shop().app() as app:
        yield app


@pytest.fixture
def quick_refetch(monkeypatch):
    monkeypatch.setattr(keys, "REFETCH_SECONDS", 0.05)


def listed(response):
    return [tool["name"] for tool in response.json()["result"]["tools"]]


async def test_a_client_with_no_token_is_shown_where_to_get_one(app, provider):
    async with serving(app, provider) as url, http_client() as http:
        refused, place = await post(f"{url}/mcp"), f"{url}/.well-known/oauth-protected-resource/mcp"
        assert refused.status_code == 401
        assert refused.headers["www-authenticate"] == f'Bearer resource_metadata="{place}"'
        assert (await http.get(f"{place}/audit")).json() == {
            "resource": f"{url}/mcp/audit",
            "authorization_servers": [provider.url],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["audit:use", "order:read"],
        }


async def test_a_bad_token_gets_401_with_the_cause_and_opens_no_gate(app, provider):
    async with serving(app, provider) as url:
        here, as_id_token = f"{url}/mcp", {"header": {"typ": "JWT"}, "client_id": None}
        secret = OctKey.generate_key(256, {"kid": provider.keys[0].kid})
        bad = [
            ("not a JWT", "opaque"),
            ("at most 32000", "x" * 32_001),
            ("another audience", provider.token("https://other.example/mcp")),
            ("no aud", provider.token(None)),
            ("another issuer", provider.token(here, iss="https://other.example")),
            ("expired", provider.token(here, exp=time.time() - 60)),
            ("no exp", provider.token(here, exp=None)),
            ("no sub", provider.token(here, None)),
            ("not valid", provider.token(here, nbf=time.time() + 60)),
            ("not valid", provider.token(here, key=provider.new_key(), header={"kid": provider.keys[0].kid})),
            ("public keys", provider.token(here, key=secret, header={"alg": "HS256"})),
            ("not an access token", provider.token(here, nonce="n", **as_id_token)),
            ("not an access token", provider.token(here, scope="order:read", at_hash="h", **as_id_token)),
            ("not an access token", provider.token(here, header={"typ": "logout+jwt"})),
            ("bound to a key", provider.token(here, cnf={"jkt": "k"})),
            ("can't be read", provider.token(here, scope=7)),
            ("can't be read", provider.token(here, "")),
            ("client is not text", provider.token(here, client_id=["a"])),
        ]
        for cause, token in bad:
            refused = await post(here, token)
            assert refused.status_code == 401, cause
            assert 'error="invalid_token"' in refused.headers["www-authenticate"]
            assert cause in refused.headers["www-authenticate"]
    assert await app.runs() == []


async def test_tokens_are_read_in_the_forms_that_providers_use(app, provider):
    provider.keys = [RSAKey.generate_key(2048, {"kid": "rsa"})]
    async with serving(app, provider) as url:
        here, odd = f"{url}/mcp", "ann#EXT# lee"
        untyped = {"alg": "PS256", "typ": "JWT", "kid": None}
        token = provider.token(
            [here, "other"], odd, header=untyped, client_id=None, azp="web", scp=["order:read"]
        )
        assert listed(await post(here, token)) == ["get_order"]
        assert (
            listed(await post(here, provider.token(here, "bob", header={"alg": "RS256"}, scope="*:*:*")))
            == []
        )
    found = [(run.user.id, run.client) for run in await app.runs()]
    assert found == [("user:bob", "editor"), (f"user:{encode_id(odd)}", "web")]


async def test_a_function_of_the_claims_makes_the_user_or_refuses_them(app, provider, caplog):
    async def user(claims):
        return Principal("user:ann", claims["roles"], "acme") if claims["roles"] else None

    async with serving(app, provider, authenticate=OIDC(provider.url, audience="shop", user=user)) as url:
        here = f"{url}/mcp"
        assert listed(await post(here, provider.token("shop", roles=["order:ship"], scope="order:read"))) == [
            "ship"
        ]
        assert (await post(here, provider.token("shop", roles=[]))).status_code == 403
        assert (await post(here, provider.token("shop"))).status_code == 500
        assert (await post(here, provider.token(here, roles=["order:ship"]))).status_code == 401
    assert "KeyError: 'roles'" in caplog.text
    assert [run.user.tenant for run in await app.runs()] == ["acme"]


async def test_a_new_key_is_taken_at_once_and_a_withdrawn_one_is_dropped(app, provider, quick_refetch):
    async with serving(app, provider) as url:
        old = provider.token(f"{url}/mcp")
        assert [(await post(f"{url}/mcp", old)).status_code for _ in range(3)] == [200] * 3
        assert provider.key_fetches == 1
        provider.keys = [provider.new_key()]
        assert (await post(f"{url}/mcp", provider.token(f"{url}/mcp"))).status_code == 200
        assert (await post(f"{url}/mcp", old)).status_code == 401


async def test_unknown_key_ids_do_not_flood_the_provider(app, provider):
    async with serving(app, provider) as url:
        tokens = [provider.token(f"{url}/mcp", header={"kid": f"made-up-{n}"}) for n in range(30)]
        began = time.monotonic()
        refusals = await asyncio.gather(*(post(f"{url}/mcp", token) for token in tokens))
        assert {refused.status_code for refused in refusals} == {401}
        assert provider.key_fetches <= 1 + (time.monotonic() - began) / keys.REFETCH_SECONDS


async def test_an_outage_gets_503_once_the_keys_are_old(app, provider, quick_refetch, monkeypatch):
    async def status(**header):
        return (await post(f"{url}/mcp", provider.token(f"{url}/mcp", header=header))).status_code

    async def is_back():
        return await status() == 200

    async with serving(app, provider) as url:
        assert await status() == 200
        provider.is_down = True
        assert (await status(kid="new"), await status()) == (503, 200)
        monkeypatch.setattr(keys, "MAX_AGE_SECONDS", 0)
        assert await status() == 503
        provider.is_down = False
        await eventually(is_back)


async def test_an_issuer_that_is_spelt_otherwise_is_named_in_the_log(app, provider, caplog):
    async with serving(app, provider, authenticate=OIDC(provider.url + "/")) as url:
        assert (await post(f"{url}/mcp", provider.token(f"{url}/mcp"))).status_code == 503
    assert "Give the issuer exactly as it does" in caplog.text


async def test_only_listed_origins_may_call(app, provider):
    page = "https://chat.example"
    async with serving(app, provider, origins=[f"{page}/"]) as url:
        token, origins = provider.token(f"{url}/mcp"), (url, page, "https://other.example", "null")
        answers = [await post(f"{url}/mcp", token, headers={"Origin": origin}) for origin in origins]
    assert [answer.status_code for answer in answers] == [200, 200, 403, 403]
    assert answers[1].headers["access-control-allow-origin"] == page


async def test_anonymous_mode_answers_only_on_loopback(app):
    async with listening(lambda url: service(app, url=url, authenticate=Anonymous())) as url:
        assert (await post(f"{url}/mcp")).status_code == 200
        assert (await post(f"{url}/mcp", headers={"Host": "other.example"})).status_code == 403
        assert (await post(f"{url}/mcp", headers={"X-Forwarded-For": "192.0.2.1"})).status_code == 403
    with pytest.raises(DefinitionError, match="loopback"):
        service(app, url="https://gate.example", authenticate=Anonymous())
    with pytest.raises(DefinitionError, match="authenticate= takes"):
        service(app, url=url, authenticate=None)


async def test_an_oversized_body_is_refused_before_it_has_been_sent(app, provider):
    async def chunks():
        yield b" " * 600
        yield b" " * 600

    async with serving(app, provider, max_body_bytes=1000) as url:
        token, address = provider.token(f"{url}/mcp"), httpx2.URL(url)
        assert "at most 1000 bytes" in (await post(f"{url}/mcp", token, content=chunks())).json()["error"]
        reader, writer = await asyncio.open_connection(address.host, address.port)
        head = f"POST /mcp HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: 999999999"
        writer.write(f"{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        writer.close()
        await writer.wait_closed()


async def test_a_flood_from_one_user_is_refused_and_leaves_others_alone(provider):
    shop = Shop()
    async with shop.app() as app, serving(app, provider, requests_per_minute=2, max_open_requests=1) as url:
        here = f"{url}/mcp"
        ann = provider.token(here, "ann", scope="order:ship")
        shipping = asyncio.create_task(post(here, ann, json=SHIP))
        await shop.entered.wait()
        assert "1 requests open at once" in (await post(here, ann)).json()["error"]
        shop.release.set()
        assert [(await shipping).status_code, (await post(here, ann)).status_code] == [200, 200]
        refused = await post(here, provider.token(here, "ann", client_id="another"))
        assert (refused.status_code, "2 requests a minute" in refused.text) == (429, True)
        assert 0 < int(refused.headers["retry-after"]) <= 30
        assert (await post(here, provider.token(here, "bob"))).status_code == 200


async def test_one_damaged_key_does_not_spoil_the_providers_others(app, provider):
    good = provider.keys[0]
    off_the_curve = good.as_dict(private=False) | {"kid": "damaged", "x": "A" * 43}
    provider.keys.append(SimpleNamespace(as_dict=lambda private: off_the_curve))
    async with serving(app, provider) as url:
        assert (await post(f"{url}/mcp", provider.token(f"{url}/mcp", key=good))).status_code == 200
