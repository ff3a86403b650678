"""What a model is shown, and what happens when it calls something else."""

import asyncio
from datetime import timedelta

import pytest

from counterfoil.agents import ModelReply, Related, ToolCall, call, delegate, tool
from counterfoil.credentials import OneOf, Principal, Range, Scope
from tests.world import ANN, QUERY, SETTLE, Latch, of_type, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio


async def test_three_users_at_once_are_shown_none_two_and_three_tools(serve, office):
    tools = [office.get, office.latest, office.settle]
    everyone_asked = asyncio.Barrier(3)

    async def answer(request):
        await everyone_asked.wait()
        return "ok"

    clerk = scripted("clerk", answer, tools=tools)
    users = {"restricted": set(), "query": {QUERY}, "settlement": {QUERY, SETTLE}}
    async with serve(clerk) as app:
        await app.relations.write([(f"user:{name}", "viewer", "order:7") for name in users])
        await asyncio.gather(*(app.run(n, user=Principal(f"user:{n}", p)) for n, p in users.items()))
    requests = {request.messages[0].content: request for request in clerk.model.requests}
    assert {name: len(request.tools) for name, request in requests.items()} == {
        "restricted": 0,
        "query": 2,
        "settlement": 3,
    }
    for trace in ("water", "bill", "order_id", "meter_code", "amount"):
        assert trace in requests["settlement"].model_dump_json()
        assert trace not in requests["restricted"].model_dump_json()


async def test_a_run_with_no_user_is_shown_public_tools_only(serve, office):
    @tool(public=True)
    async def opening_hours() -> str:
        return "9 to 5"

    clerk = scripted(
        "clerk",
        [[call(opening_hours), call(office.latest, meter_code="a")], "ok"],
        tools=[*office.tools, opening_hours],
    )
    async with serve(clerk) as app:
        run = await app.run("hello")
    assert shown(clerk) == ["opening_hours"]
    assert ([made.result for made in run.calls], reasons(run), office.ran) == (["9 to 5"], ["permission"], [])


@pytest.mark.parametrize(
    ("held", "count"), [("*:*:*", 4), ("water-meter:*:*", 0), ("water-meter:order:*", 0), (QUERY.upper(), 0)]
)
async def test_only_the_whole_wildcard_is_one(serve, office, held, count):
    clerk = scripted("clerk", ["ok"], tools=office.tools)
    async with serve(clerk) as app:
        await app.run("hello", user=Principal("user:ann", {held}))
    assert len(shown(clerk)) == count


async def test_a_hidden_tool_and_an_unknown_one_look_the_same_to_the_model_only(serve, office):
    asked = [call(office.settle, order_id=7, amount=1), call("drop_tables"), call(office.get, order_id=7)]
    clerk = scripted("clerk", [asked, "ok"], tools=office.tools)
    async with serve(clerk) as app:
        run = await app.run("hello", user=Principal("user:bob", {QUERY}))
    assert results(clerk) == [{"status": "ERROR", "code": 400, "message": "This tool is not supported."}] * 3
    assert (run.status, reasons(run), office.ran) == (
        "completed",
        ["permission", "unknown_tool", "relation"],
        [],
    )


async def test_a_supervisor_cannot_call_what_it_only_holds(serve, office):
    clerk = scripted("clerk", [], tools=[office.get])
    boss = scripted("boss", [call(office.get, order_id=7), "ok"], delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN)
    assert (shown(boss), reasons(run), office.ran) == (["delegate"], ["not_offered"], [])


async def test_a_tuple_withdrawn_while_the_model_thinks_denies_its_call_and_hides_the_tool(serve, office):
    latch = Latch()
    clerk = scripted(
        "clerk",
        [latch.then(call(office.get, order_id=7)), call(office.get, order_id=7), "ok"],
        tools=[office.get],
    )
    async with serve(clerk) as app, serve(clerk) as other:
        running = asyncio.create_task(app.run("hello", user=ANN))
        await latch.reached.wait()
        await other.relations.delete([("user:ann", "viewer", "order:7"), ("user:ann", "viewer", "order:8")])
        latch.released.set()
        run = await running
    assert [shown(clerk, turn) for turn in range(3)] == [["get_water_order"], [], []]
    assert [result["code"] for result in results(clerk)] == [403, 400]
    assert (reasons(run), office.ran) == (["relation", "relation"], [])
    assert len(of_type(run, "tools.offered")) == 2, "logged only when it changes"


