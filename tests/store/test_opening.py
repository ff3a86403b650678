"""Locations, creation, migration and refusal."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.ext.asyncio import create_async_engine
from sqlmodel import SQLModel

from counterfoil.store import Store, StoreError, schema, tables
from tests.store.helpers import bodies, put, shared, sql

pytestmark = pytest.mark.anyio


@shared
async def test_the_migrations_make_exactly_the_sqlmodel_tables(store, location):
    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE, "compare_type": True}
        found = compare_metadata(MigrationContext.configure(connection, opts=options), tables.Table.metadata)
        inspector = sqlalchemy.inspect(connection)
        return found + [  # which Alembic doesn't compare
            name
            for name, table in tables.Table.metadata.tables.items()
            if inspector.get_pk_constraint(name)["constrained_columns"] != table.primary_key.columns.keys()
        ]

    if store.path:
        engine = sqlalchemy.create_engine(f"sqlite:///{location}", poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:
            assert differences(connection) == []
    else:
        import asyncpg

        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=lambda: asyncpg.connect(location),
            poolclass=sqlalchemy.NullPool,
        )
        async with engine.connect() as connection:
            found = await connection.run_sync(differences)  # the feed's, which are no revision
            assert sorted(each[-1].name for each in found) == ["counterfoil_events_by_ordinal", "ordinal"]


def test_the_code_knows_every_revision_and_column():
    scripts = ScriptDirectory(Path(schema.__file__).with_name("migrations")).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == schema.REVISIONS
    for name, columns in schema.COLUMNS.items():
        assert columns.split(", ") == tables.Table.metadata.tables[name].columns.keys()


def test_our_tables_stay_out_of_the_hosts_metadata():
    assert "counterfoil_events" in tables.Table.metadata.tables
    assert not [name for name in SQLModel.metadata.tables if name.startswith("counterfoil")]


async def test_nothing_is_created_unless_that_is_allowed(location, tmp_path):
    for options in {"create": False}, {"read_only": True}, {"create": False}:
        with pytest.raises(StoreError, match="There is no store at"):
            await Store(location, **options).open()
    assert list(tmp_path.iterdir()) == []


@shared
async def test_a_newer_format_is_refused(location):
    async with Store(location):
        pass
    await sql(location, "UPDATE counterfoil_version SET version_num = '9999'")
    for read_only in False, True:
        with pytest.raises(StoreError, match=r"newer version.*Upgrade"):
            await Store(location, read_only=read_only).open()


async def test_every_spelling_of_a_path_finds_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "水 #1 100%.db"
    async with Store(name) as store:
        await store.append(put("a", b"1"))
    for spelling in (
        tmp_path / name,
        f"~/{name}",
        f"sqlite:///{name}",
        f"sqlite+aiosqlite:///{tmp_path}/{name}",
    ):
        async with Store(spelling, create=False) as store:
            assert (store.path, await bodies(store, "a")) == (tmp_path / name, [b"1"])


async def test_stores_in_memory_are_separate():
    async with Store(":memory:") as one, Store("sqlite:///:memory:") as two:
        await one.append(put("a", b"1"))
        assert (one.path, two.path, await bodies(two, "a")) == (None, None, [])
        assert one.id != two.id


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@127.0.0.1:5/runs",
        "postgres://ann:hunter2@127.0.0.1:5/runs?sslmode=require",
        "postgresql+asyncpg://ann@127.0.0.1:5/runs?password=hunter2",
    ],
)
def test_a_location_is_shown_without_its_password(url):
    assert repr(Store(url)) == "Store('postgresql://ann@127.0.0.1:5/runs')"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "mysql://ann:hunter2@127.0.0.1/runs",
        "sqlite://hunter2",
        "postgresql:/ann:hunter2@127.0.0.1/runs",
        "host=127.0.0.1 password=hunter2",
        *(f"postgresql://ann:hunter2{sign}hunter2@127.0.0.1/runs" for sign in "@/?#"),
        "postgresql://127.0.0.1/runs?password=x@hunter2",
    ],
)
def test_a_malformed_location_is_refused_without_being_quoted(text):
    with pytest.raises(StoreError, match=r"Give a file path|Percent-encode") as caught:
        Store(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_postgres_without_its_extra_names_the_extra():
    code = (
        "import asyncio, sys; sys.modules['asyncpg'] = None; from counterfoil.store import Store;"
        "asyncio.run(Store('postgresql://127.0.0.1:5/runs').open())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith('pip install ".[postgres]"')


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_new_stores_are_made_from_what_alembic_renders(dialect):
    assert (schema.MIGRATIONS / f"{dialect}.sql").read_text().split() == schema.render(dialect).split()
