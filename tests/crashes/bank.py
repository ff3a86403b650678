"""A process that is inside ten transfers, each between its debit and its credit, until it reads a line."""

import asyncio
import sys

from counterfoil.agents import Agent, ToolContext, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator

RUNS = [f"transfer{number}" for number in range(10)]


def application(url, keys, between):
    @tool(public=True)
    async def transfer(ctx: ToolContext) -> str:
        print("debit", ctx.run_id, flush=True)
        await between()
        print("credit", ctx.run_id, flush=True)
        return "moved"

    teller = Agent("teller", model=ScriptedModel([call(transfer), "Done."]), tools=[transfer])
    return Orchestrator(teller, store=url, keys=keys)


async def main(url, keys):
    go_on = asyncio.Event()
    async with application(url, keys, go_on.wait) as app:
        for run_id in RUNS:
            await app.submit("Move it.", run_id=run_id)
        await asyncio.to_thread(sys.stdin.readline)
        go_on.set()
        for run_id in RUNS:
            await app.wait(run_id)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
