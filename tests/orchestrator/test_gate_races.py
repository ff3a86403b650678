"""A gate under rivals, failing stores, dead processes and changing code."""

import asyncio

import pytest

from counterfoil.agents import Agent, Approval, call, tool
from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import Conflict, Gone, LogError, Quota
from counterfoil.orchestrator.log import gate_journal
from counterfoil.orchestrator.runtime.gates.gate import read_state
from counterfoil.orchestrator.runtime.gates.visits import Visit
from counterfoil.store import Store, StoreError
from tests.world import ANN, APPROVE, QUERY, REFUND, Latch, of_type, rewrite, scripted

pytestmark = pytest.mark.anyio


class Unreliable(Store):
    """It gives way to other tasks, as a database server does, and fails when it is told to."""

    refuses = None
    """Appends that hold these bytes fail."""
    whole_reads = 0

    async def append(self, *appends):
        if self.refuses and any(self.refuses in entry.body for entry in appends[0].entries):
            raise StoreError("The disk is full.")
        await super().append(*appends)

    async def read(self, stream, after=0, **options):
        if stream.startswith("run/") and not after:
            self.whole_reads += 1
        return await super().read(stream, after, **options)

    async def try_lock(self, name):
        lock = await super().try_lock(name)
        await asyncio.sleep(0)
        return lock


@pytest.fixture
def store(db):
    return Unreliable(db)


@pytest.fixture
def summarizing_often(monkeypatch):
    monkeypatch.setattr(gate_journal, "SUMMARY_EVERY", 8)


@tool(permission=QUERY, read_only=True)
async def echo(text: str) -> str:
    return text


ECHOER = Agent("coder", tools=[echo])


async def test_parallel_calls_keep_their_own_arguments_when_another_process_came_first(serve):
    async with serve(ECHOER) as one, serve(ECHOER) as two:
        gate, rival = [await app.open(user=ANN, run_id="r") for app in (one, two)]
        await rival.call("echo", {"text": "first"})
        replies = await asyncio.gather(*(gate.call("echo", {"text": text}) for text in "abc"))
    assert [reply.result for reply in replies] == ["a", "b", "c"]


async def test_the_host_is_asked_again_about_a_call_whose_verdict_could_not_be_saved(serve, store, office):
    held, latch = {REFUND}, Latch()

    async def source(user, wanted):
        if store.refuses:
            await latch.hold()
        return held

    async with serve(Agent("coder", tools=[office.refund]), store=store, permission_source=source) as app:
        gate = await app.open(user=Principal("user:ann"))
        store.refuses = b"call.allowed"
        calling = asyncio.create_task(gate.call("refund", {"order_id": 7, "amount": 5}, key="k"))
        await latch.reached.wait()
        await gate.tools()  # the call's opening is saved by now
        latch.released.set()
        with pytest.raises(StoreError):
            await calling
        held.clear()
        store.refuses = None
        reply = await gate.call("refund", {"order_id": 7, "amount": 5}, key="k")
    assert (reply.status, office.ran) == ("denied", [])


async def test_a_dead_process_is_not_taken_for_alive_while_another_caller_looks_at_it(serve, store):
    paid, both_started = [], asyncio.Barrier(3)

    @tool(permission=REFUND)
    async def pay(to: str) -> None:
        paid.append(to)
        if len(paid) <= 2:
            await both_started.wait()
            await asyncio.Future()

    coder = Agent("coder", tools=[pay])
    async with serve(coder) as app:
        gate = await app.open(user=ANN, run_id="r")
        calling = asyncio.gather(*(gate.call("pay", {"to": to}) for to in "ab"), return_exceptions=True)
        await both_started.wait()
    assert {type(error) for error in await calling} == {Conflict}
    async with serve(coder, store=store) as app:
        gate = await app.open(user=ANN, run_id="r")
        replies = await asyncio.gather(*(gate.call("pay", {"to": to}) for to in "ab"))
    assert ([reply.code for reply in replies], paid) == ([504, 504], ["a", "b"])


