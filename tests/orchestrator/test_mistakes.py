"""A newcomer's mistake gets an error or a warning that names the fix."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest

from counterfoil.agents import DefinitionError, ModelError, Related, call, delegate, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, Orchestrator
from counterfoil.relations import InvalidModel, InvalidTuple
from counterfoil.relations.sources import compiled
from tests.world import ANN, ANNS_ORDERS, MODEL, QUERY, reasons, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def clerk(office):
    return scripted("clerk", [call(office.get, order_id=7), "done"], tools=[office.get])


async def test_a_missing_relation_model_is_warned_of_once(clerk, caplog):
    async with Orchestrator(clerk) as app:
        for _ in range(2):
            assert reasons(await app.run("hello", user=ANN)) == ["relation"]
    [warning] = caplog.messages
    assert "requires a relation" in warning and "relation_model=" in warning


async def test_a_gate_gives_the_same_warnings(clerk, caplog):
    async with Orchestrator(clerk) as app:
        await app.open(user=Principal("user:ann", {QUERY.title()}))
    no_model, misspelt = caplog.messages
    assert "relation_model=" in no_model and "Spell both the same" in misspelt


async def test_a_model_that_was_loaded_is_not_missing(clerk, caplog):
    async with Orchestrator(clerk) as app:
        await app.relations.set_model(MODEL)
        await app.relations.write(ANNS_ORDERS)
        assert reasons(await app.run("hello", user=ANN)) == []
    assert caplog.messages == []


async def test_a_stored_model_that_needs_a_missing_extra_stops_the_run(db, clerk, office, monkeypatch):
    async with Orchestrator(clerk, store=db) as app:
        await app.relations.set_model(
            f"{MODEL}    define payer: [user with small]\ncondition small(amount: int) {{\n  amount < 5\n}}\n"
        )
    compiled.cache_clear()
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    async with Orchestrator(clerk, store=db) as app:
        with pytest.raises(InvalidModel, match=r'pip install "\.\[conditions\]"'):
            await app.run("hello", user=ANN)
    assert office.ran == []


@pytest.mark.parametrize(("id", "cause"), [("ann", "write type:id"), ("usr:ann", "no type 'usr'")])
async def test_a_user_that_no_tuple_could_name_is_warned_of(serve, clerk, caplog, id, cause):
    async with serve(clerk) as app:
        assert reasons(await app.run("hello", user=Principal(id, {QUERY}))) == ["relation"]
    [warning] = caplog.messages
    assert cause in warning and 'Principal("user:ann")' in warning


async def test_without_relations_any_id_will_do(caplog):
    async with Orchestrator(scripted("clerk", ["done"])) as app:
        await app.run("hello", user=Principal("ann"))
    assert caplog.messages == []


@pytest.mark.parametrize(
    "held",
    [
        QUERY.replace("order", "orders"),
        QUERY.replace(":", "."),
        QUERY.title(),
        f"{QUERY} ",
        "water-meter:*",
        "*",
    ],
)
async def test_a_permission_that_nearly_matches_is_warned_of_and_gives_nothing(serve, clerk, caplog, held):
    async with serve(clerk) as app:
        assert reasons(await app.run("hello", user=Principal("user:ann", {held}))) == ["permission"]
    [warning] = caplog.messages
    assert f"holds {held!r}, which doesn't give {QUERY!r}" in warning


@pytest.mark.parametrize(
    "held", [{"water-meter:order:export", "staff:*"}, {"*:*:*"}, {QUERY.title(), QUERY}, set()]
)
async def test_other_permissions_are_no_mistake(serve, clerk, caplog, held):
    async with serve(clerk) as app:
        await app.run("hello", user=Principal("user:ann", held))
    assert caplog.messages == []


async def yields(ctx):
    yield


async def returns(ctx):
    return set()


@pytest.mark.parametrize(
    ("option", "given"),
    [
        ("deps", {"db": 1}),
        ("deps", lambda: nullcontext()),
        ("deps", yields),
        ("deps", returns),
        ("permission_source", {"user:ann": {QUERY}}),
        ("permission_source", returns),
    ],
)
async def test_a_host_function_of_the_wrong_shape_is_refused_at_start_up(clerk, option, given):
    with pytest.raises(DefinitionError, match=f"{option}= takes"):
        await Orchestrator(clerk, **{option: given}).__aenter__()


async def test_a_sync_permission_source_says_no_and_is_told_to_be_async(serve, clerk, caplog):
    async with serve(clerk, permission_source=lambda user, wanted: wanted) as app:
        assert reasons(await app.run("hello", user=Principal("user:ann"))) == ["host_unavailable"]
    assert "async def source(user, wanted)" in caplog.text


async def test_a_sync_lookup_says_no_and_is_told_to_be_async(serve, caplog):
    subject, relation, object = ANNS_ORDERS[0]

    @tool(requires=Related(relation, object, lookup=lambda ctx, name: [(subject, relation, name)]))
    def peek() -> str:
        return "seen"

    async with serve(scripted("clerk", [call(peek), "done"], tools=[peek])) as app:
        assert reasons(await app.run("hello", user=ANN)) == ["host_unavailable"]
    assert "lookup= takes an async function" in caplog.text


async def test_deps_that_return_a_plain_value_are_told_how_to_wrap_it(serve, clerk, office):
    async with serve(clerk, deps=lambda ctx: {"db": 1}) as app:
        [failed] = (await app.run("hello", user=ANN)).calls
    assert (failed.code, office.ran) == (500, [])
    assert "nullcontext(value)" in failed.detail


async def test_a_model_that_cannot_answer_is_warned_of(serve, caplog):
    def keyless(request):
        raise ModelError("Set the API key.")

    async with serve(scripted("clerk", [keyless])) as app:
        run = await app.run("hello", user=ANN)
    assert caplog.messages == [f"The model of clerk failed in run {run.id}: Set the API key."]


async def test_agents_in_a_list_are_told_to_be_unpacked(clerk):
    with pytest.raises(DefinitionError, match=r"Orchestrator\(\*agents\)"):
        await Orchestrator([clerk]).__aenter__()


async def test_a_tuple_written_backwards_is_told_the_order(serve, clerk):
    subject, relation, object = ANNS_ORDERS[0]
    async with serve(clerk) as app:
        with pytest.raises(InvalidTuple, match=r"the order is \(subject, relation, object\)"):
            await app.relations.write([(object, relation, subject)])


async def test_an_agent_among_the_tools_is_sent_to_the_delegates(clerk):
    with pytest.raises(DefinitionError, match="Move it to delegates="):
        await Orchestrator(scripted("boss", [], tools=[clerk])).__aenter__()


@pytest.mark.parametrize("script", [lambda tool: [tool, "done"], lambda tool: tool])
def test_a_tool_as_a_scripted_turn_is_refused_and_not_run(office, script):
    with pytest.raises(TypeError, match=rf"call\('{office.get.name}', \.\.\.\)"):
        ScriptedModel(script(office.get))


@pytest.mark.parametrize(("option", "given"), [("limits", {"max_turns": 3}), ("clock", 5)])
async def test_an_option_of_the_wrong_type_is_refused_at_start_up(clerk, option, given):
    with pytest.raises(DefinitionError, match=f"{option}= takes"):
        await Orchestrator(clerk, **{option: given}).__aenter__()


async def test_a_run_in_place_of_its_id_is_told_to_give_the_id(serve, clerk, tmp_path):
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
        answers = [partial(verb, pending_id="g1-1-1", by=ANN) for verb in (app.approve, app.reject)]
        readers = [app.get, app.replay, app.what_if, partial(app.export, path=tmp_path / "run.json")]
        for verb in [app.wait, app.resume, app.cancel, app.revoke, *answers, *readers]:
            with pytest.raises(BadRequest, match=r"run\.id"):
                await verb(run)


async def test_an_id_in_place_of_a_principal_is_told_to_wrap_it(serve, clerk):
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
        answers = [partial(verb, run.id, "g1-1-1") for verb in (app.approve, app.reject)]
        for verb in [app.approvals, partial(app.cancel, run.id), partial(app.revoke, run.id), *answers]:
            with pytest.raises(BadRequest, match="by= takes a Principal"):
                await verb(by="user:bob")
        for ask in partial(app.permissions, wanted=[]), app.offers, app.quotas, app.sessions, app.open:
            with pytest.raises(BadRequest, match="user= takes a Principal"):
                await ask(user="user:bob")


@pytest.mark.parametrize("others", [[], [scripted("writer", [])]], ids=["alone", "beside one on offer"])
async def test_the_operator_is_told_why_a_sub_agent_had_nothing_to_do(serve, clerk, office, others):
    boss = scripted("boss", [delegate("clerk", "Check order 7."), "done"], delegates=[clerk, *others])
    async with serve(boss) as app:
        [denial] = (await app.run("hello", user=Principal("user:zoe", {QUERY}))).denials
    assert (denial.reason, denial.detail) == (
        "not_offered",
        "clerk was not on offer: none of its tools can be passed to it "
        f"({office.get.name}: user:zoe is not viewer of any order)",
    )
    assert office.get.name not in boss.model.requests[-1].model_dump_json()
