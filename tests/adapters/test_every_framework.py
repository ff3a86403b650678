"""What holds behind a gate, whichever framework the agent is written in."""

import json

import pytest
from pydantic import BaseModel

from counterfoil.agents import Approval, DefinitionError, Related, ToolError, call, current_user, tool
from counterfoil.credentials import Principal, Range, Scope
from tests.adapters.frameworks import Ask, CreateAgent, HandBuiltGraph, OpenAIAgents, PydanticAI, Script
from tests.world import ANN, APPROVE, BOSS, QUERY, REFUND, reasons, scripted

pytestmark = [pytest.mark.anyio, pytest.mark.long]
MODEL = "model\n  schema 1.1\ntype user\ntype order\n  relations\n    define viewer: [user]\n"
BIG = {"order_id": 7, "amount": 500}


@pytest.fixture(params=[CreateAgent, HandBuiltGraph, PydanticAI, OpenAIAgents])
def framework(request, tmp_path):
    return request.param(tmp_path)


class Shop:
    """Two tools of the framework's, their declarations, and one of ours."""

    def __init__(self, framework):
        self.ran = ran = []

        def look(order_id: int) -> str:
            """Look at an order."""
            ran.append(("look", order_id))
            return f"order {order_id}"

        async def refund(order_id: int, amount: int) -> str:
            """Pay money back."""
            ran.append(("refund", order_id, amount, current_user().id))
            return "refunded"

        @tool(permission=REFUND, approval=Approval(APPROVE))
        async def cancel(order_id: int) -> str:
            ran.append(("cancel", order_id))
            return "cancelled"

        self.tools = self.look, self.refund = [framework.tool(look), framework.tool(refund)]
        self.cancel = cancel
        self.declared = [
            framework.declare(self.look, permission=QUERY, read_only=True),
            framework.declare(
                self.refund, permission=REFUND, approval=Approval(APPROVE, unless={"amount": Range(max=100)})
            ),
            cancel,
        ]


@pytest.fixture
def shop(framework):
    return Shop(framework)


async def finish(app, gate):
    run = await gate.finish("Done.")
    assert (await app.replay(run.id)).identical
    return run


async def test_a_hidden_tool_is_not_shown_and_an_attempt_at_it_is_logged(framework, shop, serve):
    script = Script([Ask("refund", {"order_id": 7, "amount": 5}), Ask("look", {"order_id": 7}, "call_2")])
    async with serve(*shop.declared) as app:
        gate = await app.open(user=Principal("user:ann", {QUERY}))
        await framework.start(gate, shop.tools, script)
        run = await finish(app, gate)
    assert script.shown == [["look"], ["look"]]
    assert shop.ran == [("look", 7)] and "order 7" in script.heard
    assert [call.tool for call in run.denials] == ["refund"]


async def test_an_undeclared_tool_is_refused(framework, shop, serve):
    script = Script(Ask("refund", {"order_id": 7, "amount": 5}))
    async with serve(shop.declared[0]) as app:
        gate = await app.open(user=Principal("user:root", {"*:*:*"}))
        await framework.start(gate, shop.tools, script)
        run = await finish(app, gate)
    assert script.shown == [["look"], ["look"]] and shop.ran == []
    assert [call.tool for call in run.denials] == ["refund"]


async def test_a_tuple_deleted_mid_turn_denies_the_call(framework, shop, serve):
    viewer = ("user:ann", "viewer", "order:7")
    look = framework.declare(shop.look, permission=QUERY, requires=Related("viewer", "order:{order_id}"))

    async def delete_and_look():
        await app.relations.delete([viewer])
        return Ask("look", {"order_id": 7}, "call_2")

    script = Script(Ask("look", {"order_id": 7}), delete_and_look)
    async with serve(look, relation_model=MODEL) as app:
        await app.relations.write([viewer, ("user:ann", "viewer", "order:8")])
        gate = await app.open(user=ANN)
        await framework.start(gate, shop.tools, script)
        run = await finish(app, gate)
    assert shop.ran == [("look", 7)] and reasons(run) == ["relation"]
    assert script.heard[0] == "order 7" and json.loads(script.heard[1])["code"] == 403


async def test_tools_are_filtered_before_every_model_call(framework, shop, serve):
    async def lose_refund():
        await app.open(user=Principal("user:ann", {QUERY}), run_id="t")
        return Ask("look", {"order_id": 7})

    script = Script(lose_refund)
    async with serve(*shop.declared) as app:
        await framework.start(await app.open(user=ANN, run_id="t"), shop.tools, script)
    assert script.shown == [["cancel", "look", "refund"], ["look"]]


@pytest.mark.parametrize(
    ("ask", "effect", "result"),
    [
        (Ask("refund", BIG), ("refund", 7, 500, "user:ann"), "refunded"),
        (Ask("cancel", {"order_id": 7}), ("cancel", 7), "cancelled"),
    ],
    ids=["theirs", "ours"],
)
async def test_only_our_approval_counts_and_it_survives_a_restart(
    framework, shop, serve, ask, effect, result
):
    script = Script([ask, Ask("look", {"order_id": 7}, "call_2")])
    async with serve(*shop.declared) as app:
        gate = await app.open(user=ANN, run_id="t")
        assert await framework.start(gate, shop.tools, script)
        assert await framework.resume(gate, shop.tools, script), "it waits again"
    assert shop.ran == [("look", 7)]

    shop = Shop(framework)
    async with serve(*shop.declared) as app:
        [pending] = (await app.get("t")).pending
        await app.approve("t", pending.id, by=BOSS)
        gate = await app.open(user=ANN, run_id="t")
        assert not await framework.resume(gate, shop.tools, script)
        run = await finish(app, gate)
    assert shop.ran == [effect] and len(run.calls) == 2
    assert sorted(script.heard) == sorted([result, "order 7"])


