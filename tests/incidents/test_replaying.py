import sys
from types import SimpleNamespace

import pytest

from counterfoil.agents import Related, tool
from counterfoil.credentials import Keys, Scope
from tests.incidents.support import (
    ANN,
    BROAD,
    FIXED,
    MIA,
    READ,
    bonus_tool,
    clerk,
    cli,
    cli_json,
    office,
    record,
    salary_tool,
    scripted,
    seqs,
    supervisor,
)
from tests.world import rewrite

pytestmark = pytest.mark.anyio


@tool(
    permission=READ, requires=Related("viewer", "employee:{employee_id}"), read_only=True, name="get_salary"
)
async def with_year(employee_id: int, year: int = 2030) -> int:
    """Look up a salary."""


def team(instructions="Be brief.\nBe kind.", tools=None, extra=(), description="", **options):
    below = clerk(tools=tools, instructions=instructions, description=description, **options)
    return supervisor(below, *extra)


async def against(db, run, *agents, **options):
    async with office(*agents, store=db, **options) as app:
        assert (await app.replay(run.id)).identical
        return await app.replay(run.id, against_code=True)


async def test_each_change_is_reported_at_the_first_event_that_it_bears_on(db):
    run = await record(office(team(), store=db))
    (listed, offered), (_, granted) = seqs(run, "tools.offered"), seqs(run, "grant.issued")
    stricter = [Related("viewer", "employee:{employee_id}"), Related("member", "department:sales")]
    assert (await against(db, run, team())).identical
    for changed, seq, message, line in [
        (team("Be brief.\nBe rude."), granted, "Agent clerk has changed.", "+instructions| Be rude."),
        (
            team(tools=[salary_tool("Peek.")]),
            offered,
            "Tool get_salary has changed.",
            '+description: "Peek."',
        ),
        (
            team(tools=[salary_tool(requires=stricter)]),
            offered,
            "Tool get_salary",
            '+requires[].relation: "member"',
        ),
        (team(tools=[with_year]), listed, "Sub-agent clerk has changed.", '+tools.get_salary[]: "year"'),
        (team(description="New."), listed, "Sub-agent clerk has changed.", '+description: "New."'),
        (
            team(tools=[salary_tool(), salary_tool(name="new")]),
            listed,
            "another",
            '+delegates.clerk[]: "new"',
        ),
        (team(scope=Scope(max_calls=50)), granted, "Agent clerk has changed.", "+scope.max_calls: 50"),
        (scripted("other", ["Hi."]), 2, "run.ended", '+reason: "agent_changed"'),
    ]:
        first = (await against(db, run, changed)).divergences[0]
        assert (first.seq, message in first.message) == (seq, True), first
        assert line in first.diff.splitlines(), first.diff


async def test_a_changed_schema_is_reported_once_where_the_tool_is_offered(db):
    run = await record(office(store=db))
    [only] = (await against(db, run, clerk(tools=[with_year]))).divergences
    assert only.seq == seqs(run, "tools.offered")[0]
    assert "+parameters.properties.year.default: 2030" in only.diff


async def test_changes_to_what_the_run_never_saw_are_not_reported(db):
    def locked(text):
        return [scripted("locked", ["Hi."], permission="hr:locked", instructions=text, description=text)]

    def idle(text):
        return [scripted("idle", ["Hi."], instructions=text)]

    run = await record(office(team(extra=locked("Old.") + idle("Old.")), store=db))
    hidden = salary_tool(name="audit", requires=Related("auditor", "employee:{employee_id}"))
    for tools in [salary_tool()], [salary_tool(), bonus_tool(approval=None)], [salary_tool(), hidden]:
        changed = team(tools=tools, extra=locked("New.") + idle("New."))
        assert (await against(db, run, changed, scripted("another", ["Hi."]))).divergences == []


async def test_a_changed_relation_model_is_reported_even_if_nothing_flips(db):
    run = await record(office(store=db), MIA)
    [only] = (await against(db, run, model=FIXED)).divergences
    assert (only.seq, only.message) == (seqs(run, "tools.offered")[0], "The relation model has changed.")
    assert "+model| define viewer: owner or manager from department" in only.diff.splitlines()
    assert (await against(db, run, model="# A note.\n" + BROAD.replace("\ntype", "\n\ntype"))).identical


async def test_a_model_change_comes_before_the_verdict_that_it_flips(db):
    run = await record(office(store=db))
    cause, flip = (await against(db, run, model=FIXED)).divergences
    assert cause.message == "The relation model has changed."
    assert (flip.seq, flip.derived["type"]) == (seqs(run, "call.allowed")[1], "call.denied")


async def test_a_run_that_never_asked_the_graph_ignores_the_model(db):
    agent = clerk(tools=[salary_tool(requires=None)])
    assert (await against(db, await record(office(agent, store=db)), agent, model=FIXED)).identical


