"""Servers as an agent's `tools` list them. Each orchestrator makes its own connection."""

import logging
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from counterfoil.agents.access import seconds
from counterfoil.agents.errors import DefinitionError, defining
from counterfoil.agents.extras import require
from counterfoil.agents.mcp.tools import AbsentTool, MCPTool, RemoteTool, UserToken
from counterfoil.agents.tools import Tool, ToolSource

if TYPE_CHECKING:
    from counterfoil.agents.mcp.connections import Connection

Path = str | os.PathLike[str]

logger = logging.getLogger("counterfoil.mcp")


class _Server(ToolSource):
    def __init__(
        self,
        label: str,
        tools: Iterable[MCPTool],
        prefix: str,
        connect_timeout: float | timedelta,
        connected: bool,
        optional: bool,
    ) -> None:
        self._connected, self._optional = connected, optional
        self._label, self._tools, self._prefix = label, tuple(tools), prefix
        self._seconds = seconds(connect_timeout, "connect_timeout")
        if not self._tools or not all(isinstance(tool, MCPTool) for tool in self._tools):
            raise DefinitionError(
                "tools= lists the tools to take, as in [MCPTool('search', permission=..., returns=str)]"
            )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._label}>"

    @abstractmethod
    def _connection(self) -> "Connection": ...

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[Tool]]:
        if not self._connected:
            yield self._absent()
            return
        require("mcp", "mcp")
        require("jsonschema", "mcp")
        require("regress", "mcp")
        connection = self._connection()
        try:
            with defining(f"MCP server {self._label!r}"):
                tools = await self._pin(connection)
            yield tools
        finally:
            await connection.close()

    def _absent(self) -> list[Tool]:
        return [AbsentTool(declared, self._prefix) for declared in self._tools]

    async def _pin(self, connection: "Connection") -> list[Tool]:
        listed, failure = await connection.start()
        if listed is None and self._optional:
            logger.warning("The server %r is left out until the next start: %s.", self._label, failure)
            return self._absent()
        if listed is None:
            raise DefinitionError(
                f"its tools could not be listed ({failure}). Start it, or declare it optional=True"
            )
        tools: list[Tool] = []
        for declared in self._tools:
            found = [tool for tool in listed if tool.name == declared.tool]
            if not found:
                names = ", ".join(sorted(repr(tool.name) for tool in listed)) or "none"
                raise DefinitionError(f"it has no tool {declared.tool!r}. Its tools are: {names}")
            if any(other != found[0] for other in found):
                raise DefinitionError(
                    f"it lists two different tools as {declared.tool!r}. Leave that one out"
                )
            tools.append(RemoteTool(declared, found[0], self._prefix, connection.send))
        return tools


class StdioServer(_Server):
    """A program that the orchestrator starts, and that all users' calls share.

    It inherits only a few harmless environment variables, to which `env` adds.
    """

    def __init__(
        self,
        command: Sequence[Path],
        *,
        tools: Iterable[MCPTool],
        prefix: str = "",
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        connect_timeout: float | timedelta = 30,
        connected: bool = True,
        optional: bool = False,
    ) -> None:
        if isinstance(command, str | os.PathLike) or not command:
            raise DefinitionError("Give the command as a list, such as ['mcp-server-git', '-r', folder]")
        self._command = [os.fspath(part) for part in command]
        self._env, self._cwd = dict(env or {}), cwd and os.fspath(cwd)
        label = self._command[0]  # an argument may be a secret
        super().__init__(label, tools, prefix, connect_timeout, connected, optional)

    def _connection(self) -> "Connection":
        from counterfoil.agents.mcp.connections import Stdio

        program, *arguments = self._command
        return Stdio(self._seconds, command=program, args=arguments, env=self._env, cwd=self._cwd)


class HttpServer(_Server):
    """A server on streamable HTTP. Each call carries its own token for `audience`.

    `headers` go with every request, except that the token replaces their `Authorization`. For a server
    that takes only a credential of its own, give that in `headers`, and `audience=None`. For one
    that takes a token of each user, give `audience=None` and `token`, an `async (ctx)` that returns it.
    """

    def __init__(
        self,
        url: str,
        *,
        audience: str | None,
        tools: Iterable[MCPTool],
        prefix: str = "",
        headers: Mapping[str, str] | None = None,
        token: UserToken | None = None,
        connect_timeout: float | timedelta = 30,
        connected: bool = True,
        optional: bool = False,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise DefinitionError("Give the server's whole address, such as 'https://tools.example.com/mcp'")
        if "@" in parts.netloc:  # it would be sent in place of the call's token
            raise DefinitionError("Take the user and password out of the address, and give them in headers=")
        if audience is not None and (not isinstance(audience, str) or not audience.strip()):
            raise DefinitionError("audience= takes the name that the server checks tokens for, or None")
        if token is not None and not callable(token):
            raise DefinitionError("token= takes an `async def token(ctx)`. Give a fixed one in headers=")
        if token is not None and audience is not None:
            raise DefinitionError("A call carries one token. With token=, give audience=None")
        self._url, self._audience, self._headers = url, audience, dict(headers or {})
        self._token = token
        label = parts.netloc  # a path or a query may be a secret
        super().__init__(label, tools, prefix, connect_timeout, connected, optional)

    def _connection(self) -> "Connection":
        from counterfoil.agents.mcp.connections import Http

        return Http(self._seconds, self._url, self._audience, self._headers, self._token)
