"""Printing what a what-if found, and the runs that it passed over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from counterfoil.orchestrator.cli.output import (
    joined,
    print_json,
    print_lines,
    safe,
    say,
    when,
    who,
)
from counterfoil.orchestrator.operations.words import count, signature

if TYPE_CHECKING:
    from rich.text import Text

    from counterfoil.orchestrator import Flip, WhatIf
    from counterfoil.orchestrator.operations.what_if import Sweep

VERDICT_STYLES = {"allowed": "green", "denied": "red", "approval": "yellow", "unknown": "magenta"}


def report_flips(result: WhatIf, sweep: Sweep | None, *, json: bool) -> bool:
    if json:
        print_json({**asdict(result), **(passed_over(sweep) if sweep else {})})
    else:
        print_lines(line for flip in (*result.flips, *result.unknown) for line in flip_lines(flip))
        print_lines([flips_summary(result, "run")])
        if result.flips:
            say(
                "Each is judged in its recorded context. What the model would have done next is unknown.",
                "dim",
            )
        print_lines(footnotes(sweep) if sweep else ())
    return not (result.flips or result.unknown or (sweep and sweep.damaged))


def flips_summary(result: WhatIf, noun: str) -> Text:
    unknown = f", {len(result.unknown):,} unknown" if result.unknown else ""
    judged = f"Judged {count(result.calls, 'call')} in {count(result.runs, noun)}"
    return safe(f"{judged}: {len(result.flips):,} would flip{unknown}.", "bold")


def flip_lines(flip: Flip) -> Iterator[Text]:
    call = signature(flip.tool, flip.arguments) if flip.tool is not None else "the run itself"
    before, after = (safe(verdict, VERDICT_STYLES[verdict]) for verdict in (flip.before, flip.after))
    yield joined(before, safe(" → "), after, safe("  "), safe(call, width=200))
    user = who(flip.user.id if flip.user else None, flip.user.tenant if flip.user else "default")
    yield safe(f"  {when(flip.at)}  {user}  {flip.agent}  {flip.run_id} --at {flip.seq}", "dim", width=400)
    if flip.reason:
        yield safe(f"  {'was ' if flip.after == 'allowed' else ''}{flip.reason}: {flip.detail}", width=400)


def passed_over(sweep: Sweep) -> dict[str, Any]:
    damaged = {run_id: str(error) for run_id, error in sweep.damaged.items()}
    return {"erased": sweep.erased, "foreign": sweep.foreign, "damaged": damaged}


def footnotes(sweep: Sweep) -> Iterator[Text]:
    if sweep.erased:
        yield safe(f"Passed over {count(sweep.erased, 'erased run')}.")
    if sweep.foreign:
        yield safe(f"Passed over {count(sweep.foreign, 'run')} of agents that the app doesn't have.")
    yield from damage_lines(sweep.damaged)


def damage_lines(damaged: Mapping[str, Exception]) -> Iterator[Text]:
    for name, error in damaged.items():
        yield safe(f"Can't replay {name}. ", "bold red", width=400) + safe(error, width=2000)
