"""The real Orchestrator on SQLite, on PostgreSQL and through Temporal, and takeover after a kill.

    python -m benchmarks.fleet

Starts its own servers, and prints a table for docs/benchmarks.md. A step is a model's reply and one tool
call, with a permission and a relation checked. Models and tools answer at once.
"""

import asyncio
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from counterfoil.agents import Agent, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator
from tests.fleet import utility
from tests.fleet.servers import temporary_temporal, worker_processes
from tests.servers import Postgres, temporary_postgres
from tests.world import ANN, ANNS_ORDERS, MODEL, QUERY, Order

RUNS, STEPS, ROUNDS = 200, 20, 3
TAKEOVERS = 3, 10
DAILY, R, S, P = 10_000_000, 350, 10, 20_000  # as docs/deployment.md assumes
SIZE = """SELECT sum(pg_total_relation_size(oid))::int8 FROM pg_class
WHERE relkind = 'r' AND relname LIKE 'counterfoil%'"""


@tool(permission=QUERY, requires=Related("viewer", "order:{order_id}"), read_only=True)
async def get_order(order_id: int) -> Order:
    """Look up one bill."""
    return Order(order_id=order_id, amount=42.5)


def build(store: str, keys: str, temporal: str | None = None) -> Orchestrator:
    """The prompt is the number of steps to take."""

    def reply(request):
        return call(get_order, order_id=7) if request.turn < int(request.messages[0].content) else "done"

    clerk = Agent("clerk", model=ScriptedModel(reply, record=False), tools=[get_order])
    return Orchestrator(clerk, store=store, keys=keys, relation_model=MODEL, temporal=temporal)


def for_worker() -> Orchestrator:
    return build(*(os.environ[f"BENCHMARK_{name}"] for name in ("STORE", "KEYS", "TEMPORAL")))


async def seconds_for(app: Orchestrator, runs: int, steps: int) -> float:
    start = time.perf_counter()
    done = await asyncio.gather(*(app.run(str(steps), user=ANN) for _ in range(runs)))
    took = time.perf_counter() - start
    assert all(run.output == "done" and len(run.calls) == steps and not run.denials for run in done)
    return took


async def warm(app: Orchestrator) -> None:
    await app.relations.write(ANNS_ORDERS)
    await seconds_for(app, 10, 2)


async def stores(postgres: Postgres, folder: Path) -> dict[str, str]:
    """The two take turns, so that a change in the machine's load falls on both."""
    keys = str(folder / "keys")
    async with build(str(folder / "runs.db"), keys) as lite, build(postgres.new_database(), keys) as big:
        for app in lite, big:
            await warm(app)
        pairs = [[await seconds_for(app, RUNS, STEPS) for app in (lite, big)] for _ in range(ROUNDS)]
    rates = [RUNS * STEPS / min(times) for times in zip(*pairs, strict=True)]
    ratios = sorted(first / second for first, second in pairs)
    return {
        f"Steps a second, embedded, {RUNS} runs at once, SQLite": f"{rates[0]:,.0f}",
        "The same on PostgreSQL": f"{rates[1]:,.0f}",
        f"PostgreSQL against SQLite, median of {ROUNDS} (least)": (
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f})"
        ),
    }


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def costs(postgres: Postgres, temporal: str, folder: Path) -> dict[str, str]:
    """Runs without a step give the cost of a run; what longer ones add is the cost of their steps."""
    url, keys = postgres.new_database(), str(folder / "keys")
    settings = {"BENCHMARK_STORE": url, "BENCHMARK_KEYS": keys, "BENCHMARK_TEMPORAL": temporal}
    async with (
        build(url, keys, temporal) as app,
        worker_processes("benchmarks.fleet:for_worker", settings) as start,
    ):
        worker = await (await start()).says("Ready")
        await warm(app)
        latency = statistics.median([await seconds_for(app, 1, 0) for _ in range(21)])

        async def totals() -> tuple[float, int]:
            return cpu_seconds(worker.pid), (await postgres.sql(url, SIZE))[0][0]

        spent, before = [], await totals()
        for steps in 0, STEPS:
            await seconds_for(app, RUNS, steps)
            after = await totals()
            spent.append([(new - old) / RUNS for new, old in zip(after, before, strict=True)])
            before = after
    (run_cpu, run_bytes), (long_cpu, long_bytes) = spent
    step_cpu, step_bytes = (long_cpu - run_cpu) / STEPS, (long_bytes - run_bytes) / STEPS
    cores, disk = 2 * R * (run_cpu + S * step_cpu), DAILY * (run_bytes + S * step_bytes + P)
    return {
        "Through Temporal: from `run` to the answer, no steps, median": f"{latency * 1000:,.0f} ms",
        "`c_run`, a worker's CPU for a run": f"{run_cpu * 1000:.1f} ms",
        "`c_step`, a worker's CPU for a step": f"{step_cpu * 1000:.2f} ms",
        "`b_run`, PostgreSQL's disk for a run, indexes included": f"{run_bytes:,.0f} bytes",
        "`b_step`, the same for a step": f"{step_bytes:,.0f} bytes",
        "Reckoned from these as below: worker cores; disk a day": f"{cores:.0f}; {disk / 1e9:,.0f} GB",
    }


async def takeover(postgres: Postgres, temporal: str, folder: Path, seconds: int) -> dict[str, str]:
    """From SIGKILL until each of the worker's runs is asking its model again, on the other worker."""
    folder.mkdir()
    settings = {"store": postgres.new_database(), "temporal": temporal, "folder": folder}
    settings["takeover_seconds"] = seconds
    files, count = utility.Folder(folder), 50
    files.close("think-0")
    async with (
        utility.build(**settings) as app,
        worker_processes(utility.APP, utility.environment(**settings)) as start,
    ):
        ids = [(await app.submit(f"0/{n}")).id for n in range(count)]
        doomed = await (await start()).says("Ready")
        await files.reached("think-0", count)
        heir = await (await start()).says("Ready")
        doomed.signal(signal.SIGKILL)
        killed_at, times = time.perf_counter(), []
        while len(times) < count:
            await asyncio.sleep(0.02)
            taken = sum(pid == heir.pid for _, pid in files.read("think-0"))
            times += [time.perf_counter() - killed_at] * (taken - len(times))
        files.open("think-0")
        assert {(await app.wait(run_id)).status for run_id in ids} == {"completed"}
    name = f"Takeover of {count} runs after SIGKILL, `takeover_seconds={seconds}`, median (last)"
    return {name: f"{statistics.median(times):.1f} s ({times[-1]:.1f} s)"}


async def measure(postgres: Postgres, folder: Path) -> None:
    rows = await stores(postgres, folder)
    with temporary_temporal() as temporal:
        rows |= await costs(postgres, temporal, folder)
        for seconds in TAKEOVERS:
            rows |= await takeover(postgres, temporal, folder / str(seconds), seconds)
    print("\n| Measure | Figure |\n|---|---|")
    for name, figure in rows.items():
        print(f"| {name} | {figure} |")
    print(f"| Load average at the end, on {os.cpu_count()} cores | {os.getloadavg()[0]:.1f} |")


def main() -> None:
    with temporary_postgres(durable=True) as postgres, tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(postgres, Path(folder)))


if __name__ == "__main__":
    main()
