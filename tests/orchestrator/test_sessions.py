"""Sessions, repeated requests, streams, and callers who go away."""

import asyncio

import anyio
import pytest

from counterfoil.agents import ModelError, ModelReply, call, delegate, tool
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import BadRequest, Conflict, Forbidden, Limits, NotFound, SessionBusy
from tests.world import ANN, BOSS, Latch, of_type, results, scripted

pytestmark = pytest.mark.anyio


def prompts(request):
    return [message.content for message in request.messages if message.role == "user"]


def echo(request):
    return " ".join(prompts(request))


async def test_a_session_shares_history_across_restarts_with_its_own_user_only(serve):
    async with serve(scripted("clerk", echo)) as app:
        await app.run("a", user=ANN, session="s")
        await app.run("b", user=ANN, session="s")
    clerk = scripted("clerk", echo)
    async with serve(clerk) as app:
        assert (await app.run("c", user=ANN, session="s")).output == "a b c"
        assert clerk.model.requests[0].turn == 2
        for stranger in (Principal("user:bob"), Principal("user:ann", tenant="globex")):
            assert (await app.run("d", user=stranger, session="s")).output == "d"


async def test_a_session_needs_a_user_and_keeps_its_agent_and_scope(serve):
    async with serve(scripted("clerk", echo), scripted("other", echo)) as app:
        with pytest.raises(BadRequest, match="user"):
            await app.run("a", session="s")
        await app.run("a", user=ANN, session="s")
        for change in ({"agent": "other"}, {"scope": Scope(max_calls=1)}):
            with pytest.raises(Conflict, match="another agent or scope"):
                await app.run("b", user=ANN, session="s", **change)


async def test_prompts_that_arrive_at_once_are_all_kept_in_order(serve):
    async with serve(scripted("clerk", echo)) as app:
        runs = await asyncio.gather(*(app.run(text, user=ANN, session="s") for text in "abcde"))
    assert [run.output for run in runs] == ["a", "a b", "a b c", "a b c d", "a b c d e"]


async def test_a_session_of_the_same_name_in_another_tenant_holds_nobody_up(serve, office):
    latch = Latch()

    async def source(user, wanted):
        if user.tenant == "slow":
            await latch.hold()
        return wanted

    slow, quick = (Principal("user:ann", tenant=tenant) for tenant in ("slow", "quick"))
    clerk = scripted("clerk", ["Hello."], tools=office.tools)
    async with serve(clerk, permission_source=source) as app, asyncio.timeout(5):
        held = asyncio.create_task(app.run("Hi.", user=slow, session="main"))
        await latch.reached.wait()
        assert (await app.run("Hi.", user=quick, session="main")).output == "Hello."
        latch.released.set()
        await held


async def test_a_session_stays_serial_across_orchestrators(serve):
    async with serve(scripted("clerk", echo)) as one, serve(scripted("clerk", echo)) as two:
        runs = await asyncio.gather(*((one, two)[n % 2].run(str(n), user=ANN, session="s") for n in range(8)))
    *earlier, last = sorted((run.output.split() for run in runs), key=len)
    assert earlier == [last[:n] for n in range(1, 8)]


async def test_queued_prompts_are_refused_when_the_run_ahead_starts_to_wait(serve, office):
    latch = Latch()
    clerk = scripted(
        "clerk", [latch.then(call(office.refund, order_id=7, amount=500)), "done", echo], tools=office.tools
    )
    async with serve(clerk) as app:
        first = await app.submit("a", user=ANN, session="s")
        queued = [await app.submit(text, user=ANN, session="s", run_id=text) for text in "bc"]
        assert [run.status for run in queued] == ["queued", "queued"]
        latch.released.set()
        for text in "bcd":
            with pytest.raises(SessionBusy) as refused:
                await app.run(text, user=ANN, session="s", run_id=text)
            assert refused.value.run_id == first.id
        await app.approve(first.id, "g1-1-1", by=BOSS)
        assert (await app.run("e", user=ANN, session="s")).output == "a e", "the approved run goes first"


async def test_a_run_cancelled_while_queued_never_starts(serve):
    latch = Latch()
    async with serve(scripted("clerk", [latch.then("done"), echo])) as app:
        _, second, third = [await app.submit(text, user=ANN, session="s") for text in "abc"]
        assert (await app.cancel(second.id)).status == "cancelled"
        latch.released.set()
        assert (await app.wait(third.id)).output == "a c"


