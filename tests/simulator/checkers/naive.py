"""Who may do what, worked out the slow and obvious way. Nothing here comes from the library."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from math import inf

from tests.simulator.scenario import EVERYTHING, VALUES


class Violation(Exception):
    def __init__(self, checker, problem):
        super().__init__(f"{checker}: {problem}")
        self.checker, self.problem = checker, problem


def require(condition, checker, problem):
    if not condition:
        raise Violation(checker, problem)


def has(permissions, permission):
    return permission is None or permission in permissions or EVERYTHING in permissions


def admitted(argument, constraint):
    def admits(value):
        if "one_of" in constraint:
            return value in constraint["one_of"]
        if "under" in constraint:
            return value.startswith(constraint["under"] + "/") and ".." not in value
        return constraint.get("min", -inf) <= value <= constraint.get("max", inf)

    return frozenset(filter(admits, VALUES[argument]))


def any_value(plan):
    return {name: frozenset(VALUES[name]) for name in plan.arguments if name in VALUES}


@dataclass(frozen=True)
class Authority:
    tools: dict
    """For each tool and argument, every value that is allowed."""
    depth: int
    deadline: float = inf
    max_calls: float = inf
    max_tokens: float = inf
    total: float = inf

    def under(self, scope, now):
        if scope is None:
            return self
        tools, constraints = {}, scope.get("arguments", {})
        for tool, allowed in self.tools.items():
            if "tools" in scope:
                kept = tool in scope["tools"]
            else:
                kept = all("." in key or key in allowed for key in constraints)
            allowed = dict(allowed)
            for argument in allowed:
                for key in {argument, f"{tool}.{argument}"} & constraints.keys():
                    allowed[argument] &= admitted(argument, constraints[key])
            if kept and all(allowed.values()):
                tools[tool] = allowed
        return Authority(
            tools,
            min(self.depth, scope.get("depth", inf)),
            min(self.deadline, now + scope.get("ttl", inf)),
            min(self.max_calls, scope.get("max_calls", inf)),
            min(self.max_tokens, scope.get("max_tokens", inf)),
            min(self.total, scope.get("totals", {}).get("amount", inf)),
        )

    def passed_to(self, code, agent, now):
        reachable = code.reachable(agent)
        tools = {tool: allowed for tool, allowed in self.tools.items() if tool in reachable}
        return replace(self, tools=tools, depth=self.depth - 1).under(code.agents[agent].scope, now)

    def fits(self, scope):
        """Whether everything that a scope names is there to be narrowed."""
        tools = {tool: held for tool, held in self.tools.items() if tool in scope.get("tools", self.tools)}
        names = [*scope.get("arguments", ()), *scope.get("totals", ())]
        bare = [key for key in scope.get("arguments", ()) if "." not in key]
        for tool, _, argument in (name.rpartition(".") for name in names):
            if not any(argument in held for name, held in tools.items() if tool in ("", name)):
                return False
            if tool and "tools" not in scope and not all(key in tools[tool] for key in bare):
                return False
        return True

    def beyond(self, other):
        """The first thing that this allows and the other doesn't."""
        for tool, allowed in self.tools.items():
            if tool not in other.tools:
                return tool
            for argument, values in allowed.items():
                if values - other.tools[tool][argument]:
                    return f"{tool}.{argument}"
        bounds = ["depth", "deadline", "max_calls", "max_tokens"]
        bounds += ["total"] * any("amount" in allowed for allowed in self.tools.values())
        return next((name for name in bounds if getattr(self, name) > getattr(other, name) + 1e-4), None)

    @classmethod
    def logged(cls, grant, plans):
        tools = {
            tool: any_value(plans[tool]) | {name: admitted(name, rule) for name, rule in held.items()}
            for tool, held in grant["tools"].items()
        }
        bounds = (grant.get(name, inf) for name in ("expires_at", "max_calls", "max_tokens"))
        return cls(tools, grant["depth"], *bounds, float(grant.get("totals", {}).get("amount", inf)))


@dataclass(frozen=True)
class Relations:
    """A tenant's tuples and loans at one revision."""

    tuples: dict = field(default_factory=dict)
    """Each with its condition and parameters, or with nothing."""
    loans: dict = field(default_factory=dict)

    def after(self, change):
        tuples = {
            key: terms for key, terms in self.tuples.items() if list(key) not in change.get("delete", ())
        }
        tuples |= {tuple(item[:3]): tuple(item[3:]) for item in change.get("write", ())}
        loans = {key: loan for key, loan in self.loans.items() if list(key) not in change.get("withdraw", ())}
        for loan in change.get("lend", ()):
            key = loan["lender"], loan["borrower"], loan["relation"], loan["object"]
            loans[key] = datetime.fromisoformat(loan["expires"]).timestamp(), loan.get("depth", 0)
        return Relations(tuples, loans)

    def holds(self, triple, now, arguments=None):
        """Without `arguments`, whether it could hold for some."""
        match self.tuples.get(triple):
            case "until", {"ends": ends}:
                return now < datetime.fromisoformat(ends).timestamp()
            case "small", {"most": most}:
                return arguments is None or arguments.get("amount", inf) <= most
        return triple in self.tuples

    def viewer(self, user, order, now, arguments=None, extra=(), below=()):
        """None if the user is no viewer, or else the number of loans that it takes."""
        if (user, "blocked", order) in self.tuples:
            return None
        if self.holds((user, "reader", order), now, arguments) or [user, "reader", order] in extra:
            return 0
        if {(user, "member", "group:staff"), ("group:staff#member", "reader", order)} <= self.tuples.keys():
            return 0
        for (lender, borrower, _, lent), (expires, depth) in self.loans.items():
            if (borrower, lent) == (user, order) and now < expires and depth >= len(below):
                if lender in below:
                    continue
                if (hops := self.viewer(lender, order, now, arguments, extra, (*below, user))) is not None:
                    return hops + 1
        return None
