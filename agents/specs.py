"""Tools and agents as plain data: all that a decision may depend on, with no user code.

These models are stored in the log, so their fields are part of the stored format.
"""

import re
from functools import lru_cache
from typing import Any

from counterfoil.agents.messages import Frozen
from counterfoil.credentials import Constraint, Kind, Scope
from counterfoil.credentials.model import omitted

DELEGATE = "delegate"
"""The name under which a model asks for a delegation. No tool may have it."""
ASK = "ask_user"
"""The name under which a model puts a question to the user."""


@lru_cache(maxsize=4096)
def template_fields(template: str) -> tuple[str, ...]:
    """The arguments that a template such as `repo:{owner}/{repo}` names, in order, each once."""
    return tuple(dict.fromkeys(re.findall(r"\{([^{}]+)\}", template)))


class RelatedSpec(Frozen):
    relation: str
    object: str
    """A template such as `order:{order_id}`."""
    lookup: bool = False
    encode: bool = omitted(False)
    """Each argument goes through `encode_id` before it fills its placeholder."""

    def __str__(self) -> str:
        return f"{self.relation} of {self.object}"


class KnownSpec(Frozen):
    kind: str
    prompt: bool = True


class VouchSpec(Frozen):
    path: tuple[str, ...]
    """To a field of the result. Lists pass through it, and `*` is any key."""
    kind: str


class ApprovalSpec(Frozen):
    permission: str
    requires: tuple[RelatedSpec, ...] = ()
    unless: dict[str, Constraint] = {}
    known: dict[str, KnownSpec] = omitted({})
    """No approval is needed when there are constraints or targets here, and all hold or are known."""
    expires_seconds: float
    allow_self: bool = False


class ToolSpec(Frozen):
    name: str
    description: str
    parameters: dict[str, Any]
    kinds: dict[str, Kind]
    """Every argument, with the kind of its value (of its items, for a list)."""
    permission: str | None = None
    requires: tuple[RelatedSpec, ...] = ()
    """The tool's own requirements and the guards that apply to it."""
    public: bool = False
    read_only: bool = False
    idempotent: bool = False
    approval: ApprovalSpec | None = None
    result_fields: tuple[str, ...] = ()
    """Dotted paths of the declared result fields; none for a scalar."""
    open_keys: bool = omitted(False)
    """The result may hold dicts of plain values under keys that no type lists."""
    vouches: tuple[VouchSpec, ...] = omitted(())

    @property
    def absent(self) -> bool:
        """Its server was not there to list its arguments. No other tool's schema allows unknown ones."""
        return self.parameters.get("additionalProperties") is True


class AgentSpec(Frozen):
    name: str
    description: str = ""
    instructions: str | None = ""
    """None when they are a function of the user, and so are recorded per run."""
    tools: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    permission: str | None = None
    requires: tuple[RelatedSpec, ...] = ()
    scope: Scope | None = None
    output_schema: dict[str, Any] | None = None
    has_model: bool = omitted(True)
    """Without one, it can only work through a gate."""
    max_history: int | None = None
    """The most messages of a session's earlier runs that a request holds."""
    max_history_tokens: int | None = omitted(None)
    models: int = omitted(1)
    """How many it has to fall back on, the first included."""
    asks: bool = omitted(False)
    checks: tuple[str, ...] = omitted(())
    """The names of the host's functions."""
