"""What a seed decides before anything runs: the application's code, its next version, and the odds.

All of it is plain data, which the actors turn into a real application and the checkers read as it is.
"""

from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime

READ, WRITE, FILES, REFUND, SENIOR = "o:read", "o:write", "o:files", "o:refund", "agent:senior"
APPROVE, TRIAL, EVERYTHING = "o:approve", "counterfoil:trial", "*:*:*"
PERMISSIONS = (READ, WRITE, FILES, REFUND, SENIOR, TRIAL)
TENANTS = ("default", "north")
USERS = ("user:ann", "user:bob", "user:cy")
BOSS, INTERN = "user:boss", "user:intern"
BETA, ASK = "feature:beta", "ask_user"
NO_APPROVAL_UP_TO, APPROVAL_SECONDS = 10, 600
MAX_SKEW_SECONDS = 3
SUMMARY_EVERY, SLICES = 3, 2
"""In place of an account's own, which a few charges would never reach."""
ADDRESSES = ("ann@x.example", "jo.ann@x.example", "bob@x.example", "eve@y.example")
"""They serve as mail addresses and as accounts, so that one kind can be taken for the other."""

# Every bound in a scope is one of these values too, so a constraint is just the set of those that it admits.
VALUES = {
    "order_id": (1, 2, 3, 4),
    "amount": (-50, 0, 10, 50, 100, 500),
    "path": ("/data/a/x", "/data/b/x", "/data/x", "/data-old/x", "/data/a/../../etc"),
}

RELATION_MODEL = """\
model
  schema 1.1
type user
type group
  relations
    define member: [user]
type feature
  relations
    define enabled: [user]
type order
  relations
    define reader: [user, group#member]
    define blocked: [user]
    define viewer: reader but not blocked
    define auditor: [user]
"""
CONDITIONAL_MODEL = (
    RELATION_MODEL.replace("reader: [user,", "reader: [user, user with small,").replace(
        "enabled: [user]", "enabled: [user, user with until]"
    )
    + """\
condition small(amount: double, most: double) {
  amount <= most
}
condition until(current_time: timestamp, ends: timestamp) {
  current_time < ends
}
"""
)


@dataclass(frozen=True)
class ToolPlan:
    name: str
    arguments: tuple = ()
    permission: str | None = None
    viewer_of: str | None = None
    """The argument that names the orders which the user must be a viewer of."""
    feature: bool = False
    lookup: bool = False
    read_only: bool = False
    idempotent: bool = False
    approval: bool = False
    auditor: bool = False
    """The approver must be an auditor of the order."""
    known: tuple | None = None
    """The argument that spares an approval if it is known, its kind, and whether a prompt counts."""

    @property
    def public(self):
        return not (self.permission or self.viewer_of or self.feature)


TOOLS = (
    ToolPlan("ping", read_only=True),
    ToolPlan("get_order", ("order_id",), READ, "order_id", read_only=True),
    ToolPlan("compare", ("orders",), READ, "orders", read_only=True),
    ToolPlan("read_file", ("path",), FILES, read_only=True),
    ToolPlan("annotate", ("order_id",), WRITE, "order_id", lookup=True, idempotent=True),
    ToolPlan("settle", ("order_id", "amount"), WRITE, "order_id"),
    ToolPlan("refund", ("order_id", "amount"), REFUND, "order_id", approval=True, auditor=True),
    ToolPlan("donate", ("amount",), REFUND, approval=True),
    ToolPlan("export", feature=True),
)
TARGET_TOOLS = (
    ToolPlan("find_contact", ("address",), read_only=True),
    ToolPlan("save_contact", ("address",)),
    ToolPlan("mail", ("to",), approval=True, known=("to", "email", True)),
    ToolPlan("transfer", ("address", "amount"), approval=True, known=("address", "account", False)),
)
VOUCHING_TOOLS = ("find_contact", "save_contact")
FAVOURED = {"find_contact": 6, "save_contact": 6, "mail": 10, "transfer": 4, ASK: 2}
"""How many times more often a model picks these than another tool."""
ALL_TOOLS = TOOLS + TARGET_TOOLS


@dataclass(frozen=True)
class QuotaPlan:
    number: int
    """The same in each version of the code, whatever its limits."""
    per: str
    window: float | None
    agent: str | None
    tools: tuple | None
    limits: dict
    """Any of max_calls, max_tokens and the total of amounts."""


@dataclass(frozen=True)
class AgentPlan:
    name: str
    tools: tuple
    delegates: tuple
    permission: str | None
    feature: bool
    lookup: bool
    """The host is asked, too, whether the user has the feature."""
    personal: bool
    """Its instructions are a function of the user."""
    typed: bool
    max_history: int | None
    scope: dict | None = None
    asks: bool = False
    checked: bool = False
    """The host checks what it is told, and its answer."""
    models: int = 1