async def test_a_process_judges_by_its_own_code_though_other_code_has_used_the_gate(serve):
    latch, paid = Latch(), []

    def team(**access):
        @tool(permission=REFUND, **access)
        async def pay() -> None:
            paid.append("paid")

        return Agent("coder", delegates=[scripted("cashier", [latch.then(call(pay)), "Done."], tools=[pay])])

    async with serve(team()) as old, serve(team(approval=Approval(APPROVE))) as new:
        gate, old_gate = [await app.open(user=ANN, run_id="r") for app in (new, old)]
        calling = asyncio.create_task(gate.call("delegate", {"agent": "cashier", "task": "Pay."}))
        await latch.reached.wait()
        await old_gate.tools()
        latch.released.set()
        assert ((await calling).status, paid) == ("waiting", [])


async def test_processes_that_take_turns_do_not_read_the_whole_run_each_time(serve, store):
    quotas = [Quota(per="run", max_calls=100)]
    async with serve(ECHOER, quotas=quotas) as one, serve(ECHOER, quotas=quotas, store=store) as two:
        gates = [await app.open(user=ANN, run_id="r") for app in (one, two)]
        store.whole_reads = 0
        for gate in gates * 5:
            await gate.call("echo", {"text": "a"})
            await gate.tools()
        assert store.whole_reads == 0


@pytest.mark.parametrize("calls", [1, 6])
async def test_a_gate_that_another_process_has_erased_is_gone_and_not_broken(serve, summarizing_often, calls):
    async with serve(ECHOER) as one, serve(ECHOER) as two:
        gate = await one.open(user=ANN, run_id="r")
        for _ in range(calls):
            await gate.call("echo", {"text": "a"})
        await two.cancel("r")
        await two.erase(user=ANN)
        for _ in range(2):
            with pytest.raises(Gone, match="erased"):
                await gate.call("echo", {"text": "a"})


async def test_a_gate_that_meets_newer_rules_does_not_read_its_whole_run_again(serve, store, db):
    def raise_rules(events):
        events.append({"type": "rules.changed", "v": 1, "at": events[0]["at"], "rules": 99})

    async with serve(ECHOER, store=store, replays=False) as app:
        journal = (await app.open(user=ANN, run_id="r"))._driver.journal
        rewrite(db, "run/r", raise_rules, keys=Keys.load(f"{db}.keys"))
        store.whole_reads = 0
        for _ in range(3):
            with pytest.raises(LogError, match="Upgrade Counterfoil"):
                await journal.catch_up()  # as its driver keeps doing while a write is under way
        assert store.whole_reads == 0


async def test_a_gate_lets_go_of_old_calls_and_still_knows_their_keys(serve, summarizing_often):
    async with serve(ECHOER) as app:
        gate = await app.open(user=ANN)
        first = await gate.call("echo", {"text": "first"}, key="k")
        for _ in range(30):
            await gate.call("echo", {"text": "later"})
        assert len(gate._driver.journal.state.calls) < 10
        assert await gate.call("echo", {"text": "first"}, key="k") == first


async def test_a_caller_that_stops_waiting_for_another_process_leaves_no_task(serve):
    latch = Latch()

    @tool(permission=REFUND)
    async def pay() -> None:
        await latch.hold()

    def workers():
        return {task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "GateDriver._work"}

    coder = Agent("coder", tools=[pay])
    async with serve(coder) as one, serve(coder) as two:
        gate, other = [await app.open(user=ANN, run_id="r") for app in (one, two)]
        calling = asyncio.create_task(gate.call("pay", key="k"))
        await latch.reached.wait()
        holders = workers()
        repeating = asyncio.create_task(other.call("pay", key="k"))
        for _ in range(4):
            await other.tools()
        [worker] = workers() - holders
        repeating.cancel()
        await asyncio.wait_for(worker, 2)
        latch.released.set()
        await calling


@pytest.mark.parametrize("permission_is_lost", [False, True])
async def test_a_verdict_that_was_saved_unacknowledged_is_checked_again_before_the_call_starts(
    serve, db, permission_is_lost
):
    paid, failed, asked_again = [], [], Latch()

    class Failing(Store):
        async def append(self, *appends):
            bodies = b"".join(entry.body for entry in appends[0].entries)
            if b"tools.requested" in bodies:  # the second check ends during this append
                asked_again.released.set()
                for _ in range(20):
                    await asyncio.sleep(0)
            await super().append(*appends)
            if b"call.allowed" in bodies:
                failed.append(bodies)
                raise StoreError("The connection broke.")

    async def source(user, wanted):
        if failed:
            await asked_again.hold()
        return set() if failed and permission_is_lost else wanted

    @tool(permission=REFUND)
    async def pay() -> None:
        paid.append("paid")

    async with serve(Agent("coder", tools=[pay]), store=Failing(db), permission_source=source) as app:
        gate = await app.open(user=Principal("user:ann"))
        with pytest.raises(StoreError):
            await gate.call("pay", key="k")
        repeating = asyncio.create_task(gate.call("pay", key="k"))
        await asked_again.reached.wait()
        await gate.tools()
        reply = await repeating
        assert (await app.replay(gate.run_id)).identical
        assert (await app.explain(gate.run_id, reply.id)).reason == (
            "permission" if permission_is_lost else None
        )
    assert (reply.code, paid) == ((504, []) if permission_is_lost else (None, ["paid"]))


