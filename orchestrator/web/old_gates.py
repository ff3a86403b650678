"""Finishes the served gates whose hour is over, so that they can be erased."""

import asyncio
from contextlib import suppress

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.search import passing_over_damage
from counterfoil.orchestrator.runtime import commands
from counterfoil.orchestrator.runtime.host import report
from counterfoil.orchestrator.web.gate_ids import PREFIX, hour_of, parse

ROUND_SECONDS = 300
GRACE_SECONDS = 300
"""A replica whose clock is behind may still be using the gate of the hour before."""
OWED_SECONDS = 7 * 24 * 3600
"""How long after its last event a gate keeps a refusal or an unknown outcome for its caller."""
READS_PER_SECOND = 100


async def finish_old_gates_forever(log: Log) -> None:
    while True:
        with suppress(db.StoreError):  # requests are told of it, and the next round tries again
            await _round(log)
        await asyncio.sleep(ROUND_SECONDS)


async def _round(log: Log) -> None:
    oldest_in_use = hour_of(log.now() - GRACE_SECONDS)
    async for page in log.store.in_state(RUNS + PREFIX, "open"):
        for stream in page:
            id = parse(stream.removeprefix(RUNS))
            if id and id.hour < oldest_in_use:
                try:
                    await _finish_if_idle(log, str(id))
                except db.StoreError:
                    raise
                except Exception as error:  # one run must not keep all the others open
                    report(f"The gate of run {id} can't be finished.", error)
                await asyncio.sleep(1 / READS_PER_SECOND)


async def _finish_if_idle(log: Log, run_id: str) -> None:
    async def make(state: State) -> ev.Input | None:
        return None if state.ending or _owes_a_result(state, log.now()) else ev.AgentFinished(grant=ROOT)

    with passing_over_damage():
        await commands.append(await GateJournal.load_recent(log, run_id), make)


def _owes_a_result(state: State, now: float) -> bool:
    lapses = [call.expires_at or 0 for call in (*state.waiting.values(), *state.approved.values())]
    return bool(state.uncollected) and now < max([state.now + OWED_SECONDS, *lapses])
