"""Real processes race for one quota."""

import asyncio
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.crashes.spender import AMOUNT, ANN, RUNS_EACH, TOTAL, cashier
from tests.servers import temporary_postgres

pytestmark = [pytest.mark.anyio, pytest.mark.long]


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "runs.db")
    else:
        with temporary_postgres() as server:
            yield server.url()


@asynccontextmanager
async def spenders(store, folder, roles):
    command, started = [sys.executable, "-m", "tests.crashes.spender", store, folder], []
    try:
        for role in roles:
            options = {"stdin": PIPE, "stdout": PIPE, "cwd": Path(__file__).parents[2]}
            started.append(await asyncio.create_subprocess_exec(*command, role, **options))
        for process in started:
            assert await process.stdout.readline() == b"ready\n"
        yield started
    finally:
        for process in started:
            if process.returncode is None:
                process.kill()
            await process.wait()


async def test_four_processes_never_overspend_a_quota_though_one_is_killed(store, tmp_path):
    async with cashier(store, tmp_path) as app:
        await app.jwks()  # makes the key
        async with spenders(store, tmp_path, ["victim", "survivor", "survivor", "survivor"]) as processes:
            victim, *survivors = processes
            for process in processes:
                process.stdin.write(b"go\n")
            assert await victim.wait() == -signal.SIGKILL
            for process in survivors:
                process.stdin.write(b"go on\n")
            await app.recover()
            assert [await process.wait() for process in survivors] == [0, 0, 0]
        await app.recover()
        runs = await app.runs(limit=4 * RUNS_EACH)
        daily, ever = await app.quotas(ANN)
        assert (await app.verify()).ok
        for run in runs:
            assert (run.status, (await app.replay(run.id)).divergences) == ("completed", [])

    ledger = [[*map(int, line.split())] for line in (tmp_path / "ledger").read_text().splitlines()]
    allowed = sum(event.type == "call.allowed" for run in runs for event in run.events)
    unknown = sum(len(run.unknown) for run in runs)
    assert {pid for pid, _ in ledger} >= {process.pid for process in processes}
    assert unknown > 0 and TOTAL - unknown * AMOUNT <= sum(amount for _, amount in ledger) <= TOTAL
    assert (allowed * AMOUNT, daily.totals["amount"], ever.calls) == (TOTAL, 0, 1000 - allowed)
    assert {denial.reason for run in runs for denial in run.denials} == {"quota"}
