"""Servers that the tests and benchmarks start for themselves, on loopback."""

import asyncio
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "correct-horse-battery"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def postgres_programs():
    """The folder that holds initdb and postgres, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


def as_a_plain_user(folder):
    """Options for `subprocess`. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": folder, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    """A cluster in a temporary folder. Its URLs hold `PASSWORD`, which it really asks for."""

    def __init__(self, programs, folder, durable):
        self.port = free_port()
        self._programs, self._folder, self._durable = programs, folder, durable
        self._numbers = itertools.count(1)
        self._process = None
        self._as = as_a_plain_user(folder)
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        options = "-D data -U counterfoil --pwfile password -A password -E UTF8 --locale C --no-sync"
        subprocess.run(
            [programs / "initdb", *options.split()], check=True, stdout=subprocess.DEVNULL, **self._as
        )

    def offer_tls(self, certificate, key):
        """From the next start."""
        data = self._folder / "data"
        for name, content in ("server.crt", certificate), ("server.key", key):
            (data / name).write_bytes(content)
            (data / name).chmod(0o600)
            os.chown(data / name, data.stat().st_uid, data.stat().st_gid)
        with (data / "postgresql.conf").open("a") as settings:
            settings.write("ssl = on\n")

    def url(self, database="postgres"):
        return f"postgresql://counterfoil:{PASSWORD}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test{next(self._numbers)}"
        command = [self._programs / "psql", "-Xq", "-c", f"CREATE DATABASE {name}", self.url()]
        subprocess.run(command, check=True)
        return self.url(name)

    async def new_schema(self):
        """A URL that leads to an empty schema: as good as a database to a store, and much quicker."""
        name = f"test{next(self._numbers)}"
        await self.sql(self.url(), f"CREATE SCHEMA {name}")
        return f"{self.url()}&search_path={name}"

    @staticmethod
    async def sql(url, query, *arguments):
        import asyncpg

        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(query, *arguments)]
        finally:
            await connection.close()

    def start(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={self._durable}"
        with (self._folder / "log").open("ab") as log:
            command = [self._programs / "postgres", *options.split()]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        status, deadline = self._folder / "data" / "postmaster.pid", time.monotonic() + 60
        while not (status.exists() and "\nready" in status.read_text()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{(self._folder / 'log').read_text()}")
            time.sleep(0.01)

    def stop(self):
        """Abruptly, as in a crash: the next start replays the WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    async def restart(self):
        await asyncio.to_thread(self.stop)
        await asyncio.to_thread(self.start)


@contextmanager
def temporary_postgres(*, durable=False, tls=None):
    """A running `Postgres`, for a fixture to yield. Skips the test where there can't be one.

    Without `durable`, commits survive the server's crash but not the machine's. `tls` is a certificate and
    its key, as PEM.
    """
    pytest.importorskip("asyncpg", reason='needs asyncpg: pip install ".[postgres]"')
    if (programs := postgres_programs()) is None:
        pytest.skip("needs PostgreSQL's initdb and postgres (Debian: apt-get install postgresql)")
    with tempfile.TemporaryDirectory(prefix="counterfoil-postgres-") as folder:
        server = Postgres(programs, Path(folder), durable)
        if tls:
            server.offer_tls(*tls)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@contextmanager
def temporary_pgbouncer(server, **settings):
    """A PgBouncer in front of `server`, with default settings but for those given. Yields its port."""
    if (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")) is None:
        pytest.skip("needs PgBouncer (Debian: apt-get install pgbouncer)")
    port = free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    settings |= {"auth_type": "scram-sha-256", "auth_file": "users"}
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory(prefix="counterfoil-pgbouncer-") as name:
        folder = Path(name)
        for file, text in ("pgbouncer.ini", "\n".join(lines)), ("users", f'"counterfoil" "{PASSWORD}"'):
            (folder / file).write_text(text + "\n")
            (folder / file).chmod(0o644)
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen([program, "pgbouncer.ini"], stderr=log, **as_a_plain_user(folder))
        try:
            deadline = time.monotonic() + 60
            while "process up" not in (folder / "log").read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"PgBouncer did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.01)
            yield port
        finally:
            process.kill()
            process.wait()
