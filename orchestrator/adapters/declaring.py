"""Which of a framework's tools, and of ours, the model is shown."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any, TypedDict

from counterfoil.agents import Approval, DefinitionError, ToolDefinition
from counterfoil.agents.access import Requires
from counterfoil.orchestrator import Gate


class Access(TypedDict, total=False):
    """The options of `ExternalTool` that can't be read from a framework's tool."""

    permission: str
    requires: Requires
    public: bool
    read_only: bool
    idempotent: bool
    approval: Approval
    timeout: float | timedelta
    returns: Any
    open_keys: bool


async def definitions_to_show(gate: Gate, theirs: Collection[str]) -> list[ToolDefinition]:
    """What the gate offers now, without the declared tools that this agent doesn't have."""
    shown = []
    for definition in await gate.tools():
        name = definition.name
        if name in theirs and not gate.is_external(name):
            raise DefinitionError(
                f"The gate and the framework each have a tool named {name!r}. Rename or remove one."
            )
        if name in theirs or not gate.is_external(name):
            shown.append(definition)
    return shown


def unseen_tool(what: str) -> DefinitionError:
    return DefinitionError(
        f"{what} would not run through the gate. Remove it, or do its work in a declared function tool."
    )


def missing_extra(extra: str) -> ImportError:
    return ImportError(
        f'This adapter needs an extra. In a checkout of Counterfoil, run: pip install ".[{extra}]"'
    )
