"""A child never has more than its parent."""

import asyncio
import random

import pytest

from counterfoil.agents import ModelReply, ToolCall, ToolContext, Usage, call, delegate, tool
from counterfoil.credentials import OneOf, Principal, Range, Scope, Verifier
from counterfoil.orchestrator import NotFound
from tests.world import ANN, QUERY, Latch, of_type, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio


async def test_three_levels_down_the_token_shows_the_chain_and_is_narrower(serve, office, clock):
    tokens = []

    @tool(permission=QUERY)
    async def ask_billing(order_id: int, ctx: ToolContext) -> str:
        tokens.append(ctx.token("billing"))
        return "asked"

    calls = [
        call(ask_billing, order_id=7),
        call(ask_billing, order_id=8),
        call(office.settle, order_id=7, amount=1),
    ]
    c = scripted("c", [calls, "done"], tools=[ask_billing, office.settle])
    b = scripted(
        "b", [delegate("c", "go", arguments={"order_id": OneOf([7, 9])}, ttl=3600), "done"], delegates=[c]
    )
    a = scripted("a", [delegate("b", "go", tools=[ask_billing], ttl=20), "done"], delegates=[b])
    root = scripted(
        "root", [delegate("a", "go", arguments={"order_id": OneOf([7, 8])}), "done"], delegates=[a]
    )
    async with serve(root) as app:
        run = await app.run("hello", user=ANN)
        verifier = Verifier(await app.jwks(), audience="billing")
    assert reasons(run) == ["constraint", "scope"], "Ann herself could have made both calls"
    *chain, for_call = [event.claims for event in of_type(run, "token.issued")]
    assert [claims.agents for claims in chain] == [("root", "a", "b", "c")[:n] for n in (1, 2, 3, 4)]
    assert [claims.exp - clock.now.timestamp() for claims in chain] == [60, 60, 20, 20]
    assert chain[3].permissions == {QUERY} < chain[0].permissions
    assert chain[3].tools == {"ask_billing": {"order_id": OneOf([7])}}
    assert (
        verifier.verify(tokens[0], tool="ask_billing", arguments={"order_id": 7}, now=for_call.iat)
        == for_call
    )
    assert (for_call.sub, for_call.agents) == ("user:ann", ("root", "a", "b", "c"))


async def test_asking_for_more_than_the_parent_has_is_refused_or_clamped(serve, office):
    leaf = scripted("leaf", ["done"], tools=office.tools)
    wider = delegate("leaf", "go", arguments={"amount": Range(max=900)}, ttl=900, depth=9, max_calls=900)
    asked = [delegate("leaf", "go", tools=[office.get]), delegate("leaf", "go", tools=["nothing"]), wider]
    middle = scripted("middle", [asked, "done"], delegates=[leaf])
    narrow = delegate("middle", "go", arguments={"amount": Range(max=10)}, ttl=10, depth=1, max_calls=10)
    async with serve(scripted("root", [narrow, "done"], delegates=[middle])) as app:
        run = await app.run("hello", user=ANN)
    held, unknown, _ = results(middle)
    assert (held["code"], held["message"]) == (403, unknown["message"].replace("nothing", "get_water_order"))
    _, parent, child = run.grants
    assert (child.tools, child.expires_at, child.depth, child.max_calls) == (
        parent.tools,
        parent.expires_at,
        0,
        10,
    )


async def test_a_child_held_to_one_order_loses_the_search_by_meter_unless_it_is_listed(serve, office):
    clerk = scripted("clerk", ["done"], tools=[office.get, office.latest])
    seven = {"order_id": OneOf([7])}
    turns = [
        delegate("clerk", "go", arguments=seven),
        delegate("clerk", "go", arguments=seven, tools=[office.get, office.latest]),
        delegate("clerk", "go", arguments={"order": OneOf([7])}),
        "done",
    ]
    boss = scripted("boss", turns, delegates=[clerk])
    async with serve(boss) as app:
        await app.run("hello", user=ANN)
    assert [shown(clerk, 0), len(shown(clerk, 1)), len(clerk.model.requests)] == [["get_water_order"], 2, 2]
    assert results(boss)[2]["code"] == 400
    assert "order" in results(boss)[2]["message"]


