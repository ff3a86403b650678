import json
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from counterfoil.agents import Related
from counterfoil.credentials import Keys, OneOf, Scope
from counterfoil.orchestrator import BadRequest, LogError, NotFound
from counterfoil.orchestrator.operations.export import MAX_BYTES
from tests.incidents.support import (
    BROAD,
    FIXED,
    bonus_tool,
    clerk,
    cli,
    cli_json,
    flipped,
    office,
    read,
    record,
    salary_tool,
    scripted,
    seqs,
    supervisor,
)
from tests.world import rewrite

pytestmark = pytest.mark.anyio
FILE = Path("incident.json")
COLLEAGUE = [("get_salary", 42, "allowed", "denied")]


@pytest.fixture
async def run(db):
    run = await record(office(store=db), prompt="工资 1.0")
    cli("export", run.id[:8], "-o", FILE)
    return run


def resigned(edit):
    """As someone with a key of their own would."""
    keys, fields = Keys.generate(), json.loads(FILE.read_bytes())
    del fields["signature"]
    fields["keys"] = keys.jwks()
    edit(fields)
    text = "counterfoil.export\n" + json.dumps(fields, sort_keys=True, separators=(",", ":"))
    FILE.write_text(json.dumps({**fields, "signature": b64encode(keys.sign(text.encode())).decode()}))


async def test_a_file_reads_as_its_run_does_with_no_database(db):
    audit = salary_tool(name="audit", requires=Related("auditor", "employee:{employee_id}"))
    run = await record(office(supervisor(clerk(tools=[salary_tool(), bonus_tool(), audit])), store=db))

    def readings(source):
        cli("view", source, "-o", "page.html")
        commands = [["show"], ["replay"], ["show", "--at", seqs(run, "call.denied")[0]]]
        return [Path("page.html").read_bytes(), *(cli(*command, source).stdout for command in commands)]

    from_the_log = readings(run.id)
    assert b"user:ann is not auditor of any employee" in from_the_log[0]
    cli("export", run.id, "-o", FILE)
    for path in db.parent.glob("counterfoil.db*"):
        path.unlink()
    assert readings(FILE) == from_the_log
    assert cli_json("verify", FILE)["events"] == len(run.events)
    assert not db.exists()


async def test_a_file_holds_only_what_the_checks_read_and_no_private_key(run):
    text = FILE.read_text(encoding="utf-8")
    assert "user:ann member department:legal" in text  # an empty read
    for absent in "user:zed", "user:mia", "department:secret", "employee:99", "PRIVATE", '"d"':
        assert absent not in text
    assert sys.platform == "win32" or FILE.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "fix",
    [
        {"model": FIXED},
        {"agent": clerk(scope=Scope(arguments={"employee_id": OneOf([41])}))},
        {"agent": clerk(tools=[salary_tool(requires=Related("owner", "employee:{employee_id}"))])},
    ],
)
async def test_a_regression_test_is_red_before_the_fix_and_green_after(run, fix):
    before = office(store="never.db")
    after = office(fix.get("agent", clerk()), store="never.db", model=fix.get("model", BROAD))
    assert (await before.what_if(FILE)).flips == []
    assert flipped((await after.what_if("incident.json")).flips) == COLLEAGUE
    assert (await before.replay(FILE, against_code=True)).identical
    assert not (await after.replay(FILE, against_code=True)).identical
    assert not Path("never.db").exists()


async def test_a_what_if_that_needs_more_is_unknown_until_the_fix_is_exported_too(run, db):
    fix = FIXED.replace("owner or", "owner or auditor or")
    result = await office(model=fix).what_if(FILE)
    assert result.flips == []
    assert flipped(result.unknown) == [
        ("get_salary", 42, "allowed", "unknown"),
        ("get_salary", 77, "denied", "unknown"),
    ]
    assert "user:ann auditor employee:42" in result.unknown[0].detail
    assert "unknown" in (await office(model=fix).replay(FILE, against_code=True)).divergences[-1].message
    Path("fix.fga").write_text(fix)
    assert "0 would flip, 2 unknown" in cli("replay", FILE, "--model", "fix.fga", exits=1).stdout
    cli("export", run.id, "-o", FILE, "--model", "fix.fga")
    async with office(store=db, model=fix) as app:
        await app.export(run.id, "second.json")
    for file in FILE, "second.json":
        result = await office(model=fix).what_if(file)
        assert (flipped(result.flips), result.unknown) == (COLLEAGUE, [])
        assert (await office().replay(file)).identical


