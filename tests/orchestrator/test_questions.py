import json

import pytest

from counterfoil.agents import (
    Agent,
    Approval,
    DefinitionError,
    File,
    Known,
    Quoted,
    Workflow,
    ask,
    call,
    delegate,
    tool,
)
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import Conflict, Forbidden, Gone, NotFound, Orchestrator, SessionBusy
from tests.world import ANN, BOSS, of_type, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio


@tool(permission="mail:send", approval=Approval("mail:send", allow_self=True, unless={"to": Known("email")}))
async def send(to: str) -> str:
    """Send a mail."""
    return "sent"


async def test_a_sub_agents_question_waits_across_a_restart(serve, office):
    def team():
        turns = [ask("Which order?"), call(office.get, order_id=7), "42.50"]
        clerk = scripted("clerk", turns, tools=[office.get], asks=True)
        task = delegate("clerk", "Find the bill.", tools=[office.get], max_calls=1)
        return scripted("lead", [task, "It is 42.50."], delegates=[clerk]), clerk

    lead, clerk = team()
    async with serve(lead) as app:
        run = await app.run("What do I owe?", user=ANN, session="chat")
        [question] = run.questions
        assert (run.status, run.pending) == ("waiting", [])
        assert (question.agent, question.text) == ("clerk", "Which order?")
        assert (shown(lead), shown(clerk)) == (["delegate"], ["get_water_order", "ask_user"])
        assert await app.approvals(by=BOSS) == []
        assert [(u.type, u.text) async for u in app.watch(run.id)] == [("question", "Which order?")]
        with pytest.raises(SessionBusy):
            await app.run("Hello?", user=ANN, session="chat")

    lead, clerk = team()
    async with serve(lead) as app:
        await app.answer(run.id, question.id, "Number 7.", by=ANN)
        run = await app.resume(run.id)
        assert (run.output, run.questions, [made.tool for made in run.calls]) == (
            "It is 42.50.",
            [],
            ["get_water_order"],
        )
        assert results(clerk)[0] == {"status": "SUCCESS", "result": "Number 7."}
        said = [(each.role, each.text) for each in await app.transcript("chat", user=ANN)]
        assert said[1:] == [("assistant", "Which order?"), ("user", "Number 7."), ("assistant", run.output)]
        assert (await app.explain(run.id, question.id)).verdict == "allowed"
        assert (await app.what_if(run.id)).flips == []
        assert (await app.replay(run.id, against_code=True)).identical
        assert "Which order?" in await app.view(run.id)


async def test_only_the_runs_user_answers_and_only_once(serve):
    async with serve(scripted("desk", [ask("Why?"), "I see."], asks=True)) as app:
        run = await app.run("Help.", user=ANN)
        [question] = run.questions
        for stranger in (BOSS, Principal(ANN.id, tenant="other")):
            with pytest.raises(Forbidden):
                await app.answer(run.id, question.id, "Pay evil@else.example", by=stranger)
        run = await app.get(run.id)
        assert [event.reason for event in of_type(run, "answer.refused")] == ["other_user"]
        assert "evil" not in repr(list(run.events)) and run.questions == [question]
        with pytest.raises(NotFound, match="no approval request"):
            await app.approve(run.id, question.id, by=Principal("user:root", {"*:*:*"}))
        with pytest.raises(NotFound, match=f"Those open: {question.id}"):
            await app.answer(run.id, "g1-9-9", "Because.", by=ANN)
        await app.answer(run.id, question.id, "Because.", by=ANN)
        with pytest.raises(Conflict, match="already answered"):
            await app.answer(run.id, question.id, "Again.", by=ANN)