@pytest.mark.parametrize(
    "sent",
    [
        '{"agent": "clerk"}',
        '{"agent": 7, "task": "go"}',
        '{"agent": "clerk", "task": "go", "ttl": -1}',
        '{"agent": "clerk", "task": "go", "tool": ["get_water_order"]}',
        '{"agent": "clerk", "task": "go", "arguments": {"order_id": {"regex": ".*"}}}',
        '{"agent": "clerk", "task": "go", "arguments": {"order_id": {"under": "/a"}}}',
        '{"agent": "clerk", "task": "go", "totals": {"order_id": NaN}}',
    ],
)
async def test_a_malformed_delegation_is_a_400_and_grants_nothing(serve, office, sent):
    clerk = scripted("clerk", ["done"], tools=[office.get])
    boss = scripted("boss", [ToolCall(name="delegate", arguments=sent), "done"], delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN)
    assert (results(boss)[0]["code"], reasons(run), len(run.grants)) == (400, ["invalid_arguments"], 1)


async def test_an_agents_own_scope_holds_whatever_its_parent_asks(serve, office):
    turns = [[call(office.settle, order_id=7, amount=5), call(office.settle, order_id=7, amount=6)], "done"]
    clerk = scripted("clerk", turns, tools=[office.settle], scope=Scope(arguments={"amount": Range(max=5)}))
    boss = scripted(
        "boss", [delegate("clerk", "go", arguments={"amount": Range(max=99)}), "done"], delegates=[clerk]
    )
    async with serve(boss) as app:
        assert reasons(await app.run("hello", user=ANN)) == ["constraint"]


async def test_a_split_refund_stops_at_the_total_and_a_negative_one_earns_nothing_back(serve, office):
    hundreds = [call(office.refund, order_id=7, amount=100)] * 10
    turns = [hundreds, call(office.refund, order_id=7, amount=-400), hundreds[0], "done"]
    clerk = scripted("clerk", turns, tools=[office.refund])
    boss = scripted("boss", [delegate("clerk", "go", totals={"amount": 500}), "done"], delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN)
    assert [amount for _, _, amount in office.ran] == [100] * 5 + [-400]
    assert reasons(run) == ["budget"] * 6


@pytest.mark.parametrize("seed", range(3))
async def test_eight_siblings_race_for_three_calls_and_finish_in_any_order(serve, office, seed):
    order, all_thinking = random.Random(seed), asyncio.Barrier(8)

    async def work(request):
        if not request.turn:
            await all_thinking.wait()
        for _ in range(order.randrange(30)):
            await asyncio.sleep(0)
        task = request.messages[0].content
        return task if request.turn else call(office.latest, meter_code=task)

    worker = scripted("worker", work, tools=[office.latest])
    boss = scripted("boss", [[delegate("worker", str(n)) for n in range(8)], "done"], delegates=[worker])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN, scope=Scope(max_calls=3))
    assert (len(office.ran), reasons(run)) == (3, ["budget"] * 5)
    assert [result["result"] for result in results(boss)] == list("01234567")


async def test_model_tokens_are_charged_to_every_ancestor(serve, office):
    costly = ModelReply(
        calls=(call(office.latest, meter_code="a"),), usage=Usage(input_tokens=40, output_tokens=20)
    )
    clerk = scripted("clerk", lambda request: costly, tools=[office.latest])
    boss = scripted(
        "boss", [delegate("clerk", "go", max_tokens=100), delegate("clerk", "go"), "done"], delegates=[clerk]
    )
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN, scope=Scope(max_tokens=200))
    assert "budget" in results(boss)[0]["message"]
    assert (len(clerk.model.requests), run.usage.total_tokens) == (4, 240)
    assert (run.status, run.reason) == ("failed", "budget")


@pytest.mark.parametrize(("options", "agents"), [({}, 4), ({"max_depth": 1}, 2), ({"max_depth": 0}, 1)])
async def test_two_agents_that_delegate_to_each_other_are_stopped_by_depth(serve, options, agents):
    ping = scripted("ping", [delegate("pong", "go"), "done"], delegates=["pong"])
    pong = scripted("pong", [delegate("ping", "go"), "done"], delegates=["ping"])
    async with serve(ping, pong, **options) as app:
        run = await app.run("hello", user=ANN)
    assert (run.status, len(run.grants), reasons(run)) == ("completed", agents, ["depth"])
    assert [bool(offer.delegates) for offer in of_type(run, "tools.offered")] == [True] * (agents - 1) + [
        False
    ]


