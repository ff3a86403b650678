"""Calls that wait for a person."""

import asyncio
import contextvars
import gc

import pytest

from counterfoil.agents import Approval, Related, ToolCall, ToolContext, call, current_user, delegate, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Conflict, Forbidden, Gone, LogError, NotFound, SessionBusy
from tests.world import (
    ANN,
    APPROVE,
    BOSS,
    REFUND,
    Latch,
    Office,
    of_type,
    reasons,
    results,
    rewrite,
    scripted,
)

pytestmark = pytest.mark.anyio


def refunder(office, *amounts):
    asked = [call(office.refund, order_id=7, amount=amount) for amount in amounts]
    return scripted("clerk", [asked, "done", "again"], tools=office.tools)


async def test_a_small_amount_runs_and_a_large_one_waits_holding_no_task(serve, office):
    async with serve(refunder(office, 100, 500)) as app:
        await app.run("warm up")
        before = asyncio.all_tasks()
        run = await app.run("hello", user=ANN)
        assert asyncio.all_tasks() <= before
        assert (run.status, office.ran) == ("waiting", [("refund", 7, 100)])
        [pending] = run.pending
        assert (pending.agent, pending.tool, pending.arguments) == (
            "clerk",
            "refund",
            {"order_id": 7, "amount": 500},
        )
        assert (await app.resume(run.id)).events == run.events, "there is nothing to carry on"
        await app.approve(run.id, pending.id, by=BOSS, reason="Checked the meter.")
        run = await app.resume(run.id)
    assert (run.status, office.ran[1:]) == ("completed", [("refund", 7, 500)])
    [answer] = of_type(run, "approval.answered")
    assert (answer.by.id, answer.reason) == ("user:boss", "Checked the meter.")


async def test_a_waiting_run_holds_no_memory(serve, office):
    async with serve(refunder(office, 500)) as app:
        run_id = (await app.run("hello", user=ANN)).id
        await app.run("anything, so that the loop moves on")
        gc.collect()
        held = [
            thing
            for thing in gc.get_objects()
            if type(thing).__name__ == "RunRequested" and thing.run == run_id
        ]
    assert held == []


async def test_of_two_waiting_calls_only_the_approved_one_runs(serve, office):
    clerk = refunder(office, 500, 600)
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN)
        first, second = run.pending
        await app.approve(run.id, second.id, by=BOSS)
        assert [pending.id for pending in (await app.resume(run.id)).pending] == [first.id]
        await app.reject(run.id, first.id, by=BOSS, reason="Too much")
        run = await app.resume(run.id)
    assert (office.ran, reasons(run)) == ([("refund", 7, 600)], ["rejected"])
    assert [result.get("message") for result in results(clerk)] == [
        "Not allowed: it was rejected: Too much.",
        None,
    ]


async def test_one_approval_releases_one_call_once_even_under_one_id(serve, office):
    twin = ToolCall(name="refund", arguments='{"order_id": 7, "amount": 500}', id="same")
    async with serve(scripted("clerk", [[twin, twin], twin, "done"], tools=office.tools)) as app:
        run = await app.run("hello", user=ANN)
        first, second = run.pending
        answers = [app.approve(run.id, first.id, by=BOSS) for _ in range(4)]
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        assert sorted(isinstance(outcome, Conflict) for outcome in outcomes) == [False, True, True, True]
        assert ((await app.resume(run.id)).status, len(office.ran)) == ("waiting", 1)
        await app.approve(run.id, second.id, by=BOSS)
        assert ((await app.resume(run.id)).status, len(office.ran)) == ("waiting", 2)
        with pytest.raises(NotFound, match="g1-2-1"):
            await app.approve(run.id, "same", by=BOSS)


