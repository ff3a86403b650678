"""What a model saw, and why a call went as it did. The log keeps neither: both are derived when asked for."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from counterfoil.agents.messages import ModelRequest
from counterfoil.agents.specs import DELEGATE, AgentSpec, ApprovalSpec, ToolSpec
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.calls import judge, why_hidden
from counterfoil.orchestrator.core.delegation import why_idle
from counterfoil.orchestrator.core.facts import Facts, Refusal
from counterfoil.orchestrator.core.gate import agent_gate, approver_gate
from counterfoil.orchestrator.core.requests import definitions, model_request
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log.history import History
from counterfoil.orchestrator.operations.proofs import Proof, Witness
from counterfoil.orchestrator.operations.recording import Walk
from counterfoil.orchestrator.operations.timeline import arguments_of, subject


class Hidden(NamedTuple):
    kind: str
    name: str
    reason: str
    detail: str


@dataclass
class Saw:
    request: ModelRequest
    hidden: list[Hidden]
    earlier: int
    """How many of the request's messages are from the session's earlier runs."""
    missing: str | None
    """Why those messages can't be read, if they can't."""


@dataclass
class Link:
    """One grant of a chain, as it bears on one tool."""

    grant: str
    agent: str
    holds: bool
    limits: list[str]


@dataclass
class Why:
    verdict: str
    tool: str | None
    """None if it is the run itself that was judged."""
    arguments: dict[str, Any]
    user: str | None
    revision: int
    reason: str | None = None
    detail: str = ""
    told: str | None = None
    """What the model was told."""
    permission: str | None = None
    held: bool = True
    grants: list[Link] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    relations: list[Proof] = field(default_factory=list)
    """The checks that were made. The gate stops at the first that fails."""
    checks: int = 0
    approval: str | None = None


def explain(walk: Walk, event: ev.Event) -> Saw | Why | None:
    """Of the event that the walk stands before."""
    try:
        agent, call = subject(walk.state, event)
        if isinstance(event, ev.ModelRequested) and agent:
            return _saw(walk, agent)
        if call and isinstance(event, ev.Decision) and event.type in _VERDICTS:
            return _why(walk, event, call)
        if isinstance(event, ev.GrantIssued) or (
            isinstance(event, ev.RunEnded) and event.reason == "forbidden"
        ):
            return _admission(walk, event)
    except Exception as error:  # only a log that was tampered with can lead the core astray
        raise LogError(
            f"Event {walk.seq} doesn't follow from those before it ({error!r}). See `counterfoil replay`."
        ) from error
    return None


def hidden_from(state: State, agent: AgentState, facts: Facts) -> list[Hidden]:
    """Each of its own tools and sub-agents that is not in its offer, and why."""
    catalogue, offer, hidden = facts.catalogue, agent.offer, []
    assert offer
    for name in sorted(catalogue.own_tools[agent.name].difference(offer.tools)):
        refusal = why_hidden(state, agent, name, facts) or _UNEXPLAINED
        hidden.append(Hidden("tool", name, refusal.reason, refusal.detail))
    for name in catalogue.agents[agent.name].delegates:
        if name not in offer.delegates:
            refusal = (
                agent_gate(state, catalogue.agents[name], facts)
                or why_hidden(state, agent, DELEGATE, facts)
                or Refusal("no_tools", why_idle(state, agent, name, facts))
            )
            hidden.append(Hidden("agent", name, refusal.reason, refusal.detail))
    return hidden


def _saw(walk: Walk, agent: AgentState) -> Saw:
    state, catalogue, earlier = walk.state, walk.facts.catalogue, walk.recording.earlier
    messages = earlier.messages if isinstance(earlier, History) else ()
    request = model_request(state, agent, catalogue, messages, definitions(agent, catalogue))
    missing = None if agent.parent or isinstance(earlier, History) else str(earlier)
    return Saw(
        request, hidden_from(state, agent, walk.facts), len(request.messages) - len(agent.messages), missing
    )


_UNEXPLAINED = Refusal("unexplained", "the rules would show it: see `counterfoil replay`")
_VERDICTS = {
    ev.CallAllowed.type: "allowed",
    ev.GrantIssued.type: "allowed",
    ev.CallDenied.type: "denied",
    ev.ApprovalRequested.type: "needs approval",
    ev.ApprovalGranted.type: "approved",
    ev.ApprovalRefused.type: "answer refused",
}


def _why(walk: Walk, event: ev.Decision, call: CallState) -> Why:
    state, cause, witness = walk.state, walk.cause, Witness(walk.facts.graph)
    facts, arguments = replace(walk.facts, graph=witness), arguments_of(call)
    tool = facts.catalogue.tools.get(call.tool)
    spec = facts.catalogue.agents.get(str(arguments.get("agent"))) if call.tool == DELEGATE else tool
    why = Why(_VERDICTS[event.type], call.tool, arguments, None, cause.revision)
    why.reason, why.detail = getattr(event, "reason", None), getattr(event, "detail", "")
    if isinstance(event, ev.CallDenied):
        why.told = f"{event.code} {event.message}"
    if isinstance(cause, ev.ApprovalAnswered) and cause.call == call.id and tool and tool.approval:
        approver_gate(state, call, tool.approval, cause.by, facts, state.now, cause.lookups)
        return _completed(why, cause.by, tool.approval, witness)
    if isinstance(cause, ev.CallPrepared) and cause.call == call.id:
        judge(state, call, cause, facts)
    if spec:
        why.grants = [_link(agent, call, facts) for agent in reversed([*call.agent.lineage()])]
    if call.approved and call.answer:
        why.approval = f"approved by {call.answer.by.id}"
    elif tool and tool.approval and not why.reason:
        waits = isinstance(event, ev.ApprovalRequested)
        why.approval = f"by a holder of {tool.approval.permission}" if waits else "none, for these arguments"
    return _completed(why, state.user, spec, witness)


def _admission(walk: Walk, event: ev.GrantIssued | ev.RunEnded) -> Why:
    state, witness, request = walk.state, Witness(walk.facts.graph), walk.state.request
    spec = walk.facts.catalogue.agents[request.agent]
    agent_gate(state, spec, replace(walk.facts, graph=witness), request.lookups)
    why = Why("allowed", None, {"agent": request.agent}, None, walk.cause.revision)
    if isinstance(event, ev.RunEnded):
        why.verdict, why.reason, why.detail = "denied", event.reason, event.message or ""
    return _completed(why, state.user, spec, witness)


def _completed(
    why: Why, user: Principal | None, spec: ToolSpec | AgentSpec | ApprovalSpec | None, witness: Witness
) -> Why:
    why.checks, why.relations = len(witness.checks), witness.proofs()
    why.user = user.id if user else None
    if spec:
        why.permission = spec.permission
        why.held = not spec.permission or bool(user and user.has(spec.permission))
        why.requires = [f"{need.relation} of {need.object}" for need in spec.requires]
    return why


def _link(agent: AgentState, call: CallState, facts: Facts) -> Link:
    grant = agent.grant
    if call.tool == DELEGATE:
        return Link(grant.id, agent.name, grant.depth > 0, [f"further hops: {grant.depth}"])
    limits = [f"{name} {constraint}" for name, constraint in grant.tools.get(call.tool, {}).items()]
    if grant.max_calls is not None:
        limits.append(f"{agent.calls_spent} of {grant.max_calls} calls made")
    for name in sorted(grant.totals.keys() & facts.catalogue.kinds[call.tool].keys()):
        limits.append(f"{name}: {agent.totals_spent.get(name, 0)} of {grant.totals[name]:f} spent")
    return Link(grant.id, agent.name, call.tool in grant.tools, limits)
