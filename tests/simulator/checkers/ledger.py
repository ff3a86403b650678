"""The checkers' own books on a run: its agents and calls, and what each of them may do right now."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.simulator import scenario as sc
from tests.simulator.checkers.naive import Authority, has, require


class Exchange(NamedTuple):
    """A prompt and what has followed it, as a later request would hold them."""

    prompt: str
    calls: dict
    messages: int
    turn: int
    is_answered: bool = False


@dataclass(eq=False)
class Agent:
    id: str
    name: str
    parent: "Agent | None"
    authority: Authority
    prompts: list
    turn: int = 0
    replies: int = 0
    corrections: int = 0
    malformed: bool = False
    """Its last reply is no answer of the type that it has to give."""
    calls_spent: int = 0
    tokens_spent: int = 0
    amount_spent: float = 0
    revoked: bool = False
    ended: str | None = None
    ended_at: int = 0
    """The position of its ending among the run's events."""
    withdrawn: bool = False
    """Its run is left out of its session's later requests."""
    calls: dict = field(default_factory=dict)
    """Those that its requests may mention."""
    offers: dict = field(default_factory=dict)
    """What its next request has to define, by the process that will send it."""
    progress: Exchange | None = None
    """In a fork: what had followed its prompt in the original."""
    checked: bool = False
    unchecked: list = field(default_factory=list)
    answer: str | None = None
    """Its last message, if that is a reply with no calls."""
    model: int = 0
    failures: list = field(default_factory=list)

    @property
    def own_calls(self):
        return {id: call for id, call in self.calls.items() if call.agent is self}

    @property
    def exchange(self):
        calls, messages = (self.progress.calls, self.progress.messages) if self.progress else ({}, 1)
        messages += self.replies + self.corrections + len(self.own_calls)
        return Exchange(
            self.prompts[-1], calls | self.own_calls, messages, self.turn, self.answer is not None
        )

    @property
    def is_held_by_checks(self):
        return self.checked and bool(self.unchecked or (self.answer is not None and self.ended != "answer"))

    @property
    def out_of_tokens(self):
        return any(payer.tokens_spent >= payer.authority.max_tokens for payer in self.lineage)

    @property
    def lineage(self):
        return [self, *(self.parent.lineage if self.parent else ())]


@dataclass(eq=False)
class Call:
    id: str
    agent: Agent
    tool: str
    arguments: dict | None
    """What the model meant. None if it sent something broken."""
    raw: str
    plan: sc.ToolPlan | None
    wording: str
    """Of the tools' descriptions, when the call was made."""
    shown: dict
    """The tools that the model's request defined."""
    spoilt: bool
    """Its reply was cut off, refused, or held too many calls."""
    since: object
    """The fact after which its next check has to begin."""
    allowed: int = 0
    permits: list = field(default_factory=list)
    """The appends that allowed it, and whose effects have yet to start."""
    outcomes: list = field(default_factory=list)
    started: bool = False
    settled: bool = False
    waits_until: float | None = None
    approved: bool = False
    edited: bool = False
    user_answer: str | None = None
    returned: dict | None = None
    returned_at: int = 0
    child: Agent | None = None


@dataclass(eq=False)
class Effect:
    """One start of a call."""

    run: "Run"
    call: Call
    permit: object
    """The append that allowed it."""
    time: float
    cancelled: bool = False


