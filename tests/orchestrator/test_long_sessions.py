"""A long session's history: what is read for it, what is remembered, and the copies that speed it up."""

import asyncio
import json
import sqlite3
import zlib
from base64 import b64decode, b64encode
from contextlib import closing

import pytest

from counterfoil.agents import ModelReply, call, delegate
from counterfoil.credentials import Keys
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.orchestrator.log import copies, history
from counterfoil.store import Store, copy
from tests.world import ANN, ANNS_ORDERS, MODEL, Latch, rewrite, scripted

pytestmark = pytest.mark.anyio
KEYS = Keys.generate()


@pytest.fixture(autouse=True)
def copy_early(monkeypatch):
    """From the fourth prompt on, and about three runs to a copy, so that a dozen runs are a long session."""
    monkeypatch.setattr(history, "LEAST_MESSAGES", 6)
    monkeypatch.setattr(copies, "LEAST_EVENTS", 20)


def prompts(request):
    return [message.content for message in request.messages if message.role == "user"]


def answer(request):
    return ModelReply(stop="refusal") if prompts(request)[-1].startswith("refused") else "Noted."


def numbers(start, stop):
    return [str(number) for number in range(start, stop)]


class WatchedStore(Store):
    def __init__(self, location):
        super().__init__(location)
        self.runs_read, self.records_read = set(), 0

    async def read(self, stream, after=0, *, limit=None):
        page = await super().read(stream, after, limit=limit)
        self.records_read += len(page.records)
        if stream.startswith("run/"):
            self.runs_read.add(stream.removeprefix("run/"))
        return page


def serve(db, agent=None, **options):
    return Orchestrator(agent or scripted("clerk", answer), store=db, keys=KEYS, **options)


async def say(app, texts, session="s"):
    for text in texts:
        await app.run(text, user=ANN, session=session, run_id=text)


async def cold(db, text, **options):
    """The request that a new process sends for this prompt, and its store."""
    clerk = scripted("clerk", answer, **options)
    async with WatchedStore(db) as store, serve(store, clerk) as app:
        await say(app, [text])
    return clerk.model.requests[-1], store


def session_events(db):
    query = """SELECT name, body FROM counterfoil_events JOIN counterfoil_streams s ON s.id = stream
               WHERE name LIKE 'session/%' ORDER BY counterfoil_events.seq"""
    with closing(sqlite3.connect(db)) as conn:
        rows = conn.execute(query).fetchall()
    return rows[0][0], [json.loads(body) for _, body in rows]


def copies_in(events):
    return [event for event in events if event["type"] == "session.messages"]


async def test_a_cold_prompt_gets_the_whole_history_and_folds_only_the_last_runs(db):
    async with serve(db) as app:
        await say(app, numbers(0, 20))
    request, store = await cold(db, "20")
    assert (prompts(request), request.turn) == (numbers(0, 21), 20)
    assert store.runs_read <= set(numbers(16, 21))


