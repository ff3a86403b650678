"""A real model, of 135 million parameters, behind llama.cpp's versions of the three APIs."""

import subprocess
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from counterfoil.agents import File, ModelError, call
from counterfoil.agents.testing import ScriptedModel
from tests.models.programs import installed
from tests.models.support import ANN, HELLO, events, get_order, orchestrator
from tests.servers import free_port

pytestmark = [pytest.mark.anyio, pytest.mark.long]

APIS = ["openai", "responses", "anthropic", "pydantic-openai"]


@pytest.fixture(scope="module")
def llama():
    port = free_port()
    command = [installed("llama", "bin/llama-server"), "-m", installed("model", "smol.gguf")]
    # The model's own template leaves tools out.
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")]
    command += ["--offline", "--no-webui", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "1024", "--parallel", "1", "--threads", "1", "--temp", "0", "--no-warmup"]
    log = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            for line in server.stdout:  # the few requests that follow don't fill the pipe
                log.append(line)
                if "is listening on" in line:
                    break
            else:
                pytest.fail("llama-server did not start:\n" + "".join(log[-20:]))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def real(llama, adapter, api):
    base_url = llama if api == "anthropic" else f"{llama}/v1"
    short = {"max_output_tokens" if api == "responses" else "max_tokens": 48}
    return lambda **options: adapter(api, base_url=base_url, api_key=None, **short, **options)


async def ask_after_an_example(model, store):
    """So small a model calls a tool only once it has seen that done."""
    example = ScriptedModel([call("get_order", order_id=3), "Order 3 has shipped."])
    async with orchestrator(example, store, [get_order]) as app:
        await app.run("Look up order 3.", user=ANN, session="s")
    async with orchestrator(model, store, [get_order]) as app:
        run = await app.run("Look up order 7.", user=ANN, session="s")
        assert (await app.replay(run.id)).identical
    return run


async def test_a_real_model_makes_a_call_in_a_run_that_replays(real, tmp_path):
    run = await ask_after_an_example(real(stream=True), tmp_path / "runs.db")
    assert run.calls and not events(run, "ModelFailed")
    assert all(call.result == f"Order {call.arguments['order_id']} has shipped." for call in run.calls)
    assert len(events(run, "ModelReplied")) > 1 and run.usage.input_tokens > 100


async def test_a_real_overflow_is_explained(real):
    with pytest.raises(ModelError, match="too long") as failure:
        await real().reply(HELLO.model_copy(update={"instructions": "word " * 2000}), None)
    assert failure.value.too_long and not failure.value.retryable


@pytest.mark.parametrize(
    ("api", "media_type"),
    [(api, "image/png") for api in APIS]
    # Its Messages API passes over a PDF without an error, as docs/files.md warns.
    + [(api, "application/pdf") for api in APIS if api != "anthropic"],
)
async def test_a_real_model_that_reads_only_text_refuses_a_file_and_the_session_goes_on(real, media_type):
    async with orchestrator(real(), tools=[]) as app:
        failed = await app.run(["What is this?", File(b"pixels", media_type)], user=ANN, session="s")
        after = await app.run("Hello", user=ANN, session="s")
    assert [event.file_refused for event in events(failed, "ModelFailed")] == [True], failed.error
    assert events(after, "ModelReplied") and not events(after, "ModelFailed")


async def test_structured_output_holds_a_real_model_to_the_schema(llama, adapter):
    class Mood(BaseModel):
        mood: Literal["glad", "sad"]

    model = adapter("openai", base_url=f"{llama}/v1", api_key=None, max_tokens=48)
    async with orchestrator(model, tools=[], output=Mood, limits={"max_corrections": 0}) as app:
        assert isinstance((await app.run("Write a poem about the sea.")).output, Mood)