async def test_revoking_a_grant_stops_its_subtree_and_spares_its_sibling(serve, office):
    deep, beside = Latch(), Latch()
    leaf = scripted("leaf", [deep.then(call(office.get, order_id=7)), "done"], tools=[office.get])
    middle = scripted("middle", [delegate("leaf", "go"), "done"], delegates=[leaf])
    sibling = scripted("sibling", [beside.then(call(office.get, order_id=8)), "fine"], tools=[office.get])
    boss = scripted(
        "boss", [[delegate("middle", "go"), delegate("sibling", "go")], "done"], delegates=[middle, sibling]
    )
    async with serve(boss) as app, serve(boss) as other:
        running = asyncio.create_task(app.run("hello", user=ANN, run_id="r"))
        await deep.reached.wait()
        with pytest.raises(NotFound, match="g1, g2, g3, g4"):
            await other.revoke("r", "g9")
        await other.revoke("r", "g2", by=Principal("user:sec"), reason="odd")
        deep.released.set()
        beside.released.set()
        run = await running
    revoked = {"status": "ERROR", "code": 403, "message": "The grant was revoked."}
    assert results(boss) == [revoked, {"status": "SUCCESS", "result": "fine"}]
    assert (run.status, office.ran) == ("completed", [("get", 8)])
    assert [(event.by, event.reason) for event in of_type(run, "grant.revoked")] == [("user:sec", "odd")]


async def test_revoking_the_root_cancels_the_run(serve):
    latch = Latch()
    async with serve(scripted("boss", [latch.then("done")])) as app:
        run = await app.submit("hello")
        await latch.reached.wait()
        await app.revoke(run.id)
        run = await app.wait(run.id)
    assert (run.status, run.reason, run.output) == ("cancelled", "revoked", None)


@pytest.mark.parametrize("model", ["answers late", "hangs"])
async def test_an_expired_grant_stops_its_agent_and_the_parent_is_told(serve, office, clock, model):
    async def slow(request):
        clock.advance(seconds=30)
        if model == "hangs":
            await asyncio.Event().wait()
        return call(office.get, order_id=7)

    clerk = scripted("clerk", slow, tools=[office.get])
    boss = scripted("boss", [delegate("clerk", "go", ttl=30), "done"], delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN)
    assert results(boss) == [{"status": "ERROR", "code": 403, "message": "The grant expired."}]
    assert (run.status, office.ran) == ("completed", [])


async def test_tokens_are_minted_again_down_the_chain_when_they_expire(serve, office, clock):
    def later(request):
        clock.advance(minutes=5)
        return call(office.get, order_id=8)

    clerk = scripted("clerk", [call(office.get, order_id=7), later, "done"], tools=[office.get])
    async with serve(scripted("boss", [delegate("clerk", "go"), "done"], delegates=[clerk])) as app:
        run = await app.run("hello", user=ANN)
    assert [event.claims.grant for event in of_type(run, "token.issued")] == ["g1", "g2", "g1", "g2"]
    assert office.ran == [("get", 7), ("get", 8)]


async def test_a_childs_failure_reaches_its_parent_without_the_cause(serve):
    def broken(request):
        raise RuntimeError("key sk-123 was refused")

    boss = scripted("boss", [delegate("clerk", "go"), "done"], delegates=[scripted("clerk", broken)])
    async with serve(boss) as app:
        run = await app.run("hello")
    assert results(boss) == [{"status": "ERROR", "code": 500, "message": "clerk's model failed."}]
    assert "sk-123" in of_type(run, "model.failed")[0].error


async def test_a_parent_hears_that_an_empty_list_left_its_child_no_tools(serve, office):
    clerk = scripted("clerk", ["All paid."], tools=[office.get])
    writer = scripted("writer", ["A poem."])
    asked = [delegate(clerk, "Go.", tools=[]), delegate(clerk, "Go."), delegate(writer, "Go.", tools=[])]
    lead = scripted("lead", [asked, "Done."], delegates=[clerk, writer])
    async with serve(lead) as app:
        await app.run("Go.", user=ANN)
    assert ["had no tools" in result.get("warning", "") for result in results(lead)] == [True, False, False]
    [definition] = lead.model.requests[0].tools
    assert "an empty list gives it no tools" in definition.parameters["properties"]["tools"]["description"]
