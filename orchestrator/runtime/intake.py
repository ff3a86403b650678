"""From a caller's prompt to a run in the log."""

import asyncio
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple
from weakref import WeakValueDictionary

from counterfoil import store as db
from counterfoil.agents.context import ToolContext
from counterfoil.agents.files import File
from counterfoil.agents.messages import Message
from counterfoil.agents.values import nests_deeper
from counterfoil.credentials import Principal, Scope
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.errors import BadRequest, Conflict, CounterfoilError, Forbidden, NotFound
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.commands import checked_user
from counterfoil.orchestrator.runtime.dispatch import D, Dispatcher
from counterfoil.orchestrator.runtime.host import outside_tools
from counterfoil.orchestrator.runtime.imported import Imported, read_imported, take_history_files
from counterfoil.orchestrator.runtime.prompts import Prompt, PromptText, read_prompt, take_files
from counterfoil.orchestrator.runtime.telemetry import spans_for
from counterfoil.orchestrator.runtime.updates import Listener

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
MAX_SESSION_CHARACTERS = 256


class Forked(NamedTuple):
    """What a fork takes from its original. The files in it are readable."""

    fork: ev.Fork
    history: tuple[Message, ...]
    prompt: PromptText | None
    """None if the fork has a new one."""


@dataclass(frozen=True, slots=True)
class RunRequest:
    """The arguments of `run`, not yet checked."""

    prompt: Prompt
    user: Principal | None = None
    session: str | None = None
    agent: str | None = None
    scope: Scope | None = None
    context: Any = None
    run_id: str | None = None
    trial: str | None = None
    history: Imported | None = None
    forked: Forked | None = None


