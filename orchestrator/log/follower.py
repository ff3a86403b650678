"""A graph in memory that follows a tenant's stream, and leaves memory when nobody has used it for a while."""

import asyncio
import contextvars
import weakref

import anyio

from counterfoil import store as db
from counterfoil.orchestrator.core.facts import Passed
from counterfoil.orchestrator.log import snapshots
from counterfoil.orchestrator.log.folding import Folded, Folder
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.records import RELATIONS, SnapshotTaken
from counterfoil.orchestrator.log.streams import BrokenLog, Streams, notices
from counterfoil.relations.packed import PackedGraph
from counterfoil.relations.snapshot import Snapshot

IDLE_SECONDS = 300.0


class Follower:
    """One that `keeps_past` holds every revision, and so never starts from a snapshot."""

    def __init__(self, streams: Streams, tenant: str, turns: asyncio.Lock, *, keeps_past: bool) -> None:
        self._streams, self._tenant, self._turns = streams, tenant, turns
        self.stream = RELATIONS + tenant
        self._keeps_past = keeps_past
        self._folded: Folded | None = None
        self._trusted = False
        self._seen = db.EMPTY  # the newest head that was read; it outlasts the graph
        self._used_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self.lock = anyio.Lock(fast_acquire=True)
        """Held while the graph is moved on."""
        self.snapshot: SnapshotTaken | None = None
        """The last that is known to be stored."""
        self.snapshot_is_faulty = False
        self.passed: Passed = set()
        """Of the newest revision."""
        self.newly_opened = False
        """Until its owner has seen whether a snapshot is due."""

    @property
    def folded(self) -> Folded:
        """For use straight after `refresh`, or under the lock."""
        return self._folded or Folded(PackedGraph(keeps_past=self._keeps_past))

    @property
    def revision(self) -> int:
        return self.folded.head.seq

    def at(self, revision: int | None = None) -> Snapshot:
        return self.folded.graph.at(revision)

    def is_open(self, *, trusted: bool) -> bool:
        """Whether there is a graph, however far behind. Asking counts as using it."""
        self._used_at = asyncio.get_running_loop().time()
        return self._folded is not None and (self._trusted or not trusted)

    async def refresh(self, *, trusted: bool) -> None:
        """Catch up with every write that has returned, in any process."""
        known = self._seen
        if not self.is_open(trusted=trusted) or await self._streams.store.head(self.stream) != known:
            # It outlives a caller that gives up, or callers with a timeout could never open a large graph.
            task = asyncio.create_task(self._lock_and_catch_up(trusted))
            self._tasks.add(task)
            task.add_done_callback(self._forget)
            await asyncio.shield(task)

    async def _lock_and_catch_up(self, trusted: bool) -> None:
        async with self.lock:
            await self.catch_up(trusted=trusted)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # if its caller has gone, the next one will meet the same error

    async def catch_up(self, *, trusted: bool) -> None:
        """Under the lock."""
        trusted = trusted or await self._streams.keys_at_hand() is not None
        pacer = Pacer(self._turns)
        if self.is_open(trusted=trusted):
            start = self.folded
        else:
            await self._refuse_if_put_back()
            start = await self._starting_point(pacer, trusted)
        folder = Folder(self.stream, start, pacer)
        try:
            page = await folder.read(self._streams.store)
            await self._streams.check_seal(self.stream, page, folder.head, trusted=trusted)
        except BrokenLog:
            await self._refuse_if_put_back()
            raise
        self.move_to(start if folder.head == start.head else await folder.result())
        self._trusted = trusted

    def move_to(self, folded: Folded) -> None:
        """Under the lock."""
        self._used_at = asyncio.get_running_loop().time()
        if self._folded is None:
            self.newly_opened = True
            self._leave_when_idle()
        if folded is not self._folded:
            self.passed = set()
        self._folded, self._seen = folded, folded.head

    async def _starting_point(self, pacer: Pacer, trusted: bool) -> Folded:
        self.snapshot, self.snapshot_is_faulty = None, False
        if not self._keeps_past:
            try:
                if loaded := await snapshots.load(self._streams, self._tenant, pacer, trusted=trusted):
                    self.snapshot, folded = loaded
                    return folded
            except BrokenLog as error:
                self.snapshot_is_faulty = True
                notices.warning(
                    "%s The snapshot is passed over, and the tenant's next write replaces it.", error
                )
        return Folded(PackedGraph(keeps_past=self._keeps_past))

    async def _refuse_if_put_back(self) -> None:
        seen = self._seen
        if seen != db.EMPTY and await self._streams.store.hash_at(self.stream, seen.seq) != seen.hash:
            problem = (
                "it is not the event that this process read, so the stream was put back or rewritten. "
                "Run `counterfoil verify`. If a backup was restored on purpose, restart this process"
            )
            raise BrokenLog(self.stream, seen.seq, problem)

    def _leave_when_idle(self) -> None:
        follower = weakref.ref(self)  # the timer must not keep a closed log's graphs

        def look() -> None:
            if (this := follower()) is None:
                return
            if this.lock.locked() or loop.time() < this._used_at + IDLE_SECONDS:
                loop.call_later(IDLE_SECONDS / 4, look)
            else:
                this._folded, this.passed = None, set()

        loop = asyncio.get_running_loop()
        loop.call_later(IDLE_SECONDS, look, context=contextvars.Context())
