"""What the first release stored has to open, verify, replay and resume in every later one.

The private key in the folder was made for this test, and guards nothing.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from counterfoil.orchestrator import Gone
from counterfoil.orchestrator.cli import app as cli
from tests.release.history import ANN, BOSS, application
from tests.world import Clock

TYPES = """
    agent.ended approval.answered approval.granted approval.refused approval.requested call.allowed
    call.denied call.interrupted call.prepared call.returned call.timed_out catalogue deadlines.shifted
    grant.issued grant.revoked heads.witnessed key.published model.failed model.postponed model.replied
    model.requested
    output.rejected relations.changed run.cancelled run.ended run.paused run.requested run.resumed run.started
    run.waiting session.blocked session.joined stream.erased time.passed token.issued tools.offered
"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "log.sqlite.keys").chmod(0o600)  # git doesn't keep it
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTERFOIL_DB", "log.sqlite")


def succeeds(*words):
    result = CliRunner().invoke(cli, words)
    assert result.exit_code == 0, result.output
    return result.output


def test_it_holds_every_type_of_event():
    with closing(sqlite3.connect("log.sqlite")) as db:
        held = {json.loads(body)["type"] for (body,) in db.execute("SELECT body FROM counterfoil_events")}
    assert held == set(TYPES.split())


def test_the_database_verifies_and_replays_with_no_private_key():
    Path("log.sqlite.keys").unlink()
    assert "Verified" in succeeds("verify", "--checkpoint", "checkpoint.txt")
    assert "Replayed 9 runs" in succeeds("replay", "--all")
    assert "Refunded." in succeeds("show", "completed")


def test_the_export_verifies_replays_and_shows_with_no_database():
    for path in Path().glob("log.sqlite*"):
        path.unlink()
    succeeds("verify", "export.json")
    assert "Identical" in succeeds("replay", "export.json")
    assert "user:ann is not viewer of order:8" in succeeds("show", "export.json")
    succeeds("view", "export.json", "-o", "run.html")
    assert "order:8" in Path("run.html").read_text()


@pytest.mark.anyio
async def test_it_opens_whole_and_its_waiting_run_resumes():
    clock = Clock()
    clock.advance(days=1)
    async with application("log.sqlite", clock) as app:
        done = await app.get("completed")
        assert (done.user, done.output, done.usage.total_tokens) == (ANN, "Refunded.", 40)
        assert [(made.tool, made.result) for made in done.calls] == [
            ("read", "水费 42.50"),
            ("hang", None),
            ("refund", "refunded"),
        ]
        statuses = {
            name: (await app.get(name)).status for name in ("revoked", "cancelled", "blocked", "paused")
        }
        assert statuses == {
            "revoked": "cancelled",
            "cancelled": "cancelled",
            "blocked": "failed",
            "paused": "queued",
        }
        with pytest.raises(Gone):
            await app.get("erased")
        north = app.relations.tenant("north")
        assert await north.list_objects("user:ann", "viewer", "order") == ["order:7", "order:9"]

        [request] = await app.approvals(by=BOSS)
        assert (request.run_id, request.arguments) == ("waiting", {"order_id": 7, "amount": "500.00"})
        await app.approve("waiting", request.id, by=BOSS)
        run = await app.resume("waiting")
        assert (run.output, run.calls[-1].result) == ("Refunded.", "refunded")
        assert (await app.replay("waiting")).identical
        assert (await app.replay("export.json", against_code=True)).identical
