import asyncio
import json
import shutil

import pytest

from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import Forbidden
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.operations import checkpoint as checkpoints
from counterfoil.store import Store, label_digest
from tests.operations.support import (
    READS,
    REFUND,
    cli,
    contents,
    delete,
    findings,
    install,
    names,
    saved,
    sql,
    stream_id,
    utility,
)
from tests.world import ANN, rewrite

pytestmark = pytest.mark.anyio
SOLO = "run/solo"


def position(db, type, stream=SOLO):
    rows = sql(db, "SELECT seq, body FROM counterfoil_events WHERE stream = ?", stream_id(db, stream))
    return min(seq for seq, body in rows if json.loads(body)["type"] == type)


def reword(events):
    events[0]["prompt"] = "Something else"


async def checkpoint(db):
    result = await cli("checkpoint", "--db", db)
    assert result.code == 0
    return result.out.strip()


async def outside_keys(db):
    path = db.with_name("jwks.json")
    path.write_text((await cli("keys", "jwks", "--db", db)).out)
    return path


async def test_a_sound_log_verifies_without_its_key_file_and_is_left_untouched(log):
    jwks = await outside_keys(log)
    log.with_name("runs.db.keys").unlink()
    before = contents(log.parent)
    own, outside = await cli("verify", "--db", log), await cli("verify", "--db", log, "--jwks", jwks)
    assert own.code == outside.code == 0
    assert "7 streams (3 runs)" in own.out
    assert "proves less" in own.out and "proves less" not in outside.out
    assert "Without --checkpoint" in outside.out
    assert contents(log.parent) == before


async def test_an_edited_event_is_named(log):
    seq = position(log, "call.denied")
    rewrite(log, SOLO, lambda events: events[seq - 1].update(reason="limit"), rechain=False)
    result = await cli("verify", "--db", log)
    assert result.code == 1
    assert result.out.startswith(f"run/solo, event {seq}: it was edited or moved")
    assert "Not verified: 1 problem" in result.out


async def test_a_dropped_event_is_named(log):
    sql(log, "DELETE FROM counterfoil_events WHERE stream = ? AND seq = 4", stream_id(log, SOLO))
    assert await findings(log) == [(SOLO, 4, "it is missing")]


async def test_swapped_events_are_named(log):
    rewrite(log, SOLO, lambda events: events.insert(2, events.pop(3)), rechain=False)
    assert [found[:2] for found in await findings(log)] == [(SOLO, 3)]


@pytest.mark.parametrize(("rechain", "seq", "words"), [(False, 6, "missing"), (True, 5, "later ones cut")])
async def test_a_cut_tail_is_named(log, rechain, seq, words):
    rewrite(log, SOLO, lambda events: events.__delitem__(slice(5, None)), rechain=rechain)
    [(stream, found, problem)] = await findings(log)
    assert (stream, found) == (SOLO, seq) and words in problem


@pytest.mark.parametrize("kind", ["run/solo", "session/", "relations/", "catalogue/", "keys"])
async def test_a_recomputed_chain_fails_at_the_seal_of_any_stream(log, kind):
    [name] = names(log, kind)
    rewrite(log, name, lambda events: events.append(events[-1]))
    assert [problem for stream, _, problem in await findings(log) if stream == name] == [
        "the seal doesn't match: events up to here were rewritten, or later ones cut"
    ]


async def test_a_log_sealed_again_with_another_key_fails_only_against_outside_keys(log):
    jwks, other = await outside_keys(log), Keys.generate()
    extra = {"type": "key.published", "v": 1, "at": 0, "jwk": other.jwks()["keys"][0]}
    rewrite(log, SOLO, reword, keys=other)
    assert "not trusted" in (await findings(log))[0][2]
    rewrite(log, "keys", lambda events: events.append(extra), keys=other)
    assert await findings(log) == []  # which is why the command says that this proves less
    assert [stream for stream, *_ in await findings(log, "--jwks", jwks)] == [SOLO, "keys"]


async def test_a_rewrite_with_the_real_key_is_found_by_a_checkpoint(log):
    line = await checkpoint(log)
    rewrite(log, SOLO, reword, keys=Keys.load(f"{log}.keys"))
    [(stream, _, problem)] = await findings(log, "--checkpoint", line)
    assert stream == SOLO and "not those that checkpoint 1 saw" in problem


