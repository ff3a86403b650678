"""The host's own services. If one fails or hangs, its answer is no."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from counterfoil.agents import threads
from counterfoil.agents.access import LOOKUP_FORM, Lookup
from counterfoil.agents.agent import Agent, wants_deps
from counterfoil.agents.context import CURRENT, ToolContext
from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.specs import RelatedSpec
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import permission_set
from counterfoil.orchestrator.core.related import lookup_key, named
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, Forbidden, Unavailable
from counterfoil.orchestrator.events import Lookups
from counterfoil.orchestrator.limits import Limits
from counterfoil.relations import RelationTuple
from counterfoil.relations.tuples import split

PermissionSource = Callable[[Principal, frozenset[str]], Awaitable[Iterable[str]]]
Deps = Callable[[ToolContext], AbstractAsyncContextManager[Any]]
T = TypeVar("T")

SOURCE_FORM = "permission_source= takes an `async def source(user, wanted)` that returns permissions"
DEPS_FORM = (
    "deps= takes a function of the tool's context that returns an async context manager. Decorate an "
    "`async def deps(ctx)` that yields with @asynccontextmanager, or write `lambda ctx: nullcontext(value)`"
)

logger = logging.getLogger("counterfoil")


def outside_tools(action: str) -> None:
    if CURRENT.get() is not None:
        raise Forbidden(f"A tool may not {action}: that would escape its own run's grant. Use delegation.")


def check_host(source: PermissionSource | None, deps: Deps | None) -> None:
    """What shows without a call. Left until then, it would deny or fail every call."""
    if source is not None and not _takes(source, 2):
        raise DefinitionError(SOURCE_FORM)
    undecorated = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if deps is not None and (not _takes(deps, 1) or any(test(deps) for test in undecorated)):
        raise DefinitionError(DEPS_FORM)


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True


def _awaitable(returned: Awaitable[T], form: str) -> Awaitable[T]:
    """Start-up can't tell a sync function from a lambda that returns a coroutine."""
    if not inspect.isawaitable(returned):
        raise DefinitionError(form)
    return returned


def is_ours(error: BaseException) -> bool:
    """Whether an exception out of user code is our own cancellation, or the process stopping."""
    task = asyncio.current_task()
    cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
    return cancelled or isinstance(error, KeyboardInterrupt | GeneratorExit)


def report(what: str, error: BaseException, redact: Callable[[str], str] = str) -> str:
    """Tell the operator. The traceback goes as text, so that tokens can be taken out of it."""
    logger.error("%s\n%s", what, redact("".join(traceback.format_exception(error)).rstrip()))
    return redact("".join(traceback.format_exception_only(error)).strip())[:2000]


class Host:
    def __init__(self, permission_source: PermissionSource | None, deps: Deps | None, limits: Limits) -> None:
        self.source, self._deps, self._limits = permission_source, deps, limits
        self.has_source = permission_source is not None  # a callable collection is falsy while it is empty

    async def ask(self, what: str, question: Callable[[], Awaitable[T]]) -> T | None:
        try:
            async with asyncio.timeout(self._limits.host_seconds):
                return await question()
        except BaseException as error:
            if is_ours(error):
                raise
            report(f"{what} gave no answer, which counts as no.", error)
            return None

    async def held(self, user: Principal, wanted: frozenset[str]) -> Principal | None:
        """The user with those of the wanted permissions that they hold now. None without an answer."""
        source = self.source

        async def question() -> Principal:
            assert source is not None
            answer = Principal(user.id, await _awaitable(source(user, wanted), SOURCE_FORM), user.tenant)
            return Principal(user.id, filter(answer.has, wanted), user.tenant)

        if source is None:
            return user
        user = Principal(user.id, tenant=user.tenant)
        return await self.ask("The permission source", question) if wanted else user

    async def permissions(self, user: Principal, wanted: Iterable[str]) -> frozenset[str]:
        """For the host's own questions, to which no answer is an error."""
        try:
            asked = permission_set(wanted)
        except ValueError as error:
            raise BadRequest(f"The wanted {error}.") from None
        if (held := await self.held(user, asked)) is None:
            raise Unavailable("The permission source gave no answer. Try again.")
        return frozenset(filter(held.has, asked))

    @asynccontextmanager
    async def acting(self, ctx: ToolContext) -> AsyncIterator[None]:
        """Around each call and lookup."""
        reset = CURRENT.set(ctx)
        try:
            if self._deps is None:
                yield
            else:
                manager = self._deps(ctx)
                if not isinstance(manager, AbstractAsyncContextManager):
                    raise DefinitionError(DEPS_FORM)
                async with manager as ctx.deps:
                    yield
        finally:
            CURRENT.reset(reset)

    async def instruct(
        self,
        agent: Agent,
        ctx: ToolContext,
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = threads.in_thread,
    ) -> str:
        """`deps` are opened only for a function that asks for them."""
        async with self.acting(ctx) if wants_deps(agent.instructions) else nullcontext():
            return await agent.instruct(ctx.user, ctx.context, in_thread, ctx.deps)
        raise CounterfoilError(f"The instructions of {agent.name} failed, and deps= swallowed the exception.")

    async def look_up(
        self,
        needs: Sequence[RelatedSpec],
        lookups: Sequence[Lookup | None],
        arguments: Mapping[str, Any],
        context: Callable[[], ToolContext],
    ) -> Lookups:
        """The host's tuples for each object that a call names. One failure is enough to deny, so it stops."""
        found: Lookups = {}
        for need, lookup in zip(needs, lookups, strict=True):
            for name in named([need], arguments, self._limits.max_objects).get(need, ()) if lookup else ():
                assert lookup
                tuples = await self.ask(
                    f"The lookup for {name}", partial(self._tuples, lookup, context(), name)
                )
                if tuples is None:
                    return {}
                found[lookup_key(need, name)] = found.get(lookup_key(need, name), ()) + tuples
        return found

    async def _tuples(self, lookup: Lookup, ctx: ToolContext, name: str) -> tuple[RelationTuple, ...] | None:
        async with self.acting(ctx):
            found = await _awaitable(lookup(ctx, name), LOOKUP_FORM)
            return tuple(terms.on(*triple) for triple, terms in map(split, found))
        return None  # `deps` swallowed the lookup's exception