async def test_a_tenants_own_model_is_no_change_in_the_code(db):
    async with office(store=db) as app:
        await app.relations.set_model(FIXED)
    run = await record(office(store=db))
    assert len(run.denials) == 2
    assert (await against(db, run)).identical
    async with office(store=db) as app:
        assert (await app.what_if()).flips == []


async def test_an_instructions_function_is_compared_by_what_it_says(db):
    def says(word):
        return team(lambda user, context: f"{word} {user.id} in {context['city']}.")

    run = await record(office(says("Serve"), store=db), context={"city": "Oslo"})
    assert (await against(db, run, says("Serve"))).identical
    [only] = (await against(db, run, says("Help"))).divergences
    assert only.derived["instructions"] == "Help user:ann in Oslo."


@pytest.mark.parametrize("forged", [{"turn": 0}, {"history": "0" * 32}])
async def test_a_run_must_start_where_its_session_left_off(db, forged):
    agent = scripted("a", ["One.", "Two."])
    _, second = [await record(office(agent, store=db), session="s") for _ in range(2)]
    assert cli_json("replay", second.id)["identical"]
    rewrite(db, f"run/{second.id}", lambda events: events[1].update(forged))
    first = cli_json("replay", second.id, exits=1)["divergences"][0]
    assert (first["seq"], first["message"]) == (2, "The run doesn't start where its session had left off.")


async def test_a_rewritten_answer_shows_in_the_next_run_of_its_session(db):
    agent = scripted("a", ["One.", "Two."])
    first, second = [await record(office(agent, store=db), session="s") for _ in range(2)]
    reply = seqs(first, "model.replied")[0] - 1
    rewrite(db, f"run/{first.id}", lambda events: events[reply]["reply"].update(text="Forged."))
    assert [run["run_id"] for run in cli_json("replay", "--all", exits=1)["diverged"]] == [second.id]


async def test_replay_all_reports_findings_and_counts_erased_runs(db):
    good, forged, broken = [await record(office(store=db), MIA) for _ in range(3)]
    erased = await record(office(store=db), ANN)
    cli("erase", "--user", "user:ann", "--yes")
    assert cli("replay", "--all").stdout.endswith("all identical.\nPassed over 1 erased run.\n")
    assert "erased" in cli("replay", erased.id, exits=2).stderr
    assert len(cli_json("runs")) == 3
    [seq] = seqs(forged, "call.denied")
    keys = Keys.load(f"{db}.keys")
    rewrite(db, f"run/{forged.id}", lambda events: events[seq - 1].update(reason="scope"), keys=keys)
    rewrite(db, f"run/{broken.id}", lambda events: events[0].update(prompt="Other."), rechain=False)
    result = cli_json("replay", "--all", exits=1)
    assert (result["runs"], result["erased"], [*result["damaged"]]) == (2, 1, [broken.id])
    assert [run["run_id"] for run in result["diverged"]] == [forged.id]
    printed = cli("replay", forged.id, exits=1).stdout
    assert f"diverges at event {seq}" in printed
    assert '  -reason: "scope"\n  +reason: "relation"' in printed
    assert "event 1: it was edited" in cli("replay", broken.id, exits=1).stdout
    assert cli("replay", good.id).stdout.startswith("Identical")


async def test_the_command_takes_todays_code_and_its_log_from_the_app(db, monkeypatch):
    await record(office(store="own.db"))
    await record(office(scripted("other", ["Hi."]), store="own.db"))
    apps = SimpleNamespace(same=office(store="own.db"), fixed=office(store="own.db", model=FIXED))
    monkeypatch.setitem(sys.modules, "apps", apps)
    assert cli_json("replay", "--all", "--app", "apps:same")["foreign"] == 1
    assert "The relation model has changed" in cli("replay", "--all", "--app", "apps:fixed", exits=1).stdout
    [flip] = cli_json("replay", "--all", "--app", "apps:fixed", "--what-if", exits=1)["flips"]
    assert (flip["arguments"], flip["after"]) == ({"employee_id": 42}, "denied")
    assert cli("replay", "--all", "--app", "apps:same").stdout.startswith("Replayed 1 run")


async def test_a_terminal_gets_a_progress_bar(db, monkeypatch):
    await record(office(store=db))
    assert cli("replay", "--all").stderr == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "1/1" in cli("replay", "--all").stderr


async def test_misuse_exits_2(db):
    run = await record(office(store=db))
    for arguments, message in [
        ([], "a run or --all"),
        ([run.id, "--all"], "a run or --all"),
        ([run.id, "--user", "user:ann"], "go with --all"),
        (["nothing"], "No run"),
        (["--all", "--what-if"], "needs a change"),
        (["--all", "--add", "user:ann"], "three parts"),
        (["--all", "--model", "absent.fga"], "absent.fga"),
        (["--all", "--app", "absent:app"], "Can't load"),
    ]:
        assert message in cli("replay", *arguments, exits=2).stderr
