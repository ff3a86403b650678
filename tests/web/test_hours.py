"""One gate an hour, and what carries over from one to the next."""

import asyncio

import pytest
from mcp import MCPError

from counterfoil.orchestrator.web import hourly_gates, old_gates
from tests.web.shop import BOSS, BOTH, Shop
from tests.web.support import connected, eventually, names, post, serving, signed_in, told

pytestmark = pytest.mark.anyio

HOUR, DAY = 3600, 24 * 3600
ORDER, BIG = {"order_id": 7}, {"order_id": 7, "amount": 500}


class Clock:
    now = 1_800_000_000

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def options(clock, tmp_path):
    return {"store": tmp_path / "runs.db", "clock": clock}


@pytest.fixture(autouse=True)
def _frequent_rounds(monkeypatch):
    monkeypatch.setattr(old_gates, "ROUND_SECONDS", 0.03)


async def until_finished(app, run_id):
    async def is_finished():
        return (await app.get(run_id)).status == "completed"

    await eventually(is_finished)


async def test_an_approval_outlives_its_hour_its_server_and_a_change_of_permissions(provider, clock, options):
    shop = Shop()
    async with shop.app(**options) as app, signed_in(app, provider, BOTH) as client:
        waiting = told(await client.call_tool("refund", BIG))
        clock.now += HOUR
        assert told(await client.call_tool("refund", BIG)) == waiting
        await client.call_tool("get_order", ORDER)
        idle, _ = await app.runs()

    clock.now += 3 * DAY
    async with shop.app(**options) as app, signed_in(app, provider, f"{BOTH} order:ship") as client:
        assert "ship" in await names(client)
        await until_finished(app, idle.id)
        await app.approve(waiting["run"], waiting["requests"][0], by=BOSS)
        assert not (await client.call_tool("refund", BIG)).is_error
        assert told(await client.call_tool("refund", BIG))["run"] != waiting["run"]
        assert shop.refunds == [(7, 500)]

        await until_finished(app, waiting["run"])
        assert (await app.replay(waiting["run"])).identical
        await app.erase(user="user:ann")
        assert [run.status for run in await app.runs()] == ["open"]


async def test_a_token_with_fewer_permissions_cannot_use_an_approval(provider, options):
    shop = Shop()
    async with shop.app(**options) as app:
        async with signed_in(app, provider, BOTH) as client:
            waiting = told(await client.call_tool("refund", BIG))
        await app.approve(waiting["run"], waiting["requests"][0], by=BOSS)
        async with signed_in(app, provider, "order:read") as client:
            assert told(await client.call_tool("refund", BIG))["status"] == "ERROR"
        async with signed_in(app, provider, BOTH) as client:
            assert await names(client) == ["get_order", "refund"]
    assert shop.refunds == []


async def test_an_unknown_outcome_is_told_in_a_later_hour_and_kept_for_a_week(provider, clock, options):
    shop, shipping = Shop(), []
    app = shop.app(**options)
    async with serving(app, provider) as url:
        async with app:
            for name in "ann", "bob":
                body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
                body["params"] = {"name": "ship", "arguments": ORDER}
                token = provider.token(f"{url}/mcp", name, scope="order:ship")
                shipping.append(asyncio.create_task(post(f"{url}/mcp", token, json=body)))
                await shop.entered.wait()
                shop.entered.clear()
        await asyncio.gather(*shipping)

    clock.now += 6 * DAY
    async with shop.app(**options) as app, signed_in(app, provider, "order:ship") as client:
        bobs, anns = await app.runs()
        assert told(await client.call_tool("ship", ORDER))["code"] == 504
        assert not shop.entered.is_set()
        await until_finished(app, anns.id)
        assert (await app.get(bobs.id)).status == "open"
        clock.now += 2 * DAY
        await until_finished(app, bobs.id)
        assert [call.tool for call in (await app.get(bobs.id)).unknown] == ["ship"]


async def test_a_revoked_gate_stays_shut_for_its_hour_whatever_the_token(provider, clock, options):
    shop = Shop()
    async with (
        shop.app(**options) as app,
        shop.app(**options) as other,
        signed_in(app, provider, BOTH) as client,
    ):
        await client.call_tool("get_order", ORDER)
        [run] = await other.runs()
        await other.revoke(run.id)
        assert (await client.call_tool("get_order", ORDER)).is_error
        async with signed_in(other, provider, "order:read") as narrower:
            assert run.id in told(await narrower.call_tool("get_order", ORDER))["message"]
        with pytest.raises(MCPError, match="rest of the hour"):
            await client.list_tools()
        clock.now += HOUR
        assert not (await client.call_tool("get_order", ORDER)).is_error


async def test_the_permission_source_decides_at_every_call_and_a_permission_can_come_back(
    provider, monkeypatch
):
    monkeypatch.setattr(hourly_gates, "RECHECK_SECONDS", 600)
    held, asked = {"order:read"}, []

    async def source(user, wanted):
        asked.append(wanted)
        return held

    async with Shop().app(permission_source=source) as app, signed_in(app, provider, BOTH) as client:
        assert await names(client) == ["get_order"]
        asked.clear()
        assert not (await client.call_tool("get_order", ORDER)).is_error
        assert asked == [{"order:read"}]
        held = set()
        assert (await client.call_tool("get_order", ORDER)).is_error
        held = {"order:read"}
        assert await names(client) == ["get_order"]
        assert not (await client.call_tool("get_order", ORDER)).is_error
        held = None
        with pytest.raises(MCPError, match="permission source gave no answer"):
            await client.list_tools()


async def test_each_client_has_a_gate_of_its_own_and_is_found_by_name(provider):
    async with Shop().app() as app, serving(app, provider) as url:
        for name in "editor", "chat", "editor":
            async with connected(f"{url}/mcp", provider.token(f"{url}/mcp", client_id=name)) as client:
                await client.list_tools()
        assert [run.client for run in await app.runs()] == ["chat", "editor"]
        assert [run.client for run in await app.runs(client="editor")] == ["editor"]


async def test_a_write_is_never_sent_past_what_another_gate_has_just_done(provider, options, monkeypatch):
    monkeypatch.setattr(hourly_gates, "RECHECK_SECONDS", HOUR)
    shop = Shop()
    async with (
        shop.app(**options) as app,
        signed_in(app, provider, BOTH) as first,
        signed_in(app, provider, "order:refund") as second,
    ):
        await first.call_tool("get_order", ORDER)
        waiting = told(await second.call_tool("refund", BIG))
        assert told(await first.call_tool("refund", BIG)) == waiting
        await app.revoke(waiting["run"])
        assert told(await first.call_tool("refund", ORDER | {"amount": 1}))["code"] == 403
    assert shop.refunds == []


async def test_ever_new_scopes_open_only_so_many_gates(provider, clock, options, monkeypatch):
    async def listing(scope):
        return (await post(f"{url}/mcp", provider.token(f"{url}/mcp", scope=scope))).json()

    monkeypatch.setattr(hourly_gates, "MAX_GATES_AN_HOUR", 2)
    async with Shop().app(**options) as app, serving(app, provider) as url:
        assert ["result" in await listing(scope) for scope in "aba"] == [True] * 3
        assert "2 gates an hour" in (await listing("c"))["error"]["message"]
        clock.now += HOUR
        assert "result" in await listing("c")
