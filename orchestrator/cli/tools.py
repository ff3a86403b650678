"""`counterfoil tools`: an application's tools and agents on one page, or what one user is offered."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import APP, Db, Json, KeyFile, Permissions, Place, command
from counterfoil.orchestrator.cli.output import console, print_json, safe, say
from counterfoil.orchestrator.cli.sources import application
from counterfoil.orchestrator.operations.words import count

if TYPE_CHECKING:
    from counterfoil.agents.specs import KnownSpec, RelatedSpec, VouchSpec
    from counterfoil.credentials import Principal, Scope
    from counterfoil.orchestrator import Orchestrator, Quota
    from counterfoil.orchestrator.catalogue import Catalogue

commands = typer.Typer()

As = Annotated[str | None, Option("--as", metavar="USER", help="Only what this user is offered.")]


@commands.command()
@command
async def tools(
    app: Annotated[str, Argument(metavar="MODULE:NAME", help=APP)],
    user: As = None,
    permissions: Permissions = None,
    tenant: Annotated[str | None, Option(metavar="NAME", help="The user's.")] = None,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """Print all that an application's agents can reach. Calls no model and writes nothing."""
    from counterfoil.credentials import Principal
    from counterfoil.orchestrator.app import setup_of

    if user is None and (permissions or tenant is not None):
        raise typer.BadParameter("--permission and --tenant describe the user in --as. Give that too.")
    loaded = application(Place(db, keys, app))
    if user is None:
        async with AsyncExitStack() as stack:
            _, catalogue, _ = await setup_of(loaded).code(stack)
        (print_json if json else _print_catalogue)(_catalogue_json(catalogue))
    else:
        found = await _offers_json(
            loaded, Principal(user, permissions or [], "default" if tenant is None else tenant)
        )
        (print_json if json else _print_offers)(found)


def _catalogue_json(catalogue: Catalogue) -> dict[str, Any]:
    """`through` is an upper bound: it heeds the depth limit, and not the scopes on the way."""
    from counterfoil.orchestrator.operations.unbounded import unbounded_callers

    tools = []
    for name, tool in sorted(catalogue.tools.items()):
        owners = [agent for agent, own in catalogue.own_tools.items() if name in own]
        through = [
            agent
            for agent, reach in catalogue.reach.items()
            if 0 < reach.tools.get(name, 0) <= catalogue.max_depth
        ]
        unbounded = unbounded_callers(catalogue, tool)
        tools.append({**dict(tool), "agents": owners, "through": through, "unbounded": unbounded})
    agents = []
    for name, agent in catalogue.agents.items():
        supervisors = [other.name for other in catalogue.agents.values() if name in other.delegates]
        agents.append(
            {key: value for key, value in agent if key != "instructions"} | {"supervisors": supervisors}
        )
    return {"tools": tools, "agents": agents, "max_depth": catalogue.max_depth, "quotas": catalogue.quotas}


def _print_catalogue(found: Mapping[str, Any]) -> None:
    say(count(len(found["tools"]), "tool"), "bold underline")
    for tool in found["tools"]:
        effect = (
            "read-only" if tool["read_only"] else "writes, idempotent" if tool["idempotent"] else "writes"
        )
        anyone = "none: public, even with no user" if tool["public"] else "none: any user"
        through = f"; through {', '.join(tool['through'])}" if tool["through"] else ""
        _block(
            f"{tool['name']}({', '.join(tool['kinds'])})",
            effect,
            [
                ("permission", [tool["permission"] or anyone]),
                ("relation", _relations(tool["requires"]) or ["none"]),
                ("approval", _approval(tool) or ([] if tool["read_only"] else ["none"])),
                ("returns", _returns(tool)),
                ("vouches", [_vouching(field) for field in tool["vouches"]]),
                ("agents", [", ".join(tool["agents"]) + through]),
                ("UNBOUNDED", _unbounded(tool)),
            ],
        )
    depth = count(found["max_depth"], "hop")
    say()
    say(f"{count(len(found['agents']), 'agent')}, with delegation over at most {depth}", "bold underline")
    for number, agent in enumerate(found["agents"]):
        _block(
            agent["name"],
            "" if number else "default entry",
            [
                ("permission", [agent["permission"] or "none"]),
                ("relation", _relations(agent["requires"])),
                ("scope", _scope(agent["scope"]) if agent["scope"] else []),
                ("tools", [", ".join(agent["tools"]) or "none"]),
                ("delegates", [", ".join(agent["delegates"])] if agent["delegates"] else []),
                ("entry", _direct_entry(agent)),
            ],
        )
    say()
    say(count(len(found["quotas"]), "quota"), "bold underline")
    for quota in found["quotas"]:
        _block(str(quota).removeprefix("the quota "), "", [("bounds", _budgets(quota))])
    if names := [tool["name"] for tool in found["tools"] if tool["unbounded"]]:
        _block(count(len(names), "unbounded write"), "", [("tools", [", ".join(names)])])


