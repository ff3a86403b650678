import shutil
from datetime import datetime

import anyio
import pytest

from counterfoil.agents import call, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, NotFound
from counterfoil.orchestrator.operations import search
from tests.incidents.support import (
    ANN,
    MIA,
    READ,
    TUPLES,
    clerk,
    cli,
    cli_json,
    office,
    pay,
    read,
    record,
    scripted,
    supervisor,
)
from tests.world import Clock, rewrite

pytestmark = pytest.mark.anyio


@pytest.fixture
async def app(db):
    """Five runs, a day apart from 1 January 2030. Each is named for what is special about it."""

    @tool(permission=READ, timeout=0.01)
    async def post() -> str:
        await anyio.sleep_forever()

    clock = Clock()
    payer = scripted("payer", [pay(500), "Paid."], tools=(reader := clerk()).tools)
    poster = scripted("poster", [call("post"), "Maybe."], tools=[post])
    async with office(reader, supervisor(reader), payer, poster, store=db, clock=clock) as app:
        await app.relations.write(TUPLES)
        for run_id, options in {
            "chat": {"user": ANN, "session": "s"},
            "team": {"user": MIA, "agent": "supervisor"},
            "waits": {"user": MIA, "agent": "payer"},
            "chat-abroad": {"user": Principal("user:ann", {READ}, "abroad")},
            "lost": {"user": ANN, "agent": "poster"},
        }.items():
            await app.run("Go.", run_id=run_id, **options)
            clock.advance(days=1)
        yield app


def day(number):
    return datetime.fromisoformat(f"2030-01-0{number}T00:00Z")


async def test_runs_are_found_by_each_filter_newest_first(app):
    for filters, expected in [
        ({}, "lost chat-abroad waits team chat"),
        ({"user": "user:ann"}, "lost chat-abroad chat"),
        ({"user": ANN}, "lost chat"),
        ({"tenant": "abroad"}, "chat-abroad"),
        ({"session": "s"}, "chat"),
        ({"agent": "clerk"}, "chat-abroad team chat"),
        ({"status": "waiting"}, "waits"),
        ({"tool": "post"}, "lost"),
        ({"had": "denial", "user": "user:mia"}, "team"),
        ({"had": "approval"}, "waits"),
        ({"had": "unknown"}, "lost"),
        ({"since": day(2), "until": day(4)}, "waits team"),
        ({"user": ""}, ""),
    ]:
        assert [run.id for run in await app.runs(**filters)] == expected.split(), filters
        if filters.get("user") != ANN:
            options = [part for name, value in filters.items() for part in (f"--{name}", value)]
            assert [run["id"] for run in cli_json("runs", *options)] == expected.split(), filters
    [lost] = await app.runs(had="unknown")
    assert [made.tool for made in lost.unknown] == ["post"]
    assert "1, 1 unknown" in cli("runs", "--had", "unknown").stdout


async def test_runs_page_without_gaps_even_when_one_id_starts_another(app):
    seen, before = [], None
    while page := await app.runs(before=before, limit=1):
        seen.append(before := page[0].id)
    assert seen == ["lost", "chat-abroad", "waits", "team", "chat"]
    assert "--before chat-abroad" in cli("runs", "--limit", 2).stderr
    assert [run["id"] for run in cli_json("runs", "--before", "wa")] == ["team", "chat"]
    assert cli("runs", "--limit", 5).stderr == ""


async def test_a_bad_filter_names_the_choices(app):
    for bad, message in [
        ({"status": "done"}, "queued, running"),
        ({"had": "denials"}, "denial, approval, unknown"),
        ({"since": day(1).replace(tzinfo=None)}, "time zone"),
        ({"limit": 0}, "from 1"),
        ({"before": 5}, "id as text"),
    ]:
        with pytest.raises(BadRequest, match=message):
            await app.runs(**bad)
    with pytest.raises(NotFound, match="no run cha"):
        await app.runs(before="cha")
    assert "2030-01-31" in cli("runs", "--since", "Tuesday", exits=2).stderr
    assert "tool,user,reason" in cli("calls", "--count", "colour", exits=2).stderr
    assert "not a cursor" in cli("calls", "--before", "x", exits=2).stderr
    assert "Several runs" in cli("show", "cha", exits=2).stderr


