"""Narrow races, staged one by one on the simulator's loop and disk. Sleeping here takes no real time."""

import asyncio
import random
from collections import Counter
from contextvars import Context
from functools import wraps
from types import SimpleNamespace

import pytest

from counterfoil.agents import Related, ToolContext, call, delegate, tool
from counterfoil.credentials import Principal, Scope, TokenError
from counterfoil.orchestrator import LogError, Orchestrator
from counterfoil.orchestrator.app import dispatcher_of
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.store import StoreError
from tests.simulator.disk import Disk, SimulatedStore
from tests.simulator.older import IS_OLDER, MixedLoop
from tests.simulator.simulation import KEYS
from tests.world import results, scripted

ANN = Principal("user:ann", {"pay"})


class Stage:
    """A disk with no faults but those that a test puts in."""

    def __init__(self):
        self.disk, self.rng, self.seen = Disk(), random.Random(0), Counter()
        self.rates, self.paid = SimpleNamespace(slow_store=0), []

    def fault(self, name):
        return False

    def note(self, *_, **__):
        pass

    def tool(self, **options):
        @tool(permission="pay", **options)
        async def pay() -> str:
            self.paid.append(True)
            await asyncio.sleep(10)
            return "paid"

        return pay

    def app(self, agent, before=None, **options):
        """`before` has what to await ahead of the first append that holds some text."""
        hooks = dict(before or {})

        class Store(SimulatedStore):
            async def append(self, *appends):
                for text in list(hooks):
                    if any(text.encode() in entry.body for entry in appends[0].entries):
                        await hooks.pop(text)()
                await super().append(*appends)

        async def alive():
            pass

        store = Store(SimpleNamespace(sim=self, alive=alive, dead=False))
        return Orchestrator(agent, store=store, keys=KEYS, **options)


def staged(test):
    @wraps(test, assigned=["__name__", "__doc__"])
    def run():
        loop = MixedLoop()
        try:
            loop.run_until_complete(test(Stage()))
        finally:
            loop.shut_down()

    del run.__wrapped__  # or pytest would take `stage` for a fixture
    return run


@staged
async def test_a_process_that_lost_its_lock_keeps_its_one_driver(stage):
    agent = scripted("clerk", [call("pay"), "Done."], tools=[stage.tool()])
    async with stage.app(agent) as app:
        running = asyncio.create_task(app.run("Pay.", user=ANN))
        await asyncio.sleep(1)
        stage.disk.locks.clear()
        await app.recover()
        run = await running
    assert (run.status, run.unknown, results(agent)[0]["result"]) == ("completed", [], "paid")


@staged
async def test_of_two_drivers_with_the_same_fence_only_the_first_to_append_acts(stage):
    agent = scripted("clerk", [call("pay"), "Done."], tools=[stage.tool()])
    rival = []

    async def overtake():
        stage.disk.locks.clear()
        rival.append(asyncio.create_task(second.resume("race")))
        await asyncio.sleep(1)

    async with stage.app(agent, before={"run.started": overtake}) as first, stage.app(agent) as second:
        run = await first.run("Pay.", user=ANN, run_id="race")
        await rival[0]
    assert (run.status, stage.paid) == ("completed", [True])


@staged
async def test_a_driver_with_a_higher_fence_resumes_a_run_that_a_lower_has_just_started(stage):
    agent = scripted("clerk", [call("pay"), "Done."], tools=[stage.tool()])
    rival = []

    async def dispatch():
        """As a fleet's worker does, with no lock."""
        owner = second._owner
        journal = await Journal.load(owner.log, "race")
        rival.append(owner.drivers.start(await owner.services.write_access(), journal, (1, 2)).task)
        await asyncio.sleep(0.5)

    async with (
        stage.app(agent, before={"run.started": dispatch}) as first,
        stage.app(agent, before={"run.started": lambda: asyncio.sleep(1)}) as second,
    ):
        run = await first.run("Pay.", user=ANN, run_id="race")
        await rival[0]
    assert (run.status, stage.paid) == ("completed", [True])
    # The model heard that the outcome is unknown. The first driver let the write finish, and recorded it.
    assert (results(agent)[0]["code"], run.calls[0].result, run.unknown) == (504, "paid", [])


