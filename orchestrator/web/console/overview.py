"""A tenant's figures, and their plots."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from starlette.responses import Response

from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.activity import Period
from counterfoil.orchestrator.operations.quotas import QuotaLeft
from counterfoil.orchestrator.web.console.rendering import duration, short_number
from counterfoil.orchestrator.web.console.visit import AUDIT, Visit

COUNTING_SECONDS = 0.3
"""A process's first page shows what it could count in this time, and then loads again."""
MOST_REASONS = 4


class Span(NamedTuple):
    name: str
    step: timedelta
    periods: int
    label: str
    """The format of a period's start, on the axis."""
    label_every: int


SPANS = {
    "24h": Span("24 hours", timedelta(hours=1), 24, "%H:%M", 6),
    "7d": Span("7 days", timedelta(days=1), 7, "%a", 1),
    "30d": Span("30 days", timedelta(days=1), 30, "%d %b", 7),
}


class Plot(NamedTuple):
    """Stacked bars, one for each period."""

    series: Mapping[str, Sequence[float]]
    top: float
    """Of the scale. It is 0 if there is nothing to draw."""
    tick: Callable[[float], str]
    exact: Callable[[float], str]


class Meter(NamedTuple):
    name: str
    quota: str
    spent: float
    most: float
    plot: Plot
    """What counted against the bound at the end of each period."""


async def show(visit: Visit) -> Response:
    visit.require(AUDIT, "The overview")
    if (span := SPANS.get(visit.query("span") or "7d")) is None:
        raise BadRequest(f"span is one of {', '.join(SPANS)}.")
    activity = await visit.app.activity(
        tenant=visit.user.tenant, step=span.step, periods=span.periods, max_seconds=COUNTING_SECONDS
    )
    periods = activity.periods
    calls = {
        "allowed": [period.allowed for period in periods],
        "denied": [sum(period.denials.values()) for period in periods],
    }
    tokens = {
        "input": [period.usage.input_tokens for period in periods],
        "output": [period.usage.output_tokens for period in periods],
    }
    plots = {
        "calls": _counts(calls),
        "denials": _counts(_by_reason(periods, list(activity.total.denials))),
        "waits": _waits(periods),
        "tokens": _counts(tokens),
    }
    # The last period is under way, so its end gives the quotas as they stand.
    ends = [period.start + span.step - timedelta.resolution for period in periods]
    standings = [await visit.app.quotas(visit.user, at=end) for end in ends]
    meters = [meter for over_time in zip(*standings, strict=True) for meter in _meters(over_time)]
    return visit.page("overview.html", spans=SPANS, span=span, activity=activity, plots=plots, meters=meters)


def _by_reason(periods: Sequence[Period], commonest_first: Sequence[str]) -> dict[str, list[int]]:
    named, rest = commonest_first[:MOST_REASONS], commonest_first[MOST_REASONS:]
    series = {reason: [period.denials.get(reason, 0) for period in periods] for reason in named}
    if rest:
        series["other"] = [sum(period.denials.get(reason, 0) for reason in rest) for period in periods]
    return series


def _counts(series: Mapping[str, Sequence[float]]) -> Plot:
    tallest = max(map(sum, zip(*series.values(), strict=True)), default=0)
    return Plot(series, _round_up(tallest), short_number, "{:,}".format)


def _waits(periods: Sequence[Period]) -> Plot:
    waits = [period.median_wait.total_seconds() if period.median_wait else 0 for period in periods]
    unit = next((size for size in (86400, 3600, 60) if max(waits) >= size), 1)
    return Plot({"median": waits}, _round_up(max(waits) / unit) * unit, duration, duration)


def _round_up(tallest: float) -> float:
    """To a round number whose half is a whole one."""
    if not tallest:
        return 0
    power = 10 ** max(0, math.floor(math.log10(tallest)))
    return float(next(times * power for times in (2, 4, 6, 8, 10) if times * power >= tallest))


def _meters(over_time: Sequence[QuotaLeft]) -> Iterator[Meter]:
    """One for each bound. A quota per run has no standing to show."""
    quota = over_time[0].quota
    if quota.per == "run":
        return
    bounds: list[tuple[str, float | Decimal | None, Sequence[float | Decimal | None]]] = [
        ("calls", quota.max_calls, [left.calls for left in over_time]),
        ("tokens", quota.max_tokens, [left.tokens for left in over_time]),
        *((name, most, [left.totals[name] for left in over_time]) for name, most in quota.totals.items()),
    ]
    whose = str(quota).removeprefix("the quota ") + (" (yours)" if quota.per == "user" else "")
    for name, most, rests in bounds:
        if most is not None:
            spent = [float(most) - float(rest or 0) for rest in rests]
            plot = Plot({"spent": spent}, float(most) if any(spent) else 0, short_number, _exact)
            yield Meter(name, whose, spent[-1], float(most), plot)


def _exact(amount: float) -> str:
    return f"{amount:,.2f}".removesuffix(".00")