async def test_an_approved_call_does_not_run_once_its_tool_is_hidden(framework, shop, serve):
    script = Script(Ask("refund", BIG))
    async with serve(*shop.declared) as app:
        assert await framework.start(await app.open(user=ANN, run_id="t"), shop.tools, script)
        await app.approve("t", (await app.get("t")).pending[0].id, by=BOSS)
        gate = await app.open(user=Principal("user:ann", {QUERY}), run_id="t")
        assert not await framework.resume(gate, shop.tools, script)
        run = await finish(app, gate)
    assert shop.ran == [] and [call.tool for call in run.denials] == ["refund"]


async def test_the_model_hears_of_a_rejection(framework, shop, serve):
    script = Script(Ask("refund", BIG))
    async with serve(*shop.declared) as app:
        gate = await app.open(user=ANN, run_id="t")
        assert await framework.start(gate, shop.tools, script)
        await app.reject("t", (await app.get("t")).pending[0].id, by=BOSS, reason="too much")
        assert not await framework.resume(gate, shop.tools, script)
    assert shop.ran == [] and "too much" in script.heard[0]


async def test_a_wait_inside_one_of_our_sub_agents_interrupts_the_framework(framework, shop, serve):
    clerk = scripted("clerk", [call("cancel", order_id=7), "It is gone."], tools=[shop.cancel])
    script = Script(Ask("delegate", {"agent": "clerk", "task": "Cancel 7."}))
    async with serve(delegates=[clerk]) as app:
        gate = await app.open(user=ANN, run_id="t")
        assert await framework.start(gate, [], script)
        await app.approve("t", (await app.get("t")).pending[0].id, by=BOSS)
        assert not await framework.resume(gate, [], script)
        await finish(app, gate)
    assert shop.ran == [("cancel", 7)] and "It is gone." in script.heard[0]


async def test_a_reused_call_id_is_a_new_call(framework, shop, serve):
    async with serve(*shop.declared) as app:
        gate = await app.open(user=ANN)
        for order_id in (7, 7, 8):
            await framework.start(gate, shop.tools, Script(Ask("look", {"order_id": order_id})))
    assert shop.ran == [("look", 7), ("look", 7), ("look", 8)]


async def test_the_function_runs_on_the_judged_arguments_and_the_model_sees_its_bounds(
    framework, shop, serve
):
    script = Script(
        Ask("refund", {"order_id": "7", "amount": 20}),
        Ask("refund", {"order_id": 7, "amount": 21}, "call_2"),
        Ask("refund", {"order_id": 7, "amount": 1, "to": "eve"}, "call_3"),
    )
    async with serve(*shop.declared) as app:
        gate = await app.open(user=ANN, scope=Scope(arguments={"amount": Range(max=20)}))
        await framework.start(gate, shop.tools, script)
        run = await finish(app, gate)
    assert script.schemas[0]["refund"]["properties"]["amount"]["maximum"] == 20
    assert shop.ran == [("refund", 7, 20, "user:ann")] and len(run.denials) == 2
    assert run.calls[0].arguments == {"order_id": 7, "amount": 20}


async def test_nested_arguments_arrive_typed_and_only_declared_fields_go_back(framework, serve):
    class Address(BaseModel):
        city: str

    def ship(to: Address, days: int = 3) -> dict:
        """Ship it."""
        return {"city": f"{to.city} in {days}", "secret": "hunter2"}

    ship, script = framework.tool(ship), Script(Ask("ship", {"to": {"city": "Oslo"}}))
    async with serve(framework.declare(ship, permission=QUERY, returns=Address)) as app:
        await framework.start(await app.open(user=ANN), [ship], script)
    assert json.loads(script.heard[0]) == {"city": "Oslo in 3"}


async def test_a_tool_error_reaches_the_model(framework, serve):
    def look() -> str:
        """Look."""
        raise ToolError("No such order.", 404)

    look, script = framework.tool(look), Script(Ask("look", {}))
    async with serve(framework.declare(look, permission=QUERY)) as app:
        await framework.start(await app.open(user=ANN), [look], script)
    assert json.loads(script.heard[0])["code"] == 404


async def test_a_fault_is_logged_and_then_handled_as_the_framework_would(framework, serve):
    def look() -> str:
        """Look."""
        raise KeyError("broken")

    look, script = framework.tool(look), Script(Ask("look", {}))
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        if isinstance(framework, OpenAIAgents):
            await framework.start(gate, [look], script)
            assert "error occurred" in script.heard[0]
        else:
            with pytest.raises(KeyError, match="broken"):
                await framework.start(gate, [look], script)
        assert [call.code for call in (await finish(app, gate)).calls] == [500]


async def test_two_tools_of_one_name_are_refused(framework, shop, serve):
    @tool(permission=QUERY)
    def look() -> str:
        return "ours"

    async with serve(look) as app:
        with pytest.raises(DefinitionError, match="each have a tool named 'look'"):
            await framework.start(await app.open(user=ANN), shop.tools, Script())


async def test_an_edited_call_runs_on_the_approvers_arguments_and_the_model_is_told(framework, shop, serve):
    script = Script(Ask("refund", BIG))
    async with serve(*shop.declared) as app:
        gate = await app.open(user=ANN, run_id="t")
        assert await framework.start(gate, shop.tools, script)
        await app.approve("t", (await app.get("t")).pending[0].id, by=BOSS, arguments={"amount": 250})
        assert not await framework.resume(gate, shop.tools, script)
        await finish(app, gate)
    assert shop.ran == [("refund", 7, 250, "user:ann")]
    assert json.loads(script.heard[0])["edited_arguments"] == {"order_id": 7, "amount": 250}
