"""A run, as its caller sees it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from counterfoil.agents.agent import Agent
from counterfoil.agents.files import File
from counterfoil.agents.messages import Usage
from counterfoil.credentials import Grant, Principal
from counterfoil.orchestrator.core.evolve import begin, evolve
from counterfoil.orchestrator.core.known import in_words
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import ROOT, CallState, State, Status
from counterfoil.orchestrator.events import Event, Target
from counterfoil.orchestrator.log.codec import Events
from counterfoil.orchestrator.log.files import Files

_FROM_EVENTS = frozenset(
    {"events", "user", "usage", "questions", "grants", "calls", "denials", "pending", "unknown", "__dict__"}
)
MOST_BYTES_FOLDED_LATER = 50_000
"""Decoding and folding them blocks the event loop."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    id: str
    run_id: str
    user: Principal | None
    agent: str
    grant: str
    tool: str
    arguments: Mapping[str, Any]
    """As they were checked. For a call refused before coercion, as the model sent them, if readable."""
    at: datetime
    objects: tuple[str, ...] = ()
    reason: str | None = None
    """Why it was denied: a stable code."""
    detail: str = ""
    """For the operator: why it was denied or failed, or which of its targets are not known."""
    result: Any = None
    code: int | None = None
    """The error code that the model got. None after a success, and while there is no result."""
    expires_at: datetime | None = None
    """When its approval request lapses."""
    targets: tuple[Target, ...] = ()
    """The values that had to be known for it to run unasked, each with where it came from."""
    original_arguments: Mapping[str, Any] | None = None
    """The requester's own, if an approver changed them."""
    dry: bool = False
    """It is of a dry fork, so its tool did not run."""
    files: tuple[File, ...] = ()
    """Those that its result describes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    id: str
    run_id: str
    agent: str
    grant: str
    text: str
    """A model wrote it, so show it as text."""
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    user: Principal | None
    agent: str
    session: str | None
    prompt: str
    files: tuple[File, ...] = ()
    """Those of its prompt."""
    status: Status
    output: Any
    """The answer, once the run has completed."""
    error: str | None
    reason: str | None
    """Why it failed or was cancelled: a stable code."""
    usage: Usage
    requested_at: datetime
    trial: str | None
    """The reason given, if this was an administrator's trial run."""
    client: str | None = None
    """The program whose gate this is, if it gave its name."""
    forked_from: str | None = None
    dry: bool = False
    """It is a fork in which no tool runs."""
    questions: list[Question] = field(default_factory=list, repr=False)
    """Those that wait for the user's answer."""
    grants: list[Grant] = field(repr=False)
    """One for each agent, the root first."""
    calls: list[Call] = field(repr=False)
    """The tool calls that were allowed to start."""
    denials: list[Call] = field(repr=False)
    pending: list[Call] = field(repr=False)
    """The calls that wait for an approval."""
    unknown: list[Call] = field(repr=False)
    """The calls that were interrupted and may have had their effect."""
    events: Sequence[Event] = field(repr=False)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            """Completes a run from `describe_lightly`, also for `vars(run)`."""
            stored = object.__getattribute__(self, "__dict__")
            if name in _FROM_EVENTS and (bodies := stored.get("_bodies")):
                events = Events(bodies)
                state = begin(events[0])
                for event in events:
                    evolve(state, event)
                whole = stored | _details(state, None) | {"events": Events(bodies)}  # none of them decoded
                del whole["_bodies"]
                object.__setattr__(self, "__dict__", whole)  # at once, since another thread may be reading
            return object.__getattribute__(self, name)


def describe(state: State, events: Sequence[Event], agents: Mapping[str, Agent], files: Files) -> Run:
    return Run(**_outline(state, agents, files), **_details(state, files), events=events)


def describe_lightly(state: State, events: Events, agents: Mapping[str, Agent], files: Files) -> Run:
    """The same run, but a short one derives its details from its events when they are first asked for.

    A caller may hold thousands, whose details would make every full garbage collection stall the event loop.
    """
    # An event that is decoded already has no known size, and would keep the run heavy anyway.
    size = sum(len(item) if isinstance(item, bytes) else math.inf for item in events.items)
    if size > MOST_BYTES_FOLDED_LATER or any(_files_of(call) for call in state.calls.values()):
        return describe(state, events, agents, files)
    run = object.__new__(Run)
    # A tuple of bytes, which the collector stops looking into.
    vars(run).update(_outline(state, agents, files), _bodies=tuple(events.items))
    return run


def _outline(state: State, agents: Mapping[str, Agent], files: Files) -> dict[str, Any]:
    request, ending = state.request, state.ending
    return {
        "id": state.id,
        "agent": request.agent,
        "session": request.session,
        "prompt": request.prompt,
        "files": files.readable(request.files),
        "status": state.status,
        "output": _output(state, agents.get(request.agent)),
        "error": ending.message if ending else None,
        "reason": ending.reason if ending else None,
        "requested_at": moment(request.at),
        "trial": request.trial,
        "client": request.client,
        "forked_from": request.fork.run if request.fork else None,
        "dry": request.dry,
    }


def _details(state: State, files: Files | None) -> dict[str, Any]:
    calls = [(call, describe_call(state, call, files)) for call in state.calls.values()]
    return {
        "user": state.request.user,
        "usage": state.usage,
        "questions": [_question(state, call) for call in state.waiting.values() if call.question is not None],
        "grants": [agent.grant for agent in state.agents.values()],
        "calls": [shown for call, shown in calls if call.attempts],
        "denials": [shown for call, shown in calls if call.denial],
        "pending": [shown for call, shown in calls if call.phase == "waiting" and call.question is None],
        "unknown": [shown for call, shown in calls if call.unknown],
    }


def _question(state: State, call: CallState) -> Question:
    return Question(
        id=call.id,
        run_id=state.id,
        agent=call.agent.name,
        grant=call.agent.grant.id,
        text=call.question or "",
        expires_at=moment(call.expires_at or 0),
    )


def _output(state: State, agent: Agent | None) -> Any:
    if state.status != "completed":
        return None
    output = state.agents[ROOT].output
    try:
        return agent.load_output(output) if agent else output
    except Exception:  # the output type has changed since: the run must still open, so give the data
        return output


def describe_call(state: State, call: CallState, files: Files | None = None) -> Call:
    outcome = call.denial or call.returned
    return Call(
        id=call.id,
        run_id=state.id,
        user=state.request.user,
        agent=call.agent.name,
        grant=call.agent.grant.id,
        tool=call.tool,
        arguments=call.shown_arguments,
        at=moment(call.at),
        objects=call.objects,
        reason=call.denial.reason if call.denial else None,
        detail=outcome.detail if outcome else in_words(t for t in call.targets if not t.known),
        result=call.returned.result if call.returned else None,
        code=_error_code(call),
        targets=call.targets,
        original_arguments=call.original_arguments,
        dry=state.request.dry,
        files=files.readable(_files_of(call)) if files else _files_of(call),
        expires_at=moment(call.expires_at) if call.expires_at else None,
    )


def _files_of(call: CallState) -> tuple[File, ...]:
    return call.returned.files if call.returned else ()


def _error_code(call: CallState) -> int | None:
    if outcome := call.denial or call.returned:
        return outcome.code
    if call.phase == "settled" and call.attempts:  # it was interrupted
        return 504
    return None
