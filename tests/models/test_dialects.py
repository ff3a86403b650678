"""What is particular to one API."""

import json

import pytest

from counterfoil.agents import Agent, ModelError, Related, ToolContext, tool
from counterfoil.orchestrator import Orchestrator
from tests.models.provider import Say, chunks
from tests.models.support import ANN, HELLO, READER, get_order, orchestrator, order

pytestmark = pytest.mark.anyio


def thoughts(body):
    return [b["thinking"] for m in body["messages"] for b in m["content"] if b["type"] == "thinking"]


async def test_thinking_goes_back_exactly_while_what_came_before_it_is_unchanged(adapter, provider, stream):
    provider.script = [Say("Yes.", reasoning=name) for name in "abcde"]
    async with orchestrator(adapter("anthropic", stream=stream)) as app:
        for user in (ANN, ANN, READER, READER, ANN):
            await app.run("Well?", user=user, session="s")
    assert [thoughts(body) for body in provider.bodies] == [[], ["a"], [], ["c"], ["a", "b"]]


async def test_the_provider_refuses_thinking_behind_another_tool_list(adapter, provider):
    """So the test above can fail."""
    provider.script = [Say("Yes.", reasoning="a"), Say("Yes.")]
    async with orchestrator(adapter("anthropic")) as app:
        for _ in range(2):
            await app.run("Well?", user=ANN, session="s")
    body = provider.bodies[1]
    with pytest.raises(Exception, match="bound to another conversation"):
        provider.apis["/v1/messages"].check(body | {"tools": body["tools"][:1]})


async def test_thinking_survives_a_restart(adapter, provider, tmp_path):
    provider.script = [
        Say(calls=[order(7), order(8)], reasoning="a"),
        Say("Yes.", reasoning="b"),
        Say("Yes."),
    ]
    for _ in range(2):
        async with orchestrator(adapter("anthropic"), tmp_path / "runs.db") as app:
            await app.run("Well?", user=ANN, session="s")
    assert thoughts(provider.bodies[2]) == ["a", "b"]
    assert "redacted_thinking" in json.dumps(provider.bodies[2])


async def test_a_fixed_thinking_budget_pauses_for_the_turn_in_which_a_tool_was_hidden(adapter, provider):
    @tool(requires=Related("holder", "ticket:1"))
    async def use_ticket(ctx: ToolContext) -> str:
        await ctx.relations.delete([("user:ann", "holder", "ticket:1")])
        return "Used."

    model = adapter("anthropic", thinking={"type": "enabled", "budget_tokens": 1024})
    provider.script = [Say(calls=[("use_ticket", "{}")], reasoning="a"), Say("Used."), Say("Bye.")]
    text = "model\n  schema 1.1\ntype user\ntype ticket\n  relations\n    define holder: [user]"
    async with Orchestrator(
        Agent("a", model=model, tools=[use_ticket, get_order]), relation_model=text
    ) as app:
        await app.relations.write([("user:ann", "holder", "ticket:1")])
        for _ in range(2):
            await app.run("Go.", user=READER, session="s")
    assert [(len(b["tools"]), "thinking" in b) for b in provider.bodies] == [(2, True), (1, False), (1, True)]


async def test_a_failed_call_is_marked_as_an_error(adapter, provider):
    provider.script = [Say(calls=[order(7), ("nothing", "{}")]), Say("Yes.")]
    async with orchestrator(adapter("anthropic")) as app:
        await app.run("Well?", user=ANN)
    assert [block.get("is_error") for block in provider.bodies[1]["messages"][-1]["content"]] == [None, True]


async def test_a_session_moves_between_providers_and_models(adapter, provider, tmp_path):
    models = [
        adapter("openai"),
        adapter("anthropic"),
        adapter("openai", "other"),
        adapter("anthropic", "other"),
        adapter("responses", "third"),
        adapter("responses", "fourth"),
    ]
    for number, model in enumerate(models):
        provider.script = [Say(calls=[order(number)], reasoning=f"Thought {number}"), Say("Yes.")]
        async with orchestrator(model, tmp_path / "runs.db") as app:
            assert (await app.run("Well?", user=ANN, session="s")).output == "Yes."
        assert [n for n in range(6) if f"Thought {n}" in json.dumps(provider.bodies[-1])] == [number]


@pytest.mark.parametrize(
    "marks",
    [
        [{"id": "a"}, {"id": "b"}],
        [{"id": ""}, {"id": ""}],
        [{"index": 0, "id": "a"}, {"index": 0, "id": "b"}],
        [{"index": 0, "id": "a"}, {"index": 1, "id": "a"}],
        [{"index": 0, "id": "a"}, {"index": 0, "id": "a"}],
        [{"index": 0}, {"index": 0}],
    ],
)
async def test_streamed_calls_stay_apart_however_a_server_marks_them(adapter, provider, marks):
    parts = [mark | {"function": {"name": "f", "arguments": f'{{"n": {n}}}'}} for n, mark in enumerate(marks)]
    provider.script = [chunks(*({"tool_calls": [part]} for part in parts))]
    reply = await adapter("openai", stream=True).reply(HELLO, None)
    assert [(call.name, call.arguments) for call in reply.calls] == [("f", '{"n": 0}'), ("f", '{"n": 1}')]


async def test_a_server_may_repeat_a_calls_id_and_name_and_send_reasoning_under_both_names(adapter, provider):
    parts = [
        {"index": 0, "id": "a", "function": {"name": "f", "arguments": piece}} for piece in ('{"n"', ": 1}")
    ]
    both = {"reasoning": "Hm.", "reasoning_content": "Hm."}
    provider.script, seen = [chunks(both, *({"tool_calls": [part]} for part in parts))], []
    reply = await adapter("openai").reply(HELLO, lambda *piece: seen.append(piece))
    assert [(call.name, call.arguments) for call in reply.calls] == [("f", '{"n": 1}')]
    assert (reply.reasoning, seen) == ("Hm.", [("reasoning", "Hm.")])


async def test_a_filtered_reply_is_a_refusal_and_an_aborted_one_a_failure(adapter, provider):
    model = adapter("openai", stream=True)
    provider.script = [chunks({"content": "So"}, finish=finish) for finish in ("content_filter", "abort")]
    assert (await model.reply(HELLO, None)).stop == "refusal"
    with pytest.raises(ModelError, match="abort"):
        await model.reply(HELLO, None)
