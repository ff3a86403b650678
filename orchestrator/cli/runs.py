"""`counterfoil runs` and `calls`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import (
    Agent,
    Db,
    Had,
    Json,
    KeyFile,
    Place,
    Session,
    Since,
    Status,
    Tenant,
    Tool,
    Until,
    User,
    command,
)
from counterfoil.orchestrator.cli.output import STATUS_STYLES, print_json, print_rows, safe, say, when, who
from counterfoil.orchestrator.cli.sources import application, find_run, log_of
from counterfoil.orchestrator.operations.words import signature

if TYPE_CHECKING:
    from collections import Counter

    from counterfoil.orchestrator.operations.search import FoundCall

commands = typer.Typer()

Client = Annotated[str | None, Option(metavar="NAME", help="Only the gates of this program.")]
Object = Annotated[str | None, Option(metavar="TYPE:ID", help="Only calls that named it, as employee:42.")]
Allowed = Annotated[bool | None, Option("--allowed/--denied", help="Only these. By default both.")]
Code = Annotated[str | None, Option(metavar="CODE", help="Only denials for this, such as relation.")]
Count = Annotated[str | None, Option(metavar="FIELDS", help="Count all, by tool,user,reason,agent,tenant.")]
Before = Annotated[str | None, Option(metavar="CURSOR", help="The next page, as the last one named it.")]
Limit = Annotated[int, Option(min=1, metavar="N", help="The most to list.")]


@commands.command()
@command
async def runs(
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    client: Client = None,
    tool: Tool = None,
    status: Status = None,
    had: Had = None,
    since: Since = None,
    until: Until = None,
    before: Before = None,
    limit: Limit = 20,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    from counterfoil.orchestrator.operations import search
    from counterfoil.orchestrator.operations.summary import summary

    filters: dict[str, Any] = {"user": user, "tenant": tenant, "session": session, "agent": agent}
    filters |= {"tool": tool, "status": status, "had": had, "since": since, "until": until}
    async with application(Place(db, keys)) as app:
        before = before and await find_run(app, before)
        found = await search.runs(log_of(app), search.Query(**filters, client=client), before, limit + 1)
    page = [summary(journal.state) for journal in found[:limit]]
    if json:
        print_json(page)
    else:
        headings = ["RUN", "TIME", "USER", "AGENT", "STATUS", "CALLS", "PROMPT"]
        _print_page("runs", headings, [*map(_run_row, page)], page[-1]["id"] if found[limit:] else None)


def _run_row(run: dict[str, Any]) -> list[object]:
    calls = safe(run["calls"])
    if run["denials"]:
        calls.append(f", {run['denials']} denied", "red")
    if run["unknown"]:
        calls.append(f", {run['unknown']} unknown", "yellow")
    status = safe(run["status"], STATUS_STYLES.get(run["status"], ""))
    user, prompt = who(run["user"], run["tenant"]), safe(run["prompt"], width=40)
    agent = f"{run['agent']} via {run['client']}" if run["client"] else run["agent"]
    return [run["id"], when(run["requested_at"]), user, safe(agent, width=80), status, calls, prompt]


@commands.command()
@command
async def calls(
    object: Object = None,
    allowed: Allowed = None,
    reason_code: Code = None,
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    since: Since = None,
    until: Until = None,
    count: Count = None,
    before: Before = None,
    limit: Limit = 20,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """List or count tool calls, allowed and denied."""
    from counterfoil.orchestrator.operations.search import Query, count_calls

    filters: dict[str, Any] = {"user": user, "tenant": tenant, "session": session, "agent": agent}
    filters |= {"tool": tool, "since": since, "until": until}
    filters |= {"object": object, "allowed": allowed, "reason": reason_code}
    async with application(Place(db, keys)) as app:
        if count is not None:
            fields = list(dict.fromkeys(name.strip() for name in count.split(",")))
            _print_counts(await count_calls(log_of(app), Query(**filters), before, fields), fields, json=json)
            return
        found = await app.calls(**filters, before=before, limit=limit + 1)
    page = [_call_json(call) for call in found[:limit]]
    if json:
        print_json(page)
    else:
        headings = ["TIME", "RUN", "AT", "USER", "AGENT", "VERDICT", "CALL"]
        _print_page("calls", headings, [*map(_call_row, page)], page[-1]["cursor"] if found[limit:] else None)


def _call_json(call: FoundCall) -> dict[str, Any]:
    return {
        "at": call.at,
        "run": call.run_id,
        "id": call.id,
        "user": call.user and call.user.id,
        "tenant": call.user.tenant if call.user else "default",
        "agent": call.agent,
        "tool": call.tool,
        "arguments": call.arguments,
        "objects": call.objects,
        "allowed": call.reason is None,
        "reason": call.reason,
        "detail": call.detail,
        "seq": call.seq,
        "cursor": call.cursor,
    }


def _call_row(call: dict[str, Any]) -> list[object]:
    verdict = (
        safe("allowed", "green") if call["allowed"] else safe(f"denied: {call['reason']}", "red", width=40)
    )
    user = who(call["user"], call["tenant"])
    made = safe(signature(call["tool"], call["arguments"]), width=100)
    return [when(call["at"]), call["run"], call["seq"], user, call["agent"], verdict, made]


def _print_counts(counts: Counter[tuple[Any, ...]], fields: list[str], *, json: bool) -> None:
    if json:
        print_json([{**dict(zip(fields, key, strict=True)), "count": n} for key, n in counts.most_common()])
    else:
        rows: list[list[object]] = [[n, *(part or "-" for part in key)] for key, n in counts.most_common()]
        _print_page("calls", ["COUNT", *map(str.upper, fields)], rows)


def _print_page(noun: str, headings: list[str], rows: list[list[object]], before: str | None = None) -> None:
    if rows:
        print_rows(headings, rows)
    else:
        say(f"No {noun} match.", "dim", stderr=True)
    if before:
        say(f"More: add --before {before}", "dim", stderr=True)
