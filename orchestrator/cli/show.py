"""`counterfoil show` and `view`: a run, or one of its events, in the terminal or as a page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import Db, Json, KeyFile, Output, Place, command
from counterfoil.orchestrator.cli.output import (
    STATUS_STYLES,
    console,
    joined,
    print_json,
    print_lines,
    safe,
    say,
    when,
    who,
)
from counterfoil.orchestrator.cli.sources import application, log_of, run_or_file
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.words import compact, count, signature

if TYPE_CHECKING:
    from rich.text import Text

    from counterfoil.agents.messages import Message
    from counterfoil.orchestrator.core.state import State
    from counterfoil.orchestrator.log.log import Log
    from counterfoil.orchestrator.operations.explain import Why
    from counterfoil.orchestrator.operations.model_view import ModelView
    from counterfoil.orchestrator.operations.recording import Walk
    from counterfoil.orchestrator.operations.timeline import Line

commands = typer.Typer()

Source = Annotated[str, Argument(metavar="RUN", help="A run's id, the start of it, or an exported file.")]
At = Annotated[int | None, Option(metavar="N", help="One event: a model's request, or a decision's reason.")]
Follow = Annotated[bool, Option("--follow", help="Go on printing until the run ends.")]

_MARKS = {True: ("✓", ""), False: ("✕", "red"), None: ("–", "dim")}
_STYLES = {
    "quiet": "dim",
    "routine": "dim",
    "model": "cyan",
    "allowed": "green",
    "denied": "bold red",
    "waiting": "yellow",
    "failed": "red",
}


@commands.command()
@command
async def show(
    run: Source,
    at: At = None,
    follow: Follow = False,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """Show a run's outcome, agents and timeline."""
    from counterfoil.orchestrator.operations.export import read_recording
    from counterfoil.orchestrator.operations.recording import Recording, Walk

    if follow and at is not None:
        raise typer.BadParameter("--at shows one event, so leave out --follow.")
    app = application(Place(db, keys))
    async with run_or_file(app, run) as source:
        if isinstance(source, Path):
            recording = read_recording(source)
        elif at is None:
            await _show_stored(log_of(app), source, follow=follow, json=json)
            return
        else:
            recording = await Recording.load(log_of(app), source, messages=True)
    if at is None:
        _show(Walk(recording), follow=follow, json=json)
    else:
        _show_event(Walk(recording), at, json=json)


@commands.command()
@command
async def view(run: Source, output: Output, db: Db = None, keys: KeyFile = None) -> None:
    """Write a run as one self-contained web page."""
    from counterfoil.orchestrator.operations.kept_files import save
    from counterfoil.orchestrator.viewer.page import MARK

    app = application(Place(db, keys))
    async with run_or_file(app, run) as source:
        save(output, (await app.view(source)).encode(), MARK)
    shown = f"the run in {source}" if isinstance(source, Path) else f"run {source}"
    say(f"Wrote {shown} to {output}. Open it in a browser.")


async def _show_stored(log: Log, run_id: str, *, follow: bool, json: bool) -> None:
    from counterfoil.orchestrator.log.records import RUNS
    from counterfoil.orchestrator.operations.recording import Recording, Walk
    from counterfoil.orchestrator.operations.timeline import timeline

    stream = RUNS + run_id
    events, head = await log.streams.read(stream, trusted=False)
    walk = Walk(Recording(run_id, events))  # a timeline needs neither the graph nor the session
    _show(walk, follow=follow, json=json)
    while follow and not walk.state.ending:
        await log.store.wait_for_change(stream, head)
        more, head = await log.streams.read(stream, head, trusted=False)
        events += more
        _show_lines(walk, [*timeline(walk)], json=json)


def _show(walk: Walk, *, follow: bool, json: bool) -> None:
    from counterfoil.orchestrator.operations.summary import hops, summary
    from counterfoil.orchestrator.operations.timeline import timeline

    lines, state = [*timeline(walk)], walk.state
    if json and not follow:
        agents, events = [hop._asdict() for hop in hops(state)], [_event(walk, item) for item in lines]
        print_json({**summary(state), "agents": agents, "events": events})
        return
    if not json:
        print_lines(_heading(state))
        _print_agents(state)
        print_lines(_section("Timeline"))
    _show_lines(walk, lines, json=json)
    if not json and not follow:
        say()
        say("Add --at N for what a model saw, or for a decision's full reason.", "dim")


