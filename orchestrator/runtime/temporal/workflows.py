"""All that Temporal holds: run ids and numbers.

A workflow that is open during an upgrade is replayed by the new code, so the names here, and the order of
activities, are a stored format.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

DRIVE, SWEEP = "counterfoil.drive", "counterfoil.sweep"
LONGEST_HISTORY = 100
"""In events. A worker that takes over a workflow reads them all."""
SHORTEST_LIFE = timedelta(seconds=1)
"""Temporal won't use a workflow's id again any sooner, so a quick next prompt would have to wait."""


@dataclass(frozen=True)
class Line:
    """What a session's workflow starts from."""

    due: list[str] = field(default_factory=list)
    number: int = 0


@dataclass(frozen=True)
class Turn:
    run: str
    number: int
    """The first half of the driver's fence. The second is the activity's attempt."""


@dataclass(frozen=True)
class Outcome:
    due: list[str] = field(default_factory=list)
    """The runs to drive next, in order."""
    number: int = 0
    """The drive number in the run's log."""


def _until_done() -> dict[str, Any]:
    return {
        "start_to_close_timeout": timedelta(days=365),
        "heartbeat_timeout": workflow.info().task_timeout,  # both are `takeover_seconds`
        "retry_policy": RetryPolicy(timedelta(seconds=0.1), maximum_interval=timedelta(seconds=10)),
    }


@workflow.defn(name="counterfoil.session", sandboxed=False)
class Session:
    """Drives a session's runs one at a time, and ends when none can move. A lone run is its own session."""

    def __init__(self) -> None:
        self._woken: list[str] = []

    @workflow.signal
    def wake(self, run_id: str) -> None:
        self._woken.append(run_id)

    @workflow.run
    async def run(self, line: Line) -> None:
        await workflow.wait_condition(lambda: bool(line.due or self._woken))
        while due := list(dict.fromkeys([*line.due, *self._woken])):
            self._woken.clear()
            if workflow.info().get_current_history_length() > LONGEST_HISTORY:
                workflow.continue_as_new(replace(line, due=due))
            # A number read from the log would let a frozen worker wake, read on, and evict its successor.
            # The time rises from one workflow to the next; where it doesn't, the outcome corrects it.
            number = max(line.number + 1, workflow.time_ns() // 1_000_000)
            outcome: Outcome = await workflow.execute_activity(
                DRIVE, Turn(due[0], number), result_type=Outcome, **_until_done()
            )
            line = Line([*outcome.due, *due[1:]], max(number, outcome.number))
            left = workflow.info().workflow_start_time + SHORTEST_LIFE - workflow.now()
            if not (line.due or self._woken) and left > timedelta():
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: bool(self._woken), timeout=left)


@workflow.defn(name="counterfoil.sweeper", sandboxed=False)
class Sweeper:
    """Keeps one worker of the fleet sweeping."""

    @workflow.run
    async def run(self, task_queue: str) -> None:
        await workflow.execute_activity(SWEEP, task_queue=task_queue, **_until_done())
        workflow.continue_as_new(task_queue)  # its worker has shut down
