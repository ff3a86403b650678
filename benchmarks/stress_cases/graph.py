"""Large and much-churned tenants, and one call that names many objects."""

import asyncio
import tracemalloc
from collections.abc import Iterator
from itertools import islice

from benchmarks.stress_cases.harness import Trial, case
from counterfoil.agents import Agent, ModelRequest, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Append, Store

MODEL = """
model
  schema 1.1
type user
type team
  relations
    define member: [user, team#member]
type group
  relations
    define member: [team#member]
type document
  relations
    define viewer: [user, group#member]
"""
ANN = Principal("user:ann", {"documents:read"})
BATCH = 10_000

Triple = tuple[str, str, str]


@tool(permission="documents:read", requires=Related("viewer", "document:{ids}"), read_only=True)
async def read(ids: list[int]) -> int:
    """Read some documents."""
    return len(ids)


def application(trial: Trial, documents: int = 1) -> Orchestrator:
    def turn(request: ModelRequest) -> object:
        return call("read", ids=list(range(documents))) if request.messages[-1].role == "user" else "Done."

    reader = Agent("reader", model=ScriptedModel(turn), tools=[read])
    return Orchestrator(reader, store=trial.folder / "runs.db", relation_model=MODEL)


def viewers(count: int) -> Iterator[Triple]:
    yield "user:ann", "viewer", "document:0"
    for document in range(1, count):
        yield f"user:{document * 7919 % 10_000}", "viewer", f"document:{document}"


async def allowed_run(app: Orchestrator) -> None:
    run = await app.run("Read.", user=ANN)
    assert run.status == "completed" and not run.denials


async def first_run(trial: Trial) -> None:
    """Its time, and then the memory that it takes."""
    async with application(trial) as app, trial.measured():
        await allowed_run(app)
    async with application(trial) as app:
        tracemalloc.start()
        await allowed_run(app)
        trial.figures["peak MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()


@case("100,000 tuples in one change", most_growth=15)
async def large_write(trial: Trial) -> None:
    async with application(trial) as app:
        await app.relations.write(viewers(1))
        async with trial.measured():
            await app.relations.write(viewers(100_000 * trial.factor))


@case("100,000 live tuples", most_growth=12)
async def large_tenant(trial: Trial) -> None:
    async with application(trial) as app:
        await app.relations.write(viewers(100_000 * trial.factor))
        await allowed_run(app)
    await first_run(trial)


@case("100,000 live tuples, and no snapshot", most_growth=15)
async def large_tenant_without_snapshot(trial: Trial) -> None:
    """As in a log that an earlier release wrote. Another tenant is used meanwhile."""
    async with application(trial) as app:
        await app.relations.write(viewers(100_000 * trial.factor))
        await app.relations.tenant("small").write(viewers(1))
        await allowed_run(app)
    async with Store(trial.folder / "runs.db") as store:
        await store.replace(Append("snapshot/default", await store.head("snapshot/default"), [], 0))
    neighbour = Principal(ANN.id, ANN.permissions, tenant="small")
    async with application(trial) as app, trial.measured():
        opening = asyncio.create_task(allowed_run(app))
        while not opening.done():
            assert not (await app.run("Read.", user=neighbour)).denials
            trial.figures["other runs"] = trial.figures.get("other runs", 0) + 1
            await asyncio.sleep(0.1)
        await opening


@case("120,000 tuples written and deleted", most_growth=1.5)
async def churned_tenant(trial: Trial) -> None:
    tuples = viewers(120_000 * trial.factor)
    async with application(trial) as app:
        await app.relations.write([next(tuples)])
        while batch := list(islice(tuples, BATCH)):
            await app.relations.write(batch)
            await app.relations.delete(batch)
        await allowed_run(app)
    await first_run(trial)


@case("500 teams, and 1,000 objects in one call", most_growth=2)
async def shared_checks(trial: Trial) -> None:
    teams = [f"team:{number:05}" for number in range(500 * trial.factor)]
    async with application(trial, documents=1000) as app:
        await app.relations.write(
            [
                *((f"{team}#member", "member", "group:all") for team in teams),
                *(("group:all#member", "viewer", f"document:{number}") for number in range(1000)),
                ("user:ann", "member", teams[-1]),  # the last that is looked at
            ]
        )
        await allowed_run(app)
        async with trial.measured():
            for _ in range(5):
                await allowed_run(app)
