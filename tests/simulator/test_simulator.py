import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.checkers.naive import Violation
from tests.simulator.simulation import Simulation
from tests.simulator.teeth import MUTATIONS, applied, first_failure, mutant

BATCHES, SEEDS = 3, 80
GUARANTEES = ["Hidden", "Checked", "Narrower", "Revoked", "Closed", "Isolated", "Recorded", "Once", "Exact"]

# A batch goes on until it has met all of these. Otherwise its passing would say little.
SITUATIONS = """
a call ran; a call ran in a trial; a call ran with no user; a tool was hidden; a tool leaked its token
a grandchild was granted; an agent was reached through a cycle; a wider wish was clamped
a call rested on a loan; a call rested on a lookup; a loan was withdrawn
denied: not shown; denied: broken arguments; denied: spoilt reply; denied: constraint; denied: relation
denied: budget of calls; denied: total; denied: widening; denied: revoked; denied: expired
denied: no answer; denied: rejected; denied: approval expired; the host withheld a permission
an approved call was allowed; a sub-agent waited for approval; refused with Forbidden
a sub-agent ended: revoked; a sub-agent ended: expired; a run ended: cancelled; a run ended: budget
crash before append; crash after append; crash in tool; crash in model; lost acknowledgement; append error
interrupted: unknown; a safe call was retried; a model was tried again; deadlines shifted; the clock jumped
a run resumed on changed code; a run moved between live processes; a run was locked by another driver
a prompt queued in its session; a session's history was sent; a caller went away; a request was repeated
a call met a condition; an answer was sent back; a session's history was cut
an append conflicted; a process shut down in good order; a verdict was forged
"""


@pytest.mark.long
@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_guarantee_holds_whatever_happens(batch):
    unmet = set(SITUATIONS.strip().replace("\n", "; ").split("; "))
    for count, seed in enumerate(range(batch, 5 * SEEDS * BATCHES, BATCHES), 1):
        try:
            unmet -= {*+Simulation(seed).run().seen}
        except Exception as error:
            error.add_note(f"To see it all: python -m tests.simulator --seed {seed}")
            raise
        if count >= SEEDS and not unmet:
            break
    assert not unmet


def test_a_seed_tells_the_same_story_in_another_process():
    seeds = range(3)
    script = f"from {Simulation.__module__} import *; print(*(Simulation(s).run().digest() for s in {seeds}))"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )
    here = [Simulation(seed).run().digest() for seed in reversed(seeds)][::-1]
    assert elsewhere.split() == here
    assert len(set(here)) == len(seeds)


def test_every_mutation_still_fits_the_source():
    assert {mutation.checker for mutation in MUTATIONS} >= {*GUARANTEES}
    assert all(mutant(mutation) for mutation in MUTATIONS)


@pytest.mark.long
@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_broken_guarantee_is_caught_and_its_seed_fails_the_same_way_again(guarantee):
    mutation = next(mutation for mutation in MUTATIONS if mutation.checker == guarantee)
    seed, violation = first_failure(mutation, range(100))
    assert violation, f"nothing noticed that {mutation.name}"
    with applied(mutation), pytest.raises(Violation) as again:
        Simulation(seed).run()
    assert str(again.value) == str(violation)
