"""What the second release stored has to open, verify, replay and resume in every later one.

The private key in the folder was made for these tests, and guards nothing.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.release import test_format1
from tests.release.history import ANN, BOSS
from tests.release.history2 import PAYEE, application
from tests.release.test_format1 import succeeds
from tests.world import Clock

NEW_TYPES = """
    agent.finished answer.accepted answer.refused call.claimed call.opened call.parked check.answered
    check.requested gate.opened gate.summarized model.switched question.answered question.asked quota.charged
    rules.changed session.messages snapshot.lines snapshot.taken tools.requested user.prompted
"""
_EVENTS = """
SELECT body FROM counterfoil_events JOIN counterfoil_streams ON id = stream WHERE kind != 'files/'
"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format2"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "log.sqlite.keys").chmod(0o600)  # git doesn't keep it
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTERFOIL_DB", "log.sqlite")


@pytest.fixture
async def app():
    clock = Clock()
    clock.advance(days=1, hours=1)
    async with application("log.sqlite", clock) as app:
        yield app
        assert (await app.verify(checkpoint=Path("checkpoint.txt"))).ok


def test_it_holds_every_type_of_event_and_both_kinds_of_seal():
    with closing(sqlite3.connect("log.sqlite")) as db:
        events = [json.loads(body) for (body,) in db.execute(_EVENTS)]
        seals = {length for (length,) in db.execute("SELECT length(seal) FROM counterfoil_streams")}
    assert {event["type"] for event in events} == set((test_format1.TYPES + NEW_TYPES).split())
    fields = {name for event in events for name in event}
    assert fields >= {"earlier", "edit", "files", "fork", "history", "own_words", "summary", "targets"}
    assert seals == {73, 121}


def test_the_database_verifies_and_replays_with_no_private_key():
    Path("log.sqlite.keys").unlink()
    assert "Verified" in succeeds("verify", "--checkpoint", "checkpoint.txt")
    assert "Replayed 57 runs" in succeeds("replay", "--all")


def test_the_export_verifies_replays_and_shows_with_no_database():
    for path in Path().glob("log.sqlite*"):
        path.unlink()
    succeeds("verify", "export.json")
    assert "Identical" in succeeds("replay", "export.json")
    assert "Which order?" in succeeds("show", "export.json")


@pytest.mark.anyio
async def test_it_opens_whole(app):
    done = await app.get("edited")
    assert (done.output, done.calls[-1].result) == ("Paid.", "paid 250")
    assert done.calls[-1].original_arguments == {"to": "XX99", "amount": 500}
    assert [await file.read() for file in (*done.files, *done.calls[0].files)] == [
        b"receipt",
        b"%PDF statement",
    ]
    said = [each.text for each in await app.transcript("branch", user=ANN)]
    assert said[:2] + said[3:] == ["Hello.", "Hello, Ann.", "Which order?", "Order 7.", "Paid."]
    assert (await app.get("dry")).dry
    assert await app.relations.tenant("south").check("user:u499", "viewer", "order:499")
    [left] = await app.quotas(ANN)
    assert left.totals == {"amount": 1000 - 5 - 250 - 5 - 7 - 64}
    assert (await app.replay("export.json", against_code=True)).identical


@pytest.mark.anyio
async def test_all_that_was_unfinished_goes_on(app):
    await app.answer("asking", (await app.get("asking")).questions[0].id, "Order 7.", by=ANN)
    await app.resume("asking")
    for request in await app.approvals(by=BOSS):
        await app.approve(request.run_id, request.id, by=BOSS)
    outputs = {run.id: run.output for run in await app.recover()}
    assert outputs == {"asking": "Paid.", "approving": "Paid.", "crashed-a": "Late.", "crashed-b": "Late."}

    gate = await app.open(user=ANN, agent="outside", run_id="gate", client="editor")
    assert (await gate.call("pay", {"to": "XX97", "amount": 8}, key="waiting")).result == "paid 8"
    assert (await gate.call("pay", {"to": PAYEE, "amount": 1}, key="small-0")).id == "g1-4"
    assert (await gate.call("pay", {"to": "XX98", "amount": 9})).result == "paid 9"

    for agent, messages in ("chatter", 57), ("summarizer", 14):
        run = await app.run("More.", user=ANN, agent=agent, session=agent, run_id=agent)
        assert run.output.startswith(f"{messages} messages.")
    for run_id in (*outputs, "gate", "chatter", "summarizer"):
        assert (await app.replay(run_id)).identical
