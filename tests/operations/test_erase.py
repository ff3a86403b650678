import pytest

from counterfoil.credentials import Principal
from counterfoil.orchestrator import Forbidden, Gone, Orchestrator
from counterfoil.orchestrator.log.streams import Streams
from counterfoil.orchestrator.operations import erase as erasing
from counterfoil.store import Store
from tests.operations.support import (
    READS,
    REFUND,
    cli,
    contents,
    findings,
    install,
    names,
    obey,
    saved,
    sql,
    stream_id,
    utility,
)
from tests.world import ANN, Clock, rewrite, scripted

pytestmark = pytest.mark.anyio
BOB = Principal("user:bob", ANN.permissions)


def erased(db):
    query = "SELECT name FROM counterfoil_streams WHERE state = 'erased' AND kind = 'run/'"
    return {name.removeprefix("run/") for (name,) in sql(db, query)}


async def erase_ann(db):
    return await cli("erase", "--user", "user:ann", "--yes", "--db", db)


async def test_the_bytes_leave_the_file_and_its_wal_while_the_application_runs(db):
    def on_disk(text):
        return any(
            text.encode() in path.read_bytes() for path in db.parent.iterdir() if "shm" not in path.name
        )

    async with utility(db) as app:
        await app.run("My PIN is 4711-secret " * 500, user=ANN, session="private-chat", run_id="a1")
        await app.run("Go on", user=ANN, session="private-chat", context={"note": "context-secret"})
        bobs = await app.run(READS, user=BOB, session="other")
        secrets = ["4711-secret", "context-secret", "private-chat", "user:ann"]
        result = await cli("erase", "--user", "user:ann", "--yes", "--db", db)
        assert result.code == 0 and "Erased 2 runs and 1 session." in result.out
        assert all(word in result.out for word in ("tuples", "catalogues", "approver", "run's id", "backups"))
        assert db.with_name("runs.db-wal").exists()
        assert [text for text in [*secrets, "user:bob"] if on_disk(text)] == ["user:bob"]
        with pytest.raises(Gone):
            await app.get("a1")
        assert (await app.replay(bobs.id)).identical
    assert await findings(db) == []


async def test_a_sessions_name_can_be_used_and_erased_again(log):
    lines = []
    async with utility(log) as app:
        for _ in range(2):
            lines.append((await cli("checkpoint", "--db", log)).out)
            assert (await erase_ann(log)).code == 0
            fresh = await app.run("Who am I?", user=ANN, session="chat")
            later = await app.run("And now?", user=ANN, session="chat")
            assert (fresh.output, later.output) == ("Done, after 1 messages.", "Done, after 3 messages.")
            assert (await app.replay(later.id)).identical
    for line in lines:
        assert await findings(log, "--checkpoint", line) == []


async def test_an_unfinished_run_keeps_its_whole_session(log):
    async with utility(log) as app:
        await app.run(REFUND, user=ANN, session="chat", run_id="third")
    result = await erase_ann(log)
    assert result.code == 1 and "Kept third, because it is waiting, so its whole session stays" in result.out
    assert erased(log) == {"solo"}
    await cli("cancel", "third", "--db", log)
    assert (await erase_ann(log)).code == 0
    assert erased(log) == {"solo", "first", "second", "third"}


async def test_conditions_combine_and_age_goes_by_a_sessions_last_event(db):
    clock, acme = Clock(), Principal("user:ann", tenant="acme")
    async with utility(db, clock=clock) as app:
        await app.run("Old", user=ANN, run_id="old")
        await app.run("Old", run_id="nobody")
        await app.run("Old", user=acme, run_id="acme-old")
        await app.run("Old", user=ANN, session="long", run_id="long-1")
        clock.advance(days=100)
        await app.run("New", user=ANN, session="long", run_id="long-2")
        await app.run("New", user=acme, run_id="acme-new")
    name = install(utility(db, clock=clock))
    steps = {
        "--older-than 2029-12-31": set(),
        "--older-than 90d --tenant acme": {"acme-old"},
        "--older-than 90d": {"old", "nobody"},
        "--user user:an": set(),
        "--user user:ann --tenant default": {"long-1", "long-2"},
        "--tenant acme": {"acme-new"},
    }
    for options, expected in steps.items():
        before = erased(db)
        assert (await cli("erase", *options.split(), "--yes", "--app", name)).code == 0
        assert erased(db) - before == expected, options
    assert await findings(db) == []


async def test_a_prompt_that_was_refused_is_erased_too(db):
    guarded = scripted("clerk", obey, permission="talk")
    async with Orchestrator(guarded, store=db) as app:
        await app.run("Hello", user=Principal("user:ann", {"talk"}), session="chat", run_id="heard")
        with pytest.raises(Forbidden):
            await app.run("Again", user=ANN, session="chat", run_id="refused")
    assert await findings(db) == []
    await erase_ann(db)
    assert erased(db) == {"heard", "refused"} and await findings(db) == []


async def test_nothing_is_erased_without_a_condition_a_confirmation_or_the_key(log):
    assert (await cli("erase", "--yes", "--db", log)).code == 2
    assert "90d" in (await cli("erase", "--older-than", "90", "--yes", "--db", log)).err
    for answer in ("n\n", "\n", ""):
        result = await cli("erase", "--user", "user:ann", "--db", log, input=answer)
        assert result.code == 2 and "Erase 3 runs and 1 session" in result.out
    key = log.with_name("runs.db.keys").rename(log.with_name("elsewhere"))
    assert "signing key is not at" in (await erase_ann(log)).err
    assert erased(log) == set()
    assert (await cli("erase", "--user", "user:ann", "--db", log, "--keys", key, input="y\n")).code == 0
    assert len(erased(log)) == 3


