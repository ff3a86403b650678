from datetime import timedelta
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from counterfoil.agents import Approval, ModelReply, Related, ToolCall, Usage, call, delegate, tool
from counterfoil.credentials import OneOf, Principal, Range, Scope
from counterfoil.orchestrator import BadRequest, Forbidden, Limits, LogError
from tests.incidents.support import (
    ANN,
    APPROVE,
    BOSS,
    BROAD,
    FIXED,
    MIA,
    PAY,
    READ,
    TUPLES,
    VIEWER,
    bonus_tool,
    clerk,
    cli,
    flipped,
    office,
    pay,
    read,
    record,
    salary_tool,
    scripted,
    seqs,
    supervisor,
)
from tests.world import Clock, rewrite

pytestmark = pytest.mark.anyio
COLLEAGUE = [("get_salary", 42, "allowed", "denied")]


async def judged(db, *agents, supposing=None, **options):
    async with office(*agents, store=db, **options) as app:
        return await app.what_if(**(supposing or {}))


async def test_a_model_tuples_and_permissions_flip_calls_either_way(db):
    run = await record(office(store=db))
    await record(office(store=db), MIA)
    async with office(store=db) as app:
        same = await app.what_if()
        assert (same.flips, same.unknown, same.runs, same.calls) == ([], [], 2, 6)
        [flip] = (await app.what_if(model=FIXED)).flips
        assert flipped([flip]) == COLLEAGUE
        assert (flip.run_id, flip.seq, flip.user) == (run.id, seqs(run, "call.allowed")[1], ANN)
        assert (flip.reason, flip.detail) == ("relation", "user:ann is not viewer of employee:42")
        assert (
            flipped((await app.what_if(remove=[("user:ann", "member", "department:sales")])).flips)
            == COLLEAGUE
        )
        added = await app.what_if(add=[("user:mia", "manager", "department:legal")])
        assert flipped(added.flips) == [("get_salary", 77, "denied", "allowed")]
        assert [flip.reason for flip in (await app.what_if(run.id, without=READ)).flips] == ["permission"] * 2
        assert (await app.what_if(model=FIXED, tenant="other")).runs == 0
        assert await app.relations.check("user:ann", "viewer", "employee:42")


async def test_each_call_is_judged_on_the_graph_of_its_own_moment(db):
    await record(office(store=db))
    async with office(store=db) as app:
        await app.relations.delete(TUPLES)
        assert (await app.what_if()).flips == []


async def test_a_tuple_written_while_the_model_thought_is_no_flip(db):
    async def late(request):
        await app.relations.write(TUPLES)
        return read(41)

    async with office(clerk([late, "Done."]), store=db) as app:
        assert [denial.reason for denial in (await app.run("Go.", user=ANN)).denials] == ["not_offered"]
        assert (await app.what_if()).flips == []


async def test_without_takes_a_permission_from_one_who_holds_them_all(db):
    await record(office(clerk([read(42), pay(5), "Done."]), store=db), Principal("user:mia", {"*:*:*"}))
    assert flipped((await judged(db, supposing={"without": [PAY]})).flips) == [
        ("pay_bonus", 42, "allowed", "denied")
    ]


async def test_a_hidden_call_is_coerced_by_todays_tool_or_else_taken_as_sent(db):
    turns = [call("get_salary", employee_id=" 42 "), read(42), call("get_salary", employee_id="x"), "Done."]
    run = await record(office(clerk(turns), store=db), Principal("user:cy", {READ}))
    assert {denial.reason for denial in run.denials} == {"relation"}
    tuple_ = ("user:cy", "owner", "employee:42")
    flips = (await judged(db, supposing={"add": [tuple_]})).flips
    assert flipped(flips) == [
        ("get_salary", " 42 ", "denied", "allowed"),
        ("get_salary", 42, "denied", "allowed"),
    ]
    printed = cli("replay", "--all", "--add", " ".join(tuple_), exits=1).stdout
    assert "denied → allowed  get_salary(employee_id=42)" in printed
    assert "1 would flip" in printed
    assert "What the model would have done next is unknown." in printed