async def test_a_log_without_its_published_keys_does_not_pass(log):
    delete(log, "keys")
    assert {problem for *_, problem in await findings(log)} == {
        "the log publishes no key to check its seal with"
    }


@pytest.mark.parametrize(
    ("gone", "expected"),
    [
        ("run/first", {"run/second": "first, is missing", "session/": "first, is missing"}),
        ("run/second", {"session/": "second, is missing"}),
        ("session/", {"run/first": "doesn't list it", "run/second": "doesn't list it"}),
        ("catalogue/", dict.fromkeys(["run/solo", "run/first", "run/second"], "is missing or was rewritten")),
        (
            "relations/",
            dict.fromkeys(["run/solo", "run/first", "run/second"], "revision 2 of relations/default"),
        ),
    ],
)
async def test_a_stream_that_another_names_is_missed(log, gone, expected):
    expected = {names(log, prefix)[0]: words for prefix, words in expected.items()}
    delete(log, names(log, gone)[0])
    found = {stream: problem for stream, _, problem in await findings(log)}
    assert found.keys() == expected.keys()
    assert all(words in found[stream] for stream, words in expected.items())


async def test_a_relation_revision_that_a_run_used_cannot_be_rolled_back(log):
    roll_back = saved(log, "relations/default")
    async with utility(log) as app:
        await app.relations.write([("user:ann", "viewer", "order:9")])
        await app.run(READS, user=ANN, run_id="later")
    roll_back()
    assert await findings(log) == [("run/later", 1, "it used revision 3 of relations/default, which is gone")]


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM counterfoil_event_labels WHERE stream = ?",
        "UPDATE counterfoil_event_labels SET at = 0 WHERE stream = ?",
        "UPDATE counterfoil_event_labels SET at = 'x' WHERE stream = ?",
        "INSERT INTO counterfoil_event_labels VALUES (?, 2, x'00', 1)",
        "INSERT INTO counterfoil_event_labels VALUES (?, 999, x'00', 1)",
        f"DELETE FROM counterfoil_stream_labels WHERE stream = ? AND digest = "
        f"x'{label_digest(('had', 'denial')).hex()}'",
        "INSERT INTO counterfoil_stream_labels SELECT id, x'00', created_at "
        "FROM counterfoil_streams WHERE id = ?",
        "UPDATE counterfoil_stream_labels SET at = 0 WHERE stream = ?",
        "UPDATE counterfoil_streams SET state = 'erased' WHERE id = ?",
        "UPDATE counterfoil_streams SET kind = 'other/' WHERE id = ?",
        "UPDATE counterfoil_streams SET created_at = 9e999 WHERE id = ?",
    ],
    ids=range(11),
)
async def test_a_doctored_index_is_found(log, edit):
    sql(log, edit, stream_id(log, SOLO))
    [(stream, _, problem)] = await findings(log)
    assert stream == SOLO and "index" in problem


async def test_a_call_hidden_from_searches_is_named(log):
    seq = position(log, "call.denied")
    sql(log, "DELETE FROM counterfoil_event_labels WHERE seq = ?", seq)
    async with Store(log, read_only=True) as store:
        assert await store.find([("call", "denied")]) == []
    assert [found[:2] for found in await findings(log)] == [(SOLO, seq)]


@pytest.mark.parametrize(
    "change", ["hash = x'00'", "seq = 'x'", "seal = NULL", "seal = 'text'", "name = x'00'"]
)
@pytest.mark.parametrize("stream", [SOLO, "relations/default"])
async def test_a_mangled_row_is_a_finding_and_no_crash(log, stream, change):
    sql(log, f"UPDATE counterfoil_streams SET {change} WHERE name = ?", stream)
    assert await findings(log)


async def test_one_run_is_checked_with_what_it_rests_on_and_nothing_else(log):
    rewrite(log, "run/first", reword)
    assert await findings(log, "sol") == []
    assert [stream for stream, *_ in await findings(log, "second")] == ["run/first"]
    rewrite(log, "relations/default", lambda events: events.append(events[-1]))
    assert [stream for stream, *_ in await findings(log, "solo")] == ["relations/default"]
    assert (await cli("verify", "nothing", "--db", log)).code == 2


