"""What every adapter does, streamed and not. The provider fails a test that breaks one of its rules."""

import json
import re

import pytest
from pydantic import BaseModel

from counterfoil.agents import Message, ModelError, ToolCall, Usage, tool
from tests.models.provider import KEY, Say, fail
from tests.models.support import ANN, HELLO, READER, events, orchestrator, order

pytestmark = pytest.mark.anyio


async def test_a_run_with_parallel_calls_and_reused_ids_is_recorded_and_replays(model, provider, stream):
    provider.script = [
        Say("Looking.", [order(7), order(8)], reasoning="Two orders."),
        Say(calls=[order(9)], reasoning="One more."),
        Say("都已发货。", reasoning="Done."),
    ]
    async with orchestrator(model) as app:
        run = await app.run("Where are they?", user=ANN)
        assert (await app.replay(run.id)).identical
    assert run.output == "都已发货。"
    assert [call.arguments["order_id"] for call in run.calls] == [7, 8, 9]
    assert run.usage == Usage(input_tokens=33, output_tokens=21, cached_tokens=24, reasoning_tokens=9)
    assert {event.reply.model for event in events(run, "ModelReplied")} == {f"{model.name}-0613"}
    assert [e.reply.reasoning for e in events(run, "ModelReplied")] == ["Two orders.", "One more.", "Done."]
    assert [bool(body.get("stream")) for body in provider.bodies] == [stream] * 3
    last = json.dumps(provider.bodies[-1])
    assert all(part in last for part in ("Be brief.", "Looking.", "Two orders.", "One more.", "Order 9 has"))
    assert KEY not in repr(run.events) + repr(model)


async def test_each_request_extends_the_one_before_so_that_caches_hold(model, api, provider):
    # Pydantic AI adds blank reasoning to a call of the current turn that had none, and later drops it.
    reasoning = "More." if api == "pydantic-openai" else ""
    provider.script = [
        Say(calls=[order(7)], reasoning="Hm."),
        Say(calls=[order(8)], reasoning=reasoning),
        Say("Yes."),
        Say("Bye."),
    ]
    async with orchestrator(model) as app:
        await app.run("Shipped?", user=ANN, session="s")
        await app.run("Thanks.", user=ANN, session="s")
    assert len(provider.bodies) == 4
    for earlier, later in zip(provider.bodies, provider.bodies[1:], strict=False):
        history = "input" if "input" in later else "messages"
        kept = later | {history: later[history][: len(earlier[history])]}
        assert json.dumps(kept) == json.dumps(earlier)


async def test_text_and_reasoning_reach_a_listener_in_pieces(adapter, api, provider):
    provider.script = [Say("Good day", reasoning="Be kind.")]
    async with orchestrator(adapter(api)) as app, app.stream("Hello", user=ANN) as updates:
        seen = [(update.type, update.text) async for update in updates]
    assert seen == [("reasoning", "Be k"), ("reasoning", "ind."), ("text", "Good"), ("text", " day")]


async def test_a_listener_gets_the_whole_text_when_streaming_is_off(adapter, api, provider):
    provider.script, seen = [Say("Good day", reasoning="Be kind.")], []
    await adapter(api, stream=False).reply(HELLO, lambda *piece: seen.append(piece))
    assert seen == [("reasoning", "Be kind."), ("text", "Good day")]


async def test_bad_names_and_broken_arguments_do_not_break_the_next_request(model, provider):
    bad = [("get order!", "{}"), ("x" * 65, "{}"), ("", "{}")]
    bad += [("get_order", raw) for raw in ('{"order_id": 7', "[7]", '{"order_id": NaN}')]
    provider.script = [Say(calls=bad, reasoning="Try."), Say(calls=[order(7)]), Say("Shipped.")]
    async with orchestrator(model) as app:
        run = await app.run("Order 7?", user=ANN)
    assert (run.output, len(run.calls)) == ("Shipped.", 1)
    assert [denial.code for denial in run.denials] == [400] * 6
    assert events(run, "ModelReplied")[0].reply.calls[3].arguments == '{"order_id": 7'


async def test_a_history_of_every_awkward_kind_is_accepted(model, provider):
    foreign = {"model": "other:model", "ids": ["a:b"], "reasoning_field": "reasoning", "blocks": [{}]}
    call = ToolCall(name="get_order", arguments="", id="g1-1-1")
    history = [
        Message(role="user", content=" "),
        Message(role="user", content="Again"),
        Message(role="assistant", content=" \n", reasoning="Nothing to say."),
        Message(role="user", content="Well?"),
        Message(role="assistant", content="\n", calls=(call,), reasoning="Secret", provider_data=foreign),
        Message(role="tool", content="{}", call_id="g1-1-1"),
        Message(role="user", content="And now?"),
        Message(role="assistant", calls=(call,)),
        Message(role="tool", content="{}", call_id="g1-1-1"),
    ]
    provider.script = [Say("Fine.")]
    assert (await model.reply(HELLO.model_copy(update={"messages": history}), None)).text == "Fine."
    assert "Secret" not in json.dumps(provider.bodies)