async def test_calls_tell_who_read_an_object_on_a_day(app):
    def readers(*options):
        found = cli_json("calls", *options)
        return [(made["user"], made["run"], made["allowed"]) for made in found]

    both = [("user:mia", "team", True), ("user:ann", "chat", True)]
    assert readers("--object", "employee:42", "--allowed") == both
    assert readers("--object", "employee:42") == [("user:ann", "chat-abroad", False), *both]  # it was hidden
    assert readers("--object", "employee:42", "--since", "2030-01-02", "--until", "2030-01-03") == both[:1]
    assert readers("--object", "employee:77", "--user", "user:ann", "--tenant", "default") == [
        ("user:ann", "chat", False)
    ]
    assert readers("--object", "employee:77", "--allowed") == []
    assert readers("--agent", "supervisor") == []
    [made] = cli_json("calls", "--reason-code", "relation", "--session", "s")
    assert cli_json("show", "chat", "--at", made["seq"])["why"]["arguments"] == {"employee_id": 77}


async def test_calls_page_through_allowed_and_denied_together(app, monkeypatch):
    everything = cli_json("calls")
    assert [(made["run"], made["allowed"]) for made in everything[-3:]] == [
        ("chat", False),
        ("chat", True),
        ("chat", True),
    ]
    monkeypatch.setattr(search, "PAGE", 2)
    paged = cli_json("calls", "--limit", 3)
    while page := cli_json("calls", "--limit", 3, "--before", paged[-1]["cursor"]):
        paged += page
    assert paged == everything
    assert len(paged) == 10


async def test_denials_are_counted(app):
    assert cli_json("calls", "--denied", "--count", "tool,user,reason", "--limit", 1) == [
        {"tool": "get_salary", "user": "user:ann", "reason": "relation", "count": 4},
        {"tool": "get_salary", "user": "user:mia", "reason": "relation", "count": 1},
    ]


async def test_a_damaged_run_is_named_and_hides_no_others(app, db):
    rewrite(db, "run/team", lambda events: events[0].update(prompt="Other."), rechain=False)
    result = cli("runs")
    assert "run/team, event 1" in result.stderr
    assert len(result.stdout.splitlines()) == 5


async def test_reading_needs_no_key_and_writes_nothing(db, tmp_path):
    run = await record(office(clerk([read(42), "Done."]), store=db))
    folder = tmp_path / "copy"
    folder.mkdir()
    copy = shutil.copy(db, folder)
    (folder / db.name).chmod(0o444)
    for command in [
        ["runs"],
        ["calls"],
        ["show", run.id[:6]],
        ["show", run.id, "--at", 5],
        ["replay", "--all"],
        ["replay", run.id, "--without", "hr:pay"],
        ["view", run.id, "-o", "page.html"],
    ]:
        assert cli(*command, "--db", copy).stdout
    assert "signing key" in cli("export", run.id, "-o", "x.json", "--db", copy, exits=2).stderr
    assert (folder / db.name).read_bytes() == db.read_bytes()
    assert [path.name for path in folder.iterdir() if path.stat().st_size and "-shm" not in path.name] == [
        db.name
    ]


def test_a_missing_log_is_not_created(db):
    for command in ["runs"], ["calls"], ["show", "x"], ["replay", "--all"]:
        assert db.name in cli(*command, exits=2).stderr
    assert not db.exists()


async def test_a_bad_cursor_of_calls_is_a_bad_request(app):
    with pytest.raises(BadRequest, match="not a cursor"):
        await app.calls(before="junk")


@pytest.mark.parametrize("method", ["approve", "reject", "approval", "explain", "revoke"])
async def test_an_id_within_a_run_has_to_be_text(app, method):
    [run] = await app.runs(status="waiting")
    by = {} if method == "explain" else {"by": MIA}
    with pytest.raises(BadRequest, match="id as text"):
        await getattr(app, method)(run.id, ["x"], **by)
