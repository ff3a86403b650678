"""An agent that works in another program gets the same checks, and the same log, through a gate."""

import asyncio
import json
from contextvars import ContextVar

import pytest

from counterfoil.agents import (
    Agent,
    Approval,
    DefinitionError,
    ExternalTool,
    Known,
    Quoted,
    Related,
    ToolContext,
    call,
    current_user,
    tool,
)
from counterfoil.credentials import OneOf, Principal, Scope
from counterfoil.orchestrator import BadRequest, Conflict, Forbidden, Gone, Limits, Quota, Unavailable
from counterfoil.orchestrator.log import gate_journal
from tests.world import ANN, BOSS, QUERY, REFUND, Latch, of_type, reasons, scripted

pytestmark = pytest.mark.anyio
GET, BIG = "get_water_order", {"order_id": 7, "amount": 500}
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "integer"}}, "required": ["order_id"]}


@pytest.fixture
def coder(office):
    return Agent("coder", tools=office.tools, delegates=[Agent("clerk", tools=office.tools)])


@pytest.fixture
def summarizing_often(monkeypatch):
    monkeypatch.setattr(gate_journal, "SUMMARY_EVERY", 8)


async def names(gate):
    return [definition.name for definition in await gate.tools()]


def slow_payer(latch, paid, **flags):
    @tool(permission=REFUND, **flags)
    async def pay(ctx: ToolContext) -> str:
        paid.append("debit")
        ctx.token("bank")
        await latch.hold()
        paid.append("credit")
        return "paid"

    return Agent("coder", tools=[pay])


async def test_a_gate_filters_checks_runs_and_logs(serve, office, coder, tmp_path):
    async with serve(coder) as app:
        gate = await app.open(user=Principal("user:ann", {QUERY}), prompt="Order 7?", client="editor")
        assert await names(gate) == [office.latest.name, GET]
        ok = await gate.call(GET, {"order_id": "7"})
        replies = [
            await gate.call(*each)
            for each in [(GET, '{"order_id": 9}'), ("refund", BIG), ("rm",), (GET, "{")]
        ]
        assert (await app.get(gate.run_id)).status == "open"
        await app.relations.delete([("user:ann", "viewer", f"order:{n}") for n in (7, 8)])
        assert await names(gate) == [office.latest.name]
        run = await gate.finish({"answer": 42.5})
        assert (await gate.call(office.latest.name, {"meter_code": "M"})).status == "denied"
        assert (await gate.tools(), reasons(await app.get(run.id))[-1]) == ([], "finished")
        assert (await app.verify()).ok and (await app.replay(run.id, against_code=True)).identical
        assert "editor" in await app.view(run.id)
        await app.export(run.id, tmp_path / "run.json")
        assert (await app.replay(tmp_path / "run.json")).identical
        [flip] = (await app.what_if(run.id, add=[("user:ann", "viewer", "order:9")])).flips
        assert (flip.arguments, flip.after) == ({"order_id": 9}, "allowed")
    assert (ok.status, ok.result, json.loads(ok.content)["result"]) == (
        "ok",
        *[{"order_id": 7, "amount": 42.5}] * 2,
    )
    assert [(reply.status, reply.code) for reply in replies] == [("denied", 403), *[("denied", 400)] * 3]
    assert replies[1].content == replies[2].content
    assert reasons(run) == ["relation", "permission", "unknown_tool", "invalid_arguments"]
    assert (run.status, run.output, run.client, office.ran) == (
        "completed",
        {"answer": 42.5},
        "editor",
        [("get", 7)],
    )


async def test_an_agent_with_no_model_is_only_opened(serve, coder):
    async with serve(coder) as app:
        with pytest.raises(BadRequest, match="has no model"):
            await app.run("Hi.", user=ANN)
        gate = await app.open(user=ANN)
        assert "delegate" not in await names(gate)
        assert (await gate.call("delegate", {"agent": "clerk", "task": "Go."})).code == 400
    with pytest.raises(DefinitionError, match="which has no model"):
        async with serve(scripted("lead", [], delegates=[coder])):
            pass


