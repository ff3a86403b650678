import os

import pytest

from counterfoil.agents.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel, PydanticAIModel
from tests.models.provider import KEY, Provider

ADAPTERS = {"openai": OpenAIModel, "responses": OpenAIResponsesModel, "anthropic": AnthropicModel}
THROUGH_PYDANTIC_AI = [
    pytest.param(f"pydantic-{api}", marks=pytest.mark.long) for api in ("openai", "anthropic")
]


@pytest.fixture(scope="session")
def running_provider():
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture(autouse=True)
def provider(running_provider, monkeypatch, tmp_path):
    """Whatever a test does, an SDK finds no real key, and no address but this one."""
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for api in ("openai", "anthropic"):
        monkeypatch.setenv(f"{api.upper()}_BASE_URL", running_provider.base_url(api))
    running_provider.reset()
    yield running_provider
    assert not running_provider.refusals


@pytest.fixture(params=[*ADAPTERS, *THROUGH_PYDANTIC_AI])
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
async def pydantic_model(anyio_backend):
    """Makes Pydantic AI's own model for one of the APIs, on a client that is closed afterwards."""
    clients = []

    def make(api, name, base_url, api_key):
        if api.endswith("anthropic"):
            from anthropic import AsyncAnthropic
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            clients.append(AsyncAnthropic(base_url=base_url, api_key=api_key))
            source = AnthropicProvider(anthropic_client=clients[-1])
            return AnthropicModel(
                name, provider=source, settings={"max_tokens": 1000}
            )  # or it always streams
        from openai import AsyncOpenAI
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        clients.append(AsyncOpenAI(base_url=base_url, api_key=api_key or "none"))
        return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=clients[-1]))

    yield make
    for client in clients:
        await client.close()


@pytest.fixture
def adapter(provider, pydantic_model):
    def make(api, name=None, **options):
        name = name or ("claude-sonnet-5-6" if api == "pydantic-anthropic" else "small")
        options = {"base_url": provider.base_url(api), "api_key": KEY} | options
        if api.startswith("pydantic-"):
            inner = pydantic_model(api, name, options.pop("base_url"), options.pop("api_key"))
            return PydanticAIModel(inner, **options)
        return ADAPTERS[api](name, **options)

    return make


@pytest.fixture
def model(adapter, api, stream):
    return adapter(api, stream=stream)
