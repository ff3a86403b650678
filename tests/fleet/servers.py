"""Temporal's dev server and `counterfoil worker` processes, for the tests and the benchmark."""

import asyncio
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

from counterfoil.orchestrator import Orchestrator

CHECKOUT = Path(__file__).parents[2]
COUNTERFOIL = [sys.executable, "-m", "counterfoil.orchestrator.cli"]


def temporal_program():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which(f"{cache}/counterfoil-tests/temporal/bin/temporal") or shutil.which("temporal")


@contextmanager
def temporary_temporal(port=None):
    """The address of a dev server that keeps its data in memory. Skips the test where there can't be one."""
    testing = pytest.importorskip("temporalio.testing", reason='needs temporalio: pip install ".[temporal]"')
    if (program := temporal_program()) is None:
        pytest.skip("needs Temporal's command line (.ci/install-servers, or `temporal` on the PATH)")
    start = testing.WorkflowEnvironment.start_local(
        ip="127.0.0.1",
        port=port,
        dev_server_existing_path=program,
        dev_server_log_level="never",
        dev_server_startup_timeout=timedelta(seconds=60),
    )
    with ThreadPoolExecutor(1) as thread:  # the caller may or may not be on an event loop
        with mock.patch.dict(os.environ, TEMPORAL_VERSION_CHECK_DISABLED="true"):
            server = thread.submit(asyncio.run, start).result()
        try:
            yield server.client.service_client.config.target_host
        finally:
            thread.submit(asyncio.run, server.shutdown()).result()


@asynccontextmanager
async def working(app: Orchestrator, **options):
    """A worker for an open orchestrator, in this process. It stops as an embedded one does: at once."""
    from counterfoil.orchestrator.runtime.temporal.worker import Worker

    worker, ready = Worker(app._owner, **{"drain_seconds": 0, **options}), asyncio.Event()
    running = asyncio.create_task(worker.run(ready.set))
    running.add_done_callback(lambda _: ready.set())
    try:
        await ready.wait()
        yield worker
    finally:
        worker.stop()
        await running


class Process:
    """A `counterfoil worker`. What it prints is in `lines`."""

    def __init__(self, process):
        self.pid, self.signal, self.lines = process.pid, process.send_signal, []
        self._process, self._printed = process, asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self._process.stdout:
            self.lines.append(line.decode())
            self._printed.set()
        self._printed.set()

    async def says(self, text):
        while not any(text in line for line in self.lines):
            assert not self._reading.done(), f"It ended without saying {text!r}:\n{''.join(self.lines)}"
            self._printed.clear()
            await self._printed.wait()
        return self

    async def exit_code(self):
        await self._reading
        return await self._process.wait()


@asynccontextmanager
async def worker_processes(app, environment):
    """Gives a function that starts one. All are killed on the way out."""
    started = []

    async def start(*options, app=app):
        process = await asyncio.create_subprocess_exec(
            *[*COUNTERFOIL, "worker", app, *options],
            cwd=CHECKOUT,
            env={**os.environ, **environment},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        started.append((process, Process(process)))
        return started[-1][1]

    try:
        yield start
    finally:
        for process, worker in started:
            if process.returncode is None:
                os.kill(process.pid, signal.SIGKILL)
            await worker.exit_code()


async def until(condition):
    """Another process gives no event to wait on, so this asks again and again."""
    while not (found := await condition()):
        await asyncio.sleep(0.02)
    return found
