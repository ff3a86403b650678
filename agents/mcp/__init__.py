"""Tools from MCP servers, behind the same gate as any other. Needs the `mcp` extra."""

from counterfoil.agents.mcp.servers import HttpServer, StdioServer
from counterfoil.agents.mcp.tools import MCPTool

__all__ = ["HttpServer", "MCPTool", "StdioServer"]
