"""A real process is killed at 50 points of a workflow, and another recovers its run."""

import signal
from collections import Counter

import pytest

from tests.crashes import jobs
from tests.crashes.evidence import assert_every_effect_is_logged, assert_sound, events
from tests.crashes.payroll import INVOICES, lines

pytestmark = pytest.mark.long

# A run has about 25 commits, and fewer when the two clerks share some.
COMMITS = [1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 17, 20]
POINTS = [
    *((f"{side} a commit", number) for side in ("before", "after") for number in COMMITS),
    ("before the last commit", 1),
    ("after the last commit", 1),
    *(("before a write", number) for number in (1, 2, 4, 7, 8)),
    *(("after a write", number) for number in range(1, 9)),
    *(("in an idempotent tool", number) for number in (1, 3, 6)),
    *(("in a model call", number) for number in (1, 2, 3, 6, 9, 13, 17, 18)),
]


def test_an_undisturbed_run_pays_every_invoice_and_passes_every_point(nursery, tmp_path):
    run = nursery.do(jobs.run, tmp_path)
    assert (run["status"], run["paid"]) == ("completed", INVOICES)
    assert len(set(POINTS)) == 50
    assert all(number <= run["points"][kind] for kind, number in POINTS)


@pytest.mark.parametrize("at", POINTS, ids=lambda at: f"{at[0]} {at[1]}")
def test_a_killed_run_is_recovered_with_nothing_repeated_or_lost(nursery, tmp_path, at):
    assert nursery.start(jobs.run, tmp_path, at=at).wait() == -signal.SIGKILL
    assert_every_effect_is_logged(tmp_path)
    before, asked = events(tmp_path), len(lines(tmp_path, "asked"))

    run = nursery.do(jobs.recover, tmp_path)

    assert_sound(tmp_path, run)
    assert events(tmp_path)[: len(before)] == before
    unfinished = bool(before) and before[-1]["type"] != "run.ended"
    assert run["recovered"] == ["payroll"] * unfinished
    recorded = Counter(f"payroll/{event['grant']}" for event in before if event["type"] == "model.replied")
    assert all(turn >= recorded[agent] for agent, turn in lines(tmp_path, "asked")[asked:])
    if "write" in at[0]:
        assert run["unknown"]


def test_a_run_survives_its_recovery_being_killed_again_and_again(nursery, tmp_path):
    assert nursery.start(jobs.run, tmp_path, at=("after a write", 1)).wait() == -signal.SIGKILL
    for at in [("after a commit", 1), ("in a model call", 2), ("after a write", 2), ("before a commit", 3)]:
        assert nursery.start(jobs.recover, tmp_path, at=at).wait() == -signal.SIGKILL
    assert_sound(tmp_path, nursery.do(jobs.recover, tmp_path))
