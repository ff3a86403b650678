"""`Limits.max_runs`: the rest queue, fairly between tenants, and nothing in the queue can deadlock."""

import asyncio
import gc
import pickle

import pytest

from counterfoil.agents import Agent, ModelError, call
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Call, Conflict, Limits
from counterfoil.store import Store, StoreError
from tests.world import ANN, BOSS, Latch, of_type, reaches, scripted

pytestmark = pytest.mark.anyio

ACME, GLOBEX = Principal("user:ann", tenant="acme"), Principal("user:bob", tenant="globex")
ONE = Limits(max_runs=1)


class Desk:
    """An agent that echoes its prompt. One that begins with "hold" is answered only when it is released."""

    def __init__(self):
        self.asked, self.inside, self.most_inside = [], 0, 0
        self.released, self._changed = asyncio.Event(), asyncio.Condition()
        self.agent = Agent("clerk", model=ScriptedModel(self._answer, record=False))

    async def _answer(self, request):
        prompt = request.messages[-1].content
        async with self._changed:
            self.asked.append(prompt)
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
            self._changed.notify_all()
        try:
            if prompt.startswith("hold"):
                await self.released.wait()
        finally:
            self.inside -= 1
        return prompt

    async def holds(self, count):
        async with self._changed:
            await self._changed.wait_for(lambda: self.inside >= count)


@pytest.fixture
def desk():
    return Desk()


async def test_recovery_stays_within_the_bound_and_a_queued_run_holds_no_lock_or_events(serve, desk, db):
    ids = [f"orphan{n}" for n in range(12)]
    async with serve(Desk().agent, limits=ONE) as app:
        for id in ids:
            await app.submit("hold", run_id=id)
        await app.submit("last", user=ACME)
    async with serve(desk.agent, limits=Limits(max_runs=4)) as app, Store(db) as store:
        recovering = asyncio.create_task(app.recover())
        await desk.holds(3)
        while "last" not in desk.asked:  # so recovery has been through them all
            await asyncio.sleep(0.01)
        gc.collect()
        loaded = {each.run for each in gc.get_objects() if type(each).__name__ == "RunRequested"}
        locks = {id: await store.try_lock(id) for id in ids}
        assert [id for id in ids if id in loaded] == [id for id in ids if not locks[id]] == ids[:3]
        for id in ids[3:]:
            await locks[id].release()
        desk.released.set()
        runs = await recovering
    assert [run.output for run in runs] == ["hold"] * 12 + ["last"]
    assert desk.most_inside <= 4


async def test_a_tenant_whose_runs_hang_leaves_room_for_another(serve, desk):
    async with serve(desk.agent, limits=Limits(max_runs=3)) as app:
        hung = [await app.submit("hold", user=ACME) for _ in range(5)]
        await desk.holds(2)
        async with asyncio.timeout(10):
            assert (await app.run("hello", user=GLOBEX)).output == "hello"
        assert [(await app.get(run.id)).status for run in hung] == ["running"] * 2 + ["queued"] * 3


async def test_a_tenant_in_a_long_back_off_leaves_room_for_another(serve):
    failed = asyncio.Event()

    def answer(request):
        if request.messages[-1].content == "throttled":
            failed.set()
            raise ModelError("429", retryable=True, retry_after=100)
        return "fine"

    async with serve(scripted("clerk", answer), limits=Limits(max_runs=2)) as app:
        for _ in range(3):
            await app.submit("throttled", user=ACME)
        await failed.wait()
        async with asyncio.timeout(10):
            assert (await app.run("hello", user=GLOBEX)).output == "fine"


async def test_tenants_take_turns_and_each_keeps_its_own_order(serve, desk):
    async with serve(desk.agent, limits=ONE) as app:
        await app.submit("hold")
        runs = [await app.submit(f"a{n}", user=ACME) for n in range(4)]
        runs += [await app.submit(f"g{n}", user=GLOBEX) for n in range(2)]
        desk.released.set()
        await asyncio.gather(*(app.wait(run.id) for run in runs))
    assert (desk.asked, desk.most_inside) == (["hold", "a0", "g0", "a1", "g1", "a2", "a3"], 1)


async def test_a_run_that_waits_for_its_session_leaves_the_slot_to_the_run_ahead(serve, office):
    turns = [call(office.refund, order_id=7, amount=500), "refunded", "second", "third"]
    async with serve(scripted("clerk", turns, tools=office.tools), limits=ONE) as app:
        first = await app.run("a", user=ANN, session="s")
        await app.approve(first.id, first.pending[0].id, by=BOSS)
        async with asyncio.timeout(10):
            runs = await asyncio.gather(*(app.run(text, user=ANN, session="s") for text in "bc"))
    assert [run.output for run in runs] == ["second", "third"]


