"""A tenant's graph in a real database: large changes, snapshots, and a stream that was put back."""

import asyncio
import gc
import json
import time
import tracemalloc
import zlib
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager, suppress

import pytest

from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import Limits, LogError
from counterfoil.relations import InvalidRequest, InvalidTuple, RelationTuple
from counterfoil.store import EMPTY, Append, Entry, Store, chain, copy
from tests.operations.support import READS, cli, sql, utility
from tests.world import ANN, ANNS_ORDERS, MODEL, QUERY, reasons

pytestmark = pytest.mark.anyio

RELATIONS, SNAPSHOT = "relations/default", "snapshot/default"
ANNS_SEVEN = ANNS_ORDERS[:1]
KEYS = Keys.generate()


def orders(count, user="user:zed", start=100):
    return [(user, "viewer", f"order:{n}") for n in range(start, start + count)]


class Database:
    """What someone with access to the tables can do."""

    def __init__(self, location, server):
        self.location, self._server = location, server

    def app(self, **options):
        return utility(self.location, keys=KEYS, **options)

    async def sql(self, query, *parameters):
        if self._server:
            return await self._server.sql(self.location, query, *parameters)
        return sql(self.location, query.replace("$", "?"), *parameters)

    async def saved(self, name):
        """A function that puts a stream back to where it ends now, seal and all."""
        [row] = await self.sql("SELECT id, seq, hash, seal FROM counterfoil_streams WHERE name = $1", name)

        async def restore():
            await self.sql("DELETE FROM counterfoil_events WHERE stream = $1 AND seq > $2", *row[:2])
            await self.sql(
                "UPDATE counterfoil_streams SET seq = $2, hash = $3, seal = $4 WHERE id = $1", *row
            )

        return restore

    async def delete(self, name):
        for (id,) in await self.sql("SELECT id FROM counterfoil_streams WHERE name = $1", name):
            await self.sql("DELETE FROM counterfoil_events WHERE stream = $1", id)
            await self.sql("DELETE FROM counterfoil_streams WHERE id = $1", id)

    async def damage(self, name, seq):
        stream = "(SELECT id FROM counterfoil_streams WHERE name = $1)"
        query = f"UPDATE counterfoil_events SET body = $3 WHERE stream = {stream} AND seq = $2"
        await self.sql(query, name, seq, b"{}")

    async def events(self, name):
        async with Store(self.location) as store:
            return [json.loads(record.body) for record in (await store.read(name)).records]

    async def replace(self, name, events, keys):
        entries, head = [Entry(json.dumps(event).encode()) for event in events], EMPTY
        for entry in entries:
            head = chain(head, entry.body)
        async with Store(self.location) as store:
            seal = keys.sign(f"{store.id}\n{name}\n{head.seq}\n{head.hash.hex()}".encode())
            await store.replace(Append(name, await store.head(name), entries, 0, seal))

    async def snapshot_text(self):
        parts = (await self.events(SNAPSHOT))[1:]
        return "".join(zlib.decompress(b64decode(part["lines"])).decode() for part in parts)

    async def forge_snapshot(self, keys):
        """So that Ann may see order 9, in place of order 8."""
        text = (await self.snapshot_text()).replace("order:8 ", "order:9 ").replace("order:8\t", "order:9\t")
        lines = "".join(sorted(text.splitlines(keepends=True))).encode()
        first, part = await self.events(SNAPSHOT)
        await self.replace(
            SNAPSHOT, [first, part | {"lines": b64encode(zlib.compress(lines)).decode()}], keys
        )


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def server(request):
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture
async def database(server, db):
    return Database(await server.new_schema() if server else db, server)


@pytest.fixture
async def large(database):
    """Revision 2 has Ann's orders 7 and 8, and revision 3 enough others to be worth a snapshot."""
    async with database.app() as app:
        await app.relations.write(ANNS_ORDERS)
        await app.relations.write(orders(600))
    assert (await database.events(SNAPSHOT))[0]["revision"] == 3
    return database


async def streams_at_fault(app, **options):
    return [finding.stream for finding in (await app.verify(**options)).findings]


