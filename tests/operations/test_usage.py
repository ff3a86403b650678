from datetime import datetime

import pytest

from counterfoil.agents import ModelError, ModelReply, Usage, call, delegate
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, Limits, Orchestrator
from tests.operations.stores import connect, database_server, location  # noqa: F401
from tests.operations.support import cli
from tests.world import ANN, BOSS, Clock, Office, scripted

# ruff: noqa: F811
pytestmark = pytest.mark.anyio
BIG = Usage(input_tokens=100, cached_tokens=60, output_tokens=20, reasoning_tokens=5)
SMALL = Usage(input_tokens=10, output_tokens=1)


def team():
    helper = scripted("helper", [ModelReply(text="Done.", usage=SMALL, model="small")])
    first = ModelReply(calls=(delegate("helper", "Go."),), usage=BIG, model="big")
    return scripted("clerk", [first, ModelReply(text="Done.", usage=BIG, model="big")], delegates=[helper])


def totals(groups, *names):
    return [(*(getattr(group, name) for name in names), group.total_tokens) for group in groups]


async def test_tokens_are_grouped_and_filtered(connect, location):
    async with connect(team()) as app:
        for user in ANN, ANN, ANN, None, None, Principal(ANN.id, tenant="acme"):
            await app.run("Go.", user=user)
        assert totals(await app.usage(), "tenant") == [("default", 1255), ("acme", 251)]
        assert totals(await app.usage(by="user"), "tenant", "user") == [
            ("default", ANN.id, 753),
            ("default", None, 502),
            ("acme", ANN.id, 251),
        ]
        big, small = await app.usage(by=["agent", "model"], tenant="acme")
        assert totals([big, small], "agent", "model") == [("clerk", "big", 240), ("helper", "small", 11)]
        assert (big.cached_tokens, big.reasoning_tokens, small.cached_tokens) == (120, 10, 0)
        assert totals(await app.usage(by=[], user=ANN)) == [(753,)]

    printed = await cli("usage", "--db", location, "--by", "model", "--tenant", "acme")
    assert [line.split() for line in printed.out.splitlines()] == [
        ["MODEL", "INPUT", "CACHED", "OUTPUT", "REASONING", "TOTAL"],
        ["big", "200", "120", "40", "10", "240"],
        ["small", "10", "0", "1", "0", "11"],
    ]
    assert (await cli("usage", "--db", location, "--json")).json[1]["total_tokens"] == 251
    refused = await cli("usage", "--db", location, "--by", "colour")
    assert (refused.code, "tenant, user, agent, model" in refused.err) == (2, True)


async def test_a_failed_attempt_counts():
    failures = [ModelError("cut off", retryable=True, usage=SMALL)]

    def flaky(request):
        if failures:
            raise failures.pop()
        return ModelReply(text="Done.", usage=BIG)

    async with Orchestrator(scripted("clerk", flaky), limits=Limits(backoff_seconds=0.001)) as app:
        run = await app.run("Go.")
        assert totals(await app.usage(by="agent"), "agent") == [("clerk", run.usage.total_tokens)]
        assert run.usage == BIG + SMALL


async def test_tokens_count_in_the_period_in_which_they_were_spent(connect):
    office, clock = Office(), Clock()
    asks = ModelReply(calls=(call(office.refund, order_id=7, amount=500),), usage=BIG)
    clerk = scripted("clerk", [asks, ModelReply(text="Paid.", usage=SMALL)], tools=[office.refund])
    async with connect(clerk, clock=clock) as app:
        run = await app.run("Refund.", user=ANN)
        clock.advance(days=1)
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        await app.resume(run.id)
        assert totals(await app.usage(until=clock.now)) == [(120,)]
        assert totals(await app.usage(since=clock.now)) == [(11,)]
        clock.advance(seconds=1)
        assert await app.usage(since=clock.now) == []
        for wrong in {"since": datetime(2030, 1, 1)}, {"by": "colour"}, {"by": None}:  # noqa: DTZ001
            with pytest.raises(BadRequest):
                await app.usage(**wrong)
