import pytest

from tests.simulator.gates.mutations import GATE_MUTATIONS
from tests.simulator.gates.simulation import GateSimulation

SEEDS = 30
GUARANTEES = ["Hidden", "Checked", "Narrower", "Revoked", "Recorded", "Once", "Exact", "Allowed", "Ends"]
GUARANTEES += ["Known", "Bounded"]

# The test goes on until it has met all of these. Otherwise its passing would say little.
SITUATIONS = """
a call ran; a caller's own function ran; a tool was hidden from a caller; a child gate was made
one of our agents worked under a gate; a delegation was parked; a child gate was finished
a key gave its recorded reply; a key was refused for another call; a caller was told to wait
an approved call was allowed; denied: rejected; denied: revoked; denied: finished; denied: relation
a gate was opened again with fewer permissions; a gate moved to changed code; a summary was written
a caller went away; a call was taken from a dead holder; a caller heard that the outcome is unknown
an append conflicted; append error; lost acknowledgement; crash in tool; a process shut down in good order
a target was known from the prompt of this run; a target was known from a field in this run
held: a target from a quoted part; denied: quota per run; denied: quota per user; denied: quota per tenant
denied: not repeated in time; an allowed call was checked again after a lost acknowledgement
"""


@pytest.mark.long
def test_every_guarantee_holds_for_a_gate_whatever_happens():
    unmet = set(SITUATIONS.strip().replace("\n", "; ").split("; "))
    for seed in range(10 * SEEDS):
        try:
            unmet -= {*+GateSimulation(seed).run().seen}
        except Exception as error:
            error.add_note(f"To see it all: python -m tests.simulator --gates --seed {seed}")
            raise
        if seed >= SEEDS and not unmet:
            break
    assert not unmet


def test_a_seed_tells_the_same_story_of_gates_again():
    assert GateSimulation(0).run().digest() == GateSimulation(0).run().digest()


def test_every_mutation_of_gates_has_its_target():
    assert {mutation.checker for mutation in GATE_MUTATIONS} >= {*GUARANTEES}
    for mutation in GATE_MUTATIONS:
        with mutation.applied():
            pass


@pytest.mark.long
@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_broken_guarantee_of_a_gate_is_caught(guarantee):
    mutation = next(mutation for mutation in GATE_MUTATIONS if mutation.checker == guarantee)
    _, violation = mutation.first_failure(range(100))
    assert violation, f"nothing noticed that {mutation.name}"
