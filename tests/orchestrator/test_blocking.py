import asyncio
import inspect
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest

from counterfoil.agents import Agent, DefinitionError, File, call, tool
from counterfoil.orchestrator import (
    CounterfoilError,
    Forbidden,
    Gate,
    NotFound,
    Orchestrator,
    Stream,
    blocking,
)
from counterfoil.orchestrator.runtime.relations import AllRelations
from tests.world import ANN, ANNS_ORDERS, BOSS, MODEL, scripted

ROOT = Path(__file__).parents[2]


def echo():
    return scripted("clerk", lambda request: request.messages[-1].content.upper())


def waits_for_ever(reached):
    async def turn(request):
        reached.set()
        await asyncio.Future()

    return turn


@pytest.mark.parametrize(
    "original, view",
    [
        (Orchestrator, blocking.Blocking),
        (Gate, blocking.BlockingGate),
        (AllRelations, blocking.BlockingRelations),
        (Stream, blocking.BlockingStream),
    ],
)
def test_every_public_method_is_listed_with_its_type(original, view):
    public = {name for name in dir(original) if not name.startswith("_")} - {"blocking"}
    assert public - {*dir(view)} == set(), "give each a line in orchestrator/blocking.py"
    for name in public:
        if callable(method := getattr(original, name)):
            assert inspect.unwrap(getattr(view, name)) is method


def test_a_subclasss_own_method_works_too():
    class Desk(Orchestrator):
        async def ask(self, prompt):
            return (await self.run(prompt)).output

    with Desk(echo()).blocking() as app:
        assert app.ask("hi") == "HI"


def test_runs_approvals_relations_files_and_iterators(office):
    turns = [call(office.refund, order_id=7, amount=500), "Paid."]
    threads = set(threading.enumerate())
    with Orchestrator(scripted("clerk", turns, tools=office.tools), relation_model=MODEL).blocking() as app:
        app.relations.write(ANNS_ORDERS)
        assert app.relations.check(*ANNS_ORDERS[0]) and app.relations.tenant("other").read() == []
        with app.stream(["Refund.", File(b"%PDF", "application/pdf")], user=ANN, session="s") as stream:
            assert [update.type for update in stream] == ["waiting"]
            [request] = stream.result().pending
        app.approve(stream.run_id, request.id, by=BOSS)
        run = app.resume(stream.run_id)
        assert [update.text for update in app.watch(run.id)][-1] == run.output == "Paid."
        assert [item.event for item in app.feed()] == run.events
        assert app.read(app.transcript("s", user=ANN)[0].files[0]) == b"%PDF"
        assert app.replay(run.id).identical
        with pytest.raises(NotFound):
            app.get("another")
        following = app.feed(follow=True)
        next(following)
    for late in app.runs, following.__next__:
        with pytest.raises(CounterfoilError, match="not open"):
            late()
    assert "counterfoil" not in {thread.name for thread in set(threading.enumerate()) - threads}


def test_gates(office):
    coder = Agent("coder", tools=[office.latest], delegates=[Agent("helper", tools=[office.latest])])
    with Orchestrator(coder).blocking() as app:
        gate = app.open(user=ANN)
        helper = gate.delegate("helper")
        assert [each.name for each in helper.tools()] == [office.latest.name]
        assert helper.call(office.latest.name, {"meter_code": "m"}).status == "ok"
        assert (helper.grant, gate.finish("Done.").id) == ("g2", gate.run_id)


def test_many_threads_are_in_it_at_once():
    everyone = asyncio.Barrier(8)

    async def turn(request):
        await everyone.wait()
        return request.messages[0].content

    with Orchestrator(scripted("clerk", turn)).blocking() as app, ThreadPoolExecutor(8) as pool:
        assert [run.output for run in pool.map(app.run, "abcdefgh")] == [*"abcdefgh"]


@pytest.mark.anyio
async def test_it_works_where_a_loop_is_running_already():
    with Orchestrator(echo()).blocking() as app:
        assert app.run("hi").output == "HI"


