import json
import sys
from pathlib import Path

from counterfoil.agents import Agent, ToolCall
from counterfoil.agents.mcp import MCPTool, StdioServer
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

ANN = Principal("user:ann", permissions={"use"})
OBEYING = {"do": {"type": "string"}, "code": {"type": "integer"}, "result": {"type": "object"}}


def listed(name, properties=OBEYING, **schema):
    schema = {"type": "object", "properties": properties, **schema}
    return {"name": name, "description": f"The server's {name}.", "inputSchema": schema}


def take(tool, **options):
    return MCPTool(tool, **{"permission": "use", "returns": str} | options)


class Folder:
    """The files through which a test steers and watches stdio_server.py."""

    def __init__(self, path):
        self.path = path
        self.lists(listed("read"), listed("write"))

    def lists(self, *tools):
        (self.path / "tools.json").write_text(json.dumps(tools))

    def server(self, *tools, **options):
        command = [sys.executable, "-S", Path(__file__).with_name("stdio_server.py"), self.path]
        return StdioServer(command, tools=tools or [take("read", read_only=True), take("write")], **options)

    def got(self, method):
        entries = map(json.loads, (self.path / "log.jsonl").read_text().splitlines())
        return [entry.get("params") for entry in entries if entry["method"] == method]


def obey(request):
    """Makes the calls that the prompt lists, and then answers with their results."""
    if request.messages[-1].role == "user":
        asked = json.loads(request.messages[-1].content)
        return [ToolCall(name=name, arguments=json.dumps(arguments)) for name, arguments in asked]
    return json.dumps([json.loads(message.content) for message in request.messages if message.role == "tool"])


def orchestrator(*servers, model=None, **options):
    return Orchestrator(Agent("agent", model=model or ScriptedModel(obey), tools=servers), **options)


async def attempt(app, tool, user=ANN, scope=None, /, **arguments):
    """The run of one call, and its result as the model read it."""
    run = await app.run(json.dumps([[tool, arguments]]), user=user, scope=scope)
    return run, json.loads(run.output)[0]
