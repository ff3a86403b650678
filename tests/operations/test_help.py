import re
import subprocess
import sys
import tomllib

import pytest
from typer.main import get_command

from counterfoil.orchestrator.cli import app
from tests.operations.support import ROOT, cli

pytestmark = pytest.mark.anyio


def flags_by_command(group, words=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from flags_by_command(command, f"{name} ")
        else:
            spellings = (flag for param in command.params for flag in (*param.opts, *param.secondary_opts))
            yield words + name, {flag for flag in spellings if flag.startswith("--")}


def test_the_reference_has_exactly_the_commands_and_their_flags():
    commands, _, meanings = (ROOT / "docs/commands.md").read_text().partition("## Flags")
    rows = re.findall(r"^\| `([a-z]+(?: [a-z]+)?)[^`]*` \|[^|]*\|([^|]*)\|$", commands, re.MULTILINE)
    real = dict(flags_by_command(get_command(app)))
    assert {name: set(re.findall(r"--[a-z-]+", flags)) for name, flags in rows} == real
    explained = " ".join(row.split(" | ")[0] for row in meanings.splitlines())
    assert set(re.findall(r"`(--[a-z-]+)", explained)) == set().union(*real.values())


@pytest.mark.parametrize("group", [[], ["keys"], ["relations"]])
async def test_each_commands_summary_fits_its_line(group):
    lines = (await cli(*group, "--help")).out.partition("Commands:\n")[2].splitlines()
    assert len(lines) > 3
    assert [line for line in lines if not re.fullmatch(r"  [a-z]+ +[A-Z].*[^.]\.", line)] == []


async def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (await cli("--version")).out == f"{project['version']}\n"


def test_help_loads_only_typer_and_the_declarations():
    code = (
        "import sys, typer; before = set(sys.modules); from counterfoil.orchestrator.cli import app;"
        "app(['--help'], standalone_mode=False); print(*set(sys.modules) - before, file=sys.stderr)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    allowed = r"typer.*|counterfoil(\.orchestrator(\.(cli.*|errors|operations(\.words)?))?)?"
    others = [name for name in loaded.split() if name.partition(".")[0] not in sys.stdlib_module_names]
    assert [name for name in others if not re.fullmatch(allowed, name)] == []