async def test_tenants_have_separate_graphs(serve, office):
    clerk = scripted("clerk", [call(office.get, order_id=7), "ok"], tools=[office.get])
    elsewhere = Principal("user:ann", {QUERY}, tenant="globex")
    async with serve(clerk) as app:
        assert reasons(await app.run("hello", user=elsewhere)) == ["relation"]
        await app.relations.tenant("globex").write([("user:ann", "viewer", "order:7")])
        await app.relations.delete([("user:ann", "viewer", "order:7")])
        assert reasons(await app.run("hello", user=elsewhere)) == []
        assert reasons(await app.run("hello", user=ANN)) == ["relation"]


@pytest.mark.parametrize(
    "value", ["7#auditor", "order:7", "*", "7 ", " 7", "7\n", "7\u200b", None, [], ["7", "9"], ["7", "*"]]
)
async def test_an_argument_never_becomes_a_userset_another_type_or_a_wildcard(serve, value):
    @tool(requires=Related("viewer", "order:{id}"))
    async def read(id: str | list[str] | None = "7") -> str:
        return "secret"

    clerk = scripted(
        "clerk", [[call(read, id=value), call(read), call(read, id=["7", "8"])], "ok"], tools=[read]
    )
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
    assert [result.get("code") for result in results(clerk)] == [403, None, None]
    assert [made.objects for made in run.calls] == [("order:7",), ("order:7", "order:8")]


async def test_two_arguments_cannot_trade_a_separator_to_name_an_allowed_object(serve):
    @tool(requires=Related("viewer", "order:{owner}/{name}"))
    async def read(owner: str, name: str) -> str:
        return "secret"

    clerk = scripted(
        "clerk", [[call(read, owner="a", name="b/c"), call(read, owner="a/b", name="c")], "ok"], tools=[read]
    )
    async with serve(clerk) as app:
        await app.relations.write([("user:ann", "viewer", "order:a/b/c")])
        await app.run("hello", user=ANN)
    assert [result.get("code") for result in results(clerk)] == [None, 403]


async def test_a_hosts_scope_narrows_the_run_and_shows_in_the_schemas(serve, office):
    asked = [call(office.settle, order_id=7, amount=50), call(office.settle, order_id=7, amount=51)]
    clerk = scripted("clerk", [asked, "ok"], tools=office.tools)
    scope = Scope(tools=[office.settle], arguments={"order_id": OneOf([7]), "amount": Range(min=0, max=50)})
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN, scope=scope)
    [definition] = clerk.model.requests[0].tools
    properties = definition.parameters["properties"]
    assert (properties["order_id"]["enum"], properties["amount"]["maximum"]) == ([7], 50)
    assert (office.ran, reasons(run)) == ([("settle", 7, 50)], ["constraint"])


async def test_a_call_in_a_reply_that_was_cut_off_is_not_run(serve, office):
    whole = call(office.settle, order_id=7, amount=1)
    clerk = scripted("clerk", [ModelReply(calls=(whole,), stop="length"), whole, "ok"], tools=office.tools)
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
    assert (reasons(run), office.ran) == (["truncated"], [("settle", 7, 1)])


async def test_a_models_reused_ids_stay_distinct_and_its_reasoning_is_logged(serve, office):
    same = [ToolCall(name="get_water_order", arguments=f'{{"order_id": {n}}}', id="call_0") for n in (7, 8)]
    clerk = scripted(
        "clerk", [ModelReply(calls=same, reasoning="Both, I think."), same[0], "ok"], tools=office.tools
    )
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
    messages = clerk.model.requests[-1].messages
    ids = [asked.id for message in messages for asked in message.calls]
    assert len(set(ids)) == 3
    assert [message.call_id for message in messages if message.role == "tool"] == ids
    assert of_type(run, "model.replied")[0].reply.reasoning == "Both, I think."


