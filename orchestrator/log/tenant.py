"""One tenant's relation graph, kept as a stream of changes."""

from collections.abc import Callable

import anyio

from counterfoil import store as db
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.records import RELATIONS, RelationsChanged, revision_hash
from counterfoil.orchestrator.log.streams import BrokenLog, Streams
from counterfoil.relations import Graph
from counterfoil.relations.changes import Change, ModelSource


class Tenant:
    def __init__(self, streams: Streams, name: str) -> None:
        self.graph = Graph()
        self.configured: ModelSource | None = None
        """The source of the last model that came from an orchestrator's `relation_model`."""
        self._configurations: list[tuple[int, ModelSource | None]] = [(0, None)]
        self.looks = self._finished_look = 0
        """How many reads of the stream's head have begun, and the latest of them to have finished."""
        self._streams, self._stream = streams, RELATIONS + name
        self._head, self._trusted = db.EMPTY, True
        self._lock = anyio.Lock(fast_acquire=True)

    async def refresh(self, *, trusted: bool = True, after: int | None = None) -> int:
        """Catch up with every write that has returned, in any process. Gives the revision.

        `after` is `looks` as it stood at the moment that matters. A look that began later serves as well.
        """
        if after is not None and after < self._finished_look and self._trusted:
            return self._head.seq
        self.looks += 1
        look, known = self.looks, self._head
        if await self._streams.store.head(self._stream) != known or (trusted and not self._trusted):
            async with self._lock:
                await self._catch_up(trusted)
        if trusted:
            self._finished_look = max(self._finished_look, look)
        return self._head.seq

    async def _catch_up(self, trusted: bool) -> None:
        events, head = await self._streams.read(self._stream, self._head, trusted=trusted)
        changes = [event for event in events if isinstance(event, RelationsChanged)]
        if len(changes) != len(events):
            raise BrokenLog(
                self._stream, self._head.seq + 1, "from here on it holds more than relation changes"
            )
        for event in changes:
            self._apply(event)
        self._head, self._trusted = head, trusted or (self._trusted and not events)

    async def change(
        self, plan: Callable[[Graph], Change | None], now: float, *, configured: bool = False
    ) -> int:
        """Validate against the newest graph, append, and only then apply. Gives the new revision."""
        await self.refresh()
        async with self._lock:
            while (change := plan(self.graph)) is not None:
                event = RelationsChanged(change=change, configured=configured)
                try:
                    if self._trusted:
                        append = db.Append(self._stream, self._head, [db.Entry(encode(event))], now)
                        self._head = await self._streams.append(append)
                        self._apply(event)
                        break
                except db.Conflict:
                    pass
                await self._catch_up(trusted=True)
            return self._head.seq

    def _apply(self, event: RelationsChanged) -> None:
        self.graph.apply(event.change)
        if event.configured:
            self.configured = event.change.model
            self._configurations.append((self.graph.revision, self.configured))

    def hash_at(self, revision: int) -> str:
        """What an input records of the stream's hash, for the revision that `refresh` has just given."""
        assert revision == self._head.seq
        return revision_hash(self._head)

    def configured_at(self, revision: int) -> ModelSource | None:
        return next((model for since, model in reversed(self._configurations) if since <= revision), None)
