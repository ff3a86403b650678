"""What the feed costs, as ratios from one run: `python -m benchmarks.feed [--streams N]`."""

import argparse
import asyncio
import secrets
import tempfile
import time
from functools import reduce
from statistics import median

from counterfoil.store import EMPTY, Append, Entry, Store, chain
from tests.servers import temporary_postgres

BODIES = [b"x" * 155] * 3
APPENDS_PER_STREAM, PAGE, ROUNDS = 20, 100, 15


async def write(store: Store, streams: int) -> float:
    """The seconds that this many writers take at once."""

    async def one() -> None:
        name, head = f"run/{secrets.token_hex(12)}", EMPTY
        for _ in range(APPENDS_PER_STREAM):
            await store.append(Append(name, head, [*map(Entry, BODIES)], time.time()))
            head = reduce(chain, BODIES, head)

    began = time.perf_counter()
    await asyncio.gather(*(one() for _ in range(streams)))
    return time.perf_counter() - began


async def page_seconds(store: Store, cursor: str) -> float:
    began = time.perf_counter()
    assert len([item async for item in store.feed("run/", after=cursor)]) == PAGE
    return time.perf_counter() - began


async def pages(name: str, locations: list[str], streams: int) -> None:
    async with Store(locations[0]) as one, Store(locations[1]) as tenfold:
        for store in one, *[tenfold] * 10:
            await write(store, streams)
        cursors = [[cursor async for cursor, _ in store.feed("run/")][-PAGE - 1] for store in (one, tenfold)]
        times = [
            (await page_seconds(one, cursors[0]), await page_seconds(tenfold, cursors[1]))
            for _ in range(10 * ROUNDS)
        ]
    small, large = map(median, zip(*times, strict=True))
    print(f"{name}: a page takes {small * 1000:.1f} ms, and {large / small:.2f} times that in 10x the log")


async def main(streams: int) -> None:
    with tempfile.TemporaryDirectory() as folder, temporary_postgres(durable=True) as server:
        await pages("SQLite", [f"{folder}/{name}.db" for name in "ab"], streams)
        await pages("PostgreSQL", [await server.new_schema() for _ in "ab"], streams)
        url = await server.new_schema()
        async with Store(await server.new_schema()) as numbered, Store(url) as plain:
            await server.sql(url, "ALTER TABLE counterfoil_events DROP ordinal")
            ratios = [await write(numbered, streams) / await write(plain, streams) for _ in range(ROUNDS)]
        print(f"PostgreSQL: appends take {median(ratios):.2f} times as long with ordinals as without")
        began, events = time.perf_counter(), ROUNDS * streams * APPENDS_PER_STREAM * len(BODIES)
        async with Store(url):
            print(f"PostgreSQL: numbering {events:,} old events takes {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    asyncio.run(main(parser.parse_args().streams))
