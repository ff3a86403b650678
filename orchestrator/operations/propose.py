"""Least privilege from the log: the scopes and quotas that some runs would just have fitted in."""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import anyio

from counterfoil.credentials import Constraint, Grant, Scope
from counterfoil.credentials.constraints import NUMERIC, meet
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.errors import BadRequest, LogError, NotFound
from counterfoil.orchestrator.log.journal import Journal, checked_id
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.operations import search
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.code import Code
from counterfoil.orchestrator.operations.needs import Needs
from counterfoil.orchestrator.operations.peaks import Peaks
from counterfoil.orchestrator.operations.pins import is_named_like_secret
from counterfoil.orchestrator.operations.proposal import FreeArgument, Proposal, Unused
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.orchestrator.operations.retrial import Retrial
from counterfoil.orchestrator.operations.what_if import Flip, Sweep, WhatIf, naming_damage, what_if
from counterfoil.orchestrator.quota import Quota


async def propose(
    log: Log,
    code: Code | None,
    run_ids: Iterable[str] | None,
    query: search.Query,
    window: timedelta | None,
    most_others: int,
) -> Proposal:
    """With no code, the declarations of the first selected run stand for today's."""
    if window is not None and (not isinstance(window, timedelta) or window <= timedelta(0)):
        raise BadRequest(f"window is a span above zero, such as timedelta(days=1), not {window!r}.")
    if type(most_others) is not int or most_others < 0:
        raise BadRequest(f"others is a whole number from 0, not {most_others!r}.")
    selected = await _select(log, run_ids, query)
    catalogue = code.catalogue if code else await _first_catalogue(log, selected)
    today, needs = Changes(code, catalogue=catalogue), Needs(catalogue)
    peaks, learning = Peaks(needs, window), Sweep(log, _each(selected), today)

    def learn(recording: Recording) -> None:
        if recording.request.dry:  # its calls never happened, and are often those of an incident
            return
        retrial = Retrial(recording, today)
        with naming_damage(retrial):
            needs.add_run(retrial)
        peaks.add_run(retrial.walk.state)

    async for recording in learning:
        await anyio.to_thread.run_sync(learn, recording)
    if learning.damaged:
        first = next(iter(learning.damaged.values()))
        first.add_note("Select the runs without it.")
        raise first
    if not needs.entries:
        raise NotFound("None of the selected runs was let in by an agent that the application has.")
    scopes, free = await anyio.to_thread.run_sync(_scopes, needs)
    quotas = await anyio.to_thread.run_sync(list, peaks.quotas())
    proposed = Changes(code, catalogue=_adopting(catalogue, scopes, quotas))
    others = Sweep(log, _newest_others(log, selected, most_others), today)
    return Proposal(
        scopes=scopes,
        quotas=quotas,
        free=free,
        held_for_delegation={agent: sorted(needs.only_held[agent]) for agent in sorted(needs.only_held)},
        unused=_unused(needs),
        selected=await _flips(Sweep(log, _each(selected), today), proposed),
        others=await _flips(others, proposed),
        passed_over=learning.erased + learning.foreign,
        damaged=list(others.damaged),
    )


async def _select(log: Log, run_ids: Iterable[str] | None, query: search.Query) -> list[str]:
    if run_ids is None:
        selected = [run_id async for run_id in search.run_ids(log, query)]
    elif query != search.Query():
        raise BadRequest("Select runs by their ids or by filters, and not by both.")
    else:
        given = run_ids if isinstance(run_ids, Iterable) and not isinstance(run_ids, str) else [run_ids]
        selected = list(dict.fromkeys(map(checked_id, given)))
    if not selected:
        raise NotFound("No run is selected. `counterfoil runs` lists those that there are.")
    return selected


async def _first_catalogue(log: Log, run_ids: Sequence[str]) -> Catalogue:
    for run_id in run_ids:
        with search.passing_over_damage():
            return (await Journal.load(log, run_id, trusted=False)).catalogue
    raise NotFound("None of the selected runs can be read. `counterfoil runs` lists those that can.")


async def _each(run_ids: Iterable[str]) -> AsyncIterator[str]:
    for run_id in run_ids:
        yield run_id


