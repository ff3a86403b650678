"""Follows docs/tutorial.md as a reader would: saves its files, runs its commands and compares the output."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

from tests.incidents.support import cli

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def timeless(text):
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ|\d+\.\d+s", "TIME", text)


def run(program, *arguments):
    if program == "counterfoil":
        return cli(*arguments, exits=int("--all" in arguments)).stdout
    if program == "pytest":
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-m", "pytest", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    {"python": runpy.run_path, "cp": shutil.copy}[program](*arguments)
    return ""


def test_the_tutorial_goes_as_it_says(db, monkeypatch, request):
    monkeypatch.syspath_prepend(db.parent)
    request.addfinalizer(lambda: sys.modules.pop("hr", None))
    commands = 0
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```$", TUTORIAL.read_text("utf-8"), re.M | re.S):
        if kind != "console":
            Path(block.split()[1]).write_text(block, "utf-8")
            continue
        for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            printed, commands = run(*shlex.split(command)), commands + 1
            assert OutputChecker().check_output(timeless(expected), timeless(printed), ELLIPSIS), printed
    assert commands == 11