async def test_unfinished_refused_and_anonymous_runs_verify(db):
    async with utility(db) as app:
        await app.run(REFUND, user=ANN, session="chat")
        await app.run("Hello")
        with pytest.raises(Forbidden, match="counterfoil:trial"):
            await app.trial("Hello", by=ANN, reason="Testing")
    assert (await cli("verify", "--db", db, "--json")).json["streams"]["run"] == 3
    assert await findings(db) == []


async def test_every_page_is_checked_and_findings_are_capped(db, monkeypatch):
    monkeypatch.setattr("counterfoil.store.lookups.NAMES_PER_PAGE", 7)
    async with utility(db) as app:
        await asyncio.gather(*(app.run("Hello", user=ANN) for _ in range(105)))
    sql(db, "UPDATE counterfoil_streams SET state = 'failed' WHERE kind = 'run/'")
    report = (await cli("verify", "--db", db, "--json")).json
    assert (report["streams"]["run"], report["problems"], len(report["findings"])) == (105, 105, 100)


async def test_nothing_is_found_wrong_while_another_connection_writes(log):
    async with utility(log) as app:

        async def chat(number):
            while not verifying.done():
                await app.run(READS, user=ANN, session=f"chat-{number}")
                await app.relations.write([(f"user:u{number}", "viewer", "order:1")])

        await app.run(READS, user=ANN, session="chat-1")
        verifying = asyncio.create_task(cli("verify", "--db", log, "--json"))
        await asyncio.gather(chat(1), chat(2))
    report = verifying.result().json
    assert report["findings"] == [] and report["streams"]["run"] > 3


@pytest.mark.parametrize("meanwhile", ["answer", "erase", "rotate"])
async def test_a_write_between_two_of_its_reads_is_no_finding(log, monkeypatch, meanwhile):
    async with utility(log) as app:
        waiting = await app.run(REFUND, user=Principal("user:bob", ANN.permissions), run_id="waiting")
    stream, commands = {
        "answer": (
            "run/waiting",
            [["reject", "waiting", waiting.pending[0].id, "--by", "user:x", "--permission", "*:*:*"]],
        ),
        "erase": ("run/second", [["erase", "--user", "user:ann", "--yes"]]),
        "rotate": ("run/waiting", [["keys", "rotate"], ["erase", "--user", "user:ann", "--yes"]]),
    }[meanwhile]
    read, codes = Store.index, []

    async def index(store, name):
        while name == stream and commands:
            codes.append((await cli(*commands.pop(0), "--db", log)).code)
        return await read(store, name)

    monkeypatch.setattr(Store, "index", index)
    assert await findings(log) == []
    assert set(codes) == {0}


async def test_a_deleted_run_is_found_only_by_a_checkpoint(log):
    shutil.copy(log, unwitnessed := log.with_name("other.db"))
    line = await checkpoint(log)
    for db in (log, unwitnessed):
        delete(db, SOLO)
    assert await findings(unwitnessed) == []
    [(stream, _, problem)] = await findings(log, "--checkpoint", line)
    assert stream == SOLO and "was deleted" in problem
    delete(log, "checkpoint/1")
    assert await findings(log) == []
    assert "rolled back" in (await findings(log, "--checkpoint", line))[0][2]


async def test_a_stream_rolled_back_to_an_older_seal_is_found(db):
    async with utility(db) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    roll_back, length = saved(db, "run/r"), position(db, "run.waiting", "run/r")
    await cli("cancel", "r", "--db", db)
    line = await checkpoint(db)
    roll_back()
    for scope in ([], ["r"]):
        [(stream, seq, problem)] = await findings(db, *scope, "--checkpoint", line)
        assert (stream, seq) == ("run/r", length + 1) and "rolled back" in problem


async def test_a_rolled_back_database_is_found_even_after_a_new_checkpoint(log):
    early = await checkpoint(log)
    shutil.copy(log, backup := log.with_name("backup"))
    async with utility(log) as app:
        await app.run("Lost", user=ANN)
    late = await checkpoint(log)
    shutil.copy(backup, log)
    async with utility(log) as app:
        await app.run("Instead", user=ANN)
    assert await checkpoint(log) != late
    assert await findings(log, "--checkpoint", early) == []
    assert "not the checkpoint that was kept" in (await findings(log, "--checkpoint", late))[0][2]


