"""Two servers on one PostgreSQL, which drive their own runs or leave that to a Temporal worker."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from counterfoil.orchestrator import Orchestrator
from tests.chat.support import PNG, USERS, attachment, chatting, resolved, user_message
from tests.examples.serving import assert_all_replay
from tests.fleet.conftest import postgres, temporal  # noqa: F401
from tests.fleet.servers import working

pytestmark = [pytest.mark.anyio, pytest.mark.long]


@pytest.fixture
async def replica(shop, postgres, tmp_path):  # noqa: F811
    store = await postgres.new_schema()

    @asynccontextmanager
    async def replica(**options):
        async with (
            Orchestrator(shop.agent, store=store, keys=tmp_path / "keys", **options) as app,
            chatting(app) as client,
        ):
            yield app, client

    return replica


@pytest.mark.parametrize("fleet", [False, True], ids=["embedded", "temporal"])
async def test_a_conversation_goes_from_one_replica_to_the_other(replica, shop, fleet, request):
    options = {"temporal": request.getfixturevalue("temporal")} if fleet else {}
    async with replica(**options) as (app, one), replica(**options) as (_, two), AsyncExitStack() as stack:
        if fleet:
            worker, _ = await stack.enter_async_context(replica(**options))
            await stack.enter_async_context(working(worker))
        sent = [user_message([{"type": "text", "text": "hello"}, attachment()])]
        both = await asyncio.gather(one.run(messages=sent), two.run(messages=sent))
        assert [reply.texts for reply in both] == [["hello", "You said hello"]] * 2
        assert len(shop.requests) == 1
        path = both[0].messages[0]["content"][1]["source"]["value"].removeprefix(one.url)
        assert (await two.get(path)).content == PNG

        async with one.stream("slow") as reply:
            await reply.until("MESSAGES_SNAPSHOT")
        async with two.stream() as reply:
            await reply.until("MESSAGES_SNAPSHOT")
            shop.go_on.set()
            assert (await reply.until()).texts[2:] == ["slow", "You said slow"]

        question = (await one.run("fit")).interrupt
        assert (await two.run(resume=resolved(question, "Large"))).texts[-2:] == ["Large", "Done."]

        approval = (await one.run("refund")).interrupt
        async with two.stream(resume=resolved(approval)) as reply:
            await reply.until("MESSAGES_SNAPSHOT")
            await app.approve(*approval["id"].split("/"), by=USERS["boss"])
            assert (await reply.until()).texts[-2:] == ["refund", "Done."]
        assert len(shop.refunds) == 1

        shop.go_on.clear()
        async with one.stream("slow", "u", forwardedProps={"edit": reply.messages[2]["id"]}) as reply:
            await reply.until("MESSAGES_SNAPSHOT")
            await two.stop("u")
            assert (await reply.until()).outcome == "cancelled"
        assert reply.texts == ["hello", "You said hello", "slow"]
        await assert_all_replay(app)


async def test_a_client_that_comes_back_sets_going_the_run_of_a_replica_that_stopped(replica, shop):
    async with replica() as (_, one), one.stream("slow") as reply:
        await reply.until("TEXT_MESSAGE_CONTENT")
    shop.go_on.set()
    async with replica() as (_, two):
        assert (await two.run()).texts == ["slow", "You said slow"]
