"""Replays, what-ifs and exports. `one` and `many` give whether everything stayed the same."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import (
    console,
    print_json,
    print_lines,
    progress,
    safe,
    say,
    when,
    who,
)
from counterfoil.orchestrator.cli.sources import application, find_run, log_of, open_log
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.streams import BrokenLog
from counterfoil.orchestrator.operations import export as exporting
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.code import Code, replay_against
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.orchestrator.operations.replay import Divergence, Replay, replay
from counterfoil.orchestrator.operations.search import Query, run_ids
from counterfoil.orchestrator.operations.what_if import Flip, Sweep, WhatIf, what_if
from counterfoil.orchestrator.operations.words import count, signature
from counterfoil.relations.tuples import Triple

_WORDS = {"allowed": "green", "denied": "red", "approval": "yellow", "unknown": "magenta"}


class Supposed(NamedTuple):
    model: Path | None
    add: list[str] | None
    remove: list[str] | None
    without: list[str] | None = None


@asynccontextmanager
async def _changes(
    place: Place, supposed: Supposed
) -> AsyncIterator[tuple[Changes, AbstractAsyncContextManager[Log]]]:
    """The log is not yet open, since an exported file needs none."""
    model, add, remove, without = supposed
    async with AsyncExitStack() as stack:
        setup = application(place)._setup if place.app else None
        code = Code.of(*await setup.code(stack)) if setup else None
        changes = Changes(code, model, map(_tuple, add or ()), map(_tuple, remove or ()), without or ())
        yield changes, log_of(setup) if setup else open_log(place)


def _tuple(text: str) -> Triple:
    match text.split():
        case [subject, relation, object]:
            return subject, relation, object
    raise BadRequest(f'{text!r} is no tuple. Write its three parts in quotes: "user:ann viewer order:7".')


async def export(place: Place, supposed: Supposed, run: str, output: Path) -> None:
    async with _changes(place, supposed) as (changes, opening), opening as log:
        run_id = await find_run(log, run)
        await exporting.export(log, run_id, output, [changes] if place.app or any(supposed) else [])
    say(f"Wrote run {run_id} to {output}. It holds prompts and tool results: share it with care.")


async def one(place: Place, supposed: Supposed, source: str, *, flips: bool, json: bool) -> bool:
    try:
        async with _changes(place, supposed) as (changes, opening):
            if exporting.is_file(source):
                recording = exporting.read_export(source).recording
            else:
                async with opening as log:
                    recording = await Recording.load(log, source := await find_run(log, source))
            result = what_if(recording, changes) if flips else await _replay(recording, changes)
    except (BrokenLog, exporting.DamagedExport) as error:  # a finding, rather than misuse
        if json:
            print_json({"identical": False, "damaged": {source: str(error)}})
        else:
            print_lines(_damage({source: error}))
        return False
    if isinstance(result, WhatIf):
        return _report_flips(result, None, json=json)
    if json:
        print_json(_as_json(result))
    elif result.identical:
        basis = "under today's code" if changes.code else "from the log alone"
        say(f"Identical: {count(result.decisions, 'decision')} derived again {basis}.", "green")
    else:
        print_lines(_divergence(result))
    return result.identical


async def _replay(recording: Recording, changes: Changes) -> Replay:
    return await replay_against(recording, changes.code) if changes.code else replay(recording)


async def many(place: Place, supposed: Supposed, query: Query, *, flips: bool, json: bool) -> bool:
    async with _changes(place, supposed) as (changes, opening), opening as log:
        with progress(BarColumn(), MofNCompleteColumn(), "runs", TimeRemainingColumn()) as bar:
            sweep = Sweep(log, _tracked(log, query, bar), changes)
            if not flips:
                return await _replay_all(sweep, bar, json=json)
            result = await sweep.what_if(strict=False)
    return _report_flips(result, sweep, json=json)


async def _tracked(log: Log, query: Query, bar: Progress) -> AsyncIterator[str]:
    task, total = bar.add_task("", total=None), 0
    if not bar.disable:
        async for _ in run_ids(log, query, page=5000):
            total += 1
        bar.update(task, total=total)
    async for run_id in run_ids(log, query):
        yield run_id
        bar.advance(task)


async def _replay_all(sweep: Sweep, bar: Progress, *, json: bool) -> bool:
    runs = decisions = differ = 0
    diverged, told, out = [], set(), console()
    if out.is_terminal and not bar.disable:
        out = bar.console  # which keeps the bar below what it prints
    async for recording in sweep:
        result = await _replay(recording, sweep.changes)
        runs, decisions, differ = runs + 1, decisions + result.decisions, differ + (not result.identical)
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
        print_json({**totals, "diverged": diverged, **_passed_over(sweep)})
    else:
        verdict = Text(f"{differ:,} diverged", "red") if differ else Text("all identical", "green")
        summary = Text.assemble(
            f"Replayed {count(runs, 'run')}, {count(decisions, 'decision')}: ", verdict, "."
        )
        print_lines([summary, *_footnotes(sweep)])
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
            yield Text(f"  And {len(later) - 5} more, which --json lists.", "dim")


def _diff(divergence: Divergence) -> Iterator[Text]:
    for line in divergence.diff.split("\n"):
        yield safe(f"  {line}", {"-": "red", "+": "green"}.get(line[:1], "dim"))


def _report_flips(result: WhatIf, sweep: Sweep | None, *, json: bool) -> bool:
    if json:
        print_json({**asdict(result), **(_passed_over(sweep) if sweep else {})})
    else:
        print_lines(line for flip in (*result.flips, *result.unknown) for line in _flip(flip))
        unknown = f", {len(result.unknown):,} unknown" if result.unknown else ""
        judged = f"Judged {count(result.calls, 'call')} in {count(result.runs, 'run')}"
        say(f"{judged}: {len(result.flips):,} would flip{unknown}.", "bold")
        if result.flips:
            say(
                "Each is judged in its recorded context. What the model would have done next is unknown.",
                "dim",
            )
        print_lines(_footnotes(sweep) if sweep else ())
    return not (result.flips or result.unknown or (sweep and sweep.damaged))


def _flip(flip: Flip) -> Iterator[Text]:
    call = signature(flip.tool, flip.arguments) if flip.tool is not None else "the run itself"
    change = (flip.before, _WORDS[flip.before]), " → ", (flip.after, _WORDS[flip.after])
    yield Text.assemble(*change, "  ", safe(call, width=200))
    user = who(flip.user.id if flip.user else None, flip.user.tenant if flip.user else "default")
    yield safe(f"  {when(flip.at)}  {user}  {flip.agent}  {flip.run_id} --at {flip.seq}", "dim", width=400)
    if flip.reason:
        yield safe(f"  {'was ' if flip.after == 'allowed' else ''}{flip.reason}: {flip.detail}", width=400)


def _passed_over(sweep: Sweep) -> dict[str, Any]:
    damaged = {run_id: str(error) for run_id, error in sweep.damaged.items()}
    return {"erased": sweep.erased, "foreign": sweep.foreign, "damaged": damaged}


def _footnotes(sweep: Sweep) -> Iterator[Text]:
    if sweep.erased:
        yield Text(f"Passed over {count(sweep.erased, 'erased run')}.")
    if sweep.foreign:
        yield Text(f"Passed over {count(sweep.foreign, 'run')} of agents that the app doesn't have.")
    yield from _damage(sweep.damaged)


def _damage(damaged: Mapping[str, Exception]) -> Iterator[Text]:
    for name, error in damaged.items():
        yield safe(f"Can't replay {name}. ", "bold red", width=400) + safe(error, width=2000)
