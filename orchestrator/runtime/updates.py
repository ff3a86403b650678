"""What a run's user may watch. No argument, result, reason or hidden name is in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from counterfoil.agents.messages import Emit
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.live import LiveRun


@dataclass(frozen=True, slots=True)
class Update:
    type: Literal["text", "reasoning", "retry", "tool_started", "tool_finished", "waiting", "question"]
    """After `retry`, the text of the agent's unfinished reply is void."""
    agent: str
    grant: str
    """Tells apart two agents of one name. The first agent's is `g1`."""
    text: str = ""
    tool: str | None = None
    call: str | None = None
    ok: bool | None = None
    cursor: str | None = field(default=None, compare=False)
    """From `watch`. Given as its `after`, it yields what follows this update."""


Listener = Callable[[Update], None]


class Publisher:
    """Tells a run's listeners of its replies as they arrive, and of its events once they are saved."""

    def __init__(self, journal: Journal, live: LiveRun) -> None:
        self.listeners: list[Listener] = []
        self._live = live
        self._journal, self._published = journal, journal.head.seq
        self._streamed: set[str] = set()
        """The agents whose latest reply has gone out in pieces."""

    def emitter(self, agent: AgentState) -> Emit | None:
        """For the agent's next reply. None if nobody listens."""
        grant = agent.grant.id
        self._streamed.discard(grant)
        if not self.listeners and not self._live.was_watched:
            return None
        keep = self._live.begin_reply(agent)

        def emit(kind: Literal["text", "reasoning"], text: str) -> None:
            self._streamed.add(grant)
            keep(kind, text)
            self._tell(Update(kind, agent.name, grant, text))

        return emit

    def publish(self) -> None:
        events = self._journal.events
        if self.listeners:
            for event in events[self._published :]:
                streamed = isinstance(event, ev.ModelReplied) and event.grant in self._streamed
                for update in updates(event, self._journal.state, streamed=streamed):
                    self._tell(update)
        self._published = len(events)

    def _tell(self, update: Update) -> None:
        for listener in self.listeners:
            listener(update)


def tell_of_events(listener: Listener, journal: Journal, *, after: int) -> None:
    """For those that another process has appended."""
    for event in journal.events[after:]:
        for update in updates(event, journal.state):
            listener(update)


def updates(event: ev.Event, state: State, *, streamed: bool = False) -> Iterator[Update]:
    """`streamed` says that a reply's text has already gone out in pieces."""
    if isinstance(event, ev.ModelReplied | ev.ModelPostponed):
        name = state.agents[event.grant].name
        if isinstance(event, ev.ModelPostponed):
            yield Update("retry", name, event.grant)
        elif not streamed and is_shown(event, state):
            if event.reply.reasoning:
                yield Update("reasoning", name, event.grant, event.reply.reasoning)
            if event.reply.text:
                yield Update("text", name, event.grant, event.reply.text)
    elif isinstance(event, ev.CallAllowed):
        yield _about_call("tool_started", event.call, state)
    elif isinstance(event, ev.CallReturned | ev.CallInterrupted):
        ok = isinstance(event, ev.CallReturned) and event.code is None
        yield _about_call("tool_finished", event.call, state, ok)
    elif isinstance(event, ev.ApprovalRequested):
        yield _about_call("waiting", event.call, state)
    elif isinstance(event, ev.QuestionAsked):
        call = state.calls[event.call]
        yield Update("question", call.agent.name, call.agent.grant.id, call.question or "", call=call.id)
    elif isinstance(event, ev.AgentEnded) and (text := checked_answer(event, state)):
        yield Update("text", state.agents[event.grant].name, event.grant, text)


def is_shown(event: ev.ModelReplied, state: State) -> bool:
    """A summary is not for the user, and of an agent with checks only the answer that passed them is."""
    agent = state.agents[event.grant]
    return not (event.summary or agent.is_checked or agent.is_below_checks)


def checked_answer(event: ev.AgentEnded, state: State) -> str:
    agent = state.agents[event.grant]
    has_passed = agent.is_checked and event.reason is None
    return agent.messages[-1].content if has_passed and not agent.is_below_checks else ""


def _about_call(
    kind: Literal["tool_started", "tool_finished", "waiting"],
    call_id: str,
    state: State,
    ok: bool | None = None,
) -> Update:
    call = state.calls[call_id]
    return Update(kind, call.agent.name, call.agent.grant.id, tool=call.tool, call=call_id, ok=ok)
