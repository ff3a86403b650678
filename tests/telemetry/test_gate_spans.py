import asyncio

import pytest

from counterfoil.agents import Agent, Approval, call, tool
from counterfoil.orchestrator import Conflict
from tests.telemetry.test_spans import Traces
from tests.world import ANN, APPROVE, BOSS, REFUND, Latch, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def traces():
    return Traces()


@tool(permission=REFUND)
async def pay() -> None: ...


@tool(permission=REFUND, approval=Approval(APPROVE))
async def wire() -> None: ...


async def test_each_call_is_a_span_under_its_own_callers(traces):
    async def turn(gate, name, tool):
        with traces.span(name):
            await gate.call(tool, key=tool)

    async with traces.app(Agent("coder", tools=[pay])) as app:
        gate = await app.open(user=ANN)
        await asyncio.gather(turn(gate, "one", "pay"), turn(gate, "two", "made_up"))
        await turn(gate, "repeat", "pay")
        await gate.call("pay")
    assert sorted(path for path in traces.paths() if "execute_tool" in path) == [
        "execute_tool pay",
        "one > execute_tool pay",
        "two > execute_tool _OTHER",
    ]
    assert traces.values("execute_tool _OTHER", "counterfoil.denial.reason") == ["unknown_tool"]
    assert set(traces.values("execute_tool", "counterfoil.run.id")) == {gate.run_id}


@pytest.mark.parametrize(("answer", "reason"), [("approve", None), ("reject", "rejected")])
async def test_a_call_that_waits_is_an_event_and_its_repeat_a_span(traces, answer, reason):
    async with traces.app(Agent("coder", tools=[wire])) as app:
        gate = await app.open(user=ANN)
        with traces.span("first"):
            reply = await gate.call("wire")
        await getattr(app, answer)(gate.run_id, reply.id, by=BOSS)
        with traces.span("again"):
            await gate.call("wire")
    assert traces.paths() == ["first", "again", "again > execute_tool wire"]
    assert [event.name for event in traces.spans[0].events] == ["counterfoil.approval.requested"]
    assert traces.values("execute_tool", "counterfoil.denial.reason") == [reason]


async def test_one_of_our_agents_has_its_usual_spans_and_none_stays_open_while_it_waits(traces):
    clerk = scripted("clerk", [call("made_up"), call(wire), "Done."], tools=[wire])
    task = {"agent": "clerk", "task": "Pay."}
    async with traces.app(Agent("coder", delegates=[clerk])) as app:
        gate = await app.open(user=ANN)
        with traces.span("first"):
            reply = await gate.call("delegate", task, key="k")
        assert traces.values("invoke_agent", "counterfoil.outcome") == ["waiting"]
        await app.approve(gate.run_id, reply.pending[0], by=BOSS)
        with traces.span("again"):
            await gate.call("delegate", task, key="k")
    assert [path for path in traces.paths() if path.count(">") == 2] == [
        "first > invoke_agent clerk > chat",
        "first > invoke_agent clerk > execute_tool _OTHER",
        "first > invoke_agent clerk > chat",
        "again > invoke_agent clerk > execute_tool wire",
        "again > invoke_agent clerk > chat",
    ]
    assert traces.values("invoke_agent", "counterfoil.outcome") == ["waiting", "completed"]


async def test_a_shutdown_ends_the_spans_of_a_call(traces):
    latch = Latch()
    clerk = scripted("clerk", [latch.then("Done.")], tools=[pay])
    async with traces.app(Agent("coder", delegates=[clerk])) as app:
        gate = await app.open(user=ANN)
        calling = asyncio.create_task(gate.call("delegate", {"agent": "clerk", "task": "Pay."}))
        await latch.reached.wait()
    with pytest.raises(Conflict):
        await calling
    assert traces.values("", "error.type") == ["interrupted", "interrupted"]
