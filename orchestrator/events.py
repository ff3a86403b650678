"""The whole life of a run.

An input comes from outside the core and carries its time. The decisions that follow it in the log
are derived from it. An agent is known by the id of its grant. Fields named `message` and `detail`
only explain: replay compares every other field.

This is the stored format. A field at its default is not written, so a default can never change.
"""

from decimal import Decimal
from typing import Any, ClassVar, Literal

from pydantic import Field

from counterfoil.agents.files import LoggedFile
from counterfoil.agents.messages import Frozen, Message, ModelReply, Usage, count_replies
from counterfoil.credentials import Claims, Grant, Principal, Scope
from counterfoil.orchestrator.quota import Spending
from counterfoil.relations import RelationTuple

Fence = tuple[int, int]
Lookups = dict[str, tuple[RelationTuple, ...]]
"""The host's tuples by `object#relation`. A lookup that failed has no entry."""


class Target(Frozen):
    """A value of an argument that has to be known, and where it came from."""

    argument: str
    kind: str
    value: str
    known: bool = False
    source: Literal["prompt", "field", "quoted", "result", "description", "too_many"] | None = None
    """What vouched for it or, if it is not known, where it first appeared."""
    run: str | None = None
    """An earlier run of the session. None for this one."""
    event: int | None = None
    tool: str | None = None


class Fork(Frozen):
    """Where a run's conversation was copied from."""

    run: str
    at: int = 0
    """The position of the last event that counts. Zero is just before that run's prompt."""
    turn: int = 0
    progress: tuple[Message, ...] = ()
    """The messages after the prompt, if the fork goes on from the middle of its answer."""
    dry: bool = False
    """No tool runs."""

    @property
    def turn_at_prompt(self) -> int:
        return self.turn - count_replies(self.progress)

    def last_counted(self, own_last: int) -> int:
        """The original's last event that counts, for a conversation that has this fork up to `own_last`.

        With progress, the fork's prompt is the original's, so to stop before one is to stop before both.
        """
        return 0 if self.progress and not own_last else self.at


class Edit(Frozen):
    """The arguments that an approver puts in the place of a call's own, and what the host says of them."""

    arguments: dict[str, Any] | None
    """None if they were not read, because the approver seemed to have no right to answer."""
    unanswered: bool = False
    lookups: Lookups = Field(default_factory=dict)
    agent_lookups: dict[str, Lookups] = Field(default_factory=dict)
    approver_lookups: Lookups = Field(default_factory=dict)


class Summary(Frozen):
    text: str
    """As it is sent: the reply's text, cut to its share of the tokens."""
    keeps: int
    """How many of the newest messages it leaves in place."""


class Event(Frozen):
    type: ClassVar[str]
    version: ClassVar[int] = 1
    compact: ClassVar[bool] = True


class Input(Event):
    at: float = 0
    """Seconds since the epoch."""
    revision: int = 0
    """Of the tenant's relation graph."""
    revision_hash: str = ""
    """The start of the relation stream's hash at that revision. Written when it differs from the last one."""
    spending: dict[str, Spending] | None = None
    """What the user and the tenant have spent, by a quota's counter. Written when it has changed."""


class Command(Input):
    """An input that any process with the signing key may append, whether or not the run has a driver."""


class Decision(Event):
    pass


# A run is asked for, and drivers come and go.


class RunRequested(Input):
    type = "run.requested"
    # Version 1 has the same meaning. Its reader would drive a run under any rules, and this makes it refuse.
    version = 2
    run: str
    rules: int
    catalogue: str
    agent: str
    prompt: str
    own_words: tuple[str, ...] | None = None
    """The parts of the prompt that are not quoted. None if no part is."""
    files: tuple[LoggedFile, ...] = ()
    user: Principal | None = None
    sourced: bool = False
    """The user's permissions are the host's answer, about those that mattered then and no others."""
    unanswered: bool = False
    """The permission source gave no answer, so the user counts as holding nothing."""
    session: str | None = None
    after: str | None = None
    """The run before this one in its session."""
    scope: Scope | None = None
    context: Any = None
    instructions: str | None = None
    lookups: Lookups = Field(default_factory=dict)
    trial: str | None = None
    """The reason for an administrator's trial run."""
    gate: bool = False
    """Its first agent works in another program."""
    client: str | None = None
    """Names that program."""
    history: tuple[Message, ...] = ()
    """Messages from elsewhere, which come before the prompt. Nothing in them makes a target known."""
    fork: Fork | None = None

    @property
    def dry(self) -> bool:
        return self.fork is not None and self.fork.dry


class RulesChanged(Command):
    """The inputs after this one are judged by this version of the rules."""

    type = "rules.changed"
    rules: int


