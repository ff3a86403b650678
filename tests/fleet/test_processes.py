"""Real `counterfoil worker` processes on PostgreSQL: killed, frozen, drained and refused."""

import asyncio
import json
import signal
import subprocess
from collections import Counter
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest

from tests.fleet import utility
from tests.fleet.servers import COUNTERFOIL, worker_processes, working
from tests.servers import PASSWORD
from tests.world import ANN, ANNS_ORDERS, of_type, reasons

pytestmark = [pytest.mark.anyio, pytest.mark.long]


class Fleet:
    def __init__(self, app, url, files, start):
        self.app, self.url, self.files, self.start = app, url, files, start

    async def workers(self, count, *options):
        started = [await self.start(*options) for _ in range(count)]
        return [await worker.says("Ready") for worker in started]


@pytest.fixture
async def fleet(postgres, temporal, tmp_path):
    settings = {"store": await postgres.new_schema(), "temporal": temporal, "folder": tmp_path}
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(utility.build(**settings))
        await app.relations.write(ANNS_ORDERS)
        start = await stack.enter_async_context(
            worker_processes(utility.APP, utility.environment(**settings))
        )
        yield Fleet(app, settings["store"], utility.Folder(tmp_path), start)


async def test_200_runs_outlive_a_killed_worker_a_frozen_one_and_a_restart_of_postgresql(fleet, postgres):
    app, files, sessions = fleet.app, fleet.files, [f"s{n}" for n in range(50)]
    files.close("pay-0", "think-1")
    options = "--max-runs", "30"  # of 50 at once, so that each worker has at least 20
    starting = asyncio.create_task(fleet.workers(2, *options))
    ids = {}

    async def say(turn, session):
        ids[f"{turn}/{session}"] = (await app.submit(f"{turn}/{session}", user=ANN, session=session)).id

    await asyncio.gather(*(say(turn, session) for turn in range(3) for session in sessions))
    killed, frozen = await starting

    cut_short = [prompt for prompt, pid in (await files.reached("pay-0", 50)).items() if pid == killed.pid]
    killed.signal(signal.SIGKILL)
    await killed.exit_code()
    files.open("pay-0")
    [spare] = await fleet.workers(1, *options)

    # The frozen worker's models are about to ask for a write, and will still ask when it wakes.
    stranded = [prompt for prompt, pid in (await files.reached("think-1", 50)).items() if pid == frozen.pid]
    frozen.signal(signal.SIGSTOP)
    files.open("think-1")
    await asyncio.gather(*(app.wait(ids[prompt]) for prompt in stranded))
    files.close("pay-3")
    frozen.signal(signal.SIGCONT)
    await asyncio.gather(*(say(3, session) for session in sessions))

    await files.reached("pay-3", 50)
    await asyncio.to_thread(postgres.stop)
    files.open("pay-3")
    await asyncio.to_thread(postgres.start)

    runs = dict(zip(ids, await asyncio.gather(*map(app.wait, ids.values())), strict=True))
    assert Counter(run.status for run in runs.values()) == {"completed": 200}
    ledger = files.read("ledger")
    assert Counter(prompt for prompt, _ in ledger) == dict.fromkeys(ids, 1)
    assert min(len(cut_short), len(stranded)) >= 20
    assert all(len(runs[prompt].unknown) == 1 for prompt in cut_short)
    assert {dict(ledger)[prompt] for prompt in stranded} == {spare.pid}
    assert frozen.pid in dict(files.read("pay-3")).values(), "it went back to work"
    for session in sessions:
        prompts = [f"{turn}/{session}" for turn in range(4)]
        assert [runs[prompt].output for prompt in prompts] == [" ".join(prompts[: n + 1]) for n in range(4)]
        for earlier, later in pairwise(runs[prompt] for prompt in prompts):
            assert of_type(earlier, "model.replied")[-1].at <= of_type(later, "run.started")[0].at
    verifying = await asyncio.create_subprocess_exec(
        *COUNTERFOIL, "verify", "--db", fleet.url, "--json", stdout=subprocess.PIPE
    )
    for run in runs.values():
        assert (await app.replay(run.id)).divergences == []
    verdict = json.loads((await verifying.communicate())[0])
    assert (verifying.returncode, verdict["findings"], verdict["streams"]["run"]) == (0, [], 200)


async def test_a_tuple_deleted_here_is_honoured_by_the_very_next_decision_on_each_worker(fleet):
    app, files = fleet.app, fleet.files
    files.close("again")
    ids = [(await app.submit(name, user=ANN, agent="reader")).id for name in "ab"]
    workers = await fleet.workers(2, "--max-runs", "1")
    await files.reached("again", 2)
    await app.relations.delete([("user:ann", "viewer", "order:7")])
    files.open("again")
    runs = [await app.wait(run_id) for run_id in ids]
    assert [reasons(run) for run in runs] == [["relation"], ["relation"]]
    assert {run.calls[0].result for run in runs} == {worker.pid for worker in workers}


async def test_sigterm_lets_a_running_tool_finish_and_leaves_the_rest_to_another_worker(fleet):
    app, files = fleet.app, fleet.files
    files.close("pay-0", "think-1")
    paying, thinking = [(await app.submit(prompt)).id for prompt in ("0/a", "1/b")]
    [worker] = await fleet.workers(1)
    await files.reached("pay-0", 1)
    await files.reached("think-1", 1)
    worker.signal(signal.SIGTERM)
    await worker.says("Stopping")
    files.open("pay-0")
    assert await worker.exit_code() == 0
    assert len(worker.lines) == 2 and PASSWORD not in worker.lines[0]
    left = [await app.get(run_id) for run_id in (paying, thinking)]
    assert [(run.status, len(of_type(run, "call.returned"))) for run in left] == [
        ("queued", 1),
        ("queued", 0),
    ]
    files.open("think-1")
    async with working(app):
        runs = [await app.wait(run_id) for run_id in (paying, thinking)]
    assert [(run.output, run.unknown) for run in runs] == [("0/a", []), ("1/b", [])]
    assert [prompt for prompt, _ in files.read("ledger")] == ["0/a", "1/b"]
