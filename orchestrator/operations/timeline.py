"""A run in words: a line for each event. The terminal and the page share them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from counterfoil.agents.files import File
from counterfoil.agents.specs import DELEGATE
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.known import in_words
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.operations.recording import Walk
from counterfoil.orchestrator.operations.summary import answer
from counterfoil.orchestrator.operations.words import compact, count, signature

Tone = Literal["plain", "quiet", "routine", "model", "allowed", "denied", "waiting", "failed"]
LONGEST = 240


class Line(NamedTuple):
    seq: int
    at: float
    grant: str | None
    tone: Tone
    title: str
    text: str


def timeline(walk: Walk) -> Iterator[Line]:
    for event in walk:
        walk.fold(event)
        yield line(walk, event)


def line(walk: Walk, event: ev.Event) -> Line:
    """Of an event that the walk has taken in."""
    state = walk.state
    agent, call = subject(state, event)
    tone, title, text = (call and _of_call(event, call)) or _of_agent(event) or _of_run(event, state)
    text = text if len(text) <= LONGEST else text[: LONGEST - 1] + "…"
    return Line(walk.seq, state.now, agent.grant.id if agent else None, tone, title, text)


def line_for_user(walk: Walk, event: ev.Event) -> Line:
    """Without what is for operators: results, errors' details, and what agents said among themselves."""
    whole, (_, call) = line(walk, event), subject(walk.state, event)
    asked = "" if call is None else "a delegation" if call.tool == DELEGATE else spelled(call)[: LONGEST // 2]
    match event:
        case ev.RunRequested() | ev.UserPrompted() | ev.RunEnded(status="completed"):
            return whole
        case ev.QuestionAsked() | ev.QuestionAnswered():
            return whole
        case ev.ApprovalAnswered() | ev.RunCancelled() | ev.GrantRevoked() | ev.RunWaiting():
            return whole
        case ev.GrantIssued():
            return whole._replace(text=f"to {event.grant.agent}")
        case ev.CallDenied():
            return whole._replace(text=f"{asked} · {event.reason}")
        case ev.AgentEnded() | ev.RunEnded():
            return whole._replace(text=event.reason or "")
    return whole._replace(text=asked)


def file_in_words(file: File) -> str:
    return f"[{file.name or 'a file'}, {file.media_type}, {count(file.size, 'byte')}]"


def subject(state: State, event: ev.Event) -> tuple[AgentState | None, CallState | None]:
    """The agent and the call that an event is about."""
    if call := state.calls.get(getattr(event, "call", None) or ""):
        return call.agent, call
    if isinstance(event, ev.GrantIssued):
        return state.agents.get(event.grant.id), None
    grant = event.claims.grant if isinstance(event, ev.TokenIssued) else getattr(event, "grant", None)
    return state.agents.get(grant or ""), None


def spelled(call: CallState) -> str:
    arguments = call.shown_arguments
    if call.tool == DELEGATE and isinstance(arguments.get("agent"), str):
        return f"{arguments['agent']}: {arguments.get('task', '')}"
    return signature(call.tool, arguments)


def _of_call(event: ev.Event, call: CallState) -> tuple[Tone, str, str] | None:
    match event:
        case ev.CallOpened():
            return "model", "call asked", spelled(call)
        case ev.CallClaimed():
            return "plain", "call repeated", spelled(call)
        case ev.CallPrepared():
            return "routine", "prepared", event.problem or spelled(call)
        case ev.CallAllowed():
            return "allowed", "allowed", spelled(call)
        case ev.CallDenied():
            return "denied", "denied", f"{spelled(call)[: LONGEST // 2]} · {event.reason}: {event.detail}"
        case ev.GrantIssued():
            return "allowed", "delegated", spelled(call)
        case ev.CallReturned(code=None):
            return "plain", "returned", f"{call.tool} → {compact(event.result)}"
        case ev.CallReturned():
            return "failed", "failed", f"{call.tool} → {event.code} {event.message} {event.detail}".strip()
        case ev.CallTimedOut():
            return "failed", "timed out", spelled(call)
        case ev.CallInterrupted():
            outcome = {
                "retry": "it is tried again",
                "unknown": "outcome unknown",
                "harmless": "it only reads",
            }
            return "failed", "interrupted", f"{outcome[event.outcome]} · {spelled(call)}"
        case ev.ApprovalRequested():
            unknown = in_words(target for target in event.targets if not target.known)
            shown = f"{spelled(call)[: LONGEST // 3]} · {unknown}" if unknown else spelled(call)
            return "waiting", "needs approval", shown
        case ev.ApprovalAnswered():
            answer = "approves" if event.approved else "rejects"
            what = call.tool
            if event.edit and event.edit.arguments is not None:
                answer, what = "edits and approves", signature(call.tool, event.edit.arguments)
            return "plain", "answer", f"{event.by.id} {answer} {what}{_because(event.reason)}"
        case ev.ApprovalGranted():
            return "allowed", "approved", spelled(call)
        case ev.ApprovalRefused() | ev.AnswerRefused():
            return "waiting", "answer refused", f"{event.reason}: {event.detail}"
        case ev.QuestionAsked():
            return "waiting", "asks the user", call.question or ""
        case ev.QuestionAnswered():
            return (
                "plain",
                "user answers",
                " ".join([f"{event.by.id}:", *map(file_in_words, event.files), event.text]),
            )
    return None


def _of_agent(event: ev.Event) -> tuple[Tone, str, str] | None:
    match event:
        case ev.GrantIssued():
            return "plain", "granted", count(len(event.grant.tools), "tool")
        case ev.TokenIssued():
            return "routine", "token", f"for {event.claims.aud}, as {' → '.join(event.claims.agents)}"
        case ev.ToolsOffered():
            names = [*event.tools, *(f"agent {name}" for name in event.delegates)]
            names += ["questions to the user"] if event.asks else []
            return "quiet", "offered", ", ".join(names) or "nothing"
        case ev.ModelRequested():
            return "quiet", "model asked", ""
        case ev.ModelReplied() if event.summary:
            return "model", "summarized", event.summary.text
        case ev.ModelSwitched():
            return "waiting", "model fallback", f"to model {event.model + 1} of its list"
        case ev.CheckRequested():
            return "routine", "check due", f"of the {event.subject}"
        case ev.CheckAnswered(outcome="passed"):
            return "quiet", "checks passed", ""
        case ev.CheckAnswered():
            outcome = event.outcome.replace("_", " ")
            return "denied", "check failed", f"{event.check}: {outcome}{_because(event.message)}"
        case ev.ModelReplied(reply=reply):
            calls = f"asks for {', '.join(call.name for call in reply.calls)}" if reply.calls else ""
            stop = {"done": "", "length": "cut off", "refusal": "refused"}[reply.stop]
            return "model", "model replied", " · ".join(filter(None, [stop, calls, reply.text]))
        case ev.ModelFailed():
            return "failed", "model failed", event.error
        case ev.ModelPostponed():
            return "waiting", "model retry", f"in {event.seconds:g} s"
        case ev.OutputRejected():
            return "failed", "bad answer", event.message
        case ev.AgentEnded(reason=None):
            return "quiet", "finished", ""
        case ev.AgentEnded():
            return "failed", "stopped", f"{event.reason}: {event.message}"
        case ev.GrantRevoked():
            return "failed", "revoked", f"by {event.by or 'the host'}{_because(event.reason)}"
    return None


def _of_run(event: ev.Event, state: State) -> tuple[Tone, str, str]:
    match event:
        case ev.RunRequested():
            title = "requested" if not event.fork else "forked dry" if event.dry else "forked"
            return "plain", title, " ".join([*map(file_in_words, event.files), event.prompt])
        case ev.UserPrompted():
            return "plain", "prompted", " ".join([*map(file_in_words, event.files), event.prompt])
        case ev.GateOpened():
            lost = f", without {', '.join(event.withheld)}" if event.withheld else ""
            return "plain", "gate opened", f"by {state.request.client or 'an outside agent'}{lost}"
        case ev.RunStarted():
            return "routine", "started", f"at turn {event.turn} of its session" if event.turn else ""
        case ev.RunResumed():
            changed = event.catalogue != state.request.catalogue
            return "plain", "resumed", "on changed code" if changed else ""
        case ev.RulesChanged():
            return "plain", "rules changed", f"version {event.rules} judges from here on"
        case ev.RunPaused():
            return "waiting", "paused", "its caller went away" if event.abandoned else ""
        case ev.RunWaiting():
            return "waiting", "waiting", _awaited(state)
        case ev.RunCancelled():
            return "failed", "cancelled", f"by {event.by or 'the host'}{_because(event.reason)}"
        case ev.SessionBlocked():
            return "failed", "blocked", f"by run {event.by}"
        case ev.DeadlinesShifted():
            return "quiet", "time shifted", f"deadlines move by {round(event.seconds, 3):g} s"
        case ev.RunEnded(status="completed"):
            return "plain", "completed", answer(state)
        case ev.RunEnded():
            tone: Tone = "denied" if event.reason == "forbidden" else "failed"
            return tone, event.status, f"{event.reason}: {event.message}"
    return "routine", event.type.replace(".", " "), ""


def _awaited(state: State) -> str:
    questions = sum(call.question is not None for call in state.waiting.values())
    numbers = {"approval": len(state.waiting) - questions, "answer": questions}
    return f"for {' and '.join(count(number, noun) for noun, number in numbers.items() if number)}"


def _because(reason: str) -> str:
    return f": {reason}" if reason else ""
