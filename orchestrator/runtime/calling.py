"""The two halves of a call that need user code: preparing it for the gate, and running it."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from counterfoil import store as db
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import ToolError
from counterfoil.agents.files import NoContent, in_memory
from counterfoil.agents.results import ResultLimits, TooLarge, WithFiles
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.agents.tools import Tool
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.denials import UNKNOWN
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.dry_runs import RecordedResults
from counterfoil.orchestrator.runtime.host import is_ours, logger, report
from counterfoil.orchestrator.runtime.sent import frozen_arguments
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.wallet import CallTokens, Wallet

FAILED = "The tool failed."
UNAVAILABLE = "The tool is unavailable for now. The call did not run."
UNREADABLE = "The call ran, but its result could not be returned"


class Calling:
    def __init__(self, services: Services, access: WriteAccess, wallet: Wallet) -> None:
        self._access, self._wallet = access, wallet
        self._services, self._host, self._toolkit = services, services.host, services.toolkit
        self._catalogue, self._limits = access.catalogue, access.catalogue.limits
        self._redact, self._threads = access.keys.redact, services.tool_threads
        limits = self._limits
        self._result_limits = ResultLimits(
            limits.max_result_bytes, limits.max_nesting, limits.max_file_bytes, limits.max_files
        )
        self._recorded = RecordedResults(services.log)
        self.body_of: Callable[[CallState], Tool | None] = lambda call: None
        """In a gate: the tool with its caller's function in it."""

    def slot(self, call: CallState) -> AbstractAsyncContextManager[object]:
        """A thread is waited for before the check, so that the check sees what happened meanwhile."""
        tool = self.body_of(call) or self._toolkit.tools.get(call.tool)
        return self._threads.slot(call.tool) if tool and tool.blocking else nullcontext()

    async def prepare(self, state: State, call: CallState) -> ev.CallPrepared:
        if call.arguments is None:
            draft = await in_thread_if_large(len(call.raw), partial(self._freeze, state, call))
            if draft.arguments is None:
                return draft
        else:
            draft = ev.CallPrepared(call=call.id)
        arguments = call.arguments if draft.arguments is None else draft.arguments
        answers = await asking.about_call(self._services, self._catalogue, state, call, arguments or {})
        return storable(draft.model_copy(update=answers), self._redact) if answers else draft

    def _freeze(self, state: State, call: CallState) -> ev.CallPrepared:
        try:
            frozen = frozen_arguments(call, self._catalogue, self._toolkit)
            return storable(ev.CallPrepared(call=call.id, arguments=frozen), self._redact)
        except ToolError as error:
            problem = str(error.message)
        except Exception as error:
            report(f"Reading the arguments of {call.tool} failed in run {state.id}.", error, self._redact)
            problem = "The arguments could not be read."
        return storable(ev.CallPrepared(call=call.id, problem=problem), self._redact)

    async def execute(self, state: State, call: CallState) -> ev.Input:
        """Only after the decision to allow it is durable."""
        if state.request.dry:
            recorded = await self._recorded.result_for(state, call)
            return await self._save_files(state, call, recorded) if recorded.files else recorded
        tool = self.body_of(call) or self._toolkit.tools[call.tool]
        tokens = CallTokens(self._wallet, call, self._access)
        if tool.blocking and not self._threads.has_room(call.tool):
            return self._without_thread(call)
        ctx = self._services.context(state.request, asking.current_user(state, self._catalogue))
        ctx.idempotency_key, ctx.mint = f"{state.id}:{call.id}", tokens.mint
        try:
            async with asyncio.timeout(self._seconds_for(tool)) as limit:
                returned = await self._run(tool, call, ctx, tokens.redact)
        except BaseException as error:
            if is_ours(error):
                raise
            if limit.expired():
                return ev.CallTimedOut(call=call.id)
            if isinstance(error, ToolError):
                code = error.code if type(error.code) is int and 0 < error.code < 1000 else 500
                returned = ev.CallReturned(call=call.id, code=code, message=str(error.message)[:10_000])
            else:
                cause = report(f"{call.tool} failed in run {state.id}.", error, tokens.redact)
                returned = ev.CallReturned(call=call.id, code=500, message=FAILED, detail=cause)
        finally:
            tokens.close()
        if returned.files:
            returned = await self._save_files(state, call, returned)
        return storable(returned, tokens.redact)

    async def _save_files(self, state: State, call: CallState, returned: ev.CallReturned) -> ev.CallReturned:
        try:
            files = tuple([await in_memory(file) for file in returned.files])
            await Files(self._services.log, state.request).save(files)
        except (NoContent, CounterfoilError, db.StoreError) as error:
            cause = report(f"A file from {call.tool} can't be stored in run {state.id}.", error, self._redact)
            return ev.CallReturned(call=call.id, code=500, message=f"{UNREADABLE}.", detail=cause)
        return returned.model_copy(update={"files": files})

    def _seconds_for(self, tool: Tool) -> float:
        return tool.timeout or self._limits.tool_seconds

    def _without_thread(self, call: CallState) -> ev.CallReturned:
        detail = "too many calls of sync tools still hang (Limits.max_abandoned_threads)"
        logger.warning("%s was not run: %s.", call.tool, detail)
        if call.attempts > 1 and not self._catalogue.tools[call.tool].read_only:
            # This retry never ran, but an earlier start may have had its effect.
            return ev.CallReturned(call=call.id, code=504, message=UNKNOWN, detail=detail)
        return ev.CallReturned(call=call.id, code=503, message=UNAVAILABLE, detail=detail)

    async def _run(
        self, tool: Tool, call: CallState, ctx: ToolContext, redact: Callable[[str], str]
    ) -> ev.CallReturned:
        arguments, limits = dict(call.arguments or {}), self._result_limits

        def returned(projected: Any) -> ev.CallReturned:
            result, files = projected if isinstance(projected, WithFiles) else (projected, ())
            return ev.CallReturned(call=call.id, result=result, files=files)

        def unreadable(error: Exception) -> ev.CallReturned:
            if isinstance(error, TooLarge):
                message, detail = f"{UNREADABLE}: {error}.", f"Limits.{error.limit}"
            else:
                message = f"{UNREADABLE}."
                detail = report(f"The result of {call.tool} doesn't fit in run {ctx.run_id}.", error, redact)
            return ev.CallReturned(call=call.id, code=500, message=message, detail=detail)

        def finish(value: Any) -> ev.CallReturned:
            try:
                return returned(tool.project(value, limits))
            except Exception as error:
                return unreadable(error)

        async def finish_on_loop(value: Any) -> ev.CallReturned:
            try:
                return returned(await tool.project_on_loop(value, limits))
            except Exception as error:
                return unreadable(error)

        async with self._host.acting(ctx):
            if not tool.blocking:
                return await finish_on_loop(await tool.invoke(arguments, ctx))
            # The result is read in the thread too, since an ORM row may load as it is read.
            return await self._threads.run(
                call.tool,
                lambda: finish(tool.invoke(arguments, ctx)),
                finish_seconds=0 if self._catalogue.tools[call.tool].read_only else self._seconds_for(tool),
            )
        return ev.CallReturned(
            call=call.id, code=500, message=FAILED, detail="deps swallowed the tool's exception"
        )