def _show_lines(walk: Walk, lines: list[Line], *, json: bool) -> None:
    if json:
        for item in lines:
            print(dumps(_event(walk, item)), flush=True)
        return
    names = {grant: f"{agent.name} {grant}" for grant, agent in walk.state.agents.items()}
    width = max(map(len, names.values()), default=0)
    print_lines(
        joined(
            safe(f"{item.seq:>5} {item.at - walk.state.request.at:>+9.3f}s  ", "dim"),
            safe(names.get(item.grant or "", "").ljust(width), width=80),
            safe(f"  {item.title:<14} ", _STYLES.get(item.tone, "")),
            safe(item.text, "red" if item.tone == "denied" else "", width=240),
        )
        for item in lines
        if item.tone != "routine"
    )


def _event(walk: Walk, item: Line) -> dict[str, Any]:
    event = walk.recording.events[item.seq - 1]
    return {"seq": item.seq, "at": item.at, "type": event.type, **event.model_dump(mode="json")}


def _section(title: str) -> list[Text]:
    return [safe(""), safe(title, "bold")]


def _field(name: str, value: object, style: str = "", width: int = 2000) -> Text:
    return joined(safe(f"{name:<12}", "dim"), safe(value, style, width=width))


def _quoted(text: str) -> Iterator[Text]:
    """Behind a bar, so that no line of it can pass for one of ours."""
    for part in text.split("\n"):
        yield joined(safe("  │ ", "dim"), safe(part))


def _heading(state: State) -> Iterator[Text]:
    from counterfoil.orchestrator.operations.summary import answer, summary
    from counterfoil.orchestrator.operations.timeline import file_in_words

    run = summary(state)
    yield _field("Run", state.id, "bold")
    yield _field("User", who(run["user"], run["tenant"]))
    if run["client"]:
        yield _field("Client", run["client"])
    if run["session"]:
        yield _field("Session", run["session"])
    if run["trial"]:
        yield _field("Trial", run["trial"], "yellow")
    yield _field("Requested", f"{when(run['requested_at'])}, of {run['agent']}")
    if run["prompt"] or not state.request.gate:
        yield _field("Prompt", run["prompt"])
    for file in state.request.files:
        yield _field("", file_in_words(file))
    status = state.status + (f" ({run['reason']})" if run["reason"] else "")
    outcome = _field("Outcome", status, STATUS_STYLES.get(state.status, ""))
    outcome.append(f" · {count(run['calls'], 'call')} ran")
    for key, words in ("denials", "denied"), ("pending", "to approve"), ("unknown", "with outcome unknown"):
        if run[key]:
            outcome.append(f" · {run[key]} {words}", "red" if key == "denials" else "yellow")
    yield outcome
    if text := answer(state):
        yield _field("Answer" if state.status == "completed" else "Error", text)


def _print_agents(state: State) -> None:
    from rich.text import Text
    from rich.tree import Tree

    from counterfoil.orchestrator.operations.summary import hops

    print_lines(_section("Agents") if state.agents else ())
    trees: dict[str | None, Tree] = {None: Tree("", hide_root=True)}
    for hop in hops(state):
        held = safe(f"  holds {count(hop.tools, 'tool')}, {hop.outcome or 'at work'}", "dim", width=80)
        lines = [safe(f"{hop.agent} {hop.grant}", width=200) + held]
        lines += (safe(f"  {phrase}", "yellow", width=400) for phrase in hop.gave_up)
        trees[hop.grant] = trees[hop.parent].add(Text("\n").join(lines))
    out = console()
    out.width = 1000  # like the other lines, not wrapped: a deep tree would leave no room for its names
    out.print(trees[None])


