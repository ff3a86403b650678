"""One tenant's relation graph, kept as a stream of changes."""

import asyncio
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from counterfoil import store as db
from counterfoil.credentials import CredentialsError
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log import snapshots
from counterfoil.orchestrator.log.folding import Folder, configured_at, in_thread_if_over_a_page
from counterfoil.orchestrator.log.follower import Follower
from counterfoil.orchestrator.log.large_changes import Assembly
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.records import RelationsChanged, revision_hash
from counterfoil.orchestrator.log.streams import BrokenLog, Streams, notices
from counterfoil.relations.changes import Change
from counterfoil.relations.packed import PackedGraph
from counterfoil.relations.sources import ModelSource


class Tenant:
    """`graph.at`, `configured` and `hash_at` are for use after `refresh`, with no `await` between."""

    def __init__(self, streams: Streams, name: str, now: Callable[[], float], turns: asyncio.Lock) -> None:
        self._streams, self._name, self._now, self._turns = streams, name, now, turns
        self.graph = Follower(streams, name, turns, keeps_past=False)
        """The newest revision alone. The others are in `past`."""
        self._finished_read = 0
        """The latest read of the stream's head to have finished, as `Streams.head_reads` numbers them."""

    @property
    def configured(self) -> ModelSource | None:
        """The last model that came from an orchestrator's `relation_model`."""
        return configured_at(self.graph.folded.graph, self.graph.revision)

    def hash_at(self, revision: int) -> str:
        """What an input records of the stream's hash."""
        head = self.graph.folded.head
        assert revision == head.seq
        return revision_hash(head)

    def pacer(self) -> Pacer:
        return Pacer(self._turns)

    async def open(self) -> None:
        """Have the graph in memory, so that what follows needn't wait for it under a time limit."""
        if not self.graph.is_open(trusted=True):
            await self.refresh()

    async def refresh(self, *, trusted: bool = True, after: int | None = None) -> int:
        """Catch up with every write that has returned, in any process. Gives the revision.

        `after` is `Streams.head_reads` as it stood at the moment that matters.
        """
        if after is not None and after < self._finished_read and self.graph.is_open(trusted=True):
            return self.graph.revision
        this_read = self._streams.count_head_read()
        await self.graph.refresh(trusted=trusted)
        if trusted:
            self._finished_read = max(self._finished_read, this_read)
            # A faulty snapshot is left until the next write, so that `verify` can still report it.
            if self.graph.newly_opened and not self.graph.snapshot_is_faulty:
                await self._save_snapshot_if_due()
        return self.graph.revision

    async def past(self, *, trusted: bool = True) -> PackedGraph:
        """Every revision so far, from the stream alone. Its cost follows the whole history."""
        await self._past.refresh(trusted=trusted)
        return self._past.folded.graph

    @cached_property
    def _past(self) -> Follower:
        return Follower(self._streams, self._name, self._turns, keeps_past=True)

    async def change(
        self, plan: Callable[[PackedGraph], Change | None], now: float, *, configured: bool = False
    ) -> int:
        """Validate against the newest graph, append, and only then apply. Gives the new revision."""

        def one_piece(graph: PackedGraph) -> list[Change]:
            change = plan(graph)
            return [] if change is None else [change]

        return await self.change_in_pieces(one_piece, now, configured=configured)

    async def change_in_pieces(
        self, plan: Callable[[PackedGraph], Iterable[Change]], now: float, *, configured: bool = False
    ) -> int:
        """As `change`. The pieces make one revision, and those after the first may hold only tuples."""
        await self.refresh()
        async with self.graph.lock:
            while True:
                body = await self._planned(plan, configured)
                if body is None:
                    return self.graph.revision
                try:
                    revision = await self._append(body, now)
                    break
                except db.Conflict:
                    await self._catch_up_after_conflict()
        await self._save_snapshot_if_due()
        return revision

    async def _catch_up_after_conflict(self) -> None:
        before = self.graph.revision
        await self.graph.catch_up(trusted=True)
        if self.graph.revision == before:
            problem = "the stream's row has another hash than its last event"
            raise BrokenLog(self.graph.stream, before, problem)

    async def _planned(
        self, plan: Callable[[PackedGraph], Iterable[Change]], configured: bool
    ) -> bytes | None:
        pieces, pacer = iter(plan(self.graph.folded.graph)), self.pacer()
        if (first := next(pieces, None)) is None:
            return None
        assembly = Assembly(RelationsChanged(change=first, configured=configured))
        for piece in pieces:
            assembly.add(piece)
            await pacer.pause()
        return await in_thread_if_over_a_page(assembly.size, assembly.body)

    async def _append(self, body: bytes, now: float) -> int:
        before, stream = self.graph.folded, self.graph.stream
        append = db.Append(stream, before.head, [db.Entry(body)], now)
        seal = partial(self._streams.seal, append, await self._streams.signer(now))
        sealed, head = await in_thread_if_over_a_page(len(body), seal)
        await self._streams.store.append(sealed)
        folder = Folder(stream, before, self.pacer())
        await folder.add(body, head)
        self.graph.move_to(await folder.result())
        return head.seq

    async def _save_snapshot_if_due(self) -> None:
        newest = self.graph
        newest.newly_opened = False
        folded, last, faulty = newest.folded, newest.snapshot, newest.snapshot_is_faulty
        if self._streams.store.read_only or not (faulty or snapshots.is_due(last, folded)):
            return
        # Count it as saved already, so that neither a caller meanwhile nor a failure leads to a second try.
        newest.snapshot = snapshots.description(folded, last.characters if last else 0)
        newest.snapshot_is_faulty = False
        try:
            newest.snapshot = await snapshots.save(
                self._streams, self._name, folded, self._now(), self.pacer(), force=faulty
            )
        except (db.StoreError, LogError, CredentialsError) as error:
            notices.warning(
                "Tenant %r will be slower to open: its snapshot wasn't saved. %s", self._name, error
            )