async def test_delegate_lists_only_sub_agents_that_this_user_may_use_and_that_have_work(serve, office):
    team = [
        scripted("reader", [], tools=[office.get], description="Reads."),
        scripted("settler", [], tools=[office.settle], description="Settles."),
        scripted("auditor", [], tools=[office.latest], permission="audit", description="Audits."),
        scripted("writer", [], description="Writes."),
    ]
    asked = [delegate(name, "go") for name in ("settler", "auditor", "nobody")]
    boss = scripted("boss", [asked, "ok"], delegates=team)
    async with serve(boss) as app:
        run = await app.run("hello", user=Principal("user:ann", {QUERY}))
    request = boss.model.requests[0]
    assert request.tools[0].parameters["properties"]["agent"]["enum"] == ["reader", "writer"]
    assert not any(trace in request.model_dump_json().lower() for trace in ("settle", "audit", "latest"))
    assert results(boss) == [{"status": "ERROR", "code": 400, "message": "This agent is not supported."}] * 3
    assert reasons(run) == ["not_offered", "permission", "unknown_agent"]


@pytest.mark.parametrize("end", ["expiry", "withdrawal", "the lender's loss"])
async def test_a_loan_makes_a_tool_appear_in_the_next_request_until(serve, office, clock, end):
    loan = "user:ann", "user:bob", "viewer", "order:7"

    async def lend(request):
        await app.relations.lend(*loan, expires=timedelta(hours=1))
        return call("wait")

    async def take_back(request):
        if end == "expiry":
            clock.advance(hours=1)
        elif end == "withdrawal":
            await app.relations.withdraw(*loan)
        else:
            await app.relations.delete([("user:ann", "viewer", "order:7")])
        return call(office.get, order_id=7)

    clerk = scripted("clerk", [lend, call(office.get, order_id=7), take_back, "ok"], tools=[office.get])
    async with serve(clerk) as app:
        run = await app.run("hello", user=Principal("user:bob", {QUERY}))
    assert [len(request.tools) for request in clerk.model.requests] == [0, 1, 1, 0]
    assert (office.ran, reasons(run)) == ([("get", 7)], ["unknown_tool", "relation"])


async def test_a_loan_goes_no_further_than_its_depth(serve, office):
    from counterfoil.relations import LoanRefused

    clerk = scripted("clerk", ["ok"], tools=[office.get])
    hour = timedelta(hours=1)
    async with serve(clerk) as app:
        await app.relations.lend("user:ann", "user:bob", "viewer", "order:7", expires=hour, depth=1)
        await app.relations.lend("user:bob", "user:cat", "viewer", "order:7", expires=hour, depth=5)
        with pytest.raises(LoanRefused, match="may not pass it on"):
            await app.relations.lend("user:cat", "user:dan", "viewer", "order:7", expires=hour)
        for name in ("bob", "cat", "dan"):
            await app.run("hello", user=Principal(f"user:{name}", {QUERY}))
    assert [len(request.tools) for request in clerk.model.requests] == [1, 1, 0]


async def test_conditions_see_the_recorded_time_and_the_arguments_which_override_neither(serve, clock):
    model = """model
  schema 1.1
type user
type order
  relations
    define viewer: [user]
    define payer: [user with limited]
condition limited(current_time: timestamp, until: timestamp, amount: int, most: int) {
  current_time < until && amount <= most
}
"""

    @tool(requires=Related("payer", "order:7"))
    async def pay(amount: int, most: int = 10**6, current_time: str = "2000-01-01T00:00:00Z") -> str:
        return "paid"

    def tomorrow(request):
        clock.advance(days=1)
        return call(pay, amount=5)

    clerk = scripted("clerk", [[call(pay, amount=5), call(pay, amount=500)], tomorrow, "ok"], tools=[pay])
    terms = {"until": clock.now + timedelta(hours=1), "most": 100}
    async with serve(clerk, relation_model=model) as app:
        await app.relations.write([("user:ann", "payer", "order:7", "limited", terms)])
        await app.run("hello", user=ANN)
    assert [result.get("code") for result in results(clerk)] == [None, 403, 403]
    assert shown(clerk) == ["pay"], "a condition that waits for an argument doesn't hide the tool"


async def test_a_default_is_checked_and_one_out_of_bounds_makes_its_argument_required(serve):
    @tool(public=True)
    async def export(rows: int = 1000, page: int = 1) -> None: ...

    clerk = scripted("clerk", [[call(export), call(export, rows=10)], "ok"], tools=[export])
    async with serve(clerk) as app:
        run = await app.run("hello", scope=Scope(arguments={"rows": Range(max=10), "page": Range(max=5)}))
    assert (reasons(run), run.calls[0].arguments) == (["constraint"], {"rows": 10, "page": 1})
    assert clerk.model.requests[0].tools[0].parameters["required"] == ["rows"]
