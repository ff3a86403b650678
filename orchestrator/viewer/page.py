"""The page and its data. Each message and tool list is in it once, however many requests held them."""

import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from counterfoil.agents.messages import Message
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.operations.explain import Why, explain
from counterfoil.orchestrator.operations.model_view import ModelView
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.operations.summary import answer, hops, summary
from counterfoil.orchestrator.operations.timeline import (
    Tone,
    file_in_words,
    line,
    line_for_user,
    subject,
)
from counterfoil.orchestrator.operations.words import compact
from counterfoil.orchestrator.viewer.approvals import approval_facts

MARK = 'name="generator" content="Counterfoil"'
STYLES = "theme.css", "page.css"
SCRIPTS = "dom.js", "path.js", "run.js", "search.js", "lanes.js", "detail.js", "page.js"
_DATA = '<script type="application/json" id="data">'


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def page(recording: Recording, internals: bool = True) -> str:
    style, script = "\n".join(map(asset, STYLES)), "\n".join(map(asset, SCRIPTS))
    parts = {"style": style, "script": script, "markup": asset("run.html")}
    hashes = {"style_hash": _hash(style), "script_hash": _hash(script)}
    return Template(asset("page.html")).substitute(parts | hashes, data=_data(recording, internals))


def data_in(html: str) -> str:
    """The JSON of a page, for another page that has the same markup and scripts. It holds no "<"."""
    return html.partition(_DATA)[2].partition("<")[0]


def _hash(text: str) -> str:
    return "sha256-" + b64encode(sha256(text.encode()).digest()).decode()


def _json(value: Any) -> str:
    # Without a "<", no text can end the element or open a comment in it.
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


class _Messages:
    """All that one agent's model was sent or wrote. A request is a few spans of them."""

    def __init__(self) -> None:
        self.all: list[Message] = []
        self._positions: dict[int, int] = {}
        self._last_sent: Sequence[Message] = ()
        self._last_spans: list[list[int]] = []

    def position(self, message: Message) -> int:
        if id(message) not in self._positions:
            self._positions[id(message)] = len(self.all)
            self.all.append(message)
        return self._positions[id(message)]

    def spans(self, messages: Sequence[Message]) -> list[list[int]]:
        """Most requests are the one before with a few messages more, and only those are looked up."""
        known = len(self._last_sent) if messages[: len(self._last_sent)] == self._last_sent else 0
        spans = [list(span) for span in self._last_spans] if known else []
        for position in map(self.position, messages[known:]):
            if spans and spans[-1][1] == position:
                spans[-1][1] += 1
            else:
                spans.append([position, position + 1])
        self._last_sent, self._last_spans = messages, spans
        return spans


def _data(recording: Recording, internals: bool) -> str:
    """Each event becomes text at once: encoding or collecting them together would hold up other threads."""
    walk, events, tones = Walk(recording), [], []
    pool: dict[Any, int] = {}
    approvals: dict[str, list[dict[str, Any]]] = {}
    asked_at: dict[str, int] = {}
    said: defaultdict[str, _Messages] = defaultdict(_Messages)
    for event in walk:
        found = explain(walk, event) if internals else None
        walk.fold(event)
        agent, call = subject(walk.state, event)
        shown = line(walk, event) if internals else line_for_user(walk, event)
        item = shown._asdict() | {"type": event.type, "call": call.id if call else None}
        if isinstance(event, ev.GrantIssued):
            item["child"] = event.grant.id
        if isinstance(event, ev.ApprovalRequested | ev.QuestionAsked):
            asked_at[event.call] = walk.seq
        if internals:
            item |= _internals(event, found, agent, pool, said[shown.grant or ""])
        if internals and call:
            for name, text in approval_facts(walk, event, call):
                approvals.setdefault(call.id, []).append({"name": name, "text": text, "seq": walk.seq})
        events.append(_json(item))
        tones.append(shown.tone)
    state = walk.state
    agents = [hop._asdict() | {"messages": [*map(_message, said[hop.grant].all)]} for hop in hops(state)]
    run = _run(state, internals) | {"opens_at": _opens_at(state, tones, asked_at)}
    rest = _json({"run": run, "agents": agents, "pool": [*pool], "approvals": approvals})
    return "".join(['{"events":[', ",".join(events), "],", rest.removeprefix("{")])


def _internals(
    event: ev.Event,
    found: ModelView | Why | None,
    agent: AgentState | None,
    pool: dict[Any, int],
    said: _Messages,
) -> dict[str, Any]:
    item: dict[str, Any] = {"raw": event.model_dump_json(indent=1, exclude_defaults=True)}
    if isinstance(found, ModelView):
        item["saw"] = _model_view(found, pool) | {"messages": said.spans(found.request.messages)}
    elif isinstance(found, Why):
        item["why"] = _why(found)
    elif isinstance(event, ev.ModelReplied) and agent:
        item["reply"] = said.position(agent.messages[-1])
    return item


def _why(why: Why) -> dict[str, Any]:
    shown = "tool arguments reason detail told checklist grants revision relations checks"
    # Values go to the page as text, since JavaScript would round a long id.
    arguments = [[name, compact(value)] for name, value in why.arguments.items()]
    fields = asdict(why) | {"arguments": arguments}
    return {key: fields[key] for key in shown.split() if fields[key]}


def _opens_at(state: State, tones: Sequence[Tone], asked_at: Mapping[str, int]) -> int:
    """What a reader came for: why the run failed, or what it waits for, or else its first denial."""
    if state.status in ("failed", "cancelled"):
        seq = len(tones)
        while seq > 1 and tones[seq - 2] == "failed":  # back over the endings, to what caused them
            seq -= 1
        return seq
    if state.waiting:
        return min(asked_at[call] for call in state.waiting)
    return tones.index("denied") + 1 if "denied" in tones else 1


def _run(state: State, internals: bool) -> dict[str, Any]:
    shown = "id", "user", "tenant", "session", "client", "trial", "status", "prompt", "calls", "unknown"
    run = {key: value for key, value in summary(state).items() if key in (*shown, "forked_from", "dry")}
    said = answer(state) if internals or state.status == "completed" else state.ending and state.ending.reason
    return run | {"answer": said, "tokens": state.usage.total_tokens}


def _model_view(view: ModelView, pool: dict[Any, int]) -> dict[str, Any]:
    def pooled(value: Any) -> int:
        return pool.setdefault(value, len(pool))

    request = view.request
    tools = tuple(pooled((tool.name, tool.description, compact(tool.parameters))) for tool in request.tools)
    return {
        "instructions": pooled(request.instructions),
        "schema": pooled(compact(request.output_schema) if request.output_schema else ""),
        "tools": pooled(tools),
        "hidden": pooled(tuple(map(pooled, view.hidden))),
        "missing": view.missing,
    }


def _message(message: Message) -> dict[str, Any]:
    calls = [f"{call.name} {call.arguments}" for call in message.calls]
    text = "\n".join(filter(None, [message.content, *map(file_in_words, message.files)]))
    role = message.role if message.keeps is None else "summary"
    return {"role": role, "text": text, "reasoning": message.reasoning, "calls": calls}
