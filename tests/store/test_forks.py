"""A store that is open when its process forks."""

import asyncio
import sys
import textwrap

import anyio
import pytest

from counterfoil.store import Store
from tests.store.helpers import bodies, on_file, on_postgres, process, shared

pytestmark = [pytest.mark.anyio, pytest.mark.long]

PRELUDE = """
import asyncio, gc, os, signal, sys
from counterfoil.store import *
location, loop = sys.argv[1], asyncio.new_event_loop()
do = loop.run_until_complete

def put(name):
    return Append(name, EMPTY, [Entry(b"1")], 1)

def fork():
    if (child := os.fork()) == 0:
        signal.alarm(20)  # a child that hangs must not outlive the test
    return child

async def attempt(work):
    try:
        await work
    except StoreError as error:
        print(error, flush=True)
"""


async def run(code, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(code)]
    result = await anyio.run_process([*command, *map(str, arguments)], check=False)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode().splitlines()


async def test_an_inherited_orchestrator_refuses_to_run_and_the_parents_carries_on(location, tmp_path):
    code = """
        from counterfoil.agents import Agent
        from counterfoil.agents.testing import ScriptedModel
        from counterfoil.orchestrator import Orchestrator

        app = Orchestrator(Agent("clerk", model=ScriptedModel(["Done."])), store=location, keys=sys.argv[2])
        do(app.__aenter__())
        do(app.run("Before."))
        if not fork():
            asyncio.run(attempt(app.run("In the child.")))
            sys.exit()
        print(os.wait()[1], do(app.run("After.")).output)
        do(app.__aexit__(None, None, None))
    """
    refusal, parent = await run(code, location, tmp_path / "keys")
    assert "opened before this process was forked" in refusal
    assert parent == "0 Done."


@shared
async def test_a_child_that_closes_the_store_and_exits_leaves_the_parent_its_locks(location):
    code = """
        store = do(Store(location).open())
        do(store.append(put("a")))
        lock = do(store.try_lock("run"))
        if not fork():
            async def child():
                await attempt(store.open())
                await attempt(store.read("a"))
                await attempt(lock.release())
                await store.close()
                gc.collect()
            asyncio.run(child())
            sys.exit()
        os.wait()
        if not fork():  # the parent's loop stands still, so it can't have taken a lost lock again
            async def rival():
                async with Store(location) as other:
                    print(await other.try_lock("run"), (await other.head("a")).seq)
            asyncio.run(rival())
            sys.exit()
        os.wait()
        do(store.append(put("b")))
        do(store.close())
    """
    *refusals, rival = await run(code, location)
    assert ["was forked" in refusal for refusal in refusals] == [True] * 3
    assert rival == "None 1"


@shared
async def test_what_a_child_appends_on_its_own_handle_outlives_the_parents_close(location):
    code = """
        store = do(Store(location).open())
        do(store.append(put("a")))
        (opened, say_opened), (closed, say_closed) = os.pipe(), os.pipe()
        if not fork():
            async def child():
                own = await Store(location).open()
                os.write(say_opened, b".")
                os.read(closed, 1)
                await own.append(put("b"))
                os._exit(0)
            asyncio.run(child())
        os.close(say_opened)
        os.read(opened, 1)
        do(store.close())
        os.write(say_closed, b".")
        os.wait()
    """
    await run(code, location)
    async with Store(location) as store:
        assert await bodies(store, "a") == await bodies(store, "b") == [b"1"]


@on_file
async def test_a_child_forked_in_the_middle_of_a_write_is_refused_the_file(location):
    code = """
        import sqlite3
        store = do(Store(location).open())
        blocker = sqlite3.connect(location)
        blocker.execute("BEGIN IMMEDIATE")
        append = loop.create_task(store.append(put("a")))
        do(store.read("a"))
        if not fork():
            asyncio.run(attempt(Store(location).open()))
            os._exit(0)
        os.wait()
        blocker.close()
        do(append)
        do(store.close())
    """
    [refusal] = await run(code, location)
    assert "forked while its parent was reading or writing" in refusal


@on_postgres
async def test_a_surviving_child_does_not_keep_a_dead_parents_locks(store, location):
    code = """
        own = await Store(location).open()
        assert await own.try_lock("run")
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    async with process(code, location) as parent, asyncio.timeout(30):
        assert await parent.stdout.readline() == b"forked\n"
        while not await store.try_lock("run"):
            pass
