"""Start-up checks that quotas, totals and known targets bound what they were meant to."""

from counterfoil.agents import DefinitionError
from counterfoil.credentials.constraints import NUMERIC
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.quota import Quota
from counterfoil.orchestrator.runtime.host import logger


def check_quotas(catalogue: Catalogue) -> None:
    """A misspelt name would count nothing, and so bound nothing."""
    for quota in catalogue.quotas:
        if problem := _problem(quota, catalogue):
            raise DefinitionError(f"In quotas=, {quota} {problem}. Correct it or remove it")


def _problem(quota: Quota, catalogue: Catalogue) -> str | None:
    if quota.agent is not None and quota.agent not in catalogue.agents:
        return "names no agent"
    reachable = catalogue.tools.keys() if quota.agent is None else catalogue.reach[quota.agent].tools.keys()
    if missing := [name for name in quota.tools or () if name not in reachable]:
        return f"lists {missing[0]!r}, which is no tool within reach"
    tools = [catalogue.tools[name] for name in quota.tools or reachable]
    for name in quota.totals:
        if not any(tool.kinds.get(name) in NUMERIC or tool.absent for tool in tools):
            return f"totals {name!r}, which none of its tools has as a number"
    return None


def warn_of_loose_bounds(catalogue: Catalogue) -> None:
    sub_agents = {name for agent in catalogue.agents.values() for name in agent.delegates}
    for name in sorted(sub_agents):
        scope = catalogue.agents[name].scope
        for total in scope.totals if scope else ():
            if not _is_bounded(catalogue, name, total, sub_agents):
                logger.warning(
                    "The scope of %s totals %r, but that starts afresh with each delegation, and nothing "
                    "bounds their sum. Add Quota(per=..., agent=%r, totals={%r: ...}).",
                    *(name, total, name, total),
                )
    vouched = {field.kind for tool in catalogue.tools.values() for field in tool.vouches}
    for tool in catalogue.tools.values():
        for argument, need in tool.approval.known.items() if tool.approval else ():
            if not need.prompt and need.kind not in vouched:
                logger.warning(
                    "No field vouches for %r, so the argument %r of %s is never known. "
                    "Mark one with Vouches(%r).",
                    *(need.kind, argument, tool.name, need.kind),
                )


def _is_bounded(catalogue: Catalogue, agent: str, total: str, sub_agents: set[str]) -> bool:
    """By a quota, or by the scope of every entry agent above it."""
    for quota in catalogue.quotas:
        if total in quota.totals and (quota.agent is None or agent in catalogue.reach[quota.agent].agents):
            return True
    entries = [name for name in catalogue.agents.keys() - sub_agents if agent in catalogue.reach[name].agents]
    scopes = [catalogue.agents[name].scope for name in entries or list(catalogue.agents)[:1]]
    return all(scope is not None and total in scope.totals for scope in scopes)
