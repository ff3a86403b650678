"""How each event changes the state. Nothing is decided here.

The messages that this builds are hashed into the log, so they are part of the stored format.
"""

import hashlib
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar, get_args, get_type_hints

from counterfoil.agents.files import File
from counterfoil.agents.messages import Message, ToolCall, Usage
from counterfoil.credentials import Grant
from counterfoil.credentials.grants import add, amount
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.conversation import WITHDRAWN, summary_message
from counterfoil.orchestrator.core.rules import VERSIONS
from counterfoil.orchestrator.core.state import AgentState, CallState, Job, State

NO_TOOLS = "The sub-agent had no tools, so it could not look up or do anything."
EDITED = "An approver changed the arguments. This outcome is that of `edited_arguments`, not of yours."
MOST_UNCOLLECTED = 256
_as_json = json.JSONEncoder(ensure_ascii=False).encode
Handler = TypeVar("Handler", bound=Callable[[Any, State], None])
_HANDLERS: dict[type[ev.Event], Callable[[Any, State], None]] = {}


def begin(request: ev.RunRequested) -> State:
    rules = VERSIONS[request.rules]
    return State(request, request.user, rules, request.catalogue, now=request.at, active_at=request.at)


def evolve(state: State, event: ev.Event) -> None:
    state.seq += 1
    if isinstance(event, ev.Input):
        state.now = event.at
        state.revision_hash = event.revision_hash or state.revision_hash
        if event.spending is not None:
            state.spending = event.spending
        is_driven = state.status == "running" and not isinstance(event, ev.Command | ev.RunResumed)
        if is_driven or state.request.gate:  # an idle gate is not at rest, so its lifetimes run on
            state.active_at = event.at
    if handler := _HANDLERS.get(type(event)):  # some events matter only for the decisions that follow them
        handler(event, state)


def extend_history(history: str, message: Message) -> str:
    return extend_history_by_json(history, message_json(message))


def message_json(message: Message) -> bytes:
    return message.__pydantic_serializer__.to_json(message, exclude_defaults=True)


def extend_history_by_json(history: str, message: bytes) -> str:
    return hashlib.sha256(history.encode() + message).hexdigest()[:32]


def _handles_its_event(handler: Handler) -> Handler:
    kinds = get_type_hints(handler)["event"]
    _HANDLERS.update(dict.fromkeys(get_args(kinds) or [kinds], handler))
    return handler


@_handles_its_event
def _rules_changed(event: ev.RulesChanged, state: State) -> None:
    assert event.rules > state.rules.version, "a run never goes back to older rules"
    state.rules = VERSIONS[event.rules]


@_handles_its_event
def _run_driven(event: ev.RunStarted | ev.RunResumed, state: State) -> None:
    if isinstance(event, ev.RunStarted):
        state.start = event
    state.status, state.abandoned = "running", False
    state.fence, state.catalogue = event.fence, event.catalogue
    state.idle_seconds, state.active_at = event.at - state.active_at, event.at
    for agent in state.agents.values():
        if agent.job:  # the last driver's model call is lost, and the filter has to run again
            _make_ready(state, agent)


@_handles_its_event
def _run_paused(event: ev.RunPaused, state: State) -> None:
    state.status, state.abandoned = "queued", event.abandoned


@_handles_its_event
def _session_blocked(event: ev.SessionBlocked, state: State) -> None:
    state.blocked_by = event.by


@_handles_its_event
def _time_passed(event: ev.TimePassed, state: State) -> None:
    if event.grant:
        _make_ready(state, state.agents[event.grant])


@_handles_its_event
def _deadlines_shifted(event: ev.DeadlinesShifted, state: State) -> None:
    for agent in state.expiring.values():
        expires_at = (agent.grant.expires_at or 0) + event.seconds
        agent.grant = agent.grant.model_copy(update={"expires_at": expires_at})


@_handles_its_event
def _run_waiting(event: ev.RunWaiting, state: State) -> None:
    state.status, state.abandoned = "waiting", False


@_handles_its_event
def _run_ended(event: ev.RunEnded, state: State) -> None:
    state.status, state.ending = event.status, event


@_handles_its_event
def _grant_issued(event: ev.GrantIssued, state: State) -> None:
    if event.call:
        call = state.calls[event.call]
        agent = call.child = AgentState(event.grant, call.agent, call, call.instructions)
        call.phase = "running"
        _assign(state, call, None)
        agent.outside = call.outside
        if call.outside:
            _let_go(state, call)
        _prompt(agent, Message(role="user", content=(call.arguments or {})["task"]))
    elif state.request.gate:
        agent = AgentState(event.grant, None, None, None, outside=True)
    else:
        assert state.start
        agent = _first_agent(event.grant, state.request, state.start)
    state.agents[event.grant.id] = agent
    if event.grant.expires_at is not None:
        state.expiring[event.grant.id] = agent
    if not agent.outside:
        _make_ready(state, agent)