class Intake(Generic[D]):
    def __init__(self, dispatcher: Dispatcher[D], entry: str) -> None:
        self._dispatcher, self._services, self._entry = dispatcher, dispatcher.services, entry
        self._session_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def admit(self, asked: RunRequest, listener: Listener | None = None) -> tuple[str, D | None]:
        """Record the request, and start its driver. There is none if the run id was known already."""
        outside_tools("start a run")
        request = self.checked(asked)
        if not self._services.catalogue.agents[request.agent].has_model:
            raise BadRequest(
                f"Agent {request.agent!r} has no model to run it with. Give it model=, or use `app.open`."
            )
        if request.session is None:
            return await self._admit(request, listener, chosen_id=asked.run_id is not None)
        session = tenant_of(request.user), request.user and request.user.id, request.session
        session_lock = self._session_locks.setdefault(session, asyncio.Lock())
        async with session_lock:  # the host's answers must not change the order of arrival
            return await self._admit(request, listener, chosen_id=asked.run_id is not None)

    async def _admit(
        self, request: ev.RunRequested, listener: Listener | None, *, chosen_id: bool
    ) -> tuple[str, D | None]:
        files = await take_files(request.files, self._services.catalogue.limits)
        request, earlier_files = await take_history_files(request, self._services.catalogue.limits)
        request = await self._completed(request.model_copy(update={"files": files}))
        files += earlier_files
        # Once the append has begun it may land, so it runs to its end even if the caller leaves.
        task = self._dispatcher.spawn(self._record(request, files, listener, chosen_id=chosen_id))
        try:
            return request.run, await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(self._abandon)
            raise

    def _abandon(self, task: "asyncio.Task[D | None]") -> None:
        if not task.cancelled() and not task.exception() and (drive := task.result()):
            self._dispatcher.abandon(drive)

    def checked(self, asked: RunRequest) -> ev.RunRequested:
        catalogue, limits = self._services.catalogue, self._services.catalogue.limits
        agent = self._entry if asked.agent is None else asked.agent
        if agent not in catalogue.agents:
            raise NotFound(f"There is no agent {agent!r}. Use one of: {', '.join(catalogue.agents)}.")
        if asked.user is not None:
            checked_user(asked.user, "user")
        if self._services.host.has_source and asked.user and asked.user.permissions:
            raise BadRequest("With permission_source=, a Principal carries no permissions. Leave them out.")
        if asked.run_id is not None and not (
            isinstance(asked.run_id, str) and _RUN_ID.fullmatch(asked.run_id)
        ):
            raise BadRequest("A run id is a letter or digit, then up to 127 letters, digits or any of _.:-")
        if asked.session is not None and not (
            isinstance(asked.session, str) and 0 < len(asked.session) <= MAX_SESSION_CHARACTERS
        ):
            raise BadRequest(f"A session's name is text of 1 to {MAX_SESSION_CHARACTERS} characters.")
        if not isinstance(asked.scope, Scope | None):
            raise BadRequest("scope= takes a Scope(...).")
        if asked.scope is not None:
            self._services.toolkit.check_scope(asked.scope)
        fork, history, kept_prompt = asked.forked or (None, (), None)
        prompt, own_words, files = kept_prompt or read_prompt(asked.prompt)
        if asked.history is not None:
            history = read_imported(asked.history, limits.max_history_bytes)
        try:
            context = json.dumps(asked.context, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRequest(
                f"context= takes JSON data; give other objects through deps=. {error}."
            ) from None
        if nests_deeper(asked.context, limits.max_nesting):
            raise BadRequest(
                f"The context may be nested at most {limits.max_nesting} deep (Limits.max_nesting)."
            )
        if max(len(text.encode(errors="replace")) for text in (prompt, context)) > limits.max_prompt_bytes:
            raise BadRequest(
                f"The prompt and the context may each take at most {limits.max_prompt_bytes} bytes "
                "(Limits.max_prompt_bytes)."
            )
        return ev.RunRequested(
            run=asked.run_id or secrets.token_hex(12),
            rules=TODAY.version,
            catalogue="",
            agent=agent,
            prompt=prompt,
            own_words=own_words,
            files=files,
            user=asked.user,
            sourced=bool(asked.user and self._services.host.has_source),
            session=asked.session,
            scope=asked.scope,
            context=json.loads(context),
            trial=asked.trial,
            history=history,
            fork=fork,
        )

    async def _completed(self, request: ev.RunRequested) -> ev.RunRequested:
        """Add what the host and the agent's own code have to say."""
        services, access = self._services, await self._services.write_access()
        access.keys.refresh()
        await services.tenants.use(tenant_of(request.user))
        request = await asking.about_request(services, request)
        entry, instructions = services.catalogue.agents[request.agent], None
        if entry.instructions is None and asking.may_use(request.user, entry):
            instructions = await self._instructions(entry.name, services.context(request, request.user))
        request = request.model_copy(update={"catalogue": access.digest, "instructions": instructions})
        return storable(request, access.keys.redact)

    async def _instructions(self, agent: str, ctx: ToolContext) -> str:
        """Nothing is recorded yet, so the caller hears of a failure."""
        seconds = self._services.catalogue.limits.host_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                return await self._services.instruct(agent, ctx)
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise CounterfoilError(
                f"The instructions of {agent} gave no answer in {seconds:g} seconds (Limits.host_seconds)."
            ) from error

    async def _record(
        self, request: ev.RunRequested, files: tuple[File, ...], listener: Listener | None, *, chosen_id: bool
    ) -> D | None:
        log = self._services.log
        self._dispatcher.require_open()
        while not (chosen_id and await self._is_known(request)):
            after, others = None, await Files(log, request).appends(files)
            if request.session is not None:
                after, join = await self._dispatcher.sessions.place(request)
                others.append(join)
            journal = Journal(log, request.model_copy(update={"after": after, "at": log.now()}))
            journal.begin(await journal.tenant.refresh())
            self._services.advice.consider(journal)
            try:
                await journal.commit(*(() if journal.state.ending else others))
            except db.Conflict:
                chosen_id = True
                continue
            if ending := journal.state.ending:
                if spans := spans_for(self._services, journal):
                    spans.close()
                raise Forbidden(ending.message)
            return await self._dispatcher.start(journal, listener)
        return None

    async def _is_known(self, request: ev.RunRequested) -> bool:
        if await self._services.log.store.head(RUNS + request.run) == db.EMPTY:
            return False
        if _identity((await Journal.load(self._services.log, request.run)).state.request) != _identity(
            request
        ):
            raise Conflict(f"The run id {request.run} is taken by a different request. Use a new one.")
        return True


def _identity(request: ev.RunRequested) -> object:
    user = request.user and (request.user.id, request.user.tenant)
    return (
        user,
        request.agent,
        request.prompt,
        request.own_words,
        request.files,
        request.session,
        request.scope,
        request.trial,
        request.gate,
        request.history,
        request.fork,
    )