async def test_a_stricter_schema_denies(db):
    @tool(permission=READ, requires=VIEWER)
    async def get_salary(employee_id: Annotated[int, Field(le=41)]) -> int: ...

    await record(office(store=db))
    [flip] = (await judged(db, clerk(tools=[get_salary]))).flips
    assert (flipped([flip]), flip.reason) == (COLLEAGUE, "invalid_arguments")


async def test_calls_flip_into_and_out_of_needing_approval(db):
    clock = Clock()
    async with office(clerk([pay(50), pay(500), "Done."]), store=db, clock=clock) as app:
        await app.relations.write(TUPLES)
        run = await app.run("Pay.", user=MIA)
        clock.advance(hours=2)
        with pytest.raises(Forbidden):
            await app.approve(run.id, run.pending[0].id, by=ANN)
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        assert len((await app.resume(run.id)).calls) == 2
        assert (await app.what_if()).flips == []

    async def flips(approval, **supposing):
        result = await judged(db, clerk(tools=[bonus_tool(approval=approval)]), supposing=supposing)
        return [
            (flip.arguments["amount"], flip.before, flip.after, flip.reason)
            for flip in result.flips + result.unknown
        ]

    small = {"amount": Range(max=100)}
    assert await flips(Approval(APPROVE)) == [(50, "allowed", "approval", None)]
    assert await flips(None) == [(500, "approval", "allowed", None)]
    assert await flips(Approval(READ, unless=small)) == [(500, "approval", "unknown", "not_asked")]
    assert await flips(Approval(APPROVE, unless=small), without=APPROVE) == [
        (500, "allowed", "approval", "permission")
    ]
    assert await flips(Approval(APPROVE, unless=small, expires=60)) == [
        (500, "approval", "denied", "approval_expired")
    ]


async def test_grants_are_derived_again_under_todays_scopes_and_limits(db):
    clock = Clock()

    def slowly(number):
        def turn(request):
            clock.advance(seconds=10)
            return ModelReply(calls=(pay(number),), usage=Usage(output_tokens=100))

        return turn

    await record(
        office(supervisor(clerk([slowly(10), slowly(20), slowly(30), "Done."])), store=db, clock=clock), MIA
    )
    for scope, limits, reason in [
        (Scope(max_calls=2), None, "budget"),
        (Scope(totals={"amount": 35}), None, "budget"),
        (Scope(max_tokens=200), None, "budget"),
        (Scope(ttl=25), None, "expired"),
        (Scope(arguments={"amount": Range(max=20)}), None, "constraint"),
        (None, Limits(max_turns=2), "limit"),
    ]:
        [flip] = (await judged(db, supervisor(clerk(scope=scope)), limits=limits)).flips
        assert (flip.arguments["amount"], flip.after, flip.reason) == (30, "denied", reason), scope


async def test_a_refused_agent_takes_the_calls_below_it_along(db):
    await record(office(supervisor(clerk()), store=db))
    below = [("get_salary", 41, "allowed", "denied"), *COLLEAGUE]
    result = await judged(db, supervisor(clerk(permission="hr:clerk")))
    assert flipped(result.flips) == [("delegate", None, "allowed", "denied"), *below]
    assert "the delegation to clerk is denied" in result.flips[1].detail
    result = await judged(db, supervisor(clerk(), permission="hr:lead"))
    assert flipped(result.flips)[0] == (None, None, "allowed", "denied")
    assert flipped(result.flips)[2:] == below


async def test_a_refused_run_can_flip_to_allowed(db):
    with pytest.raises(Forbidden):
        await record(office(clerk(permission="hr:clerk"), store=db))
    assert flipped((await judged(db)).flips) == [(None, None, "denied", "allowed")]


async def test_a_lookup_that_never_ran_is_unknown_and_one_that_did_is_reused(db):
    async def owner(ctx, object):
        if object == "employee:77":
            raise OSError("down")
        return [("user:ann", "auditor", object)]

    looking = clerk(tools=[salary_tool(requires=Related("auditor", "employee:{employee_id}", lookup=owner))])
    plain = await record(office(store=db))
    looked = await record(office(looking, store=db))
    async with office(looking, store=db) as app:
        result = await app.what_if(plain.id)
        assert (result.flips, [flip.reason for flip in result.unknown]) == ([], ["no_lookup"] * 3)
        result = await app.what_if(looked.id, remove=[("user:ann", "auditor", "employee:42")])
        assert (flipped(result.flips), result.unknown) == (COLLEAGUE, [])


