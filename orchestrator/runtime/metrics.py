"""OpenTelemetry metrics. Every label is a name from the application's code, or one of our own words."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from counterfoil import store as db
from counterfoil.agents.messages import Usage
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import NOT_ENDED, CallState, State
from counterfoil.orchestrator.errors import CounterfoilError
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.demands import open_requests
from counterfoil.orchestrator.runtime.telemetry import tool_label

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

COUNT_EVERY_SECONDS = 10.0
RUNS_PER_QUERY = 500
COMMIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def metrics_for(log: Log, provider: Any) -> "Metrics | None":
    """None unless there is a real provider: some frameworks import the API whether or not it is used."""
    if "opentelemetry.metrics" not in sys.modules:
        return None
    from opentelemetry import metrics

    provider = provider or metrics.get_meter_provider()
    # The API doesn't export the class of its placeholder.
    if type(provider).__module__.startswith(metrics.__name__):
        return None
    return Metrics(log, provider.get_meter("counterfoil"))


class Metrics:
    def __init__(self, log: Log, meter: "Meter") -> None:
        self._log = log
        self._verdicts = meter.create_counter("counterfoil.verdicts", "{verdict}", "Verdicts on calls.")
        self._tokens = meter.create_counter("counterfoil.tokens", "{token}", "Model tokens spent.")
        self._waiting = meter.create_gauge(
            "counterfoil.approvals.waiting", "{call}", "Calls in the whole log that wait for an approval."
        )
        self._commits = meter.create_histogram(
            "counterfoil.commit.duration",
            "s",
            "The time to make a run's events durable.",
            explicit_bucket_boundaries_advisory=COMMIT_BUCKETS,
        )
        self._expiries: dict[tuple[str, db.Head], list[float]] = {}
        """Of the waiting calls, by run and head, so that a run is read again only when it has changed."""

    def committed(self, state: State, events: Sequence[ev.Event], seconds: float) -> None:
        """Only the process that wrote an event counts it, so a fleet's counts add up."""
        self._commits.record(seconds)
        for event in events:
            if isinstance(event, ev.CallAllowed | ev.GrantIssued) and event.call:
                self._verdict(state, state.calls[event.call], "allowed")
            elif isinstance(event, ev.ApprovalRequested):
                self._verdict(state, state.calls[event.call], "waiting")
            elif isinstance(event, ev.CallDenied):
                self._verdict(state, state.calls[event.call], "denied", event.reason)
            elif isinstance(event, ev.ModelReplied):
                self._spent(state.agents[event.grant].name, event.reply.usage)
            elif isinstance(event, ev.ModelFailed) and event.usage:
                self._spent(state.agents[event.grant].name, event.usage)

    def _verdict(self, state: State, call: CallState, verdict: str, reason: str | None = None) -> None:
        labels = {
            "counterfoil.verdict": verdict,
            "gen_ai.agent.name": call.agent.name,
            "gen_ai.tool.name": tool_label(call, self._log.catalogues[state.catalogue].tools),
        }
        self._verdicts.add(1, labels | {"counterfoil.denial.reason": reason} if reason else labels)

    def _spent(self, agent: str, usage: Usage) -> None:
        counts = {
            "input": usage.input_tokens - usage.cached_tokens,
            "cached": usage.cached_tokens,
            "output": usage.output_tokens - usage.reasoning_tokens,
            "reasoning": usage.reasoning_tokens,
        }
        for kind, count in counts.items():
            if count > 0:
                self._tokens.add(count, {"gen_ai.agent.name": agent, "counterfoil.token.type": kind})

    async def count_waiting_forever(self) -> None:
        """From the log, since one process asks for an approval and another may answer it."""
        while True:
            with suppress(db.StoreError):  # a gap in the gauge is truer than a stale value
                self._waiting.set(await self._count_waiting())
            await asyncio.sleep(COUNT_EVERY_SECONDS)

    async def _count_waiting(self) -> int:
        expiries, cursor = {}, None
        while page := await self._log.store.streams(
            RUNS, labels=[("had", "approval")], states=NOT_ENDED, before=cursor, limit=RUNS_PER_QUERY
        ):
            for info in page:
                key, cursor = (info.name, info.head), info.cursor
                expiries[key] = self._expiries[key] if key in self._expiries else await self._read(info.name)
        self._expiries, now = expiries, self._log.now()
        return sum(expiry > now for of_run in expiries.values() for expiry in of_run)

    async def _read(self, stream: str) -> list[float]:
        with suppress(CounterfoilError):  # it was erased just now, or is damaged and can't be approved
            journal = await GateJournal.load_recent(self._log, stream.removeprefix(RUNS), trusted=False)
            return [call.expires_at or 0 for call in open_requests(journal.state).values()]
        return []