async def test_another_stores_database_is_found_even_with_the_same_keys(log):
    line = await checkpoint(log)
    async with utility(other := log.with_name("other.db"), keys=f"{log}.keys") as app:
        await app.run("Hello")
    assert "this is another" in (await findings(other, "--checkpoint", line))[0][2]


async def test_checkpoints_list_only_what_changed_in_bounded_parts(log, monkeypatch):
    monkeypatch.setattr(checkpoints, "HEADS_PER_EVENT", 3)
    first = await checkpoint(log)
    assert len(first) < 200 and len(names(log, "checkpoint/")) == 3
    assert await checkpoint(log) == first
    async with utility(log) as app:
        await app.run("More", user=ANN, session="chat", run_id="third")
    second = await checkpoint(log)
    [(body,)] = sql(
        log, "SELECT body FROM counterfoil_events WHERE stream = ?", stream_id(log, "checkpoint/4")
    )
    assert json.loads(body)["heads"].keys() == {"run/third", *names(log, "session/")}
    (kept := log.with_name("kept.txt")).write_bytes(f"\ufeff{first}\r\n\r\n{second}\r\n".encode())
    assert await findings(log, "--checkpoint", kept) == []
    delete(log, "checkpoint/2")
    assert [stream for stream, *_ in await findings(log, "--checkpoint", second)] == ["checkpoint/3"]


async def test_checkpoints_taken_at_once_form_one_chain(log):
    async with Store(log) as one, Store(log) as other:
        lines = await asyncio.gather(*(checkpoints.take(Log(store)) for store in (one, other)))
    for line in lines:
        assert await findings(log, "--checkpoint", line) == []


async def test_a_mangled_checkpoint_never_passes(log):
    line = await checkpoint(log)
    forged = line[:-10] + ("A" if line[-10] != "A" else "B") + line[-9:]
    assert "not signed by these keys" in (await findings(log, "--checkpoint", forged))[0][2]
    (empty := log.with_name("empty")).touch()
    for given in (line[:-1], "nonsense", empty, ""):
        result = await cli("verify", "--db", log, "--checkpoint", given)
        assert result.code == 2 and "checkpoint" in result.err
    assert (await cli("verify", "--db", log, "--jwks", empty)).code == 2


COMMANDS = [
    "approvals",
    "approve solo g1-1-1 --by user:boss",
    "cancel solo",
    "revoke solo",
    "resume --all --app {app}",
    "verify",
    "checkpoint",
    "erase --user user:ann --yes",
    "keys rotate",
    "keys replace --yes",
    "relations load {model}",
    "relations check user:ann viewer order:7",
    "tools {app} --as user:ann",
]


@pytest.mark.parametrize("kind", ["newer", "foreign", "text"])
async def test_a_newer_or_foreign_database_is_refused_untouched(log, kind):
    if kind == "newer":
        sql(log, "UPDATE counterfoil_version SET version_num = '9999'")
    elif kind == "foreign":
        log.unlink()
        sql(log, "CREATE TABLE customers (name)")
    else:
        log.write_text("Dear diary, this is no database at all.")
    (model := log.with_name("model.fga")).write_text("model\n  schema 1.1\ntype user\n")
    before, app = contents(log.parent), install(utility())
    commands = [[*text.format(app=app, model=model).split(), "--db", log] for text in COMMANDS]
    for words in [*commands, ["copy", log, log.with_name("copy.db")]]:
        result = await cli(*words)
        assert result.code == 2, words
        assert ("newer version" if kind == "newer" else "not a Counterfoil store") in result.err, words
    assert contents(log.parent) == before


async def test_a_mistyped_database_is_not_created(db):
    for text in COMMANDS:
        if not text.startswith(("relations load", "tools")):
            result = await cli(*text.format(app=install(utility())).split(), "--db", db)
            assert result.code == 2 and "There is no store" in result.err, text
    assert contents(db.parent) == {}