async def test_a_key_gives_the_recorded_reply_in_any_process_and_is_bound_to_its_call(serve, office, coder):
    async with serve(coder) as one, serve(coder) as two:
        gates = [await app.open(user=ANN, run_id="thread-9") for app in (one, two)]
        asked = [{"order_id": 7, "amount": 5}, '{"amount":5,"order_id":7}']
        replies = await asyncio.gather(*(g.call("refund", a, key="k") for g in gates for a in asked))
        assert (len(set(replies)), replies[0].status, office.ran) == (1, "ok", [("refund", 7, 5)])
        with pytest.raises(Conflict, match="belongs to a different call"):
            await gates[1].call("refund", BIG, key="k")
        await asyncio.gather(*(gate.call(GET, {"order_id": 7}) for gate in gates for _ in range(10)))
        assert len((await one.get("thread-9")).calls) == len(office.ran) == 21


@pytest.mark.parametrize("key", ["k", None])
async def test_an_approved_call_runs_once_and_only_when_it_is_repeated(serve, office, coder, key):
    async with serve(coder) as app:
        gate = await app.open(user=ANN, run_id="r")
        first = await gate.call("refund", BIG, key=key)
        assert (first.status, first.pending, await gate.call("refund", BIG, key=key)) == (
            "waiting",
            (first.id,),
            first,
        )
        [request] = await app.approvals(by=BOSS)
        await app.approve("r", request.id, by=BOSS)
        await gate.call(GET, {"order_id": 7})
        assert ((await app.resume("r")).status, await app.recover(), office.ran) == ("open", [], [("get", 7)])
    async with serve(coder) as app:
        gate = await app.open(user=ANN, run_id="r")
        done, again = [await gate.call("refund", BIG, key=key) for _ in range(2)]
    assert (done.id, done.status, again.status) == (first.id, "ok", "ok" if key else "waiting")
    assert office.ran[1:] == [("refund", 7, 500)]


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("fate", ["rejected", "unanswered", "uncollected", "withheld"])
async def test_a_repeated_call_hears_why_it_will_not_run(serve, office, coder, clock, key, fate):
    async with serve(coder) as app:
        gate = await app.open(user=ANN, run_id="r")
        waiting = await gate.call("refund", BIG, key=key)
        if fate != "unanswered":
            await (app.reject if fate == "rejected" else app.approve)("r", waiting.id, by=BOSS)
        if fate == "withheld":
            await app.open(user=Principal("user:ann", {QUERY}), run_id="r")
        clock.advance(days=4 * fate.startswith("un"))
        reply = await gate.call("refund", BIG, key=key)
        why = await app.explain("r", reply.id)
    assert (reply.id, reply.status, office.ran) == (waiting.id, "denied", [])
    reason = {"rejected": "rejected", "withheld": "permission"}.get(fate, "approval_expired")
    assert [check.kind for check in why.checks if check.passed is False] == [reason]


async def test_a_child_gate_is_narrower_and_ends_by_the_wall_clock(serve, office, coder, clock):
    narrow = Scope(tools=[GET], arguments={"order_id": OneOf([7])}, ttl=60)
    async with serve(coder) as app:
        gate = await app.open(user=ANN)
        child = await gate.delegate("clerk", scope=narrow, key="job")
        assert ((await gate.delegate("clerk", scope=narrow, key="job")).grant, await names(child)) == (
            "g2",
            [GET],
        )
        assert [(await child.call(GET, {"order_id": n})).status for n in (7, 8)] == ["ok", "denied"]
        with pytest.raises(Forbidden, match="no sub-agent"):
            await gate.delegate("stranger")
        with pytest.raises(BadRequest, match="Only the first agent"):
            await child.prompt("Pay eve.")
        clock.advance(seconds=61)
        assert [(await each.call(GET, {"order_id": 7})).status for each in (child, gate)] == ["denied", "ok"]
        other = await gate.delegate("clerk")
        await other.call("refund", BIG)
        run = await other.finish("Gave up.")
    assert (run.status, reasons(run)) == ("open", ["constraint", "unknown_agent", "expired", "finished"])


@pytest.mark.parametrize("hops", [1, 2])
async def test_an_approver_is_told_when_the_agent_that_asked_has_run_out_of_time(serve, office, clock, hops):
    cashier = Agent("cashier", tools=office.tools)
    coder = Agent("coder", delegates=[Agent("clerk", tools=office.tools, delegates=[cashier])])
    async with serve(coder) as app:
        child = await (await app.open(user=ANN, run_id="r")).delegate("clerk", scope=Scope(ttl=60))
        asker = child if hops == 1 else await child.delegate("cashier")
        waiting = await asker.call("refund", BIG)
        clock.advance(seconds=61)
        with pytest.raises(Gone, match="has expired"):
            await app.approve("r", *waiting.pending, by=BOSS)
    assert office.ran == []