async def test_a_tenant_opens_from_its_snapshot_and_the_changes_after_it(large):
    async with large.app() as app:
        await app.relations.write([("user:ann", "viewer", "order:9")], delete=ANNS_SEVEN)
    await large.damage(RELATIONS, 2)  # so that it can't have been read
    async with large.app() as app:
        assert await app.relations.list_objects("user:ann", "viewer", "order") == ["order:8", "order:9"]
        assert len(await app.relations.list_objects("user:zed", "viewer", "order")) == 600
        assert RELATIONS in await streams_at_fault(app)


async def test_a_log_without_snapshots_gets_one_when_a_tenant_is_first_opened(large):
    await large.delete(SNAPSHOT)
    async with large.app() as app:
        assert await app.relations.check("user:ann", "viewer", "order:7")
        assert await app.verify()
    assert (await large.events(SNAPSHOT))[0]["revision"] == 3


async def test_callers_that_keep_giving_up_still_get_a_tenant_opened(database):
    async with database.app() as app:
        await app.relations.write(orders(10_000))
    await database.delete(SNAPSHOT)
    async with database.app() as app:
        for _ in range(300):
            with suppress(TimeoutError):
                async with asyncio.timeout(0.03):  # far less than opening takes
                    assert await app.relations.check(*orders(1)[0])
                    return
    pytest.fail("each try began again from nothing")


async def test_a_snapshot_holds_only_the_live_tuples(large):
    async with large.app() as app:
        await app.relations.delete(orders(600))
    text = await large.snapshot_text()
    assert "user:ann" in text and "user:zed" not in text


async def test_every_revision_is_still_reached(large, tmp_path):
    async with large.app() as app:
        run = await app.run(READS, user=ANN)
        await app.relations.delete([*ANNS_SEVEN, *orders(600)])
    async with large.app() as app:
        allowed = [bool(await app.relations.check(*ANNS_SEVEN[0], revision=n)) for n in range(5)]
        assert allowed == [False, False, True, True, False]
        with pytest.raises(InvalidRequest, match="from 0 to 4"):
            await app.relations.check(*ANNS_SEVEN[0], revision=5)
        await app.export(run.id, tmp_path / "run.json")
        assert (await app.replay(run.id)).identical and (await app.replay(tmp_path / "run.json")).identical
        assert (await app.what_if(run.id, remove=ANNS_SEVEN)).flips
    question = "relations", "check", *ANNS_SEVEN[0], "--db", large.location
    assert [(await cli(*question, *at)).code for at in [(), ("--at", 3)]] == [1, 0]


async def damaged(database):
    await database.damage(SNAPSHOT, 2)


async def cut_short(database):
    await database.sql(
        "DELETE FROM counterfoil_events WHERE seq = 2 AND stream = "
        "(SELECT id FROM counterfoil_streams WHERE name = $1)",
        SNAPSHOT,
    )


async def forged(database):
    await database.forge_snapshot(Keys.generate())


async def of_another_history(database):
    """As after a restore of the relation stream alone: it is sealed, and has Ann's order 9."""
    restore = await database.saved(RELATIONS)
    async with database.app() as app:
        await app.relations.write([("user:ann", "viewer", "order:9"), *orders(600, start=1000)])
    stale = await database.events(SNAPSHOT)
    await restore()
    async with database.app() as app:
        await app.relations.write(orders(1, start=5000))
    await database.replace(SNAPSHOT, stale, KEYS)


@pytest.mark.parametrize("spoil", [damaged, cut_short, forged, of_another_history])
async def test_a_faulty_snapshot_changes_no_decision_and_is_reported_until_a_write_replaces_it(
    large, spoil, caplog
):
    await spoil(large)
    caplog.clear()
    async with large.app() as app:
        assert reasons(await app.run(READS, user=ANN)) == ["relation"]
        assert await app.relations.list_objects("user:ann", "viewer", "order") == ["order:7", "order:8"]
        assert SNAPSHOT in caplog.text
        assert await streams_at_fault(app) == [SNAPSHOT]
        await app.relations.write(orders(1, start=6000))
        assert await app.verify()


