from importlib.util import find_spec

import pytest

from counterfoil.store import Store
from tests.servers import temporary_postgres


@pytest.fixture(scope="session")
def postgres():
    with temporary_postgres() as server:
        yield server


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    """Many tests take locks on a server that has only just started."""
    if find_spec("asyncpg"):
        monkeypatch.setattr("counterfoil.store.postgres_locks.GRACE_SECONDS", 0.6)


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
