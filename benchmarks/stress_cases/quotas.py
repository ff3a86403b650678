"""A quota check after 100 charges, and after 100,000, all within the quota's window."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from decimal import Decimal
from multiprocessing import get_context
from pathlib import Path

from benchmarks.stress_cases.harness import Trial, case
from counterfoil import store as db
from counterfoil.agents import Agent, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator, Quota
from counterfoil.orchestrator.app import dispatcher_of
from counterfoil.orchestrator.quota import Spending

ANN, BOB = Principal("user:ann"), Principal("user:bob")
QUOTA = Quota(per="user", window=timedelta(days=1), totals={"amount": 10**9})
NOW, SPREAD_SECONDS = 1_900_000_000.0, 80_000
CALLS = 64
"""An account sums up this often, so both sizes meet each position in that cycle."""


@tool(public=True)
async def pay(amount: int) -> None:
    """Pay."""


def cashier(folder: Path, calls: int = 1) -> Orchestrator:
    model = ScriptedModel([*[call(pay, amount=1)] * calls, "Done."], record=False)
    agent = Agent("cashier", tools=[pay], model=model)
    return Orchestrator(agent, store=folder / "runs.db", quotas=[QUOTA], clock=lambda: NOW)


async def charge(trial: Trial) -> int:
    """The account's own charges, a thousand to a commit, since 100,000 calls would take minutes."""
    count = 100 if trial.factor == 1 else 100_000
    async with cashier(trial.folder) as app:
        log = dispatcher_of(app).log
        account, cost = log.accounts.of(QUOTA, ANN), Spending(calls=1, totals={"amount": Decimal(1)})
        for start in range(0, count, 1000):
            appends = []
            for number in range(start, min(count, start + 1000)):
                draft = account.draft(cost, round(NOW - SPREAD_SECONDS * (1 - number / count), 3))
                account.settle(draft, landed=True)
                appends.append(draft.append)
            entries = [append.entries[0] for append in appends]
            await log.streams.append(db.Append(account.name, appends[0].after, entries, NOW))
    trial.figures["charges"] = count
    return count


async def spent(app: Orchestrator) -> Decimal:
    return QUOTA.totals["amount"] - (await app.quotas(ANN))[0].totals["amount"]


@case(f"one run's {CALLS} calls under a quota, after 100 charges and then 100,000", most_growth=1.5)
async def quota_warm(trial: Trial) -> None:
    before = await charge(trial)
    async with cashier(trial.folder, CALLS) as app:
        await app.run("Pay.", user=BOB)
        started = time.process_time()
        async with trial.measured():
            await app.run("Pay.", user=ANN)
        trial.figures["CPU ms a call"] = (time.process_time() - started) * 1000 / CALLS
        assert await spent(app) == before + CALLS


async def first_checks(folder: Path, before: int) -> Trial:
    trial, cpu_seconds = Trial(1, folder), 0.0
    for number in range(CALLS):
        async with cashier(folder) as app:  # which has read nothing of the account
            await app.quotas(BOB)
            async with trial.measured():
                started = time.process_time()
                found = await spent(app)
                cpu_seconds += time.process_time() - started
            assert found == before + number
            await app.run("Pay.", user=ANN)
    trial.figures["CPU ms a check"] = cpu_seconds * 1000 / CALLS
    return trial


def run_first_checks(folder: Path, before: int) -> Trial:
    return asyncio.run(first_checks(folder, before))


@case(
    "an orchestrator's first check, in a fresh process, after 100 charges and then 100,000", most_growth=1.5
)
async def quota_fresh(trial: Trial) -> None:
    before = await charge(trial)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        fresh = await asyncio.wrap_future(process.submit(run_first_checks, trial.folder, before))
    trial.seconds, trial.stall_seconds = fresh.seconds, fresh.stall_seconds
    trial.figures |= fresh.figures