async def test_a_queued_run_can_be_cancelled_or_driven_elsewhere_and_its_caller_hears(serve, desk):
    async with serve(desk.agent, limits=ONE) as app, serve(Desk().agent) as other:
        await app.submit("hold")
        async with app.stream("a") as cancelled, app.stream("b") as moved, asyncio.timeout(10):
            await other.cancel(cancelled.run_id)
            await other.resume(moved.run_id)
            assert (await cancelled.result()).status == "cancelled"
            assert [update.text async for update in moved] == ["b"]
    assert set(desk.asked) <= {"hold"}


async def test_a_queued_run_whose_caller_goes_away_does_not_start(serve, desk):
    async with serve(desk.agent, limits=ONE) as app:
        await app.submit("hold")
        caller = asyncio.create_task(app.run("left", user=ANN, session="s", run_id="r"))
        while not await app.runs(session="s"):
            await asyncio.sleep(0.01)
        caller.cancel()
        await asyncio.wait([caller])
        desk.released.set()
        await app.run("next", user=ANN, session="s")
        assert ((await app.get("r")).status, desk.asked) == ("cancelled", ["hold", "next"])


async def test_closing_leaves_the_queue_for_recovery_and_tells_its_waiters(serve, desk):
    async with serve(desk.agent, limits=ONE) as app:
        await app.submit("hold", user=ANN, session="s")
        queued = [await app.submit("for its turn", user=ANN, session="s"), await app.submit("for a slot")]
        waiters = [asyncio.create_task(app.wait(run.id)) for run in queued]
        await desk.holds(1)
    for waiter in waiters:
        with pytest.raises(Conflict, match="closing"):
            await waiter
    desk.released.set()
    async with serve(desk.agent, limits=ONE) as app:
        assert [run.output for run in await app.recover()] == ["hold", "for its turn", "for a slot"]


async def test_closing_tells_those_who_wait_for_a_run_that_is_driven_elsewhere(serve, desk):
    async with serve(desk.agent) as driving:
        run = await driving.submit("hold")
        await desk.holds(1)
        async with serve(desk.agent, replays=False) as app:
            waiter = asyncio.create_task(app.wait(run.id))
            for _ in range(3):
                await app.resume(run.id)  # each takes as long as the wait does to fall idle
        with pytest.raises(Conflict, match="closing"):
            await waiter


async def test_two_processes_that_recover_one_queue_drive_and_return_each_run_once(serve, desk):
    async with serve(Desk().agent, limits=ONE) as app:
        ids = [(await app.submit("hold")).id for _ in range(6)]
    async with serve(desk.agent, limits=ONE) as one, serve(desk.agent, limits=ONE) as two:
        recovering = asyncio.gather(one.recover(), two.recover())
        await desk.holds(2)
        desk.released.set()
        runs = [run for recovered in await recovering for run in recovered]
    assert sorted(run.id for run in runs) == sorted(ids)
    assert all(len(of_type(run, "run.started")) == 1 for run in runs) and len(desk.asked) == 6


async def test_callers_whose_runs_are_paused_by_closing_are_told_that_it_is_closing(serve):
    latches = [Latch() for _ in range(40)]
    desk = scripted("desk", lambda request: latches[int(request.messages[0].content)].hold())
    async with serve(desk) as app:
        callers = [asyncio.create_task(app.run(str(number), user=ANN)) for number in range(40)]
        for latch in latches:
            await latch.reached.wait()
    assert {type(error) for error in await asyncio.gather(*callers, return_exceptions=True)} == {Conflict}


async def test_a_long_backlog_is_recovered_in_order_and_holds_up_no_other_tenant(serve, desk):
    async with serve(Desk().agent, limits=ONE, replays=False) as app:
        backlog = [(await app.submit(f"hold {n}", user=ACME)).id for n in range(120)]
        await app.submit("hello", user=GLOBEX, run_id="other")
    async with serve(desk.agent, limits=Limits(max_runs=2), replays=False) as app:
        recovering = asyncio.create_task(app.recover())
        async for _ in app.watch("other"):  # which drives no run
            pass
        recovering.cancel()  # the backlog goes on without its caller
        desk.released.set()
        async for _ in app.watch(backlog[-1]):
            pass
    assert [prompt for prompt in desk.asked if prompt != "hello"] == [f"hold {n}" for n in range(120)]


async def test_closing_in_the_middle_of_a_backlog_tells_the_caller_and_loses_no_run(serve, desk):
    async with serve(Desk().agent, limits=ONE, replays=False) as app:
        ids = [(await app.submit("hold")).id for _ in range(60)]
    async with serve(desk.agent, limits=ONE, replays=False) as app:
        recovering = asyncio.create_task(app.recover())
        await desk.holds(1)
    with pytest.raises(Conflict, match="closing"):
        await recovering
    desk.released.set()
    async with serve(desk.agent, replays=False) as app:
        assert [run.id for run in await app.recover()] == ids


