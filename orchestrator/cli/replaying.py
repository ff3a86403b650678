"""Replays and what-ifs in the terminal. Each gives whether everything stayed the same."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from counterfoil.credentials import Keys
from counterfoil.orchestrator.audit.changes import Changes
from counterfoil.orchestrator.audit.code import Code, replay_against
from counterfoil.orchestrator.audit.export import DamagedExport, is_file, read_export
from counterfoil.orchestrator.audit.recording import Recording
from counterfoil.orchestrator.audit.replay import Divergence, Replay, replay
from counterfoil.orchestrator.audit.search import Query, run_ids
from counterfoil.orchestrator.audit.timeline import count
from counterfoil.orchestrator.audit.what_if import Flip, Sweep, WhatIf, what_if
from counterfoil.orchestrator.cli.listing import who
from counterfoil.orchestrator.cli.options import DEFAULT_DB
from counterfoil.orchestrator.cli.output import console, print_json, print_lines, safe, signature, when
from counterfoil.orchestrator.cli.sources import find_run, load_app
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.streams import BrokenLog
from counterfoil.relations.tuples import Triple
from counterfoil.store import Store

_WORDS = {"allowed": "green", "denied": "red", "approval": "yellow", "unknown": "magenta"}


class Place(NamedTuple):
    """Where the log is. It is opened only if it is needed: an exported file needs none."""

    store: Store
    keys: Keys | Path | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Log]:
        async with self.store:
            yield Log(self.store, self.keys)


@asynccontextmanager
async def supposed(
    app: str | None,
    db: str | None,
    model: Path | None,
    add: list[str] | None,
    remove: list[str] | None,
    without: list[str] | None = None,
    keys: Path | None = None,
) -> AsyncIterator[tuple[Changes, Place]]:
    code, place = None, Place(Store(db or DEFAULT_DB, read_only=True, create=False), keys)
    async with AsyncExitStack() as stack:
        if app:
            setup = load_app(app, db, keys)._setup
            code = Code.of(*await setup.code(stack))
            own = setup.keys if isinstance(setup.keys, Keys | None) else Path(setup.keys)
            place = Place(setup.store if isinstance(setup.store, Store) else place.store, own)
        yield Changes(code, model, map(_tuple, add or ()), map(_tuple, remove or ()), without or ()), place


def _tuple(text: str) -> Triple:
    match text.split():
        case [subject, relation, object]:
            return subject, relation, object
    raise BadRequest(f'{text!r} is no tuple. Write its three parts in quotes: "user:ann viewer order:7".')


async def one(source: str, place: Place, changes: Changes, *, flips: bool, json: bool) -> bool:
    try:
        if is_file(source):
            recording = read_export(source).recording
        else:
            async with place.open() as log:
                recording = await Recording.load(log, source := await find_run(log, source))
    except (BrokenLog, DamagedExport) as error:  # a finding, rather than misuse
        if json:
            print_json({"identical": False, "damaged": {source: str(error)}})
        else:
            print_lines(_damage({source: error}))
        return False
    if flips:
        return _report_flips(what_if(recording, changes), None, json=json)
    result = await _replay(recording, changes)
    if json:
        print_json(_as_json(result))
    elif result.identical:
        basis = "under today's code" if changes.code else "from the log alone"
        print_lines(
            [Text("Identical: ", "green") + f"{count(result.decisions, 'decision')} derived again {basis}."]
        )
    else:
        print_lines(_divergence(result))
    return result.identical


async def _replay(recording: Recording, changes: Changes) -> Replay:
    return await replay_against(recording, changes.code) if changes.code else replay(recording)


async def many(query: Query, place: Place, changes: Changes, *, flips: bool, json: bool) -> bool:
    errors = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), "runs", TimeRemainingColumn()
    async with place.open() as log:
        with Progress(
            *columns,
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
            redirect_stdout=False,
        ) as progress:
            sweep = Sweep(log, _tracked(log, query, progress), changes)
            if not flips:
                return await _replay_all(sweep, progress, json=json)
            result = await sweep.what_if(strict=False)
    return _report_flips(result, sweep, json=json)


async def _tracked(log: Log, query: Query, progress: Progress) -> AsyncIterator[str]:
    task, total = progress.add_task("", total=None), 0
    if not progress.disable:
        async for _ in run_ids(log, query, page=5000):
            total += 1
        progress.update(task, total=total)
    async for run_id in run_ids(log, query):
        yield run_id
        progress.advance(task)


async def _replay_all(sweep: Sweep, progress: Progress, *, json: bool) -> bool:
    runs = decisions = differ = 0
    diverged, told, out = [], set(), console()
    if out.is_terminal and not progress.disable:
        out = progress.console  # which keeps the bar below what it prints
    async for recording in sweep:
        result = await _replay(recording, sweep.changes)
        runs, decisions, differ = runs + 1, decisions + result.decisions, differ + (not result.identical)
        if result.divergences and json:
            diverged.append(_as_json(result))
        elif result.divergences:  # one change in the code gives the same diff for every run
            key = hash(result.divergences[0].diff)
            for line in _divergence(result, diff=key not in told):
                out.print(line, soft_wrap=True)
            told.add(key)
    if not progress.disable:
        progress.stop()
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
        print_lines([Text(f"{judged}: {len(result.flips):,} would flip{unknown}.", "bold")])
        if result.flips:
            note = "Each is judged in its recorded context. What the model would have done next is unknown."
            print_lines([Text(note, "dim")])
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
