"""Every bound on a run, in one place."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from counterfoil.agents.messages import Frozen
from counterfoil.credentials.model import omitted


class Limits(Frozen):
    max_turns: PositiveInt = 500
    """Model replies per agent in one run."""
    max_calls_per_turn: PositiveInt = 128
    max_agents: PositiveInt = 256
    """Agents in one run, the first included."""
    max_prompt_bytes: PositiveInt = 4_000_000
    """Size of a prompt, and of the host's context."""
    max_history_bytes: PositiveInt = omitted(8_000_000)
    """Size of the messages that a run is given with `history=`, or that a fork copies."""
    max_argument_bytes: PositiveInt = 1_000_000
    max_result_bytes: PositiveInt = 1_000_000
    max_file_bytes: Annotated[int, Field(gt=0, le=200_000_000)] = omitted(20_000_000)
    """The files of one prompt, or of one result, together. A model is sent the newest that fit in it."""
    max_files: PositiveInt = omitted(20)
    """Their number, in the same way."""
    max_reply_bytes: PositiveInt = 4_000_000
    """Size of one reply of a model: its text, reasoning, calls and provider's data together."""
    max_nesting: int = Field(32, ge=2, le=100)
    """Nesting of arguments, results and the host's context."""
    max_objects: PositiveInt = 1_000
    """Objects that one call may name for one relation."""
    max_attempts: PositiveInt = 3
    """Starts of one read-only or idempotent call."""
    max_model_attempts: PositiveInt = 5
    """Tries at one model reply."""
    max_corrections: int = Field(2, ge=0)
    """Times that an answer goes back to the model, because of its type or of a check."""
    max_runs: PositiveInt = 250
    """Runs that one orchestrator drives at once. One tenant gets nine tenths of them at most."""
    max_threads: PositiveInt = 40
    """Synchronous tools running at once in one orchestrator, not counting those that were given up on."""
    max_abandoned_threads: PositiveInt = 120
    """Threads that there may be besides those: their calls were given up on, and have yet to return."""
    max_session_cache_bytes: int = Field(64_000_000, ge=0)
    """Memory for the histories of sessions between their runs. One that has left it is read from the log."""
    tool_seconds: PositiveFloat = 300
    model_seconds: PositiveFloat = 600
    host_seconds: PositiveFloat = 10
    """Time for the permission source, a lookup or an instructions function to answer."""
    question_seconds: PositiveFloat = omitted(86_400)
    """Time for the user to answer a question."""
    backoff_seconds: NonNegativeFloat = 1
    """The wait after a model's first failure. It doubles with each further one."""
    max_backoff_seconds: NonNegativeFloat = 120
    """A provider that asks for a longer wait is not tried again."""