async def test_a_dry_run_needs_no_key_and_changes_no_byte(log):
    log.with_name("runs.db.keys").unlink()
    before = contents(log.parent)
    result = await cli("erase", "--user", "user:ann", "--dry-run", "--db", log)
    assert result.code == 0 and "Would erase 3 runs and 1 session." in result.out and "chat" in result.out
    assert contents(log.parent) == before


async def test_a_prompt_that_arrives_after_the_plan_keeps_its_session(log, monkeypatch):
    erase = erasing.erase

    async def late(*arguments):
        async with utility(log) as app:
            await app.run("Just in time", user=ANN, session="chat")
        return await erase(*arguments)

    monkeypatch.setattr(erasing, "erase", late)
    result = await erase_ann(log)
    assert result.code == 1 and "changed meanwhile" in result.out
    assert erased(log) == {"solo"} and await findings(log) == []


async def test_a_prompt_that_is_overtaken_by_the_erasure_starts_the_session_anew(log, monkeypatch):
    last, results = Streams.last, []

    async def overtaken(self, stream):
        found = await last(self, stream)
        if not results:
            results.append(await erase_ann(log))
        return found

    monkeypatch.setattr(Streams, "last", overtaken)
    async with utility(log) as app:
        run = await app.run("Just too late", user=ANN, session="chat")
    assert run.output == "Done, after 1 messages."
    assert erased(log) == {"solo", "first", "second"} and await findings(log) == []


async def test_a_run_whose_driver_still_lives_is_kept(log):
    async with Store(log) as store:
        assert await store.try_lock("solo")
        assert "driver has not stopped" in (await erase_ann(log)).out
    assert erased(log) == {"first", "second"}


async def test_erasing_does_not_cover_up_tampering(log):
    rewrite(log, "run/first", lambda events: events[0].update(prompt="Forged"))
    result = await erase_ann(log)
    assert result.code == 1 and "fails verification: run/first" in result.out
    assert erased(log) == {"solo"}


async def test_a_doctored_index_cannot_get_someone_elses_run_erased(log):
    async with utility(log) as app:
        await app.run("Mine", user=BOB, run_id="bobs")
    sql(
        log,
        "INSERT OR IGNORE INTO counterfoil_stream_labels SELECT s.id, digest, s.created_at "
        "FROM counterfoil_stream_labels, counterfoil_streams s WHERE stream = ? AND s.name = 'run/bobs'",
        stream_id(log, "run/solo"),
    )
    await erase_ann(log)
    assert erased(log) == {"solo", "first", "second"}


@pytest.mark.parametrize("seal", ["its own", "a real tombstone's"])
async def test_a_tombstone_cannot_be_forged_or_moved(log, seal):
    async with utility(log) as app:
        await app.run("Mine", user=BOB, run_id="bobs")
    await cli("erase", "--user", "user:bob", "--yes", "--db", log)
    real, target = stream_id(log, "run/bobs"), stream_id(log, "run/solo")
    for table in ("events", "event_labels", "stream_labels"):
        sql(log, f"DELETE FROM counterfoil_{table} WHERE stream = ?", target)
    sql(
        log,
        "INSERT INTO counterfoil_events SELECT ?, seq, body, hash FROM counterfoil_events WHERE stream = ?",
        target,
        real,
    )
    columns = "seq, hash, state" + ("" if seal == "its own" else ", seal")
    copied = f"SELECT {columns} FROM counterfoil_streams WHERE id = ?"
    sql(log, f"UPDATE counterfoil_streams SET ({columns}) = ({copied}) WHERE id = ?", real, target)
    [(stream, _, problem)] = await findings(log)
    assert stream == "run/solo" and "seal doesn't match" in problem


async def test_what_was_erased_cannot_come_back_unseen(log):
    [session] = names(log, "session/")
    solo, second = saved(log, "run/solo"), saved(log, "run/second")
    await erase_ann(log)
    bare = saved(log, session)
    async with utility(log) as app:
        await app.run("Anew", user=ANN, session="chat", run_id="anew")
    line = (await cli("checkpoint", "--db", log)).out
    for restore in (solo, second, bare):
        restore()
    found = [f"{stream}: {problem}" for stream, _, problem in await findings(log, "--checkpoint", line)]
    assert "run/solo: it is back, though checkpoint 1 saw it erased" in found
    assert "run/second: the run before it in its session, first, was erased, and this was not" in found
    assert f"{session}: it was rolled back: checkpoint 1 saw 2 events" in found


async def test_a_rollback_is_still_found_after_the_run_is_erased(db):
    async with utility(db) as app:
        await app.run(REFUND, user=ANN, run_id="r")
    roll_back = saved(db, "run/r")
    await cli("cancel", "r", "--reason", "Fraud", "--db", db)
    line = (await cli("checkpoint", "--db", db)).out
    roll_back()
    await cli("cancel", "r", "--reason", "Typo", "--db", db)
    await erase_ann(db)
    assert await findings(db, "--checkpoint", line) == [
        ("run/r", 1, "what was erased is not what checkpoint 1 saw")
    ]
