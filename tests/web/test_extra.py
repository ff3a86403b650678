"""The commands that need the `server` extra, where a part of it is missing."""

import sys

import pytest
from typer.testing import CliRunner

from counterfoil.orchestrator.cli import app as cli


@pytest.mark.parametrize("missing", ["mcp", "authlib", "jinja2", "ag_ui"])
@pytest.mark.parametrize("command", ["console", "serve shop:app --url http://127.0.0.1:1 --anonymous"])
def test_one_line_says_what_to_install(command, missing, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("counterfoil.orchestrator.web")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    result = CliRunner().invoke(cli, command.split())
    assert result.exit_code == 2
    assert missing in result.output and 'pip install ".[server]"' in " ".join(result.output.split())