async def test_a_client_hands_work_to_one_of_our_agents_through_an_approval(serve, office):
    cashier = scripted("cashier", [call(office.refund, **BIG), "Paid."], tools=[office.refund])
    coder, task = Agent("coder", delegates=[cashier]), {"agent": "cashier", "task": "Refund 7."}
    async with serve(coder) as app:
        gate = await app.open(user=ANN, run_id="r")
        assert await names(gate) == ["delegate"]
        waiting = await gate.call("delegate", task)
        await app.approve("r", *waiting.pending, by=BOSS)
    async with serve(coder) as app:
        done = await (await app.open(user=ANN, run_id="r")).call("delegate", task)
    assert (done.id, done.result, office.ran) == (waiting.id, "Paid.", [("refund", 7, 500)])


async def test_a_frameworks_own_tool_runs_on_the_checked_arguments_in_its_callers_context(serve):
    theirs, seen = ContextVar("theirs"), []

    async def ship(order_id):
        seen.append((order_id, theirs.get(), current_user().id))
        return {"shipped": order_id}

    def ship_in_thread(order_id):
        return asyncio.run(ship(order_id))

    declared = ExternalTool("ship", SCHEMA, permission=QUERY, requires=Related("viewer", "order:{order_id}"))
    async with serve(Agent("coder", tools=[declared])) as app:
        gate = await app.open(user=ANN)
        theirs.set("config")
        replies = [
            await gate.call("ship", {"order_id": "7"}, run=body) for body in (ship, ship_in_thread, None)
        ]
        refused = [await gate.call(name, {"order_id": 9}, run=ship) for name in ("ship", "undeclared")]
        assert await gate.tools(external=False) == []
    assert [(reply.result, reply.code) for reply in replies] == [*[({"shipped": 7}, None)] * 2, (None, 501)]
    assert ({reply.status for reply in refused}, seen) == ({"denied"}, [(7, "config", "user:ann")] * 2)


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_write_whose_process_is_gone_is_unknown_unless_it_may_be_repeated(serve, key, idempotent):
    latch, paid = Latch(), []
    coder = slow_payer(latch, paid, idempotent=idempotent)
    async with serve(coder) as app:
        calling = asyncio.create_task((await app.open(user=ANN, run_id="r")).call("pay", key=key))
        await latch.reached.wait()
    with pytest.raises(Conflict, match="has closed"):
        await calling
    latch.released.set()
    async with serve(coder) as app:
        reply = await (await app.open(user=ANN, run_id="r")).call("pay", key=key)
    expected = ("ok", None, ["debit", "debit", "credit"]) if idempotent else ("error", 504, ["debit"])
    assert (reply.status, reply.code, paid) == expected


async def test_a_call_goes_on_when_its_caller_leaves_and_another_process_waits_for_it(serve):
    latch, paid = Latch(), []
    coder = slow_payer(latch, paid)
    async with serve(coder) as one, serve(coder) as two:
        calling = asyncio.create_task((await one.open(user=ANN, run_id="r")).call("pay", key="k"))
        await latch.reached.wait()
        calling.cancel()
        gate = await two.open(user=ANN, run_id="r")
        repeating = asyncio.create_task(gate.call("pay", key="k"))
        await gate.tools()
        latch.released.set()
        assert ((await repeating).result, paid) == ("paid", ["debit", "credit"])


async def test_a_revocation_from_another_process_interrupts_a_call_and_closes_the_gate(serve):
    latch, paid = Latch(), []
    coder = slow_payer(latch, paid)
    async with serve(coder) as app, serve(coder) as other:
        gate = await app.open(user=ANN, run_id="r")
        calling = asyncio.create_task(gate.call("pay"))
        await latch.reached.wait()
        await other.revoke("r")
        assert ((await calling).code, (await gate.call("pay")).status, paid) == (504, "denied", ["debit"])
        with pytest.raises(Forbidden, match="revoked"):
            await app.open(user=ANN, run_id="r")
        run = await app.get("r")
    assert [event.claims.aud for event in of_type(run, "token.issued")] == ["counterfoil", "bank"]


