"""The installed command serves a tool over MCP, and then shows that call in the console."""

import asyncio
import subprocess
import sys
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from mcp import Client, StdioServerParameters

COMMAND = str(Path(sys.executable).with_name("counterfoil"))
APPLICATION = """
from counterfoil.agents import Agent, tool
from counterfoil.orchestrator import Orchestrator

@tool(permission="order:read", read_only=True)
def get_order(order_id: int) -> str:
    return "shipped"

app = Orchestrator(Agent("clerk", tools=[get_order]), store="served.db")
"""


async def call_the_tool():
    arguments = ["serve", "shop:app", "--stdio", "--as", "user:ann", "--permission", "order:read"]
    async with Client(StdioServerParameters(command=COMMAND, args=arguments)) as client:
        result = await client.call_tool("get_order", {"order_id": 7})
    assert "shipped" in result.content[0].text, result


def find_it_in_the_console():
    browser = build_opener(HTTPCookieProcessor, ProxyHandler({}))
    with subprocess.Popen(
        [COMMAND, "console", "--db", "served.db"], stdout=subprocess.PIPE, text=True
    ) as console:
        try:
            link = next(line for line in console.stdout if line.startswith("http://")).strip()
            browser.open(link).close()
            for path, expected in ("calls", b"get_order"), ("assets/console.css", b"color"):
                with browser.open(urljoin(link, f"/console/{path}")) as page:
                    assert expected in page.read(), path
        finally:
            console.terminate()


Path("shop.py").write_text(APPLICATION)
asyncio.run(call_the_tool())
find_it_in_the_console()
print("The MCP server and the console work.")
