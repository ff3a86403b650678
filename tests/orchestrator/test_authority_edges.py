"""Odd arguments, topologies and deployments must not widen what an agent sees or does, or strand its run."""

import pytest

from counterfoil.agents import Approval, Related, call, delegate, tool
from counterfoil.credentials import Range, Scope, Under
from counterfoil.orchestrator import Limits
from tests.world import ANN, APPROVE, BOSS, QUERY, Latch, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio


@tool(permission=QUERY)
async def open_vault(code: int) -> None: ...


@tool(public=True)
async def ping() -> None: ...


@tool(public=True, approval=Approval(APPROVE))
async def wait() -> None: ...


@tool(public=True, name="pay")
async def pay_number(amount: int) -> None: ...


@tool(public=True, name="pay")
async def pay_text(amount: str) -> None: ...


@tool(public=True, name="pay")
async def pay_renamed(cents: int) -> None: ...


async def test_a_refused_delegation_does_not_name_a_hidden_tool(serve):
    @tool(requires=Related("auditor", "order:{order_id}"))
    async def audit_secretly(order_id: int) -> None: ...

    clerk = scripted("clerk", [], tools=[audit_secretly, ping])
    ask = delegate("clerk", "Go.", arguments={"order_id": Under("/x")})
    boss = scripted("boss", [ask, "Done."], delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("Go.", user=ANN)
    assert reasons(run) == ["invalid_arguments"]
    assert "audit_secretly" not in boss.model.requests[-1].model_dump_json()


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ({}, True),
        ({"permission": "admin"}, False),
        ({"requires": Related("auditor", "order:1")}, False),
        ({"scope": Scope(tools=[ping])}, False),
    ],
)
async def test_a_tool_is_listed_only_if_some_agent_below_could_be_offered_it(serve, options, listed):
    keeper = scripted("keeper", [], tools=[open_vault, ping], **options)
    boss = scripted("boss", ["Done."], delegates=[scripted("middle", [], tools=[ping], delegates=[keeper])])
    async with serve(boss) as app:
        await app.run("Go.", user=ANN)
    assert ("open_vault" in boss.model.requests[0].tools[0].description) == listed


@pytest.mark.parametrize("tools", [[open_vault], []])
async def test_a_go_between_is_not_offered_for_an_agent_that_the_user_may_not_use(serve, tools):
    @tool(permission="admin")
    async def manage() -> None: ...

    keeper = scripted("keeper", [], tools=tools, permission="admin")
    boss = scripted("boss", ["Done."], delegates=[scripted("middle", [], tools=[manage], delegates=[keeper])])
    async with serve(boss) as app:
        await app.run("Go.", user=ANN)
    assert shown(boss) == []


async def test_agents_that_all_delegate_to_each_other_are_offered_at_once_at_any_depth(serve):
    names = [f"agent{number}" for number in range(6)]
    agents = [scripted(name, ["Done."], tools=[ping], delegates=names) for name in names]
    async with serve(*agents, max_depth=32) as app:
        await app.run("Go.", user=ANN)
    assert agents[0].model.requests[0].tools[-1].parameters["properties"]["agent"]["enum"] == names


async def test_two_pairs_of_ids_never_name_one_object(serve):
    @tool(requires=Related("viewer", "order:{shop}--{number}"))
    async def read(shop: str, number: str) -> None: ...

    calls = [call(read, shop="x", number="-y"), call(read, shop="x-", number="y")]
    async with serve(scripted("clerk", [calls, "Done."], tools=[read])) as app:
        await app.relations.write([("user:ann", "viewer", "order:x---y")])
        run = await app.run("Go.", user=ANN)
    assert [made.arguments["shop"] for made in run.calls] == ["x"]


async def test_a_long_id_is_not_logged_once_for_each_item_of_a_list(serve):
    @tool(requires=Related("viewer", "order:{shop}/{numbers}"))
    async def read(shop: str, numbers: list[int]) -> None: ...

    ask = call(read, shop="x" * 20_000, numbers=list(range(Limits().max_objects)))
    async with serve(scripted("clerk", [ask, "Done."], tools=[read])) as app:
        run = await app.run("Go.", user=ANN)
    assert [(denial.reason, denial.objects) for denial in run.denials] == [("limit", ())]


async def test_a_waiting_run_goes_on_after_a_constrained_argument_has_changed_its_type(serve):
    turns = [call(wait), call("pay", amount="3"), "Done."]
    async with serve(scripted("clerk", turns, tools=[wait, pay_number])) as app:
        run = await app.run("Go.", user=ANN, scope=Scope(arguments={"pay.amount": Range(max=5)}))
    async with serve(scripted("clerk", turns, tools=[wait, pay_text])) as app:
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        run = await app.resume(run.id)
    assert (run.status, reasons(run)) == ("completed", ["constraint"])


async def queued_under(serve, scope):
    """A run that was asked for, and had not started when its process stopped."""
    latch = Latch()
    async with serve(scripted("clerk", [latch.then("Done.")], tools=[pay_number])) as app:
        await app.submit("First.", user=ANN, session="s", scope=scope)
        await latch.reached.wait()
        behind = await app.submit("Second.", user=ANN, session="s", scope=scope)
    return behind.id


async def test_a_queued_run_whose_scope_no_longer_fits_ends_and_says_why(serve):
    behind = await queued_under(serve, Scope(arguments={"amount": Range(max=5)}))
    async with serve(scripted("clerk", ["Done.", "Done."], tools=[pay_text])) as app:
        run = await app.resume(behind)
    assert (run.status, run.reason) == ("failed", "agent_changed")
    assert "can't constrain amount" in run.error


async def test_a_queued_run_loses_a_tool_whose_constrained_argument_was_renamed(serve):
    behind = await queued_under(serve, Scope(arguments={"pay.amount": Range(max=5)}))
    clerk = scripted("clerk", ["Done.", call("pay", cents=999), "Done."], tools=[pay_renamed])
    async with serve(clerk) as app:
        run = await app.resume(behind)
    assert (run.calls, results(clerk)[-1]["code"]) == ([], 400)