class Watched(Store):
    """Sets `was_read` once the run "last" has been read. The reads of it with these numbers fail."""

    def __init__(self, location, failing=()):
        super().__init__(location)
        self.was_read, self._failing, self._reads = asyncio.Event(), failing, 0

    async def read(self, stream, *args, **options):
        page = await super().read(stream, *args, **options)
        if stream == "run/last":
            self._reads += 1
            if self._reads in self._failing:
                raise StoreError("The server is restarting.")
            self.was_read.set()
        return page


@pytest.mark.parametrize("failing_read", [1, 2], ids=["as it is found", "as it is queued"])
async def test_a_backlog_outlasts_a_failure_of_the_store(serve, desk, db, failing_read, monkeypatch):
    monkeypatch.setattr("counterfoil.orchestrator.runtime.recovery.RETRY_SECONDS", 0.01)
    async with serve(Desk().agent, limits=ONE) as app:
        for name in "first", "last":
            await app.submit("hold", run_id=name)
    desk.released.set()
    async with serve(desk.agent, store=Watched(db, [failing_read])) as app, asyncio.timeout(10):
        with pytest.raises(StoreError, match="restarting"):
            await app.recover()
        for name in "first", "last":
            await reaches(app, name, "completed")


async def test_a_run_whose_caller_leaves_while_it_is_in_a_backlog_is_not_started_again(serve, desk, db):
    async with serve(Desk().agent, limits=ONE, replays=False) as app:
        ids = [(await app.submit("hold")).id for _ in range(55)]
    store, elsewhere = Watched(db), Desk()
    async with (
        serve(elsewhere.agent, replays=False) as other,
        serve(desk.agent, store=store, limits=ONE, replays=False) as app,
    ):
        caller = asyncio.create_task(other.run("hold on", run_id="last"))
        await elsewhere.holds(1)
        recovering = asyncio.create_task(app.recover())
        await store.was_read.wait()
        caller.cancel()
        await reaches(other, "last", "queued")
        desk.released.set()
        assert [run.id for run in await recovering] == ids
    assert "hold on" not in desk.asked


async def test_a_recovered_run_is_described_as_any_other(serve, office):
    def clerk(first):
        turns = [first, call(office.get, order_id=9), call(office.refund, order_id=7, amount=500)]
        return scripted("clerk", turns, tools=[office.get, office.refund])

    latch = Latch()
    async with serve(clerk(lambda request: latch.hold())) as app:
        await app.submit("Go.", user=ANN)
        await latch.reached.wait()
    async with serve(clerk(call(office.get, order_id=7))) as app:
        [run] = await app.recover()
        assert pickle.loads(pickle.dumps(run)) == run == await app.get(run.id)
        assert vars(await app.wait(run.id)) == vars(await app.get(run.id))
    assert (run.user, len(run.calls), len(run.denials), len(run.pending)) == (ANN, 1, 1, 1)
    assert not hasattr(run, "cals")


@pytest.mark.parametrize(
    ("prompt", "is_light"), [("Go.", True), ("x" * 50_000, False)], ids=["short", "long"]
)
async def test_only_a_short_run_leaves_its_details_until_they_are_asked_for(serve, office, prompt, is_light):
    def calls_in_memory():
        return [each for each in gc.get_objects() if type(each) is Call and each.run_id == run.id]

    async with serve(scripted("clerk", [call(office.get, order_id=7), "Done."], tools=[office.get])) as app:
        run = await app.run(prompt, user=ANN)
        assert run.output == "Done." and len(calls_in_memory()) == (0 if is_light else 1)
        assert run == await app.get(run.id) and run.calls[0].arguments == {"order_id": 7}


async def test_a_recovered_run_is_reported_as_waiting_though_it_is_approved_before_the_others_end(
    serve, desk, office
):
    going_on = Latch()

    def payer(first):
        return scripted("payer", [first, lambda request: going_on.hold()], tools=[office.refund])

    async with serve(Desk().agent, payer(lambda request: Latch().hold()), limits=ONE) as app:
        await app.submit("hold", run_id="slow")
        await app.submit("Go.", user=ANN, agent="payer", run_id="asks")
    async with (
        serve(desk.agent, payer(call(office.refund, order_id=7, amount=500))) as app,
        asyncio.timeout(10),
    ):
        recovering = asyncio.create_task(app.recover())
        await reaches(app, "asks", "waiting")
        [pending] = (await app.resume("asks")).pending
        await app.approve("asks", pending.id, by=BOSS)
        resumed = asyncio.create_task(app.resume("asks"))
        await going_on.reached.wait()
        desk.released.set()
        assert [run.status for run in await recovering] == ["completed", "waiting"]
        await app.cancel("asks")
        await resumed
