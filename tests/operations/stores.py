"""For tests that run on both databases."""

import pytest

from counterfoil.credentials import Keys
from counterfoil.orchestrator import Orchestrator
from tests.world import MODEL


@pytest.fixture(params=["sqlite", "postgres"])
async def location(request, tmp_path, database_server):
    return await database_server.new_schema() if database_server else str(tmp_path / "runs.db")


@pytest.fixture
def database_server(request):
    return request.getfixturevalue("postgres") if "postgres" in request.node.callspec.id else None


@pytest.fixture
def connect(location, tmp_path):
    """Each orchestrator that it makes shares only the database and the keys with the others."""
    Keys.load(tmp_path / "runs.db.keys", True)

    def connect(*agents, **options):
        options = {"relation_model": MODEL, **options} if agents else options
        return Orchestrator(*agents, store=location, keys=tmp_path / "runs.db.keys", **options)

    return connect
