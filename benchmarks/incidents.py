"""Replay against the same run live, and how the reading commands grow with the log.

    python -m benchmarks.incidents [replay] [commands] [memory] [viewer]

The large logs hold copies of one short run under different ids and users. Commands are timed inside this
process: Python's start-up would hide any growth.
"""

import argparse
import asyncio
import io
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from hashlib import sha256
from operator import sub
from pathlib import Path

from typer.main import get_command

from counterfoil.agents import Agent, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.cli import app as command_line
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.labels import labels
from counterfoil.orchestrator.log.streams import Streams
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.store import EMPTY, Append, Entry, Store

MODEL = "model\n  schema 1.1\ntype user\ntype order\n  relations\n    define viewer: [user, user:*]\n"
USER = Principal("user:0000", {"orders:read"})
TEMPLATE = "f" * 24
COMMAND = get_command(command_line)


@tool(permission="orders:read", requires=Related("viewer", "order:{order_id}"), read_only=True)
async def get_order(order_id: int) -> str:
    """Look up an order."""
    return "open"


def application(store: Path, turns: list) -> Orchestrator:
    agent = Agent("clerk", tools=[get_order], model=ScriptedModel([*turns, "Done."], record=False))
    return Orchestrator(agent, store=store, relation_model=MODEL)


def clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


async def replay(folder: Path) -> None:
    for steps in 20, 200:
        async with application(folder / f"{steps}.db", [call(get_order, order_id=7)] * steps) as app:
            await app.relations.write([("user:*", "viewer", "order:7")])
            rounds = []
            for _ in range(9):
                start = clocks()
                run = await app.run("Go.", user=USER)
                middle = clocks()
                result = await app.replay(run.id)
                rounds.append([*map(sub, middle, start), *map(sub, clocks(), middle)])
                assert result.identical and len(run.calls) == steps
        live, live_cpu, again, again_cpu = (min(times) * 1e3 for times in zip(*rounds, strict=True))
        print(
            f"{steps} steps: live {live:.1f} ms, replay {again:.1f} ms, {live / again:.1f} times as fast "
            f"({live_cpu / again_cpu:.1f} in processor time alone)"
        )


def run_id(number: int) -> str:
    return sha256(str(number).encode()).hexdigest()[:24]


async def build(folder: Path, runs: int) -> Path:
    path = folder / f"runs-{runs}.db"
    if path.exists():
        return path
    async with application(path, [call(get_order, order_id=7)]) as app:
        await app.relations.write([("user:*", "viewer", "order:7")])
        run = await app.run("Go.", user=USER, run_id=TEMPLATE)
    walk, entries, whole = Walk(Recording(run.id, run.events)), [], set()
    for event in walk:
        walk.fold(event)
        own, shared = labels(event, walk.state)
        entries.append(Entry(encode(event), own))
        whole.update(label for label in shared if label[0] != "user")

    def copy(number: int) -> Append:
        name, user = run_id(number), f"user:{number % 100:04}"
        bodies = (entry.body.decode().replace(TEMPLATE, name).replace(USER.id, user) for entry in entries)
        copied = [Entry(body.encode(), entry.labels) for body, entry in zip(bodies, entries, strict=True)]
        at = walk.state.now - runs + number
        return Append(f"run/{name}", EMPTY, copied, at, None, "completed", [*whole, ("user", user)])

    async with Store(path) as store:
        streams = Streams(store, Path(f"{path}.keys"), create_keys=False)
        for start in range(0, runs, 1000):
            await streams.append(*map(copy, range(start, min(start + 1000, runs))))
    return path


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert not COMMAND.main([*map(str, arguments)], standalone_mode=False)
    return time.perf_counter() - start


def commands(folder: Path) -> None:
    logs = [asyncio.run(build(folder, runs)) for runs in (10_000, 100_000)]
    print(f"{'':38}{'10,000':>10}{'100,000':>11}{'ratio':>7}")
    for command in [
        "runs",
        "runs --user user:0042",
        "runs --had denial",
        "calls --object order:7",
        f"show {run_id(5000)[:8]}",
        f"show {run_id(5000)[:8]} --at 9",
    ]:
        rounds = [[seconds(*command.split(), "--db", log) for log in logs] for _ in range(9)]
        small, large = (min(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"{command:38}{small:7.1f} ms{large:8.1f} ms{large / small:7.2f}")


def memory(folder: Path) -> None:
    # A child's ru_maxrss starts at its parent's, so the child reads its own peak. This needs Linux.
    program = (
        "import atexit, pathlib, counterfoil.orchestrator.cli as cli;"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text())); cli.main()"
    )
    peaks = []
    for runs in 10_000, 100_000:
        command = [sys.executable, "-c", program, "replay", "--all", "--db", asyncio.run(build(folder, runs))]
        start = time.perf_counter()
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        peaks.append(int(printed.partition("VmHWM:")[2].split()[0]) / 1024)
        print(f"{printed.splitlines()[0]} {time.perf_counter() - start:.0f} s, peak {peaks[-1]:.0f} MiB")
    print(f"Ten times the runs take {peaks[1] / peaks[0]:.2f} times the memory")


def viewer(folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    async def record(path: Path, turns: int) -> int:
        async with application(path, [[call(get_order, order_id=n) for n in (7,) * 9 + (8,)]] * turns) as app:
            await app.relations.write([("user:*", "viewer", "order:7")])
            return len((await app.run("Go.", user=USER, run_id=TEMPLATE)).events)

    for turns in 33, 330:
        log, path = folder / f"view-{turns}.db", folder / "page.html"
        events = asyncio.run(record(log, turns))
        written = seconds("view", TEMPLATE, "-o", path, "--db", log)
        with sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(path.as_uri())
            opened = page.evaluate("performance.getEntriesByType('navigation')[0].duration")
            press = page.evaluate(
                """() => { const start = performance.now();
                for (let n = 0; n < 30; n++) { KEYS.get("p")(); document.body.offsetHeight; }
                return (performance.now() - start) / 30; }"""
            )
        print(
            f"{events:,} events: written in {written:.1f} s, {path.stat().st_size / 1e6:.1f} MB, "
            f"opens in {opened:.0f} ms, {press:.0f} ms a key press"
        )


def main() -> None:
    parts = {
        "replay": lambda folder: asyncio.run(replay(folder)),
        "commands": commands,
        "memory": memory,
        "viewer": viewer,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or parts
    if not set(chosen) <= parts.keys():
        parser.error(f"choose among {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            parts[name](Path(folder))
            print()


if __name__ == "__main__":
    main()