async def test_opening_is_refused_with_the_cause(serve, coder):
    async def down(user, wanted):
        raise ConnectionError

    locked, talker = Agent("locked", permission="desk"), scripted("talker", ["Hi."])
    async with serve(coder, locked, talker) as app:
        await app.open(user=ANN, run_id="r")
        await app.run("Hi.", user=ANN, agent="talker", run_id="run")
        await (await app.open(user=ANN, run_id="done")).finish()
        for options, error, message in [
            ({"run_id": "r", "user": BOSS}, Conflict, "another user"),
            ({"run_id": "r", "scope": Scope(max_calls=1)}, Conflict, "another user, agent, scope"),
            ({"run_id": "run", "agent": "talker"}, Conflict, "no gate"),
            ({"run_id": "done"}, Conflict, "has finished"),
            ({"agent": "locked"}, Forbidden, "lacks desk"),
        ]:
            with pytest.raises(error, match=message):
                await app.open(**{"user": ANN, **options})
    async with serve(coder, permission_source=down) as app:
        with pytest.raises(Unavailable):
            await app.open(user=Principal("user:ann"))


async def test_only_so_many_calls_may_be_open(serve, coder):
    async with serve(coder, limits=Limits(max_calls_per_turn=2)) as app:
        gate = await app.open(user=ANN)
        replies = [await gate.call("refund", {"order_id": n, "amount": 500}) for n in range(3)]
    assert [reply.status for reply in replies] == ["waiting", "waiting", "denied"]


async def test_changed_code_voids_only_the_waiting_calls_that_it_bears_on(serve, office, coder):
    @tool(permission=REFUND, approval=Approval("other"))
    async def refund(order_id: int, amount: float) -> None: ...

    async with serve(coder) as app:
        waiting = await (await app.open(user=ANN, run_id="r")).call("refund", BIG, key="k")
        await app.approve("r", waiting.id, by=BOSS)
    async with serve(Agent("coder", tools=[refund, office.get])) as app:
        gate = await app.open(user=ANN, run_id="r")
        assert (await gate.call("refund", BIG, key="k")).status == "denied"
        assert (reasons(await app.get("r")), await names(gate)) == (["tool_changed"], [GET, "refund"])


async def test_a_long_gate_keeps_its_keys_budgets_children_and_approvals(
    serve, office, coder, summarizing_often
):
    options = {"user": ANN, "run_id": "r", "scope": Scope(max_calls=14)}
    async with serve(coder) as app:
        gate = await app.open(**options)
        first = await gate.call(GET, {"order_id": 7}, key="first")
        await gate.delegate("clerk", scope=Scope(tools=[GET]), key="child")
        waiting = await gate.call("refund", BIG)
        for _ in range(10):
            await gate.call(GET, {"order_id": 8})
        await app.approve("r", waiting.id, by=BOSS)
    async with serve(coder) as one, serve(coder) as two:
        gate, other = [await app.open(**options) for app in (one, two)]
        assert gate._driver.journal.first > 30
        assert (await gate.call("refund", BIG)).id == waiting.id
        child = await gate.delegate("clerk", scope=Scope(tools=[GET]), key="child")
        replies = await asyncio.gather(*(each.call(GET, {"order_id": 7}) for each in [child, other] * 3))
        assert sorted(reply.status for reply in replies) == ["denied"] * 4 + ["ok"] * 2
        assert (await other.call(GET, {"order_id": 7}, key="first"), child.grant) == (first, "g2")
    assert len(office.ran) == 14


async def test_known_targets_and_quotas_hold_across_summaries_and_processes(serve, office, summarizing_often):
    @tool(permission=QUERY, approval=Approval(QUERY, unless={"to": Known("email")}))
    async def send(to: str) -> None: ...

    coder = Agent("coder", tools=[send, office.get])
    quotas = [Quota(per="run", tools=[send], max_calls=3), Quota(per="user", tools=[GET], max_calls=5)]
    async with serve(coder, quotas=quotas) as app:
        gate = await app.open(user=ANN, run_id="r", prompt="Write to a@x.example.")
        await gate.prompt(["And b@x.example.", Quoted("c@x.example")])
        await gate.call("send", {"to": "a@x.example"})
        assert [(await gate.call(GET, {"order_id": 7})).status for _ in range(6)] == ["ok"] * 5 + ["denied"]
    async with serve(coder, quotas=quotas) as app:
        gate = await app.open(user=ANN, run_id="r", prompt="And d@x.example.")
        replies = [await gate.call("send", {"to": f"{name}@x.example"}) for name in "cbda"]
    assert [reply.status for reply in replies] == ["waiting", "ok", "ok", "denied"]
