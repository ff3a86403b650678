from contextlib import nullcontext
from datetime import timedelta

import anyio
import pytest
from pydantic import BaseModel

from counterfoil.agents import Agent, File, Refuse, SendBack, ask, call, current_user, delegate
from counterfoil.orchestrator import Limits
from tests.world import ANN, Latch, of_type, results, scripted

pytestmark = pytest.mark.anyio


def no_secrets(message, ctx):
    if "secret" in message.content:
        raise Refuse("It holds a secret.") if message.role == "user" else SendBack("Leave the secret out.")


async def test_checks_see_the_prompt_and_the_answer_with_deps_and_replay_runs_none(serve):
    seen = []

    class Bill(BaseModel):
        amount: float

    async def note(message, ctx):
        seen.append((message.role, message.content, [await file.read() for file in message.files]))
        assert (ctx.deps, ctx.context, current_user().id) == ("db", {"shop": 1}, ANN.id)

    desk = scripted("desk", ['```json\n{"amount": "5"}\n```'], output=Bill, checks=[no_secrets, note])
    async with serve(desk, deps=lambda ctx: nullcontext("db")) as app:
        run = await app.run(["Owed?", File(b"x", "image/png")], user=ANN, context={"shop": 1})
        assert run.output == Bill(amount=5) and (await app.what_if(run.id)).flips == []
    assert seen == [("user", "Owed?", [b"x"]), ("assistant", '{"amount": 5.0}', [])]


async def test_a_refused_prompt_never_reaches_the_model(serve):
    desk = scripted("desk", ["Hello."], checks=[no_secrets])
    async with serve(desk) as app:
        run = await app.run("A secret.", user=ANN, session="chat")
        assert (run.status, run.reason, run.error) == ("failed", "check_refused", "It holds a secret.")
        assert [event.check for event in of_type(run, "check.answered")] == ["no_secrets"]
        await app.run("Hi.", user=ANN, session="chat")
        await app.fork(run.id, at=len(run.events), prompt="Hi.")
        assert (await app.fork(run.id, at=len(run.events))).reason == "check_refused"
    assert [[m.content for m in request.messages] for request in desk.model.requests] == [["Hi."], ["Hi."]]


async def test_the_user_sees_only_the_answer_that_passed(serve, office):
    turns = [["A secret aside.", call(office.get, order_id=7)], "The secret is 7.", "It is on file."]
    desk = scripted("desk", turns, tools=office.tools, checks=[no_secrets])
    async with serve(desk) as app:
        async with app.stream("Tell me.", user=ANN, session="chat") as stream:
            streamed = "".join([update.text async for update in stream])
        run = await stream.result()
        watched = "".join([update.text async for update in app.watch(run.id)])
        assert streamed == watched == run.output == "It is on file."
        assert [each.text for each in await app.transcript("chat", user=ANN)] == ["Tell me.", run.output]
        assert desk.model.requests[-1].messages[-1].content == "Leave the secret out."


async def test_an_answer_that_never_passes_fails_the_run(serve):
    async with serve(scripted("desk", lambda request: "A secret.", checks=[no_secrets])) as app:
        run = await app.run("Tell me.", user=ANN, session="chat")
        assert (run.reason, run.output, len(of_type(run, "model.replied"))) == ("invalid_output", None, 3)
        assert [each.text for each in await app.transcript("chat", user=ANN)] == ["Tell me."]


@pytest.mark.parametrize(
    "check",
    [lambda message, ctx: False, lambda message, ctx: 1 / 0, lambda message, ctx: anyio.sleep_forever()],
)
async def test_a_check_that_gives_no_verdict_is_a_no(serve, check):
    desk = scripted("desk", ["Hello."], checks=[check])
    async with serve(desk, limits=Limits(host_seconds=0.2)) as app:
        assert ((await app.run("Hi.", user=ANN)).reason, desk.model.requests) == ("host_unavailable", [])


async def test_a_task_and_an_answer_to_a_question_are_checked(serve):
    clerk = scripted("clerk", [ask("Which?"), "Got it."], asks=True, checks=[no_secrets])
    lead = scripted(
        "lead", [delegate(clerk, "A secret."), delegate(clerk, "Ask."), "Done."], delegates=[clerk]
    )
    async with serve(lead) as app:
        run = await app.run("Go.", user=ANN)
        await app.answer(run.id, run.questions[0].id, "The secret one.", by=ANN)
        await app.resume(run.id)
    assert [(told["code"], told["message"]) for told in results(lead)] == [(403, "It holds a secret.")] * 2
    assert len(clerk.model.requests) == 1


