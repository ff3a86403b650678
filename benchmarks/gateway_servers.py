"""The servers that benchmarks/gateway.py starts. FastMCP's run in its own environment, so imports are local.

python gateway_servers.py upstream [PORT]
python gateway_servers.py plain_proxy|connected_proxy PORT
"""

import asyncio
import json
import os
import sys

RELATIONS = """
model
  schema 1.1
type user
type note
  relations
    define reader: [user]
"""


def upstream(port=None):
    from mcp.server import MCPServer

    server = MCPServer("notes", log_level="CRITICAL")

    @server.tool()
    async def read_note(id: int) -> str:
        """Read a note."""
        return f"Note {id}."

    if port:
        server.run("streamable-http", port=int(port))
    else:
        server.run()


def app():
    """For `counterfoil serve`. UPSTREAM is a URL or a command, as JSON."""
    from counterfoil.agents import Agent, Related
    from counterfoil.agents.mcp import HttpServer, MCPTool, StdioServer
    from counterfoil.orchestrator import Orchestrator

    reader, target = Related("reader", "note:{id}"), json.loads(os.environ["UPSTREAM"])
    tools = [MCPTool("read_note", permission="note:read", requires=reader, read_only=True, returns=str)]
    if isinstance(target, str):
        server = HttpServer(target, audience="notes", tools=tools)
    else:
        server = StdioServer(target, tools=tools)
    return Orchestrator(Agent("gateway", tools=[server]), store="runs.db", relation_model=RELATIONS)


def fastmcp_target():
    from fastmcp.client.transports import StdioTransport

    target = json.loads(os.environ["UPSTREAM"])
    return target if isinstance(target, str) else StdioTransport(target[0], target[1:])


async def serve_proxy(target, port):
    from fastmcp.server import create_proxy

    quiet = {"show_banner": False, "log_level": "CRITICAL", "uvicorn_config": {"access_log": False}}
    await create_proxy(target).run_async("http", port=int(port), **quiet)


def plain_proxy(port):
    asyncio.run(serve_proxy(fastmcp_target(), port))


def connected_proxy(port):
    """All callers share one upstream session. FastMCP allows that, and warns that it mixes their contexts."""
    from fastmcp import Client

    async def main():
        async with Client(fastmcp_target()) as client:
            await serve_proxy(client, port)

    asyncio.run(main())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
