"""`counterfoil replay`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.flips import damage_lines, footnotes, passed_over, report_flips
from counterfoil.orchestrator.cli.options import (
    Add,
    App,
    Db,
    Json,
    KeyFile,
    Model,
    Place,
    Remove,
    Since,
    Tenant,
    Until,
    User,
    command,
    tuples,
)
from counterfoil.orchestrator.cli.output import (
    console,
    print_json,
    print_lines,
    progress,
    safe,
    say,
)
from counterfoil.orchestrator.cli.sources import application, log_of, run_or_file
from counterfoil.orchestrator.operations.words import count

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.text import Text

    from counterfoil.orchestrator import Divergence, Orchestrator, Replay
    from counterfoil.orchestrator.log.log import Log
    from counterfoil.orchestrator.operations.search import Query
    from counterfoil.orchestrator.operations.what_if import Sweep

commands = typer.Typer()

Source = Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, its start, or an exported file.")]
All = Annotated[bool, Option("--all", help="Every run, or those that the filters pick.")]
WhatIfFlag = Annotated[
    bool, Option("--what-if", help="With --app: list the calls that today's code would flip.")
]
Without = Annotated[list[str] | None, Option(metavar="PERMISSION", help="What if nobody held this.")]


@commands.command()
@command
async def replay(
    run: Source = None,
    all: All = False,
    app: App = None,
    what_if: WhatIfFlag = False,
    model: Model = None,
    add: Add = None,
    remove: Remove = None,
    without: Without = None,
    user: User = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> bool:
    """Derive past decisions again, or see what a change flips.

    Exits 0 if nothing differs, and 1 if something does or can't be told.
    """
    from counterfoil.orchestrator.operations.search import Query

    query = Query(user, tenant, since=since, until=until)
    what_if = what_if or any([model, add, remove, without])
    if all == (run is not None):
        raise typer.BadParameter("give either a run or --all.")
    if query != Query() and not all:
        raise typer.BadParameter("--user, --tenant, --since and --until go with --all.")
    if what_if and not any([app, model, add, remove, without]):
        raise typer.BadParameter("--what-if needs a change: --app, --model, --add, --remove or --without.")
    loaded = application(Place(db, keys, app))
    changes = {"model": model, "add": tuples(add), "remove": tuples(remove), "without": without or ()}
    if run is None:
        return await _replay_many(loaded, query, changes if what_if else None, json=json)
    return await _replay_one(loaded, run, changes if what_if else None, against_code=bool(app), json=json)


async def _replay_one(
    app: Orchestrator, run: str, changes: dict[str, Any] | None, *, against_code: bool, json: bool
) -> bool:
    """With `changes`, it is a what-if. Gives whether everything stayed the same."""
    from counterfoil.orchestrator.log.streams import BrokenLog
    from counterfoil.orchestrator.operations.export import DamagedExport

    async with run_or_file(app, run) as source:
        try:
            if changes is not None:
                return report_flips(await app.what_if(source, **changes), None, json=json)
            result = await app.replay(source, against_code)
        except (BrokenLog, DamagedExport) as error:  # a finding, rather than misuse
            name = source if isinstance(source, str) else run
            if json:
                print_json({"identical": False, "damaged": {name: str(error)}})
            else:
                print_lines(damage_lines({name: error}))
            return False
    if json:
        print_json(_as_json(result))
    elif result.identical:
        basis = "under today's code" if against_code else "from the log alone"
        say(f"Identical: {count(result.decisions, 'decision')} derived again {basis}.", "green")
    else:
        print_lines(_divergence(result))
    return result.identical


async def _replay_many(
    app: Orchestrator, query: Query, changes: dict[str, Any] | None, *, json: bool
) -> bool:
    from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

    from counterfoil.orchestrator.app import code_of
    from counterfoil.orchestrator.operations.changes import Changes
    from counterfoil.orchestrator.operations.what_if import Sweep

    async with app, code_of(app) as code:
        with progress(BarColumn(), MofNCompleteColumn(), "runs", TimeRemainingColumn()) as bar:
            log = log_of(app)
            sweep = Sweep(log, _tracked(log, query, bar), Changes(code, **(changes or {})))
            if changes is None:
                return await _replay_all(sweep, bar, json=json)
            result = await sweep.what_if(strict=False)
    return report_flips(result, sweep, json=json)


async def _tracked(log: Log, query: Query, bar: Progress) -> AsyncIterator[str]:
    from counterfoil.orchestrator.operations.search import run_ids

    task, total = bar.add_task("", total=None), 0
    if not bar.disable:
        async for _ in run_ids(log, query, page=5000):
            total += 1
        bar.update(task, total=total)
    async for run_id in run_ids(log, query):
        yield run_id
        bar.advance(task)


async def _replay_all(sweep: Sweep, bar: Progress, *, json: bool) -> bool:
    from counterfoil.orchestrator.operations.replaying import replay_run

    runs = decisions = differ = 0
    diverged, told, out = [], set(), console()
    if out.is_terminal and not bar.disable:
        out = bar.console  # which keeps the bar below what it prints
    async for recording in sweep:
        result = await replay_run(recording, sweep.changes.code)
        runs += 1
        decisions += result.decisions
        differ += not result.identical
        if result.divergences and json:
            diverged.append(_as_json(result))
        elif result.divergences:  # one change in the code gives the same diff for every run
            key = hash(result.divergences[0].diff)
            print_lines(_divergence(result, diff=key not in told), out)
            told.add(key)
    if not bar.disable:
        bar.stop()
    same = not differ and not sweep.damaged
    if json:
        totals = {"identical": same, "runs": runs, "decisions": decisions}
        print_json({**totals, "diverged": diverged, **passed_over(sweep)})
    else:
        verdict = safe(f"{differ:,} diverged", "red") if differ else safe("all identical", "green")
        summary = safe(f"Replayed {count(runs, 'run')}, {count(decisions, 'decision')}: ") + verdict + "."
        print_lines([summary, *footnotes(sweep)])
    return same


def _as_json(result: Replay) -> dict[str, Any]:
    divergences = [{**asdict(divergence), "diff": divergence.diff} for divergence in result.divergences]
    return {
        "run_id": result.run_id,
        "identical": result.identical,
        "decisions": result.decisions,
        "divergences": divergences,
    }


def _divergence(result: Replay, *, diff: bool = True) -> Iterator[Text]:
    first, *later = result.divergences
    yield safe(f"Run {result.run_id} diverges at event {first.seq}. ", "bold red", width=200) + safe(
        first.message, width=2000
    )
    if diff:
        yield from _diff(first)
        for divergence in later[:5]:
            yield safe(f"  Then at event {divergence.seq}: {divergence.message}", "dim", width=2000)
        if later[5:]:
            yield safe(f"  And {len(later) - 5} more, which --json lists.", "dim")


def _diff(divergence: Divergence) -> Iterator[Text]:
    for line in filter(None, divergence.diff.split("\n")):
        yield safe(f"  {line}", {"-": "red", "+": "green"}.get(line[:1], "dim"))
