from contextlib import asynccontextmanager

import pytest

from counterfoil.orchestrator import Orchestrator
from tests.world import ANNS_ORDERS, MODEL, Clock, Office


@pytest.fixture
def office():
    return Office()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def serve(db, clock):
    """Opens an orchestrator on the test's database. On the way out, every run in it must replay."""

    @asynccontextmanager
    async def serve(*agents, replays=True, **options):
        options = {"store": db, "relation_model": MODEL, "clock": clock, **options}
        fresh = not db.exists()
        async with Orchestrator(*agents, **options) as app:
            if fresh:
                await app.relations.write(ANNS_ORDERS)
            yield app
            for run in await app.runs(limit=1000) if replays else ():
                assert (await app.replay(run.id)).divergences == []

    return serve
