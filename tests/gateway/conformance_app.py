"""What `counterfoil serve` serves to the conformance suite."""

import sys

from counterfoil.agents import Agent, File, tool
from counterfoil.agents.mcp import MCPTool, StdioServer
from counterfoil.orchestrator import Orchestrator
from tests.gateway import upstream

IMAGE, NOTE = File(b"an image", "image/png"), File(b"A note.", "text/plain")


@tool(public=True, read_only=True)
def test_image_content() -> File:
    """Gives an image."""
    return IMAGE


@tool(public=True, read_only=True)
def test_audio_content() -> File:
    """Gives a sound."""
    return File(b"a sound", "audio/wav")


@tool(public=True, read_only=True)
def test_embedded_resource() -> File:
    """Gives a file of another kind."""
    return NOTE


@tool(public=True, read_only=True)
def test_multiple_content_types() -> list[File]:
    """Gives two files."""
    return [IMAGE, NOTE]


def app():
    names = ["json_schema_2020_12_tool", *(name for name in vars(upstream) if name.startswith("test_"))]
    tools = [MCPTool(name, public=True, returns=str, read_only=True) for name in names]
    server = StdioServer([sys.executable, upstream.__file__], tools=tools, connect_timeout=120)
    own = [test_image_content, test_audio_content, test_embedded_resource, test_multiple_content_types]
    return Orchestrator(Agent("gateway", tools=[server, *own]))
