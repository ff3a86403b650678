import asyncio
import time
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest
from fastapi import FastAPI, Response

from counterfoil.agents import Agent, ToolContext, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Keys
from counterfoil.orchestrator import Orchestrator
from examples.refunds import desk, payments
from tests.examples.serving import address, assert_all_replay, bearer, hosted_model, tool_calls

pytestmark = pytest.mark.anyio

ANN, BOSS = bearer("ann"), bearer("boss")
DAY = 86400


class Shop:
    """The two services, on one clock that a test can move."""

    def __init__(self, desk_at, payments_at):
        self.desk_at, self.payments_at, self.ahead = desk_at, payments_at, 0
        self.service = payments.create_app(self.clock)

    def clock(self):
        return time.time() + self.ahead

    @property
    def paid(self):
        return {payment.order_id: payment.amount for payment in self.service.state.ledger.values()}

    def payments(self):
        return self.payments_at.serve(self.service)

    @asynccontextmanager
    async def desk(self):
        app = desk.create_app(self.clock)
        self.orchestrator = app.state.desk
        async with self.desk_at.serve(app) as client:
            yield client
            await assert_all_replay(self.orchestrator)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    with address() as desk_at, address() as payments_at:
        monkeypatch.delenv("REFUNDS_MODEL", raising=False)
        monkeypatch.setenv("REFUNDS_DB", str(tmp_path / "refunds.db"))
        monkeypatch.setenv("REFUNDS_PAYMENTS_URL", payments_at.url)
        monkeypatch.setenv("REFUNDS_JWKS_URL", f"{desk_at.url}/.well-known/jwks.json")
        yield Shop(desk_at, payments_at)


async def claim(client, *order_ids, user=ANN):
    response = await client.post("/claims", json={"order_ids": order_ids}, headers=user)
    return response.raise_for_status().json()


async def answer(client, pending, user=BOSS, approved=True):
    path = f"/approvals/{pending['run_id']}/{pending['id']}"
    return await client.post(path, json={"approved": approved}, headers=user)


def reasons(view):
    return [denial["reason"] for denial in view["denials"]]


async def test_a_large_refund_is_approved_the_next_day_after_a_restart(shop):
    async with shop.payments():
        async with shop.desk() as client:
            waiting = await claim(client, 1, 2, 404)
        assert waiting["status"] == "waiting" and shop.paid == {1: 40}

        shop.ahead = DAY
        async with shop.desk() as client:
            assert (await client.get("/approvals", headers=ANN)).json() == []
            [pending] = (await client.get("/approvals", headers=BOSS)).json()
            assert pending["arguments"] == {"order_id": 2, "amount": "250.00"}
            assert (await answer(client, pending, ANN)).status_code == 403
            assert (await answer(client, pending)).json()["status"] == "completed"
            assert (await answer(client, pending)).status_code == 409
            assert (await client.get(f"/claims/{waiting['id']}", headers=BOSS)).status_code == 403
            output = (await client.get(f"/claims/{waiting['id']}", headers=ANN)).json()["output"]

    assert output["refunded"] == [1, 2] and shop.paid == {1: 40, 2: 250}
    assert output["notes"]["2"].startswith("[scripted model]")
    assert output["notes"]["404"] == "There is no such order."
    payment = shop.service.state.ledger["default", 2]
    assert (payment.user, payment.agents) == ("user:ann", ("claims", "cashier"))


async def test_a_refund_approved_just_before_the_desk_stopped_is_paid_when_it_starts(shop):
    answered = asyncio.Event()

    @shop.service.middleware("http")
    async def watch(request, call_next):
        response = await call_next(request)
        answered.set()
        return response

    async with shop.payments():
        async with shop.desk() as client:
            [pending] = (await claim(client, 2))["pending"]
            await shop.orchestrator.approve(pending["run_id"], pending["id"], by=desk.USERS["boss"])
        assert shop.paid == {}
        async with shop.desk():
            await answered.wait()
            assert (await shop.orchestrator.wait(pending["run_id"])).output.refunded == [2]
    assert shop.paid == {2: 250}


