"""Waiting for a stream to change."""

import asyncio
from contextlib import aclosing

import pytest

from counterfoil.store import EMPTY, Store, StoreError, watcher
from tests.store.helpers import head_of, on_file, on_postgres, put, shared, sql

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """So that only a real hint can wake a waiter."""
    monkeypatch.setattr(watcher, "FALLBACK_SECONDS", 3600)


async def waiting(store, stream, known=EMPTY):
    """A task whose first look has found no change."""
    task = asyncio.create_task(store.wait_for_change(stream, known))
    await asyncio.sleep(0)
    await store.wait_for_change("absent", head_of(b"stale"))
    assert not task.done()
    return task


async def listening(store):
    """Hear the hint that says that other handles' appends will now be heard."""
    changes = store.watch("run/")
    assert [await anext(changes), await anext(changes)] == [None, None]
    return changes


async def test_a_head_that_differs_already_is_given_at_once(store):
    await store.append(put("a", b"1"))
    assert await store.wait_for_change("a", EMPTY) == head_of(b"1")
    assert await store.wait_for_change("absent", head_of(b"1")) == EMPTY


async def test_an_append_wakes_the_waiters_of_its_own_stream_only(store):
    first, second, cancelled, other = [await waiting(store, name) for name in "aaab"]
    cancelled.cancel()
    await store.append(put("a", b"1"), put("b", state="the same head"))
    assert await first == await second == head_of(b"1")
    assert not other.done()
    await store.replace(put("b", b"2"))
    assert await other == head_of(b"2")


@shared
@pytest.mark.parametrize("read_only", [False, True])
async def test_no_append_of_another_handle_is_missed(read_only, store, location):
    async def follow(name):
        head = EMPTY
        while head.seq < 5:
            head, before = await other.wait_for_change(name, head), head
            assert head.seq > before.seq

    async def write(name):
        for n in range(5):
            await store.append(put(name, b"x", after=head_of(*[b"x"] * n)))

    async with Store(location, read_only=read_only) as other:
        await asyncio.gather(*(job(f"run/{n}") for n in range(10) for job in (follow, write)))


@shared
async def test_a_prefix_is_told_the_names_of_its_streams_however_many_and_long(store, location):
    names = {f"run/{n}" + '"水\n' * 200 for n in range(30)}
    await store.append(put("before", b"1"))
    async with Store(location) as other, aclosing(await listening(other)) as changes:
        await store.append(put("session/1", b"1"), *(put(name, b"1") for name in names))
        heard = set()
        while heard != names:
            heard |= await anext(changes)
            assert heard <= names


@shared
async def test_idle_waiters_are_not_read_again_when_other_streams_change(store, location, monkeypatch):
    await store.append(put("before", b"1"))
    async with Store(location) as other, aclosing(await listening(other)):
        idle = [asyncio.create_task(other.wait_for_change(f"idle/{n}", EMPTY)) for n in range(200)]
        busy = await waiting(other, "busy")
        asked, heads = [], other._db.heads
        monkeypatch.setattr(other._db, "heads", lambda names: asked.extend(names) or heads(names))
        await store.append(put("busy", b"1"))
        await busy
        assert asked == ["busy"]
    assert all(isinstance(end, StoreError) for end in await asyncio.gather(*idle, return_exceptions=True))


@on_file
async def test_a_replaced_last_record_is_noticed(store, location):
    await store.append(put("a", b"1"))
    async with Store(location) as other, aclosing(await listening(other)):
        task = await waiting(other, "a", head_of(b"1"))
        await store.replace(put("a", b"2", after=head_of(b"1")))
        assert await task == head_of(b"2")


@shared
async def test_a_writer_that_gives_no_hint_is_noticed_by_the_fallback(store, location, monkeypatch):
    monkeypatch.setattr(watcher, "FALLBACK_SECONDS", 0.05)
    await store.append(put("a", b"1"))
    task = await waiting(store, "a", head_of(b"1"))
    await sql(location, "UPDATE counterfoil_streams SET seq = 2")
    assert (await task).seq == 2


@on_postgres
@pytest.mark.long
async def test_a_change_that_nobody_heard_during_a_restart_is_not_lost(store, server, location):
    await store.append(put("a", b"1"))
    async with aclosing(await listening(store)) as changes:
        task = await waiting(store, "a", head_of(b"1"))
        await sql(location, "UPDATE counterfoil_streams SET seq = 2")
        await server.restart()
        assert (await task).seq == 2
        assert await anext(changes) is None
        async with Store(location) as other:
            await other.append(put("run/1", b"1"))
        assert await anext(changes) == {"run/1"}


async def test_closing_the_store_ends_every_wait(store):
    async def follow():
        async for _ in store.watch(""):
            pass

    tasks = asyncio.create_task(follow()), await waiting(store, "a")
    await store.close()
    for task in tasks:
        with pytest.raises(StoreError, match="was closed while"):
            await task
    with pytest.raises(StoreError, match="is not open"):
        await store.wait_for_change("a", EMPTY)


async def test_waiting_on_an_impossible_name_is_refused(store):
    with pytest.raises(StoreError, match="would never change"):
        await store.wait_for_change("a\0", EMPTY)