async def test_a_tool_that_becomes_hidden_is_not_shown_to_keep_the_reasoning_valid(model, provider):
    provider.script = [
        Say(calls=[order(n)], reasoning=f"Step {n}.") if n % 2 else Say("Yes.") for n in range(1, 7)
    ]
    async with orchestrator(model) as app:
        runs = [await app.run("Shipped?", user=user, session="s") for user in (ANN, READER, ANN)]
    assert [run.output for run in runs] == ["Yes."] * 3
    assert ["refund" in json.dumps(body) for body in provider.bodies] == [
        True,
        True,
        False,
        False,
        True,
        True,
    ]


async def test_bounded_history_is_accepted(model, provider):
    provider.script = [
        Say(calls=[order(n)], reasoning=f"Step {n}.") if n % 2 else Say("Yes.") for n in range(1, 7)
    ]
    async with orchestrator(model, max_history=5) as app:
        runs = [await app.run(f"Question {n}", user=ANN, session="s") for n in range(3)]
    assert [run.output for run in runs] == ["Yes."] * 3
    assert ["Question 0" in json.dumps(body) for body in provider.bodies] == [True] * 4 + [False] * 2


async def test_no_tools_means_no_tool_list_and_no_settings_about_it(adapter, api, provider):
    choice = {"type": "auto"} if api == "anthropic" else "auto"
    provider.script = [Say("One."), Say("Two.")]
    async with orchestrator(adapter(api, tool_choice=choice, extra_body={"min_p": 3})) as app:
        await app.run("Hello", user=ANN)
        await app.run("Hello")
    assert [("tools" in b, "tool_choice" in b, b["min_p"]) for b in provider.bodies] == [
        (True, True, 3),
        (False, False, 3),
    ]


async def test_the_output_schema_reaches_the_model(model, provider):
    class Verdict(BaseModel):
        days_late: int

    provider.script = [Say("Late."), Say('{"days_late": 2}')]
    async with orchestrator(model, output=Verdict) as app:
        run = await app.run("How late?", user=ANN)
    assert run.output == Verdict(days_late=2)
    assert "days_late" in json.dumps(provider.bodies[0])


async def test_a_call_in_a_reply_that_was_cut_off_is_not_run(model, provider):
    provider.script = [Say(calls=[("refund", '{"order_id": 7}')], stop="length"), Say("Sorry.")]
    async with orchestrator(model) as app:
        run = await app.run("Refund it.", user=ANN)
    assert (run.calls, [denial.reason for denial in run.denials]) == ([], ["truncated"])


async def test_passing_failures_are_retried_and_each_is_an_event(model, provider):
    provider.script = [fail(408), fail(409), fail(429, headers={"Retry-After-Ms": 5}), fail(529), Say("Hi.")]
    async with orchestrator(model) as app:
        run = await app.run("Hello", user=ANN)
    assert (run.output, len(provider.bodies)) == ("Hi.", 5)
    assert [event.seconds for event in events(run, "ModelPostponed")] == [0, 0, 0.005, 0]


async def test_a_refusal_an_overflow_and_a_bad_key_end_the_run_and_leave_the_session_usable(model, provider):
    provider.script = [
        Say("I won't.", stop="refusal"),
        Say(calls=[order(7)]),
        fail(400, "prompt is too long: 250000 tokens > 200000 maximum"),
        fail(401, f"Incorrect API key provided: {KEY[:10]}***"),
        Say("Hello."),
    ]
    async with orchestrator(model) as app:
        prompts = ["Forbidden", "Enormous", "Harmless", "Hi"]
        refused, overflowed, locked_out, last = [await app.run(p, user=ANN, session="s") for p in prompts]
    assert (refused.status, refused.reason) == ("failed", "refusal")
    assert "too long" in overflowed.error and "max_history" in overflowed.error
    assert "refused the API key" in locked_out.error and KEY[:10] not in repr(locked_out.events)
    assert last.output == "Hello."
    assert [prompt for prompt in prompts if prompt in json.dumps(provider.bodies[-1])] == ["Harmless", "Hi"]