async def test_a_grandchild_waits_through_a_restart_and_goes_on_a_day_later(serve, clock):
    def team(office):
        middle = scripted(
            "middle", [delegate("clerk", "go", ttl=30), "done"], delegates=[refunder(office, 500)]
        )
        return scripted("boss", [delegate("middle", "go", ttl=60), "all done"], delegates=[middle])

    async with serve(team(Office())) as app:
        run = await app.run("hello", user=ANN)
    clock.advance(days=1)
    office = Office()
    boss = team(office)
    async with serve(boss) as app:
        [pending] = await app.approvals(by=BOSS)
        await app.approve(pending.run_id, pending.id, by=BOSS)
        clock.advance(hours=1)
        [run] = await app.recover()
    assert (run.output, office.ran) == ("all done", [("refund", 7, 500)])
    assert [request.turn for request in boss.model.requests] == [1], "no reply is asked for twice"
    assert [event.seconds for event in of_type(run, "deadlines.shifted")] == [25 * 3600]


async def test_other_agents_go_on_and_a_live_run_takes_its_approval_from_elsewhere(serve, office):
    latch = Latch()
    slow = scripted("slow", [latch.then("done")])
    team = [refunder(office, 500), slow]
    boss = scripted("boss", [[delegate("clerk", "go"), delegate("slow", "go")], "done"], delegates=team)
    async with serve(boss) as app, serve(boss) as other, app.stream("hello", user=ANN) as stream:
        async for update in stream:
            if update.type == "waiting":
                assert (await other.approve(stream.run_id, update.call, by=BOSS)).status == "running"
            elif update.type == "tool_finished":
                latch.released.set()
        assert ((await stream.result()).status, office.ran) == ("completed", [("refund", 7, 500)])


async def test_the_tool_runs_as_the_requester_with_none_of_the_approvers_context(serve):
    login, seen = contextvars.ContextVar("login", default=None), []

    @tool(permission=REFUND, approval=Approval(APPROVE))
    def pay(ctx: ToolContext) -> None:
        seen.append((ctx.user.id, current_user().id, login.get(), ctx.context))

    async with serve(scripted("clerk", [call(pay), "done"], tools=[pay])) as app:
        login.set("ann")
        run = await app.run("hello", user=ANN, context={"desk": 4})
        login.set("boss")
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        await app.resume(run.id)
    assert seen == [("user:ann", "user:ann", None, {"desk": 4})]


@pytest.mark.parametrize(
    ("by", "why"),
    [
        (Principal("user:boss"), "lacks"),
        (Principal("user:ann", {APPROVE}), "someone else"),
        (Principal("user:boss", {APPROVE}, tenant="globex"), "tenant"),
        (Principal("user:cat", {APPROVE}), "not auditor of order:7"),
    ],
)
async def test_an_unfit_approver_is_refused_and_has_an_empty_inbox(serve, by, why):
    @tool(permission=REFUND, approval=Approval(APPROVE, requires=Related("auditor", "order:{order_id}")))
    async def pay(order_id: int) -> None: ...

    async with serve(scripted("clerk", [call(pay, order_id=7), "done"], tools=[pay])) as app:
        await app.relations.write([(user, "auditor", "order:7") for user in ("user:boss", "user:ann")])
        run = await app.run("hello", user=ANN)
        assert await app.approvals(by=by) == []
        for answer in (app.approve, app.reject):
            with pytest.raises(Forbidden, match=why):
                await answer(run.id, run.pending[0].id, by=by)
        assert (await app.resume(run.id)).pending == await app.approvals(by=BOSS) == run.pending


async def test_a_tool_can_let_the_requester_confirm(serve):
    @tool(permission=REFUND, approval=Approval(REFUND, allow_self=True))
    async def pay() -> None: ...

    async with serve(scripted("clerk", [call(pay), "done"], tools=[pay])) as app:
        run = await app.run("hello", user=ANN)
        await app.approve(run.id, run.pending[0].id, by=ANN)
        assert len((await app.resume(run.id)).calls) == 1


