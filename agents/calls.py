"""Calls, delegations and questions, written the way a model would send them."""

import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from counterfoil.agents.agent import Agent
from counterfoil.agents.messages import ToolCall
from counterfoil.agents.problems import explain
from counterfoil.agents.specs import ASK, DELEGATE
from counterfoil.agents.tools import Tool
from counterfoil.agents.values import plain
from counterfoil.credentials import Constraint, Scope


def call(name: str | Tool, /, **arguments: Any) -> ToolCall:
    """Ask for one call of a tool."""
    return ToolCall(name=_name(name), arguments=to_text(arguments))


def delegate(
    agent: str | Agent,
    task: str | BaseModel,
    *,
    tools: Iterable[str | Tool] | None = None,
    arguments: Mapping[str, Constraint] | None = None,
    ttl: float | timedelta | None = None,
    depth: int | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    totals: Mapping[str, int | float | Decimal] | None = None,
) -> ToolCall:
    """Hand a task to a sub-agent. The keywords are those of `Scope`, and can only take authority away."""
    asked = {
        "tools": tools,
        "arguments": arguments,
        "ttl": ttl,
        "depth": depth,
        "max_calls": max_calls,
        "max_tokens": max_tokens,
        "totals": totals,
    }
    given: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    scope = Scope(**given).model_dump(mode="json", include=set(given))
    text = task if isinstance(task, str) else to_text(task)
    return ToolCall(name=DELEGATE, arguments=to_text({"agent": _name(agent), "task": text, **scope}))


def ask(question: str) -> ToolCall:
    """Put a question to the user. Its agent needs `asks=True`."""
    return call(ASK, question=question)


def to_text(value: Any) -> str:
    """JSON text that is the same in every process, so that a resumed workflow asks for the same call.

    Raises ValueError for a value that JSON can't hold, and says which.
    """
    try:
        text = json.dumps(value, default=_encode, ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:
        raise ValueError(f"This {type(value).__name__} can't be sent as JSON. {explain(error)}") from None
    return text.encode(errors="backslashreplace").decode()


def _encode(value: Any) -> Any:
    return plain(value.model_dump(by_alias=False, round_trip=True) if isinstance(value, BaseModel) else value)


def _name(named: str | Tool | Agent) -> str:
    return named if isinstance(named, str) else named.name
