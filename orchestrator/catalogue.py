"""An application's agents, tools and limits as plain data, stored once under its hash."""

from functools import cached_property

from counterfoil.agents.messages import Frozen, ToolDefinition
from counterfoil.agents.specs import AgentSpec, RelatedSpec, ToolSpec
from counterfoil.credentials import Kind, Principal
from counterfoil.credentials.model import omitted
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.orchestrator.events import Event
from counterfoil.orchestrator.limits import Limits
from counterfoil.orchestrator.quota import Quota


class Reach(Frozen):
    """What lies at or below one agent in the delegation topology."""

    agents: dict[str, int]
    """Each agent, and the fewest delegations that lead to it."""
    tools: dict[str, int]
    by_permission: dict[str | None, list[str]]
    """The permission index: a root grant costs what the user holds, not what is registered."""

    def usable_by(self, user: Principal | None) -> list[str]:
        held: list[str | None] = [None]
        if user and user.has(EVERYTHING):
            held = list(self.by_permission)
        elif user:
            held += user.permissions
        return sorted(tool for permission in held for tool in self.by_permission.get(permission, ()))


class Catalogue(Event):
    type = "catalogue"
    compact = False  # so that a limit's default can change without changing old runs
    tools: dict[str, ToolSpec]
    agents: dict[str, AgentSpec]
    limits: Limits
    max_depth: int
    quotas: tuple[Quota, ...] = omitted(())

    @cached_property
    def shared_quotas(self) -> dict[str, list[Quota]]:
        """Those that outlive a run, by their counter."""
        found: dict[str, list[Quota]] = {}
        for quota in self.quotas:
            if quota.per != "run":
                found.setdefault(quota.counter, []).append(quota)
        return found

    @cached_property
    def bounds_shared_tokens(self) -> bool:
        return any(quota.per != "run" and quota.max_tokens is not None for quota in self.quotas)

    @cached_property
    def kinds(self) -> dict[str, dict[str, Kind]]:
        return {name: tool.kinds for name, tool in self.tools.items()}

    @cached_property
    def definitions(self) -> dict[str, ToolDefinition]:
        """Each tool as a model sees it when no constraint narrows it."""
        return {
            name: ToolDefinition(name=name, description=tool.description, parameters=tool.parameters)
            for name, tool in self.tools.items()
        }

    @cached_property
    def known_kinds(self) -> dict[str, dict[str, Kind]]:
        """For narrowing, which drops a tool that it can't constrain."""
        return {name: tool.kinds for name, tool in self.tools.items() if not tool.absent}

    @cached_property
    def own_tools(self) -> dict[str, frozenset[str]]:
        return {name: frozenset(agent.tools) for name, agent in self.agents.items()}

    @cached_property
    def reach(self) -> dict[str, Reach]:
        return {name: self._reach(hops) for name, hops in self._hops().items()}

    @cached_property
    def requirements(self) -> dict[RelatedSpec, str]:
        """Every relation that is asked about, and who asks."""
        asked = {need: f"Agent {name!r}" for name, agent in self.agents.items() for need in agent.requires}
        for name, tool in self.tools.items():
            needs = tool.requires + (tool.approval.requires if tool.approval else ())
            asked |= dict.fromkeys(needs, f"Tool {name!r}")
        return asked

    def permissions(self, entry: str) -> frozenset[str]:
        """All the permissions that can matter to a run of this agent."""
        reach = self.reach[entry]
        wanted = [*reach.by_permission, *(self.agents[name].permission for name in reach.agents)]
        return frozenset(filter(None, wanted))

    def _hops(self) -> dict[str, dict[str, int]]:
        if not any(agent.delegates for agent in self.agents.values()):
            return {name: {name: 0} for name in self.agents}
        import networkx as nx

        topology = nx.from_dict_of_lists({n: a.delegates for n, a in self.agents.items()}, nx.DiGraph)
        return dict(nx.all_pairs_shortest_path_length(topology))

    def _reach(self, hops: dict[str, int]) -> Reach:
        tools: dict[str, int] = {}
        for agent in sorted(hops, key=hops.__getitem__, reverse=True):
            tools |= dict.fromkeys(self.agents[agent].tools, hops[agent])
        index: dict[str | None, list[str]] = {}
        for tool in tools:
            index.setdefault(self.tools[tool].permission, []).append(tool)
        return Reach(agents=hops, tools=tools, by_permission=index)