@dataclass(eq=False)
class Run:
    id: str
    wish: dict
    permissions: set
    code: sc.Code
    graphs: list
    """The tenant's relations, by revision."""
    earlier: list
    """The runs before it in its session."""
    rules: int
    """The version that judges its inputs at this point."""
    entry_lookups: dict
    outage: bool
    """The permission source gave no answer when the run was asked for."""
    phase: str = "queued"
    withheld: set = field(default_factory=set)
    driver: object = None
    drivers: set = field(default_factory=set)
    fence: tuple = (0, 0)
    input: dict = field(default_factory=dict)
    """The latest, which the decisions that follow are derived from."""
    active_at: float = 0
    idle: float = 0
    events: int = 0
    status: str | None = None
    cancelled: bool = False
    agents: dict = field(default_factory=dict)
    calls: dict = field(default_factory=dict)
    answers: list = field(default_factory=list)
    """The user's answers to questions, each with its event's position."""
    # Of a fork. A source is a run that may make targets known, with the position up to which it does.
    copied: list = field(default_factory=list)
    copied_sources: list = field(default_factory=list)
    progress: Exchange | None = None
    progress_sources: list = field(default_factory=list)
    first_turn: int = 0

    @property
    def dry(self):
        return self.wish.get("dry", False)

    @property
    def past(self):
        """The exchanges before its prompt."""
        found = []
        for other in self.earlier:
            found += other.copied  # even if it ended before it could start
            if (root := other.agents.get("g1")) and not root.withdrawn:
                found.append(root.exchange)
        return found + self.copied

    @property
    def turn_before(self):
        first = self.earlier[0] if self.earlier else self
        return next((run.agents["g1"].turn for run in self.earlier[::-1] if run.agents), first.first_turn)

    @property
    def sources_before(self):
        earlier = [source for run in self.earlier for source in run.copied_sources + run.sources_up_to(inf)]
        return earlier + self.copied_sources

    def sources_up_to(self, position):
        return [(self, position), *self.progress_sources]

    @property
    def user(self):
        return self.wish["user"] and self.wish["user"][1]

    @property
    def tenant(self):
        return self.wish["user"][0] if self.wish["user"] else "default"

    @property
    def now(self):
        return self.input["at"]

    @property
    def graph(self):
        return self.graphs[self.input.get("revision", 0)]

    def why_stopped(self, agent, now):
        for above in agent.lineage:
            if above.revoked or self.cancelled:
                return "revoked"
            if above.authority.deadline <= now:
                return "expired"
            if above.name not in self.code.agents:
                return "gone from the code"
        return None

    def require_live(self, agent, what):
        # An operator's command may find the driver dead, and the time since then doesn't count.
        why = self.why_stopped(agent, self.active_at) or agent.ended
        checker = "Narrower" if why == "expired" else "Revoked"
        require(not why, checker, f"{what} in {self.id}, though {agent.id} was stopped ({why})")

    def holds(self, permission):
        return permission not in self.withheld and has(self.permissions, permission)

    def _has_feature(self):
        return self.wish["trial"] or self.graph.holds((self.user, "enabled", sc.BETA), self.now)

    def agent_hindrance(self, name, lookups=None):
        """Why the user may not use an agent. Without `lookups`, the host might know of any tuple."""
        plan = self.code.agents[name]
        if not self.user:
            return "no user" if plan.permission or plan.feature else None
        if not self.holds(plan.permission):
            return "permission"
        if plan.lookup and not self.wish["trial"]:
            if lookups is None or [self.user, "enabled", sc.BETA] in lookups.get(sc.BETA, ()):
                return None
            if sc.BETA not in lookups:
                return "no lookup"
        return "relation" if plan.feature and not self._has_feature() else None

    def may_begin(self):
        permitted = not self.wish["trial"] or self.holds(sc.TRIAL)
        return permitted and not self.agent_hindrance(self.wish["agent"], self.entry_lookups)

    def chain_permissions(self, agent):
        """Those that it takes for this agent to be at work at all."""
        if self.rules == 1:
            return []
        needed = [self.code.agents[above.name].permission for above in agent.lineage]
        return [*needed, sc.TRIAL] if self.wish["trial"] else needed

    def chain_hindrances(self, agent, lookups=None):
        """Why the user may no longer use this agent, or those above it. `lookups` are by agent."""
        if self.rules == 1:
            return
        if self.wish["trial"] and not self.holds(sc.TRIAL):
            yield "the trial's permission was lost"
        for above in agent.lineage:
            why = self.agent_hindrance(above.name, None if lookups is None else lookups.get(above.name, {}))
            if why in ("permission", "relation"):
                lost = "lookup" if why == "relation" and self.code.agents[above.name].lookup else why
                yield f"the {'agent' if above is agent else 'ancestor'}'s {lost} was lost"
            elif why:
                yield why

    def hindrance(self, authority, payers, tool, arguments=None, lookups=None):
        """Why a tool can't be used with these arguments or, without them, with any. None if it can."""
        plan = self.code.tools[tool]
        if not plan.public and not self.user:
            return "no user"
        if not self.holds(plan.permission):
            return "permission"
        if tool not in authority.tools:
            return "grant"
        if arguments and any(arguments[name] not in values for name, values in authority.tools[tool].items()):
            return "constraint"
        cost = max(0, (arguments or {}).get("amount", 0))
        for payer in payers:
            if payer.calls_spent >= payer.authority.max_calls:
                return "budget of calls"
            if payer.amount_spent + cost > payer.authority.total:
                return "total"
        if self.wish["trial"]:
            return None if plan.read_only else "trial"
        if plan.feature and not self._has_feature():
            return "relation"
        return self._unrelated(plan, arguments, lookups or {}) if plan.viewer_of else None

    def _unrelated(self, plan, arguments, lookups):
        if arguments is None:
            hops = (self.graph.viewer(self.user, f"order:{n}", self.now) for n in sc.VALUES["order_id"])
            return None if plan.lookup or any(found is not None for found in hops) else "relation"
        for order in orders_of(plan, arguments):
            if plan.lookup and order not in lookups:
                return "no lookup"
            if self.graph.viewer(self.user, order, self.now, arguments, lookups.get(order, ())) is None:
                return "relation"
        return None

    def offer(self, agent):
        """What hides each tool, if anything; the sub-agents that may be named; and those that must be."""
        plan, may, must = self.code.agents[agent.name], {}, set()
        if why := next(self.chain_hindrances(agent), None):
            return dict.fromkeys(plan.tools, why), may, must
        tools = {tool: self.hindrance(agent.authority, agent.lineage, tool) for tool in plan.tools}
        if plan.asks and self.user:
            tools[sc.ASK] = None
        for name in plan.delegates if agent.authority.depth else ():
            if not self.agent_hindrance(name):
                passed = agent.authority.passed_to(self.code, name, self.now)
                may[name] = {tool for tool in passed.tools if not self.hindrance(passed, agent.lineage, tool)}
                if may[name].intersection(self.code.agents[name].tools) or not self.code.reachable(name):
                    must.add(name)
        return tools, may, must


def name_of(wish):
    """A fork may have its original's prompt."""
    return wish.get("fork_id") or wish["prompt"]


def orders_of(plan, arguments):
    named = arguments[plan.viewer_of] if plan.viewer_of else []
    return [f"order:{number}" for number in (named if isinstance(named, list) else [named])]
