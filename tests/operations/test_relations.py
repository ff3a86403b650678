import io

import pytest
from rich.console import Console

from counterfoil.credentials import Principal
from counterfoil.orchestrator.cli import output
from tests.operations.support import READS, cli, contents, findings, install, process, utility
from tests.world import MODEL, QUERY, Clock

pytestmark = pytest.mark.anyio
HEADER = "user_type,user_id,relation,object_type,object_id\n"


@pytest.fixture
def file(tmp_path):
    def write(name, text):
        (path := tmp_path / name).write_text(text)
        return path

    return write


@pytest.fixture
def relations(db):
    return lambda *words: cli("relations", *words, "--db", db)


@pytest.fixture
async def loaded(relations, file):
    result = await relations(
        "load",
        file("a.csv", f"{HEADER}user,ann,viewer,order,7\n"),
        file("model.fga", MODEL),
        file("b.json", '[{"user": "user:ann", "relation": "viewer", "object": "order:8"}]'),
        file("c.yaml", "- {user: 'user:bob', relation: viewer, object: 'order:8'}"),
    )
    assert result == (0, "Loaded a model and 3 tuples into tenant default, as revision 1.\n", "")


async def test_what_is_loaded_can_be_checked_and_listed_without_the_key(loaded, relations, db):
    db.with_name("runs.db.keys").unlink()
    code, out, err = await relations("check", "user:ann", "viewer", "order:7")
    assert (code, out) == (0, "allowed: user:ann viewer order:7 at revision 1\n  user:ann viewer order:7\n")
    assert "log's own keys" in err
    denied = await relations("check", "user:bob", "viewer", "order:7", "--json")
    assert denied.code == 1 and denied.json["allowed"] is False
    assert (await relations("list", "user:ann", "viewer", "order")).out == "order:7\norder:8\n"
    assert (await relations("list", "user", "viewer", "order:8")).out == "user:ann\nuser:bob\n"
    cut = await relations("list", "user", "viewer", "order:8", "--limit", "1")
    assert cut.out == "user:ann\n" and "more" in cut.err
    assert await findings(db) == []


async def test_one_tuple_is_written_and_deleted(loaded, relations):
    words = "user:cy", "viewer", "order:7"
    assert await relations("write", *words) == (0, "Wrote user:cy viewer order:7. Revision 2.\n", "")
    assert (await relations("check", *words)).code == 0
    assert await relations("delete", *words) == (0, "Deleted user:cy viewer order:7. Revision 3.\n", "")
    assert (await relations("check", *words)).code == 1
    assert (await relations("delete", *words)).code == 2
    left = (await relations("list", "user", "viewer", "order:7", "--json")).json
    assert (left["names"], left["revision"]) == (["user:ann"], 3)


async def test_one_bad_tuple_in_the_last_file_changes_nothing(loaded, relations, file):
    good, bad = (
        file("d.csv", f"{HEADER}user,cy,viewer,order,1\n"),
        file("e.csv", f"{HEADER}\nuser,cy,owner,order,1\n"),
    )
    result = await relations("load", good, bad)
    assert result.code == 2 and "e.csv, line 3" in result.err and "owner" in result.err
    listed = (await relations("list", "user:cy", "viewer", "order", "--json")).json
    assert (listed["names"], listed["revision"]) == ([], 1)


async def test_a_refused_load_makes_no_database(relations, file, db):
    model, bad = file("model.fga", MODEL), file("e.csv", f"{HEADER}user,cy,owner,order,1\n")
    before = contents(db.parent)
    for files in ([model, bad], [bad], [db.with_name("absent.csv")]):
        assert (await relations("load", *files)).code == 2
    assert contents(db.parent) == before


async def test_a_terminal_gets_a_progress_bar(relations, file, monkeypatch):
    screen, console = io.StringIO(), output.console
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"})
    monkeypatch.setattr(output, "console", lambda stderr=False: terminal if stderr else console())
    await relations("load", file("model.fga", MODEL), file("a.csv", f"{HEADER}user,ann,viewer,order,7\n"))
    assert "Checking tuples" in screen.getvalue() and "100%" in screen.getvalue()


async def test_a_running_application_sees_a_load_in_its_tenant_alone(db, relations, file):
    tuples = file("a.csv", f"{HEADER}user,ann,viewer,order,9\n")
    async with utility(db) as app:
        assert (await relations("load", tuples, "--tenant", "acme", "--app", install(utility()))).code == 0
        for tenant, read in (("acme", [9]), ("default", [])):
            run = await app.run(READS, user=Principal("user:ann", {QUERY}, tenant))
            assert [made.arguments["order_id"] for made in run.calls] == read


async def test_loans_are_passed_on_withdrawn_and_remembered(loaded, relations):
    order = "viewer", "order:7"
    assert (
        await relations("lend", "user:ann", "user:bob", *order, "--expires", "8h", "--depth", "1")
    ).code == 0
    assert (await relations("lend", "user:bob", "user:cy", *order, "--expires", "1h")).code == 0
    assert (
        "may not pass it on" in (await relations("lend", "user:cy", "user:di", *order, "--expires", "1h")).err
    )
    assert "user:ann lent viewer on order:7 to user:bob" in (await relations("check", "user:cy", *order)).out
    assert len((await relations("check", "user:cy", *order, "--json")).json["loans"]) == 2
    assert (await relations("check", "user:cy", *order, "--at", "2999-01-01")).code == 1
    assert "Withdrew 2 loans" in (await relations("withdraw", "user:ann", "user:bob", *order)).out
    codes = [(await relations("check", "user:cy", *order, "--at", at)).code for at in range(6)]
    assert codes == [1, 1, 1, 0, 1, 2]


