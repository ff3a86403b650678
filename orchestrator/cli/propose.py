"""`counterfoil propose`. All that it prints is Python, so the output can be saved as a module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.flips import flip_lines, flips_summary
from counterfoil.orchestrator.cli.options import (
    Agent,
    App,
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
    span,
)
from counterfoil.orchestrator.cli.output import joined, print_json, print_lines, safe
from counterfoil.orchestrator.cli.sources import application, find_run
from counterfoil.orchestrator.operations.words import count

if TYPE_CHECKING:
    from rich.text import Text

    from counterfoil.orchestrator import WhatIf
    from counterfoil.orchestrator.operations.proposal import Proposal

commands = typer.Typer()

MOST_FLIPS_LISTED = 20


def _window(text: str) -> timedelta:
    if not (length := span(text)):
        raise typer.BadParameter(f"{text[:40]!a} is not a span above zero, such as 8h or 30d.")
    return length


Runs = Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Runs' ids, or their starts.")]
Window = Annotated[
    timedelta | None, Option(parser=_window, metavar="SPAN", help="Also quotas per user, over 8h or 30d.")
]
Others = Annotated[int, Option(min=0, metavar="N", help="Try it on this many of the newest other runs.")]


@commands.command()
@command
async def propose(
    runs: Runs = None,
    user: User = None,
    tenant: Tenant = None,
    session: Session = None,
    agent: Agent = None,
    tool: Tool = None,
    status: Status = None,
    had: Had = None,
    since: Since = None,
    until: Until = None,
    window: Window = None,
    others: Others = 1000,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
    json: Json = False,
) -> None:
    """Print the narrowest scopes and quotas that allow some runs.

    Select the runs by id or by filter; by default, all. It changes nothing. An attack among the selected
    runs is learnt too.
    """
    filters: dict[str, Any] = {"user": user, "tenant": tenant, "session": session, "agent": agent}
    filters |= {"tool": tool, "status": status, "had": had, "since": since, "until": until}
    async with application(Place(db, keys, app)) as opened:
        run_ids = [await find_run(opened, run) for run in runs] if runs else None
        proposal = await opened.propose(run_ids, **filters, window=window, others=others)
    if json:
        print_json({**asdict(proposal), "python": proposal.python})
    else:
        print(proposal.python)
        print_lines(joined(safe("# "), line) for line in _report(proposal))


def _report(proposal: Proposal) -> Iterator[Text]:
    yield from _flips(proposal.selected, "selected run")
    yield from _flips(proposal.others, "other run")
    if any(quota.per == "user" for quota in proposal.quotas):
        yield safe("Not tried: the quotas per user. They fit the selected runs, but others draw on them too.")
    if proposal.passed_over:
        passed_over = count(proposal.passed_over, "selected run")
        yield safe(f"Passed over {passed_over}: erased, or of agents that the app doesn't have.")
    if proposal.damaged:
        damaged = count(len(proposal.damaged), "other run")
        yield safe(f"Can't read {damaged}. See `counterfoil verify`.", "red")


def _flips(result: WhatIf, noun: str) -> Iterator[Text]:
    yield flips_summary(result, noun)
    flips = [*result.flips, *result.unknown]
    for flip in flips[:MOST_FLIPS_LISTED]:
        yield from flip_lines(flip)
    if more := flips[MOST_FLIPS_LISTED:]:
        yield safe(f"And {len(more):,} more, which --json lists.", "dim")