async def test_a_filter_that_reads_more_than_the_file_leaves_checked_calls_certain(db):
    run = await record(office(clerk([read(42), "Done."]), store=db))
    cli("export", run.id, "-o", FILE)
    result = await office().what_if(FILE, remove=[("user:ann", "owner", "employee:41")])
    assert (result.flips, result.unknown) == ([], [])


async def test_a_file_saved_again_by_an_editor_reads_the_same(run):
    text, shown = FILE.read_text(encoding="utf-8"), cli("show", FILE).stdout
    for data in [
        b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        text.encode("utf-16"),
    ]:
        FILE.write_bytes(data)
        assert cli("show", FILE).stdout == shown
        assert cli_json("verify", FILE)["ok"]


async def test_a_cut_or_edited_file_says_so(run):
    text = FILE.read_text(encoding="utf-8")
    for damaged, message in [
        (text[: len(text) // 2], "cut short"),
        (text.replace("employee:77", "employee:78"), "was edited"),
        (text.replace('"signature": "', '"signature": "!'), "was edited"),
        (text.replace('"history": []', '"history": 1'), "'history' is not as it was exported"),
        (text.replace('"kty": "EC"', '"kty": 1'), "was edited"),
    ]:
        assert damaged != text
        FILE.write_text(damaged, encoding="utf-8")
        assert message in cli("verify", FILE, exits=1).stdout
        assert message in cli("replay", FILE, exits=1).stdout
        assert message in cli("show", FILE, exits=2).stderr
        with pytest.raises(LogError, match=message):
            await office().what_if(FILE)


async def test_what_is_no_export_is_refused(run, db):
    FILE.write_text(
        FILE.read_text(encoding="utf-8").replace('"version": 1', '"version": 3'), encoding="utf-8"
    )
    assert "Upgrade Counterfoil" in cli("show", FILE, exits=2).stderr
    for content in b"", b"[]", b"[" * 100_000, b"\xff\xfe\x00", db.read_bytes():
        FILE.write_bytes(content)
        assert "is not an exported run" in cli("verify", FILE, exits=2).stderr
    with FILE.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(BadRequest, match="128 MiB"):
        await office().replay(FILE)
    for absent in "absent.json", db.parent:
        with pytest.raises(NotFound, match="no file"):
            await office().replay(absent)


async def test_only_keys_kept_elsewhere_expose_a_file_that_was_signed_again(run, db):
    Path("jwks.json").write_text(json.dumps((keys := Keys.load(f"{db}.keys")).jwks()))
    assert cli_json("verify", FILE, "--jwks", "jwks.json")["key"] == keys.kid
    resigned(lambda fields: None)
    assert "came from the file itself" in cli("verify", FILE).stdout
    assert "not among the keys that you gave" in cli("verify", FILE, "--jwks", "jwks.json", exits=1).stdout


@pytest.mark.parametrize(
    "edit",
    [
        lambda fields: fields.update(events=[]),
        lambda fields: fields.update(run="../other"),
        lambda fields: fields.update(catalogues=[]),
        lambda fields: fields.update(graph="{}"),
        lambda fields: fields["events"].pop(2),
        lambda fields: fields["events"].append('{"type":"os.system","v":1}'),
        lambda fields: fields["events"].append('{"type":"time.passed","v":1,"at":1e300,"revision":2}'),
    ],
)
async def test_signed_nonsense_is_refused_in_one_line(run, edit):
    resigned(edit)
    assert "holds no run that can be read" in cli("view", FILE, "-o", "page.html", exits=2).stderr


@pytest.mark.parametrize("stream", ["run/first", "run/second", "relations/default"])
async def test_only_what_verifies_is_exported(db, stream):
    for run_id in "first", "second":
        await record(office(scripted("a", ["One.", "Two."]), store=db), session="s", run_id=run_id)

    def edit(events):
        events[0].update({"prompt": "Other."} if "prompt" in events[0] else {"configured": False})

    rewrite(db, stream, edit)
    assert f"{stream}, event" in cli("export", "second", "-o", FILE, exits=2).stderr
    assert not FILE.exists()


async def test_a_slip_of_the_output_name_costs_nothing(run, db):
    for command in "export", "view":
        for target in db, Path(f"{db}.keys"):
            kept = target.read_bytes()
            assert "Give another name" in cli(command, run.id, "-o", target, exits=2).stderr
            assert target.read_bytes() == kept
    assert "Give another name" in cli("view", FILE, "-o", FILE, exits=2).stderr
