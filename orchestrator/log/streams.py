"""Reading and writing streams of events. Every append is sealed: the stream's new head is signed."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import overload

import anyio

from counterfoil import store as db
from counterfoil.credentials import BadSignature, Keys, KeysError, UnknownKey
from counterfoil.credentials.keys import group_signer
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.events import Event
from counterfoil.orchestrator.log.codec import decode, encode
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import KEYS, KeyPublished
from counterfoil.store.changes import size_of
from counterfoil.store.records import Sealer, next_hash
from counterfoil.store.store import MAX_BYTES_HASHED_ON_LOOP

notices = logging.getLogger("counterfoil.reading")
"""What a reader could not check, or had to pass over."""


class BrokenLog(LogError):
    """A stream is not as it was written. `seq` is the first event known to be affected."""

    def __init__(self, stream: str, seq: int, problem: str) -> None:
        super().__init__(f"{stream}, event {seq}: {problem}.")
        self.stream, self.seq, self.problem = stream, seq, problem


def sealed_text(store_id: str, stream: str, head: db.Head) -> bytes:
    return f"{store_id}\n{stream}\n{head.seq}\n{head.hash.hex()}".encode()


def _with_seal(append: db.Append, seal: bytes | Sealer) -> db.Append:
    stream, after, entries, at, _, state, labels = append
    return db.Append(stream, after, entries, at, seal, state, labels)


def _head_after(append: db.Append, start: db.Head) -> db.Head:
    """As `chain` gives it, with no `Head` made for each entry on the way."""
    hash = start.hash
    for entry in append.entries:
        hash = next_hash(hash, entry.body)
    return db.Head(start.seq + len(append.entries), hash)


async def check_chain(stream: str, records: Sequence[db.Record], head: db.Head) -> db.Head:
    async for record in paced(records):
        if record.seq != head.seq + 1:
            raise BrokenLog(stream, head.seq + 1, "it is missing")
        head = db.chain(head, record.body)
        if head.hash != record.hash:
            raise BrokenLog(stream, record.seq, "it was edited or moved: its hash doesn't match")
    return head


def check_seal(keys: Keys | None, store_id: str, stream: str, page: db.Page, head: db.Head) -> None:
    """`head` is where the stream's records really end."""
    if head.seq < page.head.seq:
        raise BrokenLog(stream, head.seq + 1, f"it is missing: the stream had {page.head.seq} events")
    if head.seq > page.head.seq:
        raise BrokenLog(stream, page.head.seq + 1, "it was added without the signing key")
    if head == db.EMPTY and page.seal is None:
        return
    if keys is None:
        raise BrokenLog(stream, head.seq, "the log publishes no key to check its seal with")
    try:
        keys.verify(sealed_text(store_id, stream, head), page.seal or b"")
    except UnknownKey:
        problem = "its seal was made by a key that is not trusted here: give the keys that wrote this log"
        raise BrokenLog(stream, head.seq, problem) from None
    except BadSignature:
        problem = "the seal doesn't match: events up to here were rewritten, or later ones cut"
        raise BrokenLog(stream, head.seq, problem) from None


class StoredEvents(Sequence[Event]):
    """A whole stream's events, each decoded when it is asked for.

    Only the first thousand are then kept. Held as objects, all those of a long run would make every full
    garbage collection stall the event loop.
    """

    MOST_KEPT = 1_000

    def __init__(self, stream: str, records: Iterable[db.Record]) -> None:
        self._stream, self.bodies = stream, tuple(record.body for record in records)
        self._kept: dict[int, Event] = {}

    def __len__(self) -> int:
        return len(self.bodies)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        position = range(len(self.bodies))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        if (event := self._kept.get(position)) is None:
            event = _decode(self._stream, position + 1, self.bodies[position])
            if position < self.MOST_KEPT:
                self._kept[position] = event
        return event


def _decode(stream: str, seq: int, body: bytes) -> Event:
    try:
        return decode(body)
    except LogError as error:
        raise BrokenLog(stream, seq, str(error)) from error


async def decode_all(records: Sequence[db.Record]) -> list[Event]:
    return [_decode(record.stream, record.seq, record.body) async for record in paced(records)]


