"""A tenant's graph at one revision, stored so that opening it needn't fold its whole history.

A snapshot is a cache. It is a sealed stream of its own, which is replaced whole, and it names the hash that
the relation stream had. One that fails a check is passed over, and the relation stream is folded instead.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from counterfoil import store as db
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log.codec import decode, encode
from counterfoil.orchestrator.log.folding import Folded, Folder, check_large_chain, in_thread_if_over_a_page
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.records import RELATIONS, SNAPSHOTS, SnapshotLines, SnapshotTaken
from counterfoil.orchestrator.log.streams import BrokenLog, Streams
from counterfoil.relations.lines import SortedLines, nodes_of
from counterfoil.relations.packed import PackedGraph

PART_CHARACTERS = 2**18
LEAST_WEIGHT = 2**14
WEIGHT_PER_CHARACTER = 1 / 64


def is_due(last: SnapshotTaken | None, folded: Folded) -> bool:
    """Whether the changes since the last snapshot name about a thirtieth as many tuples as it holds.

    So opening costs little more than loading a snapshot, and each written tuple pays a fixed share of them.
    """
    if last is None:
        return folded.weight >= LEAST_WEIGHT
    return folded.weight - last.weight >= max(LEAST_WEIGHT, last.characters * WEIGHT_PER_CHARACTER)


def description(folded: Folded, characters: int) -> SnapshotTaken:
    head = folded.head
    return SnapshotTaken(revision=head.seq, hash=head.hash.hex(), weight=folded.weight, characters=characters)


async def load(
    streams: Streams, tenant: str, pacer: Pacer, *, trusted: bool
) -> tuple[SnapshotTaken, Folded] | None:
    """None if there is no snapshot, and `BrokenLog` if it can't be used."""
    stream = SNAPSHOTS + tenant
    page = await streams.store.read(stream)
    if page.head == db.EMPTY and not page.records:
        return None
    head = await check_large_chain(stream, page.records, db.EMPTY, pacer)
    await streams.check_seal(stream, page, head, trusted=trusted)
    taken = await _opening(streams.store, tenant, page.records)
    try:
        nodes = [node async for text in _texts(page.records, pacer) for node in nodes_of(text)]
    except ValueError as error:
        raise BrokenLog(stream, head.seq, "its lines are malformed") from error
    graph = PackedGraph(SortedLines(nodes), taken.revision)
    return taken, Folded(graph, db.Head(taken.revision, bytes.fromhex(taken.hash)), taken.weight)


async def save(
    streams: Streams, tenant: str, folded: Folded, now: float, pacer: Pacer, *, force: bool
) -> SnapshotTaken:
    """Gives the snapshot that now stands. Without `force`, that may be a recent one by another process."""
    stream = SNAPSHOTS + tenant
    stored = await streams.store.read(stream, limit=1)
    if stored.records and not force:
        with suppress(LogError):
            other = decode(stored.records[0].body)
            if isinstance(other, SnapshotTaken) and not is_due(other, folded):
                return other
    parts, characters = [], 0
    for text in folded.graph.lines.texts(PART_CHARACTERS):
        packed = b64encode(zlib.compress(text.encode(), level=1)).decode()
        parts.append(db.Entry(encode(SnapshotLines(lines=packed))))
        characters += len(text)
        await pacer.pause()
    taken = description(folded, characters)
    append = db.Append(stream, stored.head, [db.Entry(encode(taken)), *parts], now)
    seal = partial(streams.seal, append, await streams.signer(now), db.EMPTY)
    sealed, _ = await in_thread_if_over_a_page(sum(len(part.body) for part in parts), seal)
    with suppress(db.Conflict):  # another process has just saved one
        await streams.store.replace(sealed)
    return taken


async def check(store: db.Store, tenant: str, records: Sequence[db.Record], pacer: Pacer) -> None:
    """Raises `BrokenLog` unless these records hold just what the relation stream leads to."""
    taken = await _opening(store, tenant, records)
    folder = Folder(RELATIONS + tenant, Folded(PackedGraph()), pacer)
    try:
        await folder.read(store, until=taken.revision)
        folded = await folder.result()
    except BrokenLog:
        return  # the relation stream has a finding of its own
    stored, derived = sha256(), sha256()
    async for text in _texts(records, pacer):
        stored.update(text.encode())
    for text in folded.graph.lines.texts(PART_CHARACTERS):
        derived.update(text.encode())
        await pacer.pause()
    if stored.digest() != derived.digest() and folded.head.seq == taken.revision:
        problem = f"it doesn't hold what {RELATIONS}{tenant} leads to at revision {taken.revision}"
        raise BrokenLog(SNAPSHOTS + tenant, len(records), problem)


async def _opening(store: db.Store, tenant: str, records: Sequence[db.Record]) -> SnapshotTaken:
    """The first event, which must name a place that the relation stream has been through."""
    stream, relations = SNAPSHOTS + tenant, RELATIONS + tenant
    try:
        taken = decode(records[0].body)
    except LogError as error:
        raise BrokenLog(stream, 1, str(error)) from error
    if not isinstance(taken, SnapshotTaken):
        raise BrokenLog(stream, 1, "it is not a snapshot")
    found = await store.hash_at(relations, taken.revision)
    if not isinstance(found, bytes) or found.hex() != taken.hash:
        problem = f"it is of a revision {taken.revision} that {relations} doesn't have, as after a rollback"
        raise BrokenLog(stream, 1, problem)
    return taken


async def _texts(records: Sequence[db.Record], pacer: Pacer) -> AsyncIterator[str]:
    for record in records[1:]:
        await pacer.pause()
        try:
            part = decode(record.body)
            if not isinstance(part, SnapshotLines):
                raise LogError("it is not part of a snapshot")
            text = zlib.decompress(b64decode(part.lines)).decode()
        except (LogError, ValueError, zlib.error) as error:
            raise BrokenLog(record.stream, record.seq, f"it can't be unpacked: {error}") from error
        yield text
