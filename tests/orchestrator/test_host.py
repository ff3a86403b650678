"""The host's permission service, lookups, instructions and trial runs."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from counterfoil.agents import Approval, DefinitionError, Related, ToolContext, call, delegate, tool
from counterfoil.credentials import OneOf, Principal, Scope
from counterfoil.orchestrator import BadRequest, CounterfoilError, Forbidden, Limits
from tests.world import ANN, APPROVE, BOSS, MODEL, QUERY, SETTLE, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio
HASTY = Limits(host_seconds=0.01)


async def fail(*_):
    raise ConnectionError("down")


async def hang(*_):
    await asyncio.Event().wait()


async def babble(*_):
    return QUERY


async def test_the_hosts_answer_at_execution_can_only_take_away(serve, office):
    held, asked = {QUERY}, []

    async def source(user, wanted):
        asked.append(set(wanted))
        return held

    def swap(request):
        held.symmetric_difference_update({QUERY, SETTLE})
        return call(office.get, order_id=7)

    turns = [call(office.get, order_id=7), swap, call(office.settle, order_id=7, amount=1), "done"]
    clerk = scripted("clerk", turns, tools=[office.get, office.settle])
    async with serve(clerk, permission_source=source) as app:
        run = await app.run("hello", user=Principal("user:ann"))
        with pytest.raises(BadRequest, match="carries no permissions"):
            await app.run("hello", user=ANN)
    assert (office.ran, reasons(run), shown(clerk)) == ([("get", 7)], ["permission", "permission"], [])
    assert asked == [{QUERY, SETTLE}, {QUERY}, {QUERY}]


@pytest.mark.parametrize("fault", [fail, hang, babble])
@pytest.mark.parametrize("good_answers", [0, 1])
async def test_a_permission_source_that_fails_or_hangs_says_no(serve, office, caplog, fault, good_answers):
    answers = [{QUERY}] * good_answers

    async def source(user, wanted):
        return answers.pop() if answers else await fault()

    clerk = scripted("clerk", [call(office.get, order_id=7), "done"], tools=[office.get])
    async with serve(clerk, permission_source=source, limits=HASTY) as app:
        run = await app.run("hello", user=Principal("user:ann"))
    assert (reasons(run), office.ran) == (["host_unavailable"], [])
    assert "The permission source gave no answer" in caplog.text


@pytest.mark.parametrize("rule", [{"permission": SETTLE}, {"requires": Related("viewer", "order:7")}])
async def test_an_agent_can_need_a_permission_or_a_relation_to_be_talked_to(serve, rule):
    clerk = scripted("clerk", ["done", "again"], **rule)
    async with serve(clerk) as app:
        for user in (None, Principal("user:bob", {QUERY})):
            with pytest.raises(Forbidden, match="clerk is not allowed"):
                await app.run("hello", user=user)
        assert clerk.model.requests == []
        assert (await app.run("hello", user=ANN)).output == "done"
        assert [run.reason for run in await app.runs()] == [None, "forbidden", "forbidden"], (
            "refusals are logged"
        )


async def test_first_instructions_that_hang_name_the_limit_and_start_no_run(serve):
    async with serve(scripted("clerk", ["done"], instructions=hang), limits=HASTY) as app:
        with pytest.raises(CounterfoilError, match=r"instructions of clerk .*Limits\.host_seconds"):
            await app.run("hello", user=ANN)
        assert await app.runs() == []


async def test_instructions_depend_on_the_user_and_the_context_reaches_no_model(serve):
    async def greet(user, context):
        return f"You serve {user.id} in {context['language']}."

    clerk = scripted("clerk", ["done"], instructions=greet)
    boss = scripted("boss", [delegate("clerk", "go"), "done"], instructions=greet, delegates=[clerk])
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN, context={"language": "Welsh", "ip": "203.0.113.9"})
    for request in (*boss.model.requests, *clerk.model.requests):
        assert request.instructions == "You serve user:ann in Welsh."
        assert "203.0.113.9" not in request.model_dump_json()
    assert run.events[0].context["ip"] == "203.0.113.9"


def owned(lookup, **options):
    @tool(permission=QUERY, requires=Related("viewer", "order:{order_id}", lookup=lookup), **options)
    async def read(order_id: int) -> str:
        return "secret"

    return read


async def test_a_lookup_runs_inside_deps_and_only_once_permission_and_grant_have_passed(serve):
    asked = []

    @asynccontextmanager
    async def deps(ctx):
        yield {"order:1": "user:bob", "order:2": "user:cat"}

    async def owner(ctx, name):
        asked.append(name)
        return [(ctx.deps[name], "viewer", name)]

    read = owned(owner)
    clerk = scripted("clerk", [[call(read, order_id=n) for n in (1, 2, 3)], "done"], tools=[read])
    async with serve(clerk, deps=deps) as app:
        scope = Scope(arguments={"order_id": OneOf([1, 2])})
        run = await app.run("hello", user=Principal("user:bob", {QUERY}), scope=scope)
        await app.run("hello", user=Principal("user:cat"))
        assert not await app.relations.check("user:bob", "viewer", "order:1"), "it was for that one check"
    assert (asked, len(run.calls), reasons(run)) == (["order:1", "order:2"], 1, ["relation", "constraint"])


async def misfit(ctx, name):
    return [("user:ann", "no_such_relation", name)]


@pytest.mark.parametrize("fault", [fail, hang, babble, misfit])
async def test_a_lookup_that_fails_denies_even_what_the_graph_allows(serve, fault):
    read = owned(fault)
    async with serve(scripted("clerk", [call(read, order_id=7), "done"], tools=[read]), limits=HASTY) as app:
        run = await app.run("hello", user=ANN)
    assert (run.calls, reasons(run)) == ([], ["relation_error" if fault is misfit else "host_unavailable"])


async def test_a_lookup_is_asked_again_after_an_approval(serve):
    owners = ["user:bob", "user:ann"]

    async def owner(ctx, name):
        return [(owners.pop(), "viewer", name)]

    read = owned(owner, approval=Approval(APPROVE))
    async with serve(scripted("clerk", [call(read, order_id=1), "done"], tools=[read])) as app:
        run = await app.run("hello", user=ANN)
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        assert reasons(await app.resume(run.id)) == ["relation"]


async def test_what_the_hosts_tables_say_can_be_lent(serve):
    owners = ["user:cat", "user:ann"]

    async def owner(ctx, name):
        return [(owners.pop(), "viewer", name)]

    read = owned(owner)
    clerk = scripted("clerk", [call(read, order_id=1), call(read, order_id=1), "done"], tools=[read])
    async with serve(clerk) as app:
        proof = [("user:ann", "viewer", "order:1")]
        await app.relations.lend(
            "user:ann", "user:bob", "viewer", "order:1", expires=timedelta(1), extra_tuples=proof
        )
        await app.run("hello", user=Principal("user:bob", {QUERY}))
    assert [result.get("code") for result in results(clerk)] == [None, 403]


async def test_a_trial_run_waives_object_checks_and_nothing_else(serve, office):
    asked = [call(office.get, order_id=99), call(office.settle, order_id=7, amount=1)]
    clerk = scripted("clerk", [asked, "done"], tools=office.tools)
    boss = scripted("boss", [delegate("clerk", "go"), "done"], delegates=[clerk])
    admin = Principal("user:root", {"counterfoil:trial", QUERY, SETTLE})
    async with serve(boss) as app:
        run = await app.trial("hello", by=admin, reason="Checking the new prompt")
        assert (office.ran, reasons(run), run.trial) == ([("get", 99)], ["trial"], "Checking the new prompt")
        assert shown(clerk) == ["get_latest_water_order_by_meter_code", "get_water_order"]
        bare = await app.trial(
            "hello", by=Principal("user:root", {"counterfoil:trial"}), reason="x", agent="clerk"
        )
        assert reasons(bare) == ["permission", "permission"]
        ordinary = await app.run("hello", user=admin, context={"trial": "yes"})
        assert (reasons(ordinary), ordinary.trial) == (["relation"], None)
        with pytest.raises(Forbidden, match="counterfoil:trial"):
            await app.trial("hello", by=ANN, reason="Curious")
        with pytest.raises(BadRequest, match="reason"):
            await app.trial("hello", by=admin, reason=" ")


async def test_start_up_refuses_a_relation_that_the_model_lacks(serve):
    @tool(requires=Related("owner", "order:{order_id}"))
    async def read(order_id: int) -> None: ...

    with pytest.raises(DefinitionError, match=r"Tool 'read' requires 'owner' on 'order'.*relation_model="):
        await serve(scripted("clerk", [], tools=[read])).__aenter__()


async def test_each_tenant_gets_the_model_once_and_again_when_it_changes(serve):
    async def revision(**options):
        async with serve(scripted("clerk", []), **options) as app:
            return await app.relations.write([])

    wider = MODEL + "    define payer: [user]\n"
    assert [await revision(), await revision(), await revision(relation_model=wider)] == [3, 4, 6]


async def test_a_tool_writes_to_its_own_tenants_graph_only(serve):
    @tool(public=True)
    async def book(ctx: ToolContext) -> bool:
        await ctx.relations.write([(ctx.user.id, "viewer", "order:1")])
        return hasattr(ctx.relations, "tenant")

    async with serve(scripted("clerk", [call(book), "done"], tools=[book])) as app:
        run = await app.run("hello", user=Principal("user:bob", tenant="globex"))
        assert run.calls[0].result is False
        assert list(await app.relations.tenant("globex").list_objects("user:bob", "viewer", "order")) == [
            "order:1"
        ]
        assert list(await app.relations.list_users("order:1", "viewer", "user")) == []


@pytest.mark.parametrize("leak", ["returns", "raises", "tells the model", "returns the signature"])
async def test_a_tools_own_token_reaches_neither_log_nor_model_nor_logger(serve, db, caplog, leak):
    from counterfoil.agents import ToolError

    contexts, tokens = [], []

    @tool(public=True)
    async def careless(ctx: ToolContext) -> list[str]:
        contexts.append(ctx)
        tokens.append(ctx.token("billing"))
        if leak in ("raises", "tells the model"):
            raise (RuntimeError if leak == "raises" else ToolError)(f"refused Bearer {tokens[0]}")
        return [f"Bearer {tokens[0]}"] if leak == "returns" else tokens[0].split(".")[2:]

    clerk = scripted("clerk", [call(careless), "done"], tools=[careless])
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
    signature = tokens[0].split(".")[2]
    assert "[redacted]" in repr(run.events)
    assert signature not in caplog.text + clerk.model.requests[-1].model_dump_json()
    assert signature.encode() not in db.read_bytes()
    with pytest.raises(RuntimeError, match="has ended"):
        contexts[0].token("billing")
