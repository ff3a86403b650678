"""Checking a log with public keys alone: chains, seals, the index, and what streams say of each other.

One stream is in memory at a time. Each is read from one snapshot, and whatever it refers to was written
before it, so writers in other processes cause no false findings.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from counterfoil import store as db
from counterfoil.agents.files import File
from counterfoil.credentials import Keys, KeysError
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.evolve import begin
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError
from counterfoil.orchestrator.log import copies, snapshots
from counterfoil.orchestrator.log import records as rec
from counterfoil.orchestrator.log.files import files_in, files_stream, read_file
from counterfoil.orchestrator.log.folding import check_changes, check_large_chain, replaced_revision
from counterfoil.orchestrator.log.history import end_hash
from counterfoil.orchestrator.log.journal import checked_id, fold, opening
from counterfoil.orchestrator.log.labels import labels
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import Pacer, paced
from counterfoil.orchestrator.log.streams import (
    BrokenLog,
    StoredEvents,
    check_seal,
    decode_all,
    published_keys,
    sealed_text,
)
from counterfoil.orchestrator.operations.checkpoint import Checkpoint, losses, read_checkpoints, tombstone
from counterfoil.orchestrator.operations.export import DamagedExport, read_export
from counterfoil.orchestrator.operations.recording import admitted
from counterfoil.store.changes import kind_of

MAX_FINDINGS = 100
REMEMBERED_SESSIONS = 1024
ATTEMPTS = 3
FILE_PIECES_AT_ONCE = 16

KeyChoice = Keys | Literal["log"] | None
"""None means the keys at hand, and the log's own for want of those."""


class Finding(NamedTuple):
    stream: str
    seq: int
    """The first event known to be affected."""
    problem: str


class Origin(NamedTuple):
    """Where an exported file came from, to compare with the log or a checkpoint."""

    key: str
    store: str
    run: str
    hash: str