async def test_a_write_that_has_started_runs_once_though_an_append_fails(serve, store):
    paid, latch = [], Latch()

    @tool(permission=REFUND)
    async def pay() -> None:
        paid.append("paid")
        await latch.hold()

    async with serve(Agent("coder", tools=[pay]), store=store) as app:
        gate = await app.open(user=ANN)
        calling = asyncio.create_task(gate.call("pay", key="k"))
        await latch.reached.wait()
        store.refuses = b"tools.requested"
        for failing in gate.tools(), calling:
            with pytest.raises(StoreError):
                await failing
        store.refuses = None
        await gate.tools()
        latch.released.set()
        assert ((await gate.call("pay", key="k")).status, paid) == ("ok", ["paid"])


async def test_an_old_key_is_found_while_a_new_one_is_looked_for(serve, db, summarizing_often):
    looking_for_new, old_one_found = asyncio.Event(), asyncio.Event()

    class AnsweringTogether(Store):
        async def any_event_has(self, label):
            found = await super().any_event_has(label)
            if label[1].endswith(" new"):
                looking_for_new.set()
                await old_one_found.wait()
            elif label[1].endswith(" old"):
                await looking_for_new.wait()
                old_one_found.set()
            return found

    async with serve(ECHOER) as app:
        gate = await app.open(user=ANN, run_id="r")
        first = await gate.call("echo", {"text": "a"}, key="old")
        for _ in range(6):
            await gate.call("echo", {"text": "b"})
    async with serve(ECHOER, store=AnsweringTogether(db)) as app:
        gate = await app.open(user=ANN, run_id="r")
        replies = await asyncio.gather(*(gate.call("echo", {"text": "a"}, key=key) for key in ("old", "new")))
    assert replies[0] == first


async def test_a_call_that_loses_its_id_in_one_conflict_and_regains_it_in_the_next_is_answered(serve, db):
    ahead_of_appends = []

    class Overtaken(Store):
        async def append(self, *appends):
            if ahead_of_appends:
                await ahead_of_appends.pop(0)()
            await super().append(*appends)

    async def first_caller_leaves():
        leaving.cancel()
        await rival.tools()

    async with serve(ECHOER) as two, serve(ECHOER, store=Overtaken(db)) as one:
        rival, gate = [await app.open(user=ANN, run_id="r") for app in (two, one)]
        ahead_of_appends += [lambda: rival.call("echo", {"text": "first"}), first_caller_leaves]
        leaving, staying = [asyncio.create_task(gate.call("echo", {"text": text})) for text in "ab"]
        assert (await asyncio.wait_for(staying, 5)).result == "b"


async def test_a_caller_that_has_let_go_of_its_saved_call_opens_a_new_one_through_two_conflicts(serve):
    """Another process took its call over. Between its tries, nothing that it fed has been saved."""
    latch = Latch()

    @tool(permission=QUERY, read_only=True)
    async def wait() -> None:
        await latch.hold()

    async with serve(Agent("coder", tools=[wait])) as app:
        gate = await app.open(user=ANN)
        calling = asyncio.create_task(gate.call("wait"))
        await latch.reached.wait()
        held = await app.get(gate.run_id)
        opening = of_type(held, "call.opened")[0].model_copy(update={"call": "", "holder": "earlier"})
        visit = Visit(opening, call_id="g1-1", is_saved=True)
        assert await read_state(gate, lambda state: visit.next_input(state, 1)) is None
        latch.released.set()
        await calling
        for _ in range(2):
            assert (await read_state(gate, lambda state: visit.next_input(state, 1))).call == "g1-2"