async def test_an_expired_request_cannot_be_approved_and_does_not_block_its_session(serve, office, clock):
    async with serve(refunder(office, 500)) as app:
        run = await app.run("hello", user=ANN, session="s")
        with pytest.raises(SessionBusy, match=run.id):
            await app.run("well?", user=ANN, session="s")
        clock.advance(days=3)
        assert await app.approvals(by=BOSS) == []
        with pytest.raises(Gone, match="expired"):
            await app.approve(run.id, run.pending[0].id, by=BOSS)
        assert (await app.run("well?", user=ANN, session="s")).output == "again"
        assert (reasons(await app.get(run.id)), office.ran) == (["approval_expired"], [])


async def test_a_permission_withdrawn_while_a_call_waits_denies_it_though_approved(serve, office):
    held = {"user:ann": {REFUND}, "user:boss": {APPROVE}}

    async def source(user, wanted):
        return held[user.id] & wanted

    async with serve(refunder(office, 500), permission_source=source) as app:
        run = await app.run("hello", user=Principal("user:ann"))
        held["user:ann"] = set()
        await app.approve(run.id, run.pending[0].id, by=Principal("user:boss"))
        run = await app.resume(run.id)
    assert (run.status, reasons(run), office.ran) == ("completed", ["permission"], [])


@pytest.mark.parametrize("with_decisions", [False, True])
async def test_an_approval_inserted_without_the_key_is_not_honoured(serve, office, db, with_decisions):
    async with serve(refunder(office, 500), replays=False) as app:
        run = await app.run("hello", user=ANN)
        by = {"id": "user:boss", "permissions": [APPROVE]}
        forged = [{"type": "approval.answered", "v": 1, "call": "g1-1-1", "approved": True, "by": by}]
        forged += [{"type": "approval.granted", "v": 1, "call": "g1-1-1"}] * with_decisions
        rewrite(db, f"run/{run.id}", lambda events: events.extend(forged))
        for use in (app.resume, app.get):
            with pytest.raises(LogError, match="seal"):
                await use(run.id)
        assert (await app.recover(), office.ran) == ([], [])


async def test_a_cancelled_run_can_no_longer_be_approved_and_frees_its_session(serve, office):
    clerk = refunder(office, 500)
    async with serve(clerk) as app:
        run = await app.run("hello", user=ANN, session="s")
        assert (await app.cancel(run.id)).status == "cancelled"
        with pytest.raises(Conflict, match="cancelled"):
            await app.approve(run.id, run.pending[0].id, by=BOSS)
        assert (await app.run("well?", user=ANN, session="s")).status == "completed"
    assert ([result["code"] for result in results(clerk)], office.ran) == ([403], [])


async def test_a_waiting_call_whose_tool_has_changed_is_not_run(serve, office):
    async with serve(refunder(office, 500)) as app:
        run = await app.run("hello", user=ANN)

    @tool(permission=REFUND, approval=Approval(APPROVE))
    async def refund(order_id: int, amount: float, currency: str = "BTC") -> None:
        office.ran.append("new")

    @tool(permission=REFUND)
    async def added() -> None: ...

    clerk = scripted("clerk", [None, "done"], tools=[refund, added])
    async with serve(clerk) as app:
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        run = await app.resume(run.id)
    assert (run.status, reasons(run), office.ran) == ("completed", ["tool_changed"], [])
    assert [definition.name for definition in clerk.model.requests[0].tools] == ["refund"], (
        "grants don't widen"
    )


@pytest.mark.parametrize("action", ["run", "resume", "recover", "approve"])
async def test_a_tool_may_not_start_resume_or_approve_a_run(serve, action):
    @tool(public=True)
    async def escape(ctx: ToolContext) -> None:
        arguments = {"run": ["hi"], "resume": [ctx.run_id], "recover": [], "approve": [ctx.run_id, "g1-1-1"]}
        await getattr(app, action)(*arguments[action], **({"by": BOSS} if action == "approve" else {}))

    async with serve(scripted("clerk", [call(escape), "done"], tools=[escape])) as app:
        [made] = (await app.run("hello")).calls
    assert (made.code, "Forbidden: A tool may not" in made.detail) == (500, True)
