import asyncio
import json
import shutil
import sys
import sysconfig
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import pytest

from counterfoil.orchestrator import BadRequest, LogError, Orchestrator
from tests.operations.stores import connect, database_server, location  # noqa: F401
from tests.operations.support import ROOT, cli, sql, stream_id
from tests.release.test_upgrade import PYTHON as FIRST_RELEASE
from tests.world import ANN, BOSS, scripted

# ruff: noqa: F811
pytestmark = pytest.mark.anyio

WRITER = """
import asyncio, sys
from counterfoil.orchestrator import Orchestrator
from tests.world import scripted

async def main(store, keys):
    async with Orchestrator(scripted("clerk", ["Hello."]), store=store, keys=keys) as app:
        stop = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
        await app.run("Hello")
        print("writing", flush=True)
        while not stop.done():
            await asyncio.gather(app.run("Hello"), app.run("Hello"), asyncio.sleep(0.25))

asyncio.run(main(*sys.argv[1:]))
"""


OLD_WRITER = """
import asyncio, sys
sys.path.append(sys.argv[3])  # for asyncpg
from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator

async def main(store, keys, _):
    assert not hasattr(Orchestrator, "feed")
    async with Orchestrator(Agent("clerk", model=ScriptedModel(["Hello."])), store=store, keys=keys) as app:
        for line in sys.stdin:
            print((await app.run("Hello", run_id=line.strip())).status, flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def clerk():
    return scripted("clerk", ["Hello."])


async def test_it_holds_each_runs_events_in_order(connect, location):
    async with connect(clerk()) as app:
        runs = await asyncio.gather(*(app.run("Hi\x1b[2J\n", user=ANN, session=name) for name in "abc"))
        items = [item async for item in app.feed()]
        for run in runs:
            own = [(item.seq, item.event) for item in items if item.run_id == run.id]
            assert own == list(enumerate(run.events, 1))
        assert len(items) == sum(len(run.events) for run in runs)
        with pytest.raises(BadRequest, match="not a cursor"):
            await anext(app.feed(after="yesterday"))

    printed = await cli("feed", "--db", location, "--json")
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert [(line["cursor"], line["event"]["type"]) for line in lines] == [
        (item.cursor, item.event.type) for item in items
    ]
    assert (lines[0]["event"]["prompt"], "\x1b" in printed.out) == ("Hi\x1b[2J\n", False)
    last = await cli("feed", "--db", location, "--after", items[-2].cursor)
    assert last.out.split() == [items[-1].cursor, items[-1].run_id, str(items[-1].seq), "run.ended"]


async def test_what_is_erased_does_not_come_out_even_if_it_was_read_ahead(connect):
    async with (
        connect(scripted("clerk", lambda request: request.messages[0].content)) as app,
        connect() as other,
    ):
        await app.run("SECRET", user=ANN, run_id="anns")
        kept = await app.run("Hello", user=BOSS)
        async with aclosing(other.feed(follow=True)) as items:
            first = await anext(items)
            await app.erase(user=ANN)
            rest = [await anext(items) for _ in range(len(kept.events) + 1)]
        assert [item.event for item in rest[:-1]] == kept.events
        assert (rest[-1].run_id, rest[-1].event.type) == ("anns", "stream.erased")
        for after in None, first.cursor:
            assert [item async for item in app.feed(after=after)] == rest


async def test_an_event_that_cannot_be_read_stops_the_feed_and_can_be_passed_over(log):
    damage = "UPDATE counterfoil_events SET body = 'x' WHERE stream = ? AND seq = 2"
    sql(log, damage, stream_id(log, "run/solo"))
    async with Orchestrator(store=log) as app:
        with pytest.raises(LogError, match="run/solo, event 2") as caught:
            [item async for item in app.feed()]
        async with aclosing(app.feed(after=str(caught.value).split()[-1].rstrip("."))) as items:
            assert (await anext(items)).seq == 3


async def test_a_log_of_the_first_release_is_fed_whole_and_left_as_it_was(tmp_path):
    log = shutil.copy(ROOT / "tests/release/format1/log.sqlite", tmp_path / "log.sqlite")
    before = log.read_bytes()
    lines = [json.loads(line) for line in (await cli("feed", "--db", log, "--json")).out.splitlines()]
    assert log.read_bytes() == before
    runs = sql(log, "SELECT name, seq FROM counterfoil_streams WHERE kind = 'run/'")
    assert len(runs) > 3
    for name, length in runs:
        assert [line["seq"] for line in lines if f"run/{line['run_id']}" == name] == [*range(1, length + 1)]


@asynccontextmanager
async def python(*words, program=sys.executable):
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(program, *words, stdin=pipe, stdout=pipe, cwd=ROOT)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate(b"")


@pytest.mark.long
async def test_a_reader_that_is_killed_while_four_processes_write_misses_nothing(connect, location, tmp_path):
    seen = []

    def reader():
        after = ["--after", seen[-1]["cursor"]] if seen else []
        return python(
            "-m", "counterfoil.orchestrator.cli", "feed", "--follow", "--json", "--db", location, *after
        )

    async with connect(clerk()) as app, AsyncExitStack() as stack:
        words = "-c", WRITER, location, str(tmp_path / "runs.db.keys")
        writers = [await stack.enter_async_context(python(*words)) for _ in range(4)]
        for writer in writers:
            assert await writer.stdout.readline() == b"writing\n"
        for _ in range(3):
            async with reader() as child:
                # Up to a run that began after the reader, so that it is killed at the log's moving end.
                seen.append(json.loads(await child.stdout.readline()))
                for _ in range(5):
                    newest = await app.run("Hello")
                    while seen[-1]["run_id"] != newest.id:
                        seen.append(json.loads(await child.stdout.readline()))
        for writer in writers:
            await writer.communicate(b"")
            assert writer.returncode == 0
        last = await app.run("Hello")
        async with reader() as child:
            while (seen[-1]["run_id"], seen[-1]["seq"]) != (last.id, len(last.events)):
                seen.append(json.loads(await child.stdout.readline()))

        by_run = {}
        for line in seen:
            by_run.setdefault(line["run_id"], []).append(line["seq"])
        assert by_run == {run.id: [*range(1, len(run.events) + 1)] for run in await app.runs(limit=100_000)}
        assert len(by_run) > 50


@pytest.mark.long
async def test_the_first_release_is_fed_before_and_after_an_upgrade(connect, location, tmp_path):
    if not FIRST_RELEASE.exists():
        pytest.skip("needs the first release: run .ci/install-release")
    words = location, str(tmp_path / "runs.db.keys"), sysconfig.get_path("platlib")
    async with python("-I", "-c", OLD_WRITER, *words, program=FIRST_RELEASE) as old:

        async def write(run_id):
            old.stdin.write(run_id + b"\n")
            assert await old.stdout.readline() == b"completed\n"

        await write(b"before")
        async with connect() as app:
            items = [item async for item in app.feed()]
            await write(b"after")
            items += [item async for item in app.feed(after=items[-1].cursor)]
            runs = [await app.get(run_id) for run_id in ("before", "after")]
            assert [item.event for item in items] == [*runs[0].events, *runs[1].events]
            assert (await app.verify()).ok