@staged
async def test_a_deposed_drivers_late_check_is_not_taken_for_its_successors_call_of_that_id(stage):
    answering, questions, rival = asyncio.Event(), [], []

    @tool(permission="pay")
    async def pay(amount: int) -> None:
        stage.paid.append(amount)

    async def slow_on_the_second_call(user, wanted):
        questions.append(wanted)
        if len(questions) == 3:
            await answering.wait()
        return wanted

    async def slow(user, wanted):
        await asyncio.sleep(5)
        return wanted

    async def overtake():
        stage.disk.locks.clear()
        rival.append(asyncio.create_task(second.resume("race")))
        await asyncio.sleep(1)
        real_head = first._owner.log.store.head

        async def answer_meanwhile(stream):
            answering.set()
            await asyncio.sleep(0.1)
            return await real_head(stream)

        first._owner.log.store.head = answer_meanwhile

    def clerk(*amounts):
        return scripted("clerk", [[call(pay, amount=each) for each in amounts], "Done."], tools=[pay])

    before = {"model.replied": overtake}
    async with (
        stage.app(clerk(500, 600), before=before, permission_source=slow_on_the_second_call) as first,
        stage.app(clerk(1, 2), permission_source=slow) as second,
    ):
        run = await first.run("Pay.", user=Principal("user:ann"), run_id="race")
        await rival[0]
    assert [made.arguments["amount"] for made in run.calls] == sorted(stage.paid) == [1, 2]


@staged
async def test_a_check_that_has_waited_sees_a_tuple_deleted_while_the_graph_was_read_for_another(stage):
    answering, deleted = asyncio.Event(), []
    model = "model\n  schema 1.1\ntype user\ntype till\n  relations\n    define keeper: [user]\n"
    keeps = (ANN.id, "keeper", "till:1")

    async def look_up(ctx, name):
        await answering.wait()
        return []

    async def reply_later(request):
        await asyncio.sleep(1)
        real_head = app._owner.log.store.head

        async def delete_meanwhile(stream):
            head = await real_head(stream)
            if stream.startswith("relations/") and not deleted:
                deleted.append(await other.relations.delete([keeps]))
                answering.set()
                await asyncio.sleep(0.1)
            return head

        app._owner.log.store.head = delete_meanwhile
        return call(count)

    @tool(permission="pay")
    async def count() -> None: ...

    pay = stage.tool(requires=Related("keeper", "till:1", lookup=look_up))
    payer = scripted("payer", [call(pay), "Done."], tools=[pay])
    counter = scripted("counter", [reply_later, "Done."], tools=[count])
    tasks = [delegate("payer", "Go."), delegate("counter", "Go.")]
    boss = scripted("boss", [tasks, "Done."], delegates=[payer, counter])
    async with stage.app(boss, relation_model=model) as app, stage.app(boss) as other:
        await app.relations.write([keeps])
        run = await app.run("Pay.", user=ANN)
    assert ([denial.reason for denial in run.denials], stage.paid) == (["relation"], [])


@staged
async def test_an_interrupted_write_stays_unknown_when_its_agent_has_lost_the_tool(stage):
    pay = stage.tool(idempotent=True)
    async with stage.app(scripted("clerk", [call("pay")], tools=[pay])) as app:
        await app.submit("Pay.", user=ANN, run_id="moved")
        await asyncio.sleep(1)
    clerk = scripted("clerk", ["", "Done."], delegates=[scripted("cashier", [], tools=[pay])])
    async with stage.app(clerk) as app:
        run = await app.resume("moved")
    assert (results(clerk)[0]["code"], len(run.unknown), stage.paid) == (504, 1, [True])


@staged
async def test_the_host_is_asked_about_a_call_though_an_unsaved_check_has_withheld_its_permission(stage):
    asked, replying, questions = asyncio.Event(), asyncio.Event(), []

    async def source(user, wanted):
        questions.append(wanted)
        if len(questions) == 1:
            return wanted
        asked.set()
        await replying.wait()
        return ()

    async def reply_with_the_answer(request):
        await asked.wait()
        await asyncio.sleep(1)
        replying.set()
        return call("pay")

    pay = stage.tool()
    early = scripted("early", [call("pay"), "Done."], tools=[pay])
    late = scripted("late", [reply_with_the_answer, "Done."], tools=[pay])
    boss = scripted(
        "boss", [[delegate("early", "Go."), delegate("late", "Go.")], "Done."], delegates=[early, late]
    )
    # The revocation lands first, so the check that heard the host's "no" is never saved.
    before = {"withheld": lambda: app.revoke("race", "g2")}
    async with stage.app(boss, before=before, permission_source=source) as app:
        run = await app.run("Pay.", user=Principal("user:ann"), run_id="race")
    assert ([denial.reason for denial in run.denials], stage.paid) == (["revoked", "permission"], [])


