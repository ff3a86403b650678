"""How much one user may ask of one process."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from counterfoil.credentials import Principal
from counterfoil.orchestrator.errors import CounterfoilError


class TooManyRequests(CounterfoilError):
    status = 429

    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = math.ceil(retry_seconds)


class Throttle:
    """A user may spend a minute's requests at once, and gets them back at an even rate."""

    def __init__(self, requests_per_minute: int, max_open_requests: int) -> None:
        self._per_minute, self._max_open = requests_per_minute, max_open_requests
        self._open: Counter[Hashable] = Counter()
        self._rested_at: OrderedDict[Hashable, float] = OrderedDict()
        """When each user has all their requests back. The one who asked last is at the end."""

    @contextmanager
    def admit(self, user: Principal | None) -> Iterator[None]:
        who = user and (user.tenant, user.id)
        if self._open[who] >= self._max_open:
            rule = f"A user may have {self._max_open} requests open at once (max_open_requests)."
            raise TooManyRequests(rule, 1)
        self._spend(who)
        self._open[who] += 1
        try:
            yield
        finally:
            self._open[who] -= 1
            if not self._open[who]:
                del self._open[who]

    def _spend(self, who: Hashable) -> None:
        now, seconds_each = time.monotonic(), 60 / self._per_minute
        while self._rested_at and next(iter(self._rested_at.values())) <= now:
            self._rested_at.popitem(last=False)
        owed_seconds = max(self._rested_at.get(who, now) - now, 0) + seconds_each
        if owed_seconds > 60:
            rule = f"A user may make {self._per_minute} requests a minute (requests_per_minute)."
            raise TooManyRequests(rule, owed_seconds - 60)
        self._rested_at[who] = now + owed_seconds
        self._rested_at.move_to_end(who)
