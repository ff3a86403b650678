"""Faults that the simulation of gates has found, staged one by one."""

import asyncio
import itertools
from unittest.mock import patch

import pytest

from counterfoil.agents import Agent
from counterfoil.orchestrator import Conflict
from counterfoil.orchestrator.log import gate_journal
from tests.simulator.disk import SimulatedStore
from tests.simulator.test_races import ANN, staged


def slowed(method, seconds):
    real = getattr(SimulatedStore, method)

    async def slowly(store, *args, **options):
        found = await real(store, *args, **options)
        await asyncio.sleep(seconds)
        return found

    return patch.object(SimulatedStore, method, slowly)


@staged
async def test_a_gate_verifies_though_time_passed_while_it_was_opened(stage):
    async with stage.app(Agent("coder", tools=[stage.tool()]), clock=itertools.count(1e9).__next__) as app:
        gate = await app.open(user=ANN)
        assert (await app.verify(gate.run_id)).findings == []


@staged
async def test_an_old_key_is_found_while_another_caller_looks_for_a_new_one(stage):
    coder = Agent("coder", tools=[stage.tool()])
    with patch.object(gate_journal, "SUMMARY_EVERY", 8):
        async with stage.app(coder) as app:
            gate = await app.open(user=ANN, run_id="thread")
            first, *_ = [await gate.call("pay", key=f"call_{number}") for number in range(8)]
        async with stage.app(coder) as app:
            gate = await app.open(user=ANN, run_id="thread")
            with slowed("any_event_has", 1):
                again, _ = await asyncio.gather(gate.call("pay", key="call_0"), gate.call("pay", key="new"))
    assert (again, len(stage.paid)) == (first, 9)


@staged
async def test_opening_a_gate_during_a_shutdown_leaves_no_lock(stage):
    with patch.object(SimulatedStore, "close", lambda store: asyncio.sleep(5)):  # as one that stays in use
        async with stage.app(Agent("coder", tools=[stage.tool()])) as app:
            with slowed("try_lock", 1):
                opening = asyncio.create_task(app.open(user=ANN))
                await asyncio.sleep(0.5)
        with pytest.raises(Conflict, match="closing"):
            await opening
    assert not stage.disk.locks
