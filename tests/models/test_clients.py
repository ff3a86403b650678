"""Making an adapter, its keys and connections, and its errors."""

import asyncio
import gc
import subprocess
import sys
import time
from email.utils import formatdate

import pytest

from counterfoil.agents import DefinitionError, ModelError
from counterfoil.agents.models import AnthropicModel, OpenAIModel
from tests.models.provider import KEY, Raw, Say, fail
from tests.models.support import ANN, HELLO, orchestrator
from tests.servers import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["openai", "anthropic"])
def api(request):
    """One adapter for each SDK."""
    return request.param


async def failure_of(model):
    with pytest.raises(ModelError) as failure:
        await model.reply(HELLO, None)
    return failure.value


async def test_a_model_given_by_name_takes_its_key_and_address_from_the_environment(
    api, provider, monkeypatch
):
    monkeypatch.setenv(f"{api.upper()}_API_KEY", KEY)
    provider.script = [Say("Hi.")]
    async with orchestrator(f"{api}:qwen3:8b") as app:
        assert (await app.run("Hello", user=ANN)).output == "Hi."
    assert (provider.keys, provider.bodies[0]["model"]) == ([KEY], "qwen3:8b")


async def test_a_missing_key_or_sdk_is_named_with_its_fix(api, provider, monkeypatch):
    async with orchestrator(f"{api}:small") as app:
        assert f"{api.upper()}_API_KEY" in (await app.run("Hello", user=ANN)).error
    monkeypatch.setitem(sys.modules, api, None)
    async with orchestrator(f"{api}:small") as app:
        assert f'pip install ".[{api}]"' in (await app.run("Hello", user=ANN)).error
    assert not provider.bodies


async def test_another_address_gets_neither_the_environments_key_nor_a_cookie(
    adapter, api, provider, monkeypatch
):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    provider.script = [Say("One."), Say("Two.")]
    await adapter(api, api_key="first").reply(HELLO, None)
    await adapter(api, api_key=None).reply(HELLO, None)
    assert (provider.keys, provider.cookies) == (["first", "no-api-key"], [])


async def test_a_given_client_is_used_without_its_retries_and_left_open(api, provider):
    sdk = __import__(api)
    client_class = sdk.AsyncOpenAI if api == "openai" else sdk.AsyncAnthropic
    provider.script = [fail(500), Say("Hi.")]
    async with client_class(base_url=provider.base_url(api), api_key="mine", max_retries=5) as client:
        model = (OpenAIModel if api == "openai" else AnthropicModel)("small", client=client)
        assert (await failure_of(model)).retryable
        async with orchestrator(model) as app:
            assert (await app.run("Hello", user=ANN)).output == "Hi."
        assert not client.is_closed()
    assert provider.keys == ["mine", "mine"]


def test_one_adapter_serves_one_event_loop_after_another_and_leaves_no_socket_open(adapter, api, provider):
    model, provider.script = adapter(api), [Say("One."), Say("Two.")]
    assert [asyncio.run(model.reply(HELLO, None)).text for _ in range(2)] == ["One.", "Two."]
    del model
    gc.collect()  # an open socket would warn here


@pytest.mark.parametrize(
    ("answer", "retryable", "words"),
    [
        (fail(400, "bad temperature"), False, "answered 400: bad temperature"),
        (fail(400, "Too much.", code="context_length_exceeded"), False, "max_history"),
        (fail(403, f"{KEY} may not"), False, "[redacted] may not"),
        (fail(404, "no such model"), False, "no such model"),
        (fail(429, "Pay first.", code="insufficient_quota"), False, "Pay first."),
        (fail(500, headers={"X-Should-Retry": "false"}), False, "answered 500"),
        (Raw(502, "<h1>Bad gateway</h1>" * 999), True, "Bad gateway"),
        (Raw(200, "<h1>Welcome</h1>"), False, "check base_url"),
        (Raw(200, {"hello": "world"}), False, "check base_url"),
    ],
)
async def test_a_failure_is_one_attempt_with_a_short_clear_error(
    adapter, api, provider, answer, retryable, words
):
    provider.script = [answer]
    error = await failure_of(adapter(api))
    assert (error.retryable, len(provider.bodies)) == (retryable, 1)
    assert words in str(error) and len(str(error)) < 700 and KEY not in str(error)


async def test_retry_after_is_read_as_seconds_or_a_date(adapter, api, provider):
    waits = ["7", formatdate(time.time() + 600, usegmt=True), "soon", "-3"]
    provider.script = [fail(429, headers={"Retry-After": wait}) for wait in waits]
    found = [(await failure_of(adapter(api))).retry_after for _ in waits]
    assert found == [7, pytest.approx(600, abs=60), None, 0]


async def test_a_server_that_is_down_is_named_and_retried(adapter, api):
    address = f"127.0.0.1:{free_port()}"
    error = await failure_of(adapter(api, base_url=f"http://ann:hunter2@{address}"))
    assert error.retryable and address in str(error) and "hunter2" not in str(error)


async def test_a_key_that_is_no_valid_header_is_not_quoted(adapter, api, provider):
    provider.script = [fail(401)]
    assert KEY not in str(await failure_of(adapter(api, api_key=f"{KEY}\n")))


async def test_a_misspelt_setting_is_named(adapter, api):
    assert "temprature" in str(await failure_of(adapter(api, temprature=0)))


@pytest.mark.parametrize(
    "options",
    [{"tools": []}, {"extra_body": {"messages": []}}, {"name": " "}, {"client": object()}],
)
def test_options_that_would_get_around_the_request_are_refused(adapter, api, options):
    with pytest.raises(DefinitionError):
        adapter(api, **options)


def test_importing_the_adapters_imports_no_sdk():
    code = (
        "import sys, counterfoil.agents.models, counterfoil.agents.mcp\n"
        "sdks = {'openai', 'anthropic', 'pydantic_ai', 'mcp', 'jsonschema', 'httpx2'}\n"
        "print(sorted(sys.modules.keys() & sdks))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
