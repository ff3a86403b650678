import pytest

from tests.console.desk import Desk
from tests.world import Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def desk(clock):
    async with Desk(clock=clock).opened() as opened:
        yield opened
