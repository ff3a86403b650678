"""A run's state. Only `evolve` changes it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic_core import from_json

from counterfoil.agents.messages import CallMade, Message, Usage
from counterfoil.credentials import Claims, Grant, Principal
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.rules import Rules
from counterfoil.orchestrator.quota import Spending

Status = Literal["queued", "running", "waiting", "open", "completed", "failed", "cancelled"]
NOT_ENDED = ("queued", "running", "waiting", "open")
T = TypeVar("T")
ROOT = "g1"
_NO_USAGE = Usage()


@dataclass(slots=True, eq=False)
class AgentState:
    grant: Grant
    parent: "AgentState | None"
    call: "CallState | None"
    instructions: str | None
    history: str = ""
    turn: int = 0
    messages: list[Message] = field(default_factory=list)
    """Those of this run alone."""
    has_files: bool = False
    """In any of those."""
    offer: ev.ToolsOffered | None = None
    job: "Job | None" = None
    open_calls: dict[str, "CallState"] = field(default_factory=dict)
    """Its calls that have no result yet."""
    awaited: list["CallState"] = field(default_factory=list)
    """The calls of its model's latest reply, until they all have results."""
    requests: int = 0
    replies: int = 0
    failures: list[ev.ModelFailed] = field(default_factory=list)
    """Since its last reply."""
    model: int = 0
    """Which of its models is in use."""
    unchecked: list[Message] = field(default_factory=list)
    """Its prompt and the user's answers, until the host's checks have passed them."""
    checking: Literal["prompt", "answer"] | None = None
    is_checked: bool = False
    """Its user may see only the answer that the host's checks pass."""
    corrections: int = 0
    calls_spent: int = 0
    tokens_spent: int = 0
    totals_spent: dict[str, Decimal] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)
    """The calls that started in its subtree. Ids, so that a finished run is freed without the collector."""
    output: Any = None
    ending: ev.AgentEnded | None = None
    outside: bool = False
    """It works in another program, through a gate, and has no turns or messages here."""

    @property
    def name(self) -> str:
        return self.grant.agent

    @property
    def is_below_checks(self) -> bool:
        """What it writes reaches the user only through an answer that has to be checked."""
        return self.parent is not None and any(above.is_checked for above in self.parent.lineage())

    @property
    def holds_unchecked(self) -> bool:
        """Whether it has been told something, or has given an answer, that no check has passed."""
        has_answered = self.messages and self.messages[-1].role == "assistant" and not self.messages[-1].calls
        is_accepted = self.ending is not None and self.ending.reason is None
        return bool(self.unchecked or (has_answered and not is_accepted))

    def lineage(self) -> Iterator["AgentState"]:
        agent: AgentState | None = self
        while agent:
            yield agent
            agent = agent.parent


@dataclass(slots=True, eq=False)
class CallState:
    id: str
    agent: AgentState
    tool: str
    raw: str
    """The arguments as the model wrote them."""
    at: float
    phase: Literal["queued", "waiting", "running", "settled"] = "queued"
    arguments: Mapping[str, Any] | None = None
    original_arguments: Mapping[str, Any] | None = None
    """The requester's own, once an approver's have taken their place."""
    instructions: str | None = None
    objects: tuple[str, ...] = ()
    targets: tuple[ev.Target, ...] = ()
    job: "Job | None" = None
    times_queued: int = 0
    attempts: int = 0
    """How often it was allowed to start."""
    expires_at: float | None = None
    answer: ev.ApprovalAnswered | None = None
    approved: bool = False
    question: str | None = None
    """If the call has put one to the user."""
    user_answer: tuple[int, ev.QuestionAnswered] | None = None
    """With its event's position."""
    child: AgentState | None = None
    denial: ev.CallDenied | None = None
    returned: ev.CallReturned | None = None
    unknown: bool = False
    """It may have had its effect, and nobody heard."""
    result: Message | None = None
    # Of a call that an outside agent opened:
    key: str | None = None
    digest: str = ""
    holder: str | None = None
    outside: bool = False
    """It delegates to another outside agent."""

    @property
    def outside_call(self) -> "CallState":
        """In a gate: the outside agent's call that this one is, or that it serves."""
        call = self
        while not call.agent.outside and call.agent.call:
            call = call.agent.call
        return call

    def waits_at(self, now: float) -> bool:
        """Whether it can still be answered. Its expiry is logged only when someone next looks at the run."""
        return self.phase == "waiting" and (self.expires_at or 0) > now

    def next_job(self) -> "Job":
        return Job("call", self.id, self.times_queued, holder=self.holder)

    def with_those_below(self) -> Iterator["CallState"]:
        """This call and, if it delegates to one of our own agents, the open calls under it."""
        yield self
        if self.child and not self.child.outside:
            for call in self.child.open_calls.values():
                yield from call.with_those_below()

    @property
    def sent(self) -> dict[str, Any]:
        """The arguments as the model wrote them, if they are a JSON object. No user code reads them."""
        try:
            sent = from_json(self.raw, allow_inf_nan=False)
        except ValueError:
            return {}
        return sent if isinstance(sent, dict) else {}

    @property
    def shown_arguments(self) -> dict[str, Any]:
        """As they were checked; for a call that never got that far, as they were sent."""
        return self.sent if self.arguments is None else dict(self.arguments)

    def as_made(self) -> CallMade:
        ok = self.returned is not None and self.returned.code is None
        return CallMade(agent=self.agent.name, tool=self.tool, arguments=dict(self.arguments or {}), ok=ok)


