"""The filesystem server, the git server, and the schemas of GitHub's."""

import json
import subprocess

import pytest

from counterfoil.agents import Related
from counterfoil.agents.mcp import StdioServer
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Principal, Scope
from examples.files import app as example
from tests.mcp.support import ANN, attempt, obey, orchestrator, take
from tests.models.programs import installed

pytestmark = [pytest.mark.anyio, pytest.mark.long]

RELATIONS = """
model
  schema 1.1
type user
type repo
  relations
    define writer: [user]
    define reader: [user] or writer
"""


async def test_the_files_example_denies_and_logs_every_escape(tmp_path, capsys):
    root = tmp_path.resolve()
    run = await example.main(root, [installed("filesystem", "node_modules/.bin/mcp-server-filesystem")])
    assert [(call.agent, call.code) for call in run.calls] == [
        ("reader", None),
        ("reader", 400),
        ("writer", None),
    ]
    assert [(denial.agent, denial.tool, denial.code) for denial in run.denials] == [
        ("reader", "read_text_file", 403),
        ("reader", "read_text_file", 403),
        ("reader", "write_file", 400),
        ("writer", "write_file", 403),
        ("writer", "read_text_file", 400),
    ]
    written = [(root / path).read_text() for path in ("notes/march.txt", "reports/march.md")]
    assert [run.calls[0].result, *written] == ["12 meters were replaced."] * 3
    assert "Confidential" not in repr(run.events)
    assert "Replay is identical" in capsys.readouterr().out


async def test_the_git_server_works_on_one_repository_only(tmp_path):
    def git(repo, *arguments):
        identity = ["-c", "user.name=ann", "-c", "user.email=ann@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", "-C", repo, *identity, *arguments], text=True)

    server = installed("git", "bin/mcp-server-git")
    ours, theirs = str(tmp_path / "ours"), str(tmp_path / "theirs")
    for repo in (ours, theirs):
        git(tmp_path, "init", "--quiet", repo)
        git(repo, "commit", "--allow-empty", "--message", "Begin")
    tools = [take("git_log", read_only=True), take("git_create_branch")]
    scope = Scope(arguments={"repo_path": OneOf([ours])})
    async with orchestrator(StdioServer([server], tools=tools)) as app:
        _, log = await attempt(app, "git_log", ANN, scope, repo_path=ours, max_count="1")
        for repo in (ours, theirs):
            run, _ = await attempt(app, "git_create_branch", ANN, scope, repo_path=repo, branch_name="fix")
    assert "Begin" in log["result"]
    assert [denial.reason for denial in run.denials] == ["constraint"]
    assert ["fix" in git(repo, "branch") for repo in (ours, theirs)] == [True, False]


async def test_a_reader_of_one_github_repository_sees_only_read_tools_and_no_other_repository(
    folder, shared_data
):
    schemas = json.loads((shared_data / "github-mcp" / "tools.json").read_text())
    folder.lists(*schemas)
    taken, readable = [], set()
    for schema in schemas:
        # The test's own policy: an application would review these hints before it relied on them.
        name, reads = schema["name"], schema["annotations"].get("readOnlyHint", False)
        if {"owner", "repo"} <= set(schema["inputSchema"].get("required", ())):
            need = Related("reader" if reads else "writer", "repo:{owner}/{repo}")
            taken.append(take(name, requires=need, read_only=reads))
            readable |= {name} if reads else set()
        else:
            taken.append(take(name, permission="github:account"))
    model, admin = ScriptedModel(obey), Principal("user:bob", permissions={"use", "github:account"})
    async with orchestrator(folder.server(*taken), model=model, relation_model=RELATIONS) as app:
        await app.relations.write(
            [("user:ann", "reader", "repo:acme/web"), ("user:bob", "writer", "repo:acme/web")]
        )
        await attempt(app, "get_me", admin)
        assert len(model.requests[-1].tools) == 117

        run, seen = await attempt(app, "list_branches", owner="acme", repo="web", perPage="5")
        assert json.loads(seen["result"]) == {"owner": "acme", "repo": "web", "perPage": 5}
        assert {tool.name for tool in model.requests[-1].tools} == readable
        assert "get_file_contents" in readable and "delete_file" not in readable

        for owner, repo in [("acme", "payroll"), ("other", "web"), ("acme", "web/../payroll"), ("acme", "*")]:
            run, seen = await attempt(app, "list_branches", owner=owner, repo=repo)
            assert (seen["code"], run.denials[0].reason) == (403, "relation")
        assert (await app.replay(run.id)).identical
        _, seen = await attempt(app, "create_branch", owner="acme", repo="web", branch="mine")
        assert seen["code"] == 400
    assert [params["name"] for params in folder.got("tools/call")] == ["get_me", "list_branches"]
