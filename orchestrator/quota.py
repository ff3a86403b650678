"""Bounds on spending that don't start afresh with a delegation, or with a run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from counterfoil.credentials import Scope
from counterfoil.credentials.grants import add
from counterfoil.credentials.model import Stored, omitted
from counterfoil.credentials.scope import Count, Named, Totals


class Quota(Stored):
    """The most that one run, one user or one tenant may spend."""

    per: Literal["run", "user", "tenant"]
    window: Annotated[timedelta, Field(gt=timedelta(0))] | None = omitted(None)
    """It slides. Without one, a user's or a tenant's spending counts for ever."""
    agent: str | None = omitted(None)
    """Count only what this agent spends, and those that work below it."""
    tools: tuple[str, ...] | None = omitted(None)
    """Count only the calls of these."""
    max_calls: Count | None = omitted(None)
    max_tokens: Count | None = omitted(None)
    totals: Totals = omitted({})
    """The most that a numeric argument may add up to, over every counted tool that has it."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            per: Literal["run", "user", "tenant"],
            window: float | timedelta | None = None,
            agent: str | Named | None = None,
            tools: Iterable[str | Named] | None = None,
            max_calls: int | None = None,
            max_tokens: int | None = None,
            totals: Mapping[str, float | Decimal | str] = {},
        ) -> None: ...

    @field_validator("agent", mode="before")
    @classmethod
    def _agent_name(cls, agent: Any) -> Any:
        return getattr(agent, "name", agent)

    @field_validator("tools", mode="before")
    @classmethod
    def _tool_names(cls, tools: Any) -> tuple[str, ...] | None:
        return Scope(tools=tools).tools

    @model_validator(mode="after")
    def _bounds_something(self) -> Self:
        if self.max_calls is None and self.max_tokens is None and not self.totals:
            raise ValueError("a quota needs a bound: give max_calls, max_tokens or totals")
        if self.tools == ():
            raise ValueError("with no tools it would count nothing: leave tools out to count them all")
        if self.tools and self.max_tokens is not None:
            raise ValueError("model tokens are not spent by a tool: give max_tokens a quota of its own")
        if self.per == "run" and self.window:
            raise ValueError('a quota per run lasts as long as the run: leave out window, or use per="user"')
        return self

    @cached_property
    def counter(self) -> str:
        """Names what it counts, and not its bounds, so that changing a bound keeps the spending so far."""
        counted = [self.per, self.window and self.window.total_seconds(), self.agent, self.tools]
        return hashlib.sha256(json.dumps(counted).encode()).hexdigest()[:12]

    def __str__(self) -> str:
        words = f"the quota per {self.per}"
        if self.window:
            words += f" over {str(self.window).removesuffix(', 0:00:00')}"
        if self.agent:
            words += f" for {self.agent}"
        if self.tools:
            words += f" on {', '.join(self.tools)}"
        return words


class Spending(Stored):
    calls: int = 0
    tokens: int = 0
    totals: dict[str, Decimal] = {}

    def __bool__(self) -> bool:
        return bool(self.calls or self.tokens or self.totals)

    def __add__(self, other: "Spending") -> "Spending":
        if self is NOTHING:
            return other
        if other is NOTHING:
            return self
        totals = dict(self.totals)
        for name, amount in other.totals.items():
            totals[name] = add(totals.get(name, Decimal(0)), amount)
        return Spending(calls=self.calls + other.calls, tokens=self.tokens + other.tokens, totals=totals)

    def __sub__(self, other: "Spending") -> "Spending":
        totals = dict(self.totals)
        for name, amount in other.totals.items():
            totals[name] = add(totals.get(name, Decimal(0)), amount.copy_negate())
        return Spending(calls=self.calls - other.calls, tokens=self.tokens - other.tokens, totals=totals)


NOTHING = Spending()
