"""The Orchestrator: a facade with no logic of its own."""

import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio

from counterfoil.agents import Agent, Related
from counterfoil.agents.agent import Models
from counterfoil.credentials import Keys, Principal, Scope
from counterfoil.orchestrator.core.state import Status
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, Forbidden, SessionBusy
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.log.codec import Events
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal, checked_id
from counterfoil.orchestrator.log.log import Clock
from counterfoil.orchestrator.operations import (
    approvals,
    checkpoint,
    conversations,
    erase,
    forks,
    inbox,
    offers,
    questions,
    search,
    watch,
)
from counterfoil.orchestrator.operations.activity import Activity, activity
from counterfoil.orchestrator.operations.approval_request import ApprovalRequest, approval_request
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.code import Code
from counterfoil.orchestrator.operations.explain import Explanation, explain_call
from counterfoil.orchestrator.operations.export import export, read_recording
from counterfoil.orchestrator.operations.feed import FeedItem, feed
from counterfoil.orchestrator.operations.proofs import Proof, prove
from counterfoil.orchestrator.operations.proposal import Proposal
from counterfoil.orchestrator.operations.propose import propose
from counterfoil.orchestrator.operations.quotas import QuotaLeft, quotas_left
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.orchestrator.operations.relations import graph_at, reach
from counterfoil.orchestrator.operations.replay import Replay
from counterfoil.orchestrator.operations.replaying import replay_run
from counterfoil.orchestrator.operations.run_or_file import run_or_path
from counterfoil.orchestrator.operations.usage import By, GroupUsage, usage
from counterfoil.orchestrator.operations.verify import KeyChoice, Report, verify, verify_file
from counterfoil.orchestrator.operations.what_if import Sweep, WhatIf, what_if
from counterfoil.orchestrator.quota import Quota
from counterfoil.orchestrator.run import Call, Run, describe, describe_lightly
from counterfoil.orchestrator.runtime import commands, recovery
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.gates.gate import Gate
from counterfoil.orchestrator.runtime.gates.opening import Gates
from counterfoil.orchestrator.runtime.host import Deps, PermissionSource, outside_tools
from counterfoil.orchestrator.runtime.imported import Imported
from counterfoil.orchestrator.runtime.intake import Intake, RunRequest
from counterfoil.orchestrator.runtime.prompts import Prompt
from counterfoil.orchestrator.runtime.relations import AllRelations
from counterfoil.orchestrator.runtime.setup import Setup
from counterfoil.orchestrator.runtime.stream import Stream, stream
from counterfoil.orchestrator.runtime.temporal.settings import Temporal
from counterfoil.orchestrator.runtime.updates import Update
from counterfoil.orchestrator.viewer.page import page
from counterfoil.relations.listing import Listing
from counterfoil.relations.snapshot import Params
from counterfoil.relations.tuples import TupleLike
from counterfoil.store import Store

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from counterfoil.orchestrator.blocking import Blocking


