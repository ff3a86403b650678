"""The contract for writing and reading, which every kind of store meets."""

import asyncio
import hashlib

import anyio
import pytest

from counterfoil.store import EMPTY, Conflict, Entry, Record, Store, StoreError, chain, label_digest
from tests.store.helpers import bodies, digests_of, head_of, put, shared, sql

pytestmark = pytest.mark.anyio


def test_the_stored_hashes_are_the_documented_ones():
    assert chain(EMPTY, b"a") == (1, hashlib.sha256(bytes(32) + b"a").digest())
    assert label_digest(("tool", "é")) == hashlib.sha256("4:toolé".encode()).digest()[:12]
    assert label_digest(("ab", "c")) != label_digest(("a", "bc"))


async def test_bytes_come_back_exactly_and_chained(store):
    content = [b"", bytes(range(256)), b'{"a": NaN}\0', b"x" * 1_000_000]
    await store.append(put("run/一", *content[:2]))
    await store.append(put("run/一", *content[2:], after=head_of(*content[:2])))
    assert await bodies(store, "run/一") == content
    page = await store.read("run/一", after=3)
    assert page.records == [Record("run/一", 4, content[3], page.head.hash)]
    assert (await store.read("run/一", after=2**70)).records == []
    assert await store.head("run/一") == head_of(*content)


async def test_a_stream_that_does_not_or_cannot_exist_is_empty(store):
    await store.append(put("run/a", b"1"))
    for name in "run/b", "RUN/A", "run/a\0", "run/\ud800", "x" * 5000:
        assert await store.read(name) == ([], EMPTY, None, None)
        assert await store.head(name) == EMPTY
        assert await store.heads([name, "run/a"]) == {name: EMPTY, "run/a": head_of(b"1")}
        assert await digests_of(store, name) == (set(), {})
        assert await store.streams(name) == []


async def test_a_seal_belongs_to_its_head_and_a_state_lasts(store):
    async def after(*new, **rest):
        await store.append(put("a", *new, after=await store.head("a"), **rest))
        return (await store.read("a"))[2:]

    assert await after(b"1", seal=b"\0one", state="running") == (b"\0one", "running")
    assert await after(b"2", seal=b"two") == (b"two", "running")
    assert await after(state="done") == (b"two", "done")
    assert await after(seal=b"again") == (b"again", "done")
    assert await after(b"3") == (None, "done")


async def test_an_append_needs_the_exact_head_and_is_all_or_nothing(store):
    await store.append(put("a", b"1"))
    for wrong in EMPTY, head_of(b"other"), head_of(b"1", b"2"), head_of(b"1")._replace(seq=2**70):
        with pytest.raises(Conflict, match="'a' is at record 1"):
            await store.append(put("b", b"1"), put("a", b"2", after=wrong, state="changed"))
    assert [(info.name, info.state) for info in await store.streams("")] == [("a", None)]
    await store.append(
        put("b", b"1"), put("a", b"2", after=head_of(b"1")), put("b", b"2", after=head_of(b"1"))
    )
    assert await bodies(store, "a") == await bodies(store, "b") == [b"1", b"2"]


