import asyncio
import shutil
from contextlib import aclosing

import pytest

from counterfoil.store import Store, StoreError, copy
from tests.servers import PASSWORD
from tests.store.helpers import head_of, on_file, on_postgres, put, shared, sql

pytestmark = pytest.mark.anyio


async def fed(store, after=None):
    """The bodies, and the cursor to go on from."""
    items = [item async for item in store.feed("run/", after=after)]
    return [record.body for _, record in items], items[-1][0] if items else after


async def test_a_reader_goes_on_from_any_cursor(store):
    assert await fed(store) == ([], None)
    many = [b"%d" % number for number in range(40)]
    await store.append(put("run/b", b"b1"))
    await store.append(put("other/a", *many))
    await store.append(put("run/a", *many))
    await store.append(put("run/b", b"b2", after=head_of(b"b1")))
    items = [item async for item in store.feed("run/")]
    assert [record.body for _, record in items] == [b"b1", *many, b"b2"]
    assert items[-1][1] == (await store.read("run/b")).records[-1]
    for position in 0, 8, 41:
        assert [item async for item in store.feed("run/", after=items[position][0])] == items[position + 1 :]


@shared
async def test_a_follower_hears_another_handle(store):
    async with Store(store) as other, aclosing(store.feed("run/", follow=True)) as items:
        for name in "ab":
            item, _ = await asyncio.gather(anext(items), other.append(put(f"run/{name}", b"1")))
            assert item[1].stream == f"run/{name}"


async def test_replacing_the_newest_records_hides_no_later_one(store):
    await store.append(put("run/a", b"1", b"2", b"3"))
    _, cursor = await fed(store)
    await store.replace(put("run/a", b"gone", after=head_of(b"1", b"2", b"3")))
    await store.append(put("run/b", b"4", b"5", b"6"))
    await store.scrub()
    assert (await fed(store, cursor))[0] == [b"gone", b"4", b"5", b"6"]


@on_postgres
async def test_a_late_commit_is_waited_for_and_other_transactions_are_not(store, location):
    import asyncpg

    slow, unrelated = await asyncpg.connect(location), await asyncpg.connect(location)
    try:
        await unrelated.execute("BEGIN; CREATE TABLE unrelated (a int)")
        await store.append(put("run/slow", b"first"))
        _, cursor = await fed(store)
        await slow.execute(
            "BEGIN; INSERT INTO counterfoil_events SELECT stream, 2, 'late', hash FROM counterfoil_events"
        )
        await store.append(put("run/quick", b"early"))
        reading = asyncio.create_task(fed(store, cursor))
        await asyncio.wait([reading], timeout=0.3)  # time in which a careless reader would pass it by
        await slow.execute("COMMIT")
        assert (await reading)[0] == [b"late", b"early"]
    finally:
        await slow.close()
        await unrelated.close()


@on_postgres
async def test_a_store_from_before_the_feed_gets_one_when_its_owner_opens_it(server, location, tmp_path):
    async with Store(location) as store:
        await store.append(put("run/a", b"a1"))
        await store.append(put("run/b", b"b1"))
        await store.append(put("run/a", b"a2", after=head_of(b"a1")))
    await sql(location, "ALTER TABLE counterfoil_events DROP ordinal")
    schema = location.rpartition("=")[2]
    for statement in (
        f"CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'",
        f"GRANT USAGE ON SCHEMA {schema} TO {schema}",
        f"GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {schema}",
        f"GRANT ALL ON ALL SEQUENCES IN SCHEMA {schema} TO {schema}",
    ):
        await sql(location, statement)

    async with Store(location.replace("//counterfoil:", f"//{schema}:")) as guest:
        with pytest.raises(StoreError, match="Open it for writing once"):
            await fed(guest)
        async with Store(location, read_only=True) as reader, Store(tmp_path / "copy.db") as target:
            await copy(reader, target)
            assert (await fed(target))[0] == [b"a1", b"a2", b"b1"]
        async with Store(location):
            await guest.append(put("run/c", b"c1"))
        assert (await fed(guest))[0] == [b"a1", b"a2", b"b1", b"c1"]


@on_postgres
async def test_a_cursor_survives_a_copy_to_sqlite_and_back(store, server, tmp_path):
    await store.append(put("run/a", b"1", b"2"), put("run/b", b"3"))
    await store.replace(put("run/a", b"gone", after=head_of(b"1", b"2")))
    _, cursor = await fed(store)
    async with Store(tmp_path / "copy.db") as file, Store(await server.new_schema()) as back:
        await copy(store, file)
        await file.append(put("run/c", b"4"))
        await copy(file, back)
        await back.append(put("run/d", b"5"))
        assert (await fed(back, cursor))[0] == [b"4", b"5"]


@on_file
async def test_a_cursor_that_the_store_does_not_lead_to_is_refused(location):
    async with Store(location) as store:
        await store.append(put("run/a", b"1"))
    shutil.copy(location, f"{location}.backup")
    async with Store(location) as store:
        await store.append(put("run/b", b"2"))
        _, cursor = await fed(store)
    async with Store(f"{location}.backup") as restored, Store(":memory:") as another:
        for name in "run/c", "run/d":
            with pytest.raises(StoreError, match="backup"):
                await fed(restored, cursor)
            await restored.append(put(name, b"3"))
        for wrong in cursor, "", "7", 7, f"{another.id[:8]}-{'9' * 30}-00000000":
            with pytest.raises(StoreError, match="not a cursor"):
                await fed(another, wrong)


@on_file
async def test_a_page_takes_as_many_steps_in_a_larger_store(store):
    steps, counts = [], []
    for name, size in ("run/a", 50), ("run/b", 5000):
        await store.append(put(name, *[b"x"] * size))
        cursor = [cursor async for cursor, _ in store.feed("run/")][-20]
        store._db._reader.file.db.set_progress_handler(lambda: steps.append(1), 1)
        assert len((await fed(store, cursor))[0]) == 19
        store._db._reader.file.db.set_progress_handler(None, 1)
        counts.append(len(steps))
        steps.clear()
    assert 0 < counts[1] < 1.2 * counts[0]
