"""An application's tools and agents, on one page."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Any

from rich.padding import Padding
from rich.table import Table

from counterfoil.agents.specs import RelatedSpec
from counterfoil.credentials import Scope
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.cli.options import Place
from counterfoil.orchestrator.cli.output import console, print_json, safe, say
from counterfoil.orchestrator.cli.sources import application
from counterfoil.orchestrator.operations.words import count


async def tools(place: Place, *, json: bool) -> None:
    async with AsyncExitStack() as stack:
        _, catalogue, _ = await application(place)._setup.code(stack)
    (print_json if json else _show)(_describe(catalogue))


def _describe(catalogue: Catalogue) -> dict[str, Any]:
    """`through` is an upper bound: it heeds the depth limit, and not the scopes on the way."""
    tools = []
    for name, tool in sorted(catalogue.tools.items()):
        owners = [agent for agent, own in catalogue.own_tools.items() if name in own]
        through = [
            agent
            for agent, reach in catalogue.reach.items()
            if 0 < reach.tools.get(name, 0) <= catalogue.max_depth
        ]
        tools.append({**dict(tool), "agents": owners, "through": through})
    agents = [
        {key: value for key, value in agent if key != "instructions"} for agent in catalogue.agents.values()
    ]
    return {"tools": tools, "agents": agents, "max_depth": catalogue.max_depth}


def _show(found: Mapping[str, Any]) -> None:
    say(count(len(found["tools"]), "tool"), "bold underline")
    for tool in found["tools"]:
        effect = (
            "read-only" if tool["read_only"] else "writes, idempotent" if tool["idempotent"] else "writes"
        )
        anyone = "none: public, even with no user" if tool["public"] else "none: any user"
        through = f"; through {', '.join(tool['through'])}" if tool["through"] else ""
        block(
            f"{tool['name']}({', '.join(tool['kinds'])})",
            effect,
            [
                ("permission", [tool["permission"] or anyone]),
                ("relation", _relations(tool["requires"]) or ["none"]),
                ("approval", _approval(tool) or ([] if tool["read_only"] else ["none"])),
                ("returns", [", ".join(tool["result_fields"]) or "a plain value"]),
                ("agents", [", ".join(tool["agents"]) + through]),
            ],
        )
    depth = count(found["max_depth"], "hop")
    say()
    say(f"{count(len(found['agents']), 'agent')}, with delegation over at most {depth}", "bold underline")
    for number, agent in enumerate(found["agents"]):
        block(
            agent["name"],
            "" if number else "default entry",
            [
                ("permission", [agent["permission"] or "none"]),
                ("relation", _relations(agent["requires"])),
                ("scope", _scope(agent["scope"] or Scope())),
                ("tools", [", ".join(agent["tools"]) or "none"]),
                ("delegates", [", ".join(agent["delegates"])] if agent["delegates"] else []),
            ],
        )


def block(title: str, remark: str, fields: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Nothing is cut: a long value folds under itself."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", no_wrap=True, min_width=10)
    grid.add_column(overflow="fold")
    for label, values in fields:
        for number, value in enumerate(values):
            grid.add_row("" if number else label, safe(value))
    out = console()
    out.print()
    out.print(safe(title, "bold") + safe(f"  [{remark}]" if remark else ""), overflow="fold")
    out.print(Padding.indent(grid, 2))


def constraints(rules: Mapping[str, object]) -> list[str]:
    return [f"{name} is {rule}" for name, rule in rules.items()]


def _relations(needs: Iterable[RelatedSpec]) -> list[str]:
    return [f"{need.relation} of {need.object}{' (with a lookup)' if need.lookup else ''}" for need in needs]


def _approval(tool: Mapping[str, Any]) -> list[str]:
    if (rule := tool["approval"]) is None:
        return []
    who = "anyone, the requester too," if rule.allow_self else "someone else"
    return [
        f"by {who} with {rule.permission}",
        *(f"who is {need}" for need in _relations(rule.requires)),
        *([f"unless {' and '.join(constraints(rule.unless))}"] if rule.unless else []),
        f"within {str(timedelta(seconds=rule.expires_seconds)).removesuffix(', 0:00:00')}",
    ]


def _scope(scope: Scope) -> list[str]:
    budgets = {"s of life": scope.ttl, "further hops": scope.depth}
    budgets |= {"calls": scope.max_calls, "model tokens": scope.max_tokens}
    return [
        *([] if scope.tools is None else [f"only {', '.join(scope.tools) or 'no tools'}"]),
        *constraints(scope.arguments),
        *(f"at most {most:.15g} {unit}" for unit, most in budgets.items() if most is not None),
        *(f"{name} adds up to at most {total}" for name, total in scope.totals.items()),
    ]
