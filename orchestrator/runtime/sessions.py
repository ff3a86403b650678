"""A session's runs go one at a time, in the order that they arrived."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Gone, SessionBusy
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.copies import last_joined
from counterfoil.orchestrator.log.history import Histories
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import SessionJoined, session_stream
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.jobs import Opening


class Sessions:
    def __init__(self, log: Log, settle: Callable[[str], Awaitable[Journal]], limits: Limits) -> None:
        self._log, self._settle = log, settle
        self.histories = Histories(log, limits.max_session_cache_bytes)

    async def place(self, request: ev.RunRequested) -> tuple[str | None, db.Append]:
        """The run that a new one comes after, and the append that puts it there."""
        if request.user is None or request.session is None:
            raise BadRequest("A session belongs to a user. Give user=, or leave session= out.")
        stream = session_stream(request.user, request.session)
        last, head = await last_joined(self._log.streams, stream)
        after = None
        if last:
            after = last.run
            if request.history or request.fork:
                raise Conflict(
                    f"Session {request.session!r} has begun already, and has a history of its own. "
                    "Give history= or a fork a new session."
                )
            if (last.agent, last.scope) != (request.agent, request.scope):
                raise Conflict(
                    f"Session {request.session!r} began with another agent or scope, and its history may "
                    "hold what this one must not see. Use another session. To take along what was said, "
                    "without the tools' results, give it history=await app.transcript(session, user=user)."
                )
            with suppress(Gone):  # the session was erased just now, so the append will conflict
                await self._refuse_if_waiting(after)
        joined = SessionJoined(run=request.run, agent=request.agent, scope=request.scope)
        return after, db.Append(stream, head, [db.Entry(encode(joined))], self._log.now())

    async def _refuse_if_waiting(self, run_id: str | None) -> None:
        while run_id and not self.histories.knows(run_id):
            state = (await Journal.load(self._log, run_id)).state
            if not state.can_move(self._log.now()) and not state.ending:
                raise SessionBusy(run_id)
            # A queued run finds out for itself, and then so do those behind it.
            run_id = state.request.after if state.ending and not state.start else None

    async def open(self, state: State, fence: ev.Fence, catalogue: str, blocker: str | None) -> Opening:
        """The input that sets a run going, once `wait_for_turn` has given `blocker`."""
        if blocker and not state.start:
            return Opening(ev.SessionBlocked(by=blocker))
        agent = self._log.catalogues[catalogue].agents.get(state.request.agent)
        history = await self.histories.before(state, agent)
        if state.start:
            return Opening(ev.RunResumed(fence=fence, catalogue=catalogue), history.messages)
        started = ev.RunStarted(fence=fence, catalogue=catalogue, history=history.digest, turn=history.turn)
        return Opening(started, history.messages)

    def must_look_ahead(self, run_id: str | None) -> bool:
        """False if there is no run ahead, or it is known to have ended."""
        return run_id is not None and not self.histories.knows(run_id)

    async def wait_for_turn(self, run_id: str | None) -> str | None:
        """See a run and those ahead of it to their ends, carrying on any whose driver died.

        Gives one that waits for a person, which blocks the session.
        """
        while run_id and self.must_look_ahead(run_id):
            state = (await self._settle(run_id)).state
            if state.status == "waiting":
                return run_id
            if not state.ending:
                reason = "Its caller went away, and the session moved on."
                await commands.cancel(self._log, run_id, None, reason, only_if=lambda state: state.abandoned)
            else:
                self.histories.remember(state)
                run_id = None if state.start else state.request.after
        return None
