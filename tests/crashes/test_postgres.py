"""Real processes on a real PostgreSQL, which restarts under them."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Store
from tests.crashes import bank
from tests.servers import temporary_postgres
from tests.world import of_type

pytestmark = [pytest.mark.anyio, pytest.mark.long]


@pytest.fixture(scope="module")
def postgres():
    with temporary_postgres() as server:
        yield server


@asynccontextmanager
async def inside_ten_transfers(url, keys):
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", bank.__name__, url, keys],
        cwd=Path(__file__).parents[2],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        for _ in bank.RUNS:
            assert (await process.stdout.readline()).startswith(b"debit")
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_a_live_driver_keeps_its_runs_through_a_restart_and_its_writes_finish(postgres, tmp_path):
    url, keys = await postgres.new_schema(), tmp_path / "keys"
    async with inside_ten_transfers(url, keys) as driving, bank.application(url, keys, None) as app:
        waiting = asyncio.gather(*map(app.wait, bank.RUNS))
        await app.resume(bank.RUNS[0])  # by now the waiters are waiting
        await postgres.restart()
        # This returns only once others' locks may be taken again.
        assert {run.status for run in await asyncio.gather(*map(app.resume, bank.RUNS))} == {"running"}
        printed, _ = await driving.communicate(b"\n")
        runs = await waiting
    assert sorted(printed.decode().splitlines()) == [f"credit {run_id}" for run_id in bank.RUNS]
    assert [(run.calls[0].result, run.unknown, of_type(run, "run.resumed")) for run in runs] == [
        ("moved", [], [])
    ] * 10


async def test_the_runs_of_a_driver_that_died_during_a_restart_are_taken_over(postgres, tmp_path):
    url, keys = await postgres.new_schema(), tmp_path / "keys"
    async with inside_ten_transfers(url, keys) as driving, bank.application(url, keys, None) as app:
        waiting = asyncio.gather(*map(app.wait, bank.RUNS))
        await app.resume(bank.RUNS[0])
        await asyncio.to_thread(postgres.stop)
        driving.kill()
        await asyncio.to_thread(postgres.start)
        async with asyncio.timeout(30):
            runs = await waiting
    assert [(run.output, len(run.unknown)) for run in runs] == [("Done.", 1)] * 10


async def test_by_default_recovery_neither_asks_for_every_run_at_once_nor_locks_them_all(postgres, tmp_path):
    url, asked, last, released = await postgres.new_schema(), [], asyncio.Event(), asyncio.Event()

    async def answer(request):
        if request.messages[0].content == "last" and recovering:
            last.set()
        else:
            asked.append(request.conversation)
            await released.wait()
        return "Done."

    def application():
        clerk = Agent("clerk", model=ScriptedModel(answer, record=False))
        return Orchestrator(clerk, store=Store(url), keys=tmp_path / "keys")

    recovering = None
    async with application() as app:
        await asyncio.gather(*(app.submit("hello") for _ in range(600)))
        await app.submit("last", user=Principal("user:bob", tenant="globex"))
    asked.clear()
    async with application() as app:
        recovering = asyncio.create_task(app.recover())
        await last.wait()
        [(locks,)] = await postgres.sql(url, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'")
        at_once = len(asked)
        released.set()
        assert [run.output for run in await recovering] == ["Done."] * 601
    assert at_once <= 225 and locks <= 250