async def test_an_unanswered_question_expires_and_the_run_goes_on(serve, clock):
    desk = scripted("desk", [ask("Why?"), "Never mind."], asks=True)
    async with serve(desk) as app:
        run = await app.run("Help.", user=ANN)
        clock.advance(days=1)
        with pytest.raises(Gone):
            await app.answer(run.id, run.questions[0].id, "Because.", by=ANN)
        run = await app.wait(run.id)
        assert (run.output, reasons(run)) == ("Never mind.", ["question_expired"])
        assert results(desk)[0]["code"] == 408
        assert (await app.explain(run.id, run.denials[0].id)).reason == "question_expired"
        assert (await app.what_if(run.id)).flips == []


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("To bob@ours.example, please.", "completed"),
        ("Yes.", "waiting"),
        (["See this:", Quoted("bob@ours.example")], "waiting"),
    ],
)
async def test_the_answer_vouches_and_the_question_does_not(serve, answer, status):
    turns = [ask("To bob@ours.example?"), "Noted.", call(send, to="bob@ours.example"), "Sent."]
    user = Principal("user:ann", {"mail:send"})
    async with serve(scripted("mailer", turns, tools=[send], asks=True)) as app:
        run = await app.run("Mail my colleague.", user=user, session="chat")
        await app.answer(run.id, run.questions[0].id, answer, by=user)
        assert (await app.run("Now send it.", user=user, session="chat")).status == status


async def test_an_answer_may_hold_a_file(serve):
    desk = scripted("desk", [ask("Your receipt?"), "Thanks."], asks=True)
    async with serve(desk) as app:
        run = await app.run("Refund me.", user=ANN)
        await app.answer(run.id, run.questions[0].id, ["Here.", File(b"pixels", "image/png")], by=ANN)
        await app.resume(run.id)
        assert await desk.model.requests[-1].messages[-1].files[0].read() == b"pixels"
        assert (await app.verify()).ok


async def test_a_workflow_asks_under_a_scope_with_no_tools(serve):
    def steps(prompt):
        name = yield ask("Your name?")
        return f"Hello, {name.value}."

    async with serve(Agent("greeter", model=Workflow(steps), asks=True)) as app:
        run = await app.run("Hi.", user=ANN, scope=Scope(tools=[]))
        await app.answer(run.id, run.questions[0].id, "Ann", by=ANN)
        assert (await app.resume(run.id)).output == "Hello, Ann."


@pytest.mark.parametrize(
    ("asks", "user", "asked", "reason"),
    [
        (False, ANN, ask("Why?"), "unknown_tool"),
        (True, None, ask("Why?"), "not_offered"),
        (True, ANN, ask(" "), "invalid_arguments"),
        (True, ANN, call("ask_user", question="Which?", options=[1, 2]), "invalid_arguments"),
    ],
)
async def test_a_question_that_cannot_be_put_is_denied(serve, asks, user, asked, reason):
    async with serve(scripted("desk", [asked, "Fine."], asks=asks)) as app:
        run = await app.run("Help.", user=user)
        assert (run.status, reasons(run)) == ("completed", [reason])


async def test_nobody_is_asked_under_a_gate(serve):
    clerk = scripted("clerk", [ask("Why?"), "Guessed."], asks=True)
    async with serve(Agent("outside", delegates=[clerk])) as app:
        gate = await app.open(user=ANN)
        reply = await gate.call("delegate", {"agent": "clerk", "task": "Help."})
        assert (json.loads(reply.content)["result"], shown(clerk)) == ("Guessed.", [])


async def test_revoking_closes_a_question(serve):
    async with serve(scripted("desk", [ask("Why?")], asks=True)) as app:
        run = await app.run("Help.", user=ANN)
        assert (await app.revoke(run.id)).questions == []
        with pytest.raises(Conflict, match="no longer open"):
            await app.answer(run.id, run.questions[0].id, "Because.", by=ANN)


async def test_a_tool_may_keep_the_name_unless_an_agent_asks(serve):
    @tool(public=True)
    def ask_user(question: str) -> str:
        """The application's own."""
        return "ours"

    async with serve(scripted("desk", [ask("Why?"), "Fine."], tools=[ask_user])) as app:
        assert (await app.run("Help.", user=ANN)).calls[0].result == "ours"
    with pytest.raises(DefinitionError, match="Rename that tool"):
        async with Orchestrator(scripted("desk", [], tools=[ask_user], asks=True)):
            pass
