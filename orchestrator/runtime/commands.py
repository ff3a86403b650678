"""Revoking and cancelling: what any process with the signing key can do to a run."""

from collections.abc import Awaitable, Callable, Sequence

from counterfoil import store as db
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log

MAX_REASON_CHARACTERS = 10_000


async def append(journal: Journal, make: Callable[[State], Awaitable[ev.Input | None]]) -> Sequence[ev.Event]:
    """Append what `make` makes of the newest state, and give the decisions."""
    redact = (await journal.log.streams.keys()).redact
    while (draft := await make(journal.state)) is not None:
        await journal.read_quotas([draft])
        revision = await journal.tenant.refresh()
        decisions = journal.feed(storable(draft, redact), journal.now(), revision)
        try:
            await journal.commit()
        except db.Conflict:
            await journal.catch_up()
        else:
            return decisions
    return ()


def checked_reason(reason: str) -> str:
    if not isinstance(reason, str) or len(reason) > MAX_REASON_CHARACTERS:
        raise BadRequest(f"A reason is text of at most {MAX_REASON_CHARACTERS} characters.")
    return reason


def checked_user(user: Principal, argument: str = "by") -> Principal:
    if not isinstance(user, Principal):
        raise BadRequest(
            f'{argument}= takes a Principal, such as Principal("user:ann", permissions={{...}}).'
        )
    return user


def id_of(by: Principal | None) -> str | None:
    return None if by is None else checked_user(by).id


async def cancel(
    log: Log, run_id: str, by: str | None, reason: str, only_if: Callable[[State], bool] = lambda _: True
) -> Journal:
    async def make(state: State) -> ev.Input | None:
        return (
            None
            if state.ending or not only_if(state)
            else ev.RunCancelled(by=by, reason=checked_reason(reason))
        )

    journal = await Journal.load(log, run_id)
    await append(journal, make)
    return journal


async def revoke(log: Log, run_id: str, grant_id: str | None, by: str | None, reason: str) -> Journal:
    grant = ROOT if grant_id is None else grant_id

    async def make(state: State) -> ev.Input | None:
        agent = state.agents.get(grant)
        if agent is None and grant != ROOT:
            raise NotFound(f"Run {run_id} has no grant {grant}. It has: {', '.join(state.agents) or ROOT}.")
        if state.ending or (agent and agent.ending):
            return None
        return ev.GrantRevoked(grant=grant, by=by, reason=checked_reason(reason))

    journal = await Journal.load(log, run_id)
    await append(journal, make)
    return journal
