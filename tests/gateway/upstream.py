"""The tools that the conformance suite calls, on a server behind ours."""

from typing import Annotated

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        "phone": {"type": "string"},
        "email": {"type": "string"},
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


class Server(MCPServer):
    async def list_tools(self):
        contact = types.Tool(name="json_schema_2020_12_tool", description="A contact.", input_schema=CONTACT)
        return [*await super().list_tools(), contact]


server = Server("upstream", log_level="CRITICAL")


@server.tool()
def test_simple_text():
    """Gives text."""
    return "Some text."


@server.tool()
def test_error_handling():
    """Fails."""
    raise ToolError("It failed, as it always does.")


@server.tool()
def test_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    """Takes an argument that is also sent as a header."""
    return region


@server.tool()
async def test_tool_with_progress(ctx: Context):
    """Reports its progress."""
    for percent in (0, 50, 100):
        await ctx.report_progress(percent, 100)
    return "Done."


if __name__ == "__main__":
    server.run()
