"""What an MCP client sees of an agent."""

import json
from base64 import b64decode
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from mcp import MCPError

from counterfoil.agents import Agent, File, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.web import OIDC, Anonymous, service
from tests.web.shop import BOSS, BOTH, Shop
from tests.web.support import connected, http_client, listening, names, post, serving, signed_in, told

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_two_users_see_different_tools_and_get_different_verdicts(provider, mode):
    shop = Shop()
    async with shop.app() as app, serving(app, provider) as url:
        endpoint = f"{url}/mcp"
        async with (
            connected(endpoint, provider.token(endpoint, "ann", scope=BOTH), mode) as ann,
            connected(endpoint, provider.token(endpoint, "bob", scope="order:read"), mode) as bob,
        ):
            assert ann.protocol_version == {"auto": "2026-07-28", "legacy": "2025-11-25"}[mode]
            assert (await names(ann), await names(bob)) == (["get_order", "refund"], ["get_order"])
            assert (await bob.list_tools()).tools[0].annotations.read_only_hint is True
            order = await bob.call_tool("get_order", {"order_id": 7})
            paid = await ann.call_tool("refund", {"order_id": 7, "amount": 5})
            refused = await bob.call_tool("refund", {"order_id": 7, "amount": 5})

        assert (
            order.structured_content
            == json.loads(order.content[0].text)
            == {"id": 7, "seen_by": "default/user:bob"}
        )
        assert (paid.is_error, paid.content[0].text) == (False, "refunded")
        assert told(refused)["code"] == 400
        assert shop.refunds == [(7, 5)]
        [run] = await app.runs(user="user:bob")
        assert (run.client, run.status, [each.tool for each in run.denials]) == ("editor", "open", ["refund"])
        assert (await app.replay(run.id)).identical


async def test_hidden_external_and_unknown_tools_get_one_answer(provider):
    async with Shop().app() as app, signed_in(app, provider, "order:read") as client:
        answers = [told(await client.call_tool(name)) for name in ("refund", "theirs", "nothing")]
    assert answers == [{"status": "ERROR", "code": 400, "message": "This tool is not supported."}] * 3


async def test_only_listed_agents_are_served_each_under_its_own_audience(provider):
    async with Shop().app() as app, serving(app, provider) as url:
        audit = f"{url}/mcp/audit"
        async with connected(audit, provider.token(audit, scope=f"audit:use {BOTH}")) as client:
            assert await names(client) == ["get_order"]
        async with connected(audit, provider.token(audit, scope=BOTH)) as client:
            with pytest.raises(MCPError, match="audit is not allowed"):
                await client.list_tools()
            assert told(await client.call_tool("get_order", {"order_id": 1}))["code"] == 403
        assert len(await app.runs(status="failed")) == 1
        assert (await post(audit, provider.token(f"{url}/mcp", scope="audit:use"))).status_code == 401
        assert (await post(f"{url}/mcp/clerk", provider.token(f"{url}/mcp/clerk"))).status_code == 404


async def test_a_call_that_needs_an_approval_is_answered_at_once_and_uses_it_once(provider):
    shop, big = Shop(), {"order_id": 7, "amount": 500}
    page = "https://desk.example/{run}/{call}"
    async with shop.app() as app, signed_in(app, provider, BOTH, approval_url=page) as client:
        waiting = told(await client.call_tool("refund", big))
        assert told(await client.call_tool("refund", big)) == waiting
        [request] = await app.approvals(by=BOSS)
        assert (waiting["run"], waiting["requests"]) == (request.run_id, [request.id])
        assert waiting["links"] == [f"https://desk.example/{request.run_id}/{request.id}"]
        assert "Repeat it later" in waiting["message"]

        await app.approve(request.run_id, request.id, by=BOSS)
        assert shop.refunds == []
        assert not (await client.call_tool("refund", big)).is_error
        assert told(await client.call_tool("refund", big))["requests"] != [request.id]
    assert shop.refunds == [(7, 500)]