class Job(NamedTuple):
    """Something that a driver should be doing. A job that has left the state never comes back."""

    kind: Literal["think", "wait", "check", "call"]
    subject: str
    serial: int
    seconds: float = 0
    holder: str | None = None
    """Of a gate's call. After a conflict its id may go to another call, whose job must not pass for this."""


@dataclass(slots=True, eq=False)
class State:
    request: ev.RunRequested
    user: Principal | None
    """The requester, less any permission that the host has since withheld."""
    rules: Rules
    catalogue: str
    now: float
    active_at: float
    """When a driver was last heard from. Grants' lifetimes run on this clock."""
    idle_seconds: float = 0
    """How long the run stood still before it was last resumed."""
    status: Status = "queued"
    start: ev.RunStarted | None = None
    fence: ev.Fence = (0, 0)
    abandoned: bool = False
    blocked_by: str | None = None
    agents: dict[str, AgentState] = field(default_factory=dict)
    calls: dict[str, CallState] = field(default_factory=dict)
    tokens: dict[str, Claims] = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)
    ready: dict[str, AgentState] = field(default_factory=dict)
    """Agents whose next turn is due."""
    expiring: dict[str, AgentState] = field(default_factory=dict)
    """Live agents whose grants expire."""
    waiting: dict[str, CallState] = field(default_factory=dict)
    """For an approval, or for the answer to a question."""
    withheld: frozenset[str] = frozenset()
    """The permissions that the host has stopped confirming. None of them comes back in this run."""
    revision_hash: str = ""
    """The last one that an input gave."""
    spending: Mapping[str, Spending] = field(default_factory=dict)
    """Of the user and the tenant, as an input last gave it."""
    seq: int = 0
    """The position of the last event."""
    results: list[tuple[int, CallState, ev.CallReturned]] = field(default_factory=list)
    """What tools have returned, each with its event's position."""
    usage: Usage = _NO_USAGE
    ending: ev.RunEnded | None = None
    prompts: list[tuple[int, ev.UserPrompted]] = field(default_factory=list)
    """A gate's later ones, and the answers to questions, each with its event's position."""
    opened_calls: int = 0
    """By a gate's outside agents."""
    keys: dict[tuple[str, str], CallState] = field(default_factory=dict)
    """By grant and key."""
    held: dict[str, CallState] = field(default_factory=dict)
    """By holder."""
    approved: dict[str, CallState] = field(default_factory=dict)
    """A gate's calls that have their approval, and lapse unless their callers repeat them."""
    uncollected: dict[str, CallState] = field(default_factory=dict)
    """A gate's calls with no key whose callers have not had their results."""
    _caches: dict[Hashable, Any] = field(default_factory=dict)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """For indexes that follow from the rest of the state, and that only some runs need."""
        if key not in self._caches:
            self._caches[key] = make()
        found: T = self._caches[key]
        return found

    @property
    def id(self) -> str:
        return self.request.run

    @property
    def tenant(self) -> str:
        return tenant_of(self.request.user)

    def holds(self, permission: str) -> bool:
        if permission in self.withheld and self.rules.withholds_from_wildcard:
            return False
        return self.user is not None and self.user.has(permission)

    def outside_call_of(self, job: Job) -> CallState:
        call = self.calls[job.subject] if job.kind == "call" else self.agents[job.subject].call
        assert call
        return call.outside_call

    def seconds_to_deadline(self, now: float) -> float:
        deadlines = [call.expires_at for call in (*self.waiting.values(), *self.approved.values())]
        if self.status in ("running", "open"):
            deadlines += [agent.grant.expires_at for agent in self.expiring.values()]
        return min((deadline - now for deadline in deadlines if deadline is not None), default=math.inf)

    def overdue(self, now: float) -> bool:
        """Whether the passing of time alone calls for a decision."""
        has_deadline = self.waiting or self.approved or self.expiring
        return bool(has_deadline) and self.seconds_to_deadline(now) <= 0

    def has_changed_hands(self, fence: ev.Fence, was_abandoned: bool) -> bool:
        """Since it stood like that: whether another driver has taken the run, or its caller has left it."""
        return self.fence > fence or (self.abandoned and not was_abandoned)

    def can_move(self, now: float) -> bool:
        """With a driver. A gate moves only when its callers ask."""
        return not self.request.gate and (self.status in ("queued", "running") or self.overdue(now))
