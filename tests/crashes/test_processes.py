"""Several real processes on one SQLite file."""

import os
import signal

import pytest

from tests.crashes import jobs
from tests.crashes.evidence import assert_sound, events, rows
from tests.crashes.payroll import INVOICES, lines


@pytest.fixture
def folder(tmp_path):
    os.mkfifo(tmp_path / "latch")
    return tmp_path


def test_resuming_a_run_whose_process_is_alive_leaves_it_to_that_process(nursery, folder):
    first = nursery.start(jobs.run, folder, at=("before a write", 1), then="hold")
    with jobs.held(folder):
        second = nursery.do(jobs.resume, folder)
    assert (second["status"], second["recovered"]) == ("running", [])
    assert first.result()["paid"] == INVOICES
    assert sorted(invoice for invoice, _ in lines(folder, "payments")) == INVOICES


def test_a_repeated_request_takes_over_when_the_first_process_dies(nursery, folder):
    first = nursery.start(jobs.run, folder, at=("after a write", 1), then="hold")
    with jobs.held(folder):
        second = nursery.start(jobs.run, folder)
        os.kill(first.pid, signal.SIGKILL)
        assert first.wait() == -signal.SIGKILL
    assert second.result()["unknown"] == [1]
    assert_sound(folder, nursery.do(jobs.recover, folder))


def test_one_of_several_processes_that_start_together_recovers_a_run(nursery, folder):
    assert nursery.start(jobs.run, folder, at=("after a write", 2)).wait() == -signal.SIGKILL
    runs = [child.result() for child in [nursery.start(jobs.recover, folder) for _ in range(4)]]
    assert [event["type"] for event in events(folder)].count("run.resumed") == 1
    for run in runs:
        assert_sound(folder, run)


def test_a_session_stays_serial_across_processes(nursery, folder):
    batches = [[f"{worker}{number}" for number in range(3)] for worker in "abcd"]
    children = [nursery.start(jobs.chat, folder, names=names) for names in batches]
    assert [child.result() for child in children] == batches

    [session] = {name for name, _ in rows(folder) if name.startswith("session/")}
    order = [event["run"] for event in events(folder, session)]
    assert [[name for name in order if name in names] for names in batches] == batches
    assert lines(folder, "visits") == [[name] for name in order]
    turns = [[f"{name}/g1", 2 * place + step] for place, name in enumerate(order) for step in (0, 1)]
    assert lines(folder, "asked") == turns
    assert nursery.do(jobs.verify, folder) == 0


def test_a_tuple_deleted_by_another_process_denies_the_very_next_call(nursery, folder):
    first = nursery.start(jobs.run, folder, at=("in a model call", 1), then="hold")
    with jobs.held(folder):
        nursery.do(jobs.withdraw, folder)
    run = first.result()
    assert (run["status"], run["denials"][0]) == ("completed", "relation")
    assert lines(folder, "payments") == []