class RunStarted(Input):
    type = "run.started"
    fence: Fence
    catalogue: str
    history: str = ""
    """The running hash of the session's earlier messages."""
    turn: int = 0


class RunResumed(Input):
    type = "run.resumed"
    fence: Fence
    catalogue: str


class RunPaused(Input):
    type = "run.paused"
    abandoned: bool = False
    """Its caller went away, so the session's next prompt may cancel it."""


class SessionBlocked(Input):
    type = "session.blocked"
    by: str


class TimePassed(Input):
    type = "time.passed"
    grant: str | None = None
    """An agent whose wait after a model failure is over."""


class DeadlinesShifted(Decision):
    type = "deadlines.shifted"
    seconds: float


class RunWaiting(Decision):
    type = "run.waiting"


class RunEnded(Decision):
    type = "run.ended"
    status: Literal["completed", "failed", "cancelled"]
    reason: str | None = None
    message: str | None = None


# An agent gets its authority, and takes turns.


class GrantIssued(Decision):
    type = "grant.issued"
    grant: Grant
    call: str | None = None
    """The delegation that asked for it."""


class TokenIssued(Input):
    type = "token.issued"
    claims: Claims


class ToolsOffered(Decision):
    """The filter's result, logged when it changes."""

    type = "tools.offered"
    grant: str
    tools: tuple[str, ...] = ()
    delegates: dict[str, tuple[str, ...]] = {}
    """Each sub-agent on offer, with the tools that can be passed to it."""
    asks: bool = False
    """It may put a question to the user."""


class ModelRequested(Decision):
    type = "model.requested"
    grant: str
    history: str


class ModelReplied(Input):
    type = "model.replied"
    grant: str
    reply: ModelReply
    output: Any = None
    """A typed answer, as validated."""
    problem: str | None = None
    """Why a typed answer was not valid."""
    summary: Summary | None = None
    """The reply is not a turn: it stands for older messages from now on."""


class ModelFailed(Input):
    type = "model.failed"
    grant: str
    error: str
    retryable: bool = False
    retry_after: float | None = None
    usage: Usage | None = None
    """What the attempt spent, perhaps by an estimate."""
    too_long: bool = False
    """The request doesn't fit the model's context."""
    file_refused: bool = False
    """The model can't take one of the request's files."""


class ModelSwitched(Decision):
    """The agent falls back on another of its models, for the rest of the run or until that one fails."""

    type = "model.switched"
    grant: str
    model: int
    """Its position in the agent's list, from 0."""


class ModelPostponed(Decision):
    type = "model.postponed"
    grant: str
    seconds: float


class CheckRequested(Decision):
    """The agent's `checks` are due, on what it was told or on its answer."""

    type = "check.requested"
    grant: str
    subject: Literal["prompt", "answer"]


class CheckAnswered(Input):
    type = "check.answered"
    grant: str
    outcome: Literal["passed", "sent_back", "refused", "unanswered"]
    check: str | None = None
    """The first that did not pass."""
    message: str = ""


class OutputRejected(Decision):
    type = "output.rejected"
    grant: str
    message: str


class AgentEnded(Decision):
    type = "agent.ended"
    grant: str
    reason: str | None = None
    """None if it gave its answer."""
    code: int | None = None
    message: str | None = None
    withdrawn: bool = False
    """The session's later runs don't send this agent's messages to the model."""


# A call is checked, and runs or doesn't.


class CallPrepared(Input):
    """All that user code and cryptography have to say about a call, just before it is judged."""

    type = "call.prepared"
    call: str
    arguments: dict[str, Any] | None = None
    """Coerced, with defaults. They are frozen once: a later check of the call has none."""
    problem: str | None = None
    """Why the arguments could not be coerced."""
    token: str | None = None
    """The id of the agent's token, if it verified."""
    withheld: tuple[str, ...] = ()
    """Permissions that the host no longer confirms."""
    unanswered: bool = False
    """The host failed to answer."""
    lookups: Lookups = Field(default_factory=dict)
    agent_lookups: dict[str, Lookups] = Field(default_factory=dict)
    """By name, for the agents in the call's chain. Each counts only for its own agent's `requires`."""
    earlier_targets: tuple[Target, ...] = ()
    """Those of its targets that this run doesn't know, as the session's earlier runs know them."""
    instructions: str | None = None
    """For a sub-agent whose instructions depend on the user."""


class CallAllowed(Decision):
    type = "call.allowed"
    call: str
    objects: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    """If it needed no approval because they are known."""


class CallDenied(Decision):
    type = "call.denied"
    call: str
    reason: str
    code: int
    message: str
    """For the model."""
    detail: str = ""
    """For the operator."""
    objects: tuple[str, ...] = ()


