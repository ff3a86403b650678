"""Searches agree with a plain filter over everything that was written."""

import random
from itertools import count

import pytest

from counterfoil.store import EMPTY, Append, Entry, StoreError, label_digest, search
from tests.store.helpers import digests_of, head_of, on_file, put, shared, sql

pytestmark = pytest.mark.anyio

USERS = [("user", "ann")] * 40 + [("user", "bob")] * 15 + [("user", "cy")]
TOOLS = [("tool", "read")] * 20 + [("tool", "write")] * 8 + [("tool", "rare")]
CALLS = [("call", "allowed"), ("call", "allowed"), ("call", "denied")]


async def fill(store, rng):
    """Times repeat and are out of order, as with a fake clock or many machines."""
    firsts, seconds = [], []
    for n in range(300):
        name, at = (
            f"{rng.choice(['run/', 'run/', 'session/', ''])}{rng.getrandbits(8):x}-{n}",
            rng.randrange(40),
        )
        entries = [Entry(b"%d" % seq, (rng.choice(TOOLS), rng.choice(CALLS))) for seq in (1, 2, 3)]
        firsts.append(put(name, *entries[:2], at=at, state="running", labels=[rng.choice(USERS)]))
        rest = {
            "state": rng.choice(["done", "done", "failed", "waiting"]),
            "labels": [("tenant", str(n % 2))],
        }
        seconds.append(put(name, entries[2], after=head_of(b"1", b"2"), at=at + rng.randrange(9), **rest))
    await store.append(*firsts)
    await store.append(*seconds)
    return list(zip(firsts, seconds, strict=True))


async def pages(call, *arguments, limit, **options):
    items = []
    while True:
        page = await call(*arguments, before=items[-1].cursor if items else None, limit=limit, **options)
        items += page
        if len(page) != limit:
            assert len(page) < limit
            return items


def some(rng, *groups):
    return [rng.choice(sorted(set(group))) for group in groups if rng.random() < 0.5]


@shared
async def test_the_streams_between_two_names_are_those_that_a_search_finds(store):
    await fill(store, random.Random(1))
    by_name = sorted(await store.streams("run/", limit=10_000), key=lambda info: info.name)
    assert await store.between(by_name[2].name, by_name[9].name) == by_name[2:9]
    assert await store.between("run/\0", "run/~") == []


@shared
async def test_the_streams_in_a_state_are_paged_oldest_first(store, monkeypatch):
    monkeypatch.setattr("counterfoil.store.lookups.NAMES_PER_PAGE", 7)
    written = await fill(store, random.Random(1))
    listed = [item async for page in store.in_state("run/", "waiting") for item in page.items()]
    assert listed == [
        (first.stream, 3)
        for first, second in sorted(written, key=lambda appends: appends[0].at)
        if first.stream.startswith("run/") and second.state == "waiting"
    ]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(search, "FIRST_WINDOW", 16)


@pytest.mark.usefixtures("small_windows")
@shared
async def test_streams_are_filtered_ordered_and_paged(store):
    rng = random.Random(1)
    written, total = await fill(store, rng), 0
    for _ in range(20):
        prefix = rng.choice(["run/", "run/", "session/", "", "run/3", "r", "a"])
        labels = some(rng, USERS, [("tenant", "0"), ("tenant", "1")])
        states = some(rng, ["done", "running"], ["failed"])
        since, until = rng.choice([None, 10]), rng.choice([None, 30])
        expected = [
            (first.at, n, first.stream, second.state, second.at)
            for n, (first, second) in enumerate(written)
            if first.stream.startswith(prefix)
            and {*labels} <= {*first.labels, *second.labels}
            and (not states or second.state in states)
            and (since or 0) <= first.at < (until or 99)
        ]
        options = {"labels": labels, "states": states, "since": since, "until": until, "limit": 17}
        found = await pages(store.streams, prefix, **options)
        assert [(s.created_at, s.name, s.state, s.updated_at) for s in found] == [
            (at, *rest) for at, _, *rest in sorted(expected, reverse=True)
        ]
        total += len(found)
    assert total > 200


@pytest.mark.usefixtures("small_windows")
@shared
async def test_events_are_filtered_ordered_and_paged(store):
    rng = random.Random(2)
    written, total = await fill(store, rng), 0
    for _ in range(14):
        labels = some(rng, TOOLS, CALLS) or [("tool", "rare")]
        stream_labels = some(rng, USERS, [("tenant", "0"), ("tenant", "1")])
        since, until = rng.choice([None, 10]), rng.choice([None, 30])
        expected = [
            (append.at, n, int(entry.body), append.stream, entry.body)
            for n, (first, second) in enumerate(written)
            for append in (first, second)
            for entry in append.entries
            if {*labels} <= {*entry.labels}
            and {*stream_labels} <= {*first.labels, *second.labels}
            and (since or 0) <= append.at < (until or 99)
        ]
        found = await pages(
            store.find, labels, stream_labels=stream_labels, since=since, until=until, limit=29
        )
        assert [(f.record.seq, f.record.stream, f.record.body) for f in found] == [
            row[2:] for row in sorted(expected, reverse=True)
        ]
        total += len(found)
    assert total > 200


async def test_any_text_is_a_label_and_matches_only_itself(store):
    texts = ["", "a", "A", "a\0", "a\0b", "\ud800", "%", "' OR 1=1 --", "水", "x" * 10**5, "x" * 10**5 + "y"]
    for n, text in enumerate(texts):
        twice = ((text, text), (text, text))
        await store.append(put(f"run/{n}", Entry(b"1", twice), labels=twice))
        await store.append(put(f"run/{n}", b"2", after=head_of(b"1"), labels=twice))
    for n, text in enumerate(texts):
        assert [info.name for info in await store.streams("run/", labels=[(text, text)])] == [f"run/{n}"]
        assert [found.record.stream for found in await store.find([(text, text)])] == [f"run/{n}"]
        digests = {label_digest((text, text))}
        assert await digests_of(store, f"run/{n}") == (digests, {1: digests})