async def test_a_permission_that_the_host_was_never_asked_about_is_unknown(db):
    async def source(user, wanted):
        return {READ, "hr:new"} & wanted

    sourced = await record(office(store=db, permission_source=source), Principal("user:ann"))
    listed = await record(office(store=db))
    async with office(clerk(tools=[salary_tool(permission="hr:new")]), store=db) as app:
        result = await app.what_if(sourced.id)
        assert (result.flips, [flip.reason for flip in result.unknown]) == ([], ["not_asked"] * 2)
        assert flipped((await app.what_if(sourced.id, model=FIXED)).flips) == COLLEAGUE
        assert len((await app.what_if(listed.id)).flips) == 2
    async with office(clerk(tools=[salary_tool(permission=PAY)]), store=db) as app:
        assert len((await app.what_if(sourced.id)).flips) == 2


async def test_a_misspelt_change_is_refused_rather_than_found_harmless(db):
    await record(office(store=db))
    for supposing, message in [
        ({"without": "hr:raed"}, "hr:raed"),
        ({"add": [("user:ann", "ownr", "employee:1")]}, "ownr"),
        ({"remove": [("user:ann", "member", "dept:sales")]}, "dept:sales"),
    ]:
        with pytest.raises(BadRequest, match=message):
            await judged(db, supposing=supposing)


async def test_an_unreadable_run_is_never_passed_over_in_silence(db):
    run = await record(office(store=db))
    rewrite(db, f"run/{run.id}", lambda events: events.pop(2))
    with pytest.raises(LogError, match=run.id):
        await judged(db)
    assert f"Can't replay {run.id}" in cli("replay", "--all", "--without", READ, exits=1).stdout


WORLDS = st.fixed_dictionaries(
    {
        "model": st.sampled_from([BROAD, FIXED]),
        "permission": st.sampled_from([READ, PAY]),
        "requires": st.sampled_from([VIEWER, None, Related("owner", "employee:{employee_id}")]),
        "scope": st.sampled_from([None, Scope(arguments={"employee_id": OneOf([41, 77])}), Scope(depth=0)]),
        "has_bonus": st.booleans(),
    }
)
CALLS = st.sampled_from(
    [
        read(41),
        read(42),
        read(77),
        read("42"),
        read(None),
        pay(5),
        pay(5, 41),
        ToolCall(name="get_salary", arguments="{"),
    ]
)


@settings(max_examples=15)
@given(
    then=WORLDS, today=WORLDS, user=st.sampled_from([ANN, MIA]), calls=st.lists(CALLS, min_size=1, max_size=5)
)
@pytest.mark.long
async def test_what_if_agrees_with_running_the_same_script_on_the_changed_code(
    tmp_path_factory, then, today, user, calls
):
    def app(world, **options):
        tools = [salary_tool(permission=world["permission"], requires=world["requires"])]
        below = clerk([*calls, "Done."], tools + [bonus_tool()] * world["has_bonus"], scope=world["scope"])
        turns = [delegate("clerk", "Go."), *calls, "Done."]
        return office(scripted("top", turns, tools=tools, delegates=[below]), model=world["model"], **options)

    db = tmp_path_factory.mktemp("log") / "runs.db"
    old, new = await record(app(then, store=db), user), await record(app(today), user)
    async with app(then, store=db) as same, app(today, store=db) as changed:
        assert (await same.what_if()).flips == []
        result = await changed.what_if()
    judged_calls = {made.id for made in old.calls + old.denials if made.tool != "delegate"}
    predicted = {made.id for made in old.calls}
    for flip in result.flips:
        if flip.tool != "delegate":
            predicted ^= {old.events[flip.seq - 1].call}
    assert (predicted, result.unknown) == ({made.id for made in new.calls} & judged_calls, [])


async def test_a_run_that_is_named_is_judged_whatever_the_filters_say(db):
    run = await record(office(store=db))
    async with office(store=db) as app:
        result = await app.what_if(
            run.id, without=READ, tenant="other", since=run.requested_at + timedelta(1)
        )
    assert result.runs == 1 and result.flips
