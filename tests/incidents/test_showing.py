import json
import sys

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import BaseModel

from counterfoil.agents import ModelReply, ModelRequest, Related, ToolCall, call, delegate, tool
from counterfoil.credentials import OneOf
from counterfoil.orchestrator import Forbidden
from tests.incidents.support import (
    ANN,
    BOSS,
    MIA,
    TUPLES,
    clerk,
    cli,
    cli_json,
    office,
    pay,
    read,
    record,
    salary_tool,
    scripted,
    seqs,
    supervisor,
)
from tests.world import Latch

pytestmark = pytest.mark.anyio


class Answer(BaseModel):
    total: int


async def test_show_starts_with_who_what_and_the_outcome(db):
    asking = {"tools": ["get_salary"], "max_calls": 5}
    run = await record(office(supervisor(clerk(), asking=asking), store=db), MIA)
    lines = [" ".join(line.split()) for line in cli("show", run.id[:5]).stdout.splitlines()]
    assert lines[:2] == [f"Run {run.id}", "User user:mia"]
    assert lines[3:6] == [
        "Prompt Salaries, please.",
        "Outcome completed · 2 calls ran · 1 denied",
        "Answer All done.",
    ]
    assert lines[8:12] == [
        "supervisor g1 holds 2 tools, finished",
        "└── clerk g2 holds 1 tool, finished",
        "without pay_bonus",
        "at most 5 calls",
    ]
    [denial] = [line for line in lines if " denied " in line]
    assert denial.startswith(f"{seqs(run, 'call.denied')[0]} ")
    assert denial.endswith("get_salary(employee_id=77) · relation: user:mia is not viewer of employee:77")
    assert [event["type"] for event in cli_json("show", run.id)["events"]] == [e.type for e in run.events]


@pytest.mark.parametrize("max_history", [None, 4])
async def test_at_rebuilds_every_request_exactly_from_the_log_and_from_a_file(db, max_history):
    thought = ModelReply(calls=(read(42),), reasoning="想一想", provider_data={"z": 1.0, "a": [1e-7]})
    below = clerk(
        [thought, [ToolCall(name="get_salary", arguments="{oops"), read(41)], "no JSON", '{"total": 3}'],
        instructions=lambda user, context: f"Serve {user.id}.",
        output=Answer,
    )
    job = delegate(below, "Look.", tools=["get_salary"], arguments={"employee_id": OneOf([42])})
    top = scripted("top", [job, "One."] * 3, delegates=[below], instructions="Lead.", max_history=max_history)
    runs = [await record(office(top, store=db), session="s", prompt=f"Question {n}") for n in range(3)]
    sent = [request for agent in (top, below) for request in agent.model.requests]
    assert len(sent) == 18
    cli("export", runs[2].id, "-o", "last.json")
    for run, source in (runs[0], runs[0].id), (runs[2], runs[2].id), (runs[2], "last.json"):
        shown = [cli_json("show", source, "--at", seq)["request"] for seq in seqs(run, "model.requested")]
        rebuilt = sorted(map(ModelRequest.model_validate, shown), key=lambda request: request.conversation)
        assert rebuilt == [request for request in sent if request.conversation.startswith(run.id)]


async def test_at_says_why_each_tool_and_agent_was_hidden(db):
    audit = salary_tool(name="audit", requires=Related("auditor", "employee:{employee_id}"))
    locked = scripted("locked", ["Hi."], permission="hr:locked")
    agent = clerk(["Done."], [*clerk().tools, audit], delegates=[locked])
    run = await record(office(agent, store=db))
    shown = cli_json("show", run.id, "--at", seqs(run, "model.requested")[0])
    assert [definition["name"] for definition in shown["request"]["tools"]] == ["get_salary"]
    assert [(entry["name"], entry["detail"]) for entry in shown["hidden"]] == [
        ("audit", "user:ann is not auditor of any employee"),
        ("pay_bonus", "user:ann lacks hr:pay"),
        ("locked", "user:ann lacks hr:locked"),
    ]


