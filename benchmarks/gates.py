"""Whether a gate's calls stay as cheap as it grows. Exits 1 if a late one costs over twice an early one.

python -m benchmarks.gates [--calls 10000] [--store URL]
"""

import argparse
import asyncio
import multiprocessing
import secrets
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from counterfoil.agents import Agent, Related, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

MODEL = "model\n  schema 1.1\ntype user\ntype team\n  relations\n    define member: [user]\n"
USER = Principal("user:bench", {"bench"})
EARLY, SAMPLES, PROCESSES, MOST = 100, 100, 7, 2.0


@tool(permission="bench", requires=Related("member", "team:bench"))
async def work(x: int) -> str:
    return f"ok {x}"


def application(store, keys):
    return Orchestrator(Agent("coder", tools=[work]), store=store, keys=keys, relation_model=MODEL)


async def timed_call(gate):
    began = time.perf_counter()
    reply = await gate.call("work", {"x": 1}, key=secrets.token_hex(8))
    seconds = time.perf_counter() - began
    assert reply.result == "ok 1", reply
    return seconds


async def grown(app, calls):
    gate = await app.open(user=USER)
    for _ in range(calls):
        await timed_call(gate)
    return gate


async def in_one_process(store, keys, calls):
    """The two gates take turns, so that other load on the machine slows both alike."""
    async with application(store, keys) as app:
        await app.relations.write([(USER.id, "member", "team:bench")])
        long, short = await grown(app, calls - SAMPLES // 2), await grown(app, EARLY - SAMPLES // 2)
        pairs = [(await timed_call(short), await timed_call(long)) for _ in range(SAMPLES)]
        return long.run_id, *map(median, zip(*pairs, strict=True))


async def first_call(store, keys, run_id):
    """In a process that has served another gate, so that imports and connections are not counted."""
    async with application(store, keys) as app:
        other = await grown(app, EARLY)
        began = time.perf_counter()
        gate = await app.open(user=USER, run_id=run_id)
        opening = time.perf_counter() - began
        first = await timed_call(gate)
        return opening, first, median([await timed_call(other) for _ in range(9)])


def in_another_process(*arguments):
    return asyncio.run(first_call(*arguments))


def measure(store, keys, calls):
    run_id, early, late = asyncio.run(in_one_process(store, keys, calls))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        samples = [pool.submit(in_another_process, store, keys, run_id).result() for _ in range(PROCESSES)]
    opening, first, early_there = map(median, zip(*samples, strict=True))
    rows = {f"Call {calls:,}": (late, early), "Its first in another process": (first, early_there)}
    print(f"{'':30}{'ms':>8}{f'call {EARLY}':>10}{'ratio':>8}")
    for name, (seconds, base) in rows.items():
        verdict = "" if seconds <= MOST * base else f"  MISSED: at most {MOST:g}"
        print(f"{name:30}{seconds * 1000:8.2f}{base * 1000:10.2f}{seconds / base:8.2f}{verdict}")
    print(f"{'Opening it there, before that':30}{opening * 1000:8.2f}")
    return all(seconds <= MOST * base for seconds, base in rows.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gates")
    parser.add_argument("--calls", type=int, default=10_000, help="how long the gate grows (10000)")
    parser.add_argument("--store", help="the URL of an empty database (a temporary SQLite file)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return measure(options.store or Path(folder, "bench.db"), Path(folder, "keys.pem"), options.calls)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
