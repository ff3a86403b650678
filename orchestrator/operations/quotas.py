"""What is left of a user's quotas."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from counterfoil.credentials import Principal
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.quotas import left_of
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.quota import NOTHING, Quota
from counterfoil.orchestrator.runtime.commands import checked_user


@dataclass(frozen=True, slots=True, kw_only=True)
class QuotaLeft:
    quota: Quota
    calls: int | None
    """None where the quota sets no bound."""
    tokens: int | None
    totals: dict[str, Decimal]


async def quotas_left(
    log: Log, catalogue: Catalogue, user: Principal | None, at: datetime | None
) -> list[QuotaLeft]:
    """A quota per run is whole, as it would be for the user's next run."""
    if user is not None:
        checked_user(user, "user")
    if at is not None and not (isinstance(at, datetime) and at.tzinfo):
        raise BadRequest(f"at= takes a datetime with a time zone, not {at!r:.80}.")
    found = []
    for quota in catalogue.quotas:
        spent = NOTHING
        if quota.per != "run" and at and at.timestamp() < log.now():
            spent = await log.accounts.spent_at(quota, user, at.timestamp())
        elif quota.per != "run":
            account = log.accounts.of(quota, user)
            await account.refresh(trusted=not log.store.read_only)
            spent = account.spent(log.now())
        left = QuotaLeft(
            quota=quota,
            calls=None if quota.max_calls is None else max(0, quota.max_calls - spent.calls),
            tokens=None if quota.max_tokens is None else max(0, quota.max_tokens - spent.tokens),
            totals={name: left_of(quota, spent, name) for name in quota.totals},
        )
        found.append(left)
    return found
