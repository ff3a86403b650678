"""What the gateway serves, and to whom. It runs in the folder that start.py fills."""

from pathlib import Path

from counterfoil.agents import Agent, Related
from counterfoil.agents.mcp import MCPTool, StdioServer
from counterfoil.orchestrator import Orchestrator

HERE = Path(__file__).absolute().parent
FILESYSTEM_SERVER = HERE / "node_modules/.bin/mcp-server-filesystem"
GIT_SERVER = HERE / ".venv-git/bin/mcp-server-git"

RELATIONS = """
model
  schema 1.1
type user
type file
  relations
    define writer: [user]
    define reader: [user] or writer
type repo
  relations
    define writer: [user]
    define reader: [user] or writer
"""

# A permission comes from the token's scope, and opens a tool. A relation opens one file or repository.
file_tools = [
    MCPTool(
        "read_text_file",
        permission="files:read",
        requires=Related("reader", "file:{path}"),
        read_only=True,
        returns=str,
    ),
    MCPTool(
        "write_file",
        permission="files:write",
        requires=Related("writer", "file:{path}"),
        idempotent=True,
        returns=str,
    ),
]
git_tools = [
    MCPTool(
        "git_log",
        permission="git:read",
        requires=Related("reader", "repo:{repo_path}"),
        read_only=True,
        returns=str,
    ),
    MCPTool(
        "git_create_branch",
        permission="git:write",
        requires=Related("writer", "repo:{repo_path}"),
        returns=str,
    ),
]
files = StdioServer([FILESYSTEM_SERVER, "files"], tools=file_tools)
git = StdioServer([GIT_SERVER], cwd="repos", tools=git_tools)

app = Orchestrator(Agent("gateway", tools=[files, git]), store="runs.db", relation_model=RELATIONS)
