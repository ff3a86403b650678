"""Reading a log that has grown: an approver's inbox, and one long run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.stress_cases.harness import Trial, case
from counterfoil.agents import Agent, Approval, ModelReply, call, tool
from counterfoil.agents.messages import Emit, ModelRequest
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.orchestrator.app import dispatcher_of
from counterfoil.orchestrator.operations.search import Query, count_calls

ANN, BOSS = Principal("user:ann"), Principal("user:boss")
SOURCE_SECONDS = 0.02


@tool(permission="pay", approval=Approval("approve"))
async def pay(amount: int) -> str:
    """Pay."""
    return "paid"


@tool(public=True, read_only=True)
async def look(number: int) -> int:
    """Look something up."""
    return number


@asynccontextmanager
async def waiting_runs(trial: Trial, count: int) -> AsyncIterator[Orchestrator]:
    async def source(user: Principal, wanted: frozenset[str]) -> set[str]:
        if user == BOSS:
            trial.figures["questions"] = trial.figures.get("questions", 0) + 1
            await asyncio.sleep(SOURCE_SECONDS)
        return {"pay", "approve"}

    payer = Agent("payer", tools=[pay], model=ScriptedModel([call(pay, amount=5)]))
    async with Orchestrator(payer, store=trial.folder / "runs.db", permission_source=source) as app:
        for _ in range(count // 100):
            await asyncio.gather(*(app.run("Pay.", user=ANN) for _ in range(100)))
        yield app


class Looker:
    """A scripted model would keep its requests, and each garbage collection would walk all their messages."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    async def reply(self, request: ModelRequest, emit: Emit | None) -> ModelReply:
        if request.turn < self.steps:
            return ModelReply(calls=(call(look, number=request.turn),))
        return ModelReply(text="Done.")


@asynccontextmanager
async def long_run(trial: Trial, steps: int) -> AsyncIterator[Orchestrator]:
    """The run `long`, read by an orchestrator that has not seen it."""
    reader = Agent("reader", tools=[look], model=Looker(steps))
    store, limits = trial.folder / "runs.db", Limits(max_turns=steps + 1)
    async with Orchestrator(reader, store=store, limits=limits) as app:
        assert (await app.run("Look.", user=ANN, run_id="long")).status == "completed"
    async with Orchestrator(store=store) as app:
        yield app


@case("200 waiting calls", most_growth=15)
async def whole_inbox(trial: Trial) -> None:
    async with waiting_runs(trial, 200 * trial.factor) as app, trial.measured():
        assert len(await app.approvals(by=BOSS)) == 200 * trial.factor


@case("200 waiting calls", most_growth=3)
async def inbox_page(trial: Trial) -> None:
    async with waiting_runs(trial, 200 * trial.factor) as app, trial.measured():
        assert len(await app.approvals(by=BOSS, limit=20)) == 20


@case("a run of 500 steps", most_growth=15)
async def counting_calls(trial: Trial) -> None:
    """What `counterfoil calls --count tool` does."""
    async with long_run(trial, 500 * trial.factor) as app, trial.measured():
        counts = await count_calls(dispatcher_of(app).log, Query(), None, ["tool"])
    assert counts == {("look",): 500 * trial.factor}


@case("a run of 500 steps", most_growth=15)
async def verifying_a_run(trial: Trial) -> None:
    async with long_run(trial, 500 * trial.factor) as app, trial.measured():
        assert (await app.verify("long")).ok


@case("a run of 500 steps", most_growth=15)
async def viewing_a_run(trial: Trial) -> None:
    async with long_run(trial, 500 * trial.factor) as app, trial.measured():
        assert await app.view("long")
