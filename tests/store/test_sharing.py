"""Several handles and processes on one store."""

import asyncio
import signal
import sys

import anyio
import pytest

from counterfoil.store import Store, StoreError
from tests.store.helpers import bodies, head_of, on_file, output, process, put, shared

pytestmark = pytest.mark.anyio


RACERS = """
import asyncio, multiprocessing, sys
from counterfoil.store import *
from counterfoil.store import schema

async def append(number):
    store = Store(sys.argv[1])
    start.wait()
    async with store:
        for n in range(10):
            while True:
                entry = Entry(f"{store.id} {number} {n}".encode())
                try:
                    await store.append(Append("shared", await store.head("shared"), [entry], 1))
                    break
                except Conflict:
                    pass

# The slow imports come before the fork, so that they don't spread the starts.
schema.migration("postgresql" if "://" in sys.argv[1] else "sqlite", None)
Store(sys.argv[1])._choose()
context = multiprocessing.get_context("fork")
start = context.Barrier(4)
racers = [context.Process(target=lambda n=n: asyncio.run(append(n))) for n in range(4)]
for racer in racers:
    racer.start()
"""


@shared
async def test_processes_create_one_store_together_and_lose_no_append(location):
    result = await anyio.run_process([sys.executable, "-c", RACERS, location], check=False)
    assert result.stderr.decode() == ""
    async with Store(location, create=False) as store:
        expected = [f"{store.id} {number} {n}".encode() for number in range(4) for n in range(10)]
        assert sorted(await bodies(store, "shared")) == expected


@shared
async def test_an_append_is_seen_at_once_by_other_handles(store, location):
    async with Store(location) as other, Store(location, read_only=True) as reader:
        for n in range(20):
            under_way = asyncio.gather(other.head("a"), reader.head("a"))
            await store.append(put("a", b"x", after=head_of(*[b"x"] * n)))
            assert await other.head("a") == await reader.head("a") == head_of(*[b"x"] * (n + 1))
            await under_way


@shared
async def test_handles_that_race_for_the_same_streams_have_one_winner_each(store, location):
    async with Store(location) as other:
        for round in range(5):
            names = [f"{round}/{n}" for n in range(8)]
            for _ in ("create", "extend"):
                heads = await store.heads(names)
                calls = [store.append(put(name, b"x", after=heads[name])) for name in names]
                calls += [other.append(put(name, b"y", after=heads[name])) for name in reversed(names)]
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
                assert sorted(type(o).__name__ for o in outcomes) == ["Conflict"] * 8 + ["NoneType"] * 8
            assert len(await bodies(store, names[0])) == 2


@shared
async def test_a_killed_process_keeps_what_was_acknowledged_and_frees_its_lock(store, location):
    code = """
        async with Store(location) as store:
            assert await store.try_lock("run")
            head = EMPTY
            while True:
                await store.append(Append("a", head, [Entry(b"x")], 1), Append("b", head, [Entry(b"x")], 1))
                head = chain(head, b"x")
                print(head.seq, flush=True)
    """
    async with process(code, location) as child:
        while int(await child.stdout.readline()) < 20:
            pass
        assert await store.try_lock("run") is None
        child.send_signal(signal.SIGKILL)
        rest, _ = await child.communicate(b"")
    while not await store.try_lock("run"):
        await asyncio.sleep(0)
    heads = await store.heads(["a", "b"])
    assert heads["a"] == heads["b"]
    assert len(await bodies(store, "a")) >= int([20, *rest.split()][-1])


async def test_a_lock_has_one_holder_until_it_is_released(store):
    attempts = await asyncio.gather(*(store.try_lock("run\0\ud800") for _ in range(3)))
    [first] = filter(None, attempts)
    assert await store.try_lock("another")
    await first.release()
    assert await store.try_lock("run\0\ud800")
    await first.release()
    assert await store.try_lock("run\0\ud800") is None


@shared
async def test_closing_a_handle_frees_its_own_locks_and_no_others(store, location):
    assert await store.try_lock("kept")
    async with Store(location) as other:
        assert await other.try_lock("kept") is None
        stale = await other.try_lock("freed")
    assert await store.try_lock("freed")
    await stale.release()
    code = """
        async with Store(location) as store:
            print([bool(await store.try_lock(name)) for name in ("kept", "freed", "new")])
    """
    assert await output(code, location) == "[False, False, True]"


async def test_cancellation_leaks_no_lock(store):
    lock = await store.try_lock("released")
    with anyio.CancelScope() as scope:
        scope.cancel()
        await lock.release()
    assert await store.try_lock("released")
    for turns in range(6):
        attempt = asyncio.create_task(store.try_lock("raced"))
        for _ in range(turns):
            await asyncio.sleep(0)
        attempt.cancel()
        await asyncio.wait([attempt])
        lock = None if attempt.cancelled() else attempt.result()
        await store.try_lock(f"later {turns}")
        lock = lock or await store.try_lock("raced") or await store.try_lock("raced")
        await lock.release()


@shared
@pytest.mark.usefixtures("store")
@pytest.mark.long
async def test_5000_locks_need_few_descriptors_and_a_forgotten_close_is_harmless(location):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        global store
        store = await Store(location).open()
        locks = await asyncio.gather(*(store.try_lock(f"run/{n}") for n in range(5000)))
        await store.append(Append("a", EMPTY, [Entry(b"1")], 1))
        await store.read("a"), await store.head("a"), await store.heads(["a"]), await store.index("a")
        print(sum(map(bool, locks)), {"alembic", "sqlalchemy", "sqlmodel"} & set(sys.modules))
    """
    assert await output(code, location) == "5000 set()"


@on_file
async def test_a_link_to_the_file_shares_its_locks(store, tmp_path):
    (tmp_path / "link.db").symlink_to(store.path)
    assert await store.try_lock("run")
    async with Store(tmp_path / "link.db") as linked:
        assert await linked.try_lock("run") is None


@shared
async def test_a_read_only_handle_refuses_every_write(store, location):
    async with Store(location, read_only=True) as reader:
        for write in reader.append(put("a")), reader.replace(put("a")), reader.scrub(), reader.try_lock("a"):
            with pytest.raises(StoreError, match="opened read-only"):
                await write
    assert await store.streams("") == []