class Orchestrator:
    """Runs agents for any number of users at once. Open it with `async with`.

    The first agent is the default entry. `store` is a path, a database URL or ":memory:". The signing
    key is made on first use in a file beside the database, unless `keys` gives it or its file.
    With `temporal`, runs are driven by `counterfoil worker` processes, and not by this one.
    With no agent, it works on a `store` that exists: it can do all but start and resume runs.
    """

    def __init__(
        self,
        *agents: Agent,
        store: str | os.PathLike[str] | Store = ":memory:",
        relation_model: str | Path | None = None,
        permission_source: PermissionSource | None = None,
        guards: Mapping[str, Related] | None = None,
        deps: Deps | None = None,
        max_depth: int = 3,
        limits: Limits | None = None,
        keys: Keys | str | os.PathLike[str] | None = None,
        issuer: str = "counterfoil",
        clock: Clock = time.time,
        models: Mapping[str, Models] | None = None,
        tracer_provider: "TracerProvider | None" = None,
        temporal: str | Temporal | None = None,
        quotas: Sequence[Quota] = (),
        meter_provider: "MeterProvider | None" = None,
    ) -> None:
        self._setup = Setup(
            agents=agents,
            store=store,
            relation_model=relation_model,
            permission_source=permission_source,
            guards=guards,
            deps=deps,
            max_depth=max_depth,
            limits=limits or Limits(),
            keys=keys,
            issuer=issuer,
            clock=clock,
            models=models,
            temporal=temporal,
            quotas=quotas,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
        )
        self._opened: tuple[Dispatcher[Any], Intake[Any], AsyncExitStack] | None = None

    async def __aenter__(self) -> Self:
        if self._opened:
            raise CounterfoilError("This orchestrator is open already. Share it, and open it only once.")
        async with AsyncExitStack() as stack:
            owner = await self._setup.dispatcher(stack)
            entry = self._setup.agents[0].name if self._setup.agents else ""
            self._opened = owner, Intake(owner, entry), stack.pop_all()
            self._gates = Gates(owner.services)
        return self

    async def __aexit__(self, *_: object) -> None:
        """Runs in flight are paused, and can be resumed."""
        owner, _intake, stack = self._parts
        async with stack:
            try:
                with anyio.CancelScope(shield=True):
                    await self._gates.close()
                    await owner.close()
            finally:
                self._opened = None

    def blocking(self) -> "Blocking":
        """For code that isn't async: `with Orchestrator(...).blocking() as app:`, and then no `await`."""
        from counterfoil.orchestrator.blocking import Blocking, LoopThread

        return Blocking(self, LoopThread(self))

    if not TYPE_CHECKING:  # so that a type checker refuses a plain `with` too

        def __enter__(self):
            raise TypeError("Write `async with Orchestrator(...)`, or `with Orchestrator(...).blocking()`.")

        def __exit__(self, *_):
            pass

    @property
    def _parts(self) -> tuple[Dispatcher[Any], Intake[Any], AsyncExitStack]:
        if not self._opened:
            raise CounterfoilError("This orchestrator is not open. Use it inside `async with`.")
        return self._opened

    @property
    def _owner(self) -> Dispatcher[Any]:
        return self._parts[0]

    @property
    def _intake(self) -> Intake[Any]:
        self._require_agents("start a run")
        return self._parts[1]

    def _require_agents(self, action: str) -> None:
        if not self._setup.agents:
            raise BadRequest(f"This orchestrator has no agent, so it can't {action}. Give it your agents.")

    @property
    def relations(self) -> AllRelations:
        return AllRelations(self._owner.services.tenants, "default")

    async def run(
        self,
        prompt: Prompt,
        *,
        user: Principal | None = None,
        session: str | None = None,
        agent: str | None = None,
        scope: Scope | None = None,
        context: Any = None,
        run_id: str | None = None,
        history: Imported | None = None,
    ) -> Run:
        """Run until there is an answer, or until only a person can move the run on.

        `context` is the host's JSON data: it is logged, and never reaches a model. The same `run_id`
        again gives that run. If this call is cancelled, the run stops where it is and can be resumed.
        `history` starts a new session from messages that were kept elsewhere.
        """
        return await self._run(
            RunRequest(prompt, user, session, agent, scope, context, run_id, history=history)
        )

    def stream(
        self,
        prompt: Prompt,
        *,
        user: Principal | None = None,
        session: str | None = None,
        agent: str | None = None,
        scope: Scope | None = None,
        context: Any = None,
        run_id: str | None = None,
        history: Imported | None = None,
    ) -> AbstractAsyncContextManager[Stream]:
        """Like `run`, with updates that are safe to forward to the user. Leaving early cancels the run."""
        asked = RunRequest(prompt, user, session, agent, scope, context, run_id, history=history)
        return stream(self._owner, self._intake, asked, self._answer)

    async def submit(
        self,
        prompt: Prompt,
        *,
        user: Principal | None = None,
        session: str | None = None,
        agent: str | None = None,
        scope: Scope | None = None,
        context: Any = None,
        run_id: str | None = None,
        history: Imported | None = None,
        stream: bool = False,
    ) -> Run:
        """Like `run`, but return as soon as the request is durable. `wait` gives the outcome.

        `stream` has the model stream from the start, for a `watch` that joins later.
        """
        asked = RunRequest(prompt, user, session, agent, scope, context, run_id, history=history)
        run_id, _ = await self._intake.admit(asked, (lambda _: None) if stream else None)
        return await self.get(run_id)

    async def trial(
        self,
        prompt: Prompt,
        *,
        by: Principal,
        reason: str,
        agent: str | None = None,
        context: Any = None,
    ) -> Run:
        """An administrator's run, with relation checks waived and read-only tools only.

        `by` needs the permission `counterfoil:trial`, as well as each tool's own.
        """
        if not commands.checked_reason(reason).strip():
            raise BadRequest("A trial run needs a reason, which is logged.")
        return await self._run(RunRequest(prompt, by, agent=agent, context=context, trial=reason))

    async def fork(
        self,
        run_id: str,
        *,
        at: int | None = None,
        prompt: Prompt | None = None,
        session: str | None = None,
        dry: bool = False,
        user: Principal | None = None,
        fork_id: str | None = None,
        wait: bool = True,
    ) -> Run:
        """A new run on today's code, with a run's conversation up to its event `at`, or up to its start.

        With `dry`, no tool runs. `user` has to be the run's own, with the permissions that they hold today.
        `fork_id` is as `run_id` is to `run`. Without `wait` it returns at once, for a `watch` to follow.
        """
        outside_tools("start a run")
        asked = await forks.fork_request(
            self._owner.services, run_id, at=at, prompt=prompt, session=session, dry=dry, user=user
        )
        asked = replace(asked, run_id=fork_id)
        if wait:
            return await self._run(asked)
        fork_id, _ = await self._intake.admit(asked, lambda _: None)
        return await self.get(fork_id)

    async def open(
        self,
        *,
        user: Principal | None = None,
        agent: str | None = None,
        scope: Scope | None = None,
        prompt: Prompt = "",
        context: Any = None,
        run_id: str | None = None,
        client: str | None = None,
    ) -> Gate:
        """A gate for an agent that works in another program, which `client` names in the log.

        The same `run_id` opens the same gate, in any process. A `prompt` is then the user's next message.
        """
        request = self._intake.checked(RunRequest(prompt, user, None, agent, scope, context, run_id))
        return await self._gates.open(request, client)

    async def _run(self, asked: RunRequest) -> Run:
        run_id, drive = await self._intake.admit(asked)
        return self._answer(await self._owner.settle(run_id, drive=drive))

    def _answer(self, journal: Journal) -> Run:
        if blocker := journal.state.blocked_by:
            raise SessionBusy(blocker)
        if journal.state.ending and journal.state.ending.reason == "forbidden":
            raise Forbidden(journal.state.ending.message)
        return self._describe(journal, lightly=True)

    def _describe(self, journal: Journal, *, lightly: bool = False) -> Run:
        agents, files = self._owner.services.toolkit.agents, Files(journal.log, journal.state.request)
        build = describe_lightly if lightly else describe
        return build(journal.state, Events(journal.events.items), agents, files)

    async def get(self, run_id: str) -> Run:
        """One run as it stands."""
        return self._describe(await Journal.load(self._owner.log, run_id, trusted=False))

    async def wait(self, run_id: str) -> Run:
        """Wait until a run has ended or waits for a person. Cancelling this leaves the run going."""
        outside_tools("wait for a run")
        return self._describe(await self._owner.settle(checked_id(run_id), caller=False), lightly=True)

    async def wait_for_change(self, run: Run) -> None:
        """Wait until a run has gone on from how you got it, as when an approver answers. It only reads."""
        outside_tools("wait for a run")
        await watch.wait_for_change(self._owner, run.id, len(run.events))

    def watch(self, run_id: str, *, after: str | None = None) -> AsyncGenerator[Update, None]:
        """A run's updates, past ones first, until it ends or waits. It neither drives the run nor cancels it.

        `after` is the `cursor` of the last update that you have.
        """
        return watch.watch(self._owner, run_id, after)

    async def transcript(
        self, session: str, *, user: Principal, before: str | None = None, limit: int = 20
    ) -> list[conversations.Said]:
        """What this user and the entry agent said in the session's last `limit` runs, oldest first.

        For the page before, give the first message's `run_id` as `before`.
        """
        return await conversations.transcript(self._owner.log, session, user, before, limit)

    async def sessions(
        self, *, user: Principal, before: str | None = None, limit: int = 20
    ) -> list[conversations.Session]:
        """This user's sessions, the latest used first. `before` is the last `run_id` of the page before."""
        return await conversations.sessions(self._owner.log, user, before, limit)

    async def resume(self, run_id: str) -> Run:
        """Carry on a run after an approval or a crash. One that another process drives is left to it."""
        outside_tools("resume a run")
        return self._describe(await self._owner.settle(checked_id(run_id), follow=False))

    async def recover(self) -> list[Run]:
        """Carry on every run that can move and has no live driver."""
        outside_tools("resume a run")
        self._require_agents("resume a run")
        return await recovery.recover(self._owner, lambda journal: self._describe(journal, lightly=True))

    async def approvals(
        self, *, by: Principal, after: str | None = None, limit: int | None = None
    ) -> list[Call]:
        """The waiting calls that this user may answer, oldest first.

        For the next page, give the last call as `after=f"{call.run_id}/{call.id}"`.
        """
        tenant = commands.checked_user(by).tenant
        found = await inbox.waiting_calls(self._owner.services, tenant, by, after, limit)
        return [waiting.call for waiting in found]

    async def approval(self, run_id: str, pending_id: str, *, by: Principal) -> ApprovalRequest:
        """For a user who may answer a request: what they need to decide it, and what became of it."""
        services, by = self._owner.services, commands.checked_user(by)
        return await approval_request(services, run_id, checked_id(pending_id, "call"), by)

    async def approve(
        self,
        run_id: str,
        pending_id: str,
        *,
        by: Principal,
        reason: str = "",
        arguments: Mapping[str, Any] | None = None,
    ) -> Run:
        """Record the answer. `resume` then carries on the run, if it had stopped to wait.

        `arguments` replace the call's own of the same names. If they are refused, the call goes on waiting.
        """
        return await self._reply(run_id, pending_id, by, reason, approved=True, changes=arguments)

    async def reject(self, run_id: str, pending_id: str, *, by: Principal, reason: str = "") -> Run:
        """Record the answer. The model is told the reason."""
        return await self._reply(run_id, pending_id, by, reason, approved=False)

    async def answer(self, run_id: str, question_id: str, text: Prompt, *, by: Principal) -> Run:
        """Record the user's answer to a question. `resume` then carries on the run, if it had stopped."""
        outside_tools("answer a question")
        services, by = self._owner.services, commands.checked_user(by)
        return await self._told(await questions.answer(services, run_id, question_id, text, by))

    async def _reply(
        self,
        run_id: str,
        call: str,
        by: Principal,
        reason: str,
        *,
        approved: bool,
        changes: Mapping[str, Any] | None = None,
    ) -> Run:
        outside_tools("answer an approval request")
        services, by = self._owner.services, commands.checked_user(by)
        answering = partial(approvals.answer, services, run_id, checked_id(call, "call"), by)
        return await self._told(await answering(approved=approved, reason=reason, changes=changes))

    async def revoke(
        self, run_id: str, grant_id: str | None = None, *, by: Principal | None = None, reason: str = ""
    ) -> Run:
        """Stop a grant's whole subtree; by default the root's. `by` is recorded, not checked."""
        grant_id = None if grant_id is None else checked_id(grant_id, "grant")
        return await self._told(
            await commands.revoke(self._owner.log, run_id, grant_id, commands.id_of(by), reason)
        )

    async def cancel(self, run_id: str, *, by: Principal | None = None, reason: str = "") -> Run:
        """End a run, unless it has ended. `by` is recorded, not checked."""
        return await self._told(await commands.cancel(self._owner.log, run_id, commands.id_of(by), reason))

    async def _told(self, journal: Journal) -> Run:
        self._gates.notify(journal.state)
        await self._owner.notify(journal)
        return self._describe(journal)

    async def runs(
        self,
        *,
        user: Principal | str | None = None,
        tenant: str | None = None,
        session: str | None = None,
        agent: str | None = None,
        client: str | None = None,
        status: Status | None = None,
        tool: str | None = None,
        had: search.Had | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: str | None = None,
        limit: int = 20,
    ) -> list[Run]:
        """The runs that match all that is given, newest first. `before` is the last id of the page before."""
        query = search.Query(
            user=user,
            tenant=tenant,
            session=session,
            agent=agent,
            client=client,
            status=status,
            tool=tool,
            had=had,
            since=since,
            until=until,
        )
        return [self._describe(found) for found in await search.runs(self._owner.log, query, before, limit)]

    async def calls(
        self,
        *,
        object: str | None = None,
        allowed: bool | None = None,
        reason: str | None = None,
        user: Principal | str | None = None,
        tenant: str | None = None,
        session: str | None = None,
        agent: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: str | None = None,
        limit: int | None = 20,
    ) -> list[search.FoundCall]:
        """The calls, allowed and denied, that match all that is given, newest first.

        `before` is the last `cursor` of the page before. With `limit=None` there is only one page.
        """
        query = search.Query(
            user, tenant, session, agent, tool, since, until, allowed=allowed, object=object, reason=reason
        )
        return await search.calls(self._owner.log, query, before, limit)

    def feed(self, *, after: str | None = None, follow: bool = False) -> AsyncGenerator[FeedItem, None]:
        """The events of all runs. A reader that starts again `after` its last `cursor` misses none."""
        return feed(self._owner.log, after, follow=follow)

    async def explain(self, run_id: str | os.PathLike[str], call_id: str) -> Explanation:
        """Each check of a call's latest verdict, in a run or in the exported file at a `Path`."""
        return await anyio.to_thread.run_sync(
            explain_call, await self._recording(run_id), checked_id(call_id, "call")
        )

    async def view(self, run_id: str | os.PathLike[str], *, internals: bool = True) -> str:
        """A run, or the exported file at a `Path`, as the HTML of one self-contained page.

        Without `internals` it is for the run's own user, and has no instructions, results or proofs.
        """
        recording = await self._recording(run_id, messages=internals)
        return await anyio.to_thread.run_sync(page, recording, internals)

    async def prove(
        self, subject: str, relation: str, object: str, *, tenant: str = "default", params: Params = None
    ) -> Proof:
        """A relation check, with the tuples behind it or those that it missed. It is for operators."""
        graph, now = await graph_at(self._owner.log, tenant, None)
        return prove(graph, (subject, relation, object), params, now)

    async def reach(
        self,
        subject: str,
        relation: str,
        object: str,
        *,
        tenant: str = "default",
        params: Params = None,
        limit: int | None = None,
    ) -> Listing:
        """A subject's objects, or an object's subjects: give a type at the end to list. It only reads."""
        graph, now = await graph_at(self._owner.log, tenant, None)
        return reach(graph, (subject, relation, object), params, now, limit)

    async def permissions(self, user: Principal, wanted: Iterable[str]) -> frozenset[str]:
        """Those of the wanted permissions that a user holds now. A permission source is asked."""
        return await self._owner.services.host.permissions(commands.checked_user(user, "user"), wanted)

    async def activity(
        self,
        *,
        tenant: str = "default",
        step: timedelta = timedelta(days=1),
        periods: int = 7,
        max_seconds: float | None = None,
    ) -> Activity:
        """A tenant's runs, calls, denials, approvals and tokens in each of the last periods, in UTC.

        The first call in a process reads the runs. After `max_seconds` it gives the newest figures, and
        the next call goes on from there.
        """
        return await activity(self._owner.log, tenant, step, periods, max_seconds)

    async def offers(self, user: Principal) -> offers.Offers:
        """What each agent would be offered in this user's run, and why the rest would be hidden."""
        return await offers.offers(self._owner.services, user)

    async def usage(
        self,
        *,
        by: By | Sequence[By] = "tenant",
        tenant: str | None = None,
        user: Principal | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[GroupUsage]:
        """The model tokens that were spent in a period, failed attempts included, the largest group first."""
        return await usage(self._owner.log, by, search.Query(user, tenant, since=since, until=until))

    async def quotas(self, user: Principal | None, *, at: datetime | None = None) -> list[QuotaLeft]:
        """What this user, and their tenant, have left of each quota, or had left `at` an earlier time."""
        return await quotas_left(self._owner.log, self._owner.services.catalogue, user, at)

    async def verify(
        self,
        run_id: str | os.PathLike[str] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        keys: KeyChoice = None,
    ) -> Report:
        """Check that the whole log, one run or the exported file at a `Path` is as it was written.

        `checkpoint` is the text of one or more, or their file. `keys` replaces this orchestrator's own
        with public keys kept elsewhere or, given as "log", with those that the log has published.
        """
        if isinstance(run_id, os.PathLike):
            return await anyio.to_thread.run_sync(verify_file, run_id, keys, checkpoint)
        return await verify(self._owner.log, run_id, keys, checkpoint)

    async def checkpoint(self) -> str:
        """A signed line to keep elsewhere. With it, `verify` finds what was deleted or rolled back."""
        return str(await checkpoint.take(self._owner.log))

    async def erase(
        self,
        *,
        user: Principal | str | None = None,
        tenant: str | None = None,
        older_than: timedelta | datetime | None = None,
        dry_run: bool = False,
        confirm: Callable[[erase.Erasure], bool] | None = None,
    ) -> erase.Erasure:
        """Erase the finished sessions and runs that match all that is given. This can't be undone.

        `confirm` is shown exactly what will go, and has to return True.
        """
        return await erase.erase_matching(
            self._owner.log, user=user, tenant=tenant, older_than=older_than, dry_run=dry_run, confirm=confirm
        )

    async def replay(self, source: str | os.PathLike[str], against_code: bool = False) -> Replay:
        """Derive a run's decisions again, and compare. An exported file needs no open orchestrator."""
        recording = await self._recording(await self._run_or_path(source), despite_seal=True)
        if not against_code:
            return await replay_run(recording, None)
        self._require_agents("replay against its code")
        async with self._code() as code:
            return await replay_run(recording, code)

    async def what_if(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        model: str | Path | None = None,
        add: Iterable[TupleLike] = (),
        remove: Iterable[TupleLike] = (),
        without: str | Iterable[str] = (),
        tenant: str | None = None,
        since: datetime | None = None,
        user: Principal | str | None = None,
        limit: int | None = None,
    ) -> WhatIf:
        """Judge past calls again, under today's code and the changes given.

        `source` is a run's id or an exported file. Without one, `tenant`, `user` and `since` pick among
        all runs, and `limit` keeps the newest. With one they are ignored, so they check no access.
        """
        async with self._code() as code:
            changes = Changes(code, model, add, remove, without)
            query = search.Query(user=user, tenant=tenant, since=since)
            if source is not None:
                return what_if(await self._recording(await self._run_or_path(source)), changes)
            log = self._owner.log
            return await Sweep(log, search.newest_run_ids(log, query, limit), changes).what_if(strict=True)

    async def propose(
        self,
        run_ids: Iterable[str] | None = None,
        *,
        user: Principal | str | None = None,
        tenant: str | None = None,
        session: str | None = None,
        agent: str | None = None,
        status: Status | None = None,
        tool: str | None = None,
        had: search.Had | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        window: timedelta | None = None,
        others: int = 1000,
    ) -> Proposal:
        """The narrowest scopes and quotas that would have allowed these runs' calls. It changes nothing.

        Give the runs' ids, or the filters of `runs`. `window` adds quotas per user over that span.
        The proposal is tried on the newest `others` of the other runs too.
        """
        query = search.Query(user, tenant, session, agent, tool, since, until, status, had)
        async with self._code() as code:
            return await propose(self._owner.log, code, run_ids, query, window, others)

    async def export(
        self,
        run_id: str,
        path: str | os.PathLike[str],
        *,
        model: str | Path | None = None,
        add: Iterable[TupleLike] = (),
        remove: Iterable[TupleLike] = (),
    ) -> None:
        """Write a run to one signed file, with enough of the graph for today's code and the changes given."""
        async with self._code() as code:
            await export(
                self._owner.log, run_id, Path(path), [Changes(code), Changes(code, model, add, remove)]
            )

    async def _run_or_path(self, source: str | os.PathLike[str]) -> str | Path:
        return await run_or_path(source, self._owner.log if self._opened else None)

    async def _recording(
        self, source: str | os.PathLike[str], *, messages: bool = False, despite_seal: bool = False
    ) -> Recording:
        if isinstance(source, os.PathLike):
            return await anyio.to_thread.run_sync(read_recording, source)
        return await Recording.load(
            self._owner.log, checked_id(source), messages=messages, despite_seal=despite_seal
        )

    @asynccontextmanager
    async def _code(self) -> AsyncIterator[Code | None]:
        """Today's code. Without an agent there is none, and runs are judged by the code that they had."""
        if not self._setup.agents:
            yield None
        elif self._opened:
            services = self._owner.services
            yield Code.of(services.toolkit, services.catalogue, services.tenants.model, services.host)
        else:
            async with AsyncExitStack() as stack:
                yield Code.of(*await self._setup.code(stack), self._setup.host())

    async def jwks(self) -> dict[str, Any]:
        """The public keys that services verify tokens with."""
        keys = (await self._owner.services.write_access()).keys
        keys.refresh()
        return keys.jwks()


# What the command line and the server need beyond the public API. None of it is exported.


def setup_of(app: Orchestrator) -> Setup:
    return app._setup


def replace_setup(app: Orchestrator, setup: Setup) -> None:
    """For `--db` and `--keys`, before the orchestrator is opened."""
    app._setup = setup


def is_open(app: Orchestrator) -> bool:
    return app._opened is not None


def code_of(app: Orchestrator) -> AbstractAsyncContextManager[Code | None]:
    return app._code()


def dispatcher_of(app: Orchestrator) -> Dispatcher[Any]:
    """An open orchestrator's, and through it the log and the services."""
    return app._owner