async def test_a_sub_agents_checks_hold_under_a_gate(serve):
    clerk = scripted("clerk", ["A secret.", "Nothing."], checks=[no_secrets])
    async with serve(Agent("outside", delegates=[clerk])) as app:
        gate = await app.open(user=ANN)
        assert (await gate.call("delegate", {"agent": "clerk", "task": "Tell."})).result == "Nothing."


async def test_an_interrupted_check_runs_again_and_the_model_does_not(serve):
    latch = Latch()

    async def slow(message, ctx):
        if message.role == "assistant":
            await latch.hold()

    desk = scripted("desk", ["Hello."], checks=[slow])
    async with serve(desk) as app:
        run = await app.submit("Hi.", user=ANN)
        await latch.reached.wait()
    latch.released.set()
    async with serve(desk) as app:
        run = await app.resume(run.id)
    assert (run.output, len(desk.model.requests)) == ("Hello.", 1)
    assert [event.subject for event in of_type(run, "check.requested")] == ["prompt", "answer", "answer"]


def sent(agent):
    return " ".join(message.content for request in agent.model.requests for message in request.messages)


async def test_cancelling_a_run_gets_nothing_past_its_checks(serve):
    latch = Latch()

    async def slow(message, ctx):
        if message.content == "A secret.":
            await latch.hold()
        no_secrets(message, ctx)

    def asker(request):
        return ask("Which?") if request.messages[-1].content == "Ask." else "Hello."

    desk = scripted("desk", asker, asks=True, checks=[slow])
    async with serve(desk) as app:
        run = await app.submit("A secret.", user=ANN, session="chat")
        await latch.reached.wait()
        await app.cancel(run.id)
        run = await app.run("Ask.", user=ANN, session="chat")
        await app.answer(run.id, run.questions[0].id, "The secret one.", by=ANN)
        await app.cancel(run.id)
        assert (await app.run("Hi.", user=ANN, session="chat")).output == "Hello."
    assert "secret" not in sent(desk)


@pytest.mark.parametrize("session", [None, "chat"])
@pytest.mark.parametrize("prompt", ["A secret.", "Ask."])
async def test_no_fork_sends_the_model_what_a_check_refused(serve, session, prompt):
    def asker(request):
        return ask("Which?") if request.messages[-1].content == "Ask." else "Hello."

    desk = scripted("desk", asker, asks=True, checks=[no_secrets])
    async with serve(desk) as app:
        run = await app.run(prompt, user=ANN, session=session)
        for question in run.questions:
            await app.answer(run.id, question.id, "The secret one.", by=ANN)
        run = await app.resume(run.id)
        assert run.reason == "check_refused"
        for at in range(1, len(run.events) + 1):
            await app.fork(run.id, at=at)
            await app.fork(run.id, at=at, prompt="Hi.")
    assert "secret" not in sent(desk)


async def test_a_branch_shows_the_answer_that_passed_and_no_other(serve, clock):
    desk = scripted("desk", ["A secret.", "On file.", "Bye."], checks=[no_secrets])

    async def answers(at):
        said = await app.transcript(f"at-{at}", user=ANN)
        return [each.text for each in said if each.role == "assistant"]

    async with serve(desk) as app:
        run = await app.run("Tell me.", user=ANN)
        clock.advance(days=2)
        points = range(1, len(run.events) + 1)
        for at in points:
            await app.fork(run.id, at=at, prompt="Thanks.", session=f"at-{at}")
        before = [await answers(at) for at in points]
        await app.erase(older_than=timedelta(days=1))
        assert [await answers(at) for at in points] == before
        assert before[-1] == ["On file.", "Bye."] and "secret" not in str(before)


async def test_nothing_streams_from_below_an_agent_with_checks(serve):
    clerk = scripted("clerk", ["The secret is 7."])
    careful = scripted("careful", ["The code is 7."], checks=[no_secrets])
    turns = [[delegate(clerk, "Look."), delegate(careful, "Look.")], "On file."]
    async with serve(scripted("lead", turns, delegates=[clerk, careful], checks=[no_secrets])) as app:
        async with app.stream("Tell me.", user=ANN) as stream:
            assert "".join([update.text async for update in stream]) == "On file."
        run = await stream.result()
        assert "".join([update.text async for update in app.watch(run.id)]) == "On file."
