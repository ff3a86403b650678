"""What some runs needed of each agent's scope: the tools and values of their calls, and of their delegations.

An agent's scope bounds all that work below it, so each need counts for every agent from the entry down.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from counterfoil.agents.specs import DELEGATE
from counterfoil.credentials import Constraint, Grant, Scope
from counterfoil.credentials.constraints import NUMERIC, admits
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.delegation import asked_scope, widest_child
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.pins import Values, example_of
from counterfoil.orchestrator.operations.retrial import Retrial


class _Delegation(NamedTuple):
    call: CallState
    widest: Grant
    """What the sub-agent could have been given."""
    offered: tuple[str, ...]
    """The tools that it was on offer with."""


class _Holding(NamedTuple):
    """A tool that these agents must hold for a delegation to pass, though nobody below may have called it."""

    agents: tuple[str, ...]
    tool: str
    constraints: tuple[tuple[str, Constraint], ...]


class Needs:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.entries: set[str] = set()
        self.called: dict[str, dict[str, dict[str, Values]]] = {}
        """By each agent that ran, then by tool, then by argument."""
        self.only_held: dict[str, set[str]] = {}
        """By agent: the tools that a delegation needs it to hold, beyond what its calls need."""
        self._holdings: dict[_Holding, None] = {}

    def add_run(self, retrial: Retrial) -> None:
        """Learn from the calls that ran, and that today's code would still let run."""
        state, refused, delegations = retrial.walk.state, set(), []
        for call, _, before, after in retrial:
            if before.verdict != "allowed":
                continue
            if after.verdict == "denied":
                refused.add(call)
            elif call is None:
                self.entries.add(state.request.agent)
                self.called.setdefault(state.request.agent, {})
            elif call.tool == DELEGATE and call.agent.offer:
                name = (call.arguments or {})["agent"]
                widest = widest_child(state, call.agent, name, self.catalogue)
                delegations.append(_Delegation(call, widest, call.agent.offer.delegates.get(name, ())))
        for call in state.calls.values():
            if call.attempts and call not in refused:
                self._add_call(call)
        for delegation in delegations:
            self._add_delegation(state, delegation)

    def _add_call(self, call: CallState) -> None:
        tool, arguments = self.catalogue.tools[call.tool], dict(call.arguments or {})
        if tool.absent:
            raise BadRequest(f"The server of {tool.name} is away, so its arguments are unknown. Start it.")
        for name in names_above(call.agent):
            tools = self.called.setdefault(name, {})
            if tool.name not in tools:
                tools[tool.name] = {argument: Values(tool, argument) for argument in tool.kinds}
            for values in tools[tool.name].values():
                values.add_from(arguments)

    def _add_delegation(self, state: State, delegation: _Delegation) -> None:
        """It is denied if it names what is no longer held, or if the sub-agent is left with no tool."""
        call, widest, offered = delegation
        assert call.child
        self.called.setdefault(widest.agent, {})
        asked, used = asked_scope(call.arguments or {}), {state.calls[id].tool for id in call.child.made}
        for tool in asked.tools or ():
            self._hold(names_above(call.agent), tool, call.agent.grant)
        for tool in self._tools_limited_by(asked, widest, used):
            self._hold(names_above(call.child), tool, widest)
        if offered and used.isdisjoint(offered):
            tool, reach = self._least_harmful(offered, widest.agent), self.catalogue.reach[widest.agent]
            is_own = reach.tools[tool] == 0
            below = [] if is_own else list(reach.agents)
            on_the_way = [name for name in below if tool in self.catalogue.reach[name].tools]
            self._hold([*names_above(call.child), *on_the_way], tool, widest)

    def _tools_limited_by(self, asked: Scope, widest: Grant, used: set[str]) -> Iterator[str]:
        """For each argument that a delegation limits, a tool that has it."""
        kinds = self.catalogue.kinds
        chosen = [tool for tool in widest.tools if asked.tools is None or tool in asked.tools]
        yield from (key.partition(".")[0] for key in asked.arguments if "." in key)
        choices = [[tool for tool in chosen if name in kinds[tool]] for name in asked.arguments]
        choices += [[tool for tool in chosen if kinds[tool].get(name) in NUMERIC] for name in asked.totals]
        for tools in choices:
            if tools and used.isdisjoint(tools):
                yield self._least_harmful(tools, widest.agent)

    def _least_harmful(self, tools: Iterable[str], agent: str) -> str:
        hops = self.catalogue.reach[agent].tools
        return min(tools, key=lambda tool: (hops[tool], not self.catalogue.tools[tool].read_only, tool))

    def _hold(self, agents: Iterable[str], tool: str, grant: Grant) -> None:
        if tool in grant.tools:
            self._holdings[_Holding(tuple(agents), tool, tuple(grant.tools[tool].items()))] = None

    def finish(self) -> None:
        """Once every run is in: see to it that no delegation loses a tool that it needs."""
        for agents, tool, constraints in self._holdings:
            ran = [name for name in agents if name in self.called]
            callers = [name for name in ran if tool in self.called[name]]
            widened = self._share_a_value(callers, tool, dict(constraints))
            for name in {*ran} - {*callers} | widened:
                self.only_held.setdefault(name, set()).add(tool)

    def _share_a_value(self, agents: list[str], tool: str, constraints: Mapping[str, Constraint]) -> set[str]:
        """A grant loses a tool when no value of some argument passes all of its constraints.

        Gives the agents that had to take a value for that.
        """
        widened = set()
        for argument, kind in self.catalogue.kinds[tool].items():
            everyones = {name: self.called[name][tool][argument] for name in agents}
            pinned = {name: values for name, values in everyones.items() if values}
            limit = constraints.get(argument)
            seen = [value for values in pinned.values() for value in values]
            candidates = [value for value in seen if limit is None or admits(limit, value, kind)]
            if limit is not None:
                candidates.append(example_of(limit))
            if pinned:
                shared = max(candidates, key=lambda value: sum(value in values for values in pinned.values()))
                for name, values in pinned.items():
                    if shared not in values:
                        values.add(shared)
                        widened.add(name)
        return widened


def names_above(agent: AgentState) -> list[str]:
    """Its own and those of the agents above it, each once."""
    return list(dict.fromkeys(above.name for above in agent.lineage()))