@dataclass
class Report:
    keys: Literal["outside", "log", "file"]
    """Where the keys came from. Those that the log or the file itself holds prove less."""
    checkpoint: int | None = None
    """The number of the newest one given. Without any, a deleted run or a rollback can go unseen."""
    origin: Origin | None = None
    streams: Counter[str] = field(default_factory=Counter)
    """Those that were checked, by kind. An erased run counts as "erased"."""
    events: int = 0
    findings: list[Finding] = field(default_factory=list)
    """The first hundred."""
    more: int = 0
    """How many findings there are beyond those."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


async def verify(
    log: Log, run_id: str | None, keys: KeyChoice, checkpoint: str | os.PathLike[str] | None
) -> Report:
    """Every stream, or one run and those that it rests on."""
    checkpoints = [] if checkpoint is None else read_checkpoints(checkpoint)
    store = log.store
    outside = await log.streams.keys_at_hand() if keys is None else _given(keys)
    verifier = _Verifier(store, outside)
    verifier.report.checkpoint = max((line.number for line in checkpoints), default=None)
    await verifier.load_keys()
    vouched = [line.number for line in checkpoints if await verifier.vouch(line)]
    if run_id is None:
        async for page in store.names():
            for name in page:
                await verifier.stream(name)
    else:
        run = rec.RUNS + checked_id(run_id)
        verifier.only = {run, rec.KEYS, *await verifier.stream(run)}
        for name in sorted(verifier.only - {run}):
            await verifier.stream(name)
        for number in range(1, max(vouched, default=0) + 1):
            await verifier.stream(f"{rec.CHECKPOINTS}{number}")
    return verifier.report


def verify_file(
    path: str | os.PathLike[str], keys: KeyChoice, checkpoint: str | os.PathLike[str] | None
) -> Report:
    """An exported run. It may come from any log, so only keys that are given for it count."""
    if checkpoint is not None:
        raise BadRequest("A checkpoint covers a database, not an exported file.")
    outside = _given(keys)
    report = Report("outside" if outside else "file")
    try:
        exported = read_export(path, outside)
    except DamagedExport as error:
        report.findings.append(Finding(os.fspath(path), 1, str(error)))
    else:
        report.events = exported.head.seq
        report.origin = Origin(
            exported.key, exported.store, exported.recording.run_id, exported.head.hash.hex()
        )
    return report


def _given(keys: KeyChoice) -> Keys | None:
    if isinstance(keys, Keys):
        return keys
    if keys not in (None, "log"):
        raise BadRequest(
            'keys= takes Keys, such as Keys.from_jwks(...), or "log" for those that the log has.'
        )
    return None


@dataclass
class _Expected:
    """What the index should hold for a stream, and the streams that it rests on."""

    state: str | None = None
    created_at: float | None = None
    stream: set[bytes] = field(default_factory=set)
    events: dict[int, tuple[tuple[bytes, ...], float]] = field(default_factory=dict)
    """Tuples, which the garbage collector stops tracking, since a long run has many thousands."""
    until: float = 0
    sources: list[str] = field(default_factory=list)


class _Verifier:
    def __init__(self, store: db.Store, keys: Keys | None) -> None:
        self.store, self.report = store, Report("outside" if keys else "log")
        self.only: set[str] | None = None
        self._given = self._keys = keys
        self._keys_head = db.EMPTY
        self._pacer = Pacer(asyncio.Lock())
        self._sessions: dict[str, set[str]] = {}

    def add(self, error: BrokenLog) -> None:
        if len(self.report.findings) < MAX_FINDINGS:
            self.report.findings.append(Finding(error.stream, error.seq, error.problem))
        else:
            self.report.more += 1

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
        self.add(BrokenLog(line.stream, 1, problem))
        return False

    async def stream(self, name: str) -> list[str]:
        """Check one stream, and give those that it rests on."""
        sources: list[str] = []
        for attempts_left in reversed(range(ATTEMPTS)):
            holds_files = name.startswith(rec.FILES)
            page = await self.store.read(name, limit=0 if holds_files else None)
            event_count = len(page.records)
            try:
                sources = await (self._check_files(name) if holds_files else self._check(name, page))
                break
            except BrokenLog as error:
                # An erasure or a rotation may have come between two reads.
                changed = await self.load_keys() or await self.store.head(name) != page.head
                if not (changed and attempts_left):
                    self.add(error)
                    break
        erased = name.startswith(rec.RUNS) and page.state == rec.ERASED
        self.report.streams[rec.ERASED if erased else name.partition("/")[0]] += 1
        self.report.events += event_count
        return sources

    async def _check_files(self, name: str) -> list[str]:
        """A few pieces at a time. Each run checks that its own files can be found there."""
        head = db.EMPTY
        while True:
            page = await self.store.read(name, head.seq, limit=FILE_PIECES_AT_ONCE)
            head = await check_large_chain(name, page.records, head, self._pacer)
            if len(page.records) < FILE_PIECES_AT_ONCE:
                self._check_end(name, page, head)
                return []

    def _check_end(self, name: str, page: db.Page, head: db.Head) -> None:
        if head == db.EMPTY:
            raise BrokenLog(name, 1, "it is missing")
        check_seal(self._keys, self.store.id, name, page, head)
        if head != page.head:
            raise BrokenLog(name, head.seq, "the stream's row has another hash than its last event")

    async def _check(self, name: str, page: db.Page) -> list[str]:
        self._check_end(name, page, await check_large_chain(name, page.records, db.EMPTY, self._pacer))
        if name.startswith(rec.RELATIONS):
            await check_changes(page.records, self._pacer)
            await self._index(name, page, _Expected())
            return []
        events = (
            StoredEvents(name, page.records) if name.startswith(rec.RUNS) else await decode_all(page.records)
        )
        expected = _Expected()
        first = events[0]
        if isinstance(first, rec.StreamErased):
            expected.state = rec.ERASED
        elif name.startswith(rec.RUNS):
            page.records.clear()  # `events` has their bytes, and the garbage collector would walk them all
            expected = await self._run(name, events)
        if name.startswith(rec.SESSIONS):
            await self._require_runs(name, _joined(events), "one of its runs")
            await self._copies(name, events)
        if name.startswith(rec.SNAPSHOTS):
            tenant = name.removeprefix(rec.SNAPSHOTS)
            await snapshots.check(self.store, tenant, page.records, self._pacer)
        await self._index(name, page, expected)
        if isinstance(first, rec.HeadsWitnessed):
            await self._checkpoint(name, first)
        return expected.sources

    async def _run(self, name: str, events: Sequence[ev.Event]) -> _Expected:
        request = opening(name.removeprefix(rec.RUNS), events)
        state, expected = begin(request), _Expected(created_at=request.at)
        relations = rec.RELATIONS + state.tenant
        revision = (await self.store.head(relations)).seq
        files: dict[File, int] = {}
        async for seq, event in paced(enumerate(events, 1)):
            fold(state, event, seq)
            for file in files_in(event):
                files.setdefault(file, seq)
            own, whole = labels(event, state)
            expected.stream |= _digests(whole)
            if own:
                expected.events[seq] = tuple(_digests(own)), state.now
            if (catalogue := rec.CATALOGUES + state.catalogue) not in expected.sources:
                expected.sources.append(catalogue)
                if (await self.store.head(catalogue)).hash.hex()[:32] != state.catalogue:
                    raise BrokenLog(name, seq, f"its {catalogue} is missing or was rewritten")
            if isinstance(event, ev.Input) and event.revision > revision:
                raise BrokenLog(name, seq, f"it used revision {event.revision} of {relations}, which is gone")
            if isinstance(event, ev.Input) and event.revision_hash:
                found = await self.store.hash_at(relations, event.revision)
                # An event that is missing there is the relation stream's own finding.
                if isinstance(found, bytes) and not found.hex().startswith(event.revision_hash):
                    raise BrokenLog(name, seq, replaced_revision(state.tenant, event.revision))
        expected.state, expected.until = state.status, state.now
        expected.sources += [relations] if revision else []
        if files and admitted(events):
            expected.sources.append(files_stream(request))
            await self._require_files(name, files_stream(request), files)
        if request.user and request.session is not None and admitted(events):
            session = rec.session_stream(request.user, request.session)
            expected.sources.append(session)
            if request.after:
                expected.sources.append(rec.RUNS + request.after)
                await self._require_runs(name, {request.after: 1}, "the run before it in its session")
            if not await self._has_joined(session, request.run):
                raise BrokenLog(name, 1, f"its {session} is missing or doesn't list it")
        return expected

    async def _require_files(self, name: str, stream: str, files: dict[File, int]) -> None:
        for file, seq in files.items():
            try:
                await read_file(self.store, stream, file)
            except BrokenLog as error:
                raise BrokenLog(name, seq, f"in {stream}, {error.problem}") from None

    async def _copies(self, name: str, events: Sequence[ev.Event]) -> None:
        """The hash covers every message, so only the runs at the two ends of a copy are folded."""
        runs = _joined(events)
        for seq, event in enumerate(events, 1):
            if not isinstance(event, rec.MessagesCopied):
                continue
            if event.run not in runs or (event.after and event.after not in runs):
                raise copies.not_what_was_said(name, seq)
            try:
                before, after = await self._history_hash(event.after), await self._history_hash(event.run)
            except CounterfoilError:
                continue  # that run has a finding of its own
            copies.check(name, seq, event, before, after)

    async def _history_hash(self, run_id: str | None) -> str:
        """Where a run left its session. One that never started left it as it was."""
        seen = set()
        while run_id and run_id not in seen:
            seen.add(run_id)
            page = await self.store.read(stream := rec.RUNS + run_id)
            head = await check_large_chain(stream, page.records, db.EMPTY, self._pacer)
            check_seal(self._keys, self.store.id, stream, page, head)
            events = StoredEvents(stream, page.records)
            state = begin(opening(run_id, events))
            async for seq, event in paced(enumerate(events, 1)):
                fold(state, event, seq)
            if found := end_hash(state):
                return found
            run_id = state.request.after
        return ""

    async def _has_joined(self, session: str, run_id: str) -> bool:
        runs = self._sessions.pop(session, set())
        if run_id not in runs:
            try:
                runs = set(_joined(await decode_all((await self.store.read(session)).records)))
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
        async for seq in paced(sorted(expected.events.keys() | index.events.keys(), key=_position)):
            found, (digests, since) = index.events.get(seq, {}), expected.events.get(seq, ((), 0))
            times = set(found.values())
            sound = len(times) == 1 and all(
                type(at) is float and since <= at <= expected.until for at in times
            )
            if not (sound and found.keys() == set(digests)) and not (grown and _position(seq) > last):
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
            self.add(loss)


def _joined(events: Sequence[ev.Event]) -> dict[str, int]:
    return {event.run: seq for seq, event in enumerate(events, 1) if isinstance(event, rec.SessionJoined)}


def _digests(found: Iterable[tuple[str, str]]) -> set[bytes]:
    return set(map(db.label_digest, found))


def _position(seq: object) -> int:
    """SQLite lets an edit put text where a number belongs."""
    return seq if isinstance(seq, int) else 0
