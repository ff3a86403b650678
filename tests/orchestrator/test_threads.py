"""Sync tools and instructions that hang: their threads are bounded, and nothing else waits for them."""

import asyncio
import subprocess
import sys
import threading

import anyio
import pytest

from counterfoil.agents import call, tool
from counterfoil.orchestrator import CounterfoilError, Limits
from tests.world import results, scripted

pytestmark = pytest.mark.anyio


class Hang:
    """What a sync function hangs in, until the test is over."""

    def __init__(self):
        self.threads, self.released = [], threading.Event()
        self.reached, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def __call__(self):
        self.threads.append(threading.current_thread())
        self._loop.call_soon_threadsafe(self.reached.set)
        self.released.wait()


@pytest.fixture
async def hang():
    hang = Hang()
    yield hang
    hang.released.set()


def stuck_tool(hang, **options):
    @tool(public=True, **options)
    def stuck() -> str:
        hang()
        return "at last"

    return stuck


@tool(public=True)
def healthy() -> str:
    return "fine"


def codes(agent):
    return [result.get("code") for result in results(agent)]


async def test_past_the_bound_a_hanging_tool_is_not_run_and_the_others_still_are(serve, hang):
    stuck = stuck_tool(hang, timeout=0.02)
    turns = [[call(stuck)] * 120, call(healthy), "done"]
    clerk = scripted("clerk", turns, tools=[stuck, healthy])
    async with serve(clerk) as app:
        run = await app.run("hello")
    *answers, last = codes(clerk)
    assert len(hang.threads) <= 80 and answers.count(504) == len(run.unknown)
    assert (set(answers), last) == ({503, 504}, None)
    assert "did not run" in results(clerk)[answers.index(503)]["message"]


async def test_a_tool_works_again_once_its_threads_have_returned(serve, hang):
    stuck = stuck_tool(hang, timeout=0.2)
    clerk = scripted("clerk", [call(stuck), call(stuck), "done"], tools=[stuck])
    async with serve(clerk, limits=Limits(max_threads=1, max_abandoned_threads=1)) as app:
        await app.run("hello")
        assert codes(clerk) == [504, 503]
        hang.released.set()
        while (await app.run("hello")).calls[-1].code == 503:  # nothing tells of an abandoned thread's return
            pass
        assert results(clerk)[-1]["result"] == "at last"


@pytest.mark.parametrize(("kind", "code", "unknown"), [("idempotent", 504, 1), ("read_only", 503, 0)])
async def test_a_retry_without_a_thread_never_says_that_a_write_did_not_run(serve, hang, kind, code, unknown):
    stuck = stuck_tool(hang, timeout=0.1, **{kind: True})
    clerk = scripted("clerk", [call(stuck), "done"], tools=[stuck])
    async with serve(clerk, limits=Limits(max_threads=1, max_abandoned_threads=1)) as app:
        run = await app.run("hello")
    assert (codes(clerk), len(run.unknown), len(hang.threads)) == ([code], unknown, 1)


async def test_calls_that_hang_and_have_not_timed_out_leave_threads_for_another_tool(serve, hang):
    stuck = stuck_tool(hang)
    greedy = scripted("greedy", [[call(stuck)] * 8, "done"], tools=[stuck])
    modest = scripted("modest", [call(healthy), "done"], tools=[healthy])
    async with serve(greedy, modest, limits=Limits(max_threads=4)) as app:
        queued = await app.submit("hello")
        await hang.reached.wait()
        async with asyncio.timeout(10):
            assert (await app.run("hello", agent="modest")).calls[0].result == "fine"
        hang.released.set()
        assert [made.result for made in (await app.wait(queued.id)).calls] == ["at last"] * 8


async def test_instructions_that_hang_are_bounded_too(serve, hang):
    clerk = scripted("clerk", ["done"], instructions=lambda user, context: hang())
    limits = Limits(max_threads=1, max_abandoned_threads=1, host_seconds=0.1)
    async with serve(clerk, limits=limits) as app:
        for limit in ("host_seconds", "max_abandoned_threads"):
            with pytest.raises(CounterfoilError, match=limit):
                await app.run("hello")
    assert len(hang.threads) == 1


async def test_a_sync_tool_can_reach_the_event_loop_through_anyio(serve):
    loop = asyncio.get_running_loop()

    async def on_our_loop():
        with anyio.fail_after(10):
            await anyio.sleep(0)
        return asyncio.get_running_loop() is loop

    @tool(public=True)
    def bridge() -> bool:
        anyio.from_thread.check_cancelled()
        return anyio.from_thread.run(on_our_loop)

    async with serve(scripted("clerk", [call(bridge), "done"], tools=[bridge])) as app:
        assert (await app.run("hello")).calls[0].result is True


LEAVING = """
import asyncio, sys, threading, time
from counterfoil.agents import Agent, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator

debited, closed = threading.Event(), threading.Event()

@tool(public=True, timeout=0.05)
def stuck() -> None:
    threading.Event().wait()

@tool(public=True)
def transfer() -> None:
    debited.set()
    closed.wait()
    time.sleep(0.3)  # the interpreter is on its way out by now
    print("credited", flush=True)

async def main():
    clerk = Agent("clerk", model=ScriptedModel([call(stuck), call(transfer)]), tools=[stuck, transfer])
    async with Orchestrator(clerk, store=sys.argv[1]) as app:
        await app.submit("hello")
        await asyncio.to_thread(debited.wait)

asyncio.run(main())
closed.set()
"""


@pytest.mark.long
def test_the_process_exits_despite_a_hanging_tool_and_lets_an_interrupted_write_finish(db):
    assert subprocess.check_output([sys.executable, "-c", LEAVING, db], timeout=30, text=True) == "credited\n"
