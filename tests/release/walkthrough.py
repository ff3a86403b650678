"""Follows a page of the manual as a reader would: saves its files, runs its commands and compares the output.

A `py` or `fga` block whose first line is a comment with a path is a file. In a `console` block, `...` stands
for any text, times may differ, and a command that ends in `&` is a server on port 8000.
"""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from doctest import ELLIPSIS, NORMALIZE_WHITESPACE, OutputChecker
from pathlib import Path

from tests.servers import free_port

BLOCK = re.compile(r"^```(py|fga|console)\b[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ|\d+\.\d+s")
RUN_ID = re.compile(r"\b[0-9a-f]{16,32}\b")
FINDING = re.compile(r"[1-9]\d* (would flip|failed)")
"""A command that prints this exits with 1, and any other with 0."""


def save_files(page, folder):
    for kind, block in BLOCK.findall(page.read_text()):
        if kind != "console":
            save(block, folder)


def save(block, folder):
    path = folder / re.match(r"# (\S+)\n", block)[1]
    path.parent.mkdir(exist_ok=True)
    path.write_text(block)


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.run_ids = {}
        """The ids that this reader's runs got, by those on the page."""
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def follow(self, page):
        """Returns how many commands were run."""
        count = 0
        for kind, block in BLOCK.findall(page.read_text()):
            if kind != "console":
                save(block, self.folder)
                continue
            for command, expected in COMMAND.findall(block):
                self.check(command, expected)
                count += 1
        return count

    def check(self, command, expected):
        done = self.run(command)
        for on_page, real in zip(RUN_ID.findall(expected), RUN_ID.findall(done.stdout), strict=False):
            self.run_ids.setdefault(on_page, real)
        wanted, printed = TIME.sub("TIME", self.own(expected)), TIME.sub("TIME", done.stdout)
        report = f"$ {command}\n{done.stdout}"
        assert OutputChecker().check_output(wanted, printed, ELLIPSIS | NORMALIZE_WHITESPACE), report
        assert done.returncode == bool(FINDING.search(expected)), report

    def own(self, text):
        text = RUN_ID.sub(lambda found: self.run_ids.get(found[0], found[0]), text)
        return re.sub(r"(127\.0\.0\.1:|--port )8000", rf"\g<1>{self.port}", text)

    def run(self, command):
        command = self.own(command)
        options = {"shell": True, "cwd": self.folder, "env": self.environment, "text": True}
        if not command.endswith("&"):
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        server = self.enter_context(subprocess.Popen(f"exec {command[:-1]}", **options))
        self.callback(server.terminate)
        while server.poll() is None and not self.is_listening():
            time.sleep(0.05)
        return subprocess.CompletedProcess(command, server.poll() or 0, "")

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
