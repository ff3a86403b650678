"""What becomes of a call: allowed, denied, held for approval or interrupted."""

from counterfoil.agents.specs import DELEGATE, ToolSpec
from counterfoil.credentials.constraints import admits
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.delegation import child_grant, not_offered
from counterfoil.orchestrator.core.facts import Decisions, Facts, Refusal
from counterfoil.orchestrator.core.gate import approver_gate, gate
from counterfoil.orchestrator.core.related import named
from counterfoil.orchestrator.core.state import AgentState, CallState, State

UNKNOWN = "Outcome unknown: the call was interrupted and may have taken effect. Do not repeat it unchecked."
_MODEL_FAULTS = {"invalid_arguments", "limit", "truncated"}


def screen(state: State, call: CallState, facts: Facts) -> ev.CallDenied | None:
    """Refuse what was not on offer, before any user code sees its arguments."""
    offer = call.agent.offer
    if not offer or not (offer.delegates if call.tool == DELEGATE else call.tool in offer.tools):
        refusal = why_hidden(state, call.agent, call.tool, facts)
        if not refusal and call.tool == DELEGATE:
            refusal = not_offered(state, call.agent, facts.catalogue.agents[call.agent.name].delegates, facts)
        return unsupported(call, "tool", refusal or Refusal("not_offered", f"{call.tool} was not on offer"))
    if len(call.raw.encode()) > (most := facts.catalogue.limits.max_argument_bytes):
        rule = f"arguments may take at most {most} bytes"
        return deny(call, Refusal("limit", f"{rule} (Limits.max_argument_bytes)", rule), facts)
    return None


def why_hidden(state: State, agent: AgentState, name: str, facts: Facts) -> Refusal | None:
    catalogue = facts.catalogue
    if name == DELEGATE and catalogue.agents[agent.name].delegates:
        return None if agent.grant.depth else Refusal("depth", f"grant {agent.grant.id} can't be passed on")
    if name not in catalogue.tools:
        return Refusal("unknown_tool", "no tool has this name")
    if name not in catalogue.own_tools[agent.name]:
        return Refusal("not_offered", f"{name} is not one of {agent.name}'s own tools")
    return gate(state, agent, catalogue.tools[name], facts)


def on_prepared(state: State, event: ev.CallPrepared, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase == "queued":
        yield judge(state, call, event, facts)


def judge(state: State, call: CallState, event: ev.CallPrepared, facts: Facts) -> ev.Decision:
    if refusal := _unready(state, call, event):
        return deny(call, refusal, facts)
    return authorize(state, call, facts, event.lookups)


def authorize(state: State, call: CallState, facts: Facts, lookups: ev.Lookups) -> ev.Decision:
    if call.tool == DELEGATE:
        grant = child_grant(state, call, facts, lookups)
        if not isinstance(grant, Refusal):
            return ev.GrantIssued(grant=grant, call=call.id)
        if call.agent.offer and (call.arguments or {})["agent"] in call.agent.offer.delegates:
            return deny(call, grant, facts)
        return unsupported(call, "agent", grant)
    tool = facts.catalogue.tools.get(call.tool)
    if tool is None or tool.name not in facts.catalogue.own_tools[call.agent.name]:
        gone = Refusal("unknown_tool", f"{call.agent.name} no longer has this tool")
        return deny(call, gone, facts) if call.attempts else unsupported(call, "tool", gone)
    if refusal := gate(state, call.agent, tool, facts, call, lookups):
        return deny(call, refusal, facts)
    if tool.approval and not call.approved and not _exempt(call, tool):
        return ev.ApprovalRequested(call=call.id, expires_at=state.now + tool.approval.expires_seconds)
    return ev.CallAllowed(call=call.id, objects=_objects(call, facts))


def _unready(state: State, call: CallState, event: ev.CallPrepared) -> Refusal | None:
    if call.arguments is None:
        problem = event.problem or "the arguments could not be read"
        return Refusal("invalid_arguments", problem, problem)
    claims = state.tokens.get(event.token or "")
    if (
        not claims
        or (claims.task, claims.grant) != (state.id, call.agent.grant.id)
        or claims.exp <= state.now
    ):
        return Refusal("token", "the agent has no valid token")
    if event.unanswered:
        return Refusal("host_unavailable", "the host did not answer")
    return None


def _exempt(call: CallState, tool: ToolSpec) -> bool:
    unless, arguments = tool.approval.unless if tool.approval else {}, call.arguments or {}
    return bool(unless) and all(
        name in arguments and admits(rule, arguments[name], tool.kinds[name]) for name, rule in unless.items()
    )


def on_answered(state: State, event: ev.ApprovalAnswered, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase != "waiting":
        return
    rule = facts.catalogue.tools[call.tool].approval
    assert rule, "a call whose tool has changed no longer waits"
    if refusal := approver_gate(state, call, rule, event.by, facts, state.now, event.lookups):
        yield ev.ApprovalRefused(call=call.id, reason=refusal.reason, detail=refusal.detail)
    elif event.approved:
        yield ev.ApprovalGranted(call=call.id)
    else:
        why = f": {event.reason}" if event.reason else ""
        yield deny(
            call, Refusal("rejected", f"{event.by.id} rejected it{why}", f"it was rejected{why}"), facts
        )


def on_timed_out(state: State, event: ev.CallTimedOut, facts: Facts) -> Decisions:
    call = state.calls[event.call]
    if call.phase == "running":
        yield interrupt(call, facts, retry=True)


def interrupt(call: CallState, facts: Facts, *, retry: bool) -> ev.CallInterrupted:
    tool = facts.previous.tools[call.tool]  # as it was when the call started
    if retry and (tool.read_only or tool.idempotent) and call.attempts < facts.catalogue.limits.max_attempts:
        return ev.CallInterrupted(call=call.id, outcome="retry")
    if tool.read_only:
        return ev.CallInterrupted(
            call=call.id, outcome="harmless", message="The call did not finish in time."
        )
    return ev.CallInterrupted(call=call.id, outcome="unknown", message=UNKNOWN)


def deny(call: CallState, refusal: Refusal, facts: Facts) -> ev.CallDenied:
    code, message = 403, f"Not allowed: {refusal.hint}." if refusal.hint else "Not allowed."
    if refusal.reason in _MODEL_FAULTS:
        code, message = 400, refusal.hint
    elif call.attempts and not facts.previous.tools[call.tool].read_only:
        code, message = 504, UNKNOWN  # the retry is denied, but the first attempt may have landed
    objects = _objects(call, facts)
    return ev.CallDenied(
        call=call.id,
        reason=refusal.reason,
        code=code,
        message=message,
        detail=refusal.detail,
        objects=objects,
    )


def unsupported(call: CallState, what: str, refusal: Refusal) -> ev.CallDenied:
    """To the model, what is hidden and what doesn't exist look the same."""
    message = f"This {what} is not supported."
    return ev.CallDenied(
        call=call.id, reason=refusal.reason, code=400, message=message, detail=refusal.detail
    )


def _objects(call: CallState, facts: Facts) -> tuple[str, ...]:
    tool = facts.catalogue.tools.get(call.tool)
    if not tool or not tool.requires or call.arguments is None:
        return ()
    found = named(tool.requires, call.arguments, facts.catalogue.limits.max_objects)
    return tuple(dict.fromkeys(name for names in found.values() for name in names))
