"""A whole replay: the run's decisions, alone or against today's code, and then its seal."""

from counterfoil.orchestrator.operations.code import Code, replay_against
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.orchestrator.operations.replay import Divergence, Replay, replay


async def replay_run(recording: Recording, code: Code | None) -> Replay:
    """A broken seal is the last divergence. It can't say which event was forged, and an earlier one may."""
    result = await replay_against(recording, code) if code else replay(recording)
    if broken := recording.broken_seal:
        message = f"The log is not as it was written: {broken.problem}."
        result.divergences.append(Divergence(broken.seq, None, None, message))
    return result
