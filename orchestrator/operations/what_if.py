"""Which past decisions would go another way under some changes."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from counterfoil.credentials import Principal
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import CounterfoilError, Gone, LogError, NotFound
from counterfoil.orchestrator.log.journal import require_known_rules
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.orchestrator.operations.retrial import Retrial, Verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class Flip:
    run_id: str
    seq: int
    """The recorded decision's position in its run."""
    at: datetime
    user: Principal | None
    agent: str
    tool: str | None
    """None if it is the run itself that would be let in, or refused."""
    arguments: Mapping[str, Any]
    before: Verdict
    after: Verdict
    reason: str | None
    """Why it would be denied or is unknown; failing that, why it was denied. A stable code."""
    detail: str


@dataclass(slots=True)
class WhatIf:
    """Each call is judged in its recorded context. What a model would have done next is unknown."""

    flips: list[Flip] = field(default_factory=list)
    unknown: list[Flip] = field(default_factory=list)
    """The calls that can't be judged from what was recorded. They may flip or not."""
    runs: int = 0
    calls: int = 0

    def _judge(self, recording: Recording, changes: Changes) -> None:
        retrial = Retrial(recording, changes)
        with naming_damage(retrial):
            flips = [*_flips(retrial)]
        for flip in flips:
            (self.unknown if flip.after == "unknown" else self.flips).append(flip)
        self.runs += 1
        self.calls += len(retrial.walk.state.calls)


@contextmanager
def naming_damage(retrial: Retrial) -> Iterator[None]:
    try:
        yield
    except (LookupError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise LogError(
            f"Event {retrial.walk.seq} of run {retrial.walk.recording.run_id} doesn't follow from those "
            f"before it ({error!r}). See `counterfoil replay`."
        ) from error


def _flips(retrial: Retrial) -> Iterator[Flip]:
    walk, state, flipped = retrial.walk, retrial.walk.state, set()
    for call, arguments, before, after in retrial:
        if before.verdict != after.verdict and call not in flipped:  # its later checks follow from the first
            flipped.add(call)
            why = after if after.reason else before
            yield Flip(
                run_id=state.id,
                seq=walk.seq,
                at=moment(state.now),
                user=state.request.user,
                agent=call.agent.name if call else state.request.agent,
                tool=call.tool if call else None,
                arguments=arguments,
                before=before.verdict,
                after=after.verdict,
                reason=why.reason,
                detail=why.detail,
            )


def what_if(recording: Recording, changes: Changes) -> WhatIf:
    result = WhatIf()
    result._judge(recording, changes)
    changes.require_effect()
    return result


@dataclass
class Sweep:
    """Many runs, one at a time, and a tally of those that had to be passed over."""

    log: Log
    run_ids: AsyncIterable[str]
    changes: Changes
    erased: int = 0
    foreign: int = 0
    """Runs of an agent that today's code doesn't have."""
    damaged: dict[str, CounterfoilError] = field(default_factory=dict)

    async def __aiter__(self) -> AsyncIterator[Recording]:
        async for run_id in self.run_ids:
            try:
                recording = await Recording.load(self.log, run_id)
                require_known_rules(run_id, recording.events)
            except Gone:
                self.erased += 1
            except (LogError, NotFound) as error:
                self.damaged[run_id] = error
            else:
                if self.changes.apply_to(recording):
                    yield recording
                else:
                    self.foreign += 1

    async def what_if(self, *, strict: bool) -> WhatIf:
        """With `strict`, a run that can't be read is an error, since the answer would be incomplete."""
        result = WhatIf()
        async for recording in self:
            try:
                result._judge(recording, self.changes)
            except LogError as error:
                self.damaged[recording.run_id] = error
        if strict and self.damaged:
            first = next(iter(self.damaged.values()))
            raise LogError(f"{first} `counterfoil replay --all` judges the other runs.")
        if result.runs:
            self.changes.require_effect()
        return result
