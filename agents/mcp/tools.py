"""One of a server's tools: how it is declared, and what of its answer reaches the model."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from counterfoil.agents.access import Approval, Related, Requires, each
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import NotConnected, ToolError, defining
from counterfoil.agents.leniency import EXACT_BELOW
from counterfoil.agents.mcp.content import data_of, size_of, text_of
from counterfoil.agents.problems import bad_arguments, problems
from counterfoil.agents.results import UNLIMITED, Result, ResultLimits
from counterfoil.agents.specs import template_fields
from counterfoil.agents.targets import Known
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.agents.tools import Interface, Tool
from counterfoil.agents.values import Unfit, plain

if TYPE_CHECKING:
    from mcp import types

MAX_ERROR_CHARACTERS = 2_000

Send = Callable[["RemoteTool", dict[str, Any], ToolContext], Awaitable["types.CallToolResult"]]
UserToken = Callable[[ToolContext], Awaitable[str]]


@dataclass(frozen=True)
class MCPTool:
    """Takes the tool that a server calls `tool`. The options that it shares with `@tool` mean the same."""

    tool: str
    _: KW_ONLY
    returns: Any
    """`str` for all of the server's text, or a type that declares which fields the model may see.

    Images come through only with `File` in it, as in `list[str | File]`.
    """
    permission: str | None = None
    requires: Requires = None
    public: bool = False
    name: str | None = None
    description: str | None = None
    """In place of the server's own."""
    read_only: bool = False
    idempotent: bool = False
    approval: Approval | None = None
    timeout: float | timedelta | None = None
    show_errors: bool = True
    """Whether the model reads the text of a result that the server marks as an error."""
    open_keys: bool = False


class _Taken(Tool):
    def __init__(self, declared: MCPTool, prefix: str) -> None:
        super().__init__(
            prefix + declared.tool if declared.name is None else declared.name,
            permission=declared.permission,
            requires=declared.requires,
            public=declared.public,
            read_only=declared.read_only,
            idempotent=declared.idempotent,
            approval=declared.approval,
            timeout=declared.timeout,
            open_keys=declared.open_keys,
        )
        self._declared = declared
        with defining(f"Tool {self.name!r}"):
            self._result = Result(declared.returns, declared.open_keys)

    def _ids(self) -> list[str]:
        """The arguments that name objects or targets."""
        needs = (*self.requires, *each(getattr(self.approval, "requires", None)))
        templates = (need.spec.object for need in needs if isinstance(need, Related))
        names = [name for template in templates for name in template_fields(template)]
        unless = getattr(self.approval, "unless", None) or {}
        names += [name for name, condition in unless.items() if isinstance(condition, Known)]
        return list(dict.fromkeys(names))


class AbsentTool(_Taken):
    """Of a server that is not there. It is hidden and checked like any other, and then answers 501."""

    def __init__(self, declared: MCPTool, prefix: str) -> None:
        super().__init__(replace(declared, approval=None), prefix)  # nobody is asked to approve a 501

    def interface(self) -> Interface:
        ids = self._ids()
        parameters = {
            "type": "object",
            "properties": {name: {} for name in ids},
            "required": ids,
            "additionalProperties": True,
        }
        description = self._declared.description or NotConnected().message
        return Interface(
            description, parameters, dict.fromkeys(ids, "other"), self._result.fields, self._result.vouches
        )

    def coerce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        ids = {name: arguments.get(name) for name in self._ids()}
        try:
            return dict(plain(ids))
        except Unfit as error:
            raise bad_arguments(problems(error)) from None

    async def invoke(self, frozen: dict[str, Any], ctx: ToolContext) -> None:
        raise NotConnected


class RemoteTool(_Taken):
    """A declaration together with what the server listed at start-up. Its annotations are never read."""

    def __init__(self, declared: MCPTool, listed: "types.Tool", prefix: str, send: Send) -> None:
        from counterfoil.agents.mcp.arguments import Arguments

        super().__init__(declared, prefix)
        self.listed, self._send = listed, send
        with defining(f"Tool {self.name!r}"):
            self._arguments = Arguments(listed.input_schema)

    def _numeric_ids(self) -> list[str]:
        """Servers in Go and JavaScript describe a whole number as a `number`."""
        return [name for name in self._ids() if self._arguments.kinds.get(name) == "number"]

    def interface(self) -> Interface:
        description = self._declared.description
        return Interface(
            (self.listed.description or "") if description is None else description,
            self._arguments.parameters,
            self._arguments.kinds | dict.fromkeys(self._numeric_ids(), "integer"),
            self._result.fields,
            self._result.vouches,
        )

    def coerce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        frozen = self._arguments.freeze(arguments)
        for name in self._numeric_ids():
            value = frozen.get(name)
            for item in value if isinstance(value, list) else [value]:
                # The server would cut 7.5 to 7, and round a longer number to its neighbour.
                if isinstance(item, float) or (isinstance(item, int) and abs(item) >= EXACT_BELOW):
                    raise bad_arguments([f"{name!r}: Input should be a whole number below 2^53"])
        return frozen

    async def invoke(self, frozen: dict[str, Any], ctx: ToolContext) -> "types.CallToolResult":
        result = await self._send(self, frozen, ctx)
        if not result.is_error:
            return result
        said = text_of(result)
        if not self._declared.show_errors:
            raise RuntimeError(f"The server reported an error: {said}")
        if len(said) > MAX_ERROR_CHARACTERS:
            # At white space: half of a token would no longer be recognized and removed.
            said = " ".join([*said[:MAX_ERROR_CHARACTERS].split()[:-1], "[...]"])
        raise ToolError(said or "The tool reported an error.")

    def project(self, value: "types.CallToolResult", limits: ResultLimits = UNLIMITED) -> Any:
        return self._result.project(data_of(value, self._declared.returns, self._result, limits), limits)

    async def project_on_loop(self, value: "types.CallToolResult", limits: ResultLimits = UNLIMITED) -> Any:
        read = partial(data_of, value, self._declared.returns, self._result, limits)
        data = await in_thread_if_large(size_of(value), read)
        return await self._result.project_on_loop(data, limits)