class CallReturned(Input):
    type = "call.returned"
    call: str
    result: Any = None
    files: tuple[LoggedFile, ...] = ()
    """Those that the result describes, in its order."""
    code: int | None = None
    """None for success."""
    message: str | None = None
    detail: str = ""


class CallTimedOut(Input):
    type = "call.timed_out"
    call: str


class CallInterrupted(Decision):
    type = "call.interrupted"
    call: str
    outcome: Literal["retry", "unknown", "harmless"]
    message: str = ""


# An outside agent works through a gate.


class GateOpened(Input):
    """For the first time, by other code, or for a user who has lost permissions."""

    type = "gate.opened"
    catalogue: str
    withheld: tuple[str, ...] = ()


class UserPrompted(Input):
    type = "user.prompted"
    prompt: str
    own_words: tuple[str, ...] | None = None
    files: tuple[LoggedFile, ...] = ()


class ToolsRequested(Input):
    type = "tools.requested"
    grant: str


class CallOpened(Input):
    type = "call.opened"
    call: str
    grant: str
    tool: str
    arguments: str
    """As the caller sent them."""
    digest: str
    """Equal for two calls that repeat each other."""
    key: str | None = None
    holder: str
    """The process, and the caller in it, that does the call's jobs."""
    outside: bool = False
    """It is a delegation to a sub-agent that works in the caller's program too."""


class CallParked(Decision):
    """Only an approval can move it on, and its caller has to repeat it then."""

    type = "call.parked"
    call: str


class CallClaimed(Input):
    """A caller has repeated a call that had no living holder."""

    type = "call.claimed"
    call: str
    holder: str


class AgentFinished(Input):
    type = "agent.finished"
    grant: str
    output: Any = None


class AgentSummary(Frozen):
    grant: Grant
    call: str | None
    outside: bool
    offer: ToolsOffered | None
    calls_spent: int
    tokens_spent: int
    totals_spent: dict[str, Decimal]
    ending: AgentEnded | None


class CallSummary(Frozen):
    id: str
    agent: str
    tool: str
    raw: str
    at: float
    phase: Literal["queued", "waiting", "running", "settled"]
    arguments: dict[str, Any] | None
    original_arguments: dict[str, Any] | None = None
    objects: tuple[str, ...]
    times_queued: int
    attempts: int
    expires_at: float | None
    approved: bool
    denial: CallDenied | None
    unknown: bool
    result: Message | None
    key: str | None
    digest: str
    holder: str | None
    outside: bool


class GateSummarized(Input):
    """The state before it, apart from past calls. It spares a reader the earlier events."""

    type = "gate.summarized"
    request: RunRequested
    """Without its prompt."""
    rules: int
    user: Principal | None
    catalogue: str
    withheld: tuple[str, ...]
    usage: Usage
    opened_calls: int
    last_revision_hash: str
    last_spending: dict[str, Spending]
    agents: tuple[AgentSummary, ...]
    calls: tuple[CallSummary, ...]
    waiting: tuple[str, ...]
    approved: tuple[str, ...]
    uncollected: tuple[str, ...]
    tokens: tuple[Claims, ...]


# People step in.


class ApprovalRequested(Decision):
    type = "approval.requested"
    call: str
    expires_at: float
    targets: tuple[Target, ...] = ()


class ApprovalAnswered(Command):
    type = "approval.answered"
    call: str
    approved: bool
    by: Principal
    reason: str = ""
    unanswered: bool = False
    """The permission source gave no answer about this approver."""
    lookups: Lookups = Field(default_factory=dict)
    edit: Edit | None = None


class ApprovalGranted(Decision):
    type = "approval.granted"
    call: str


class ApprovalRefused(Decision):
    """Whoever answered may not. The call goes on waiting."""

    type = "approval.refused"
    call: str
    reason: str
    detail: str = ""


class QuestionAsked(Decision):
    type = "question.asked"
    call: str
    expires_at: float


class QuestionAnswered(Command):
    type = "question.answered"
    call: str
    by: Principal
    text: str
    own_words: tuple[str, ...] | None = None
    files: tuple[LoggedFile, ...] = ()


class AnswerAccepted(Decision):
    type = "answer.accepted"
    call: str


class AnswerRefused(Decision):
    """It is not from the run's user. The question stays open."""

    type = "answer.refused"
    call: str
    reason: str
    detail: str = ""


class GrantRevoked(Command):
    type = "grant.revoked"
    grant: str
    by: str | None = None
    reason: str = ""


class RunCancelled(Command):
    type = "run.cancelled"
    by: str | None = None
    reason: str = ""
