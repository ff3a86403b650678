"""Tools made from Python functions, and from the methods of a class."""

import inspect
from collections.abc import Callable, Iterator
from copy import copy
from datetime import timedelta
from functools import cached_property, update_wrapper
from typing import Any, Self, overload

from counterfoil.agents.access import Approval, Requires
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import DefinitionError, NotConnected
from counterfoil.agents.signatures import EMPTY, Signature
from counterfoil.agents.tools import Interface, Tool


class FunctionTool(Tool):
    """Calling it calls the plain function, with no checks: that is for unit tests."""

    def __init__(
        self, function: Callable[..., Any], name: str | None, returns: Any, connected: bool, **options: Any
    ) -> None:
        super().__init__(getattr(function, "__name__", "") if name is None else name, **options)
        update_wrapper(self, function, updated=())
        self._function = function
        self._outermost = function
        self._instance: object = None
        self._returns = returns
        self._connected = connected
        self._origin = object()
        self._in_group = False
        self.blocking = not any(map(inspect.iscoroutinefunction, _layers(function)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = () if self._instance is None else (self._instance,)
        return self._outermost(*bound, *args, **kwargs)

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
        """This tool, run through decorators that were put on top of `@tool`."""
        wrapped = copy(self)
        wrapped._outermost = getattr(wrapper, "__func__", wrapper)
        wrapped.blocking = not any(map(inspect.iscoroutinefunction, _layers(wrapper)))
        if inspect.ismethod(wrapper):
            return wrapped.member_of(type(wrapper.__self__), wrapper.__self__)
        return wrapped

    @property
    def identity(self) -> object:
        return self._origin, id(self._outermost), id(self._instance), self.permission

    @cached_property
    def _is_method(self) -> bool:
        return next(iter(inspect.signature(self._function).parameters), None) == "self"

    @cached_property
    def _signature(self) -> Signature:
        if any(isinstance(layer, Tool) for layer in _layers(self._function)):
            raise DefinitionError("it has @tool twice, so the inner one's checks would be skipped. Keep one")
        inner = inspect.unwrap(self._function)
        if not inspect.isfunction(inner) and not inspect.ismethod(inner):
            raise DefinitionError("@tool takes a function or a method. Wrap this object in one")
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise DefinitionError("a tool can't be a generator. Return a list")
        return Signature(self._function, self._returns, skip_self=self._is_method)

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
        result = self._call(frozen, ctx)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"Tool {self.name!r} returned a coroutine from a thread. Make it an async def.")
        return result

    def project(self, value: Any) -> Any:
        return self._signature.result.project(value)

    async def _await(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        # A sync wrapper may answer without calling the async function inside it, as a cache does.
        result = self._call(frozen, ctx)
        while inspect.isawaitable(result):
            result = await result
        return result

    def _call(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        if not self._connected or (self._is_method and self._instance is None):
            raise NotConnected
        return self(**self._signature.thaw(frozen), **dict.fromkeys(self._signature.injected, ctx))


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
) -> Any:
    """Make a function a tool. Say who may use it: `permission` and/or `requires`, or `public=True`.

    `returns` declares the result's fields in place of the annotation. A `read_only` or `idempotent`
    tool may be retried after a crash. With `connected=False` it is listed, and answers 501.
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
    inner = next((layer for layer in _layers(item) if isinstance(layer, FunctionTool)), None)
    return None if inner is None else inner.under(item)


def _layers(function: Any) -> Iterator[Any]:
    """A function and all that it wraps, from the outside in."""
    while callable(function) or isinstance(function, classmethod):
        yield function
        function = getattr(function, "__wrapped__", None)
