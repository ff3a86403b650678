"""What the books on a gate hold, beyond those on any run."""

import json
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile

from tests.simulator.checkers.ledger import Call


@dataclass(eq=False, kw_only=True)
class OutsideCall(Call):
    """One that an outside agent opened."""

    request: object
    holder: object
    """The process that does its jobs. None while it is parked."""
    claimed_since_approval: bool = False
    told: list = field(default_factory=list)
    """Each final reply that a caller got."""


@dataclass
class GateBooks:
    outside_agents: set = field(default_factory=set)
    keys: dict = field(default_factory=dict)
    """The calls, by grant and key."""
    offers: dict = field(default_factory=dict)
    """By grant, the last one logged."""
    filters: list = field(default_factory=list)
    """Each time that a filter ran."""
    prompts: list = field(default_factory=list)
    askings: list = field(default_factory=list)
    """The facts of the calls whose callers have not had their replies."""


def gate_of(run):
    return vars(run).setdefault("gate", GateBooks())


def decisions_on(books, run):
    """Those on the current input, which the checkers have yet to read."""
    _, *later = dropwhile(lambda event: event is not run.input, books.append.events)
    return list(takewhile(lambda event: "at" not in event, later))


def outside_call_above(agent):
    """The delegation that one of our own agents works for."""
    while True:
        call = next(call for call in agent.parent.own_calls.values() if call.child is agent)
        if isinstance(call, OutsideCall):
            return call
        agent = agent.parent


def outside_call_of(call):
    return call if isinstance(call, OutsideCall) else outside_call_above(call.agent)


def calls_below(call):
    """The call and, if one of our own agents works for it, all of that agent's."""
    yield call
    if call.child and not (isinstance(call, OutsideCall) and call.request.outside):
        for below in call.child.own_calls.values():
            yield from calls_below(below)


def is_identical(request, other):
    def content(text):
        try:
            return json.dumps(json.loads(text), sort_keys=True)
        except ValueError:
            return text

    same_tool = (request.tool, request.outside) == (other.tool, other.outside)
    return same_tool and content(request.text) == content(other.text)


def is_repeat_of(asking, call):
    """Whether a caller asked for just this call. One without a key may mean any that is identical."""
    same_place = (asking.grant, asking.call.key) == (call.agent.id, call.request.key)
    return same_place and is_identical(asking.call, call.request)