def _first_agent(grant: Grant, request: ev.RunRequested, start: ev.RunStarted) -> AgentState:
    agent = AgentState(grant, None, None, request.instructions, history=start.history, turn=start.turn)
    for message in request.history:
        _say(agent, message)
    _prompt(agent, Message(role="user", content=request.prompt, files=request.files))
    if request.fork:
        agent.turn += request.fork.turn
        for message in request.fork.progress:
            _say(agent, message)
    return agent


def _prompt(agent: AgentState, message: Message) -> None:
    if not agent.outside:
        _say(agent, message)
        agent.unchecked.append(message)


@_handles_its_event
def _token_issued(event: ev.TokenIssued, state: State) -> None:
    state.tokens[event.claims.jti] = event.claims


@_handles_its_event
def _tools_offered(event: ev.ToolsOffered, state: State) -> None:
    state.agents[event.grant].offer = event


@_handles_its_event
def _model_requested(event: ev.ModelRequested, state: State) -> None:
    agent = state.ready.pop(event.grant)
    agent.requests += 1
    _assign(state, agent, Job("think", event.grant, agent.requests))


@_handles_its_event
def _model_replied(event: ev.ModelReplied, state: State) -> None:
    agent, reply = state.agents[event.grant], event.reply
    _assign(state, agent, None)
    agent.failures.clear()
    _charge_tokens(state, agent, reply.usage)
    if event.summary:
        _say(agent, summary_message(event.summary.text, event.summary.keeps))
        _make_ready(state, agent)
        return
    agent.turn += 1
    agent.replies += 1
    agent.output = reply.text if event.output is None else event.output
    # The id depends on nothing that races, and a model's own may repeat.
    agent.awaited = [
        open_call(state, agent, f"{event.grant}-{agent.turn}-{number}", asked.name, asked.arguments)
        for number, asked in enumerate(reply.calls, 1)
    ]
    message = Message(
        role="assistant",
        content=reply.text,
        calls=tuple(ToolCall(name=call.tool, arguments=call.raw, id=call.id) for call in agent.awaited),
        reasoning=reply.reasoning,
        provider_data=reply.provider_data,
    )
    _say(agent, message)


@_handles_its_event
def _model_failed(event: ev.ModelFailed, state: State) -> None:
    agent = state.agents[event.grant]
    agent.failures.append(event)
    if event.usage:
        _charge_tokens(state, agent, event.usage)
    _assign(state, agent, None)


@_handles_its_event
def _model_switched(event: ev.ModelSwitched, state: State) -> None:
    state.agents[event.grant].model = event.model


@_handles_its_event
def _check_requested(event: ev.CheckRequested, state: State) -> None:
    agent = state.agents[event.grant]
    state.ready.pop(event.grant, None)
    agent.checking, agent.is_checked = event.subject, True
    agent.requests += 1
    _assign(state, agent, Job("check", event.grant, agent.requests))


@_handles_its_event
def _check_answered(event: ev.CheckAnswered, state: State) -> None:
    agent = state.agents[event.grant]
    _assign(state, agent, None)
    if event.outcome == "passed" and agent.checking == "prompt":
        agent.checking, agent.unchecked = None, []
        _make_ready(state, agent)


@_handles_its_event
def _model_postponed(event: ev.ModelPostponed, state: State) -> None:
    agent = state.agents[event.grant]
    _assign(state, agent, Job("wait", event.grant, agent.requests, event.seconds))


@_handles_its_event
def _output_rejected(event: ev.OutputRejected, state: State) -> None:
    agent = state.agents[event.grant]
    agent.corrections += 1
    agent.checking = None
    _say(agent, Message(role="user", content=event.message, correction=True))
    _make_ready(state, agent)


@_handles_its_event
def _agent_ended(event: ev.AgentEnded, state: State) -> None:
    agent = state.agents[event.grant]
    agent.ending = event
    _assign(state, agent, None)
    state.ready.pop(event.grant, None)
    state.expiring.pop(event.grant, None)
    if event.withdrawn:
        _say(agent, WITHDRAWN)
    if agent.call:
        _settle(state, agent.call, event.code, event.message, agent.output)


@_handles_its_event
def _call_prepared(event: ev.CallPrepared, state: State) -> None:
    call = state.calls[event.call]
    call.at, call.instructions = event.at, event.instructions
    if call.arguments is None:
        call.arguments = event.arguments
    _withhold(state, event.withheld)


