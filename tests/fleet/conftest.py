from contextlib import asynccontextmanager

import pytest

from counterfoil.orchestrator import Orchestrator, Temporal
from tests.fleet.servers import temporary_temporal, working
from tests.orchestrator.conftest import clock, db, office  # noqa: F401
from tests.servers import temporary_postgres
from tests.world import ANNS_ORDERS, MODEL


@pytest.fixture(scope="session")
def temporal():
    with temporary_temporal() as address:
        yield address


@pytest.fixture(scope="session")
def postgres():
    with temporary_postgres() as server:
        yield server


@pytest.fixture
def connect(temporal, db, clock):  # noqa: F811
    """Makes an orchestrator that has no worker yet. Each test's store has its own task queue."""

    def connect(*agents, **options):
        settings = Temporal(temporal, takeover_seconds=3)
        options = {"store": db, "relation_model": MODEL, "clock": clock, "temporal": settings, **options}
        return Orchestrator(*agents, **options)

    return connect


@pytest.fixture
def serve(connect, db):  # noqa: F811
    """As in tests/orchestrator, but every run goes through Temporal."""

    @asynccontextmanager
    async def serve(*agents, replays=True, **options):
        fresh = not db.exists()
        async with connect(*agents, **options) as app, connect(*agents, **options) as other, working(other):
            if fresh:
                await app.relations.write(ANNS_ORDERS)
            yield app
            for run in await app.runs(limit=1000) if replays else ():
                assert (await app.replay(run.id)).divergences == []

    return serve
