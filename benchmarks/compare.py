"""Counterfoil beside four frameworks and the disk's floor, in one run: `make bench`.

Each cell is a fresh process. Frameworks take turns, round after round, and the median round counts.
It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

HERE, US = Path(__file__).absolute().parent, "counterfoil"
IMPORTS = {
    US: "from counterfoil.orchestrator import Orchestrator",
    "openai-agents": "from agents import Agent, Runner",
    "langgraph": "from langchain.agents import create_agent",
    "pydantic-ai-slim": "from pydantic_ai import Agent",
    "agentscope": "from agentscope.agent import Agent",
}
PEERS = [name for name in IMPORTS if name != US]
DURABLE = [name for name in PEERS if name != "agentscope"]  # it saves only when a run ends
REPEATS = {"steps20": 15, "steps200": 3, "concurrent": 5, "fanout": 9}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
FIRST_RELEASE = CACHE / "counterfoil-tests/release-1/bin/python"  # from .ci/install-release
MISSES = []
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or import times would include compiling


def output(*command):
    """Run away from the checkout, whose `agents` folder would shadow the OpenAI Agents SDK."""
    return subprocess.check_output([str(part) for part in command], cwd=tempfile.gettempdir(), text=True)


def cell(python, script, *arguments):
    return json.loads(output(python, "-P", HERE / script, *arguments).splitlines()[-1])


def rounds(count, cells):
    """Run each of the named cells in turn, `count` times over, and keep each one's median."""
    results = [{name: run() for name, run in cells.items()} for _ in range(count)]
    return {name: sorted((r[name] for r in results), key=lambda row: row["ms"])[count // 2] for name in cells}


def floor_ms(steps=500):
    """Two durable commits a step, of three events and two, through bare sqlite3."""
    with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(Path(folder, "floor.db"))) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE event (body)")
        times = []
        for _ in range(2 * steps):
            start = time.perf_counter()
            for events in (3, 2):
                with db:
                    db.executemany("INSERT INTO event VALUES (?)", [(bytes(200),)] * events)
            times.append(time.perf_counter() - start)
    return median(times[steps:]) * 1e3  # the first half grows the WAL


def wall(*command):
    start = time.perf_counter()
    output(*command)
    return {"ms": (time.perf_counter() - start) * 1e3}


def report(what, ratio, target, *, at_least):
    met = ratio >= target if at_least else ratio <= target
    if not met:
        MISSES.append(what)
    print(
        f"{what:76}{ratio:9.2f}   {'>=' if at_least else '<='} {target:<6g}{'met' if met else 'MISSED'}",
        flush=True,
    )


def speed(pythons, count):
    rows = {}
    for workload, repeat in REPEATS.items():
        cells = {
            name: lambda p=python, n=name, w=workload, r=repeat: cell(p, "workloads.py", n, w, "--repeat", r)
            for name, python in pythons.items()
        }
        rows[workload] = rounds(count, cells)
    print(f"{'ms a step':28}" + "".join(f"{workload:>12}" for workload in rows) + f"{'bytes':>9}")
    for name in pythons:
        last = rows["steps200"][name]
        times = "".join(f"{row[name]['ms']:12.2f}" for row in rows.values())
        print(f"{name + ' ' + last['version']:28}{times}{last['bytes']:9.0f}")
    print(f"{'two bare commits':28}{floor_ms():12.2f}\n")
    for workload, peers, label, target in (
        ("steps20", DURABLE, "the fastest peer that saves each step", 2.5),
        ("steps20", ["agentscope"], "AgentScope", 1),
        ("steps200", DURABLE, "the fastest peer that saves each step", 3.5),
        ("steps200", ["agentscope"], "AgentScope", 1),
        ("concurrent", PEERS, "the fastest of all", 8),
        ("fanout", PEERS, "the fastest of all", 3),
    ):
        ratio = min(rows[workload][peer]["ms"] for peer in peers) / rows[workload][US]["ms"]
        report(f"{workload}: times as fast as {label}", ratio, target, at_least=True)


def our_cell(python, workload, *options):
    return lambda: cell(python, "workloads.py", US, workload, "--repeat", REPEATS[workload], *options)


def release(pythons, count):
    for workload in REPEATS:
        rows = rounds(
            count, {"now": our_cell(pythons[US], workload), "then": our_cell(FIRST_RELEASE, workload)}
        )
        ratio = rows["now"]["ms"] / rows["then"]["ms"]
        report(f"{workload}: a step against one of the first release", ratio, 1, at_least=False)


def bounds(pythons, count):
    for workload in ("steps200", "concurrent"):
        cells = {
            "plain": our_cell(pythons[US], workload),
            "bounded": our_cell(pythons[US], workload, "--bounded"),
        }
        rows = rounds(count, cells)
        ratio = rows["bounded"]["ms"] / rows["plain"]["ms"]
        report(
            f"{workload}: a step with a known target and a quota against one without",
            ratio,
            1.25,
            at_least=False,
        )


def scaling(pythons, count):
    def ours(*arguments):
        return lambda: cell(pythons[US], "workloads.py", US, *arguments)

    rows = rounds(
        count,
        {
            "short": ours("steps200"),
            "long": ours("steps2000", "--repeat", 1),
            "many": ours("steps200", "--tools", 1000),
        },
    )
    report(
        "a step of 2,000 against a step of 200", rows["long"]["ms"] / rows["short"]["ms"], 1.3, at_least=False
    )
    report("bytes a step of 2,000", rows["long"]["bytes"], 1500, at_least=False)
    report(
        "a step with 1,000 tools against 50", rows["many"]["ms"] / rows["short"]["ms"], 1.5, at_least=False
    )


def memory(pythons, count):
    report(
        "MB with 5,000 runs in flight",
        cell(pythons[US], "memory.py", "in_flight", 5000)["mb"],
        300,
        at_least=False,
    )
    row = cell(pythons[US], "memory.py", "finished", 100_000)
    what = f"memory after 100,000 runs against {row['early_mb']:.0f} MB after 10,000"
    report(what, row["mb"] / row["early_mb"], 1.1, at_least=False)


def start_up(pythons, count):
    cells = {name: lambda p=python, n=name: wall(p, "-c", IMPORTS[n]) for name, python in pythons.items()}
    cells["--help"] = lambda: wall(pythons[US].with_name(US), "--help")
    rounds(1, cells)  # writes the bytecode
    rows = rounds(2 * count + 1, cells)
    print("ms for a whole process: " + ", ".join(f"{name} {row['ms']:.0f}" for name, row in rows.items()))
    quickest = min(rows[peer]["ms"] for peer in PEERS)
    report("import against the quickest peer's", rows[US]["ms"] / quickest, 0.6, at_least=False)
    report("counterfoil --help against that", rows["--help"]["ms"] / quickest, 0.33, at_least=False)


PARTS = {part.__name__: part for part in (speed, release, bounds, scaling, memory, start_up)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {os.cpu_count()} cores\n")
    for part in args.only:
        PARTS[part](
            {US: Path(sys.executable), **dict.fromkeys(PEERS, args.peers_python.absolute())}, args.rounds
        )
    sys.exit(1 if MISSES else 0)
