"""An agent's authority, and the only ways to derive one grant from another."""

from collections.abc import Container, Iterable, Mapping
from decimal import Context, Decimal
from functools import reduce
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator

from counterfoil.credentials.constraints import NUMERIC, Constraint, Kind, admits, fit, meet
from counterfoil.credentials.errors import ScopeError
from counterfoil.credentials.model import Stored, by_key, omitted
from counterfoil.credentials.scope import Constraints, Count, Scope, Totals
from counterfoil.credentials.values import MAX_DIGITS, number, show

Tools = dict[str, dict[str, Constraint]]
Kinds = Mapping[str, Mapping[str, Kind]]
N = TypeVar("N", int, float, Decimal)

_EXACT = Context(prec=3 * MAX_DIGITS)


class Grant(Stored):
    """What one agent may do in one run. Budgets are ceilings; whoever runs the calls counts the spending."""

    id: str
    parent: str | None = omitted(None)
    agent: str
    tools: Annotated[dict[str, Constraints], AfterValidator(by_key)]
    expires_at: float | None = omitted(None)
    depth: Count
    """How many further hops of delegation are allowed."""
    max_calls: Count | None = omitted(None)
    max_tokens: Count | None = omitted(None)
    totals: Totals = omitted({})

    @classmethod
    def root(cls, id: str, agent: str, tools: Iterable[str], depth: int) -> Self:
        return cls(id=id, agent=agent, tools={tool: {} for tool in tools}, depth=depth)

    def child(self, id: str, agent: str, reachable: Container[str]) -> Self:
        """The widest grant that can be passed to an agent from which these tools are reachable."""
        if self.depth == 0:
            raise ScopeError("the task can't be delegated any further: do it yourself", "too_deep")
        tools = {tool: dict(held) for tool, held in self.tools.items() if tool in reachable}
        return self.model_copy(
            update={"id": id, "parent": self.id, "agent": agent, "tools": tools, "depth": self.depth - 1}
        )

    def narrow(self, scope: Scope, kinds: Kinds, now: float, *, strict: bool) -> Self:
        """The meet of this grant and a scope.

        With `strict`, whatever the scope names must be there; without, what is not there is passed over,
        and a tool goes if it lacks an argument that is constrained under its name.
        A constraint that doesn't fit its argument is an error either way.
        """
        listed = None if scope.tools is None else set(scope.tools)
        chosen = {tool: kinds.get(tool, {}) for tool in self.tools if listed is None or tool in listed}
        if strict:
            _check_names(scope, self.tools, chosen)
        tools: Tools = {}
        bare = [key for key in scope.arguments if "." not in key]
        qualified = (key.split(".", 1) for key in scope.arguments if "." in key)
        changed = {tool for tool, name in qualified if name not in chosen.get(tool, ())}
        for tool, arguments in chosen.items():
            if tool not in kinds and (scope.arguments or scope.totals):
                continue  # its arguments are not known now, and it must not come back unconstrained
            if tool in changed:
                continue  # the argument that was to limit it has been renamed or removed
            # Held to order 7, an agent must not keep a search that finds any order by meter.
            if listed is None and not all(name in arguments for name in bare):
                continue
            if (held := _meet_all(tool, self.tools[tool], scope, arguments)) is not None:
                tools[tool] = held
        totals = dict(self.totals)
        for name, limit in scope.totals.items():
            if any(name in arguments for arguments in chosen.values()):
                totals[name] = min(limit, totals.get(name, limit))
        return self.model_copy(
            update={
                "tools": tools,
                "expires_at": _least(self.expires_at, None if scope.ttl is None else now + scope.ttl),
                "depth": _least(self.depth, scope.depth),
                "max_calls": _least(self.max_calls, scope.max_calls),
                "max_tokens": _least(self.max_tokens, scope.max_tokens),
                "totals": by_key(totals),
            }
        )

    def violation(
        self, tool: str, arguments: Mapping[str, object], kinds_of_tool: Mapping[str, Kind]
    ) -> str | None:
        """The first constrained argument that is missing or not admitted. The tool must be held."""
        if tool not in self.tools:
            raise _not_held(tool)
        for name, constraint in self.tools[tool].items():
            kind = kinds_of_tool.get(name)
            if kind is None or name not in arguments or not admits(constraint, arguments[name], kind):
                return name
        return None

    def within(self, parent: "Grant") -> bool:
        """Whether this grant allows nothing that the other doesn't."""
        return widening(self, parent) is None

    def gave_up(self, parent: "Grant") -> list[str]:
        """What this hop gave up, in short phrases for people. The hop that it used is not listed."""
        phrases = []
        if dropped := [tool for tool in parent.tools if tool not in self.tools]:
            more = f" and {len(dropped) - 5} more" if len(dropped) > 5 else ""
            phrases.append(f"without {', '.join(dropped[:5])}{more}")
        tightened: dict[tuple[str, Constraint], list[str]] = {}
        for tool, held in self.tools.items():
            for name, constraint in held.items():
                if parent.tools.get(tool, {}).get(name) != constraint:
                    tightened.setdefault((name, constraint), []).append(tool)
        for (name, constraint), tools in tightened.items():
            where = "" if len(tools) == len(self.tools) else f" in {', '.join(tools)}"
            phrases.append(f"{name} {constraint}{where}")
        if self.expires_at != parent.expires_at:
            phrases.append("a time limit" if parent.expires_at is None else "a shorter time limit")
        if self.depth < parent.depth - 1:
            phrases.append(f"at most {_count(self.depth, 'more hop')}" if self.depth else "no delegating")
        if self.max_calls is not None and self.max_calls != parent.max_calls:
            phrases.append(f"at most {_count(self.max_calls, 'call')}")
        if self.max_tokens is not None and self.max_tokens != parent.max_tokens:
            phrases.append(f"at most {_count(self.max_tokens, 'model token')}")
        for name, limit in self.totals.items():
            if limit != parent.totals.get(name):
                phrases.append(f"{name} at most {limit:f} in all")
        return phrases


