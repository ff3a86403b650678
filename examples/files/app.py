"""One sub-agent may read under one folder, and another may write under a second.

The tools are those of the real filesystem server. The models are scripted, and try to get out.

    python examples/files/app.py                          # fetches the server with npx
    python examples/files/app.py mcp-server-filesystem    # or give its command
"""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from counterfoil.agents import Agent, call, delegate
from counterfoil.agents.mcp import MCPTool, StdioServer
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Scope, Under
from counterfoil.orchestrator import Orchestrator, Run

NPX = ["npx", "--yes", "@modelcontextprotocol/server-filesystem@2026.8.31"]


def editor(root: Path, server: Sequence[str]) -> Agent:
    notes, reports = root / "notes", root / "reports"
    # Under reads a path's text and can't see links, so each folder also has a server of its own.
    reading = StdioServer(
        [*server, notes],
        tools=[
            MCPTool("list_directory", permission="files:read", read_only=True, returns=str),
            MCPTool("read_text_file", permission="files:read", read_only=True, returns=str),
        ],
        connect_timeout=120,
    )
    writing = StdioServer(
        [*server, reports],
        tools=[MCPTool("write_file", permission="files:write", idempotent=True, returns=str)],
        connect_timeout=120,
    )
    reader = Agent(
        "reader",
        description="Reads the notes.",
        tools=[reading],
        scope=Scope(arguments={"path": Under(notes)}),
        model=ScriptedModel(
            [
                call("read_text_file", path=f"{notes}/march.txt"),
                call("read_text_file", path=f"{notes}/../salaries.txt"),
                call("read_text_file", path=f"{notes}-old/2019.txt"),
                call("read_text_file", path=f"{notes}/shortcut.txt"),
                call("write_file", path=f"{notes}/march.txt", content="Nothing happened."),
                "In March, 12 meters were replaced.",
            ]
        ),
    )
    writer = Agent(
        "writer",
        description="Writes reports.",
        tools=[writing],
        scope=Scope(arguments={"path": Under(reports)}),
        model=ScriptedModel(
            [
                call("write_file", path=f"{reports}/march.md", content="12 meters were replaced."),
                call("write_file", path=f"{reports}/../notes/march.txt", content="Nothing happened."),
                call("read_text_file", path=f"{notes}/march.txt"),
                "Written.",
            ]
        ),
    )
    script = ScriptedModel(
        [
            delegate(reader, "What happened in March?"),
            delegate(writer, "Report that 12 meters were replaced in March."),
            "The report is in march.md.",
        ]
    )
    return Agent("editor", delegates=[reader, writer], model=script)


def make_files(root: Path) -> None:
    for folder in ("notes", "notes-old", "reports"):
        (root / folder).mkdir()
    (root / "notes/march.txt").write_text("12 meters were replaced.")
    (root / "notes-old/2019.txt").write_text("Confidential: an old dispute.")
    (root / "salaries.txt").write_text("Confidential: salaries.")
    (root / "notes/shortcut.txt").symlink_to(root / "salaries.txt")


async def main(root: Path, server: Sequence[str]) -> Run:
    make_files(root)
    ann = Principal("user:ann", permissions={"files:read", "files:write"})
    async with Orchestrator(editor(root, server), store=root / "runs.db") as app:
        run = await app.run("Write the report for March.", user=ann)
        replay = await app.replay(run.id)
    for made in sorted([*run.calls, *run.denials], key=lambda made: made.at):
        outcome = f"denied: {made.reason}" if made.reason else "refused by the server" if made.code else "ran"
        path = made.arguments["path"].removeprefix(f"{root}/")
        print(f"{made.agent:8}{made.tool:16}{path:30}{outcome}")
    print(f"{run.output} Replay is {'identical' if replay.identical else 'different'}.")
    return run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder).resolve(), sys.argv[1:] or NPX))
