import pytest

from counterfoil.store import Store
from tests.servers import temporary_postgres


@pytest.fixture(scope="session")
def postgres():
    with temporary_postgres() as server:
        yield server


@pytest.fixture
def server(request, kind):
    return request.getfixturevalue("postgres") if kind == "postgres" else None


@pytest.fixture(params=["memory", "file", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
async def location(kind, server, tmp_path):
    if server:
        return await server.new_schema()
    return ":memory:" if kind == "memory" else str(tmp_path / "runs.db")


@pytest.fixture
async def store(location):
    async with Store(location) as store:
        yield store