@dataclass(frozen=True)
class Code:
    tools: dict
    agents: dict
    max_depth: int
    limits: dict
    quotas: tuple = ()

    def reachable(self, agent):
        names = [agent]
        for name in names:
            names += [child for child in self.agents[name].delegates if child not in names]
        return sorted({tool for name in names for tool in self.agents[name].tools})


@dataclass
class Rates:
    """Each seed switches most of these off, so that the rest get far."""

    slow_store: float = 0.4
    crash_before_append: float = 0.02
    crash_after_append: float = 0.02
    crash_in_tool: float = 0.12
    crash_in_model: float = 0.03
    append_error: float = 0.02
    lost_acknowledgement: float = 0.02
    lost_lock: float = 0.04
    lost_lock_in_tool: float = 0.15
    read_error: float = 0.004
    host_error: float = 0.12
    model_error: float = 0.12
    model_refuses: float = 0.08
    tool_error: float = 0.15
    tool_hangs: float = 0.12
    misbehaviour: float = 0.25
    meddling: float = 0.3
    stop_in_tool: float = 0.2
    upgrade_in_tool: float = 0.4
    idempotent_write_hangs: float = 0.8
    timely_loan: float = 0.6


def random_rates(rng):
    rates = Rates(**{f.name: f.default * (rng.random() < 0.35) for f in fields(Rates)})
    return replace(rates, misbehaviour=rng.choice([0.05, 0.25]), slow_store=rng.choice([0, 0.1, 0.4]))


def some(rng, items, share):
    return [item for item in items if rng.random() < share]


def random_constraint(rng, argument):
    values = VALUES[argument]
    if argument == "path":
        return {"under": rng.choice(["/data", "/data/a", "/data/b"])}
    if rng.random() < 0.5:
        return {"one_of": rng.sample(values, rng.randint(1, 3))}
    low, high = sorted(rng.choices(values, k=2))
    return rng.choice([{"min": low}, {"max": high}, {"min": low, "max": high}])


def random_scope(rng, tools):
    """A scope that names only these tools and their arguments."""
    scope = {}
    if tools and rng.random() < 0.3:
        tools = some(rng, tools, 0.7)
        scope["tools"] = [tool.name for tool in tools]
    places = [(tool.name, argument) for tool in tools for argument in tool.arguments if argument in VALUES]
    while places and rng.random() < 0.35:
        tool, argument = rng.choice(places)
        key = argument if rng.random() < 0.5 else f"{tool}.{argument}"
        scope.setdefault("arguments", {})[key] = random_constraint(rng, argument)
    if any("amount" in tool.arguments for tool in tools) and rng.random() < 0.3:
        scope["totals"] = {"amount": rng.choice([10, 60, 150, 1000])}
    choices = {
        "ttl": [0.05, 0.4, 20, 100, 5000],
        "depth": [0, 1, 9],
        "max_calls": [1, 2, 3, 50],
        "max_tokens": [25, 60, 1000],
    }
    return scope | {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.2}


def random_code(rng, guarded):
    """`guarded` makes many of the agents require something of the user."""
    names = [f"agent{number}" for number in range(rng.randint(1, 4))]
    tools = {tool.name: tool for tool in TOOLS}
    agents = {
        name: AgentPlan(
            name,
            tools=tuple(some(rng, tools, rng.choice([0.2, 0.6, 0.9]))),
            delegates=tuple(some(rng, names, 0.6)),
            permission=SENIOR if rng.random() < (0.35 if guarded else 0.1) else None,
            feature=(feature := rng.random() < (0.5 if guarded else 0.05)),
            lookup=feature and rng.random() < 0.5,
            personal=rng.random() < 0.3,
            typed=rng.random() < 0.2,
            max_history=rng.choice([0, 4, 12]) if rng.random() < 0.3 else None,
        )
        for name in names
    }
    limits = {
        "max_turns": rng.choice([3, 50, 50]),
        "max_calls_per_turn": rng.choice([3, 16, 16]),
        "max_agents": rng.choice([3, 16, 16]),
        "max_runs": rng.choice([1, 3, 500]),
        "max_threads": rng.choice([1, 4]),
        "max_attempts": 3,
        "max_corrections": 1,
        "max_model_attempts": 3,
        "tool_seconds": 0.4,
        "model_seconds": 0.5,
        "host_seconds": 0.2,
        "backoff_seconds": 0.02,
    }
    return _assemble(rng, tools, agents, rng.randint(1, 3), limits)


def next_version(rng, code):
    """The same application after a release. It has no agent that the first version lacks."""
    tools = {tool.name: tool for tool in TOOLS}
    for tool in some(rng, TOOLS, 0.4):
        change = rng.choice(
            [
                {"permission": rng.choice([READ, WRITE, FILES])},
                {"read_only": False, "idempotent": not (tool.read_only or tool.idempotent)},
                {"approval": not tool.approval, "auditor": False},
            ]
        )
        tools[tool.name] = replace(tool, **change)
    kept = [name for name in code.agents if name == "agent0" or rng.random() < 0.85]
    agents = {
        name: replace(
            code.agents[name],
            tools=tuple(dict.fromkeys(some(rng, code.agents[name].tools, 0.85) + some(rng, tools, 0.15))),
            delegates=tuple(child for child in code.agents[name].delegates if child in kept),
        )
        for name in kept
    }
    return _assemble(rng, tools, agents, rng.randint(1, 3), code.limits)