async def test_a_prefix_is_plain_text(store):
    names = [
        "run/%",
        "run/_a",
        "run/a",
        "run/A",
        "run/a/b",
        "run0",
        "run/\U0010ffffx",
        "run/\ud7ffx",
        "run/水",
    ]
    await store.append(*(put(name, b"1") for name in names))
    for prefix in "run/%", "run/_", "run/a", "run/a/", "run", "run/\U0010ffff", "run/\ud7ff", "\U0010ffff":
        expected = [name for name in reversed(names) if name.startswith(prefix)]
        assert [info.name for info in await store.streams(prefix)] == expected


async def test_a_senseless_search_says_what_is_wrong(store):
    label = [("k", "v")]
    for cursor in "", "x_y_z", "nan_1_1", f"1_{2**70}_1":
        with pytest.raises(StoreError, match="not a cursor"):
            await store.find(label, before=cursor)
    for cursor in 7, 2**70:
        with pytest.raises(StoreError, match="not a cursor"):
            await store.streams("run/", before=cursor)
    with pytest.raises(StoreError, match="at least one"):
        await store.find([])
    with pytest.raises(StoreError, match="0 or more"):
        await store.find(label, limit=-1)
    with pytest.raises(StoreError, match="at most 32"):
        await store.find([("k", str(n)) for n in range(33)])
    await store.append(put("run/a", Entry(b"1", tuple(label))))
    assert await store.streams("run/", limit=0) == await store.find(label, limit=0) == []
    assert len(await store.streams("run/", limit=2**70)) == len(await store.find(label, limit=2**70)) == 1


@shared
async def test_a_deleted_event_does_not_cut_a_page_short(store, location):
    await store.append(put("a", *[Entry(b"x", (("k", "v"),))] * 4))
    await sql(location, "DELETE FROM counterfoil_events WHERE seq = 3")
    assert [found.record.seq for found in await store.find([("k", "v")], limit=2)] == [4, 2]


@on_file
async def test_the_work_of_a_search_does_not_grow_with_the_store(store):
    """Counted in steps of SQLite's virtual machine, so that the machine's load doesn't matter."""
    common, rare = ("user", "ann"), ("user", "cy")
    searches = [
        lambda: store.streams("run/"),
        lambda: store.streams("session/", labels=[common]),
        lambda: store.streams("run/0-"),
        lambda: store.streams("run/", since=0, until=3),
        lambda: store.streams("run/", labels=[common, rare]),
        lambda: store.streams("run/", labels=[common], states=["waiting", "failed"]),
        lambda: store.find([common]),
        lambda: store.find([common, rare]),
        lambda: store.find([common], stream_labels=[rare]),
        lambda: store.find([rare], stream_labels=[common]),
    ]

    async def work(numbers):
        await store.append(*(put(f"run/{n}", Entry(b"", (common,)), at=n, labels=[common]) for n in numbers))
        costs = []
        for run in searches:
            steps = count()
            store._db._reader.file.db.set_progress_handler(lambda steps=steps: next(steps) < 0, 20)
            assert await run()
            costs.append(next(steps))
        return costs

    both = (common, rare)
    await store.append(
        *(put(n, Entry(b"", both), labels=both, state="waiting") for n in ("run/0-", "session/0"))
    )
    small, large = await work(range(600)), await work(range(600, 3000))
    assert max(after / before for before, after in zip(small, large, strict=True)) < 1.2, (small, large)


@shared
async def test_one_label_can_be_looked_up_among_events_alone(store):
    await store.append(Append("run/a", EMPTY, [Entry(b"1", [("key", "a")])], 1.0, labels=[("key", "b")]))
    assert [await store.any_event_has(("key", value)) for value in "abc"] == [True, False, False]


async def test_all_streams_in_some_states_with_some_labels(store):
    red, big = ("colour", "red"), ("size", "big")
    for name, state, labels in ("a", "open", [red, big]), ("b", "shut", [red]), ("c", "gone", [red, big]):
        await store.append(put(name, b"1", b"2")._replace(state=state, labels=labels))
    [a] = await store.streams("a")
    assert await store.all_in_states(["open", "shut"], [red, big]) == {(a.created_at, a.cursor, "a", 2)}
    assert [row[2] for row in sorted(await store.all_in_states(["shut", "open"]))] == ["a", "b"]
    assert await store.all_in_states([]) == set()


@pytest.mark.long
async def test_streams_in_some_states_follow_appends_and_replacements(store):
    rng, heads, expected, red = random.Random(1), {}, {}, ("colour", "red")
    for _ in range(60):
        name, state = rng.choice("abcdef"), rng.choice(["open", "open", "shut"])
        replaces = name in heads and rng.random() < 0.3
        bodies = [b"x"] * rng.randint(1, 3)
        append = put(name, *bodies, after=heads.get(name, EMPTY), state=state, labels=[red] * (name < "e"))
        await (store.replace if replaces else store.append)(append)
        heads[name] = await store.head(name)
        expected[name] = heads[name].seq if state == "open" and name < "e" else None
        if rng.random() < 0.1:
            await store.scrub()
        if rng.random() < 0.6:
            found = await store.all_in_states(["open"], [red])
            assert sorted(row[2:] for row in found) == sorted(item for item in expected.items() if item[1])