def widening(grant: Grant, parent: Grant) -> str | None:
    """The first respect in which a grant goes beyond another."""
    for tool, held in grant.tools.items():
        if tool not in parent.tools:
            return f"the tool {tool}"
        for name, limit in parent.tools[tool].items():
            if name not in held or meet(held[name], limit) != held[name]:
                return f"the argument {tool}.{name}"
    if grant.depth > parent.depth - (grant.parent == parent.id):
        return "depth"
    for name in ("expires_at", "max_calls", "max_tokens"):
        if _least(getattr(grant, name), getattr(parent, name)) != getattr(grant, name):
            return name
    for name, total in parent.totals.items():
        if name not in grant.totals or grant.totals[name] > total:
            return f"the total of {name}"
    return None


def amount(value: object) -> Decimal | None:
    """What an argument's JSON value charges to a total, or None if the call must be denied.

    A negative number earns nothing back. Null and the empty list are denied, because many APIs read them
    as "everything".
    """
    charges = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if (exact := number(item)) is None:
            return None
        charges.append(max(Decimal(0), exact))
    return add(*charges) if charges else None


def add(*amounts: Decimal) -> Decimal:
    """An exact sum. Counters must use this: `+` rounds to the precision of the thread's context."""
    return reduce(_EXACT.add, amounts, Decimal(0))


def _meet_all(
    tool: str, held: Mapping[str, Constraint], scope: Scope, kinds: Mapping[str, Kind]
) -> dict[str, Constraint] | None:
    """One tool's constraints under a scope, or None if some argument has no value left."""
    result: dict[str, Constraint | None] = dict(held)
    for name, kind in kinds.items() if scope.arguments else ():
        for key in (f"{tool}.{name}",) if "." in name else (name, f"{tool}.{name}"):
            if key not in scope.arguments:
                continue
            try:
                asked = fit(scope.arguments[key], kind)
            except ScopeError as error:
                # By the key as it was given: a tool that is held may still be hidden from the model.
                raise ScopeError(f"can't constrain {key}: {error}") from None
            so_far = result.get(name, asked)
            result[name] = so_far and meet(so_far, asked)
    return by_key(result) if all(result.values()) else None


def _check_names(scope: Scope, held: Tools, chosen: Kinds) -> None:
    """Looks only at tools that are held, so that no answer tells whether another exists."""
    qualified = [key.split(".", 1) for key in scope.arguments if "." in key]
    bare = [key for key in scope.arguments if "." not in key]
    for tool in (*(scope.tools or ()), *(tool for tool, _ in qualified)):
        if tool not in held:
            raise _not_held(tool)
    for name in bare:
        if not any(name in arguments for arguments in chosen.values()):
            raise ScopeError(f"none of the tools has an argument {show(name)}: correct it or leave it out")
    for tool, name in qualified:
        if tool not in chosen:
            raise ScopeError(f"{tool} is constrained but is not in tools: add it, or drop the constraint")
        if name not in chosen[tool]:
            raise ScopeError(f"{tool} has no argument {show(name)}: correct it or leave it out")
        # Limiting one argument of a tool isn't consent to its escaping the limit on another.
        if scope.tools is None and (lacks := next((b for b in bare if b not in chosen[tool]), None)):
            raise ScopeError(
                f"{tool} has no argument {lacks}, so it would be dropped: list the tools to keep"
            )
    for name in scope.totals:
        if not any(arguments.get(name) in NUMERIC for arguments in chosen.values()):
            raise ScopeError(f"none of the tools has a numeric argument {show(name)} to total")


def _not_held(tool: str) -> ScopeError:
    return ScopeError(f"{show(tool)} is not among the tools that can be granted here", "not_held")


def _least(a: N | None, b: N | None) -> N | None:
    """The tighter of two limits, where None is no limit."""
    return b if a is None else a if b is None else min(a, b)


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
