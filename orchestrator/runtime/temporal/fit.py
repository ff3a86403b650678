"""Whether a worker's agents are those of the application that writes to its store."""

from counterfoil.orchestrator.errors import Gone, LogError
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.runtime.recovery import UNFINISHED
from counterfoil.orchestrator.runtime.services import Services

SAMPLE = 200
"""The newest runs stand for the rest, so that start-up doesn't slow down as the store grows."""


async def _newest(services: Services, states: tuple[str, ...], limit: int) -> list[Journal]:
    found = []
    for info in await services.log.store.streams(RUNS, states=states, limit=limit):
        try:
            found.append(await Journal.load(services.log, info.name.removeprefix(RUNS)))
        except (Gone, LogError):
            continue  # the sweep reports it
    return found


async def missing_agents(services: Services) -> dict[str, str]:
    """The entry agents of unfinished runs that the application lacks, each with one such run."""
    requests = [journal.state.request for journal in await _newest(services, UNFINISHED, SAMPLE)]
    return {each.agent: each.run for each in requests if each.agent not in services.catalogue.agents}


async def differences(services: Services) -> list[str]:
    """The agents and tools that are not as they were in the process that asked for the newest run."""
    ours, found = (await services.write_access()).catalogue, []
    for journal in await _newest(services, (), 1):
        theirs = await services.log.catalogue(journal.state.request.catalogue)
        for kind, mine, other in ("agent", ours.agents, theirs.agents), ("tool", ours.tools, theirs.tools):
            found += [f"{kind} {name}" for name in {**mine, **other} if mine.get(name) != other.get(name)]
    return found
