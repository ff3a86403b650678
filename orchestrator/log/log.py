"""The log as a whole: its streams, and the catalogues and graphs that decisions read."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from counterfoil import store as db
from counterfoil.credentials import Keys
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.events import Event
from counterfoil.orchestrator.log.accounts import Accounts
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.records import CATALOGUES
from counterfoil.orchestrator.log.streams import BrokenLog, Streams
from counterfoil.orchestrator.log.tenant import Tenant

Clock = Callable[[], datetime | float]


def catalogue_digest(body: bytes) -> str:
    return db.chain(db.EMPTY, body).hash.hex()[:32]


class Log:
    def __init__(
        self,
        store: db.Store,
        keys: Keys | Path | None = None,
        clock: Clock = time.time,
        *,
        create_keys: bool = False,
    ) -> None:
        self.store = store
        self.streams = Streams(store, keys, create_keys=create_keys)
        self.accounts = Accounts(self.streams)
        self.catalogues: dict[str, Catalogue] = {}
        self.on_commit: Callable[[State, Sequence[Event], float], None] | None = None
        """Told of the events that this process has added to a run, and of the seconds that it took."""
        self._clock = clock
        self._tenants: dict[str, Tenant] = {}
        self._turns = asyncio.Lock()  # so that many tenants that open at once stall the loop no more than one

    def now(self) -> float:
        now = self._clock()
        return round(now.timestamp() if isinstance(now, datetime) else float(now), 3)

    def tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            self._tenants[name] = Tenant(self.streams, name, self.now, self._turns)
        return self._tenants[name]

    async def catalogue(self, digest: str) -> Catalogue:
        if digest not in self.catalogues:
            events, head = await self.streams.read(CATALOGUES + digest, trusted=False)
            if head.hash.hex()[:32] != digest or not isinstance(events[0], Catalogue):
                raise BrokenLog(CATALOGUES + digest, 1, "it is missing or was rewritten")
            self.catalogues[digest] = events[0]
        return self.catalogues[digest]

    async def save(self, catalogue: Catalogue) -> str:
        """Store a catalogue unless it is there already, and give its digest."""
        body = encode(catalogue)
        digest = catalogue_digest(body)
        with suppress(db.Conflict):
            await self.streams.append(db.Append(CATALOGUES + digest, db.EMPTY, [db.Entry(body)], self.now()))
        await self.catalogue(digest)
        return digest
