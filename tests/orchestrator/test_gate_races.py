"""A gate under rivals, failing stores, dead processes and changing code."""

import asyncio

import pytest

from counterfoil.agents import Agent, tool
from counterfoil.orchestrator.log import gate_journal
from counterfoil.store import Store, StoreError
from tests.world import ANN, QUERY

pytestmark = pytest.mark.anyio


class Unreliable(Store):
    """It gives way to other tasks, as a database server does, and fails when it is told to."""

    refuses = None
    """Appends that hold these bytes fail."""
    whole_reads = 0
    whole_reads_fail = False

    async def append(self, *appends):
        if self.refuses and any(self.refuses in entry.body for entry in appends[0].entries):
            raise StoreError("The disk is full.")
        await super().append(*appends)

    async def read(self, stream, after=0, **options):
        if stream.startswith("run/") and not after:
            self.whole_reads += 1
            if self.whole_reads_fail:
                raise StoreError("The disk can't be read.")
        return await super().read(stream, after, **options)

    async def try_lock(self, name):
        lock = await super().try_lock(name)
        await asyncio.sleep(0)
        return lock


@pytest.fixture
def store(db):
    return Unreliable(db)


@pytest.fixture
def summarizing_often(monkeypatch):
    monkeypatch.setattr(gate_journal, "SUMMARY_EVERY", 8)


@tool(permission=QUERY, read_only=True)
async def echo(text: str) -> str:
    return text


ECHOER = Agent("coder", tools=[echo])


async def test_parallel_calls_keep_their_own_arguments_when_another_process_came_first(serve):
    async with serve(ECHOER) as one, serve(ECHOER) as two:
        gate, rival = [await app.open(user=ANN, run_id="r") for app in (one, two)]
        await rival.call("echo", {"text": "first"})
        replies = await asyncio.gather(*(gate.call("echo", {"text": text}) for text in "abc"))
    assert [reply.result for reply in replies] == ["a", "b", "c"]
