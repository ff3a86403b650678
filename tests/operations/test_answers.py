import asyncio
import json

import pytest

from counterfoil.agents import Agent, Approval, Related, call, delegate, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import Orchestrator
from tests.operations.support import REFUND, cli, findings, install, obey, process, sql, utility
from tests.world import ANN, APPROVE, MODEL, Clock, Latch, Office, of_type, reasons, results, scripted

pytestmark = pytest.mark.anyio
BOSS = ("--by", "user:boss", "--permission", APPROVE)
CALL = "g1-1-1"


@pytest.fixture
async def waiting(db):
    async with utility(db) as app:
        assert (await app.run(REFUND, user=ANN, run_id="refund-1")).status == "waiting"
    return db


async def stored(db, run_id="refund-1", **options):
    async with utility(db, **options) as app:
        return await app.get(run_id)


@pytest.mark.long
async def test_an_approved_run_is_resumed_by_another_process(waiting):
    approved = await cli("approve", "ref", CALL, *BOSS, "--reason", "Fine", "--db", waiting)
    assert approved.code == 0 and "Approved refund(order_id=7, amount=500" in approved.out
    assert "counterfoil resume refund-1 --app" in approved.out
    resumed = await process("resume", "ref", "--app", "tests.operations.support:utility", "--db", waiting)
    assert resumed.code == 0 and "Run refund-1: completed" in resumed.out
    run = await stored(waiting)
    [answer] = of_type(run, "approval.answered")
    assert (answer.by.id, answer.reason, run.calls[0].result) == (
        "user:boss",
        "Fine",
        "refunded for user:ann",
    )
    assert await findings(waiting) == []


async def test_the_list_needs_no_key_and_shows_whole_arguments_as_text(db):
    @tool(permission="mail", approval=Approval(APPROVE))
    def send(text: str) -> str:
        """Send a letter."""

    text = "\x1b[2J[red]\nneeds nothing" + "x" * 500 + "END"
    async with Orchestrator(scripted("clerk", [call(send, text=text)], tools=[send]), store=db) as app:
        await app.run("Write", user=Principal("user:ann", {"mail"}, "acme"), run_id="letter")
    db.with_name("runs.db.keys").unlink()
    shown = (await cli("approvals", "--db", db)).out
    assert f"letter {CALL}\n  send(text={json.dumps(text)})\n" in shown and "\x1b" not in shown
    [request] = (await cli("approvals", "--db", db, "--json", *BOSS)).json
    assert (request["arguments"], request["tenant"], request["permission"]) == (
        {"text": text},
        "acme",
        APPROVE,
    )
    for others in (
        ["--tenant", "default"],
        ["--by", "user:boss"],
        ["--by", "user:ann", "--permission", APPROVE],
    ):
        assert (await cli("approvals", "--db", db, "--json", *others)).json == []


async def test_a_rejection_reaches_the_model_and_an_answer_is_used_once(waiting):
    assert (await cli("reject", "refund-1", CALL, *BOSS, "--reason", "Too much", "--db", waiting)).code == 0
    again = await cli("approve", "refund-1", CALL, *BOSS, "--db", waiting)
    assert again.code == 2 and "already answered, by user:boss" in again.err
    app = utility(office=(office := Office()))
    assert "completed" in (await cli("resume", "--all", "--app", install(app), "--db", waiting)).out
    assert office.ran == [] and "Too much" in results(app._setup.agents[0])[0]["message"]
    assert "No run is waiting" in (await cli("resume", "--all", "--app", install(app), "--db", waiting)).out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((CALL, "--by", "user:boss"), f"lacks {APPROVE}"),
        ((CALL, "--by", "user:ann", "--permission", APPROVE), "someone else has to answer"),
        ((CALL, *BOSS, "--tenant", "acme"), "only that tenant's"),
        ((CALL, "--by", "the boss"), "can't name one user"),
        (("g1-1-2", *BOSS), f"Those that wait: {CALL}"),
    ],
)
async def test_the_rules_for_an_approver_hold_in_the_shell(waiting, words, message):
    result = await cli("approve", "refund-1", *words, "--db", waiting)
    assert result.code == 2 and message in result.err
    assert len((await stored(waiting)).pending) == 1


async def test_an_expired_request_is_neither_listed_nor_approved(db):
    (clock := Clock()).advance(days=-365 * 20)
    async with utility(db, clock=clock) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    assert (await cli("approvals", "--db", db, "--json")).json == []
    assert "has expired" in (await cli("approve", "r", CALL, *BOSS, "--db", db)).err


@pytest.mark.parametrize("key", ["missing", "another"])
async def test_nothing_is_written_without_the_signing_key(waiting, key):
    waiting.with_name("runs.db.keys").unlink()
    if key == "another":
        Keys.load(f"{waiting}.keys", create=True)
    before = sql(waiting, "SELECT * FROM counterfoil_streams")
    for words in (
        ["approve", "refund-1", CALL, *BOSS],
        ["reject", "refund-1", CALL, *BOSS],
        ["revoke", "refund-1"],
        ["cancel", "refund-1"],
        ["resume", "refund-1", "--app", install(utility())],
        ["resume", "--all", "--app", install(utility())],
        ["checkpoint"],
        ["keys", "rotate"],
        ["relations", "withdraw", "user:a", "user:b", "viewer", "order:7"],
    ):
        result = await cli(*words, "--db", waiting)
        assert result.code == 2 and ("signing key" if key == "missing" else "not trusted") in result.err, (
            words
        )
    assert sql(waiting, "SELECT * FROM counterfoil_streams") == before
    assert waiting.with_name("runs.db.keys").exists() == (key == "another")


