"""Replay derives decisions; it doesn't read them back."""

import sqlite3
from contextlib import closing

import pytest

from counterfoil.agents import Related, call, delegate, tool
from counterfoil.credentials import Keys, OneOf, Principal, Range, Scope
from counterfoil.orchestrator import LogError, Orchestrator
from counterfoil.store import Store
from tests.world import ANN, ANNS_ORDERS, SETTLE, rewrite, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
async def run(serve, office):
    clerk = scripted("clerk", [[call(office.get, order_id=n) for n in (7, 9)], "done"], tools=[office.get])
    boss = scripted(
        "boss", [delegate("clerk", "go", arguments={"order_id": OneOf([7, 9])}), "done"], delegates=[clerk]
    )
    async with serve(boss) as app:
        run = await app.run("hello", user=ANN)
        await app.relations.write([("user:ann", "viewer", "order:9")], delete=ANNS_ORDERS)
    return run


def untouchable(*_):
    raise AssertionError("replay must not need this")


async def replayed(db, run):
    async with Orchestrator(scripted("boss", untouchable), store=db, clock=untouchable) as app:
        return await app.replay(run.id)


async def test_replay_needs_no_model_tool_clock_or_key_and_ignores_todays_graph(db, run):
    db.with_name("runs.db.keys").unlink()
    replay = await replayed(db, run)
    assert (replay.identical, replay.decisions) == (True, 13)


def position(run, type, nth=0):
    return [seq for seq, event in enumerate(run.events, 1) if event.type == type][nth]


async def test_a_denial_rewritten_as_an_allow_diverges_there_even_with_chain_and_seal_redone(db, run):
    seq = position(run, "call.denied")

    def allow(events):
        events[seq - 1] = {"type": "call.allowed", "v": 1, "call": "g2-1-2", "objects": ["order:9"]}

    rewrite(db, f"run/{run.id}", allow, keys=Keys.load(db.with_name("runs.db.keys")))
    first = (await replayed(db, run)).divergences[0]
    assert (first.seq, first.recorded["type"], first.derived["reason"]) == (seq, "call.allowed", "relation")


@pytest.mark.parametrize(
    ("type", "nth", "edit"),
    [
        ("grant.issued", 1, lambda event: event["grant"].update(tools={"get_water_order": {}})),
        ("tools.offered", 1, lambda event: event.update(tools=[])),
        ("model.requested", 2, lambda event: event.update(history="0" * 32)),
        ("call.denied", 0, lambda event: event.update(reason="budget")),
        ("call.allowed", 0, lambda event: event.update(call="g9-9-9")),
        ("run.ended", 0, lambda event: event.update(status="failed")),
    ],
)
async def test_any_rewritten_decision_is_reported(db, run, type, nth, edit):
    seq = position(run, type, nth)
    rewrite(db, f"run/{run.id}", lambda events: edit(events[seq - 1]))
    assert (await replayed(db, run)).divergences[0].seq == seq


@pytest.mark.parametrize("type", ["call.denied", "run.ended"])
async def test_a_dropped_decision_is_reported(db, run, type):
    seq = position(run, type)
    rewrite(db, f"run/{run.id}", lambda events: events.pop(seq - 1))
    first = (await replayed(db, run)).divergences[0]
    assert (first.seq, first.recorded, first.derived["type"]) == (seq, None, type)


async def test_wording_for_the_operator_may_differ(db, run):
    seq, keys = position(run, "call.denied"), Keys.load(f"{db}.keys")
    rewrite(db, f"run/{run.id}", lambda events: events[seq - 1].update(detail="Better."), keys=keys)
    assert (await replayed(db, run)).identical


def stored_bytes(db):
    with closing(sqlite3.connect(db)) as conn:
        pages, free, size = (
            conn.execute(f"PRAGMA {p}").fetchone()[0] for p in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size


@pytest.mark.parametrize(("steps", "runs"), [(20, 5), (200, 1)])
@pytest.mark.long
async def test_a_trivial_step_stores_under_1500_bytes_however_long_the_run(serve, db, steps, runs):
    async def trivial(x: int) -> str:
        return f"ok {x}"

    tools = [
        tool(name=f"tool_{n}", permission=f"use:{n}", requires=Related("viewer", "order:7"))(trivial)
        for n in range(50)
    ]
    clerk = scripted("clerk", [*(call(tools[n % 10], x=n) for n in range(steps)), "done"], tools=tools)
    user = Principal("user:ann", {f"use:{n}" for n in range(10)})
    async with serve(clerk) as app:
        await app.run("The catalogue is stored once, here.")
        before = stored_bytes(db)
        for _ in range(runs):
            assert len((await app.run("hello", user=user)).calls) == steps
        assert (stored_bytes(db) - before) / (steps * runs) < 1500


async def test_a_what_if_denies_a_run_whose_scope_no_longer_fits_todays_tools(serve, office):
    turns = [call(office.settle, order_id=7, amount=1), "done"]
    async with serve(scripted("clerk", turns, tools=[office.settle])) as app:
        await app.run("hello", user=ANN, scope=Scope(arguments={"amount": Range(max=5)}))

    @tool(permission=SETTLE)
    async def settle_abnormal_water_order(order_id: int, amount: str) -> None: ...

    async with serve(scripted("clerk", [], tools=[settle_abnormal_water_order])) as app:
        flips = (await app.what_if()).flips
    assert {(flip.after, flip.reason) for flip in flips} == {("denied", "agent_changed")}


@pytest.mark.parametrize("begun_under_them", [True, False])
async def test_a_program_that_meets_newer_rules_appends_nothing_and_says_to_upgrade(
    serve, office, db, begun_under_them
):
    def raise_rules(events):
        if begun_under_them:
            events[0]["rules"] = 99
        else:
            events.append({"type": "rules.changed", "v": 1, "at": events[0]["at"], "rules": 99})

    clerk = scripted("clerk", [call(office.refund, order_id=7, amount=500)], tools=[office.refund])
    async with serve(clerk, replays=False) as app:
        run = await app.run("Pay.", user=ANN)
        rewrite(db, f"run/{run.id}", raise_rules, keys=Keys.load(f"{db}.keys"))
        async with Store(db) as store:
            head = await store.head(f"run/{run.id}")
            for act in app.cancel, app.resume, app.replay:
                with pytest.raises(LogError, match=r"version 99 of the rules\. Upgrade"):
                    await act(run.id)
            assert await store.head(f"run/{run.id}") == head
