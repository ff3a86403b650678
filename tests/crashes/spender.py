"""One of several processes that race for a quota: `python -m tests.crashes.spender STORE FOLDER ROLE`.

It waits for a line before it starts. The victim kills itself in its tenth payment. The others stop at their
tenth until a second line comes, so that they can't spend it all before the victim is dead.
"""

import asyncio
import os
import signal
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path

from counterfoil.agents import Agent, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator, Quota

ANN = Principal("user:ann", {"pay"})
TOTAL, AMOUNT, RUNS_EACH = 450, 3, 25
QUOTAS = [
    Quota(per="user", window=timedelta(days=1), totals={"amount": TOTAL}),
    Quota(per="tenant", max_calls=1000),
]


def cashier(store, folder, after_payment=None):
    @tool(permission="pay")
    async def pay(amount: int) -> None:
        with (folder / "ledger").open("a") as ledger:
            ledger.write(f"{os.getpid()} {amount}\n")
        if after_payment:
            await after_payment()

    model = ScriptedModel([*[call(pay, amount=AMOUNT)] * 3, "Done."], record=False)
    agent = Agent("cashier", tools=[pay], model=model)
    return Orchestrator(agent, store=store, keys=folder / "keys", quotas=QUOTAS)


async def main(store, folder, role):
    payments, victim_is_dead = count(1), asyncio.Event()

    async def after_payment():
        if next(payments) >= 10:
            if role == "victim":
                os.kill(os.getpid(), signal.SIGKILL)
            await victim_is_dead.wait()

    async with cashier(store, Path(folder), after_payment) as app:
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        runs = asyncio.gather(*(app.run("Pay.", user=ANN) for _ in range(RUNS_EACH)))
        await asyncio.to_thread(sys.stdin.readline)
        victim_is_dead.set()
        await runs


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
