import os

import pytest

from counterfoil.agents.models import AnthropicModel, OpenAIModel
from tests.models.provider import KEY, Provider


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


@pytest.fixture(params=["openai", "anthropic"])
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def adapter(provider):
    def make(api, name="small", **options):
        options = {"base_url": provider.base_url(api), "api_key": KEY} | options
        return {"openai": OpenAIModel, "anthropic": AnthropicModel}[api](name, **options)

    return make


@pytest.fixture
def model(adapter, api, stream):
    return adapter(api, stream=stream)
