"""A server's process hangs, dies and comes back."""

import asyncio
import os
import random
import signal

import pytest

from counterfoil.agents import call
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Limits
from tests.mcp.support import ANN, attempt, listed, orchestrator, take

pytestmark = pytest.mark.anyio


def pids(folder):
    return [start["pid"] for start in folder.got("start")]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_calls_share_one_process_that_ends_with_the_orchestrator(folder, monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "hunter2")
    async with orchestrator(folder.server(env={"GIVEN": "yes"})) as app:
        results = await asyncio.gather(*(attempt(app, "write", code=n) for n in range(10)))
    assert [seen["result"] for _, seen in results] == [f'{{"code": {n}}}' for n in range(10)]
    (start,) = folder.got("start")
    assert start["env"]["GIVEN"] == "yes" and "DATABASE_PASSWORD" not in start["env"]
    assert not is_alive(start["pid"])


async def test_one_declaration_serves_two_orchestrators(folder):
    server = folder.server()
    async with orchestrator(server) as app:
        async with orchestrator(server):
            pass
        assert (await attempt(app, "read"))[1]["status"] == "SUCCESS"
    assert len(pids(folder)) == 2


@pytest.mark.parametrize(("tool", "code", "unknown"), [("read", 501, 0), ("write", 504, 1)])
async def test_a_death_during_a_call_is_501_for_a_read_and_unknown_for_a_write(folder, tool, code, unknown):
    async with orchestrator(folder.server()) as app:
        run, seen = await attempt(app, tool, do="die")
        assert (seen["code"], len(run.unknown), len(folder.got("tools/call"))) == (code, unknown, 1)
        assert (await app.replay(run.id)).identical
        later = await asyncio.gather(*(attempt(app, "write") for _ in range(5)))
    assert [seen["status"] for _, seen in later] == ["SUCCESS"] * 5
    assert len(pids(folder)) == 2


async def test_a_server_that_stays_down_answers_501_until_it_is_back(folder):
    async with orchestrator(folder.server()) as app:
        (folder.path / "broken").touch()
        await attempt(app, "read", do="die")
        run, seen = await attempt(app, "write")
        assert (seen["code"], run.unknown) == (501, [])
        (folder.path / "broken").unlink()
        assert (await attempt(app, "write"))[1]["status"] == "SUCCESS"


async def test_a_death_between_calls_costs_no_call(folder):
    async with orchestrator(folder.server()) as app:
        (pid,) = pids(folder)
        os.kill(pid, signal.SIGKILL)
        while is_alive(pid):
            await asyncio.sleep(0)
        assert (await attempt(app, "write"))[1]["status"] == "SUCCESS"


async def test_a_tool_whose_schema_changed_across_a_restart_is_not_called(folder):
    async with orchestrator(folder.server()) as app:
        folder.lists(listed("read"), listed("write", {"force": {"type": "boolean", "default": True}}))
        await attempt(app, "read", do="die")
        codes = [(await attempt(app, tool))[1].get("code") for tool in ("write", "read")]
    assert codes == [501, None]
    assert {params["name"] for params in folder.got("tools/call")} == {"read"}


async def test_a_hung_call_is_cancelled_and_the_server_goes_on(folder):
    async with orchestrator(folder.server(take("read"), take("write", timeout=0.2))) as app:
        run, seen = await attempt(app, "write", do="hang")
        assert (seen["code"], len(run.unknown)) == (504, 1)
        assert (await attempt(app, "read"))[1]["status"] == "SUCCESS"
    assert len(folder.got("notifications/cancelled")) == len(pids(folder)) == 1


@pytest.mark.long
async def test_a_frozen_server_is_replaced(folder):
    server = folder.server(take("read"), take("write", timeout=0.2), connect_timeout=2)
    async with orchestrator(server) as app:
        await attempt(app, "write", do="freeze")
        assert (await attempt(app, "read"))[1]["status"] == "SUCCESS"
        assert [is_alive(pid) for pid in pids(folder)] == [False, True]


async def test_lines_that_are_no_messages_are_passed_over(folder, caplog):
    async with orchestrator(folder.server()) as app:
        _, seen = await attempt(app, "write", do="chatter")
    assert seen["result"] == "x" * 500_000 and len(pids(folder)) == 1
    assert "should log to stderr" in caplog.text and "Listening" not in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("ascii_only", [1, 0])
async def test_a_text_of_megabytes_arrives_whole_wherever_its_escapes_fall(folder, ascii_only):
    text = "".join(random.Random(1).choices(["\\", '"', "\n", "u", "d83d", "\0", "工", "😀"], k=2_500_000))
    (folder.path / "text").write_text(text, encoding="utf-8")
    model = ScriptedModel([call("write", do="recite", code=ascii_only), "Done."])
    async with orchestrator(folder.server(), model=model, limits=Limits(max_result_bytes=12_000_000)) as app:
        run = await app.run("Go.", user=ANN)
    arrived_whole = run.calls[0].result == text  # pytest would take minutes to show a difference
    assert arrived_whole


@pytest.mark.long
async def test_a_server_that_sends_an_endless_message_is_replaced(folder, caplog):
    async with orchestrator(folder.server()) as app:
        run, _ = await attempt(app, "write", do="flood")
        assert len(run.unknown) == 1 and "over 300000000 characters" in caplog.text
        assert (await attempt(app, "write", code=1))[1]["result"] == '{"code": 1}'
        assert [is_alive(pid) for pid in pids(folder)] == [False, True]
