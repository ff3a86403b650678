import pytest

from counterfoil.orchestrator import Orchestrator
from tests.chat.support import Shop, chatting
from tests.examples.serving import assert_all_replay


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def app(shop):
    async with Orchestrator(shop.agent) as app:
        yield app
        await assert_all_replay(app)


@pytest.fixture
async def ann(app):
    async with chatting(app) as client:
        yield client