async def test_history_is_bounded_at_a_prompt(serve, office):
    turns = [call(office.get, order_id=7), "one", call(office.get, order_id=8), "two", "three"]
    clerk = scripted("clerk", turns, tools=office.tools, max_history=6)
    async with serve(clerk) as app:
        for text in "abc":
            await app.run(text, user=ANN, session="s")
    assert [m.role for m in clerk.model.requests[-1].messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert prompts(clerk.model.requests[-1]) == ["b", "c"]


async def test_the_same_run_id_runs_once_and_is_not_anothers_to_read(serve, office):
    def team():
        return scripted("clerk", [call(office.settle, order_id=7, amount=1), "done"], tools=office.tools)

    async with serve(team()) as app, serve(team()) as other:
        runs = await asyncio.gather(
            *(each.run("a", user=ANN, run_id="r") for each in (app, other, app, other))
        )
        runs.append(await app.run("a", user=ANN, run_id="r"))
        assert ({run.output for run in runs}, len(office.ran)) == ({"done"}, 1)
        for prompt, user in (("b", ANN), ("a", BOSS), ("a", None)):
            with pytest.raises(Conflict, match="different request"):
                await app.run(prompt, user=user, run_id="r")
        with pytest.raises(NotFound):
            await app.get("s")


@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_caller_who_goes_away_stops_the_run_and_does_not_block_the_session(serve, how):
    latch = Latch()

    @tool(public=True)
    async def write() -> None:
        await latch.hold()

    clerk = scripted("clerk", [call(write), "next"], tools=[write])
    async with serve(clerk) as app:
        if how == "asyncio":
            caller = asyncio.create_task(app.run("a", user=ANN, session="s", run_id="r"))
            await latch.reached.wait()
            caller.cancel()
            await asyncio.wait([caller])
        else:
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: app.run("a", user=ANN, session="s", run_id="r"))
                await latch.reached.wait()
                group.cancel_scope.cancel()
        assert (await app.run("b", user=ANN, session="s")).output == "next"
        left = await app.get("r")
    assert (left.status, [unknown.tool for unknown in left.unknown]) == ("cancelled", ["write"])
    assert [result["code"] for result in results(clerk)] == [504]


async def test_a_caller_who_goes_away_at_any_moment_leaves_a_usable_session(serve):
    async def answer(request):
        if prompts(request)[-1] == "hang":
            await asyncio.Event().wait()
        return "ok"

    async with serve(scripted("clerk", answer)) as app:
        for moment in range(25):
            caller = asyncio.create_task(app.run("hang", user=ANN, session="s"))
            for _ in range(moment):
                await asyncio.sleep(0)
            caller.cancel()
            await asyncio.wait([caller])
            assert (await app.run("go", user=ANN, session="s")).output == "ok"


async def test_a_stream_shows_progress_and_nothing_private(serve, office):
    asked = [call(office.get, order_id=7), call(office.get, order_id=9), call("secret_tool")]
    clerk = scripted("clerk", [ModelReply(calls=asked, reasoning="Hm."), "Found."], tools=office.tools)
    boss = scripted("boss", [delegate("clerk", "go"), "Done."], delegates=[clerk])
    async with serve(boss) as app, app.stream("hello", user=ANN) as stream:
        seen = [(u.type, u.agent, u.text or u.tool, u.ok) async for u in stream]
        run = await stream.result()
    assert seen == [
        ("reasoning", "clerk", "Hm.", None),
        ("tool_started", "clerk", "get_water_order", None),
        ("tool_finished", "clerk", "get_water_order", True),
        ("text", "clerk", "Found.", None),
        ("text", "boss", "Done.", None),
    ]
    assert (run.id, run.output) == (stream.run_id, "Done.")


async def test_a_stream_refuses_on_entry(serve):
    async with serve(scripted("clerk", ["done"], permission="talk")) as app:
        with pytest.raises(Forbidden, match="lacks talk"):
            await app.stream("hello", user=ANN).__aenter__()


async def test_leaving_a_stream_early_cancels_the_run_unless_it_waits(serve, office):
    latch = Latch()
    slow = scripted("slow", [call(office.get, order_id=7), latch.then("done")], tools=office.tools)
    waits = scripted("waits", [call(office.refund, order_id=7, amount=500)], tools=office.tools)
    async with serve(slow, waits) as app:
        for agent, status in (("slow", "cancelled"), ("waits", "waiting")):
            async with app.stream("hello", user=ANN, agent=agent) as stream:
                await anext(stream)
            assert (await app.get(stream.run_id)).status == status


async def test_a_failing_model_is_retried_and_each_attempt_is_an_event(serve):
    faults = [ModelError("429", retryable=True, retry_after=0.002), ModelError("503", retryable=True)]

    def flaky(request):
        if faults:
            raise faults.pop(0)
        return "done"

    async with serve(scripted("clerk", flaky), limits=Limits(backoff_seconds=0.0005)) as app:
        run = await app.run("hello")
    assert (run.output, [event.error for event in of_type(run, "model.failed")]) == ("done", ["429", "503"])
    assert [event.seconds for event in of_type(run, "model.postponed")] == [0.002, 0.001]


@pytest.mark.parametrize(
    ("fault", "reason", "requests"),
    [
        (ModelError("bad key"), "model_error", 1),
        (ModelError("503", retryable=True), "model_error", 5),
        (ModelError("429", retryable=True, retry_after=3600), "model_error", 1),
        (asyncio.CancelledError(), "model_error", 1),
        (ModelReply(stop="refusal"), "refusal", 1),
        (ModelReply(text="The answer is", stop="length"), "truncated", 1),
    ],
)
async def test_a_model_that_cannot_answer_fails_the_run_and_not_the_session(serve, fault, reason, requests):
    def answer(request):
        if prompts(request)[-1] == "b":
            return "fine"
        if isinstance(fault, BaseException):
            raise fault
        return fault

    clerk = scripted("clerk", answer)
    async with serve(clerk, limits=Limits(backoff_seconds=0)) as app:
        run = await app.run("a", user=ANN, session="s")
        assert (run.status, run.reason, len(clerk.model.requests)) == ("failed", reason, requests)
        assert "clerk" in run.error
        assert (await app.run("b", user=ANN, session="s")).output == "fine"
