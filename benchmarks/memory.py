"""Resident memory with many runs in flight, or after many have finished, as JSON. Linux only."""

import asyncio
import json
import resource
import sys
import tempfile
from pathlib import Path

from counterfoil.agents import Agent, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator

MODEL = "model\n  schema 1.1\ntype user\ntype team\n  relations\n    define member: [user]\n"
USER = Principal("user:bench", {"bench"})


@tool(permission="bench", requires=Related("member", "team:bench"))
async def work(x: int) -> str:
    return f"ok {x}"


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


async def in_flight(app, count, arrived):
    """Each run has made one call, and they all wait for their model at once."""
    runs = await asyncio.gather(*(app.run("go", user=USER) for _ in range(count)))
    assert all(run.output == "done" for run in runs)
    return {"mb": arrived["mb"]}


async def finished(app, count, arrived):
    """Every tenth run is in a session of its own."""
    samples = {}
    for done in range(200, count + 1, 200):
        sessions = [None if n % 10 else f"{done}-{n}" for n in range(200)]
        runs = await asyncio.gather(*(app.run("go", user=USER, session=session) for session in sessions))
        assert all(run.output == "done" for run in runs)
        samples[done] = megabytes()
    return {"early_mb": samples[count // 10], "mb": samples[count]}


async def main(name, count):
    everyone, arrived = asyncio.Barrier(count if name == "in_flight" else 1), {}

    async def answer(request):
        if await everyone.wait() == 0 and name == "in_flight":
            arrived["mb"] = megabytes()
        return "done"

    agent = Agent("worker", tools=[work], model=ScriptedModel([call(work, x=1), answer], record=False))
    with tempfile.TemporaryDirectory() as folder:
        store, limits = Path(folder, "bench.db"), Limits(max_runs=2 * count)  # so that none of them queues
        async with Orchestrator(agent, store=store, relation_model=MODEL, limits=limits) as app:
            await app.relations.write([(USER.id, "member", "team:bench")])
            return await {"in_flight": in_flight, "finished": finished}[name](app, count, arrived)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1], int(sys.argv[2])))))
