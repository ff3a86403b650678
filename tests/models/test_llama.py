"""A real model, of 135 million parameters, behind llama.cpp's versions of both APIs."""

import subprocess
from pathlib import Path

import pytest

from counterfoil.agents import ModelError, call
from counterfoil.agents.testing import ScriptedModel
from tests.models.programs import installed
from tests.models.support import ANN, HELLO, events, get_order, orchestrator
from tests.servers import free_port

pytestmark = [pytest.mark.anyio, pytest.mark.long]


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


@pytest.fixture
def real(llama, adapter, api):
    return lambda **options: adapter(api, base_url=llama + "/v1" * (api == "openai"), api_key=None, **options)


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
    run = await ask_after_an_example(real(stream=True, max_tokens=48), tmp_path / "runs.db")
    assert run.calls and not events(run, "ModelFailed")
    assert all(call.result == f"Order {call.arguments['order_id']} has shipped." for call in run.calls)
    assert len(events(run, "ModelReplied")) > 1 and run.usage.input_tokens > 100


async def test_a_real_overflow_is_explained(real):
    with pytest.raises(ModelError, match="too long") as failure:
        await real().reply(HELLO.model_copy(update={"instructions": "word " * 2000}), None)
    assert not failure.value.retryable