def _assemble(rng, tools, agents, max_depth, limits):
    used = {name: tool for name, tool in tools.items() if any(name in a.tools for a in agents.values())}
    code = Code(used, agents, max_depth, limits)
    for name, agent in agents.items():
        scope = random_scope(rng, [used[tool] for tool in code.reachable(name)])
        agents[name] = replace(agent, scope=scope if rng.random() < 0.3 else None)
    return code


def with_targets(rng, code):
    """The same code, whose agents also look up contacts and send things to them."""
    added = {tool.name: tool for tool in TARGET_TOOLS}
    agents = {
        name: replace(agent, tools=(*agent.tools, *some(rng, added, 1 if name == "agent0" else 0.8)))
        for name, agent in code.agents.items()
    }
    return replace(code, tools=code.tools | added, agents=agents)


def with_conversations(rng, versions):
    """The same versions, whose agents ask questions, are checked and have a model to fall back on."""
    always = {
        name: {"checked": rng.random() < 0.3, "models": rng.choice([1, 2])} for name in versions[0].agents
    }
    for code in versions:
        agents = {
            name: replace(agent, asks=rng.random() < 0.7, **always[name])
            for name, agent in code.agents.items()
        }
        yield replace(code, agents=agents, limits=code.limits | {"question_seconds": APPROVAL_SECONDS})


def random_quotas(rng, code):
    """No two count the same calls in the same way."""
    quotas = []
    for number, per in enumerate(rng.sample(["run", "user", "tenant"], rng.choice([1, 1, 2, 3]))):
        agent = rng.choice([None, None, rng.choice(list(code.agents))])
        limits = {"max_calls": rng.randint(1, 6), "total": rng.choice([10, 60, 150])}
        limits |= {"max_tokens": rng.choice([30, 60, 150])}
        kept = rng.choice([["max_calls"], ["max_calls"], ["total"], ["max_calls", "total"], [*limits]])
        names = code.reachable(agent) if agent else sorted(code.tools)
        tools = None if "max_tokens" in kept or rng.random() < 0.7 else tuple(some(rng, names, 0.7)) or None
        window = None if per == "run" else rng.choice([None, 20, 20, 60, 3600])
        quotas.append(QuotaPlan(number, per, window, agent, tools, {name: limits[name] for name in kept}))
    return quotas


def with_quotas(rng, code, quotas):
    """A version has those that make sense in it. It may lack one more, or have doubled its limits."""

    def makes_sense(quota):
        if quota.agent not in (None, *code.agents):
            return False
        names = code.reachable(quota.agent) if quota.agent else code.tools
        if not {*(quota.tools or ())} <= {*names}:
            return False
        has_amount = any("amount" in code.tools[name].arguments for name in quota.tools or names)
        return has_amount or "total" not in quota.limits

    factor = rng.choice([1, 1, 1, 2])
    kept = [
        replace(quota, limits={name: limit * factor for name, limit in quota.limits.items()})
        for quota in some(rng, filter(makes_sense, quotas), 0.9)
    ]
    return replace(code, quotas=tuple(kept))


def random_tuple(rng):
    user, order = rng.choice(USERS), f"order:{rng.choice(VALUES['order_id'])}"
    return rng.choice(
        [
            (user, "reader", order),
            (user, "reader", order),
            (user, "blocked", order),
            (user, "member", "group:staff"),
            ("group:staff#member", "reader", order),
            (user, "enabled", BETA),
            (BOSS, "auditor", order),
        ]
    )


def with_conditions(rng, tuples, now):
    """Some of the tuples hold only for small amounts, or only for a while."""
    for item in tuples:
        if item[0] in USERS and item[1] == "reader" and rng.random() < 0.3:
            yield *item, "small", {"most": rng.choice([10, 100])}
        elif item[1] == "enabled" and rng.random() < 0.8:
            ends = datetime.fromtimestamp(round(now + rng.choice([0.2, 0.4, 30, 5000]), 3), UTC)
            yield *item, "until", {"ends": ends.isoformat()}
        else:
            yield item


def first_tuples(rng):
    orders = [f"order:{number}" for number in VALUES["order_id"]]
    return [
        *some(rng, [(user, "reader", order) for user in USERS for order in orders], rng.choice([0.3, 0.8])),
        *some(rng, [(user, "enabled", BETA) for user in USERS], 0.7),
        *some(rng, [(user, "auditor", order) for user in (BOSS, INTERN, *USERS) for order in orders], 0.75),
        *(random_tuple(rng) for _ in range(3)),
    ]