async def test_one_callers_failure_is_not_anothers(store):
    calls = [
        put("same", b"first"),
        put("same", b"second"),
        put("bad\0", b"1"),
        put("text", "1"),
        put("b", b"1"),
    ]
    outcomes = await asyncio.gather(*map(store.append, calls), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [
        type(None),
        Conflict,
        StoreError,
        TypeError,
        type(None),
    ]
    assert (await bodies(store, "same"), await bodies(store, "b")) == ([b"first"], [b"1"])


async def test_input_past_a_limit_is_refused(store):
    for append, message in [
        (put("", b"1"), "needs a name"),
        (put("é" * 513, b"1"), "1024 bytes"),
        (put("a", b"1", state="\ud800"), "UTF-8"),
        (put("a", b"1", at=float("nan")), "finite"),
        (put("a", *[bytes(2**20)] * 257), "256 MiB"),
    ]:
        with pytest.raises(StoreError, match=message):
            await store.append(append)
    await store.append(put("é" * 511 + "//", b"1", state="é" * 512))
    assert len(await store.streams("")) == 1


async def test_thousands_of_streams_are_written_and_polled_at_once(store):
    names = [f"run/{n}" for n in range(2001)]
    await asyncio.gather(*(store.append(put(name, name.encode())) for name in names))
    expected = {name: head_of(name.encode()) for name in names}
    assert await store.heads(names) == expected
    assert await asyncio.gather(*map(store.head, names)) == list(expected.values())


async def test_a_read_is_one_snapshot_while_appends_go_on(store):
    async def write():
        head = EMPTY
        for _ in range(60):
            await store.append(put("a", b"x", after=head, seal=chain(head, b"x").hash))
            head = chain(head, b"x")

    writer = asyncio.create_task(write())
    while not writer.done():
        page = await store.read("a")
        assert len(page.records) == page.head.seq
        assert (page.seal or EMPTY.hash) == page.head.hash
    await writer


async def test_cancelled_appends_land_whole_or_not_at_all_and_block_nobody(store):
    for turns in range(12):
        task = asyncio.create_task(store.append(put(f"a{turns}", b"1"), put(f"b{turns}", b"1")))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await store.append(put(f"next{turns}", b"1"))
    pairs = {(await store.head(f"a{n}"), await store.head(f"b{n}")) for n in range(12)}
    assert pairs == {(EMPTY, EMPTY), (head_of(b"1"), head_of(b"1"))}


async def test_replace_leaves_only_the_new_content(store):
    old = Entry(b"secret", (("tool", "t"),))
    await store.append(put("run/a", old, old, labels=[("user", "ann")], seal=b"s"), put("run/b", old))
    with pytest.raises(Conflict):
        await store.replace(put("run/b", b"gone", after=head_of(b"secret")), put("run/a", b"gone"))
    tombstone = Entry(b"gone", (("erased", "event"),))
    head = await store.head("run/a")
    await store.replace(put("run/a", tombstone, after=head, at=9, state="erased", labels=[("erased", "yes")]))
    await store.scrub()
    assert (await bodies(store, "run/a"), await bodies(store, "run/b")) == ([b"gone"], [b"secret"])
    digests = {label_digest(("erased", "yes"))}, {1: {label_digest(("erased", "event"))}}
    assert await digests_of(store, "run/a") == digests
    assert [found.record.stream for found in await store.find([("tool", "t")])] == ["run/b"]
    [info] = await store.streams("run/", labels=[("erased", "yes")], states=["erased"])
    assert (info.seal, info.created_at, info.updated_at) == (None, 1, 9)


async def test_an_append_and_a_replace_in_one_commit_keep_their_order(store):
    await store.append(put("a", b"1"))
    await asyncio.gather(
        store.append(put("a", b"2", after=head_of(b"1"), labels=[("k", "v")])),
        store.replace(put("a", b"gone", after=head_of(b"1", b"2"))),
        store.append(put("a", b"more", after=head_of(b"gone"))),
    )
    assert await bodies(store, "a") == [b"gone", b"more"]
    assert await digests_of(store, "a") == (set(), {})


@shared
async def test_closing_finishes_appends_even_when_cancelled(location):
    store = await Store(location).open()
    id, pending = store.id, asyncio.create_task(store.append(put("a", b"1")))
    await asyncio.sleep(0)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await store.close()
    await pending
    with pytest.raises(StoreError, match="not open"):
        await store.head("a")
    async with store:
        assert (store.id, await bodies(store, "a")) == (id, [b"1"])


@shared
async def test_records_past_the_head_are_shown_and_fail_only_their_own_stream(store, location):
    await store.append(put("a", b"1"))
    await sql(
        location, "INSERT INTO counterfoil_events SELECT stream, 2, 'forged', hash FROM counterfoil_events"
    )
    page = await store.read("a")
    assert ([record.body for record in page.records], page.head) == ([b"1", b"forged"], head_of(b"1"))
    damaged, healthy = await asyncio.gather(
        store.append(put("a", b"2", after=page.head)), store.append(put("b", b"1")), return_exceptions=True
    )
    assert "edited from outside" in str(damaged)
    assert healthy is None


@shared
async def test_a_new_stream_does_not_inherit_a_deleted_ones_records(store, location):
    await store.append(put("a", b"1"))
    await sql(location, "DELETE FROM counterfoil_streams")
    await store.append(put("b", b"2"))
    assert await bodies(store, "b") == [b"2"]


@shared
async def test_a_second_handle_lists_every_name_and_stored_hash(store, monkeypatch):
    monkeypatch.setattr("counterfoil.store.lookups.NAMES_PER_PAGE", 2)
    await store.append(put("a", b"1", b"2", state="open"), put("b", b"1"), put("c", b"1"))
    async with Store(store, read_only=True) as other:
        assert [page async for page in other.names()] == [{"c": None, "b": None}, {"a": "open"}]
        hashes = [await other.hash_at("a", seq) for seq in (1, 2, 3)]
    assert hashes == [head_of(b"1").hash, head_of(b"1", b"2").hash, None]


async def test_a_stream_is_read_in_pages_that_each_give_its_own_head(store):
    await store.append(put("a", b"1", b"2", b"3", seal=b"s"))
    pages = [await store.read("a", after, limit=limit) for after, limit in [(0, 2), (2, 2), (0, 0)]]
    assert [[record.body for record in page.records] for page in pages] == [[b"1", b"2"], [b"3"], []]
    assert {(page.head, page.seal) for page in pages} == {(head_of(b"1", b"2", b"3"), b"s")}
