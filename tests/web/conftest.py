import pytest

from tests.web.support import Provider, listening


@pytest.fixture(scope="module")
async def _provider_server():
    provider = Provider()
    async with listening(provider.app):
        yield provider


@pytest.fixture
def provider(_provider_server):
    _provider_server.__init__()
    return _provider_server
