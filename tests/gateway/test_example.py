"""examples/gateway, started as its README says, with real servers, a real provider and both real clients."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from counterfoil.orchestrator import Orchestrator
from tests.gateway.support import serving, with_node_22
from tests.models.programs import installed
from tests.servers import free_port

pytestmark = [pytest.mark.anyio, pytest.mark.long]

EXAMPLE = Path(__file__).parents[2] / "examples/gateway"
CLIENTS = {"python": [sys.executable, "client.py"], "typescript": ["node", "client.mjs"]}

BOB_IS_TOLD = [
    "bob sees git_log read_text_file",
    'read_text_file handbook.txt ok "The office opens at nine."',
    "read_text_file salaries.txt refused 403",
    "write_file handbook.txt refused 400",
    "git_log website ok",
    "git_log payroll ok",
    "git_create_branch website refused 400",
]
ANN_IS_TOLD = [
    "ann sees git_create_branch git_log read_text_file write_file",
    'read_text_file handbook.txt ok "The office opens at nine."',
    'read_text_file salaries.txt ok "The salaries are confidential."',
    "write_file handbook.txt ok",
    "git_log website ok",
    "git_log payroll refused 403",
    "git_create_branch website ok",
]


@pytest.fixture
def example(tmp_path):
    """A copy, in which start.py finds its packages installed."""
    copy = shutil.copytree(
        EXAMPLE, tmp_path / "gateway", ignore=shutil.ignore_patterns("data", "node_*", ".*")
    )
    (copy / "node_modules").symlink_to(installed("gateway", "node_modules"))
    (copy / ".venv-git").symlink_to(Path(installed("git", "bin/mcp-server-git")).parents[1])
    return copy


@pytest.mark.parametrize("client", CLIENTS)
async def test_two_users_see_different_tools_and_get_different_verdicts(example, client):
    port, provider_port, data = free_port(), free_port(), example / "data"
    options = {"cwd": example, "env": with_node_22()}

    def check(user, expected):
        command = [*CLIENTS[client], user, f"http://127.0.0.1:{port}/mcp"]
        lines = subprocess.check_output(command, text=True, **options).splitlines()
        assert lines[0] == expected[0]
        assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected
        return "\n".join(lines)

    def effects():
        branches = subprocess.check_output(["git", "-C", data / "repos/website", "branch"], text=True)
        return (data / "files/handbook.txt").read_text(), "new-hours" in branches

    start = [sys.executable, "start.py", "--port", str(port), "--provider-port", str(provider_port)]
    with serving(start, **options) as started:
        assert "Begin the payroll" in check("bob", BOB_IS_TOLD)
        assert effects() == ("The office opens at nine.", False)
        assert "Begin the website" in check("ann", ANN_IS_TOLD)
        assert effects() == ("The office opens at ten.", True)
    assert started.returncode == 0
    for freed in (port, provider_port):
        socket.create_server(("127.0.0.1", freed)).close()

    async with Orchestrator(store=data / "runs.db") as log:
        runs = [await log.get(found.id) for found in await log.runs()]
        assert all([(await log.replay(run.id)).identical for run in runs])
    denied = sorted((run.user.id, denial.tool) for run in runs for denial in run.denials)
    assert denied == [
        ("user:ann", "git_log"),
        ("user:bob", "git_create_branch"),
        ("user:bob", "read_text_file"),
        ("user:bob", "write_file"),
    ]
