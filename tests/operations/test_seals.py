"""Whatever reads a run checks its seal, and says what it could not check."""

import json
from functools import partial
from pathlib import Path

import pytest

from counterfoil.credentials import Keys
from counterfoil.orchestrator import LogError
from tests.operations.support import cli, delete, utility
from tests.world import ANN, rewrite

pytestmark = pytest.mark.anyio


def replacing(old, new):
    def edit(events):
        assert old in json.dumps(events)
        events[:] = json.loads(json.dumps(events).replace(old, new))

    return edit


@pytest.fixture(params=["with the key file", "without it"])
def readable(request, log, monkeypatch):
    monkeypatch.chdir(log.parent)
    if request.param == "without it":
        Path(f"{log}.keys").unlink()
    return log


async def test_a_run_that_was_edited_and_hashed_again_is_never_shown(readable, caplog):
    rewrite(readable, "run/solo", replacing("Done, after", "Forged, after"))
    async with utility(readable) as app:
        for read in app.get, app.view, app.what_if, partial(app.explain, call_id="g1-1-1"):
            with pytest.raises(LogError, match="seal doesn't match"):
                await read("solo")
        assert [run.id for run in await app.runs()] == ["second", "first"] and await app.calls() == []
        assert caplog.text.count("run/solo") == 2
        assert "seal doesn't match" in (await app.replay("solo")).divergences[-1].message
    for words, code in {
        "runs": 0,
        "calls --count tool": 0,
        "show solo": 2,
        "show solo --at 5": 2,
        "view solo -o page.html": 2,
        "replay solo": 1,
        "replay --all": 1,
        "replay solo --without *:*:*": 1,
    }.items():
        result = await cli(*words.split(), "--db", readable)
        assert result.code == code and "seal doesn't match" in result.out + result.err, words
        assert "Forged" not in result.out and "Identical" not in result.out


async def test_the_graph_and_the_session_that_a_run_rests_on_are_checked(readable):
    async with utility(readable) as app:
        rewrite(readable, "run/first", replacing("Hello", "Forged"))
        assert "run/first" in (await app.replay("second")).divergences[0].message
        page = await app.view("second")
        assert "Forged" not in page and "seal doesn't match" in page
    rewrite(readable, "relations/default", replacing("order:7", "order:9"))
    async with utility(readable) as app:
        for read in app.replay, app.view, app.what_if, partial(app.explain, call_id="g1-1-1"):
            with pytest.raises(LogError, match="relations/default"):
                await read("solo")


async def test_a_forged_tombstone_is_no_erasure(readable):
    def bury(events):
        events[:] = [{"type": "stream.erased", "v": 1, "at": 0, "events": 1, "hash": ""}]

    rewrite(readable, "run/solo", bury)
    for words in "replay solo", "replay --all":
        result = await cli(*words.split(), "--db", readable)
        assert result.code == 1 and "run/solo" in result.out


async def test_a_planted_key_fools_only_a_reader_without_keys_who_is_told_so(log):
    planted = Keys.generate()
    published = {"type": "key.published", "v": 1, "at": 0, "jwk": planted.jwks()["keys"][0]}
    rewrite(log, "keys", lambda events: events.append(published), keys=planted)
    rewrite(log, "run/solo", replacing("Done, after", "Forged, after"), keys=planted)
    moved = Path(f"{log}.keys").rename(log.with_name("moved"))
    fooled = await cli("runs", "--json", "--db", log)
    assert "Forged" in fooled.out and fooled.err.count("log's own keys") == 1
    careful = await cli("runs", "--json", "--db", log, "--keys", moved)
    assert "Forged" not in careful.out and "not trusted" in careful.err and "own keys" not in careful.err


async def test_a_log_with_no_key_to_check_it_is_refused_and_gets_none(log):
    Path(f"{log}.keys").unlink()
    delete(log, "keys")
    async with utility(log) as app:
        with pytest.raises(LogError, match="publishes no key"):
            await app.get("solo")
    assert not Path(f"{log}.keys").exists()


async def test_a_reader_without_keys_follows_a_rotation(log, caplog):
    async with utility(log, keys=log.with_name("elsewhere")) as reader:
        await reader.get("solo")
        assert (await cli("keys", "rotate", "--db", log)).code == 0
        async with utility(log) as app:
            await app.run("Later", user=ANN, run_id="later")
        assert (await reader.get("later")).prompt == "Later"
    assert caplog.text.count("log's own keys") == 1


async def test_an_exported_file_is_read_with_a_word_on_its_keys(log):
    path = log.with_name("solo.json")
    assert (await cli("export", "solo", "-o", path, "--db", log)).code == 0
    result = await cli("replay", path)
    assert result.code == 0 and "with its own keys" in result.err
