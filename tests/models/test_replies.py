"""Replies and errors as servers that copy Chat Completions really send them."""

import json

import pytest

from counterfoil.agents import ModelError, Usage, call
from counterfoil.agents.testing import ScriptedModel
from tests.models.provider import Provider, Raw, Say, chunks, fail
from tests.models.support import ANN, HELLO, events, orchestrator, order

pytestmark = pytest.mark.anyio


def whole(message, finish="stop", **more):
    return Raw(200, {"choices": [{"message": message, "finish_reason": finish}], **more})


def part(name, arguments):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"index": 0, "id": "a", "function": function}]}


@pytest.fixture
def ask(adapter, provider):
    async def ask(answer, request=HELLO, emit=None):
        provider.script = [answer]
        is_stream = isinstance(answer, Raw) and answer.status == 200 and isinstance(answer.body, list)
        return await adapter("openai", stream=is_stream).reply(request, emit)

    return ask


@pytest.fixture
def failure(ask):
    async def failure(answer):
        with pytest.raises(ModelError) as raised:
            await ask(answer)
        return raised.value

    return failure


def done(stream):
    return Raw(200, [*stream.body, "[DONE]"])


async def test_a_whole_reply_with_no_finish_reason_is_read(ask):
    assert (await ask(whole({"content": "hi"}, None))).text == "hi"
    assert (await ask(done(chunks({"content": "hi"}, finish=None)))).text == "hi"
    assert (await ask(whole(part("f", "{}"), None))).calls[0].name == "f"


@pytest.mark.parametrize(
    "answer",
    [
        whole(part("refund", '{"order_id": 7'), None),
        done(chunks(part("refund", ""), finish=None)),
        chunks(part("refund", '{"order_id": 7}'), finish=None),
        chunks({"content": "data: [DONE]"}, finish=None),
        whole({"content": "Half a"}, "network_error"),
    ],
)
async def test_a_reply_that_really_broke_off_is_retried(failure, answer):
    error = await failure(answer)
    assert error.retryable and "broke off" in str(error) and error.usage.input_tokens > 0


async def test_content_may_be_a_list_of_parts(ask):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thinking, {"type": "text", "text": "h"}, {"type": "image_url"}, {"type": "text", "text": "i"}]
    for answer in (whole({"content": parts}), chunks({"content": parts[:2]}, {"content": "i"})):
        reply = await ask(answer)
        assert (reply.text, reply.reasoning) == ("hi", "Hm.")


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([("f", "{}"), ("g", "{}")], [("f", "{}"), ("g", "{}")]),
        (
            [("f", ""), (None, '{"n": 1}'), ("f", ""), (None, '{"n"'), (None, ": 2}")],
            [("f", '{"n": 1}'), ("f", '{"n": 2}')],
        ),
        ([("f", '{"n": "}'), ("f", '{"}'), ("f", "")], [("f", '{"n": "}{"}')]),
        ([("f", '{"n"'), (None, ": 1}"), ("f", '{"n": 1}')], [("f", '{"n": 1}')]),
        ([("f", "{}"), ("f", '{"n": 1}')], [("f", '{}{"n": 1}')]),
    ],
    ids=["two names", "two in pieces", "one in pieces", "one sent again", "a placeholder is no call"],
)
async def test_calls_with_one_index_and_one_id_are_told_apart_by_what_they_hold(ask, pieces, calls):
    reply = await ask(chunks(*(part(*piece) for piece in pieces)))
    assert [(made.name, made.arguments) for made in reply.calls] == calls


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("\n<think>a < b</think>\n\nYes </think>", "a < b", "Yes </think>"),
        ("Write <think> first.", "", "Write <think> first."),
        ("<thin", "", "<thin"),
    ],
)
async def test_a_listener_hears_think_tags_as_reasoning_however_they_are_cut(
    ask, size, written, reasoning, text
):
    heard = {"reasoning": "", "text": ""}
    pieces = ({"content": written[start : start + size]} for start in range(0, len(written), size))
    reply = await ask(chunks(*pieces), emit=lambda kind, piece: heard.update({kind: heard[kind] + piece}))
    assert (reply.reasoning, reply.text) == (heard["reasoning"], heard["text"]) == (reasoning, text)


async def test_a_closing_think_tag_alone_counts_only_before_a_typed_answer(ask):
    typed = HELLO.model_copy(update={"output_schema": {"type": "array"}})
    assert (await ask(Say("Hm.</think>[1]"), typed)).text == "[1]"
    assert (await ask(Say('["</think>"]'), typed)).text == '["</think>"]'
    assert (await ask(Say("End it with </think>."))).text == "End it with </think>."


async def test_think_tags_go_back_between_calls(adapter, provider):
    provider.script = [Say("<think>Look.</think>", [order(7)]), Say("Shipped.")]
    async with orchestrator(adapter("openai")) as app:
        await app.run("Order 7?", user=ANN)
    assert provider.bodies[1]["messages"][2]["content"] == "<think>Look.</think>"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (whole({"content": None}, "MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        (chunks({"role": "assistant"}, finish="OTHER"), "OTHER"),
        (Raw(200, {"choices": [{"finish_reason": "stop"}]}), "no message"),
        (Raw(200, {"choices": []}), "no message"),
        (whole({"content": ""}, "tool_calls"), "no text and no calls"),
        (whole({"content": "<think>And so"}), "no text and no calls"),
    ],
)
async def test_a_reply_without_content_never_completes_a_run(adapter, provider, answer, cause):
    provider.script = [answer, answer]
    model = adapter("openai", stream=isinstance(answer.body, list))
    async with orchestrator(model, limits={"max_model_attempts": 2}) as app:
        run = await app.run("Hello", user=ANN)
    assert (run.status, len(provider.bodies)) == ("failed", 2) and cause in run.error


