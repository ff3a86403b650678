import pytest

from counterfoil.agents import ModelError, ModelReply, ModelRequest, Usage, call
from counterfoil.agents.testing import ScriptedModel

pytestmark = pytest.mark.anyio


def request(turn):
    return ModelRequest(instructions="", messages=(), tools=(), turn=turn)


async def test_turns_are_picked_by_the_request_and_not_by_order_of_arrival():
    async def late(request):
        return f"turn {request.turn}"

    model = ScriptedModel([["Looking.", call("a"), call("b", name="x")], "skipped", late])
    assert (await model.reply(request(2), None)).text == "turn 2"
    first = await model.reply(request(0), None)
    assert first.text == "Looking."
    assert [(made.name, made.arguments) for made in first.calls] == [("a", "{}"), ("b", '{"name":"x"}')]
    assert [sent.turn for sent in model.requests] == [2, 0]
    assert model.unused == ["skipped"]


async def test_a_whole_reply_is_passed_on_and_emitted():
    reply, pieces = ModelReply(text="Yes.", reasoning="Hm.", usage=Usage(input_tokens=3)), []
    model = ScriptedModel(lambda request: reply, record=False)
    assert await model.reply(request(9), lambda *piece: pieces.append(piece)) == reply
    assert pieces == [("reasoning", "Hm."), ("text", "Yes.")]
    assert model.requests == []


async def test_a_mistake_in_the_script_is_named():
    with pytest.raises(ModelError, match="turn 2 was asked for, and it has 1"):
        await ScriptedModel(["Only."]).reply(request(1), None)
    with pytest.raises(ModelError, match="not None"):
        await ScriptedModel([lambda request: None]).reply(request(0), None)
    with pytest.raises(TypeError, match="list of turns"):
        ScriptedModel("Done.")
