"""What a run's user may watch. No argument, result, reason or hidden name is in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State


@dataclass(frozen=True, slots=True)
class Update:
    type: Literal["text", "reasoning", "retry", "tool_started", "tool_finished", "waiting"]
    """After `retry`, the text of the agent's unfinished reply is void."""
    agent: str
    grant: str
    """Tells apart two agents of one name. The first agent's is `g1`."""
    text: str = ""
    tool: str | None = None
    call: str | None = None
    ok: bool | None = None


Listener = Callable[[Update], None]


def updates(event: ev.Event, state: State, *, streamed: bool = False) -> Iterator[Update]:
    """`streamed` says that a reply's text has already gone out in pieces."""
    if isinstance(event, ev.ModelReplied | ev.ModelPostponed):
        name = state.agents[event.grant].name
        if isinstance(event, ev.ModelPostponed):
            yield Update("retry", name, event.grant)
        elif not streamed:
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


def _about_call(
    kind: Literal["tool_started", "tool_finished", "waiting"],
    call_id: str,
    state: State,
    ok: bool | None = None,
) -> Update:
    call = state.calls[call_id]
    return Update(kind, call.agent.name, call.agent.grant.id, tool=call.tool, call=call_id, ok=ok)
