"""What is particular to the Responses API, and when a name leads to it."""

import pytest

from counterfoil.agents import DefinitionError, ModelError
from counterfoil.agents.models import OpenAIModel, OpenAIResponsesModel, resolve
from tests.models.provider import Provider, Raw, Refused, Say, fail
from tests.models.support import ANN, HELLO, orchestrator, order

pytestmark = pytest.mark.anyio


def kinds(body):
    return [item["type"] for item in body["input"]]


def message(text, **more):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
        **more,
    }


@pytest.mark.parametrize(
    ("base_url", "expected"),
    [
        (None, OpenAIResponsesModel),
        ("https://eu.api.openai.com/v1", OpenAIResponsesModel),
        ("http://127.0.0.1:11434/v1", OpenAIModel),
        ("https://api.openai.com.example/v1", OpenAIModel),
    ],
)
async def test_a_name_means_responses_at_openai_and_chat_completions_elsewhere(
    monkeypatch, base_url, expected
):
    """An adapter makes no client until it is asked, so nothing connects."""
    monkeypatch.delenv("OPENAI_BASE_URL")
    if base_url:
        monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    assert type(resolve("openai:small")) is expected


async def test_a_model_that_calls_tools_only_through_responses_is_pointed_there(adapter, provider):
    provider.script = [fail(400, "To use function tools, use /v1/responses.")]
    with pytest.raises(ModelError, match="OpenAIResponsesModel"):
        await adapter("openai").reply(HELLO, None)


async def test_encrypted_reasoning_goes_back_in_its_place_after_a_restart(
    adapter, provider, stream, tmp_path
):
    provider.script = [Say("Looking.", [order(7)], "a"), Say("Yes.", reasoning="b"), Say("Bye.")]
    for _ in range(2):
        async with orchestrator(adapter("responses", stream=stream), tmp_path / "runs.db") as app:
            await app.run("Shipped?", user=ANN, session="s")
    body = provider.bodies[2]
    first_run = ["reasoning", "message", "function_call", "function_call_output", "reasoning", "message"]
    assert kinds(body) == ["message", *first_run, "message"]
    with pytest.raises(Refused, match="required reasoning item"):  # so the provider would have noticed
        provider.apis["/v1/responses"].check(body | {"input": body["input"][2:]})


async def test_reasoning_that_came_without_its_content_is_not_referred_to(adapter, provider):
    provider.script = [Say("Looking.", [order(7)], "a"), Say("Yes.")]
    async with orchestrator(adapter("responses", "gpt-4.1")) as app:
        assert (await app.run("Shipped?", user=ANN)).output == "Yes."
    assert kinds(provider.bodies[1]) == ["message", "message", "function_call", "function_call_output"]


async def test_another_server_is_not_sent_reasoning_that_it_cannot_decrypt(adapter, provider, tmp_path):
    with Provider() as other:
        provider.script, other.script = [Say("Yes.", reasoning="a")], [Say("Bye.")]
        for server in (provider, other):
            model = adapter("responses", base_url=server.base_url("responses"))
            async with orchestrator(model, tmp_path / "runs.db") as app:
                await app.run("Shipped?", user=ANN, session="s")
        other.shutdown()
    assert kinds(other.bodies[0]) == ["message"] * 3


async def test_remarks_before_a_final_answer_are_no_part_of_it(adapter, provider):
    output = [message("Let me see.", phase="commentary"), message("[1]", phase="final_answer")]
    provider.script = [Raw(200, {"status": "completed", "output": output})]
    reply = await adapter("responses").reply(HELLO, None)
    assert (reply.text, reply.reasoning) == ("[1]", "Let me see.")


async def test_a_last_event_without_the_items_is_filled_from_the_stream(adapter, provider):
    item = {"type": "response.output_item.done", "item": message("Hi.")}
    provider.script = [Raw(200, [item, {"type": "response.completed", "response": {"output": []}}])]
    assert (await adapter("responses", stream=True).reply(HELLO, None)).text == "Hi."


@pytest.mark.parametrize(
    ("ending", "retryable"),
    [
        ({"status": "failed", "error": {"code": "server_error", "message": "Sorry."}}, True),
        ({"status": "failed", "error": {"code": "invalid_image", "message": "Sorry."}}, False),
        ({"status": "incomplete", "incomplete_details": {"reason": "reasoning_deadline_exceeded"}}, True),
        ({"status": "cancelled"}, True),
    ],
)
async def test_a_response_that_did_not_complete_is_a_failure_with_its_usage(
    adapter, provider, stream, ending, retryable
):
    response = {"output": [message("Half")], "usage": {"input_tokens": 11, "output_tokens": 700}, **ending}
    provider.script = [Raw(200, [{"type": "response.failed", "response": response}] if stream else response)]
    with pytest.raises(ModelError) as failure:
        await adapter("responses", stream=stream).reply(HELLO, None)
    assert (failure.value.retryable, failure.value.usage.total_tokens) == (retryable, 711)


async def test_an_error_event_is_that_error(adapter, provider):
    provider.script = [Raw(200, [{"type": "error", "code": "context_length_exceeded", "message": "No."}])]
    with pytest.raises(ModelError) as failure:
        await adapter("responses", stream=True).reply(HELLO, None)
    assert failure.value.too_long


@pytest.mark.parametrize("name", ["store", "previous_response_id", "conversation", "instructions", "prompt"])
async def test_settings_that_would_keep_state_at_the_provider_are_refused(adapter, name):
    with pytest.raises(DefinitionError, match=name):
        adapter("responses", **{name: "x"})
