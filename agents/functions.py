"""Tools made from Python functions, and from the methods of a class."""

import inspect
from collections.abc import Callable
from copy import copy
from datetime import timedelta
from functools import cached_property, partial, update_wrapper
from typing import Any, Self, overload

from pydantic_core import to_json

from counterfoil.agents.access import Approval, Requires
from counterfoil.agents.callables import innermost, is_async, layers, name_of, open_signature
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import DefinitionError, NotConnected
from counterfoil.agents.results import UNLIMITED, ResultLimits
from counterfoil.agents.signatures import EMPTY, Signature
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.agents.tools import Interface, Tool


class FunctionTool(Tool):
    """Calling it calls the plain function, with no checks: that is for unit tests."""

    def __init__(
        self, function: Callable[..., Any], name: str | None, returns: Any, connected: bool, **options: Any
    ) -> None:
        super().__init__(name_of(function) if name is None else name, **options)
        update_wrapper(self, function, updated=())
        self._function = function
        self._outermost = function
        self._instance: object = None
        self._returns = returns
        self._connected = connected
        self._origin = object()
        self._in_group = False
        self._wraps_bound_method = False
        self.blocking = not is_async(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._instance is None or self._wraps_bound_method:
            return self._outermost(*args, **kwargs)
        return self._outermost(self._instance, *args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Self:
        return self.member_of(owner, instance)

    def member_of(self, group: type, instance: object) -> Self:
        member = copy(self)
        member._in_group = True
        member._instance = instance if self._is_method else None
        if self.permission is None and not self.public:
            member.permission = _permission_of(group, instance)
        return member

    def under(self, wrapper: Callable[..., Any]) -> Self:
        """This tool, run through decorators or partials that were put on top of `@tool`."""
        wrapped = copy(self)
        wrapped._outermost = getattr(wrapper, "__func__", wrapper)
        wrapped.blocking = not is_async(wrapper)
        wrapped._wraps_bound_method = self._instance is not None
        vars(wrapped).pop("_signature", None)
        if inspect.ismethod(wrapper):
            return wrapped.member_of(type(wrapper.__self__), wrapper.__self__)
        return wrapped

    @property
    def identity(self) -> object:
        return self._origin, id(self._outermost), id(self._instance), self.permission

    @cached_property
    def _is_method(self) -> bool:
        return next(iter(open_signature(self._function).parameters), None) == "self"

    @cached_property
    def _signature(self) -> Signature:
        if any(isinstance(layer, Tool) for layer in layers(self._function)):
            raise DefinitionError("it has @tool twice, so the inner one's checks would be skipped. Keep one")
        inner = innermost(self._function)
        if not inspect.isfunction(inner) and not inspect.ismethod(inner):
            raise DefinitionError("it has no annotations to read. Wrap it in a function of your own")
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise DefinitionError("a tool can't be a generator. Return a list")
        # A partial on top of `@tool` binds arguments too.
        is_bound_above = any(isinstance(layer, partial) for layer in layers(self._outermost))
        function = self._outermost if is_bound_above else self._function
        return Signature(function, self._returns, skip_self=self._is_method, open_keys=self.open_keys)

    def interface(self) -> Interface:
        owner = getattr(self._function, "__qualname__", "").rpartition(".")[0]
        in_class = inspect.isfunction(self._function) and owner and not owner.endswith("<locals>")
        if in_class and not self._in_group and self.permission is None and not self.public:
            raise DefinitionError(
                f"taken out of {owner} like this, it would lose the class's permission. "
                "List the class or its instance, or give the tool a permission= of its own"
            )
        return self._signature.interface

    def coerce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._signature.freeze(arguments)

    def invoke(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        if not self.blocking:
            return self._await(frozen, ctx)
        result = self._call(self._thaw(frozen), ctx)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"Tool {self.name!r} returned a coroutine from a thread. Make it an async def.")
        return result

    def project(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        return self._signature.result.project(value, limits)

    async def project_on_loop(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        return await self._signature.result.project_on_loop(value, limits)

    async def _await(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        arguments = await in_thread_if_large(len(to_json(frozen)), partial(self._thaw, frozen))
        # A sync wrapper may answer without calling the async function inside it, as a cache does.
        result = self._call(arguments, ctx)
        while inspect.isawaitable(result):
            result = await result
        return result

    def _thaw(self, frozen: dict[str, Any]) -> dict[str, Any]:
        if not self._connected or (self._is_method and self._instance is None):
            raise NotConnected
        return self._signature.thaw(frozen)

    def _call(self, arguments: dict[str, Any], ctx: ToolContext) -> Any:
        return self(**arguments, **dict.fromkeys(self._signature.injected, ctx))


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...
@overload
def tool(
    *,
    permission: str | None = None,
    requires: Requires = None,
    public: bool = False,
    name: str | None = None,
    returns: Any = ...,
    read_only: bool = False,
    idempotent: bool = False,
    approval: Approval | None = None,
    timeout: float | timedelta | None = None,
    connected: bool = True,
    open_keys: bool = False,
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    permission: str | None = None,
    requires: Requires = None,
    public: bool = False,
    name: str | None = None,
    returns: Any = EMPTY,
    read_only: bool = False,
    idempotent: bool = False,
    approval: Approval | None = None,
    timeout: float | timedelta | None = None,
    connected: bool = True,
    open_keys: bool = False,
) -> Any:
    """Make a function a tool. Say who may use it: `permission` and/or `requires`, or `public=True`.

    `returns` declares the result's fields in place of the annotation, and `open_keys` allows a result
    such as `dict[str, float]`. A `read_only` or `idempotent` tool may be retried after a crash. With
    `connected=False` it is listed, and answers 501.
    """

    def decorate(function: Callable[..., Any]) -> FunctionTool:
        if isinstance(function, type) or not callable(function):
            raise DefinitionError(
                f"@tool goes on a function or a method, not {function!r}, and takes its options by keyword: "
                "@tool(permission='billing:order:query')"
            )
        return FunctionTool(
            function,
            name,
            returns,
            connected,
            permission=permission,
            requires=requires,
            public=public,
            read_only=read_only,
            idempotent=idempotent,
            approval=approval,
            timeout=timeout,
            open_keys=open_keys,
        )

    return decorate if function is None else decorate(function)


def tools_of(item: object) -> list[Tool]:
    """The tools in one entry of an agent's `tools`: a tool, a decorated tool, a group or its class."""
    if (single := _as_tool(item)) is not None:
        return [single]
    group, instance = (item, None) if isinstance(item, type) else (type(item), item)
    attributes = {name: value for base in reversed(group.__mro__) for name, value in vars(base).items()}
    members: list[Tool] = [
        member.member_of(group, instance)
        for member in map(_as_tool, attributes.values())
        if isinstance(member, FunctionTool)
    ]
    if not members:
        raise DefinitionError(
            f"{getattr(item, '__name__', item)!r} is not a tool. Decorate it, or its methods, with @tool(...)"
        )
    shared = _permission_of(group, instance) or members[0].permission
    for member in members:
        if member.permission != shared:
            raise DefinitionError(
                f"the class {group.__name__} mixes permissions: its tool {member.name!r} has "
                f"{member.permission!r}, and the group has {shared!r}. Use one class for each permission"
            )
    return members


def _permission_of(group: type, instance: object) -> Any:
    return getattr(group if instance is None else instance, "permission", None)


def _as_tool(item: Any) -> Tool | None:
    if isinstance(item, Tool):
        return item
    inner = next((layer for layer in layers(item) if isinstance(layer, FunctionTool)), None)
    return None if inner is None else inner.under(item)
