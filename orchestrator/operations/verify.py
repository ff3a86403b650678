"""Checking a log with public keys alone: chains, seals, the index, and what streams say of each other.

One stream is in memory at a time. Each is read from one snapshot, and whatever it refers to was written
before it, so writers in other processes cause no false findings.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.credentials import Keys, KeysError
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.evolve import begin
from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log import records as rec
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.journal import fold, opening
from counterfoil.orchestrator.log.labels import labels
from counterfoil.orchestrator.log.streams import BrokenLog, check_chain, check_seal, decode_all, sealed_text
from counterfoil.orchestrator.operations.checkpoint import Checkpoint, losses, tombstone
from counterfoil.store.changes import kind_of

MAX_FINDINGS = 100
REMEMBERED_SESSIONS = 1024
ATTEMPTS = 3


class Finding(NamedTuple):
    stream: str
    seq: int
    """The first event known to be affected."""
    problem: str


@dataclass
class Report:
    streams: Counter[str] = field(default_factory=Counter)
    """Those that were checked, by kind. An erased run counts as "erased"."""
    events: int = 0
    findings: list[Finding] = field(default_factory=list)
    """The first hundred."""
    more: int = 0

    def add(self, error: BrokenLog) -> None:
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(Finding(error.stream, error.seq, error.problem))
        else:
            self.more += 1


async def published(store: db.Store) -> list[rec.KeyPublished]:
    """What the log says of its own keys. Whoever can edit the log can add to them."""
    found = []
    for record in (await store.read(rec.KEYS)).records:
        with suppress(LogError, KeysError):  # verifying the stream names the damage
            if isinstance(event := decode(record.body), rec.KeyPublished):
                Keys.from_jwks({"keys": [event.jwk]})
                found.append(event)
    return found


async def published_keys(store: db.Store) -> Keys | None:
    found = [event.jwk for event in reversed(await published(store))]
    return Keys.from_jwks({"keys": found}) if found else None


def admitted(events: Sequence[ev.Event]) -> bool:
    """A run that is refused on arrival never joins its session."""
    return not any(isinstance(event, ev.RunEnded) for event in events[1:2])


async def verify(
    store: db.Store,
    keys: Keys | None = None,
    *,
    run_id: str | None = None,
    checkpoints: Sequence[Checkpoint] = (),
) -> Report:
    """Every stream, or one run and those that it rests on. Without `keys`, the log's own are used."""
    verifier = _Verifier(store, keys)
    await verifier.load_keys()
    vouched = [checkpoint.number for checkpoint in checkpoints if await verifier.vouch(checkpoint)]
    if run_id is None:
        async for page in store.names():
            for name in page:
                await verifier.stream(name)
    else:
        run = rec.RUNS + run_id
        verifier.only = {run, rec.KEYS, *await verifier.stream(run)}
        for name in sorted(verifier.only - {run}):
            await verifier.stream(name)
        for number in range(1, max(vouched, default=0) + 1):
            await verifier.stream(f"{rec.CHECKPOINTS}{number}")
    return verifier.report


@dataclass
class _Expected:
    """What the index should hold for a stream, and the streams that it rests on."""

    state: str | None = None
    created_at: float | None = None
    stream: set[bytes] = field(default_factory=set)
    events: dict[int, tuple[set[bytes], float]] = field(default_factory=dict)
    until: float = 0
    sources: list[str] = field(default_factory=list)


