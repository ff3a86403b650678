"""Adding up model tokens from the runs' own events, so that a total never disagrees with its runs."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Literal, get_args

from counterfoil.agents.messages import Usage
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.operations.search import Query, passing_over_damage, run_streams

By = Literal["tenant", "user", "agent", "model"]
Group = dict[By, str | None]
PAGE = 1000


class GroupUsage(Usage):
    """The tokens of one group. A field that was not grouped by is None."""

    tenant: str | None = None
    user: str | None = None
    agent: str | None = None
    model: str | None = None


def grouping(by: str | Sequence[str]) -> list[By]:
    names = [by] if isinstance(by, str) else by
    if not isinstance(names, list | tuple) or not all(name in get_args(By) for name in names):
        raise BadRequest(f"Usage is grouped by any of {', '.join(get_args(By))}, not by {by!r}.")
    # Two tenants may each have a user of one name.
    return [name for name in get_args(By) if name in names or (name == "tenant" and "user" in names)]


async def usage(log: Log, by: By | Sequence[By], query: Query) -> list[GroupUsage]:
    """Tokens count when they were spent, so a run that began before `since` may have some."""
    names, (since, until) = grouping(by), query.span
    totals: defaultdict[tuple[str | None, ...], Usage] = defaultdict(Usage)
    async for info in run_streams(log, replace(query, since=None), page=PAGE):
        if since is not None and info.updated_at < since:
            continue
        with passing_over_damage():
            async for at, group, spent in _spending(log, info.name.removeprefix(RUNS)):
                if (since is None or at >= since) and (until is None or at < until):
                    totals[tuple(group[name] for name in names)] += spent
    rows = [GroupUsage(**dict(zip(names, key, strict=True)), **dict(spent)) for key, spent in totals.items()]
    return sorted(rows, key=lambda row: row.total_tokens, reverse=True)


async def _spending(log: Log, run_id: str) -> AsyncIterator[tuple[float, Group, Usage]]:
    events, _ = await log.streams.read_long(RUNS + run_id, trusted=False)
    walk = Walk(Recording(run_id, events))
    state, user = walk.state, walk.state.request.user
    async for event in paced(walk):
        if isinstance(event, ev.ModelReplied):
            spent, model = event.reply.usage, event.reply.model
        elif isinstance(event, ev.ModelFailed) and event.usage:
            spent, model = event.usage, None
        else:
            continue
        if spent.total_tokens:
            agent = state.agents[event.grant].name
            user_id = user.id if user else None
            yield event.at, {"tenant": state.tenant, "user": user_id, "agent": agent, "model": model}, spent