async def test_a_snapshot_that_was_forged_with_the_real_key_is_found_by_verify_and_by_replay(large):
    await large.forge_snapshot(KEYS)
    async with large.app() as app:
        run = await app.run(READS, user=ANN)
        assert await streams_at_fault(app) == [SNAPSHOT]
        assert not (await app.replay(run.id)).identical


async def test_an_erased_run_leaves_nothing_in_a_snapshot(large):
    guest = Principal("user:guest", {QUERY})
    async with large.app() as app:
        await app.run("My secret", user=guest, session="private")
        await app.relations.write(orders(600, start=1000))
        await app.erase(user=guest)
        assert await app.verify()
    stored = await large.snapshot_text() + json.dumps(await large.events(SNAPSHOT))
    assert "order:1599" in stored and not any(word in stored for word in ["secret", "guest", "private"])


async def test_checkpoints_and_copies_outlast_the_snapshots_that_they_saw(large, tmp_path):
    async with large.app() as app:
        line = await app.checkpoint()
        await app.relations.write(orders(600, start=1000))
        assert await app.verify(checkpoint=line)
    async with Store(large.location) as source, Store(tmp_path / "copy.db") as target:
        await copy(source, target)
    async with utility(tmp_path / "copy.db", keys=KEYS) as app:
        await app.relations.write(orders(600, start=2000))
        assert await app.verify(checkpoint=line)
        assert len(await app.relations.list_objects("user:zed", "viewer", "order")) == 1800


async def test_two_processes_that_write_at_once_keep_one_sound_snapshot(database):
    async def write(app, start):
        for batch in range(5):
            await app.relations.write(orders(300, start=start + 300 * batch))

    async with database.app() as first, database.app() as second:
        await asyncio.gather(write(first, 0), write(second, 10_000))
    async with database.app() as app:
        assert len(await app.relations.list_objects("user:zed", "viewer", "order")) == 3000
        assert await app.verify()


async def test_an_idle_tenant_leaves_memory_and_comes_back_as_it_was(db, monkeypatch):
    monkeypatch.setattr("counterfoil.orchestrator.log.follower.IDLE_SECONDS", 0.2)
    async with utility(db) as app:
        await app.relations.write(orders(3000, user="user:" + "z" * 400))
    async with utility(db) as app:
        tracemalloc.start()
        try:
            assert not await app.relations.check("user:ann", "viewer", "order:7")
            assert tracemalloc.get_traced_memory()[0] > 2_000_000
            async with asyncio.timeout(20):
                while tracemalloc.get_traced_memory()[0] > 1_000_000:
                    await asyncio.sleep(0.05)
        finally:
            tracemalloc.stop()
        assert await app.relations.check("user:" + "z" * 400, "viewer", "order:100")


CONDITIONAL = MODEL.replace("viewer: [user]", "viewer: [user, user with tagged]") + (
    "condition tagged(tags: map<string>, tag: string) { tag in tags }\n"
)


async def test_a_large_change_is_stored_as_one_event_whatever_its_parameters_hold(db):
    tags = {'"write":[': '"],["', "write": "]", "é\n\t": "水"}
    tricky = [RelationTuple(*triple, "tagged", {"tags": tags}) for triple in orders(300, start=1000)]
    async with utility(db, keys=KEYS) as app:
        await app.relations.set_model(CONDITIONAL)
        await app.relations.write([*orders(300), *tricky], delete=orders(150, user="user:bob"))
    database = Database(db, None)
    change = (await database.events(RELATIONS))[-1]["change"]
    assert (len(change["delete"]), len(change["write"])) == (150, 600)
    assert change["write"][-1] == [*tricky[-1][:4], {"tags": tags}]
    await database.delete(SNAPSHOT)
    for _ in "from the stream", "from the snapshot":
        async with utility(db, keys=KEYS) as app:
            found = await app.relations.list_objects("user:zed", "viewer", "order", params={"tag": "é\n\t"})
            assert len(found) == 600