@pytest.mark.parametrize("ending", ["silence", "reset", "error"])
async def test_a_stream_that_breaks_off_is_no_reply(adapter, api, provider, ending):
    provider.script = [Say("Refunding.", [("refund", '{"order_id": 7}')], ending=ending)]
    with pytest.raises(ModelError) as failure:
        await adapter(api, stream=True).reply(HELLO, None)
    assert failure.value.retryable
    assert failure.value.usage.input_tokens > 0 and failure.value.usage.output_tokens >= len("Refunding.") / 4


async def test_usage_is_estimated_when_the_server_reports_none(model, provider):
    provider.script = [Say("word " * 400, usage=False)]
    usage = (await model.reply(HELLO, None)).usage
    assert usage.input_tokens > 0 and 400 <= usage.output_tokens <= 600


async def test_a_last_reply_with_no_text_and_no_calls_is_asked_for_again_and_charged(model, provider):
    provider.script = [Say(" \n", reasoning="Hm."), Say("Hi.")]
    async with orchestrator(model) as app:
        run = await app.run("Hello", user=ANN)
    (failed,) = events(run, "ModelFailed")
    assert (run.output, run.usage.total_tokens) == ("Hi.", 36)
    assert "no text and no calls" in failed.error


async def test_think_tags_before_a_typed_answer_are_reasoning(model, provider):
    class Verdict(BaseModel):
        days_late: int

    provider.script = [Say('<think>Not {"days_late": 1}.</think>\n\n{"days_late": 2}')]
    async with orchestrator(model, output=Verdict) as app:
        run = await app.run("How late?", user=ANN)
    assert run.output == Verdict(days_late=2)
    assert events(run, "ModelReplied")[0].reply.reasoning == 'Not {"days_late": 1}.'


@pytest.mark.long
async def test_a_stream_that_is_given_up_on_is_charged_by_estimate(adapter, api, provider):
    model, provider.script = adapter(api, stream=True), [Say("Hi."), Say("word " * 400, ending="stall")]
    await model.reply(HELLO, None)  # the first request imports much of an SDK
    async with orchestrator(model, limits={"model_seconds": 1.5, "max_model_attempts": 1}) as app:
        run = await app.run("Hello", user=ANN)
    (failed,) = events(run, "ModelFailed")
    assert "Limits.model_seconds" in failed.error
    assert run.usage.input_tokens > 0 and 400 <= run.usage.output_tokens <= 600


@pytest.mark.parametrize(
    "say", [Say("字" * 400), Say(calls=[("refund", f'{{"order_id": 7, "x": "{"x" * 999}"}}')])]
)
async def test_an_oversized_reply_fails_at_once_and_runs_no_call(model, provider, say):
    provider.script = [say]
    async with orchestrator(model, limits={"max_reply_bytes": 1000}) as app:
        run = await app.run("Hello", user=ANN)
    (failed,) = events(run, "ModelFailed")
    assert (run.reason, run.calls, failed.retryable) == ("model_error", [], False)
    assert "Limits.max_reply_bytes" in run.error and failed.usage.total_tokens > 0


async def test_a_filtered_prompt_is_a_refusal_and_is_not_sent_again(model, provider):
    provider.script = [
        fail(400, "The prompt triggered our content policy.", code="content_filter"),
        Say("Hi."),
    ]
    async with orchestrator(model) as app:
        run, later = [await app.run(prompt, user=ANN, session="s") for prompt in ("Forbidden", "Hello")]
    assert later.output == "Hi." and "Forbidden" not in json.dumps(provider.bodies[1])
    assert (run.status, run.reason) == ("failed", "refusal")
    assert "triggered our content policy" in repr(run.events)


async def test_an_argument_with_a_name_that_is_not_ascii_reaches_its_tool(adapter, api, stream, provider):
    @tool(permission="orders:read")
    async def attendance(工号: int, day: str) -> str:
        return f"{工号} on {day}"

    def call_by_the_names_shown(body):
        (name,) = re.findall(r'"required": \["(.*?)", "day"\]', json.dumps(body["tools"]))
        return Say(calls=[("attendance", f'{{"{name}": 7, "day": "Monday"}}')], reasoning="Look.")

    provider.script = [call_by_the_names_shown, Say("Done.")]
    model = adapter(api, None if "anthropic" in api else "gemini-small", stream=stream)
    async with orchestrator(model, tools=[attendance]) as app:
        run = await app.run("Was 7 in?", user=ANN)
    assert [(call.arguments, call.result) for call in run.calls] == [
        ({"工号": 7, "day": "Monday"}, "7 on Monday")
    ]
    assert "工号" in str(provider.bodies[0]["tools"]) and "Look." in str(provider.bodies[1])
