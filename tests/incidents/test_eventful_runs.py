"""Runs that were paused, stopped or overtaken read like any other, and flip nothing by themselves."""

from datetime import timedelta

import anyio
import pytest

from counterfoil.agents import ModelError, ModelReply, call, tool
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import Limits
from tests.incidents.support import (
    ANN,
    BOSS,
    MIA,
    READ,
    TUPLES,
    clerk,
    cli,
    cli_json,
    office,
    pay,
    read,
    salary_tool,
    supervisor,
)
from tests.world import Clock, Latch

pytestmark = pytest.mark.anyio


def titles(run):
    """Takes the run through every reading, by way of a file."""
    cli("export", run.id, "-o", "run.json")
    cli("view", "run.json", "-o", "run.html")
    assert cli_json("replay", "run.json")["identical"]
    return cli("show", "run.json").stdout


async def unmoved(app, run):
    for source in run.id, "run.json":
        result = await app.what_if(source)
        assert (result.flips, result.unknown) == ([], [])
        assert (await app.replay(source, against_code=True)).divergences == []


@pytest.mark.parametrize(
    ("ending", "title"),
    [
        ("approve", "time shifted"),
        ("reject", "rejected"),
        ("revoke", "revoked"),
        ("cancel", "cancelled"),
        ("lapse", "approval_expired"),
    ],
)
async def test_a_run_that_waited_under_a_time_limit(db, ending, title):
    clock = Clock()
    team = supervisor(clerk([pay(500), read(42), "Done."]), asking={"ttl": 60})
    async with office(team, store=db, clock=clock) as app:
        await app.relations.write(TUPLES)
        run = await app.run("Pay.", user=MIA)
        clock.advance(days=8 if ending == "lapse" else 1)
        if ending in ("approve", "reject"):
            await getattr(app, ending)(run.id, run.pending[0].id, by=BOSS)
        elif ending != "lapse":
            await (app.revoke(run.id, "g2") if ending == "revoke" else app.cancel(run.id))
        run = await app.resume(run.id)
        assert title in titles(run)
        await unmoved(app, run)


async def test_a_run_with_failures_limits_and_an_expired_grant(db):
    clock, failures = Clock(), [ModelError("busy", retryable=True)]

    @tool(permission=READ, timeout=0.01, read_only=True)
    async def hang() -> str:
        await anyio.sleep_forever()

    def flaky(request):
        if failures:
            raise failures.pop()
        return call("hang")

    def late(request):
        clock.advance(seconds=61)
        return read(41)

    turns = [flaky, ModelReply(calls=(read(41),), stop="length"), [read(41)] * 3, [read(41), read(42)], late]
    below = clerk(turns, [salary_tool(), hang], scope=Scope(ttl=60, max_calls=2))
    limits = Limits(backoff_seconds=0, max_calls_per_turn=2)
    async with office(supervisor(below), store=db, clock=clock, limits=limits) as app:
        await app.relations.write(TUPLES)
        run = await app.run("Go.", user=ANN)
        assert {denial.reason for denial in run.denials} == {"truncated", "limit", "budget", "expired"}
        shown = titles(run)
        assert all(title in shown for title in ("model retry", "timed out", "tried again", "stopped"))
        await unmoved(app, run)


async def test_a_loan_and_a_trial(db):
    zed = Principal("user:zed", {READ, "counterfoil:trial"})
    async with office(store=db) as app:
        await app.relations.write(TUPLES)
        await app.relations.lend("user:ann", "user:zed", "owner", "employee:41", expires=timedelta(hours=1))
        run = await app.run("Go.", user=zed)
        titles(run)
        assert "user:ann lent owner on employee:41" in cli("show", "run.json", "--at", 9).stdout
        await unmoved(app, run)
        run = await app.trial("Go.", by=zed, reason="A check.")
        assert "Trial       A check." in titles(run)
        await unmoved(app, run)


async def test_a_run_that_is_still_going(db):
    latch = Latch()
    async with office(clerk([read(41), latch.then("Done.")]), store=db) as app:
        await app.relations.write(TUPLES)
        run = await app.submit("Go.", user=ANN)
        await latch.reached.wait()
        assert "Outcome     running" in titles(run)
        await unmoved(app, run)