async def test_with_the_app_its_permission_source_lookups_and_keys_count(db):
    async def held(user, wanted):
        return {"pay"} if user.id == "user:ann" else set() if user.id == "user:eve" else {APPROVE}

    async def auditors(ctx, order):
        return [("user:boss", "auditor", order)]

    @tool(
        permission="pay",
        approval=Approval(APPROVE, requires=Related("auditor", "order:{order_id}", lookup=auditors)),
    )
    def refund(order_id: int, amount: float) -> str:
        """Pay money back."""

    clerk = scripted("clerk", obey, tools=[refund])
    app = Orchestrator(clerk, store=db, relation_model=MODEL, permission_source=held, keys=Keys.generate())
    async with app:
        await app.run(REFUND, user=Principal("user:ann"), run_id="r")
    through = "--app", install(app)
    assert len((await cli("approvals", "--by", "user:boss", *through, "--json")).json) == 1
    assert (await cli("approvals", "--by", "user:bob", *through, "--json")).json == []
    assert "lacks" in (await cli("approve", "r", CALL, "--by", "user:eve", *through)).err
    assert "not auditor of order:7" in (await cli("approve", "r", CALL, "--by", "user:bob", *through)).err
    assert "Leave --permission out" in (await cli("approve", "r", CALL, *BOSS, *through)).err
    assert (await cli("approve", "r", CALL, "--by", "user:boss", *through)).code == 0
    assert "Run r is cancelled" in (await cli("cancel", "r", *through)).out
    assert "not in a file" in (await cli("keys", "rotate", *through)).err


@pytest.mark.long
async def test_other_processes_approve_and_revoke_in_a_live_run(db):
    office, stuck, refunded = Office(), Latch(), asyncio.Event()

    def report(request):
        refunded.set()
        return "Paid."

    payer = scripted("payer", [call("refund", order_id=7, amount=500), report], tools=[office.refund])
    reader = scripted("reader", [stuck.then(call(office.latest, meter_code="N"))], tools=[office.latest])
    both = [delegate("payer", "Pay"), delegate("reader", "Read")]
    boss = scripted("supervisor", [both, "Finished."], delegates=[payer, reader])
    async with Orchestrator(boss, store=db) as app, app.stream("Go", user=ANN, run_id="live") as stream:
        await stuck.reached.wait()
        async for update in stream:
            if update.type == "waiting":
                break
        approved = await process("approve", "live", update.call, *BOSS, "--db", db)
        assert "Run live is running" in approved.out
        await refunded.wait()
        [grant] = [grant.id for grant in (await app.get("live")).grants if grant.agent == "reader"]
        revoked = await process("revoke", "live", grant, "--by", "user:ops", "--db", db)
        assert f"Grant {grant} of reader is revoked." in revoked.out
        run = await stream.result()
        assert run.output == "Finished." and office.ran == [("refund", 7, 500)]
        assert "revoked" in results(boss)[1]["message"]
        assert of_type(run, "grant.revoked")[0].by == "user:ops"
        assert (await app.replay("live")).identical


async def test_another_process_cancels_a_live_run_before_its_next_call(db):
    office, thinking = Office(), Latch()
    clerk = scripted("clerk", [thinking.then(call(office.latest, meter_code="N"))], tools=[office.latest])
    async with Orchestrator(clerk, store=db) as app:
        running = asyncio.create_task(app.run("Go", user=ANN, run_id="live"))
        await thinking.reached.wait()
        assert (
            "driven by another process"
            in (await cli("resume", "live", "--app", install(Orchestrator(clerk)), "--db", db)).out
        )
        assert "Run live is cancelled" in (await process("cancel", "live", "--db", db)).out
        thinking.released.set()
        assert (await running).status == "cancelled" and office.ran == []


async def test_what_has_ended_is_left_alone_and_misuse_is_named(log):
    before = sql(log, "SELECT * FROM counterfoil_streams")
    assert "had already completed" in (await cli("cancel", "solo", "--db", log)).out
    assert "had already ended" in (await cli("revoke", "solo", "--db", log)).out
    assert "has no grant g9" in (await cli("revoke", "solo", "g9", "--db", log)).err
    assert "Several runs" in (await cli("cancel", "s", "--db", log)).err
    assert "--app" in (await cli("resume", "solo", "--db", log)).err
    for words in ([], ["solo", "--all"]):
        assert "either a run or --all" in (await cli("resume", *words, "--app", install(utility()))).err
    assert sql(log, "SELECT * FROM counterfoil_streams") == before


async def test_revoking_the_root_denies_what_waited(waiting):
    assert "Run refund-1 is cancelled" in (await cli("revoke", "refund-1", "--db", waiting)).out
    assert reasons(await stored(waiting)) == ["revoked"]


async def test_resuming_lists_an_unknown_outcome_and_exits_1_on_a_failure(db):
    latch = Latch()

    @tool(public=True)
    async def pay(amount: int) -> None:
        """Pay."""
        await latch.hold()

    app = Orchestrator(Agent("clerk", tools=[pay], model=ScriptedModel([call(pay, amount=5)])), store=db)
    async with app:
        await app.submit("Pay", run_id="r")
        await latch.reached.wait()
    result = await cli("resume", "--all", "--app", install(app))
    assert result.code == 1 and "Run r: failed" in result.out
    assert f"Outcome unknown, so check it: {CALL} pay(amount=5)" in result.out
