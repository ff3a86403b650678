import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.checkers.naive import Violation
from tests.simulator.mutations import MUTATIONS
from tests.simulator.patching import wrapped
from tests.simulator.simulation import Simulation

BATCHES, SEEDS = 3, 80
GUARANTEES = ["Hidden", "Checked", "Narrower", "Revoked", "Closed", "Isolated", "Recorded", "Once", "Exact"]
GUARANTEES += ["Known", "Bounded", "Current", "Explained", "Asked", "Edited", "Forked", "Screened"]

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
the rules changed while a run was queued; the rules changed while a run was running
the rules changed while a run was waiting; an older program refused a run under newer rules
the host withheld a permission from a wildcard; denied: the agent's permission was lost
denied: the agent's relation was lost; denied: the agent's lookup was lost; denied for an ancestor's sake
a token was refused after revoke had returned; a token was refused after its driver had read its grant's end
a cancelled tool was given a token; a token was logged after its call was given up on
a write finished after its driver lost the run; a hidden call's denial named its objects
denied for an outage at the run's start; a call outlived its tool's wording
a refused run was left out of its session
a target was known from the prompt of this run; a target was known from the prompt of an earlier run
a target was known from a field in this run; a sub-agent's target was known; held: a target from a task
held: a target from a quoted part; held: a target from a plain field; held: a target from an echo
held: a target from a field of another kind; held: a target from part of a word
held: a target from a prompt that doesn't count; a list was held for one of its items
denied: quota per run; denied: quota per user; denied: quota per tenant; a run ended: quota
a charge lapsed and made room; a quota counted another agent's charge; a quota counted a dead process's charge
a quota counted another live process's charge
a question was answered; a sub-agent asked a question; a stranger's answer was refused
an edited call was allowed; an edit was refused; a fork was forked; a fork's session went on
a fork went on from the middle of a run; a fork answered a new prompt after its original's
a dry call got its recorded result; a dry call had no recorded result
a check was refused; a check was sent_back; a check was unanswered; a model was fallen back on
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


@pytest.mark.long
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


def test_the_first_failed_check_of_every_explanation_is_the_logged_reason():
    """Each simulation ends by explaining all of its calls: see `audit.py`."""
    seen = {situation for seed in range(12) for situation in +Simulation(seed).run().seen}
    explained = {situation for situation in seen if situation.startswith("explained: ")}
    assert "explained: allowed" in explained
    assert len(explained) >= 10


def test_every_mutation_has_its_target():
    assert {mutation.checker for mutation in MUTATIONS} >= {*GUARANTEES}
    for mutation in MUTATIONS:
        with mutation.applied():
            pass


def test_a_mutation_whose_target_is_gone_or_takes_other_arguments_says_so():
    with pytest.raises(AttributeError, match="gate"), wrapped("orchestrator.core.judge:gate", print):
        pass
    with (
        pytest.raises(TypeError, match="no longer fits"),
        wrapped("orchestrator.core.judge:judge", lambda real: 0),
    ):
        pass


@pytest.mark.long
@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_broken_guarantee_is_caught_and_its_seed_fails_the_same_way_again(guarantee):
    mutation = next(mutation for mutation in MUTATIONS if mutation.checker == guarantee)
    seed, violation = mutation.first_failure(range(100))
    assert violation, f"nothing noticed that {mutation.name}"
    with mutation.applied(), pytest.raises(Violation) as again:
        Simulation(seed).run()
    assert str(again.value) == str(violation)
