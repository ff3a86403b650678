"""Run teams of agents for a user, and keep a log from which every decision can be derived again."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from counterfoil.orchestrator.app import Orchestrator
    from counterfoil.orchestrator.blocking import Blocking
    from counterfoil.orchestrator.errors import (
        BadRequest,
        Conflict,
        CounterfoilError,
        Forbidden,
        Gone,
        LogError,
        NotFound,
        SessionBusy,
        Unavailable,
    )
    from counterfoil.orchestrator.events import Event
    from counterfoil.orchestrator.limits import Limits
    from counterfoil.orchestrator.operations.replay import Divergence, Replay
    from counterfoil.orchestrator.operations.what_if import Flip, WhatIf
    from counterfoil.orchestrator.quota import Quota
    from counterfoil.orchestrator.run import Call, Question, Run
    from counterfoil.orchestrator.runtime.gates.gate import Gate
    from counterfoil.orchestrator.runtime.gates.visits import Reply
    from counterfoil.orchestrator.runtime.relations import Relations
    from counterfoil.orchestrator.runtime.stream import Stream
    from counterfoil.orchestrator.runtime.temporal.settings import Temporal
    from counterfoil.orchestrator.runtime.updates import Update

__all__ = [
    "BadRequest",
    "Blocking",
    "Call",
    "Conflict",
    "CounterfoilError",
    "Divergence",
    "Event",
    "Flip",
    "Forbidden",
    "Gate",
    "Gone",
    "Limits",
    "LogError",
    "NotFound",
    "Orchestrator",
    "Question",
    "Quota",
    "Relations",
    "Replay",
    "Reply",
    "Run",
    "SessionBusy",
    "Stream",
    "Temporal",
    "Unavailable",
    "Update",
    "WhatIf",
]

if not TYPE_CHECKING:
    # The command line lives in this package, and its --help should not have to load the library.
    _HOMES = (
        "errors",
        "limits",
        "quota",
        "events",
        "run",
        "runtime.relations",
        "runtime.stream",
        "operations.replay",
        "operations.what_if",
        "runtime.gates.gate",
        "app",
        "blocking",
    )

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := import_module(f"{__name__}.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
