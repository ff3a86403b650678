"""The orchestrator for code that isn't async. It runs on an event loop in a thread of its own."""

import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, overload

import anyio
from anyio.from_thread import BlockingPortal

from counterfoil.agents import File
from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.runtime.gates.gate import Gate
from counterfoil.orchestrator.runtime.relations import AllRelations, Relations
from counterfoil.orchestrator.runtime.stream import Stream
from counterfoil.orchestrator.runtime.updates import Update

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Any, P], R]


class LoopThread:
    """Holds an orchestrator open. If it is never stopped, the process can still exit, as in a crash."""

    def __init__(self, app: Orchestrator) -> None:
        self._app, self._pid = app, 0
        self._portal: BlockingPortal | None = None
        self._thread: threading.Thread | None = None
        self._closed: Future[None] = Future()

    def start(self) -> None:
        if self._portal:
            raise CounterfoilError("This orchestrator is open already. Share it, and open it only once.")
        opened: Future[BlockingPortal] = Future()
        self._pid, self._closed = os.getpid(), Future()
        self._thread = threading.Thread(None, anyio.run, "counterfoil", [self._serve, opened], daemon=True)
        self._thread.start()
        self._portal = opened.result()

    async def _serve(self, opened: Future[BlockingPortal]) -> None:
        async with BlockingPortal() as portal:
            try:
                async with self._app:
                    opened.set_result(portal)
                    await portal.sleep_until_stopped()
                self._closed.set_result(None)
            except BaseException as error:
                (self._closed if opened.done() else opened).set_exception(error)

    def stop(self) -> None:
        if self._portal and self._thread and self._pid == os.getpid():
            portal, self._portal = self.portal(), None
            portal.call(portal.stop)
            self._thread.join()
            self._closed.result()

    def portal(self) -> BlockingPortal:
        if (portal := self._portal) is None:
            raise CounterfoilError("This orchestrator is not open. Use it inside `with`.")
        if self._pid != os.getpid():
            raise CounterfoilError(
                "This orchestrator was opened before the process was forked, and its thread stayed behind. "
                "Open it in each worker: with gunicorn, leave out --preload."
            )
        if threading.current_thread() is self._thread:
            raise CounterfoilError(
                "A blocking call from an async tool or callback would wait for its own event loop. "
                "There, await the Orchestrator itself, or ctx.relations."
            )
        return portal

    def call(self, work: Callable[[], Any]) -> Any:
        future = self.portal().start_task_soon(work)
        try:
            return self.adapted(future.result())
        finally:
            future.cancel()  # if Ctrl-C has ended the wait

    def adapted(self, value: Any) -> Any:
        for kind, view in (Gate, BlockingGate), (Stream, BlockingStream), (Relations, BlockingRelations):
            if isinstance(value, kind):
                return view(value, self)
        if isinstance(value, AsyncGenerator):
            return self.items(value)
        return self._entered(value) if isinstance(value, AbstractAsyncContextManager) else value

    def items(self, source: AsyncIterator[R]) -> Iterator[R]:
        """The event loop closes a source that is dropped half-way."""
        while (item := self.call(partial(anext, source, None))) is not None:
            yield item

    @contextmanager
    def _entered(self, manager: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        with self.portal().wrap_async_context_manager(manager) as value:
            yield self.adapted(value)


class View:
    """An object's methods, without `await`. Any that its subclass doesn't list works too, but has no type."""

    def __init__(self, _target: Any, _loop: LoopThread) -> None:
        self._target, self._loop = _target, _loop

    def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        return self._loop.call(partial(getattr(self._target, name), *args, **options))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            value = getattr(self._target, name)
            return partial(self._call, name) if callable(value) else self._loop.adapted(value)


@overload
def _waits(
    method: Method[P, Coroutine[Any, Any, Gate]],
) -> Method[P, "BlockingGate"]: ...
@overload
def _waits(method: Method[P, Coroutine[Any, Any, R]]) -> Method[P, R]: ...
@overload
def _waits(method: Method[P, AsyncGenerator[R, None]]) -> Method[P, Generator[R, None, None]]: ...
@overload
def _waits(
    method: Method[P, AbstractAsyncContextManager[Stream]],
) -> Method[P, AbstractContextManager["BlockingStream"]]: ...
@overload
def _waits(method: Method[P, Relations]) -> Method[P, "BlockingRelations"]: ...
@overload
def _waits(method: Method[P, bool]) -> Method[P, bool]: ...
def _waits(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def waiting(self: View, /, *args: Any, **options: Any) -> Any:
        return self._call(method.__name__, *args, **options)

    return waiting


class BlockingStream(View):
    run_id: str
    result = _waits(Stream.result)

    def __iter__(self) -> Iterator[Update]:
        return self._loop.items(self._target)


class BlockingGate(View):
    run_id: str
    grant: str
    tools = _waits(Gate.tools)
    is_external = _waits(Gate.is_external)
    call = _waits(Gate.call)
    delegate = _waits(Gate.delegate)
    prompt = _waits(Gate.prompt)
    finish = _waits(Gate.finish)


class BlockingRelations(View):
    set_model = _waits(AllRelations.set_model)
    write = _waits(AllRelations.write)
    delete = _waits(AllRelations.delete)
    replace = _waits(AllRelations.replace)
    read = _waits(AllRelations.read)
    lend = _waits(AllRelations.lend)
    withdraw = _waits(AllRelations.withdraw)
    check = _waits(AllRelations.check)
    list_objects = _waits(AllRelations.list_objects)
    list_users = _waits(AllRelations.list_users)
    neighbourhood = _waits(AllRelations.neighbourhood)
    tenant = _waits(AllRelations.tenant)


class Blocking(View):
    """What `Orchestrator.blocking` gives. Open it with `with`, and share it among threads."""

    def __enter__(self) -> Self:
        self._loop.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Runs in flight are paused, and can be resumed."""
        self._loop.stop()

    @property
    def relations(self) -> BlockingRelations:
        relations: BlockingRelations = self._loop.call(lambda: self._target.relations)
        return relations

    def read(self, file: File) -> bytes:
        """A file's bytes, as `await file.read()` gives them."""
        data: bytes = self._loop.call(file.read)
        return data

    run = _waits(Orchestrator.run)
    stream = _waits(Orchestrator.stream)
    submit = _waits(Orchestrator.submit)
    trial = _waits(Orchestrator.trial)
    fork = _waits(Orchestrator.fork)
    open = _waits(Orchestrator.open)
    get = _waits(Orchestrator.get)
    wait = _waits(Orchestrator.wait)
    wait_for_change = _waits(Orchestrator.wait_for_change)
    watch = _waits(Orchestrator.watch)
    transcript = _waits(Orchestrator.transcript)
    sessions = _waits(Orchestrator.sessions)
    resume = _waits(Orchestrator.resume)
    recover = _waits(Orchestrator.recover)
    approvals = _waits(Orchestrator.approvals)
    approval = _waits(Orchestrator.approval)
    approve = _waits(Orchestrator.approve)
    reject = _waits(Orchestrator.reject)
    answer = _waits(Orchestrator.answer)
    revoke = _waits(Orchestrator.revoke)
    cancel = _waits(Orchestrator.cancel)
    runs = _waits(Orchestrator.runs)
    calls = _waits(Orchestrator.calls)
    feed = _waits(Orchestrator.feed)
    explain = _waits(Orchestrator.explain)
    view = _waits(Orchestrator.view)
    prove = _waits(Orchestrator.prove)
    reach = _waits(Orchestrator.reach)
    permissions = _waits(Orchestrator.permissions)
    activity = _waits(Orchestrator.activity)
    offers = _waits(Orchestrator.offers)
    usage = _waits(Orchestrator.usage)
    quotas = _waits(Orchestrator.quotas)
    verify = _waits(Orchestrator.verify)
    checkpoint = _waits(Orchestrator.checkpoint)
    erase = _waits(Orchestrator.erase)
    replay = _waits(Orchestrator.replay)
    what_if = _waits(Orchestrator.what_if)
    propose = _waits(Orchestrator.propose)
    export = _waits(Orchestrator.export)
    jwks = _waits(Orchestrator.jwks)
