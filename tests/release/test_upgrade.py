"""The first release, really installed, and today's code on one database."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.release import chat, payroll
from tests.release.payroll import ANN, ANN_IS_STAFF, BOSS, application
from tests.world import of_type, reasons

pytestmark = [pytest.mark.anyio, pytest.mark.long]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PYTHON = CACHE / "counterfoil-tests/release-1/bin/python"


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def first_release(db):
    if not PYTHON.exists():
        pytest.skip("needs the first release: run .ci/install-release")

    def do(*words, program=payroll):
        command = [PYTHON, "-I", program.__file__, db, *words, *(["r"] if program is payroll else [])]
        return subprocess.run(command, capture_output=True, text=True, cwd=db.parent)

    return do


async def test_a_run_that_the_first_release_left_waiting_goes_on_under_rules_2(first_release, db, tmp_path):
    assert first_release("start").stdout == "waiting\n"
    async with application(db) as app:
        before = await app.get("r")
        [request] = await app.approvals(by=BOSS)
        await app.approve("r", request.id, by=BOSS)
        run = await app.resume("r")
        assert (run.output, [made.result for made in run.calls]) == ("All done.", ["paid 500"])
        assert [event.rules for event in run.events if hasattr(event, "rules")] == [1, 2]
        assert run.events[len(before.events)].type == "rules.changed"
        assert run.denials[0].objects == ()  # which rules 2 would list
        assert (await app.replay("r")).identical
        assert (await app.replay("r", against_code=True)).identical
        assert (await app.verify()).ok
        await app.export("r", tmp_path / "r.json")
        assert (await app.replay(tmp_path / "r.json")).identical


async def test_an_old_runs_next_call_is_judged_by_todays_rules(first_release, db):
    first_release("start")
    async with application(db) as app:
        await app.relations.delete([ANN_IS_STAFF])
        await app.approve("r", "g2-2-1", by=BOSS)
        run = await app.resume("r")
        assert (run.calls, reasons(run)) == ([], ["permission", "relation"])
        assert (await app.replay("r")).identical


async def test_what_rules_1_allowed_and_rules_2_would_not_still_replays(first_release, db):
    first_release("start")
    assert first_release("pay-after-dismissal").stdout == "completed\n"
    async with application(db) as app:
        run = await app.get("r")
        assert ([made.result for made in run.calls], of_type(run, "rules.changed")) == (["paid 500"], [])
        assert (await app.replay("r")).identical
        assert (await app.what_if("r")).flips == []


@pytest.mark.parametrize("begun_by", ["the first release", "today's code"])
async def test_the_first_release_appends_nothing_to_a_run_under_rules_2(first_release, db, begun_by):
    if begun_by == "the first release":
        first_release("start")
    async with application(db) as app:
        await app.relations.write([ANN_IS_STAFF])
        await app.run("Pay Ann.", user=ANN, run_id="r")
        run = await app.approve("r", "g2-2-1", by=BOSS)
        assert "upgrade Counterfoil" in first_release("cancel").stderr
        assert (await app.get("r")).events == run.events


async def test_a_long_session_of_the_first_release_goes_on_and_gets_its_copies(first_release, db):
    prompts = [str(number) for number in range(33)]
    first_release(*prompts[:30], program=chat)
    async with chat.application(db) as app:
        assert (await app.replay("29")).identical
        assert first_release("30", program=chat).stdout.split() == prompts[:31]
        assert (await app.run("31", user=chat.ANN, session="s")).output.split() == prompts[:32]
    assert b"session.messages" in db.read_bytes()
    assert "upgrade Counterfoil" in first_release("late", program=chat).stderr
    async with chat.application(db) as app:
        run = await app.run("32", user=chat.ANN, session="s")
        assert run.output.split() == prompts
        assert (await app.replay(run.id)).identical
        assert (await app.verify()).ok


async def test_a_run_that_the_first_release_left_waiting_is_edited_and_forked(first_release, db):
    first_release("start")
    async with application(db) as app:
        await app.approve("r", "g2-2-1", by=BOSS, arguments={"amount": 250})
        assert [made.result for made in (await app.resume("r")).calls] == ["paid 250"]
        fork = await app.fork("r", dry=True, user=ANN)
        assert [request.arguments["amount"] for request in fork.pending] == [500]
        assert (await app.replay("r")).identical and (await app.what_if("r")).flips == []
