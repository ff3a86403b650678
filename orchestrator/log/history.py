"""A session's conversation, put together from its runs."""

from collections import OrderedDict
from typing import NamedTuple

from counterfoil.agents.messages import Message
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log

REMEMBERED_SESSIONS = 256


class History(NamedTuple):
    messages: tuple[Message, ...] = ()
    digest: str = ""
    turn: int = 0


class Histories:
    """An ended run never changes, so the history up to it can be remembered."""

    def __init__(self, log: Log, *, trusted: bool = True) -> None:
        self._log, self._trusted = log, trusted
        self._known: OrderedDict[str, History] = OrderedDict()

    def knows(self, run_id: str) -> bool:
        return run_id in self._known

    def remember(self, state: State) -> None:
        after = state.request.after
        if state.request.session and state.ending and (after is None or after in self._known):
            self._extend(after, [state])

    async def through(self, run_id: str | None) -> History:
        """Up to and including a run. It must have ended, and so must all before it."""
        states: dict[str, State] = {}
        while run_id is not None and run_id not in self._known and run_id not in states:
            states[run_id] = (await Journal.load(self._log, run_id, trusted=self._trusted)).state
            run_id = states[run_id].request.after
        return self._extend(run_id, list(reversed(states.values())))

    def _extend(self, known: str | None, states: list[State]) -> History:
        history = self._known.get(known or "", History())
        if not states:
            return history
        if roots := [state.agents[ROOT] for state in states if state.agents]:
            messages = (*history.messages, *(message for root in roots for message in root.messages))
            history = History(messages, roots[-1].history, roots[-1].turn)
        self._known.pop(known or "", None)
        self._known[states[-1].id] = history
        if len(self._known) > REMEMBERED_SESSIONS:
            self._known.popitem(last=False)
        return history
