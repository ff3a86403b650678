"""Whom a tool is running for."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from counterfoil.credentials import Principal


@dataclass(slots=True, kw_only=True)
class ToolContext:
    """Given to any tool parameter annotated with it. The model neither sees nor sets it."""

    user: Principal | None = None
    tenant: str = "default"
    context: Any = field(default_factory=dict)
    """The host's JSON data for this run."""
    deps: Any = field(default=None, repr=False)
    """What the orchestrator's `deps=` yielded for this call."""
    relations: Any = field(default=None, repr=False)
    """The relation graph of this run's tenant."""
    run_id: str = ""
    idempotency_key: str = ""
    """The same on every attempt at one call, and different for every other call."""
    mint: Callable[[str], str] | None = field(default=None, repr=False)

    def token(self, audience: str) -> str:
        """A short-lived token for that audience and this call alone."""
        if self.mint is None:
            raise RuntimeError(
                "This ToolContext can't make tokens. In a test, pass mint=lambda audience: ..."
            )
        return self.mint(audience)


CURRENT: ContextVar[ToolContext | None] = ContextVar("counterfoil_call", default=None)


def current_user() -> Principal | None:
    """The user of the call in progress; None outside a call, and in a run with no user."""
    ctx = CURRENT.get()
    return None if ctx is None else ctx.user


def current_tenant() -> str | None:
    """The tenant of the call in progress; None outside a call."""
    ctx = CURRENT.get()
    return None if ctx is None else ctx.tenant