@staged
async def test_a_resumption_that_conflicts_still_leaves_the_time_at_rest_uncounted(stage):
    now = [1_900_000_000]
    child = scripted("child", [call("pay"), "Done."], tools=[stage.tool(idempotent=True)])
    other = scripted("other", [lambda request: asyncio.sleep(100)])
    tasks = [delegate("child", "Go.", ttl=60), delegate("other", "Go.")]
    boss = scripted("boss", [tasks, "Done."], delegates=[child, other])

    async def fail():
        raise StoreError("As in a crash, the log gets no record of the pause.")

    async with stage.app(boss, before={"run.paused": fail}, clock=lambda: now[0]) as app:
        await app.submit("Pay.", user=ANN, run_id="race")
        await asyncio.sleep(1)
    now[0] += 3600
    before = {"run.resumed": lambda: app.revoke("race", "g3")}
    async with stage.app(boss, before=before, clock=lambda: now[0]) as app:
        await app.resume("race")
    assert [result.get("result") for result in results(boss)] == ["Done.", None]


@staged
async def test_nothing_reopens_a_run_that_ends_as_its_last_token_is_logged(stage):
    now = [1_900_000_000]

    @tool(permission="pay")
    async def pay(ctx: ToolContext) -> str:
        ctx.token("bank")
        await asyncio.sleep(10)
        return "paid"

    clerk = scripted("clerk", [call("pay")], tools=[pay])
    async with stage.app(clerk, clock=lambda: now[0]) as app:
        await app.submit("Pay.", user=ANN, run_id="race", scope=Scope(ttl=60))
        await asyncio.sleep(1.05)
        now[0] += 3600
    async with stage.app(clerk) as app:
        run = await app.get("race")
    assert (run.status, run.reason) == ("failed", "expired")


@staged
async def test_a_driver_that_meets_newer_rules_gives_its_running_write_no_more_tokens(stage):
    tokens = []

    @tool(permission="pay")
    async def pay(ctx: ToolContext) -> str:
        await asyncio.sleep(10)
        try:
            tokens.append(ctx.token("bank"))
        except TokenError:
            tokens.append("refused")
        return "paid"

    clerk, older = scripted("clerk", [call("pay")], tools=[pay]), Context()
    older.run(IS_OLDER.set, True)
    async with stage.app(clerk) as first, stage.app(clerk) as second:
        running = asyncio.create_task(first.run("Pay.", user=ANN, run_id="race"), context=older)
        await asyncio.sleep(1)
        await second.revoke("race")
        with pytest.raises(LogError, match="Upgrade Counterfoil"):
            await running
    assert tokens == ["refused"]


@staged
async def test_a_driver_that_meets_newer_rules_part_way_through_the_news_never_calls_the_log_broken(stage):
    @tool(permission="pay")
    async def pay() -> str:
        await asyncio.sleep(10)
        return "paid"

    helper = scripted("helper", [lambda request: asyncio.sleep(100)])
    turns = [[call("pay"), delegate("helper", "Go.")]]
    clerk, older = scripted("clerk", turns, tools=[pay], delegates=[helper]), Context()
    older.run(IS_OLDER.set, True)
    async with stage.app(clerk) as first, stage.app(clerk) as second:
        await asyncio.create_task(first.submit("Pay.", user=ANN, run_id="race"), context=older)
        await asyncio.sleep(1)
        journal = await asyncio.create_task(Journal.load(dispatcher_of(first).log, "race"), context=older)
        await asyncio.create_task(second.revoke("race", "g2"), context=older)
        await second.cancel("race")
        for _ in range(2):
            with pytest.raises(LogError, match="Upgrade Counterfoil"):
                await asyncio.create_task(journal.catch_up(), context=older)


@staged
async def test_a_gates_call_is_seen_through_though_its_denial_could_not_be_saved(stage):
    answers = [{"pay"}, set(), set()]

    async def source(user, wanted):
        await asyncio.sleep(1)
        return answers.pop(0)

    async def fail():
        raise StoreError("The disk is full.")

    clerk = scripted("clerk", [], tools=[stage.tool()])
    async with stage.app(clerk, before={"call.denied": fail}, permission_source=source) as app:
        gate = await app.open(user=Principal("user:ann"))
        with pytest.raises(StoreError):
            await gate.call("pay", {})
        await asyncio.sleep(30)
        run = await app.get(gate.run_id)
    assert ([denial.reason for denial in run.denials], stage.paid) == (["permission"], [])
