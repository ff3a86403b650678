"""A tool whose body belongs to another framework. We hold its declaration, and the caller brings the rest."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from copy import copy, deepcopy
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from pydantic_core import to_jsonable_python

from counterfoil.agents.access import Approval, Requires
from counterfoil.agents.callables import is_async
from counterfoil.agents.context import CURRENT, ToolContext
from counterfoil.agents.errors import DefinitionError, NotConnected
from counterfoil.agents.results import UNLIMITED, Result, ResultLimits
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.agents.tools import Interface, Tool
from counterfoil.agents.values import parse_json

if TYPE_CHECKING:
    from counterfoil.agents.mcp.arguments import Arguments


class ExternalTool(Tool):
    """Declares a tool from its JSON Schema, for `gate.call(name, arguments, run=function)`.

    The options that it shares with `@tool` mean the same. Without `returns`, the whole result is passed on.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        *,
        description: str = "",
        returns: Any = None,
        permission: str | None = None,
        requires: Requires = None,
        public: bool = False,
        read_only: bool = False,
        idempotent: bool = False,
        approval: Approval | None = None,
        timeout: float | timedelta | None = None,
        open_keys: bool = False,
    ) -> None:
        super().__init__(
            name,
            permission=permission,
            requires=requires,
            public=public,
            read_only=read_only,
            idempotent=idempotent,
            approval=approval,
            timeout=timeout,
            open_keys=open_keys,
        )
        self._parameters, self._description, self._returns = parameters, description, returns
        self._body: tuple[Callable[..., Any], Context] | None = None

    @cached_property
    def _arguments(self) -> "Arguments":
        if not isinstance(self._parameters, Mapping):
            raise DefinitionError(
                'its parameters are a JSON Schema, such as {"type": "object", "properties": {}}'
            )
        try:
            from counterfoil.agents.mcp.arguments import Arguments
        except ModuleNotFoundError as error:
            raise DefinitionError(
                "checking a JSON Schema needs an extra. "
                'In a checkout of Counterfoil, run: pip install ".[schemas]"'
            ) from error
        return Arguments(dict(self._parameters))

    @cached_property
    def _result(self) -> Result | None:
        return None if self._returns is None else Result(self._returns, self.open_keys)

    def interface(self) -> Interface:
        parameters, kinds = self._arguments.parameters, self._arguments.kinds
        if self._result is None:
            return Interface(self._description, parameters, kinds, ("*",))
        return Interface(self._description, parameters, kinds, self._result.fields, self._result.vouches)

    def coerce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._arguments.freeze(arguments)

    def with_body(self, function: Callable[..., Any], context: Context) -> Self:
        """For one call. The function sees its caller's context variables, which frameworks rely on."""
        tool = copy(self)
        tool._body, tool.blocking = (function, context), not is_async(function)
        return tool

    def invoke(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        if self._body is None:
            raise NotConnected("This tool runs in its caller's program, which gave nothing to run.")
        function, context = self._body[0], self._body[1].copy()
        context.run(CURRENT.set, ctx)
        call = partial(function, **deepcopy(frozen))
        if not self.blocking:
            return asyncio.create_task(_awaited(call), context=context)
        result = context.run(call)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "run= was given a plain function that returns a coroutine. Make it an `async def`."
            )
        return result

    def project(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        if self._result:
            return self._result.project(_decoded(value, self._result), limits)
        plain = to_jsonable_python(value, inf_nan_mode="null", fallback=str)
        limits.check_json(plain)
        return plain

    async def project_on_loop(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        if self._result is None:
            return self.project(value, limits)
        if isinstance(value, str):
            value = await in_thread_if_large(len(value), partial(_decoded, value, self._result))
        return await self._result.project_on_loop(value, limits)


def _decoded(value: Any, result: Result) -> Any:
    """Frameworks turn a result into JSON text before we see it."""
    if isinstance(value, str) and value.startswith(("{", "[")) and not result.is_text:
        with suppress(ValueError, RecursionError):
            return parse_json(value)
    return value


async def _awaited(call: Callable[[], Any]) -> Any:
    return await call()