@_handles_its_event
def _call_allowed(event: ev.CallAllowed, state: State) -> None:
    call = state.calls[event.call]
    call.phase, call.objects = "running", event.objects
    call.targets = event.targets or call.targets
    state.approved.pop(call.id, None)
    call.attempts += 1
    if call.attempts == 1:
        for payer in call.agent.lineage():
            _charge_call(payer, call)


@_handles_its_event
def _call_denied(event: ev.CallDenied, state: State) -> None:
    call = state.calls[event.call]
    call.denial, call.objects = event, event.objects or call.objects
    call.unknown = event.code == 504
    _settle(state, call, event.code, event.message)


@_handles_its_event
def _call_returned(event: ev.CallReturned, state: State) -> None:
    call = state.calls[event.call]
    call.returned, call.unknown = event, event.code == 504
    state.results.append((state.seq, call, event))
    if call.phase == "running":  # otherwise it comes too late for the model, and is only for the record
        _settle(state, call, event.code, event.message, event.result, event.files)


@_handles_its_event
def _call_interrupted(event: ev.CallInterrupted, state: State) -> None:
    call = state.calls[event.call]
    if event.outcome == "retry":
        _queue(state, call)
    else:
        call.unknown = event.outcome == "unknown"
        _settle(state, call, 504, event.message)


@_handles_its_event
def _approval_requested(event: ev.ApprovalRequested, state: State) -> None:
    call = state.waiting[event.call] = state.calls[event.call]
    call.phase, call.expires_at, call.targets = "waiting", event.expires_at, event.targets
    _assign(state, call, None)


@_handles_its_event
def _approval_answered(event: ev.ApprovalAnswered, state: State) -> None:
    state.calls[event.call].answer = event


@_handles_its_event
def _approval_refused(event: ev.ApprovalRefused, state: State) -> None:
    state.calls[event.call].answer = None


@_handles_its_event
def _approval_granted(event: ev.ApprovalGranted, state: State) -> None:
    call = state.waiting.pop(event.call)
    call.approved = True
    if call.answer and call.answer.edit:
        call.original_arguments, call.arguments, call.targets = call.arguments, call.answer.edit.arguments, ()
    _queue(state, call)
    if state.request.gate:  # its caller has as long to come back as its approver had
        call.expires_at = state.now + (call.expires_at or 0) - call.at
        state.approved[call.id] = call


@_handles_its_event
def _question_asked(event: ev.QuestionAsked, state: State) -> None:
    call = state.waiting[event.call] = state.calls[event.call]
    call.phase, call.expires_at = "waiting", event.expires_at
    call.question = (call.arguments or {})["question"]
    _assign(state, call, None)


@_handles_its_event
def _question_answered(event: ev.QuestionAnswered, state: State) -> None:
    state.calls[event.call].user_answer = state.seq, event


@_handles_its_event
def _answer_refused(event: ev.AnswerRefused, state: State) -> None:
    state.calls[event.call].user_answer = None


@_handles_its_event
def _answer_accepted(event: ev.AnswerAccepted, state: State) -> None:
    call = state.waiting[event.call]
    assert call.user_answer
    seq, answer = call.user_answer
    state.prompts.append((seq, ev.UserPrompted(prompt=answer.text, own_words=answer.own_words)))
    call.agent.unchecked.append(Message(role="user", content=answer.text, files=answer.files))
    _settle(state, call, None, None, answer.text, answer.files)


@_handles_its_event
def _gate_opened(event: ev.GateOpened, state: State) -> None:
    state.status, state.catalogue = "open", event.catalogue
    _withhold(state, event.withheld)


@_handles_its_event
def _user_prompted(event: ev.UserPrompted, state: State) -> None:
    state.prompts.append((state.seq, event))


@_handles_its_event
def _call_opened(event: ev.CallOpened, state: State) -> None:
    assert state.agents[event.grant].outside and event.call not in state.calls
    call = open_call(state, state.agents[event.grant], event.call, event.tool, event.arguments)
    call.key, call.digest, call.outside = event.key, event.digest, event.outside
    _hold(state, call, event.holder)
    state.opened_calls += 1
    if event.key is not None:
        state.keys[event.grant, event.key] = call
    elif not event.outside:
        state.uncollected[call.id] = call


@_handles_its_event
def _call_parked(event: ev.CallParked, state: State) -> None:
    _let_go(state, state.calls[event.call])


@_handles_its_event
def _call_claimed(event: ev.CallClaimed, state: State) -> None:
    call = state.calls[event.call]
    _let_go(state, call)
    if call.phase == "settled":
        state.uncollected.pop(call.id, None)
        return
    _hold(state, call, event.holder)
    for below in call.with_those_below():
        if below.child and below.child.job:  # the last holder's model call is lost
            _make_ready(state, below.child)