async def publications(store: db.Store) -> list[KeyPublished]:
    """What the log says of its own keys. Whoever can edit the log can add to them."""
    found = []
    for record in (await store.read(KEYS)).records:
        with suppress(LogError, KeysError):  # verifying the stream names the damage
            if isinstance(event := decode(record.body), KeyPublished):
                Keys.from_jwks({"keys": [event.jwk]})
                found.append(event)
    return found


async def published_keys(store: db.Store) -> Keys | None:
    found = [event.jwk for event in reversed(await publications(store))]
    return Keys.from_jwks({"keys": found}) if found else None


class Streams:
    """A store, with the keys that seal and check its streams."""

    def __init__(self, store: db.Store, keys: Keys | Path | None, *, create_keys: bool) -> None:
        self.store = store
        self._source = keys or (store.path and store.path.with_name(store.path.name + ".keys"))
        self._create = create_keys
        self._keys: Keys | None = None
        self._published: set[str] = set()
        self._sealers: dict[str, Sealer] = {}
        self.head_reads = 0
        """How many reads of a graph's or an account's head have begun.

        Whoever must see every write up to some moment notes this then, and can share any later read.
        """
        self._keys_from_log: Keys | None = None
        self._lock = anyio.Lock()

    @property
    def key_file(self) -> Path | None:
        return self._source if isinstance(self._source, Path) else None

    def count_head_read(self) -> int:
        """As one begins. Gives its number."""
        self.head_reads += 1
        return self.head_reads

    async def keys_at_hand(self) -> Keys | None:
        """The keys if they can be read. Unlike `keys`, this never makes any."""
        with suppress(KeysError, OSError):
            if self._keys or isinstance(self._source, Keys) or (self._source and self._source.exists()):
                return await self.keys()
        return None

    async def keys(self) -> Keys:
        if self._keys is None:
            async with self._lock:
                self._keys = self._keys or await self._load_keys()
        return self._keys

    async def _load_keys(self) -> Keys:
        if isinstance(self._source, Keys):
            return self._source
        if self._source is None:
            if self.store.location != ":memory:":
                raise LogError(
                    f"{self.store.location} has no file to keep a signing key beside. "
                    "Give keys= (on the command line, --keys), the same in every process."
                )
            return Keys.generate()
        used = await self.store.head(KEYS) != db.EMPTY
        if (used or not self._create) and not self._source.exists():
            raise LogError(
                f"The signing key is not at {self._source}, so nothing can be written. Restore it, or name "
                "its place with keys= or --keys. If it is lost for good, see `counterfoil keys --help`."
            )
        return await anyio.to_thread.run_sync(Keys.load, self._source, self._create)

    async def signer(self, now: float) -> Keys:
        """The keys, once the log holds the signing key's public half. They must have written this log."""
        keys = await self.keys()
        while (kid := keys.kid) not in self._published:
            events, head = await self.read(KEYS, trusted=True)
            self._published = {event.jwk["kid"] for event in events if isinstance(event, KeyPublished)}
            if kid not in self._published:
                jwk = next(key for key in keys.jwks()["keys"] if key["kid"] == kid)
                append = db.Append(KEYS, head, [db.Entry(encode(KeyPublished(at=now, jwk=jwk)))], now)
                try:
                    await self.store.append(self.seal(append, keys)[0])
                except db.Conflict:
                    continue
        return keys

    def seal(self, append: db.Append, keys: Keys, start: db.Head | None = None) -> tuple[db.Append, db.Head]:
        head = _head_after(append, start or append.after)
        return _with_seal(append, keys.sign(sealed_text(self.store.id, append.stream, head))), head

    async def append(self, *appends: db.Append) -> db.Head:
        """All or nothing. Returns the new head of the first stream."""
        keys, first = await self.signer(appends[0].at), appends[0]
        is_small = size_of(appends) <= MAX_BYTES_HASHED_ON_LOOP
        # Where a run comes to rest it gets a seal of its own, which is short and which every release reads.
        if is_small and first.state in ("running", "open"):
            sealer = self._group_sealer(keys)
            await self.store.append(*[_with_seal(append, sealer) for append in appends])
            return _head_after(first, first.after)

        def seal_all() -> list[tuple[db.Append, db.Head]]:
            return [self.seal(append, keys) for append in appends]

        sealed = seal_all() if is_small else await anyio.to_thread.run_sync(seal_all)
        await self.store.append(*(append for append, _ in sealed))
        return sealed[0][1]

    def _group_sealer(self, keys: Keys) -> Sealer:
        """The same function for as long as the key stays, so that a commit's appends share signatures."""
        if keys.kid not in self._sealers:
            sign_all, store_id = group_signer(keys), self.store.id
            self._sealers = {
                keys.kid: lambda heads: sign_all([sealed_text(store_id, *each) for each in heads])
            }
        return self._sealers[keys.kid]

    async def read(
        self, stream: str, after: db.Head = db.EMPTY, *, trusted: bool
    ) -> tuple[list[Event], db.Head]:
        """The chain and the seal are always checked."""
        records, head = await self._read_records(stream, after, trusted=trusted)
        return await decode_all(records), head

    async def read_long(self, stream: str, *, trusted: bool) -> tuple[StoredEvents, db.Head]:
        """Like `read`, but an event that is not valid raises only when it is reached."""
        records, head = await self._read_records(stream, db.EMPTY, trusted=trusted)
        return StoredEvents(stream, records), head

    async def _read_records(
        self, stream: str, after: db.Head, *, trusted: bool
    ) -> tuple[list[db.Record], db.Head]:
        page = await self.store.read(stream, after.seq)
        head = await check_chain(stream, page.records, after)
        await self.check_seal(stream, page, head, trusted=trusted)
        return page.records, head

    async def check_seal(self, stream: str, page: db.Page, head: db.Head, *, trusted: bool) -> None:
        """`trusted` is for what will be acted on, and insists on keys from outside the log.

        Without it, the log's own keys serve when no others are at hand.
        """
        if keys := await (self.keys() if trusted else self.keys_at_hand()):
            check_seal(keys, self.store.id, stream, page, head)
            return
        try:
            check_seal(self._keys_from_log, self.store.id, stream, page, head)
        except BrokenLog:  # the keys have not been read yet, or one may have been added since
            keys = await published_keys(self.store)
            if keys and not self._keys_from_log:
                notices.warning(
                    "No key file can be read%s, so seals are checked with the log's own keys, which "
                    "whoever can edit the log can add to. Name the file with keys= or --keys.",
                    f" at {self.key_file}" if self.key_file else "",
                )
            self._keys_from_log = keys
            check_seal(keys, self.store.id, stream, page, head)

    async def last(self, stream: str) -> tuple[Event | None, db.Head]:
        """A stream's newest event, trusted, at a cost that doesn't grow with the stream."""
        newest = await self.store.head(stream)
        events, head = await self.read_from(stream, newest.seq, trusted=True)
        return (events[-1] if events else None), head

    async def read_from(self, stream: str, seq: int, *, trusted: bool) -> tuple[list[Event], db.Head]:
        """The events from position `seq` on. The seal vouches for them without those before."""
        after = db.EMPTY
        if seq > 1:
            for record in (await self.store.read(stream, seq - 2, limit=1)).records:
                after = db.Head(record.seq, record.hash)
        events, head = await self.read(stream, after, trusted=trusted)
        if head != db.EMPTY and not events:
            raise BrokenLog(stream, head.seq, "the event before it is missing")
        return events, head

    async def read_back(self, stream: str, end: db.Head, count: int) -> tuple[list[Event], db.Head]:
        """Up to `count` events that lead to `end`, which the caller trusts, and the head before them."""
        start = db.EMPTY
        if end.seq > count:
            found = await self.store.hash_at(stream, end.seq - count)
            start = db.Head(end.seq - count, found if isinstance(found, bytes) else b"")
        records = (await self.store.read(stream, start.seq, limit=end.seq - start.seq)).records
        if await check_chain(stream, records, start) != end:
            raise BrokenLog(stream, end.seq, "the events up to here don't lead to those after them")
        return await decode_all(records), start
