"""The writes that a misled agent could aim anywhere, as often as it likes."""

from counterfoil.agents.specs import ToolSpec
from counterfoil.credentials import Grant, Scope
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.quotas import bounds


def unbounded_callers(catalogue: Catalogue, tool: ToolSpec) -> list[str]:
    """The agents whose calls of a write no approval, constraint or quota bounds.

    A supervisor's scope and quotas don't count for its sub-agents, since a run can enter those directly.
    """
    if tool.read_only or tool.approval:
        return []
    owners = (agent for agent, own in catalogue.own_tools.items() if tool.name in own)
    return [agent for agent in owners if not _is_bounded(catalogue, tool, agent)]


def _is_bounded(catalogue: Catalogue, tool: ToolSpec, agent: str) -> bool:
    if any(quota.agent in (None, agent) and bounds(quota, tool) for quota in catalogue.quotas):
        return True
    scope = catalogue.agents[agent].scope or Scope()
    grant = Grant.root("", agent, [tool.name], 0).narrow(scope, catalogue.known_kinds, 0, strict=False)
    return tool.name not in grant.tools or bool(grant.tools[tool.name])