@pytest.mark.parametrize("max_history", [0, 4, 12])
async def test_with_max_history_a_cold_prompt_reads_as_much_however_long_the_session(db, max_history):
    records_read = []
    for start, stop in (0, 14), (15, 35):
        async with serve(db, scripted("clerk", answer, max_history=max_history)) as app:
            await say(app, numbers(start, stop))
        request, store = await cold(db, str(stop), max_history=max_history)
        assert (prompts(request), request.turn) == (numbers(stop - max_history // 2, stop + 1), stop)
        records_read.append(store.records_read)
    assert records_read[1] <= records_read[0] + 20


async def test_withdrawn_runs_do_not_count_towards_max_history(db):
    async with serve(db) as app:
        await say(app, ["a", "b", "c", *(f"refused-{number}" for number in range(7))])
    request, _ = await cold(db, "d", max_history=4)
    assert (prompts(request), request.turn) == (["b", "c", "d"], 10)


async def test_copies_give_the_very_messages_that_the_runs_hold(db, office):
    def turns(request):
        if request.messages[-1].role == "tool":
            return ModelReply(text="é\n\r\u2028", reasoning="Hm.", provider_data={"z": [1.0, 2**70], "a": {}})
        return delegate("helper", "go")

    def team():
        helper = scripted("helper", [call(office.get, order_id=7), "found"], tools=[office.get])
        return scripted("clerk", turns, delegates=[helper])

    async with serve(db, warm := team(), relation_model=MODEL) as app:
        await app.relations.write(ANNS_ORDERS)
        await say(app, numbers(0, 5))
    async with serve(db, later := team(), relation_model=MODEL) as app:
        await say(app, ["5"])
        assert (await app.replay("5")).identical
    own = [message for request in warm.model.requests[1::2] for message in request.messages[-3:]]
    sent = later.model.requests[0].messages[:-1]
    assert [message for number, message in enumerate(sent) if number % 4 != 3] == own
    assert sent[2].calls_made and sent[3].provider_data == {"z": [1.0, 2**70], "a": {}}
    assert len(copies_in(session_events(db)[1])) == 5


async def test_runs_that_never_started_leave_no_gap(db):
    latch = Latch()
    async with serve(db, scripted("clerk", [latch.then("Noted."), *["Noted."] * 9])) as app:
        for text in "a", *numbers(0, 16):
            await app.submit(text, user=ANN, session="s", run_id=text)
        for text in numbers(0, 16):
            await app.cancel(text)
        latch.released.set()
        await say(app, "bcdefg")
        assert (await app.verify()).ok
    request, store = await cold(db, "h")
    assert (prompts(request), request.turn) == (list("abcdefgh"), 7)
    assert store.runs_read <= set("efgh")


async def test_processes_that_share_a_session_copy_each_run_once(db):
    async with serve(db) as one, serve(db) as two:
        for text in numbers(0, 12):
            await say((one, two)[int(text) % 2], [text])
        await asyncio.gather(*(say((one, two)[int(text) % 2], [text]) for text in numbers(12, 18)))
        await say(one, ["18"])
        assert (await one.verify()).ok
    made = copies_in(session_events(db)[1])
    assert len(made) == 6
    assert [event.get("after") for event in made] == [None, *(event["run"] for event in made[:-1])]


async def test_a_prompt_finds_its_place_behind_any_number_of_copies(db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(history, "LEAST_MESSAGES", 1000)
        async with serve(db) as app:
            await say(app, numbers(0, 18))
    await cold(db, "18")
    assert len(copies_in(session_events(db)[1][-6:])) == 6
    request, store = await cold(db, "19")
    assert (prompts(request), store.runs_read - {"19"}) == (numbers(0, 20), {"18"})


async def test_large_messages_are_not_copied(db):
    async with serve(db) as app:
        await say(app, numbers(0, 4))
        await app.run("x" * 300_000, user=ANN, session="s")
        await say(app, numbers(5, 12))
    request, _ = await cold(db, "12")
    assert prompts(request) == [*numbers(0, 4), "x" * 300_000, *numbers(5, 13)]
    assert max(len(unpacked(event)) for event in copies_in(session_events(db)[1])) < 1000


async def test_the_cache_is_bounded_in_bytes_and_forgets_the_session_unused_for_longest(db):
    limits = Limits(max_session_cache_bytes=250_000)
    async with WatchedStore(db) as store, serve(store, limits=limits) as app:
        for name, size in ("a", 100_000), ("b", 100_000), ("c", 100_000), ("too-large", 300_000):
            await app.run("x" * size, user=ANN, session=name, run_id=name)
        for name in "c", "b", "too-large", "a":
            await app.run("again", user=ANN, session=name)
        assert store.runs_read & {"a", "b", "c", "too-large"} == {"a", "too-large"}


def unpacked(event):
    return zlib.decompress(b64decode(event["messages"]))


def reword(events):
    event = copies_in(events)[1]
    event["messages"] = b64encode(zlib.compress(unpacked(event).replace(b"Noted", b"Forged"))).decode()


def drop_the_runs_before(events):
    del copies_in(events)[1]["after"]


def skip_a_run(events):
    copies_in(events)[1]["after"] = "1"


def garble(events):
    copies_in(events)[1]["messages"] = "AAAA"


@pytest.mark.parametrize(
    ("edit", "keys"),
    [(reword, None), (reword, KEYS), (drop_the_runs_before, KEYS), (skip_a_run, KEYS), (garble, KEYS)],
)
async def test_a_bad_copy_is_never_sent_and_verify_reports_it(db, caplog, edit, keys):
    async with serve(db) as app:
        await say(app, numbers(0, 12))
    stream, _ = session_events(db)
    rewrite(db, stream, edit, rechain=keys is not None, keys=keys)
    request, _ = await cold(db, "12")
    assert prompts(request) == numbers(0, 13)
    assert {message.content for message in request.messages if message.role == "assistant"} == {"Noted."}
    assert "from its runs" in caplog.text
    async with serve(db) as app:
        for report in await app.verify(), await app.verify("12"):
            assert [finding.stream for finding in report.findings] == [stream]


async def test_copies_are_witnessed_moved_and_erased_with_their_session(db, tmp_path):
    async with serve(db) as app:
        await say(app, numbers(0, 12))
        checkpoint = await app.checkpoint()
    async with Store(db) as source, Store(moved := tmp_path / "moved.db") as target:
        await copy(source, target)
    request, store = await cold(moved, "12")
    assert (prompts(request), "0" in store.runs_read) == (numbers(0, 13), False)

    packed = [event["messages"].encode() for event in copies_in(session_events(db)[1])]
    assert all(text in db.read_bytes() for text in packed)
    clerk = scripted("clerk", answer)
    async with serve(db, clerk) as app:
        await say(app, ["12"])
        await app.erase(user=ANN)
        await say(app, ["afresh"])
        assert (await app.verify(checkpoint=checkpoint)).ok
    assert prompts(clerk.model.requests[-1]) == ["afresh"]
    assert not any(text in file.read_bytes() for text in packed for file in tmp_path.glob("runs.db*"))


async def test_a_driver_that_is_late_copies_nothing_into_an_erased_session(db):
    latch = Latch()

    class LateStore(Store):
        async def append(self, *appends):
            if b"session.messages" in appends[0].entries[0].body:
                await latch.hold()
            await super().append(*appends)

    async with LateStore(db) as store, serve(store) as app:
        await say(app, numbers(0, 3))
        await app.submit("3", user=ANN, session="s", run_id="3")
        await latch.reached.wait()
        stream, _ = session_events(db)
        stone = {"type": "stream.erased", "v": 1, "at": 0, "events": 4, "hash": ""}
        rewrite(db, stream, lambda events: events.__setitem__(slice(None), [stone]), keys=KEYS)
        latch.released.set()
        await app.wait("3")
    assert session_events(db)[1] == [stone]