def _show_event(walk: Walk, seq: int, *, json: bool) -> None:
    from counterfoil.orchestrator.operations.explain import Why, explain
    from counterfoil.orchestrator.operations.model_view import ModelView
    from counterfoil.orchestrator.operations.timeline import line

    event = next((event for event in walk if walk.seq == seq), None)
    if event is None:
        raise BadRequest(f"Run {walk.state.id} has events 1 to {walk.seq}. Give --at one of those.")
    found = explain(walk, event)
    walk.fold(event)
    item = line(walk, event)
    if json:
        shown: dict[str, Any] = {"run": walk.state.id, "event": _event(walk, item)}
        if isinstance(found, ModelView):
            hidden = [entry._asdict() for entry in found.hidden]
            shown |= {"request": found.request, "hidden": hidden, "missing": found.missing}
        print_json(shown | ({"why": asdict(found)} if isinstance(found, Why) else {}))
        return
    agent = f", {walk.state.agents[item.grant].name} {item.grant}" if item.grant else ""
    print_lines([_field("Event", f"{seq} of run {walk.state.id}: {event.type}{agent}", "bold")])
    if isinstance(found, ModelView):
        print_lines(_model_view(found))
    elif found:
        print_lines(_why(found))
    else:
        print_lines(_quoted(event.model_dump_json(indent=2, exclude_defaults=True)))


def _model_view(seen: ModelView) -> Iterator[Text]:
    request = seen.request
    yield from _section("Instructions")
    yield from _quoted(request.instructions)
    yield from _section("Messages")
    if seen.missing:
        yield safe(f"The session's earlier messages are missing here. {seen.missing}", "yellow")
    for index, message in enumerate(request.messages):
        yield from _message(message, " (an earlier run)" if index < seen.earlier else "")
    yield from _section(f"Tools shown: {len(request.tools)}")
    for tool in request.tools:
        yield safe(tool.name, "green", width=80)
        yield from _quoted(f"{tool.description}\n{compact(tool.parameters)}")
    if request.output_schema:
        yield from _section("Answer's schema")
        yield from _quoted(compact(request.output_schema))
    yield from _section(f"Hidden: {len(seen.hidden)}")
    for kind, name, reason, detail in seen.hidden:
        yield safe(f"{kind} {name}", "red", width=80) + safe(f"  {reason}: {detail}", width=2000)


def _message(message: Message, note: str) -> Iterator[Text]:
    from counterfoil.orchestrator.operations.timeline import file_in_words

    yield safe(f"{message.role} {message.call_id or ''}".strip() + note, "cyan", width=80)
    if message.reasoning:
        yield from _quoted(f"(reasoning) {message.reasoning}")
    if message.content:
        yield from _quoted(message.content)
    for file in message.files:
        yield from _quoted(file_in_words(file))
    for call in message.calls:
        yield from _quoted(f"→ {call.id} {call.name} {call.arguments}")


def _why(why: Why) -> Iterator[Text]:
    call = signature(why.tool, why.arguments) if why.tool else f"a run of {why.arguments['agent']}"
    yield _field("Call" if why.tool else "Request", call)
    verdict = f"{why.verdict} ({why.reason}): {why.detail}" if why.reason else why.verdict
    yield _field("Verdict", verdict, "bold red" if why.reason else "bold green")
    if why.told:
        yield _field("Model told", why.told)
    for index, check in enumerate(why.checklist):
        mark, style = _MARKS[check.passed]
        yield _field("" if index else "Checks", f"{mark} {check.kind}: {check.detail}", style)
    held = f"{why.user or 'nobody'} {'holds' if why.held else 'lacks'} {why.permission}"
    yield _field("Permission", held if why.permission else "none is needed", "" if why.held else "red")
    for index, link in enumerate(why.grants):
        limits = "; ".join(["holds it" if link.holds else "does not hold it", *link.limits])
        yield _field(
            "" if index else "Grants", f"{link.grant} {link.agent} {limits}", "" if link.holds else "red"
        )
    if why.approval:
        yield _field("Approval", why.approval)
    if why.requires:
        made = f"at revision {why.revision}" if why.checks else "not checked"
        shown = f", the last {len(why.relations)} of {why.checks}" if why.checks > len(why.relations) else ""
        yield _field("Relations", f"{', '.join(why.requires)} ({made}{shown})")
    for proof in why.relations:
        yield from _quoted(proof.text)
