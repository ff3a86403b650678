import asyncio
from contextlib import AsyncExitStack

import pytest

from counterfoil.agents import call, tool
from counterfoil.orchestrator import Quota
from tests.fleet.servers import working
from tests.world import ANN, reasons, scripted

pytestmark = [pytest.mark.anyio, pytest.mark.long]


async def test_a_quota_holds_across_workers(connect):
    """Each worker takes four runs, and all eight ask to pay at the same moment."""
    payments, askers, all_are_there = [], [], asyncio.Barrier(8)

    def application(name):
        @tool(public=True)
        async def pay(amount: int) -> None:
            payments.append(amount)

        async def ask(request):
            askers.append(name)
            await all_are_there.wait()
            return call(pay, amount=20)

        cashier = scripted("cashier", [ask, "Done."], tools=[pay])
        return connect(cashier, quotas=[Quota(per="user", totals={"amount": 100})])

    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(application("caller"))
        for name in "one", "two":
            worker_app = await stack.enter_async_context(application(name))
            await stack.enter_async_context(working(worker_app, max_runs=4))
        runs = await asyncio.gather(*(app.run("Pay.", user=ANN) for _ in range(8)))
        assert (await app.quotas(ANN))[0].totals == {"amount": 0}
        assert [(await app.replay(run.id)).divergences for run in runs] == [[]] * 8
    assert sorted(askers) == ["one"] * 4 + ["two"] * 4
    assert (payments, sorted(map(reasons, runs))) == ([20] * 5, [[]] * 5 + [["quota"]] * 3)
