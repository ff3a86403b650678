"""The calls that wait for an approver: one question for the host, and pages."""

import asyncio
import json

import pytest

from counterfoil.agents import Approval, call, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, NotFound, Orchestrator
from tests.operations.support import cli, install, sql, utility
from tests.world import ANN, APPROVE, BOSS, REFUND, Clock, Latch, rewrite, scripted

pytestmark = pytest.mark.anyio
TWO_REFUNDS = json.dumps([["refund", {"order_id": 7, "amount": amount}] for amount in (500, 600)])


def cursor(call):
    return f"{call.run_id}/{call.id}"


@pytest.fixture
async def app(db):
    """Runs a, b and c, asked for at the same instant, with two waiting calls each."""
    async with utility(db, clock=Clock()) as app:
        for run_id in "abc":
            await app.run(TWO_REFUNDS, user=ANN, run_id=run_id)
        yield app


async def test_the_permission_source_is_asked_once_for_each_tenant(db):
    asked = []

    async def source(user, wanted):
        asked.append((user.id, user.tenant))
        if user.id == "user:eve":
            raise ConnectionError
        return {REFUND, APPROVE}

    async with (app := utility(db, permission_source=source)):
        for tenant in "default", "acme", "default":
            await app.run(TWO_REFUNDS, user=Principal("user:ann", tenant=tenant))
        asked.clear()
        assert len(await app.approvals(by=Principal("user:boss"))) == 4
        assert await app.approvals(by=Principal("user:eve")) == []
        assert asked == [("user:boss", "default"), ("user:eve", "default")]
    asked.clear()
    assert len((await cli("approvals", "--by", "user:boss", "--app", install(app), "--json")).json) == 6
    assert asked == [("user:boss", "default"), ("user:boss", "acme")]


async def test_pages_miss_nothing_even_as_their_calls_are_answered(app):
    everything, seen, after = await app.approvals(by=BOSS), [], None
    assert [call.run_id for call in everything] == [*"aabbcc"]
    while page := await app.approvals(by=BOSS, after=after, limit=1 + len(seen) % 3):
        seen += page
        after = cursor(page[-1])
        await app.reject(page[-1].run_id, page[-1].id, by=BOSS)
    assert seen == everything
    for bad, error in ({"after": "a"}, BadRequest), ({"limit": 0}, BadRequest), ({"after": "z/1"}, NotFound):
        with pytest.raises(error):
            await app.approvals(by=BOSS, **bad)


async def test_a_page_reads_no_run_before_or_after_it(app, db, caplog):
    everything = await app.approvals(by=BOSS)
    for run_id in "ac":
        rewrite(db, f"run/{run_id}", lambda events: events[0].update(prompt="Other."))
    assert await app.approvals(by=BOSS, after=cursor(everything[2]), limit=1) == [everything[3]]
    assert caplog.text == ""
    assert await app.approvals(by=BOSS) == everything[2:4] and caplog.text.count("Passing over") == 2


async def test_the_command_names_its_next_page(app, db):
    first = await cli("approvals", "--limit", 3, "--db", db)
    assert "3 calls waiting" in first.out and first.err == "More: add --after b/g1-1-1\n"
    rest = await cli("approvals", "--limit", 3, "--after", "b/g1-1-1", "--db", db, "--json")
    assert [request["run"] for request in rest.json] == [*"bcc"]


async def test_a_doctored_index_shows_no_other_tenants_call(app, db):
    await app.run(TWO_REFUNDS, user=Principal("user:ann", {REFUND}, "acme"), run_id="abroad")
    sql(
        db,
        "INSERT OR IGNORE INTO counterfoil_stream_labels SELECT s.id, digest, s.created_at "
        "FROM counterfoil_stream_labels, counterfoil_streams s WHERE s.name = 'run/abroad'",
    )
    assert {call.run_id for call in await app.approvals(by=BOSS)} == {*"abc"}


async def test_a_call_is_listed_once_though_its_run_grows_while_the_host_is_asked():
    @tool(public=True, approval=Approval("approve"))
    async def pay(amount: int) -> None: ...

    async def source(user, wanted):
        if user == slow:
            await latch.hold()
        return wanted

    quick, slow, latch = Principal("user:quick"), Principal("user:slow"), Latch()
    clerk = scripted("clerk", [[call(pay, amount=1), call(pay, amount=2)]], tools=[pay])
    async with Orchestrator(clerk, permission_source=source) as app:
        run = await app.run("Pay.", user=Principal("user:ann"))
        await app.approvals(by=quick)
        listing = asyncio.create_task(app.approvals(by=slow))
        await latch.reached.wait()
        await app.approve(run.id, run.pending[0].id, by=quick)
        await app.approvals(by=quick)
        latch.released.set()
        assert [waiting.arguments for waiting in await listing] == [{"amount": 2}]