class _Verifier:
    def __init__(self, store: db.Store, keys: Keys | None) -> None:
        self.store, self.report = store, Report()
        self.only: set[str] | None = None
        self._given = self._keys = keys
        self._keys_head = db.EMPTY
        self._sessions: dict[str, set[str]] = {}

    async def load_keys(self) -> bool:
        """Whether the log's keys have changed, as they do when one is rotated meanwhile."""
        if self._given or (head := await self.store.head(rec.KEYS)) == self._keys_head:
            return False
        self._keys_head, self._keys = head, await published_keys(self.store)
        return True

    async def vouch(self, line: Checkpoint) -> bool:
        """Whether the store holds the checkpoint that this line was printed for."""
        head = db.Head(1, line.hash)
        if line.store != self.store.id:
            problem = f"the checkpoint is of store {line.store}, and this is another: {self.store.id}"
        elif (found := await self.store.head(line.stream)) == db.EMPTY:
            problem = "it is missing: the database was rolled back to before this checkpoint"
        elif found != head:
            problem = "it is not the checkpoint that was kept: the database was rolled back or rewritten"
        else:
            problem = "the line that was kept is not signed by these keys"
            with suppress(KeysError):
                if self._keys:
                    self._keys.verify(sealed_text(line.store, line.stream, head), line.seal)
                    return True
        self.report.add(BrokenLog(line.stream, 1, problem))
        return False

    async def stream(self, name: str) -> list[str]:
        """Check one stream, and give those that it rests on."""
        sources: list[str] = []
        for attempts_left in reversed(range(ATTEMPTS)):
            page = await self.store.read(name)
            try:
                sources = await self._check(name, page)
                break
            except BrokenLog as error:
                # An erasure or a rotation may have come between two reads.
                changed = await self.load_keys() or await self.store.head(name) != page.head
                if not (changed and attempts_left):
                    self.report.add(error)
                    break
        erased = name.startswith(rec.RUNS) and page.state == rec.ERASED
        self.report.streams[rec.ERASED if erased else name.partition("/")[0]] += 1
        self.report.events += len(page.records)
        return sources

    async def _check(self, name: str, page: db.Page) -> list[str]:
        head = check_chain(name, page.records, db.EMPTY)
        if head == db.EMPTY:
            raise BrokenLog(name, 1, "it is missing")
        if self._keys is None:
            raise BrokenLog(name, head.seq, "the log publishes no key to check its seal with")
        check_seal(self._keys, self.store.id, name, page, head)
        if head != page.head:
            raise BrokenLog(name, head.seq, "the stream's row has another hash than its last event")
        events, expected = decode_all(page.records), _Expected()
        first = events[0]
        if isinstance(first, rec.StreamErased):
            expected.state = rec.ERASED
        elif name.startswith(rec.RUNS):
            expected = await self._run(name, events)
        if name.startswith(rec.SESSIONS):
            await self._require_runs(name, _joined(events), "one of its runs")
        await self._index(name, page, expected)
        if isinstance(first, rec.HeadsWitnessed):
            await self._checkpoint(name, first)
        return expected.sources

    async def _run(self, name: str, events: list[ev.Event]) -> _Expected:
        request = opening(name.removeprefix(rec.RUNS), events)
        state, expected = begin(request), _Expected(created_at=request.at)
        relations = rec.RELATIONS + state.tenant
        revision = (await self.store.head(relations)).seq
        for seq, event in enumerate(events, 1):
            fold(state, event, seq)
            own, whole = labels(event, state)
            expected.stream |= _digests(whole)
            if own:
                expected.events[seq] = _digests(own), state.now
            if (catalogue := rec.CATALOGUES + state.catalogue) not in expected.sources:
                expected.sources.append(catalogue)
                if (await self.store.head(catalogue)).hash.hex()[:32] != state.catalogue:
                    raise BrokenLog(name, seq, f"its {catalogue} is missing or was rewritten")
            if isinstance(event, ev.Input) and event.revision > revision:
                raise BrokenLog(name, seq, f"it used revision {event.revision} of {relations}, which is gone")
        expected.state, expected.until = state.status, state.now
        expected.sources += [relations] if revision else []
        if request.user and request.session is not None and admitted(events):
            session = rec.session_stream(request.user, request.session)
            expected.sources.append(session)
            if request.after:
                expected.sources.append(rec.RUNS + request.after)
                await self._require_runs(name, {request.after: 1}, "the run before it in its session")
            if not await self._has_joined(session, request.run):
                raise BrokenLog(name, 1, f"its {session} is missing or doesn't list it")
        return expected

    async def _has_joined(self, session: str, run_id: str) -> bool:
        runs = self._sessions.pop(session, set())
        if run_id not in runs:
            try:
                runs = set(_joined(decode_all((await self.store.read(session)).records)))
            except BrokenLog:
                return True  # the session has a finding of its own
        self._sessions[session] = runs
        if len(self._sessions) > REMEMBERED_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return run_id in runs

    async def _require_runs(self, name: str, runs: dict[str, int], what: str) -> None:
        """A session is erased whole, so what is left of one can't name an erased run."""
        heads = await self.store.heads(rec.RUNS + run for run in runs)
        for run, seq in runs.items():
            head = heads[rec.RUNS + run]
            if head == db.EMPTY:
                raise BrokenLog(name, seq, f"{what}, {run}, is missing")
            if head.seq == 1 and tombstone(await self.store.read(rec.RUNS + run)):
                raise BrokenLog(name, seq, f"{what}, {run}, was erased, and this was not")

    async def _index(self, name: str, page: db.Page, expected: _Expected) -> None:
        index, last = await self.store.index(name), page.head.seq
        grown = await self.store.head(name) != page.head  # and the index with it
        if page.state != expected.state:
            problem = f"the index gives its status as {page.state}, and the events as {expected.state}"
            raise BrokenLog(name, last, problem)
        for seq in sorted(expected.events.keys() | index.events.keys(), key=_position):
            found, (digests, since) = index.events.get(seq, {}), expected.events.get(seq, (set(), 0))
            times = set(found.values())
            sound = len(times) == 1 and all(
                type(at) is float and since <= at <= expected.until for at in times
            )
            if not (sound and found.keys() == digests) and not (grown and _position(seq) > last):
                raise BrokenLog(
                    name, _position(seq), "its labels in the index were changed: searches will err"
                )
        if (
            index.kind != kind_of(name)
            or expected.created_at not in (None, index.created_at)
            or not (
                index.stream.keys() >= expected.stream if grown else index.stream.keys() == expected.stream
            )
            or any(at != index.created_at for at in index.stream.values())
        ):
            raise BrokenLog(name, 1, "the stream's entries in the index were changed: searches will err")

    async def _checkpoint(self, name: str, event: rec.HeadsWitnessed) -> None:
        number = name.removeprefix(rec.CHECKPOINTS)
        if (await self.store.head(f"{rec.CHECKPOINTS}{int(number) - 1}")).hash.hex() != event.previous:
            raise BrokenLog(name, 1, "the checkpoint before it is missing or was replaced")
        heads = {key: head for key, head in event.heads.items() if self.only is None or key in self.only}
        async for loss in losses(self.store, number, heads):
            self.report.add(loss)


def _joined(events: Sequence[ev.Event]) -> dict[str, int]:
    return {event.run: seq for seq, event in enumerate(events, 1) if isinstance(event, rec.SessionJoined)}


def _digests(found: Iterable[tuple[str, str]]) -> set[bytes]:
    return set(map(db.label_digest, found))


def _position(seq: object) -> int:
    """SQLite lets an edit put text where a number belongs."""
    return seq if isinstance(seq, int) else 0