async def test_a_script_may_answer_with_nothing():
    async with orchestrator(ScriptedModel([""])) as app:
        run = await app.run("Hello", user=ANN)
    assert (run.status, run.output) == ("completed", "")


async def test_a_providers_own_finish_reasons_are_understood(ask):
    reasons = ["eos", "MAX_TOKENS", "model_length", "SAFETY"]
    stops = [(await ask(whole({"content": "So"}, reason))).stop for reason in reasons]
    assert stops == ["done", "length", "length", "refusal"]


@pytest.mark.parametrize(
    ("code", "retryable"), [(502, True), (429, True), (402, False), (400, False), ("model_not_found", False)]
)
async def test_an_error_with_the_status_200_is_that_error(failure, code, retryable):
    error = {"code": code, "message": "Upstream said no"}
    in_choice = {"choices": [{"message": {"content": "Half"}, "finish_reason": "error", "error": error}]}
    for body in ({"error": error}, [{"error": error}], in_choice, [in_choice]):
        raised = await failure(Raw(200, body))
        assert raised.retryable == retryable and "Upstream said no" in str(raised)


async def test_tokens_that_only_the_total_shows_are_charged_as_reasoning(adapter, provider):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 900}
    provider.script = [whole({"content": "hi"}, usage=usage)]
    async with orchestrator(adapter("openai")) as app:
        run = await app.run("Hello", user=ANN)
    assert run.usage.total_tokens == 900
    reply = events(run, "ModelReplied")[0].reply
    assert reply.usage == Usage(input_tokens=10, output_tokens=890, reasoning_tokens=885)


@pytest.mark.parametrize(
    ("message", "retryable"),
    [
        ("Check your plan. See https://help.aliyun.com/zh/model-studio/error-code#token-limit", True),
        ("Allocated quota exceeded, please increase your quota limit.", True),
        ("Free allocated quota exceeded.", False),
        ("Check your plan. See https://platform.openai.com/docs/guides/error-codes", False),
    ],
)
async def test_a_quota_for_each_minute_is_retried_and_an_empty_account_is_not(failure, message, retryable):
    assert (await failure(fail(429, message, code="insufficient_quota"))).retryable == retryable


async def test_a_wait_that_is_asked_for_in_the_body_is_kept(failure):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "26.5s"}]
    gemini = {"error": {"code": 429, "message": "Slow down.", "details": details}}
    gateway = {"error": {"code": 429, "message": "Slow down.", "metadata": {"raw": json.dumps(gemini)}}}
    for body in ([gemini], gateway):
        error = await failure(Raw(429, body, {"Retry-After": "1"}))
        assert (error.retryable, error.retry_after) == (True, 26.5) and str(error).endswith("Slow down.")


@pytest.mark.parametrize(
    "message",
    [
        "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
        "Input is too long for requested model.",
        "This model's maximum prompt length is 131072 but the request contains 200000 tokens.",
    ],
)
async def test_each_providers_words_for_a_request_that_is_too_long_are_known(failure, message):
    assert (await failure(fail(400, message))).too_long


async def test_reasoning_details_go_back_as_whole_blocks(adapter, provider, stream):
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    encrypted = {"type": "reasoning.encrypted", "index": 0, "data": "c2VjcmV0", "id": "a"}
    blocks = [text | {"text": "Look it up.", "signature": "signed"}, encrypted]
    pieces = [text | {"text": "Look "}, text | {"text": "it up."}, text | {"signature": "signed"}, encrypted]
    first = whole({"reasoning_details": blocks, **part(*order(7))})
    if stream:
        first = chunks(*({"reasoning_details": [piece]} for piece in pieces), part(*order(7)))
    provider.script = [first, Say("Shipped.")]
    provider.apis["/v1/chat/completions"].reasoned["small"] = {}  # so it takes fields about reasoning
    async with orchestrator(adapter("openai", stream=stream)) as app:
        assert (await app.run("Order 7?", user=ANN)).output == "Shipped."
    assert provider.bodies[1]["messages"][2]["reasoning_details"] == blocks


async def test_a_session_that_began_elsewhere_goes_on_where_ids_must_be_nine_characters(
    adapter, provider, tmp_path
):
    with Provider() as gateway:  # a model of the same name, with ids of another form
        gateway.script = [Say(calls=[order(8)]), Say("Yes.")]
        provider.script = [Say("Both have shipped.")]
        models = [
            ScriptedModel([[call("get_order", order_id=7)] * 2, "Yes."]),
            adapter("openai", "mistral-small", base_url=gateway.base_url("openai")),
            adapter("openai", "mistral-small"),
        ]
        gateway.apis["/v1/chat/completions"].check = lambda body: None
        for model in models:
            async with orchestrator(model, tmp_path / "runs.db") as app:
                run = await app.run("Shipped?", user=ANN, session="s")
        gateway.shutdown()
    assert run.output == "Both have shipped."
    assert [message["role"] for message in provider.bodies[0]["messages"]].count("tool") == 3
