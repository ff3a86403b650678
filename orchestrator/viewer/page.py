"""The page and its data. Each message and tool list is in it once, however many requests held them."""

import json
from base64 import b64encode
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from counterfoil.agents.messages import Message
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.requests import usable
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.log.history import History
from counterfoil.orchestrator.operations.explain import Why, explain
from counterfoil.orchestrator.operations.model_view import ModelView
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.operations.timeline import answer, hops, line, subject, summary
from counterfoil.orchestrator.operations.words import compact

MARK = 'name="generator" content="Counterfoil"'
_SCRIPTS = "dom.js", "lanes.js", "path.js", "detail.js", "page.js"


def page(recording: Recording) -> str:
    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    style, script = asset("page.css"), "\n".join(map(asset, _SCRIPTS))
    data = _data(recording)
    hashes = {"style_hash": _hash(style), "script_hash": _hash(script)}
    return Template(asset("page.html")).substitute(hashes, style=style, script=script, data=data)


def _hash(text: str) -> str:
    return "sha256-" + b64encode(sha256(text.encode()).digest()).decode()


def _json(value: Any) -> str:
    # Without a "<", no text can end the element or open a comment in it.
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


def _data(recording: Recording) -> str:
    """Each event becomes text at once: encoding or collecting them together would hold up other threads."""
    walk, events = Walk(recording), []
    pool: dict[Any, int] = {}
    for event in walk:
        found = explain(walk, event)
        walk.fold(event)
        agent, call = subject(walk.state, event)
        item = line(walk, event)._asdict() | {"type": event.type, "call": call.id if call else None}
        item["raw"] = event.model_dump_json(indent=1, exclude_defaults=True)
        if isinstance(found, ModelView):
            item["saw"] = _saw(found, pool)
        elif isinstance(found, Why):
            # Values go to the page as text, since JavaScript would round a long id.
            item["why"] = asdict(found) | {"arguments": [[k, compact(v)] for k, v in found.arguments.items()]}
        elif isinstance(event, ev.ModelReplied) and agent:
            item["reply"] = len(agent.messages) - 1
        if isinstance(event, ev.GrantIssued):
            item["child"] = event.grant.id
        events.append(_json(item))
    state, earlier = walk.state, recording.earlier
    agents = [
        hop._asdict() | {"messages": [*map(_message, state.agents[hop.grant].messages)]}
        for hop in hops(state)
    ]
    history = [*map(_message, usable(earlier.messages) if isinstance(earlier, History) else ())]
    rest = _json({"run": _run(state), "agents": agents, "history": history, "pool": [*pool]})
    return '{"events":[' + ",".join(events) + "]," + rest.removeprefix("{")


def _run(state: State) -> dict[str, Any]:
    shown = "id", "user", "tenant", "session", "client", "trial", "status", "prompt", "calls", "unknown"
    run = {key: value for key, value in summary(state).items() if key in shown}
    return run | {"answer": answer(state), "tokens": state.usage.total_tokens}


def _saw(saw: ModelView, pool: dict[Any, int]) -> dict[str, Any]:
    def pooled(value: Any) -> int:
        return pool.setdefault(value, len(pool))

    request = saw.request
    tools = tuple(pooled((tool.name, tool.description, compact(tool.parameters))) for tool in request.tools)
    return {
        "instructions": pooled(request.instructions),
        "schema": pooled(compact(request.output_schema) if request.output_schema else ""),
        "tools": pooled(tools),
        "hidden": pooled(tuple(map(pooled, saw.hidden))),
        "earlier": saw.earlier,
        "own": len(request.messages) - saw.earlier,
        "missing": saw.missing,
    }


def _message(message: Message) -> dict[str, Any]:
    calls = [f"{call.name} {call.arguments}" for call in message.calls]
    return {"role": message.role, "text": message.content, "reasoning": message.reasoning, "calls": calls}