async def test_a_rejected_expired_or_self_approved_refund_is_not_paid(shop):
    async with shop.payments(), shop.desk() as client:
        [pending] = (await claim(client, 2))["pending"]
        assert reasons((await answer(client, pending, approved=False)).json()) == ["rejected"]
        [own] = (await claim(client, 2, user=BOSS))["pending"]
        assert (await answer(client, own)).status_code == 403
        [pending] = (await claim(client, 2))["pending"]
        shop.ahead = 4 * DAY
        assert (await answer(client, pending)).status_code == 410
    assert shop.paid == {}


async def test_a_claim_pays_at_most_its_total_however_it_is_split(shop):
    async with shop.payments(), shop.desk() as client:
        whole = await claim(client, 3)
        split = await claim(client, *range(10, 20))

    assert reasons(whole) == ["budget"] and whole["pending"] == []
    assert reasons(split) == ["budget"] * 5
    assert split["output"]["refunded"] == sorted(shop.paid) and sum(shop.paid.values()) == 500


async def test_an_order_is_refunded_once_and_a_service_that_is_down_pays_nothing(shop):
    async with shop.desk() as client:
        down = await claim(client, 1)
        async with shop.payments():
            first, second = await claim(client, 1, 1), await claim(client, 1)

    assert [view["output"]["refunded"] for view in (down, first, second)] == [[], [1], []]
    assert "Nothing was paid" in down["output"]["notes"]["1"] and down["unknown"] == []
    assert "already been refunded" in second["output"]["notes"]["1"]


async def test_a_refund_whose_answer_is_lost_is_reported_as_unknown(shop):
    silent = FastAPI()

    @silent.post("/refunds")
    async def break_off():
        return Response(headers={"content-length": "100"})

    async with shop.payments_at.serve(silent), shop.desk() as client:
        view = await claim(client, 1)
    assert [unknown["arguments"]["order_id"] for unknown in view["unknown"]] == [1]


async def test_a_hosted_cashier_that_strays_pays_nothing_and_is_not_believed(shop, monkeypatch):
    async def stray(body):
        if body["messages"][-1]["role"] == "tool":
            return {"content": "I refunded it."}
        return tool_calls("refund", '{"order_id": 10, "amount": 40}', '{"order_id": 1, "amount": 99}')

    monkeypatch.setenv("REFUNDS_MODEL", "openai:sample")
    async with hosted_model(monkeypatch, stray), shop.payments(), shop.desk() as client:
        view = await claim(client, 1)

    assert reasons(view) == ["constraint", "constraint"] and shop.paid == {}
    assert view["output"] == {"refunded": [], "notes": {"1": "I refunded it."}}


async def tokens_from(**options):
    """The tokens that a refund of 40 on order 1 gets, by audience."""
    tokens = {}

    @tool(permission="orders:refund")
    async def refund(order_id: int, amount: Decimal, ctx: ToolContext) -> None:
        """Keep the tokens."""
        tokens.update({audience: ctx.token(audience) for audience in ("payments", "shipping")})

    model = ScriptedModel([call(refund, order_id=1, amount=40), "Done."])
    async with Orchestrator(Agent("cashier", model=model, tools=[refund]), **options) as app:
        await app.run("Refund order 1.", user=desk.USERS["ann"])
    return tokens


async def test_the_service_takes_a_token_only_for_its_own_audience_and_arguments(shop, tmp_path):
    tokens = await tokens_from(store=tmp_path / "refunds.db")
    foreign = await tokens_from(keys=Keys.generate())

    async with shop.payments() as service:

        async def status(token, order_id=1, amount="40.00"):
            body = {"order_id": order_id, "amount": amount}
            return (await service.post("/refunds", json=body, headers=bearer(token))).status_code

        assert await status(tokens["payments"]) == 503  # the desk, and so its keys, can't be reached
        shop.ahead = 5
        async with shop.desk():
            assert await status(tokens["payments"], amount="40.01") == 403
            assert await status(tokens["payments"], order_id=2) == 403
            assert await status(tokens["shipping"]) == 401
            assert await status(foreign["payments"]) == 401
            assert shop.paid == {}

            assert [await status(tokens["payments"]) for _ in range(2)] == [200, 200]
            shop.ahead = 120
            assert await status(tokens["payments"]) == 401
    assert shop.paid == {1: 40}
