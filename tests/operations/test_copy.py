import pytest

from tests.operations.support import REFUND, cli, contents, findings, sql, utility
from tests.servers import PASSWORD
from tests.world import ANN, APPROVE

pytestmark = pytest.mark.anyio


@pytest.mark.long
async def test_a_log_goes_to_postgresql_is_operated_there_and_comes_back(log, postgres):
    url, keys, back = await postgres.new_schema(), f"{log}.keys", log.with_name("back.db")
    line, printed = (await cli("checkpoint", "--db", log)).out, []

    async def succeeds(*words):
        printed.append(result := await cli(*words))
        assert result.code == 0, result
        return result.out

    assert "signing key was not copied" in await succeeds("copy", log, url)
    assert await findings(url, "--checkpoint", line) == []
    async with utility(url, keys=keys) as app:
        assert (await app.replay("solo")).identical
        await app.run(REFUND, user=ANN, session="chat", run_id="third")
    printed.append(await cli("cancel", "third", "--db", url))
    assert "--keys" in printed[-1].err
    there = "--db", url, "--keys", keys
    assert "third g1-3-1" in await succeeds("approvals", *there)
    await succeeds("approve", "third", "g1-3-1", "--by", "user:boss", "--permission", APPROVE, *there)
    await succeeds("keys", "rotate", *there)
    printed.append(await cli("erase", "--user", "user:ann", "--yes", *there))
    assert "Erased 1 run." in printed[-1].out and "VACUUM FULL" in printed[-1].out
    later = await succeeds("checkpoint", *there)
    assert await findings(url, "--checkpoint", later) == []

    assert f"{back}.keys" in await succeeds("copy", url, back)
    assert await findings(back, "--checkpoint", later) == []
    async with utility(back, keys=keys) as app:
        assert (await app.resume("third")).status == "completed"
        assert (await app.replay("third")).identical
    await postgres.sql(url, "DELETE FROM counterfoil_stream_labels")
    assert len(await findings(url)) == 3

    for words in ([log, url], [url, url], [log, back, url], [url.replace("/postgres?", "/absent?"), back]):
        printed.append(await cli("copy", *words))
        assert printed[-1].code == 2
    assert PASSWORD not in repr(printed)


async def test_a_copy_has_every_hash_and_leaves_the_source_alone(log, tmp_path):
    (folder := tmp_path / "new").mkdir()
    before, query = contents(tmp_path), "SELECT * FROM counterfoil_events ORDER BY stream, seq"
    result = await cli("copy", log, copy := folder / "copy.db")
    assert contents(tmp_path) == before
    assert sql(copy, query) == sql(log, query) and f"Copied {len(sql(log, query))} events" in result.out
    assert await findings(copy) == []


async def test_a_store_that_is_in_use_is_not_overwritten(log):
    async with utility(other := log.with_name("other.db")) as app:
        await app.run("Mine", run_id="mine")
    assert "already holds streams" in (await cli("copy", log, other)).err
    assert await findings(other, "mine") == []
    assert (await cli("copy", log, ":memory:")).code == 2
