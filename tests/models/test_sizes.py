"""`Limits.max_reply_bytes`: nothing past it is read, parsed or logged."""

import json

import anyio
import pytest

from counterfoil.agents import ModelReply, ToolCall, Usage
from counterfoil.agents.testing import ScriptedModel
from tests.models.provider import Endless, Say
from tests.models.support import ANN, events, orchestrator

pytestmark = pytest.mark.anyio

SMALL = {"max_reply_bytes": 1000}
TEXT = "x" * 500
DELTAS = {
    "openai": {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": TEXT}}]}}]},
    "responses": {"type": "response.function_call_arguments.delta", "delta": TEXT},
    "anthropic": {"type": "content_block_delta", "index": 0, "delta": {"partial_json": TEXT}},
}


@pytest.mark.long
@pytest.mark.parametrize("api", DELTAS)
@pytest.mark.parametrize("form", ["whole", "one event", "many events"])
async def test_an_adapter_hangs_up_on_a_reply_that_runs_past_the_limit(adapter, provider, api, form):
    event = f"event: content_block_delta\ndata: {json.dumps(DELTAS[api])}\n\n"
    answers = {
        "whole": Endless("application/json", '{"id": "', TEXT * 100),
        "one event": Endless("text/event-stream", 'data: {"id": "', TEXT * 100),
        "many events": Endless("text/event-stream", "", event * 10),
    }
    provider.script = [answers[form]]
    async with orchestrator(adapter(api, stream=form != "whole"), limits=SMALL) as app:
        run = await app.run("Hello", user=ANN)
    assert "1,000 bytes (Limits.max_reply_bytes)" in run.error
    assert events(run, "ModelFailed")[0].usage.output_tokens >= 250
    assert await anyio.to_thread.run_sync(provider.hung_up.wait, 30)


@pytest.mark.long
@pytest.mark.parametrize("api", DELTAS)
async def test_a_reply_that_just_fits_is_taken(adapter, provider, api, stream):
    provider.script = [Say("字" * 100_000)]
    limit = 300_000 if api != "responses" else 601_000  # its message is also kept, to be sent back
    async with orchestrator(adapter(api, stream=stream), limits={"max_reply_bytes": limit}) as app:
        assert (await app.run("Hello", user=ANN)).output == "字" * 100_000


@pytest.mark.parametrize(
    "parts",
    [
        {"text": "é" * 501},
        {"text": TEXT, "reasoning": TEXT + "x"},
        {"calls": (ToolCall(name="refund", arguments='{"order_id": 7}'),) * 100},
        {"text": "Hi.", "provider_data": {"signature": TEXT * 2}},
    ],
)
async def test_any_models_oversized_reply_is_refused_and_charged(parts):
    usage = Usage(input_tokens=3, output_tokens=300)
    async with orchestrator(ScriptedModel([ModelReply(**parts, usage=usage)]), limits=SMALL) as app:
        run = await app.run("Hello", user=ANN)
    assert (run.reason, run.calls, events(run, "ModelReplied")) == ("model_error", [], [])
    assert [event.usage for event in events(run, "ModelFailed")] == [usage]


async def test_a_model_of_ones_own_is_stopped_while_it_streams():
    class Babbler:
        pieces = 0

        async def reply(self, request, emit):
            while self.pieces < 1000:
                self.pieces += 1
                emit("text", "x" * 100)
            return ModelReply(text="Done.")

    model = Babbler()
    async with orchestrator(model, limits=SMALL) as app, app.stream("Hello", user=ANN) as updates:
        heard = "".join([update.text async for update in updates if update.type == "text"])
    assert (model.pieces, len(heard)) == (11, 1000)
