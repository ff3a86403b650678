"""A chat's run, once someone has answered it in the console."""

from weakref import WeakSet

import pytest

from counterfoil.agents import Agent, Approval, ToolContext, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.web import TokenExchange, exchange
from tests.chat.support import USERS, chatting, resolved
from tests.web.support import Provider, listening

pytestmark = pytest.mark.anyio


@pytest.fixture
async def paying():
    """An orchestrator whose tool needs an approval and the caller's token."""
    provider = Provider()
    provider.exchange_answer = lambda token: ({"access_token": f"of-{token}", "token_type": "Bearer"}, 200)

    @tool(permission="order:refund", approval=Approval("refund:approve"))
    async def pay(ctx: ToolContext) -> str:
        return await token(ctx)

    async with listening(provider.app) as url:
        token = TokenExchange(url, client_id="chat", client_secret="secret", audience="bank")
        async with Orchestrator(
            Agent("clerk", model=ScriptedModel([call(pay), "Done."]), tools=[pay])
        ) as app:
            yield app


async def approve(client, request_id):
    origin = client.url.removesuffix("/chat")
    page = await client.http.post(
        f"{origin}/console/approvals/{request_id}",
        data={"answer": "approve"},
        headers=client.as_user("boss").headers | {"Origin": origin},
        follow_redirects=True,
    )
    return page.text


async def test_a_run_that_may_need_its_users_token_waits_for_them_to_return(paying):
    async with chatting(paying, console=True) as ann:
        request = (await ann.run("Pay.")).interrupt
        page = await approve(ann, request["id"])
        assert (await ann.run()).texts == ["Pay.", "Done."]
    [run] = await paying.runs()
    assert run.calls[0].result == "of-ann"
    assert "chat is connected" in page


async def test_a_client_that_waits_for_the_answer_lends_its_token(paying):
    async with chatting(paying, console=True) as ann:
        request = (await ann.run("Pay.")).interrupt
        async with ann.stream(resume=resolved(request)) as reply:
            await reply.until("MESSAGES_SNAPSHOT")
            await approve(ann, request["id"])
            await reply.until()
    [run] = await paying.runs()
    assert run.calls[0].result == "of-ann"


async def test_a_run_of_the_hosts_own_goes_on_at_once(paying):
    run = await paying.run("Pay.", user=USERS["ann"], session="t", run_id="chat-1")
    async with chatting(paying, console=True) as ann:
        assert "The call was made" in await approve(ann, f"{run.id}/{run.pending[0].id}")


async def test_with_no_exchange_a_chats_run_goes_on_at_once(app, shop, monkeypatch):
    monkeypatch.setattr(exchange, "_exchanges", WeakSet(), raising=False)  # other tests' may be alive
    async with chatting(app, console=True) as ann:
        await approve(ann, (await ann.run("refund")).interrupt["id"])
    assert len(shop.refunds) == 1