async def test_a_large_change_is_refused_whole_for_a_fault_anywhere_in_it(db):
    twice = RelationTuple(*orders(1)[0], "tagged", {"tags": {}})
    async with utility(db) as app:
        await app.relations.set_model(CONDITIONAL)
        for last, cause in [(twice, "given twice"), (("user:ann", "boss", "order:1"), "no relation")]:
            with pytest.raises(InvalidTuple, match=cause):
                await app.relations.write([*orders(500), last])
        assert await app.relations.list_objects("user:zed", "viewer", "order") == []


async def test_a_tuple_of_an_earlier_model_can_be_deleted_twice_and_a_misspelt_one_is_refused(large):
    async with large.app() as app:
        await app.relations.set_model(MODEL.replace("define viewer: [user]", "define viewer: auditor"))
        await app.relations.delete(orders(600))
    async with large.app() as app:
        await app.relations.delete(orders(1))
        with pytest.raises(InvalidTuple):
            await app.relations.delete([("user:zed", "veiwer", "order:100")])


async def put_back_and_write_on(database, restore):
    await restore()
    async with database.app() as other:
        await other.relations.write([("user:bob", "viewer", "order:1")])


async def test_a_stream_that_was_put_back_and_written_on_is_found_by_the_runs_that_read_it(database):
    async with database.app() as app:
        await app.relations.write(ANNS_ORDERS)
        restore = await database.saved(RELATIONS)
        await app.relations.delete([("user:ann", "viewer", "order:8")])
        run = await app.run(READS, user=ANN)  # whose calls come out the same with or without that tuple
    await put_back_and_write_on(database, restore)
    async with database.app() as app:
        replay = await app.replay(run.id)
        assert not replay.identical and "put back" in replay.divergences[-1].message
        [finding] = (await app.verify()).findings
        assert finding.stream == f"run/{run.id}" and "revision 3 of relations/default" in finding.problem
        with pytest.raises(LogError, match="put back"):
            await app.what_if(run.id, remove=ANNS_SEVEN)


@pytest.mark.parametrize("idle", [False, True])
async def test_a_process_refuses_a_stream_that_was_put_back_behind_it(database, idle, monkeypatch):
    if idle:
        monkeypatch.setattr("counterfoil.orchestrator.log.follower.IDLE_SECONDS", 0.05)
    async with database.app() as app:
        await app.relations.write(ANNS_ORDERS)
        restore = await database.saved(RELATIONS)
        await app.relations.delete(ANNS_SEVEN)
        await put_back_and_write_on(database, restore)
        await asyncio.sleep(0.1 * idle)
        with pytest.raises(LogError, match="put back"):
            await app.run(READS, user=ANN)


@asynccontextmanager
async def stalls():
    """Gives the loop's processor time between its turns, so that a busy machine adds nothing."""
    found = []

    async def tick():
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            found.append(time.thread_time() - before)

    gc.collect()
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    yield found
    await asyncio.sleep(0.005)
    ticker.cancel()


@pytest.mark.long
async def test_a_large_tenant_stalls_nothing_and_fails_no_run_of_another(database):
    async def permissions(user, wanted):
        await asyncio.sleep(0.02)
        return {QUERY}

    options = {"permission_source": permissions, "limits": Limits(host_seconds=0.5)}
    ann = Principal(ANN.id)
    many, big = orders(150_000), Principal("user:zed", tenant="big")
    async with database.app(**options) as app:
        await app.relations.write([*ANNS_ORDERS, ("user:ann", "viewer", "order:9")])
        await app.run(READS, user=ann)  # so that nothing is imported or compiled later
        async with stalls() as while_writing:
            await app.relations.tenant("big").write(many)
            await app.relations.tenant("big").delete(many[:100_000])
    await database.delete("snapshot/big")
    async with database.app(**options) as app, stalls() as while_opening:
        first = asyncio.create_task(app.run('[["get_water_order", {"order_id": 150000}]]', user=big))
        others = []
        while not first.done():
            others.append(await app.run(READS, user=ann))
    assert [reasons(run) for run in [await first, *others]] == [[]] * (1 + len(others))
    assert max(while_writing) < 0.1 and max(while_opening) < 0.1
    assert len(others) > 1
