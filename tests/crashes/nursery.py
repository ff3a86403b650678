"""Real processes, cheaply: one helper does the imports and a first run, and then forks a child per job."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path


class Child:
    def __init__(self, nursery, pid, report):
        self._nursery, self.pid, self._report = nursery, pid, report

    def wait(self):
        """Its exit code: minus the signal's number, if one ended it."""
        code = self._nursery.ask(wait=self.pid)
        self._nursery.living.remove(self.pid)
        return code

    def result(self):
        code = self.wait()
        assert code == 0, self._report.read_text()
        return json.loads(self._report.read_text())


class Nursery:
    def __init__(self, reports):
        self._reports, self._count, self.living = reports, 0, []
        self._helper = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._helper.stdin, flush=True)
        return json.loads(self._helper.stdout.readline())

    def start(self, job, folder, **options):
        """Run a function of `jobs` in a new process."""
        self._count += 1
        report = self._reports / str(self._count)
        report.touch()
        pid = self.ask(job=job.__name__, folder=str(folder), options=options, report=str(report))
        self.living.append(pid)
        return Child(self, pid, report)

    def do(self, job, folder, **options):
        return self.start(job, folder, **options).result()

    def close(self):
        for pid in self.living:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._helper.communicate()


def _child(jobs, job, folder, options, report):
    code = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        text, code = json.dumps(getattr(jobs, job)(Path(folder), **options)), 0
    except BaseException:
        text = traceback.format_exc()
    try:
        Path(report).write_text(text)
    finally:
        os._exit(code)


def serve():
    from tests.crashes import jobs

    with tempfile.TemporaryDirectory() as folder:
        jobs.run(Path(folder))
        jobs.recover(Path(folder))
    for thread in threading.enumerate():  # a fork must not copy a lock that another thread holds
        if thread is not threading.current_thread():
            thread.join()
    gc.freeze()  # or each child's collector would copy all of this process's pages
    for line in sys.stdin:
        request = json.loads(line)
        if "wait" in request:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1])
        elif not (answer := os.fork()):
            _child(jobs, **request)
        print(answer, flush=True)


if __name__ == "__main__":
    serve()
