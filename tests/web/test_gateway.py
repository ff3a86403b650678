"""In front of another MCP server, with a token of each user."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from counterfoil.agents import DefinitionError, ToolError
from counterfoil.credentials import Principal
from counterfoil.orchestrator.web import TokenExchange
from tests.mcp.support import attempt, orchestrator
from tests.mcp.test_http import Service
from tests.web.support import connected, post, serving, signed_in, told

pytestmark = pytest.mark.anyio

RESOURCE = "https://orders.example/mcp"


@pytest.fixture
async def upstream():
    async with Service(sessions=False).running() as service:
        yield service


@asynccontextmanager
async def gateway(upstream, provider):
    exchange = TokenExchange(provider.url, client_id="gate", client_secret="s3:cret", resource=RESOURCE)
    async with orchestrator(upstream.declared(None, token=exchange)) as app:
        yield app


async def test_each_user_reaches_the_server_with_an_exchanged_token_that_nobody_sees(
    upstream, provider, caplog
):
    caplog.set_level(logging.INFO)
    upstream.together = asyncio.Barrier(2)

    async def calls_of(name):
        async with connected(f"{url}/mcp", tokens[name]) as client:
            return [
                await client.call_tool("write", {"do": do, "result": {name: 1}}) for do in ("echo", "fail")
            ]

    async with gateway(upstream, provider) as app, serving(app, provider) as url:
        tokens = {name: provider.token(f"{url}/mcp", name, scope="use") for name in ("ann", "bob")}
        results = await asyncio.gather(*map(calls_of, tokens))
        logged = [event.model_dump_json() for run in await app.runs() for event in run.events]

    assert len(upstream.calls) == 4
    assert all(provider.issued[token] in arguments["result"] for token, _, arguments in upstream.calls)
    assert sorted(form["subject_token"] for form in provider.exchanges) == sorted(tokens.values())
    assert {(form["grant_type"], form["resource"], form["client"]) for form in provider.exchanges} == {
        ("urn:ietf:params:oauth:grant-type:token-exchange", RESOURCE, "gate:s3%3Acret")
    }
    assert [echoed.content[0].text for echoed, _ in results] == ["You sent [redacted]"] * 2
    assert not any(token in str(upstream.requests) for token in tokens.values())
    everything = f"{results} {logged} {caplog.text}"
    assert not any(token.rpartition(".")[2] in everything for token in [*tokens.values(), *provider.issued])


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (lambda token: ({"error": "invalid_grant", "error_description": f"Bad {token}"}, 400), 403),
        (lambda token: ({"error": token}, 500), 503),
        (lambda token: ({"access_token": token, "token_type": "Bearer"}, 200), 503),
        (lambda token: ([token], 200), 503),
    ],
    ids=["refused", "down", "the same token", "nonsense"],
)
async def test_without_an_exchanged_token_nothing_is_sent(upstream, provider, caplog, answer, code):
    provider.exchange_answer = answer
    async with gateway(upstream, provider) as app, signed_in(app, provider, "use") as client:
        said = told(await client.call_tool("write"))
        [run] = await app.runs()
    assert (said["code"], upstream.calls, run.unknown) == (code, [], [])
    assert provider.url in caplog.text
    assert provider.exchanges[0]["subject_token"] not in f"{caplog.text} {run.calls}"


async def test_a_run_that_no_caller_is_behind_gets_no_token(upstream, provider):
    async with gateway(upstream, provider) as app, signed_in(app, provider, "use") as client:
        await client.call_tool("write")
        [served] = await app.runs()
        _, seen = await attempt(app, "write")
        gate = await app.open(user=Principal("user:ann", {"use"}), run_id=served.id, client="editor")
        assert (seen["code"], (await gate.call("write")).code, len(upstream.calls)) == (403, 403, 1)


async def test_a_hosts_token_function_that_fails_stops_the_call_and_leaks_nothing(upstream, caplog):
    async def token(ctx):
        match ctx.user.id:
            case "user:raises":
                raise KeyError("secret-token")
            case "user:unlinked":
                raise ToolError("Link your account.", 403)
            case "user:hangs":
                await asyncio.Event().wait()
        return "secret-token\r\nX-Admin: yes"

    async with orchestrator(upstream.declared(None, timeout=0.5, token=token)) as app:
        users = [Principal(f"user:{name}", {"use"}) for name in ("raises", "unlinked", "hangs", "garbles")]
        codes = [(await attempt(app, "write", user))[1]["code"] for user in users]
    assert (codes, upstream.calls) == ([503, 403, 503, 503], [])
    assert "secret-token" not in caplog.text
    with pytest.raises(DefinitionError, match="audience=None"):
        upstream.declared("orders", token=token)


async def test_an_argument_must_match_its_header_unless_the_tool_is_hidden(upstream, provider):
    async def ask(scope, region):
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        params = {"name": "write", "arguments": {"region": "eu"}, "_meta": meta}
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "write"}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        token = provider.token(f"{url}/mcp", scope=scope)
        return await post(f"{url}/mcp", token, headers=headers | {"Mcp-Param-Region": region}, json=body)

    async with orchestrator(upstream.declared()) as app, serving(app, provider) as url:
        assert (await ask("use", "eu")).json()["result"]["isError"] is False
        assert (await ask("use", "us")).status_code == 400
        assert "not supported" in (await ask("", "us")).json()["result"]["content"][0]["text"]
