"""The ways in over a network: an ASGI application that serves MCP, and what authenticates its callers."""
