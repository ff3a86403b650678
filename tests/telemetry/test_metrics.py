import asyncio

import pytest
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from counterfoil.agents import Agent, ModelError, ModelReply, Usage, call, delegate
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.orchestrator.runtime import metrics
from tests.world import ANN, ANNS_ORDERS, BOSS, MODEL, Clock, Office, scripted

pytestmark = pytest.mark.anyio


class Meters:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def points(self, name):
        data = self._reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return [point for metric in found if metric.name == name for point in metric.data.data_points]

    def values(self, name):
        return {tuple(sorted(point.attributes.values())): point.value for point in self.points(name)}

    async def shows_waiting(self, count):
        while self.values("counterfoil.approvals.waiting") != {(): count}:
            await asyncio.sleep(0.005)


async def test_verdicts_tokens_and_commits_are_counted_under_bounded_labels():
    office, meters = Office(), Meters()
    failures = [ModelError("busy", retryable=True, usage=Usage(input_tokens=3))]

    def flaky(request):
        if failures:
            raise failures.pop()
        return "Done."

    calls = [call(office.get, order_id=number) for number in (7, 8, 9)]
    calls += [call("made_up"), call("made_up_too"), delegate("helper", "Go.")]
    calls.append(call(office.refund, order_id=7, amount=500))
    usage = Usage(input_tokens=100, cached_tokens=60, output_tokens=20, reasoning_tokens=5)
    reply = ModelReply(calls=tuple(calls), usage=usage)
    clerk = scripted("clerk", [reply], tools=office.tools, delegates=[scripted("helper", flaky)])
    options = {"relation_model": MODEL, "limits": Limits(backoff_seconds=0.001)}
    async with Orchestrator(clerk, meter_provider=meters.provider, **options) as app:
        await app.relations.write(ANNS_ORDERS)
        run = await app.run("Go.", user=ANN)
        await app.replay(run.id)
    assert meters.values("counterfoil.verdicts") == {
        ("allowed", "clerk", "get_water_order"): 2,
        ("allowed", "clerk", "delegate"): 1,
        ("clerk", "denied", "get_water_order", "relation"): 1,
        ("_OTHER", "clerk", "denied", "unknown_tool"): 2,
        ("clerk", "refund", "waiting"): 1,
    }
    assert meters.values("counterfoil.tokens") == {
        ("clerk", "input"): 40,
        ("cached", "clerk"): 60,
        ("clerk", "output"): 15,
        ("clerk", "reasoning"): 5,
        ("helper", "input"): 3,
    }
    [commits] = meters.points("counterfoil.commit.duration")
    assert commits.count > 3 and commits.min > 0 and not commits.attributes


async def test_the_waiting_gauge_follows_other_processes_and_expiry(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "COUNT_EVERY_SECONDS", 0.005)
    office, meters, clock = Office(), Meters(), Clock()
    clerk = scripted("clerk", [[call(office.refund, order_id=7, amount=500)] * 2], tools=[office.refund])
    options = {"store": tmp_path / "runs.db", "clock": clock}
    async with Orchestrator(clerk, **options) as other:
        run = await other.run("Go.", user=ANN)
        async with Orchestrator(Agent("coder"), meter_provider=meters.provider, **options):
            await meters.shows_waiting(2)
            await other.approve(run.id, run.pending[0].id, by=BOSS)
            await meters.shows_waiting(1)
            clock.advance(days=4)
            await meters.shows_waiting(0)


@pytest.mark.parametrize("provider", [None, NoOpMeterProvider()])
async def test_nothing_is_measured_without_a_real_provider(provider, monkeypatch):
    monkeypatch.setattr(metrics, "Metrics", None)
    async with Orchestrator(scripted("clerk", ["Hello."]), meter_provider=provider) as app:
        assert (await app.run("Hello")).output == "Hello."


async def test_the_gauge_counts_a_gates_calls_and_no_question(monkeypatch):
    monkeypatch.setattr(metrics, "COUNT_EVERY_SECONDS", 0.005)
    office, meters = Office(), Meters()
    turns = [call(office.refund, order_id=7, amount=500), call("ask_user"), call("ask_user", question="Why?")]
    clerk = scripted("clerk", turns, tools=[office.refund], asks=True)
    async with Orchestrator(clerk, meter_provider=meters.provider) as app, asyncio.timeout(5):
        run = await app.run("Go.", user=ANN)
        await meters.shows_waiting(1)
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        assert (await app.resume(run.id)).questions
        gate = await app.open(user=ANN)
        for amount in 500, 600:
            await gate.call("refund", {"order_id": 7, "amount": amount})
        await meters.shows_waiting(2)
        await app.cancel(gate.run_id)
        await meters.shows_waiting(0)
    assert ("ask_user", "clerk", "denied", "invalid_arguments") in meters.values("counterfoil.verdicts")