async def test_a_client_hands_work_to_one_of_our_agents(provider):
    shop, task = Shop(), {"agent": "clerk", "task": "Refund order 9."}
    async with shop.app() as app, signed_in(app, provider, f"clerk:use {BOTH}") as client:
        assert "delegate" in await names(client)
        waiting = told(await client.call_tool("delegate", task))
        assert "links" not in waiting
        await app.approve(waiting["run"], waiting["requests"][0], by=BOSS)
        assert "Paid." in (await client.call_tool("delegate", task)).content[0].text
    assert shop.refunds == [(9, 500)]


async def test_it_is_mounted_in_a_hosts_application_with_the_hosts_own_authentication():
    app = Shop().app()

    async def authenticate(request):
        request.state.client = "intranet"
        is_ann = request.headers.get("authorization") == "Bearer anns-session"
        return Principal("user:ann", {"order:read"}, tenant="acme") if is_ann else None

    @asynccontextmanager
    async def lifespan(_):
        async with app:
            yield

    def host(url):
        api = FastAPI(lifespan=lifespan)
        api.mount(
            "/agents",
            service(app, url=f"{url}/agents", authenticate=authenticate, issuer="https://id.example"),
        )
        return api

    async with listening(host, lifespan="on") as url, http_client() as http:
        async with connected(f"{url}/agents/mcp", "anns-session") as client:
            order = await client.call_tool("get_order", {"order_id": 1})
        assert order.structured_content["seen_by"] == "acme/user:ann"
        assert [run.client for run in await app.runs()] == ["intranet"]
        refused = await post(f"{url}/agents/mcp", "another")
        metadata = (await http.get(refused.headers["www-authenticate"].split('"')[1])).json()
        assert metadata["resource"] == f"{url}/agents/mcp"
        assert metadata["authorization_servers"] == ["https://id.example"]


async def test_served_by_itself_it_opens_its_orchestrator():
    ann = Anonymous(Principal("user:ann", {"order:read"}))
    async with (
        listening(lambda url: service(Shop().app(), url=f"{url}/a/mcp", authenticate=ann), "on") as url,
        connected(f"{url}/a/mcp") as client,
    ):
        assert await names(client) == ["get_order"]


async def test_health_follows_the_orchestrator_and_needs_no_token(provider):
    app = Shop().app()
    async with serving(app, provider, authenticate=OIDC(provider.url)) as url, http_client() as http:
        token = provider.token(f"{url}/mcp")
        for _ in range(2):
            assert (await http.get(f"{url}/health")).status_code == 503
            assert (await post(f"{url}/mcp", token)).status_code == 503
            async with app:
                assert (await http.get(f"{url}/health")).json() == {"status": "ok"}
                assert (await post(f"{url}/mcp", token)).json()["result"] == {"tools": []}


async def test_a_tools_files_reach_the_client(provider):
    @tool(public=True, read_only=True)
    def scans() -> list[File]:
        """The papers of an order."""
        return [File(b"photo", "image/png"), File(b"invoice", "application/pdf", name="7.pdf")]

    async with Orchestrator(Agent("desk", tools=[scans])) as app, signed_in(app, provider, "") as client:
        text, image, pdf = (await client.call_tool("scans")).content
    assert "7.pdf" in text.text
    assert (image.mime_type, b64decode(image.data)) == ("image/png", b"photo")
    assert (pdf.resource.mime_type, b64decode(pdf.resource.blob)) == ("application/pdf", b"invoice")


async def test_a_repeated_call_runs_once_on_the_approvers_arguments_and_says_so(provider):
    shop, big = Shop(), {"order_id": 7, "amount": 500}
    async with shop.app() as app, signed_in(app, provider, BOTH) as client:
        waiting = told(await client.call_tool("refund", big))
        await app.approve(waiting["run"], waiting["requests"][0], by=BOSS, arguments={"amount": 250})
        assert (
            await client.call_tool("refund", {**big, "amount": 250})
        ).is_error  # another call, which waits
        result = await client.call_tool("refund", big)
        assert json.loads(result.content[-1].text)["edited_arguments"] == {"order_id": 7, "amount": 250}
        assert (await client.call_tool("refund", big)).is_error
    assert shop.refunds == [(7, 250)]
