"""A tool's tokens are all logged, and stop with its grant."""

import asyncio
import threading

import anyio
import jwt
import pytest

from counterfoil.agents import ToolContext, call, delegate, tool
from counterfoil.credentials import TokenError
from tests.world import ANN, REFUND, Latch, of_type, scripted

pytestmark = pytest.mark.anyio


def logged_for(run, audience):
    return [event.claims.jti for event in of_type(run, "token.issued") if event.claims.aud == audience]


def id_of(token):
    return jwt.decode(token, options={"verify_signature": False})["jti"]


def team(pay):
    cashier = scripted("cashier", [call(pay), "Done."], tools=[pay])
    return scripted("lead", [delegate(cashier, "Pay."), "Done."], delegates=[cashier])


@pytest.mark.parametrize("grant", ["g1", "g2"])
async def test_a_revoked_calls_tokens_are_logged_and_it_gets_no_more(serve, grant):
    latch, tokens, refused = Latch(), [], anyio.Event()

    @tool(permission=REFUND)
    async def pay(ctx: ToolContext) -> None:
        tokens.append(ctx.token("bank"))
        try:
            await latch.hold()
        finally:
            with pytest.raises(TokenError, match="g2 has ended"):
                ctx.token("bank")
            refused.set()

    async with serve(team(pay)) as app:
        run = await app.submit("Pay.", user=ANN)
        await latch.reached.wait()
        await app.revoke(run.id, grant)
        await refused.wait()
        run = await app.wait(run.id)
    assert logged_for(run, "bank") == [id_of(tokens[0])]


async def test_no_token_is_given_from_the_moment_that_revoke_returns(serve):
    latch, contexts = Latch(), []

    @tool(permission=REFUND)
    async def pay(ctx: ToolContext) -> None:
        contexts.append(ctx)
        await latch.hold()

    async with serve(team(pay)) as app:
        run = await app.submit("Pay.", user=ANN)
        await latch.reached.wait()
        await app.revoke(run.id, "g2")
        with pytest.raises(TokenError):
            contexts[0].token("bank")


async def test_a_token_that_a_tool_takes_as_it_is_shut_down_is_logged(serve):
    latch, tokens = Latch(), []

    @tool(permission=REFUND)
    async def pay(ctx: ToolContext) -> None:
        try:
            await latch.hold()
        finally:
            tokens.append(ctx.token("bank"))

    async with serve(team(pay)) as app:
        run = await app.submit("Pay.", user=ANN)
        await latch.reached.wait()
    async with serve(team(pay)) as app:
        assert logged_for(await app.get(run.id), "bank") == [id_of(tokens[0])]


async def test_a_thread_gets_its_token_only_once_the_log_holds_it(serve):
    found = []

    @tool(permission=REFUND)
    async def pay(ctx: ToolContext) -> None:
        token = await asyncio.to_thread(ctx.token, "bank")
        found.append(logged_for(await reader.get(ctx.run_id), "bank") == [id_of(token)])

    async with serve(team(pay)) as app, serve(team(pay)) as reader:
        await app.run("Pay.", user=ANN)
    assert found == [True]


async def test_a_thread_gets_no_token_after_another_process_has_revoked(serve):
    loop, reached, revoked, outcome = (
        asyncio.get_running_loop(),
        anyio.Event(),
        threading.Event(),
        asyncio.Queue(),
    )

    @tool(permission=REFUND)
    def pay(ctx: ToolContext) -> None:
        loop.call_soon_threadsafe(reached.set)
        revoked.wait()
        try:
            given = ctx.token("bank")
        except (TokenError, RuntimeError):
            given = None
        loop.call_soon_threadsafe(outcome.put_nowait, given)

    async with serve(team(pay)) as app, serve(team(pay)) as other:
        run = await app.submit("Pay.", user=ANN)
        await reached.wait()
        await other.revoke(run.id, "g2")
        revoked.set()
        assert await outcome.get() is None
