"""The store alone: steps a second, bytes a step, how searches grow, and what idle waiters cost.

    python -m benchmarks.store [--postgres] [steps] [searches] [waiters]

A step is five events of 90 to 220 bytes in two appends, with three labels and two calls of `head`.
"""

import argparse
import asyncio
import os
import random
import sqlite3
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from counterfoil.store import EMPTY, Append, Entry, Head, Store, chain

BODIES = [os.urandom(size) for size in (120, 220, 185, 160, 90)]
WAITERS = 2_000
SEAL = os.urandom(90)
COMMON, RARE = ("user", "ann"), ("user", "cy")
SEARCHES = {
    "newest runs": lambda s: s.streams("run/"),
    "a rare kind": lambda s: s.streams("session/"),
    "a unique prefix": lambda s: s.streams("run/rare7"),
    "the oldest hour": lambda s: s.streams("run/", since=0, until=3600),
    "a rare state": lambda s: s.streams("run/", states=["waiting"]),
    "a common label": lambda s: s.streams("run/", labels=[COMMON]),
    "a rare label": lambda s: s.streams("run/", labels=[RARE]),
    "common and rare labels": lambda s: s.streams("run/", labels=[COMMON, RARE]),
    "events: a common label": lambda s: s.find([COMMON]),
    "events: common and rare": lambda s: s.find([COMMON, RARE]),
    "events: in rare streams": lambda s: s.find([COMMON], stream_labels=[RARE]),
    "events: in common streams": lambda s: s.find([RARE], stream_labels=[COMMON]),
    "read one stream": lambda s: s.read("run/rare7"),
}


def floor_seconds(path: Path, steps: int) -> float:
    """A step's two durable commits through raw sqlite3, with no index, label or thread."""
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE events (body)")
        start = time.perf_counter()
        for bodies in [BODIES[:3], BODIES[3:]] * steps:
            with db:
                db.executemany("INSERT INTO events VALUES (?)", zip(bodies))
        return (time.perf_counter() - start) / steps


async def run(store: Store, steps: int) -> None:
    name, head = f"run/{os.urandom(16).hex()}", EMPTY
    for step in range(steps):
        labels = ("tool", "get_order"), ("object", f"order:{step}"), ("call", "allowed")
        for entries in [*map(Entry, BODIES[:2]), Entry(BODIES[2], labels)], [*map(Entry, BODIES[3:])]:
            await store.head("relations/default")
            await store.append(Append(name, head, entries, time.time(), SEAL, "running"))
            for entry in entries:
                head = chain(head, entry.body)


async def step_seconds(location: str, runs: int, steps: int) -> float:
    async with Store(location) as store:
        await store.append(Append("relations/default", EMPTY, [Entry(b"model")], 0))
        start = time.perf_counter()
        await asyncio.gather(*(run(store, steps) for _ in range(runs)))
        return (time.perf_counter() - start) / (runs * steps)


@asynccontextmanager
async def idle_waiters(store: Store) -> AsyncIterator[dict[str, asyncio.Task[Head]]]:
    names = [f"run/{os.urandom(16).hex()}" for _ in range(WAITERS)]
    waits = {name: asyncio.create_task(store.wait_for_change(name, EMPTY)) for name in names}
    await asyncio.sleep(0.3)
    yield waits
    for wait in waits.values():
        wait.cancel()
    await asyncio.wait(waits.values())


async def idle_costs(location: str) -> tuple[float, float]:
    """The share of a core that idle waiters take, and the seconds until one hears of another's append."""
    async with Store(location) as other, Store(location) as store, idle_waiters(store) as waits:
        start = time.process_time()
        await asyncio.sleep(4)
        share, delays = (time.process_time() - start) / 4, []
        for name, wait in list(waits.items())[:20]:
            await asyncio.sleep(random.uniform(0.03, 0.06))
            await other.append(Append(name, EMPTY, [Entry(b"")], 0))
            start = time.perf_counter()
            await wait
            delays.append(time.perf_counter() - start)
    return share, statistics.median(delays)


