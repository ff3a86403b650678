"""`counterfoil fork`, and `counterfoil approve --arguments`."""

import pytest
from pydantic import BaseModel

from counterfoil.agents import ModelReply, ask, call
from counterfoil.orchestrator import Orchestrator
from tests.operations.support import REFUND, cli, install, utility
from tests.world import ANN, APPROVE, MODEL, Office, scripted

pytestmark = pytest.mark.anyio
APPROVAL = ("approve", "r", "g1-1-1", "--by", "user:boss", "--permission", APPROVE)


@pytest.fixture
async def waiting(db):
    async with utility(db) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    return db


def changed(turns, office=None, **options):
    clerk = scripted("clerk", turns, tools=(office or Office()).tools, **options)
    return install(Orchestrator(clerk, relation_model=MODEL))


async def test_dry_forks_say_how_often_a_call_comes_back(waiting):
    office, amounts = Office(), iter([500, 5, 500])

    def sometimes(request):
        return "Done." if request.turn else call("refund", order_id=7, amount=next(amounts))

    app = changed(sometimes, office)
    result = await cli("fork", "r", "--app", app, "--db", waiting, "--dry", "--times", 3, "--json")
    assert (result.code, office.ran) == (0, [])
    assert [fork["status"] for fork in result.json["forks"]] == ["waiting", "completed", "waiting"]
    assert [tuple(row.values()) for row in result.json["calls"]] == [
        ("refund(amount=500.0, order_id=7)", "needs approval", True, 2),
        ("refund(amount=5.0, order_id=7)", "allowed", False, 1),
    ]
    listed = (await cli("runs", "--db", waiting, "--json")).json
    assert [(run["forked_from"], run["dry"]) for run in listed] == [("r", True)] * 3 + [(None, False)]
    async with utility(waiting) as opened:
        assert [run.id for run in await opened.runs(status="waiting")] == ["r"]


async def test_a_real_fork_has_its_effects_and_a_failed_one_exits_1(waiting):
    office, small = Office(), '[["refund", {"order_id": 7, "amount": 5}]]'
    app = install(utility(office=office))
    result = await cli("fork", "r", "--app", app, "--db", waiting, "--prompt", small)
    assert (result.code, office.ran) == (0, [("refund", 7, 5)])
    assert "0 of 1" in result.out and "amount=5.0, order_id=7): allowed" in result.out
    assert (await cli("fork", "r", "--app", changed([ModelReply(stop="refusal")]), "--db", waiting)).code == 1


async def test_a_typed_answer_is_json_and_a_question_is_no_approval(db):
    class Bill(BaseModel):
        amount: int

    async with Orchestrator(scripted("clerk", [ask("Which?")], asks=True), store=db) as app:
        await app.cancel((await app.run("Owed?", user=ANN, run_id="r")).id)
    result = await cli("fork", "r", "--app", changed(['{"amount": 5}'], output=Bill), "--db", db, "--json")
    assert (result.json["forks"][0]["output"], result.json["calls"]) == ({"amount": 5}, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("fork", "r", "--times", 2), "Add --dry"),
        (("fork", "r", "--at", 99), "position of one of this run's events"),
        (("fork", "nothing"), "nothing"),
        ((*APPROVAL, "--arguments", "{amount: 5}"), "takes a JSON object"),
        ((*APPROVAL, "--arguments", "[5]"), "takes a JSON object"),
        ((*APPROVAL, "--arguments", '{"sum": 5}'), "no argument 'sum'"),
    ],
)
async def test_a_refused_command_changes_nothing(waiting, words, message):
    result = await cli(*words, "--app", install(utility()), "--db", waiting)
    assert result.code == 2 and message in " ".join(result.err.replace("│", "").split())
    async with utility(waiting) as app:
        assert [run.status for run in await app.runs()] == ["waiting"]


async def test_an_approver_edits_in_the_shell_with_the_application(waiting):
    edit, office = (*APPROVAL, "--db", waiting, "--arguments", '{"amount": 250}'), Office()
    assert (await cli(*edit)).code == 2
    assert "250" in (await cli(*edit, "--app", install(utility()))).out
    await cli("resume", "r", "--app", install(utility(office=office)), "--db", waiting)
    assert office.ran == [("refund", 7, 250)]
