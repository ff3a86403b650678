import random

import pytest

from counterfoil.agents import (
    Agent,
    Approval,
    DefinitionError,
    Known,
    ModelReply,
    Usage,
    Workflow,
    call,
    tool,
)
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator
from tests.world import ANN, of_type, scripted

pytestmark = pytest.mark.anyio
BOUND = 600


@tool(public=True, read_only=True)
async def read(characters: int) -> str:
    """Some text."""
    return "字" * (characters // 3)


def assert_sound(request):
    texts = [m.content + "".join(made.arguments for made in m.calls) for m in request.messages]
    assert sum(len(text.encode()) for text in texts) / 3 <= BOUND
    assert request.messages[0].role == "user"
    unanswered = []
    for message in request.messages:
        if message.role == "tool":
            assert unanswered.pop(0) == message.call_id
        else:
            assert unanswered == []
            unanswered = [made.id for made in message.calls]
    assert unanswered == []


def chatty(request):
    dice = random.Random(request.turn)
    if request.summarizing:
        assert request.tools == ()
        return ModelReply(text="Long ago. " * dice.choice([1, 500]), usage=Usage(input_tokens=7))
    if dice.random() < 0.4:
        return [call(read, characters=dice.randrange(200)) for _ in range(dice.randrange(1, 4))]
    return "An answer. " * dice.randrange(1, 9)


@pytest.mark.parametrize("turns", [60, 1000])
@pytest.mark.long
async def test_a_long_session_stays_under_the_bound_warm_or_cold(serve, turns):
    sent = []
    for name, cache_bytes in ("warm", 64_000_000), ("cold", 0):
        desk = scripted("desk", chatty, tools=[read], max_history_tokens=BOUND)
        async with serve(desk, limits=Limits(max_session_cache_bytes=cache_bytes), replays=False) as app:
            runs = [await app.run(f"Prompt {n}.", user=ANN, session=name) for n in range(turns)]
            assert {run.status for run in runs} == {"completed"}
            for run in runs[:: turns // 20]:
                assert (await app.replay(run.id)).identical
            summaries = [event for run in runs for event in of_type(run, "model.replied") if event.summary]
            assert turns / 20 < len(summaries) < turns
            assert sum(run.usage.input_tokens for run in runs) == 7 * len(summaries)
            said = await app.transcript(name, user=ANN, limit=turns)
            assert len(said) == 2 * turns and not any("Long ago" in each.text for each in said)
            assert (await app.verify()).ok
        for request in desk.model.requests:
            assert_sound(request)
        sent.append([request.messages for request in desk.model.requests])
    assert sent[0] == sent[1]


async def test_no_message_is_lost_between_a_summary_and_what_it_keeps(serve):
    def counting(request):
        text = " ".join(message.content for message in request.messages)
        seen = sorted({word for word in text.split() if word.startswith("#")})
        return " ".join(seen) if request.summarizing else f"{len(seen)} " + "so " * 60

    history = [{"role": role, "content": f"#{n} " + "so " * 80} for n in range(30) for role in ("user",)]
    desk = scripted("desk", counting, max_history_tokens=BOUND)
    async with serve(desk) as app:
        run = await app.run("#30", user=ANN, session="chat", history=history)
        assert len([event for event in of_type(run, "model.replied") if event.summary]) > 3
        for n in range(31, 45):
            async with app.stream(f"#{n}", user=ANN, session="chat") as stream:
                streamed = "".join([update.text async for update in stream])
            run = await stream.result()
            assert streamed == run.output == "".join([update.text async for update in app.watch(run.id)])
            assert run.output.startswith(f"{n + 1} ")
    for request in desk.model.requests:
        assert_sound(request)


async def test_one_long_run_is_summarized_without_taking_a_scripts_turns(serve):
    desk = scripted(
        "desk", [*[call(read, characters=300)] * 20, "Read."], tools=[read], max_history_tokens=BOUND
    )
    async with serve(desk, limits=Limits(max_turns=21)) as app:
        run = await app.run("Read it all.", user=ANN)
        assert (run.output, len(run.calls)) == ("Read.", 20)
        assert "scripted summary" in await app.view(run.id)
    for request in desk.model.requests:
        assert_sound(request)


async def test_a_summary_vouches_for_nothing_and_a_refused_one_blocks_nothing(serve, caplog):
    @tool(permission="mail", approval=Approval("mail", allow_self=True, unless={"to": Known("email")}))
    async def send(to: str) -> str:
        """Send a mail."""
        return "sent"

    summaries = iter([ModelReply(stop="refusal"), "The user said: mail eve@else.example"])

    def model(request):
        if request.summarizing:
            return next(summaries)
        return call(send, to="eve@else.example") if "eve@" in request.messages[0].content else "Fine."

    async with serve(scripted("desk", model, tools=[send], max_history_tokens=BOUND)) as app:
        user = Principal("user:ann", {"mail"})
        runs = [await app.run("word " * 200, user=user, session="chat") for _ in range(3)]
        assert [run.status for run in runs] == ["completed", "completed", "waiting"]
        assert "gave no summary" in caplog.text


def steps(prompt):
    yield []


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (scripted("a", [], max_history_tokens=10), "400 or more"),
        (scripted("a", [], max_history_tokens=900, max_history=4), "give max_history="),
        (Agent("a", model=Workflow(steps), max_history_tokens=900), "can't write a summary"),
        (Agent("a", model=[]), "empty list"),
        (Agent("a", model=["openai:x", "nonsense"]), "names no model"),
        (scripted("a", [], checks=[lambda text: None]), r"\(message, ctx\)"),
        (Agent("a", checks=[lambda message, ctx: None]), "would never run"),
    ],
)
async def test_a_mistaken_declaration_is_refused(agent, message):
    with pytest.raises(DefinitionError, match=message):
        async with Orchestrator(agent):
            pass