async def slowdown(location: str, *, same_handle: bool) -> float:
    """A writer's time beside idle waiters against its time alone. The two take turns."""
    ratios = []
    for _ in range(9):
        async with Store(location) as other, Store(location) as store:
            writer = store if same_handle else other
            await run(writer, 5)
            alone = await timed(run(writer, 100))
            async with idle_waiters(store):
                ratios.append(await timed(run(writer, 100)) / alone)
    return statistics.median(ratios)


async def timed(work: Awaitable[None]) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def fill(store: Store, streams: int) -> None:
    def stream(name: str, at: int, state: str, *labels: tuple[str, str]) -> Append:
        return Append(name, EMPTY, [Entry(BODIES[0], labels), Entry(BODIES[1])], at, SEAL, state, labels)

    for kind in "run", "session":  # the oldest streams, so that a scan would find them last
        await store.append(*(stream(f"{kind}/rare{n}", n, "waiting", COMMON, RARE) for n in range(10)))
    for start in range(0, streams, 1000):
        numbers = range(start, start + 1000)
        await store.append(*(stream(f"run/{os.urandom(16).hex()}", n, "done", COMMON) for n in numbers))


async def search_seconds(small_location: str, large_location: str) -> list[dict[str, float]]:
    """The two stores take turns, so that a change in the machine's load falls on both."""
    async with Store(small_location) as small, Store(large_location) as large:
        await fill(small, 10_000)
        await fill(large, 100_000)
        timings = {store: dict.fromkeys(SEARCHES, float("inf")) for store in (small, large)}
        for name, search in [*SEARCHES.items()] * 15:
            for store, best in timings.items():
                start = time.perf_counter()
                assert await search(store)
                best[name] = min(best[name], time.perf_counter() - start)
    return list(timings.values())


async def measure(folder: Path, server, parts: list[str]) -> None:
    async def location(kind: str) -> str:
        return await server.new_schema() if kind == "PostgreSQL" else str(folder / os.urandom(8).hex())

    kinds = ["SQLite", "PostgreSQL"] if server else ["SQLite"]
    if "steps" in parts:
        floor = min(floor_seconds(folder / f"floor{n}", 300) for n in range(3))
        print(f"raw sqlite3, 1 run: {floor * 1000:.2f} ms a step")
        for kind in kinds:
            for runs, steps in (1, 500), (200, 20):
                places = [await location(kind) for _ in range(3)]
                best = min([await step_seconds(place, runs, steps) for place in places])
                line = f"{kind}, {runs} at once: {best * 1000:.2f} ms a step ({best / floor:.2f} x raw)"
                size = Path(places[0]).stat().st_size // (runs * steps) if kind == "SQLite" else None
                print(f"{line}, {1 / best:,.0f} steps/s" + (f", {size:,} bytes a step" if size else ""))
    for kind in kinds if "waiters" in parts else []:
        share, delay = await idle_costs(await location(kind))
        own, foreign = [await slowdown(await location(kind), same_handle=same) for same in (True, False)]
        print(
            f"{kind}, {WAITERS:,} idle waiters: {share:.1%} of a core, woken in {delay * 1000:.0f} ms; "
            f"a step takes {own:.2f} x as long on their handle and {foreign:.2f} x on another"
        )
    for kind in kinds if "searches" in parts else []:
        small, large = await search_seconds(await location(kind), await location(kind))
        print(f"\n{kind + ', ms at':28}{'10,000':>8}{'100,000':>9}{'ratio':>7}")
        for name in SEARCHES:
            print(
                f"{name:28}{small[name] * 1000:8.2f}{large[name] * 1000:9.2f}{large[name] / small[name]:7.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "searches", "waiters"], help="by default, all")
    parser.add_argument("--postgres", action="store_true", help="also on a temporary PostgreSQL cluster")
    options = parser.parse_args()
    with ExitStack() as stack:
        server = None
        if options.postgres:
            from tests.servers import temporary_postgres

            server = stack.enter_context(temporary_postgres(durable=True))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        asyncio.run(measure(folder, server, options.parts))


if __name__ == "__main__":
    main()
