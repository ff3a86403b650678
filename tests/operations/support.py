"""An application on a file, and the command line as an operator uses it."""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from typer.testing import CliRunner

from counterfoil.agents import call
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.cli import app as command_line
from tests.world import MODEL, Office, scripted

ROOT = Path(__file__).parents[2]
APP = "tests.operations.support:current"
"""The name under which a command finds the application that a test last gave to `install`."""
current = None


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def install(app):
    global current
    current = app
    return APP


async def cli(*words, input=None):
    """In a thread, with an event loop and a connection of its own."""
    words, env = [*map(str, words)], {"COLUMNS": "80", "COUNTERFOIL_DB": None, "COUNTERFOIL_KEYS": None}
    result = await asyncio.to_thread(
        CliRunner().invoke, command_line, words, input, env, catch_exceptions=False
    )
    return Result(result.exit_code, result.stdout, result.stderr)


async def process(*words):
    """In a real second process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("COUNTERFOIL_")}
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "counterfoil.orchestrator.cli", *map(str, words)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        cwd=ROOT,
        env=env,
    )
    out, err = await child.communicate()
    return Result(child.returncode, out.decode(), err.decode())


def obey(request):
    """A prompt is text to repeat, or a list of calls as JSON."""
    last = request.messages[-1]
    if last.role == "user" and last.content.startswith("["):
        return [call(name, **arguments) for name, arguments in json.loads(last.content)]
    return f"Done, after {len(request.messages)} messages."


READS = '[["get_water_order", {"order_id": 7}], ["get_water_order", {"order_id": 9}]]'
REFUND = '[["refund", {"order_id": 7, "amount": 500}]]'


def utility(store=":memory:", office=None, **options):
    clerk = scripted("clerk", obey, tools=(office or Office()).tools)
    return Orchestrator(clerk, store=store, relation_model=MODEL, **options)


def sql(db, query, *parameters):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def stream_id(db, name):
    return sql(db, "SELECT id FROM counterfoil_streams WHERE name = ?", name)[0][0]


def names(db, prefix):
    return [name for (name,) in sql(db, "SELECT name FROM counterfoil_streams") if name.startswith(prefix)]


TABLES = {
    "counterfoil_events": "stream",
    "counterfoil_event_labels": "stream",
    "counterfoil_stream_labels": "stream",
    "counterfoil_streams": "id",
}


def delete(db, name):
    id = stream_id(db, name)
    for table, column in TABLES.items():
        sql(db, f"DELETE FROM {table} WHERE {column} = ?", id)


def saved(db, name):
    """A function that puts one stream back as it is now, seal and all, as from a backup."""
    id = stream_id(db, name)
    rows = {
        table: sql(db, f"SELECT * FROM {table} WHERE {column} = ?", id) for table, column in TABLES.items()
    }

    def restore():
        delete(db, name)
        for table, found in rows.items():
            for row in found:
                sql(db, f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    return restore


async def findings(db, *options):
    result = await cli("verify", "--db", db, "--json", *options)
    found = [(item["stream"], item["seq"], item["problem"]) for item in result.json["findings"]]
    assert result.code == (1 if found else 0)
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