async def test_at_gives_a_decisions_whole_reason_at_its_own_revision(db):
    asking = {"arguments": {"employee_id": OneOf([42, 77])}, "max_calls": 9}
    app = office(supervisor(clerk(), asking=asking), store=db)
    run = await record(app)
    async with app:
        await app.relations.delete(TUPLES)
    [allowed], (constrained, unrelated) = seqs(run, "call.allowed"), seqs(run, "call.denied")
    text = " ".join(cli("show", run.id, "--at", allowed).stdout.split())
    assert (
        "Permission user:ann holds hr:read Grants g1 supervisor holds it g2 clerk holds it; employee_id"
        in text
    )
    assert "0 of 9 calls made" in text
    assert (
        "at revision 2 │ user:ann member department:sales │ department:sales department employee:42" in text
    )
    why = cli_json("show", run.id, "--at", constrained)["why"]
    assert (why["reason"], why["relations"]) == ("constraint", [])
    [proof] = cli_json("show", run.id, "--at", unrelated)["why"]["relations"]
    assert proof["tuples"] == [["department:legal", "department", "employee:77"]]
    assert ["user:ann", "member", "department:legal"] in proof["missing"]
    assert f"events 1 to {len(run.events)}" in cli("show", run.id, "--at", 0, exits=2).stderr


async def test_every_event_of_an_approved_and_of_a_refused_run_can_be_shown(db):
    locked = scripted("locked", ["Hi."], permission="hr:locked")
    async with office(clerk([pay(500), "Paid."]), locked, store=db) as app:
        await app.relations.write(TUPLES)
        run = await app.run("Pay.", user=MIA)
        with pytest.raises(Forbidden):
            await app.approve(run.id, run.pending[0].id, by=ANN)
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        run = await app.resume(run.id)
        with pytest.raises(Forbidden):
            await app.run("Hi.", user=ANN, agent="locked", run_id="refused")
    shown = {event.type: cli("show", run.id, "--at", seq).stdout for seq, event in enumerate(run.events, 1)}
    assert "by a holder of hr:approve" in shown["approval.requested"]
    assert "user:ann lacks hr:approve" in shown["approval.refused"]
    assert "approved by user:boss" in shown["call.allowed"]
    assert "user:ann lacks hr:locked" in cli("show", "refused", "--at", 2).stdout


async def test_follow_prints_events_as_they_come_and_stops_with_the_run(db):
    latch = Latch()
    async with office(clerk([latch.then(read(41)), "Done."]), store=db) as app:
        await app.relations.write(TUPLES)
        run = await app.submit("Go.", user=ANN)
        await latch.reached.wait()
        command = [sys.executable, "-m", "counterfoil.orchestrator.cli", "show", run.id, "--follow", "--json"]
        async with await anyio.open_process(command) as process:
            lines, seen = BufferedByteReceiveStream(process.stdout), []
            while "run.ended" not in seen:
                seen.append(json.loads(await lines.receive_until(b"\n", 10**6))["type"])
                if seen[-1] == "model.requested":
                    latch.released.set()
            assert await process.wait() == 0
        assert seen == [event.type for event in (await app.get(run.id)).events]


async def test_text_stays_text_in_the_terminal(db, monkeypatch):
    hostile = "[bold]x[/nope] :smile: \x1b]0;title\x07\x1b[2J\x9b\r\u202e水费\nOutcome     forged"

    @tool(public=True, read_only=True)
    async def echo(text: str) -> str:
        return text

    turns = [
        [call("echo", text=hostile), ToolCall(name=hostile, arguments=json.dumps({hostile: 1}))],
        hostile,
    ]
    run = await record(office(scripted("a", turns, tools=[echo]), store=db), prompt=hostile, session=hostile)
    at = [["show", run.id, "--at", seq] for seq in range(1, len(run.events) + 1)]
    for command in ["runs"], ["calls"], ["calls", "--count", "tool"], ["show", run.id], *at:
        printed = cli(*command).stdout
        assert not set(printed) & set("\x1b\x07\x9b\r\u202e"), command
        assert "\nOutcome     forged" not in printed, command
    assert "[bold]x[/nope] :smile: \\x1b]0;title" in cli("show", run.id).stdout
    assert "水费" in cli("show", run.id).stdout
    assert cli_json("show", run.id)["prompt"] == hostile


async def test_only_the_last_of_several_children_closes_its_branch(db):
    leaf = scripted("leaf", ["Hi."])
    middle = scripted("middle", [delegate(leaf, "Go."), "Done."], delegates=[leaf])
    top = scripted("top", [delegate(middle, "Go."), delegate(leaf, "Go."), "Done."], delegates=[middle, leaf])
    shown = cli("show", (await record(office(top, store=db))).id).stdout
    tree = [line.partition("  holds")[0] for line in shown.splitlines() if "  holds" in line]
    assert tree == ["top g1", "├── middle g2", "│   └── leaf g3", "└── leaf g4"]