@_handles_its_event
def _agent_finished(event: ev.AgentFinished, state: State) -> None:
    agent = state.agents[event.grant]
    if not agent.ending:
        agent.output = event.output


def _withhold(state: State, permissions: tuple[str, ...]) -> None:
    if permissions and state.user:
        state.withheld = state.withheld.union(permissions)
        state.user = state.user.model_copy(update={"permissions": state.user.permissions - state.withheld})


def _hold(state: State, call: CallState, holder: str) -> None:
    call.holder, state.held[holder] = holder, call
    if call.job:
        _assign(state, call, call.next_job())


def _let_go(state: State, call: CallState) -> None:
    if call.holder:
        del state.held[call.holder]
        call.holder = None


def _hand_over_result(state: State, call: CallState) -> None:
    """Its holder tells the caller. An unknown outcome has to be collected, since that holder may be dead."""
    if call.holder and not call.unknown:
        state.uncollected.pop(call.id, None)
    _let_go(state, call)
    if len(state.uncollected) > MOST_UNCOLLECTED:
        oldest = next((each for each in state.uncollected.values() if each.phase == "settled"), call)
        state.uncollected.pop(oldest.id, None)


def _charge_tokens(state: State, agent: AgentState, usage: Usage) -> None:
    if usage.total_tokens:
        state.usage += usage
        for payer in agent.lineage():
            payer.tokens_spent += max(0, usage.total_tokens)


def _charge_call(payer: AgentState, call: CallState) -> None:
    arguments = call.arguments or {}
    payer.made.append(call.id)
    payer.calls_spent += 1
    for name in payer.grant.totals.keys() & arguments.keys():
        cost = amount(arguments[name]) or Decimal(0)
        payer.totals_spent[name] = add(payer.totals_spent.get(name, Decimal(0)), cost)


def _say(agent: AgentState, message: Message) -> None:
    agent.messages.append(message)
    agent.has_files = agent.has_files or bool(message.files)
    agent.history = extend_history(agent.history, message)


def _assign(state: State, holder: AgentState | CallState, job: Job | None) -> None:
    if holder.job:
        del state.jobs[holder.job]
    holder.job = job
    if job:
        state.jobs[job] = None


def _unpark(state: State) -> None:
    if state.status == "waiting":
        state.status = "queued"


def _make_ready(state: State, agent: AgentState) -> None:
    _assign(state, agent, None)
    state.ready[agent.grant.id] = agent
    _unpark(state)


def open_call(state: State, agent: AgentState, id: str, tool: str, raw_arguments: str) -> CallState:
    call = state.calls[id] = agent.open_calls[id] = CallState(id, agent, tool, raw_arguments, state.now)
    _queue(state, call)
    return call


def _queue(state: State, call: CallState) -> None:
    call.phase = "queued"
    call.times_queued += 1
    _assign(state, call, call.next_job())
    _unpark(state)


def _settle(
    state: State,
    call: CallState,
    code: int | None,
    message: str | None,
    result: Any = None,
    files: tuple[File, ...] = (),
) -> None:
    """Give a call its one result."""
    outcome: dict[str, Any] = {"status": "SUCCESS", "result": result}
    if code is not None:
        outcome = {"status": "ERROR", "code": code, "message": message}
    elif state.rules.explains_no_tools and _was_given_no_tools(call):
        outcome["warning"] = NO_TOOLS
    if call.original_arguments is not None:
        outcome |= {"note": EDITED, "edited_arguments": call.arguments}
    made_by_child = call.child.made if call.child else ()
    call.phase = "settled"
    call.result = Message(
        role="tool",
        content=_as_json(outcome),
        call_id=call.id,
        calls_made=tuple(state.calls[made].as_made() for made in made_by_child),
        files=files,
    )
    _assign(state, call, None)
    state.waiting.pop(call.id, None)
    state.approved.pop(call.id, None)
    del call.agent.open_calls[call.id]
    if call.agent.outside:
        _hand_over_result(state, call)
    elif call.agent.awaited and not call.agent.open_calls:
        _end_turn(state, call.agent)


def _was_given_no_tools(call: CallState) -> bool:
    """Whether this is a delegation that left its sub-agent none of the tools that it was offered with."""
    child, offer = call.child, call.agent.offer
    return bool(child and not child.grant.tools and offer and offer.delegates.get(child.name))


def _end_turn(state: State, agent: AgentState) -> None:
    """The model gets a turn's results together, in the order in which it asked."""
    for call in agent.awaited:
        assert call.result
        _say(agent, call.result)
    agent.awaited = []
    _make_ready(state, agent)