def test_leaving_a_stream_cancels_its_run_and_closing_frees_the_threads_that_wait(db):
    reached = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with Orchestrator(scripted("clerk", waits_for_ever(reached)), store=db).blocking() as app:
            with app.stream("Hello") as stream:
                reached.wait()
            assert app.get(stream.run_id).status == "cancelled"
            reached.clear()
            waiting = pool.submit(app.run, "Hello", run_id="r")
            reached.wait()
        assert wait([waiting], timeout=60).done
    with app:
        assert app.get("r").status == "queued"


def test_a_tool_gets_no_way_around_its_grant():
    errors = []

    def attempt():
        with pytest.raises(CounterfoilError) as caught:
            app.run("Hello")
        errors.append(caught.value)

    @tool(public=True)
    def in_a_thread() -> None:
        """Start a run."""
        attempt()

    @tool(public=True)
    async def on_the_loop() -> None:
        """Start a run."""
        attempt()

    turns = [call(in_a_thread), call(on_the_loop), "Done."]
    with Orchestrator(scripted("clerk", turns, tools=[in_a_thread, on_the_loop])).blocking() as app:
        app.run("Hello")
    assert isinstance(errors[0], Forbidden) and "its own event loop" in str(errors[1])


def test_mistakes_in_opening_are_named():
    with pytest.raises(TypeError, match=r"async with.*blocking\(\)"), Orchestrator(echo()):
        pass
    with pytest.raises(DefinitionError, match="max_depth"), Orchestrator(echo(), max_depth=-1).blocking():
        pass
    app = Orchestrator(echo()).blocking()
    for _ in range(2):
        with app:
            assert app.run("hi").output == "HI"
            with pytest.raises(CounterfoilError, match="open already"), app:
                pass


PROGRAM = """
import asyncio, os, signal
from counterfoil.orchestrator import CounterfoilError, Orchestrator
from tests.world import scripted

async def interrupt(request):
    os.kill(os.getpid(), signal.SIGINT)
    await asyncio.Future()

signal.signal(signal.SIGINT, signal.default_int_handler)
app = Orchestrator(scripted("clerk", interrupt)).blocking().__enter__()
try:
    app.run("Hello", run_id="r")
except KeyboardInterrupt:
    types = (item.event.type for item in app.feed(follow=True))
    print(next(type for type in types if type == "run.paused"), flush=True)
if os.fork() == 0:
    try:
        app.runs()
    except CounterfoilError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.long
def test_ctrl_c_pauses_a_fork_is_refused_and_exit_needs_no_close():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    paused, refusal = done.stdout.splitlines()
    assert (done.returncode, paused, "--preload" in refusal) == (0, "run.paused", True), done.stderr


@pytest.mark.long
def test_flask_under_gunicorn_with_threads_and_two_workers(db):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--workers 2 --threads 4 --bind fd://{listener.fileno()} --no-control-socket".split()
        server = subprocess.Popen(
            [Path(sys.executable).with_name("gunicorn"), *options, "tests.orchestrator.flask_desk:web"],
            cwd=ROOT,
            env={**os.environ, "DESK_DB": str(db)},
            pass_fds=[listener.fileno()],
        )
        url, workers = f"http://127.0.0.1:{listener.getsockname()[1]}", set()
    client = httpx.Client(base_url=url, timeout=100, headers={"Connection": "close"}, trust_env=False)

    def ask(method, path, content=None):
        response = client.request(method, path, content=content).raise_for_status()
        workers.add(response.headers["Worker"])
        return response

    def converse(name):
        for word in "one", "two":
            assert ask("GET", "/runs/" + ask("POST", f"/chat/{name}", word).text).text == word.upper()
        assert ask("GET", f"/chat/{name}").json() == ["one", "ONE", "two", "TWO"]

    try:
        with client, ThreadPoolExecutor(12) as pool:
            batch = 0
            while len(workers) < 2 or batch < 2:
                batch += 1
                list(pool.map(converse, [f"{batch}-{number}" for number in range(12)]))
            run_id = ask("POST", "/chat/ann", "refund").text
            assert ask("GET", f"/runs/{run_id}").text == "[waiting]"
            assert ask("POST", "/approvals").text == "completed"
    finally:
        server.terminate()
        assert server.wait(20) == 0
    with Orchestrator(store=db).blocking() as app:
        assert app.verify().ok
