import shutil
import sys
from functools import cache

import pytest
import typer.main

from tests.operations.support import READS, utility
from tests.servers import temporary_postgres
from tests.world import ANN, ANNS_ORDERS

build_once = cache(typer.main.get_command)


@pytest.fixture(autouse=True)
def command_line(monkeypatch):
    monkeypatch.setattr("typer.testing._get_command", build_once)  # or half of the time goes on this
    monkeypatch.setattr(sys, "path", [*sys.path])  # --app adds the working folder to it


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture(scope="session")
async def original(tmp_path_factory):
    db = tmp_path_factory.mktemp("original") / "runs.db"
    async with utility(db) as app:
        await app.relations.write(ANNS_ORDERS)
        await app.run(READS, user=ANN, run_id="solo")
        await app.run("Hello", user=ANN, session="chat", run_id="first")
        await app.run("Again", user=ANN, session="chat", run_id="second")
    return db


@pytest.fixture
def log(db, original):
    """Run `solo`, with one call allowed and one denied, and a session of the runs `first` and `second`."""
    shutil.copytree(original.parent, db.parent, dirs_exist_ok=True)
    return db


@pytest.fixture(scope="session")
def postgres():
    with temporary_postgres() as server:
        yield server
