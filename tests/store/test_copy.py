import asyncio

import pytest

from counterfoil.store import Entry, Store, StoreError, copy
from tests.store.helpers import bodies, head_of, on_file, put

pytestmark = pytest.mark.anyio

LABEL = ("tool", "read")


async def fill(store):
    entries = [Entry(b"\0\xff", (LABEL,)), Entry(b"")]
    rest = {"seal": b"\0seal", "state": "done", "labels": [("user", "ann")]}
    await store.append(*(put(f"run/{n}", *entries, at=n % 7 + 0.1, **rest) for n in range(600)), put("bare"))


async def everything(store):
    return (
        store.id,
        await store.streams("", limit=1000),
        await store.streams("run/", labels=[("user", "ann")], states=["done"], limit=1000),
        await store.find([LABEL], limit=1000),
        [(await store.read(name), await store.index(name)) for name in ("run/0", "run/599", "bare")],
    )


@pytest.mark.long
async def test_a_copy_there_and_back_changes_nothing(store, tmp_path):
    async with Store(tmp_path / "source.db") as source:
        await fill(source)
    reports = []
    async with Store(source.path, read_only=True) as source, Store(tmp_path / "back.db") as back:
        await copy(source, store, lambda *report: reports.append(report))
        await copy(store, back)
        assert await everything(source) == await everything(store) == await everything(back)
    assert reports == [(500, 1200), (1000, 1200), (1200, 1200)]
    await store.append(put("run/new", b"1", at=6.1), put("run/0", b"3", after=head_of(b"\0\xff", b"")))
    assert (await store.streams("run/"))[0].name == "run/new"


async def test_a_target_that_has_streams_is_refused(store):
    await store.append(put("mine", b"1"))
    before = await everything(store)
    async with Store(":memory:") as source:
        for origin in source, store:
            with pytest.raises(StoreError, match="Copy into a new store"):
                await copy(origin, store)
    assert await everything(store) == before


async def test_an_interrupted_copy_leaves_the_target_empty_and_can_be_repeated(store):
    before = await everything(store)
    async with Store(":memory:") as source:
        await fill(source)
        task = asyncio.create_task(copy(source, store, lambda *_: task.cancel()))
        await asyncio.wait([task])
        assert task.cancelled()
        assert await everything(store) == before
        with pytest.raises(StoreError, match=r"undone.*BrokenPipeError"):
            await copy(source, store, broken_terminal)
        await copy(source, store)
        assert await everything(store) == await everything(source)


def broken_terminal(*_):
    raise BrokenPipeError


async def test_a_copy_of_a_live_store_is_one_snapshot(store):
    async def write():
        while not task.done():
            await store.append(put("live", b"x", after=await store.head("live")))

    await fill(store)
    async with Store(":memory:") as target:
        task = asyncio.create_task(copy(store, target))
        await asyncio.gather(task, write())
        assert len(await bodies(target, "live")) < len(await bodies(store, "live"))


@on_file
async def test_a_writer_that_arrives_during_an_unlocked_copy_fails_it(location):
    async with Store(location) as source:
        await fill(source)
    async with Store(location, read_only=True) as source, Store(":memory:") as target:
        with pytest.raises(StoreError, match="during the copy"):
            await copy(source, target, lambda *_: source.path.touch())
        assert await target.streams("") == []
