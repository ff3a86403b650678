"""Ctrl-C, and a file that can't be written: a clear error, no unlogged effect, and a run that resumes."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.crashes import jobs
from tests.crashes.evidence import assert_every_effect_is_logged, assert_sound, events
from tests.crashes.payroll import INVOICES, lines

MOMENTS = [("in a model call", 1), ("after a write", 3), ("in an idempotent tool", 2), ("before a commit", 7)]
at_several_moments = pytest.mark.parametrize("at", MOMENTS, ids=lambda at: at[0])


def assert_resumable(nursery, folder):
    assert_every_effect_is_logged(folder)
    run = nursery.do(jobs.recover, folder)
    assert run["recovered"] == ["payroll"]
    assert_sound(folder, run)


@at_several_moments
@pytest.mark.long
def test_ctrl_c_pauses_the_run(nursery, tmp_path, at):
    assert nursery.do(jobs.run, tmp_path, at=at, then="ctrl-c") == {"error": "KeyboardInterrupt"}
    assert events(tmp_path)[-1]["type"] == "run.paused"
    assert_resumable(nursery, tmp_path)


@at_several_moments
def test_a_full_disk_stops_the_run(nursery, tmp_path, at):
    error = nursery.do(jobs.run, tmp_path, at=at, then="fill the disk")["error"]
    assert "runs.db" in error and "space" in error and "Run payroll has stopped" in error
    assert_resumable(nursery, tmp_path)


def test_the_same_orchestrator_resumes_once_the_disk_has_room(nursery, tmp_path):
    run = nursery.do(jobs.outlive_a_full_disk, tmp_path, at=("after a write", 1))
    assert (run["status"], run["unknown"], run["paid"]) == ("completed", [1], INVOICES[1:])
    assert_sound(tmp_path, nursery.do(jobs.recover, tmp_path))


def test_a_submitted_run_goes_on_by_itself_once_the_disk_has_room(nursery, tmp_path):
    run = nursery.do(jobs.submit_and_outlive_a_full_disk, tmp_path, at=("after a write", 1))
    assert (run["unknown"], run["paid"]) == ([], INVOICES), "the result that was in hand is kept"
    assert_sound(tmp_path, nursery.do(jobs.recover, tmp_path))


def test_a_locked_file_stops_the_run_before_its_next_effect(nursery, tmp_path):
    os.mkfifo(tmp_path / "latch")
    child = nursery.start(jobs.run, tmp_path, at=("in a model call", 1), then="hold", timeout=0.2)
    with jobs.held(tmp_path):
        other = sqlite3.connect(tmp_path / "log" / "runs.db", isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
    with closing(other):
        error = child.result()["error"]
    assert "runs.db is locked" in error and "Run payroll has stopped" in error
    assert lines(tmp_path, "payments") == []
    assert_resumable(nursery, tmp_path)


@pytest.mark.parametrize("what", ["runs.db", "*"], ids=["the database", "every file"])
def test_a_read_only_file_lets_nothing_run(nursery, tmp_path, what):
    assert nursery.start(jobs.run, tmp_path, at=("in a model call", 2)).wait() == -signal.SIGKILL
    before = lines(tmp_path, "asked"), lines(tmp_path, "payments")
    for path in (tmp_path / "log").glob(what):
        path.chmod(0o400)

    error = nursery.do(jobs.resume, tmp_path, unprivileged=True)["error"]

    assert "runs.db" in error and "writable" in error
    assert (lines(tmp_path, "asked"), lines(tmp_path, "payments")) == before
    for path in (tmp_path / "log").iterdir():
        path.chmod(0o600)
    assert_resumable(nursery, tmp_path)
