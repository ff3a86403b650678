"""Runs and calls as rows."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

from rich.text import Text

from counterfoil.orchestrator.audit import search
from counterfoil.orchestrator.cli.output import complain, console, print_json, safe, signature, when
from counterfoil.orchestrator.cli.sources import find_run, open_log
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.run import Call

STATUS_STYLES = {"completed": "green", "failed": "red", "cancelled": "red", "waiting": "yellow"}
COUNTABLE = ("tool", "user", "reason", "agent", "tenant")


def print_rows(headings: Sequence[str], rows: Sequence[Sequence[Text]]) -> None:
    """One line for each, however narrow the terminal, so that ids can be copied and lines searched."""
    lines = [[Text(heading, "bold") for heading in headings], *rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    out = console()
    for *cells, last in lines:
        gaps = (" " * (width - cell.cell_len + 2) for cell, width in zip(cells, widths, strict=False))
        out.print(Text.assemble(*(c + gap for c, gap in zip(cells, gaps, strict=True)), last), soft_wrap=True)


def who(user: str | None, tenant: str) -> str:
    return (user or "nobody") + ("" if tenant == "default" else f" ({tenant})")


def summary(state: State) -> dict[str, Any]:
    request, calls = state.request, state.calls.values()
    return {
        "id": state.id,
        "requested_at": moment(request.at),
        "user": request.user and request.user.id,
        "tenant": state.tenant,
        "session": request.session,
        "agent": request.agent,
        "trial": request.trial,
        "status": state.status,
        "reason": state.ending and state.ending.reason,
        "error": state.ending and state.ending.message,
        "prompt": request.prompt,
        "output": state.agents[ROOT].output if state.status == "completed" and ROOT in state.agents else None,
        "calls": sum(call.attempts > 0 for call in calls),
        "denials": sum(call.denial is not None for call in calls),
        "pending": len(state.waiting),
        "unknown": sum(call.unknown for call in calls),
    }


async def list_runs(
    db: str | None, query: search.Query, before: str | None, limit: int, *, json: bool
) -> None:
    async with open_log(db) as log:
        before = before and await find_run(log, before)
        found = [
            summary(journal.state) for journal in await search.runs(log, query, before, limit + 1, complain)
        ]
    page = found[:limit]
    if json:
        print_json(page)
    elif page:
        print_rows(["RUN", "TIME", "USER", "AGENT", "STATUS", "CALLS", "PROMPT"], [*map(_run_row, page)])
        if len(found) > limit:
            _hint(f"More: add --before {page[-1]['id']}")
    else:
        _hint("No runs match.")


def _run_row(run: dict[str, Any]) -> list[Text]:
    calls = Text(str(run["calls"]))
    for key, word, style in ("denials", "denied", "red"), ("unknown", "unknown", "yellow"):
        if run[key]:
            calls.append(f", {run[key]} {word}", style)
    return [
        safe(run["id"], width=128),
        Text(when(run["requested_at"])),
        safe(who(run["user"], run["tenant"]), width=80),
        safe(run["agent"], width=64),
        Text(run["status"], STATUS_STYLES.get(run["status"], "")),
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


async def list_calls(found: AsyncIterator[search.Verdict], limit: int, *, json: bool) -> None:
    page: list[dict[str, Any]] = []
    more = False
    async for call, seq, cursor in found:
        if more := len(page) == limit:
            break
        page.append({**_facts(call), "seq": seq, "cursor": cursor})
    if json:
        print_json(page)
    elif page:
        print_rows(["TIME", "RUN", "AT", "USER", "AGENT", "VERDICT", "CALL"], [*map(_call_row, page)])
        if more:
            _hint(f"More: add --before {page[-1]['cursor']}")
    else:
        _hint("No calls match.")


def _call_row(call: dict[str, Any]) -> list[Text]:
    return [
        Text(when(call["at"])),
        safe(call["run"], width=128),
        Text(str(call["seq"])),
        safe(who(call["user"], call["tenant"]), width=80),
        safe(call["agent"], width=64),
        Text("allowed", "green") if call["allowed"] else safe(f"denied: {call['reason']}", "red", width=40),
        safe(signature(call["tool"], call["arguments"]), width=100),
    ]


async def count_calls(found: AsyncIterator[search.Verdict], by: str, *, json: bool) -> None:
    fields = list(dict.fromkeys(name.strip() for name in by.split(",")))
    if not set(fields) <= set(COUNTABLE):
        raise BadRequest(f"--count takes any of {','.join(COUNTABLE)}, with commas between them, not {by!r}.")
    counts: Counter[tuple[str | None, ...]] = Counter()
    async for verdict in found:
        counts[tuple(map(_facts(verdict.call).get, fields))] += 1
    if json:
        print_json([{**dict(zip(fields, key, strict=True)), "count": n} for key, n in counts.most_common()])
    elif counts:
        rows = [
            [Text(str(n)), *(safe(part or "-", width=80) for part in key)] for key, n in counts.most_common()
        ]
        print_rows(["COUNT", *map(str.upper, fields)], rows)
    else:
        _hint("No calls match.")


def _hint(text: str) -> None:
    console(stderr=True).print(safe(text, "dim"), soft_wrap=True)
