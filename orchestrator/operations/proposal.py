"""A proposal, and its text as Python. Values are only ever written as literals, and names are escaped."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta
from decimal import Decimal
from textwrap import wrap

from counterfoil.credentials import Constraint, OneOf, Scope, Under
from counterfoil.credentials.values import Point
from counterfoil.orchestrator.operations.what_if import WhatIf
from counterfoil.orchestrator.operations.words import count
from counterfoil.orchestrator.quota import Quota

_WARNING = (
    "Nothing has been changed. An attack among these runs has been learnt too, so read each value before you "
    "adopt it. A model is shown its scope's values, whoever its user is."
)


@dataclass(frozen=True, slots=True)
class FreeArgument:
    agent: str
    tool: str
    argument: str
    why: str


@dataclass(frozen=True, slots=True)
class Unused:
    """What the application declares, and the selected runs never used."""

    tools: list[str]
    agents: list[str]
    permissions: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Proposal:
    scopes: dict[str, Scope]
    """For each agent that ran, in place of its present scope."""
    quotas: list[Quota]
    """To add to the application's."""
    free: list[FreeArgument]
    held_for_delegation: dict[str, list[str]]
    """By agent: tools that it holds, or that admit one more value, only because a delegation needs that."""
    unused: Unused
    selected: WhatIf
    """What it would flip among the selected runs, such as a call that waited and was never approved."""
    others: WhatIf
    passed_over: int
    """Selected runs that were erased, or are of an agent that the application lacks."""
    damaged: list[str]
    """Other runs that could not be read."""

    @property
    def python(self) -> str:
        """A module that defines `scopes` and `quotas`."""
        return "\n".join(_lines(self)) + "\n"


def _lines(proposal: Proposal) -> Iterator[str]:
    runs = count(proposal.selected.runs, "run")
    yield from _comment(f"The narrowest bounds that allow the calls that ran in {runs}. {_WARNING}")
    if any(quota.window for quota in proposal.quotas):
        yield from ("from datetime import timedelta", "")
    rules = (rule for scope in proposal.scopes.values() for rule in scope.arguments.values())
    names = sorted({"Scope", *(type(rule).__name__ for rule in rules)})
    yield f"from counterfoil.credentials import {', '.join(names)}"
    if proposal.quotas:
        yield "from counterfoil.orchestrator import Quota"
    yield from ("", "# Give each agent its own, as Agent(name, ..., scope=scopes[name]).", "scopes = {")
    for agent, scope in proposal.scopes.items():
        yield from _scope(proposal, agent, scope)
    yield from ("}", "", "# Add these to Orchestrator(..., quotas=[...]).", "quotas = [")
    yield from (f"    {_quota(quota)}," for quota in proposal.quotas)
    yield from ("]", "")
    for noun, names in asdict(proposal.unused).items():
        yield from _comment(f"{noun.capitalize()} never used: {', '.join(names) or 'none'}")


def _scope(proposal: Proposal, agent: str, scope: Scope) -> Iterator[str]:
    indent = " " * 8
    yield f"    {_literal(agent)}: Scope("
    if held := proposal.held_for_delegation.get(agent):
        yield from _comment(f"Wider than its calls need, for a delegation: {', '.join(held)}", indent)
    yield f"{indent}tools={_literal(scope.tools)},"
    if scope.arguments:
        yield f"{indent}arguments={{"
        for key, rule in scope.arguments.items():
            yield f"{indent}    {_literal(key)}: {_constraint(rule)},"
        yield f"{indent}}},"
    for free in proposal.free:
        if free.agent == agent:
            yield from _comment(f"{free.tool}.{free.argument} is left free: {free.why}.", indent)
    for name, value in scope:
        if name not in ("tools", "arguments") and value not in (None, {}):
            yield f"{indent}{name}={_literal(value)},"
    yield "    ),"


def _quota(quota: Quota) -> str:
    fields = {name: getattr(quota, name) for name in Quota.model_fields}
    given = (f"{name}={_literal(value)}" for name, value in fields.items() if value not in (None, {}))
    return f"Quota({', '.join(given)})"


def _constraint(rule: Constraint) -> str:
    if isinstance(rule, OneOf):
        return f"OneOf({_literal(rule.one_of)})"
    if isinstance(rule, Under):
        return f"Under({_literal(rule.under)})"
    ends = {"min": rule.min, "max": rule.max}
    return f"Range({', '.join(f'{name}={_literal(end)}' for name, end in ends.items() if end is not None)})"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_literal(key)}: {_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, timedelta):
        return repr(value).removeprefix("datetime.")
    if isinstance(value, Decimal):
        return _literal(Point("number", value).spell())
    if isinstance(value, str) and re.search("[A-Za-z]", value):
        return ascii(value)  # among Latin letters, one of another script may be there to pass for them
    return repr(value)


def _comment(text: str, indent: str = "") -> list[str]:
    """An MCP server chooses its arguments' names, and a line break in one would end the comment."""
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    lines = wrap(printable, 100 - len(indent), break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]
