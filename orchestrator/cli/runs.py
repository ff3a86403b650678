"""Runs and calls as rows."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from rich.text import Text

from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import (
    STATUS_STYLES,
    complain,
    print_json,
    print_rows,
    safe,
    say,
    when,
    who,
)
from counterfoil.orchestrator.cli.sources import find_run, open_log
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations import search
from counterfoil.orchestrator.operations.timeline import summary
from counterfoil.orchestrator.operations.words import signature
from counterfoil.orchestrator.run import Call

COUNTABLE = ("tool", "user", "reason", "agent", "tenant")


async def runs(place: Place, query: search.Query, before: str | None, limit: int, *, json: bool) -> None:
    async with open_log(place) as log:
        before = before and await find_run(log, before)
        found = await search.runs(log, query, before, limit + 1, complain)
    page = [summary(journal.state) for journal in found[:limit]]
    if json:
        print_json(page)
    else:
        headings = ["RUN", "TIME", "USER", "AGENT", "STATUS", "CALLS", "PROMPT"]
        _print_page("runs", headings, [*map(_run_row, page)], page[-1]["id"] if found[limit:] else None)


def _print_page(noun: str, headings: list[str], rows: list[list[object]], before: str | None = None) -> None:
    if rows:
        print_rows(headings, rows)
    if before or not rows:
        say(f"More: add --before {before}" if rows else f"No {noun} match.", "dim", stderr=True)


def _run_row(run: dict[str, Any]) -> list[object]:
    calls = Text(str(run["calls"]))
    for key, word, style in ("denials", "denied", "red"), ("unknown", "unknown", "yellow"):
        if run[key]:
            calls.append(f", {run[key]} {word}", style)
    status, user = Text(run["status"], STATUS_STYLES.get(run["status"], "")), who(run["user"], run["tenant"])
    return [
        run["id"],
        when(run["requested_at"]),
        user,
        run["agent"],
        status,
        calls,
        safe(run["prompt"], width=40),
    ]


def _facts(call: Call) -> dict[str, Any]:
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
    }


async def calls(
    place: Place, query: search.Query, before: str | None, limit: int, by: str | None, *, json: bool
) -> None:
    """With `by`, all matches are counted by those fields."""
    async with open_log(place) as log:
        found = search.calls(log, query, before, complain)
        await (_list_calls(found, limit, json=json) if by is None else _count_calls(found, by, json=json))


async def _list_calls(found: AsyncIterator[search.Verdict], limit: int, *, json: bool) -> None:
    page: list[dict[str, Any]] = []
    before = None
    async for call, seq, cursor in found:
        if len(page) == limit:
            before = page[-1]["cursor"]
            break
        page.append({**_facts(call), "seq": seq, "cursor": cursor})
    if json:
        print_json(page)
    else:
        headings = ["TIME", "RUN", "AT", "USER", "AGENT", "VERDICT", "CALL"]
        _print_page("calls", headings, [*map(_call_row, page)], before)


def _call_row(call: dict[str, Any]) -> list[object]:
    verdict = (
        Text("allowed", "green") if call["allowed"] else safe(f"denied: {call['reason']}", "red", width=40)
    )
    user, made = (
        who(call["user"], call["tenant"]),
        safe(signature(call["tool"], call["arguments"]), width=100),
    )
    return [when(call["at"]), call["run"], call["seq"], user, call["agent"], verdict, made]


async def _count_calls(found: AsyncIterator[search.Verdict], by: str, *, json: bool) -> None:
    fields = list(dict.fromkeys(name.strip() for name in by.split(",")))
    if not set(fields) <= set(COUNTABLE):
        raise BadRequest(f"--count takes any of {','.join(COUNTABLE)}, with commas between them, not {by!r}.")
    counts: Counter[tuple[str | None, ...]] = Counter()
    async for verdict in found:
        counts[tuple(map(_facts(verdict.call).get, fields))] += 1
    if json:
        print_json([{**dict(zip(fields, key, strict=True)), "count": n} for key, n in counts.most_common()])
    else:
        rows: list[list[object]] = [[n, *(part or "-" for part in key)] for key, n in counts.most_common()]
        _print_page("calls", ["COUNT", *map(str.upper, fields)], rows)
