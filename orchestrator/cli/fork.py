"""`counterfoil fork`: ask today's code and a live model again, and compare their calls with a past run's."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import APP, Db, Json, KeyFile, Place, RunId, command
from counterfoil.orchestrator.cli.output import print_json, say
from counterfoil.orchestrator.cli.sources import application, find_run
from counterfoil.orchestrator.operations.words import as_text, count, signature

if TYPE_CHECKING:
    from counterfoil.orchestrator import Call, Run

commands = typer.Typer()

At = Annotated[
    int | None, Option(min=1, metavar="EVENT", help="Go on from this event. By default the start.")
]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="A new prompt at that point.")]
Dry = Annotated[
    bool, Option("--dry", help="No tool runs. A call that the run made gets its recorded result.")
]
Times = Annotated[int, Option(min=1, max=1000, metavar="N", help="How many forks, one after another.")]


class Attempt(NamedTuple):
    call: str
    verdict: str


@commands.command()
@command
async def fork(
    run: RunId,
    app: Annotated[str, Option(metavar="MODULE:NAME", help=APP)],
    dry: Dry = False,
    times: Times = 1,
    at: At = None,
    prompt: Prompt = None,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> bool:
    """Run a run's conversation again, as its user, on today's code. Exits 1 if a fork fails."""
    if times > 1 and not dry:
        raise typer.BadParameter("each fork would repeat the run's effects. Add --dry, or leave --times out.")
    forks = []
    async with application(Place(db, keys, app), write=True, itself=True) as opened:
        original = await opened.get(await find_run(opened, run))
        for _ in range(times):
            forks.append(forked := await opened.fork(original.id, at=at, prompt=prompt, dry=dry))
            if dry and forked.status == "waiting":
                await opened.cancel(forked.id, reason="Nobody answers a dry fork.")
            if not json:
                said = as_text(forked.error or forked.output or "")
                say(f"Fork {forked.id}: {forked.status}  {said[:200]}")
    before = _attempts(original)
    now = Counter(attempt for forked in forks for attempt in _attempts(forked))
    rows = [(attempt, attempt in before, now[attempt]) for attempt in dict.fromkeys([*before, *now])]
    if json:
        calls = [{**attempt._asdict(), "in_original": was, "in_forks": n} for attempt, was, n in rows]
        ended = [{"id": each.id, "status": each.status, "output": each.output} for each in forks]
        print_json({"run": original.id, "dry": dry, "forks": ended, "calls": calls})
    elif rows:
        say()
        say(f"{'Original':<10}{'Forks':<12}Call", "bold")
        for attempt, was, n in rows:
            say(f"{'yes' if was else 'no':<10}{f'{n} of {times}':<12}{attempt.call}: {attempt.verdict}")
    else:
        say(f"Neither the run nor its {count(times, 'fork')} made a call.")
    return not any(forked.status == "failed" for forked in forks)


def _attempts(run: Run) -> list[Attempt]:
    """Each distinct call, as its model asked for it."""
    questions = {getattr(event, "call", None) for event in run.events if event.type == "question.asked"}
    calls = {call.id: call for call in (*run.calls, *run.denials, *run.pending) if call.id not in questions}
    attempts = (
        Attempt(signature(call.tool, dict(sorted(_asked(call).items()))), _verdict(call))
        for call in sorted(calls.values(), key=lambda call: call.at)
    )
    return list(dict.fromkeys(attempts))


def _asked(call: Call) -> dict[str, object]:
    return dict(call.arguments if call.original_arguments is None else call.original_arguments)


def _verdict(call: Call) -> str:
    """The first one, since what an approver did next is no part of a dry fork."""
    if call.expires_at:
        return "needs approval"
    return f"denied ({call.reason})" if call.reason else "allowed"