async def _offers_json(app: Orchestrator, user: Principal) -> dict[str, Any]:
    from counterfoil.orchestrator.app import replace_setup, setup_of
    from counterfoil.store import Store
    from counterfoil.store.errors import Missing

    setup = setup_of(app)
    try:
        async with Store(setup.store, read_only=True) as store:
            location: str | None = store.location
    except Missing:  # an application that has never run has no tuples yet
        location = None
        replace_setup(app, replace(setup, store=":memory:", temporal=None))
    async with app:
        offers = await app.offers(user)
    return {
        "user": user.id,
        "tenant": user.tenant,
        "permissions": sorted(offers.user.permissions),
        "store": location,
        "revision": offers.revision,
        "agents": [
            {**vars(offer), "hidden": [item._asdict() for item in offer.hidden]} for offer in offers.agents
        ],
    }


def _print_offers(found: Mapping[str, Any]) -> None:
    graph = f"revision {found['revision']} in {found['store']}" if found["store"] else "none: no store yet"
    fields = [("tenant", [found["tenant"]]), ("holds", found["permissions"] or ["no permission"])]
    _block(found["user"], "", [*fields, ("tuples", [graph])])
    for agent in found["agents"]:
        if agent["refused"]:
            _block(agent["name"], "", [("refused", [agent["refused"]])])
            continue
        tools = [
            f"{name}, where {' and '.join(_constraints(rules))}" if rules else name
            for name, rules in agent["tools"].items()
        ]
        delegates = [
            f"{name}, with {', '.join(passed) or 'no tools'}" for name, passed in agent["delegates"].items()
        ]
        hidden = [
            f"{'agent ' if item['kind'] == 'agent' else ''}{item['name']}: {item['detail']}"
            for item in agent["hidden"]
        ]
        _block(
            agent["name"],
            "",
            [("offered", tools or ["no tools"]), ("delegates", delegates), ("hidden", hidden)],
        )
    say()
    say("Each agent is shown as a run's entry. As a sub-agent it gets this at most.", "dim")


def _block(title: str, remark: str, fields: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Nothing is cut: a long value folds under itself."""
    from rich.padding import Padding
    from rich.table import Table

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


def _constraints(rules: Mapping[str, object]) -> list[str]:
    return [f"{name} is {rule}" for name, rule in rules.items()]


def _relations(needs: Iterable[RelatedSpec]) -> list[str]:
    return [f"{need}{' (with a lookup)' if need.lookup else ''}" for need in needs]


def _returns(tool: Mapping[str, Any]) -> list[str]:
    fields = [", ".join(tool["result_fields"])] if tool["result_fields"] else []
    if tool["open_keys"]:
        fields.append("plain values under any keys, which no type lists")
    return fields or ["a plain value"]


def _vouching(field: VouchSpec) -> str:
    return f"{'.'.join(field.path) or 'the result'} is a known {field.kind}"


def _unbounded(tool: Mapping[str, Any]) -> list[str]:
    if not tool["unbounded"]:
        return []
    return [f"no approval, constraint or quota bounds it for {', '.join(tool['unbounded'])}"]


def _known(argument: str, need: KnownSpec) -> str:
    return f"{argument} is a known {need.kind}{'' if need.prompt else ' (from a field, not a prompt)'}"


def _approval(tool: Mapping[str, Any]) -> list[str]:
    if (rule := tool["approval"]) is None:
        return []
    who = "anyone, the requester too," if rule.allow_self else "someone else"
    conditions = [
        *(_known(argument, need) for argument, need in rule.known.items()),
        *_constraints(rule.unless),
    ]
    return [
        f"by {who} with {rule.permission}",
        *(f"who is {need}" for need in _relations(rule.requires)),
        *([f"unless {' and '.join(conditions)}"] if conditions else []),
        f"within {str(timedelta(seconds=rule.expires_seconds)).removesuffix(', 0:00:00')}",
    ]


def _direct_entry(agent: Mapping[str, Any]) -> list[str]:
    if not agent["supervisors"]:
        return []
    supervisors = ", ".join(agent["supervisors"])
    return [f'app.run(agent="{agent["name"]}") enters it directly, past the scope of {supervisors}']


def _scope(scope: Scope) -> list[str]:
    return [
        *([] if scope.tools is None else [f"only {', '.join(scope.tools) or 'no tools'}"]),
        *_constraints(scope.arguments),
        *_at_most({"s of life": scope.ttl, "further hops": scope.depth}),
        *_budgets(scope),
    ]


def _budgets(holder: Scope | Quota) -> list[str]:
    return [
        *_at_most({"calls": holder.max_calls, "model tokens": holder.max_tokens}),
        *(f"{name} adds up to at most {total}" for name, total in holder.totals.items()),
    ]


def _at_most(limits: Mapping[str, float | None]) -> list[str]:
    return [f"at most {most:.15g} {unit}" for unit, most in limits.items() if most is not None]
