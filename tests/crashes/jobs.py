"""What a child process can be asked to do. Each job returns JSON data."""

import asyncio
import ctypes
import io
import logging
import os
import resource
import signal
from contextlib import contextmanager, redirect_stdout

from typer.main import get_command

from counterfoil.orchestrator import cli
from counterfoil.store import StoreError
from tests.crashes.payroll import ANN, PAYER, Points, application
from tests.world import reaches

COMMAND = get_command(cli.app)
logging.getLogger("counterfoil").addHandler(logging.NullHandler())


@contextmanager
def held(folder):
    """In the test: wait until a child has reached its "hold" point, and keep it there."""
    with (folder / "latch").open("w"):
        yield


def _points(folder, at, then):
    def fill_disk():
        """No file can grow past the WAL's present size, which leaves room in the tools' own small files."""
        size = (folder / "log" / "runs.db-wal").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    actions = {
        "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
        "hold": (folder / "latch").read_text,
        "fill the disk": fill_disk,
    }
    return Points(folder, at, actions[then])


def _summary(run):
    def invoices(calls):
        return sorted(call.arguments["invoice"] for call in calls if call.tool == "pay")

    return {
        "status": run.status,
        "paid": invoices(call for call in run.calls if call.code is None and call.result),
        "unknown": invoices(run.unknown),
        "denials": [denial.reason for denial in run.denials],
    }


async def _pay(app):
    if not await app.relations.check(*PAYER):
        await app.relations.write([PAYER])
    return await app.run("Pay the invoices.", user=ANN, session="payday", run_id="payroll")


def run(folder, at=None, then="die", timeout=30):
    points = _points(folder, at, then)

    async def main():
        async with application(points, timeout) as app:
            return _summary(await _pay(app))

    try:
        return {**asyncio.run(main()), "points": points.counts}
    except KeyboardInterrupt:
        return {"error": "KeyboardInterrupt"}
    except StoreError as error:
        return {"error": _told(error)}


def _told(error):
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def outlive_a_full_disk(folder, at):
    """The same orchestrator carries on, once there is room again."""

    async def main():
        async with application(_points(folder, at, "fill the disk")) as app:
            try:
                await _pay(app)
            except StoreError:
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
                return _summary(await app.resume("payroll"))
        raise AssertionError("the disk never filled")

    return asyncio.run(main())


def submit_and_outlive_a_full_disk(folder, at):
    """Nobody resumes the run, or even waits for it."""

    async def main():
        stopped, on_error = asyncio.Event(), logging.Handler(logging.ERROR)
        on_error.emit = lambda record: stopped.set()
        logging.getLogger("counterfoil").addHandler(on_error)
        async with application(_points(folder, at, "fill the disk")) as app, asyncio.timeout(20):
            await app.relations.write([PAYER])
            await app.submit("Pay the invoices.", user=ANN, session="payday", run_id="payroll")
            await stopped.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            return _summary(await reaches(app, "payroll", "completed"))

    return asyncio.run(main())


def recover(folder, at=None):
    """Recover, repeat the request as its client would, and audit the result."""

    async def main():
        async with application(_points(folder, at, "die")) as app:
            recovered = [run.id for run in await app.recover()]
            run = await _pay(app)
            return {**_summary(run), "recovered": recovered, "replays": (await app.replay(run.id)).identical}

    return {**asyncio.run(main()), "verify": verify(folder)}


def verify(folder):
    """The exit code of `counterfoil verify`."""
    with redirect_stdout(io.StringIO()):
        try:
            COMMAND(["verify", "--db", str(folder / "log" / "runs.db")])
        except SystemExit as exit:
            return exit.code


def resume(folder, unprivileged=False):
    if unprivileged and os.geteuid() == 0:  # root would write to a read-only file
        header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, no_capabilities) == 0

    async def main():
        async with application(Points(folder)) as app:
            recovered = [run.id for run in await app.recover()]
            return {**_summary(await app.resume("payroll")), "recovered": recovered}

    try:
        return asyncio.run(main())
    except StoreError as error:
        return {"error": _told(error)}


def withdraw(folder):
    async def main():
        async with application(Points(folder)) as app:
            return await app.relations.delete([PAYER])

    return asyncio.run(main())


def chat(folder, names):
    async def main():
        async with application(Points(folder)) as app:
            runs = [app.run(name, user=ANN, session="chat", agent="chat", run_id=name) for name in names]
            return [run.output for run in await asyncio.gather(*runs)]

    return asyncio.run(main())