async def _newest_others(log: Log, selected: Iterable[str], most: int) -> AsyncIterator[str]:
    excluded, found = set(selected), 0
    async for run_id in search.run_ids(log, search.Query()):
        if found == most:
            return
        if run_id not in excluded:
            found += 1
            yield run_id


def _scopes(needs: Needs) -> tuple[dict[str, Scope], list[FreeArgument]]:
    """Each replaces its agent's present scope, so it keeps whatever that one limits."""
    needs.finish()
    catalogue, scopes, free = needs.catalogue, {}, []
    for agent in (name for name in catalogue.agents if name in needs.called):
        present = catalogue.agents[agent].scope or Scope()
        tools = sorted({*needs.called[agent], *needs.only_held.get(agent, ())})
        grant = Grant.root("", agent, tools, 0).narrow(present, catalogue.known_kinds, 0, strict=False)
        arguments: dict[str, Constraint] = {}
        for tool, limits in grant.tools.items():
            arguments |= {f"{tool}.{name}": limit for name, limit in limits.items()}
            for name, values in needs.called[agent].get(tool, {}).items():
                pin = values.pin()
                if not isinstance(pin, str):
                    arguments[f"{tool}.{name}"] = meet(pin, limits.get(name, pin)) or limits[name]
                elif name not in limits:
                    free.append(FreeArgument(agent, tool, name, pin))
        totals = {
            name: total
            for name, total in present.totals.items()
            if any(catalogue.kinds[tool].get(name) in NUMERIC for tool in grant.tools)
        }
        narrowed = {"tools": list(grant.tools), "arguments": arguments, "totals": totals}
        scopes[agent] = Scope.model_validate(dict(present) | narrowed)
    return scopes, free


def _adopting(catalogue: Catalogue, scopes: dict[str, Scope], quotas: Sequence[Quota]) -> Catalogue:
    """Without the quotas per user, since no run has recorded what had been spent of those."""
    agents = {
        name: agent.model_copy(update={"scope": scopes.get(name, agent.scope)})
        for name, agent in catalogue.agents.items()
    }
    fields = {name: getattr(catalogue, name) for name in Catalogue.model_fields}
    all_quotas = (*catalogue.quotas, *(quota for quota in quotas if quota.per == "run"))
    return Catalogue(**fields | {"agents": agents, "quotas": all_quotas})


def _unused(needs: Needs) -> Unused:
    catalogue = needs.catalogue
    called = {tool for tools in needs.called.values() for tool in tools}
    permissions_of_tools = {name: tool.permission for name, tool in catalogue.tools.items()}
    permissions_of_agents = {name: agent.permission for name, agent in catalogue.agents.items()}
    asked = {*permissions_of_tools.values(), *permissions_of_agents.values()}
    used = {*map(permissions_of_tools.get, called), *map(permissions_of_agents.get, needs.called)}
    return Unused(
        tools=sorted(catalogue.tools.keys() - called),
        agents=sorted(catalogue.agents.keys() - needs.called.keys()),
        permissions=sorted(filter(None, asked - used)),
    )


async def _flips(runs: Sweep, proposed: Changes) -> WhatIf:
    """Only what the proposal itself would change. Today's code may already judge an old call otherwise."""
    result = WhatIf()

    def judge(recording: Recording) -> None:
        found = what_if(recording, proposed)
        if found.flips or found.unknown:
            anyway = what_if(recording, runs.changes)
            already = {(flip.seq, flip.after) for flip in (*anyway.flips, *anyway.unknown)}
            result.flips += [_masked(flip) for flip in found.flips if (flip.seq, flip.after) not in already]
            result.unknown += [
                _masked(flip) for flip in found.unknown if (flip.seq, flip.after) not in already
            ]
        result.runs += 1
        result.calls += found.calls

    async for recording in runs:
        try:
            await anyio.to_thread.run_sync(judge, recording)
        except LogError as error:
            runs.damaged[recording.run_id] = error
    return result


def _masked(flip: Flip) -> Flip:
    """A proposal is saved as a module, with its flips as comments."""
    return replace(flip, arguments=_without_secrets(dict(flip.arguments)))


def _without_secrets(value: Any, name: str = "") -> Any:
    if is_named_like_secret(name) and isinstance(value, str | list | dict):
        return "[redacted]"
    if isinstance(value, dict):
        return {key: _without_secrets(part, key) for key, part in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
