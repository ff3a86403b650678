import asyncio
import sqlite3
import sys
import textwrap
from contextlib import asynccontextmanager, closing, suppress

import pytest

from counterfoil.store import EMPTY, Append, Entry, chain
from tests.servers import Postgres

shared = pytest.mark.parametrize("kind", ["file", "postgres"])
on_file = pytest.mark.parametrize("kind", ["file"])
on_postgres = pytest.mark.parametrize("kind", ["postgres"])


def put(stream, *bodies, after=EMPTY, at=1.0, **rest):
    entries = [body if isinstance(body, Entry) else Entry(body) for body in bodies]
    return Append(stream, after, entries, at, **rest)


def head_of(*bodies):
    head = EMPTY
    for body in bodies:
        head = chain(head, body)
    return head


async def digests_of(store, stream):
    index = await store.index(stream)
    return set(index.stream), {seq: set(found) for seq, found in index.events.items()}


async def bodies(store, stream):
    """A stream's content, once its chain has been checked."""
    page = await store.read(stream)
    head = EMPTY
    for record in page.records:
        head = chain(head, record.body)
        assert (record.seq, record.hash) == head
    assert page.head == head
    return [record.body for record in page.records]


async def sql(location, query):
    """Go around the store, as a database administrator would."""
    if location.startswith("postgres"):
        return await Postgres.sql(location, query)
    with closing(sqlite3.connect(location, isolation_level=None)) as db:
        return db.execute(query).fetchall()


@asynccontextmanager
async def process(code, *arguments):
    """Another Python process, in which `code` is the body of an async function."""
    script = (
        "import asyncio, os, sys\nfrom counterfoil.store import *\nasync def main(location, *arguments):\n"
        f"{textwrap.indent(textwrap.dedent(code), '    ')}\nasyncio.run(main(*sys.argv[1:]))"
    )
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, *map(str, arguments), stdin=pipe, stdout=pipe
    )
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            if child.returncode is None:
                child.kill()
        await child.communicate(b"")


async def output(code, *arguments):
    async with process(code, *arguments) as child:
        printed, _ = await child.communicate(b"")
    assert child.returncode == 0
    return printed.decode().strip()