async def test_the_past_is_judged_by_its_own_time(db, relations):
    (clock := Clock()).advance(days=-3653)
    async with utility(db, clock=clock) as app:
        await app.relations.write([("user:ann", "viewer", "order:7")])
        clock.advance(hours=1)
        loan = "user:ann", "user:bob", "viewer", "order:7"
        revision = await app.relations.lend(*loan, expires=clock.now.replace(hour=2))
    expected = {revision: 0, "2020-01-01T00:30": 1, "2020-01-01 01:30:00Z": 0, "2020-01-01T02:30+01:00": 0}
    for at, code in {**expected, "2020-01-01T02:30": 1}.items():
        assert (await relations("check", *loan[1:], "--at", at)).code == code, at


async def test_conditions_get_their_parameters(relations, file):
    pytest.importorskip("cel_expr_python")
    model = MODEL.replace("viewer: [user]", "viewer: [user with small]")
    model += "condition small(amount: int) {\n  amount < 10\n}\n"
    tuples = "- {user: 'user:ann', relation: viewer, object: 'order:7', condition: {name: small}}"
    await relations("load", file("model.fga", model), file("tuples.yaml", tuples))
    asked = "check", "user:ann", "viewer", "order:7", "--params"
    codes = [
        (await relations(*asked, given)).code for given in ('{"amount": 5}', '{"amount": 50}', "{}", "5")
    ]
    assert codes == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check user:ann viewer order:7 --tenant acme", "such as default"),
        ("check user:ann owner order:7", "owner"),
        ("write user:ann owner order:7", "owner"),
        ("delete user:anne viewer order:7", "nothing was deleted"),
        ("delete ann viewer order:7", "ann"),
        ("check user:ann viewer order:7 --at yesterday", "a revision or a time"),
        ("list user:ann viewer order:7", "a type at one end"),
        ("lend user:ann user:bob viewer order:7 --expires 8", "a span such as 8h"),
        ("lend user:cy user:bob viewer order:7 --expires 8h", "can't lend it"),
        ("withdraw user:ann user:bob viewer order:7", "never lent"),
    ],
)
async def test_misuse_is_named(loaded, relations, words, message):
    result = await relations(*words.split())
    assert result.code == 2 and message in result.err


async def test_all_of_openfgas_store_files_pass(shared_data):
    files = sorted((shared_data / "openfga").rglob("*.fga.yaml"))
    result = await cli("relations", "test", *files)
    assert len(files) == 25
    assert result.code == 0 and result.out.endswith(" passed, 0 failed.\n")


async def test_a_failing_assertion_is_named_and_a_bad_file_stops_no_other(file):
    file("model.fga", MODEL)
    store = file(
        "store.fga.yaml",
        "model_file: model.fga\ntests:\n  - name: mine\n    check:\n      - user: user:ann\n"
        "        object: order:7\n        assertions:\n          auditor: false\n          viewer: true\n",
    )
    result = await cli("relations", "test", store)
    assert result.code == 1 and "line 9, mine: check user:ann viewer order:7" in result.out
    assert "expected true, got false" in result.out and "1 passed, 1 failed." in result.out
    result = await cli("relations", "test", file("bad.fga.yaml", "tests: 3"), store, "--json")
    assert result.code == 2 and [(item["passed"], len(item["failures"])) for item in result.json] == [
        (0, 0),
        (1, 1),
    ]


async def test_ids_are_encoded_when_asked(relations, file):
    files = file("m.fga", MODEL), file("a.csv", f"{HEADER}user,ann,viewer,order,Annual Report\n")
    assert "--encode-ids" in (await relations("load", *files)).err
    assert (await relations("load", *files, "--encode-ids")).code == 0
    assert (await relations("list", "user:ann", "viewer", "order")).out == "order:Annual%:20Report\n"


async def test_a_store_file_reaches_outside_its_folder_only_when_allowed(relations, file, tmp_path):
    file("m.fga", MODEL)
    (tmp_path / "inner").mkdir()
    check = "{user: 'user:ann', object: 'order:7', assertions: {viewer: false}}"
    store = file("inner/s.fga.yaml", f"model_file: ../m.fga\ntests: [{{name: t, check: [{check}]}}]")
    for run in (
        lambda *more: relations("load", store, *more),
        lambda *more: cli("relations", "test", store, *more),
    ):
        assert "--allow-external-files" in (await run()).err
        assert (await run("--allow-external-files")).code == 0


@pytest.mark.long
async def test_what_loading_ignored_is_printed(file, db):
    table = file("a.csv", f"{HEADER.strip()},note\nuser,ann,viewer,order,7,Hello\n")
    result = await process("relations", "load", file("m.fga", MODEL), table, "--db", db)
    assert result.code == 0 and "a.csv" in result.err and "columns are ignored" in result.err
