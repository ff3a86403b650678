"""One store that several simulated processes share. It is slow at random, fails, and kills its caller."""

import asyncio
import json
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from counterfoil.store import (
    EMPTY,
    Conflict,
    Head,
    Lock,
    Page,
    Record,
    Store,
    StoreError,
    StreamInfo,
    chain,
    label_digest,
)
from counterfoil.store.changes import kind_of
from counterfoil.store.records import Index
from counterfoil.store.watcher import Watcher

SLOWEST = 0.03
"""The longest that a request, or its answer, is on its way."""
LOST_HINTS = 0.05
"""The share of appends that a slow store tells another process nothing of."""


@dataclass
class Stream:
    created_at: float
    records: list = field(default_factory=list)
    head: Head = EMPTY
    seal: bytes | None = None
    state: str | None = None
    labels: set = field(default_factory=set)
    event_labels: dict = field(default_factory=dict)
    """By position: an event's labels, each with the time of its append."""

    def extend(self, name, bodies):
        for body in bodies:
            self.head = chain(self.head, body)
            self.records.append(Record(name, self.head.seq, body, self.head.hash))


class Disk:
    def __init__(self):
        self.streams = {}
        self.locks = {}
        self.listeners = []

    def head(self, name):
        return self.streams[name].head if name in self.streams else EMPTY

    def unlock_all(self, process):
        self.locks = {name: lock for name, lock in self.locks.items() if lock[0] is not process}


class SimulatedStore(Store):
    """One process's handle."""

    id = "simulated"

    def __init__(self, process):
        super().__init__(":memory:")
        self.process, self.sim, self.disk = process, process.sim, process.sim.disk
        self._watcher = self._new_watcher()

    def _new_watcher(self):
        """The real one, so that it is simulated too."""
        return Watcher(SimpleNamespace(heads=self.heads, listen=self._listen), self.location)

    def _open_watcher(self):
        return self._watcher

    async def open(self):
        return self

    async def close(self):
        self.disk.unlock_all(self.process)
        watcher, self._watcher = self._watcher, self._new_watcher()
        await watcher.close()

    async def _listen(self, hint):
        self._context = copy_context()  # so that the tasks that a hint starts are this process's
        self.disk.listeners.append(self)
        try:
            hint(None)
            await asyncio.Future()
        finally:
            self.disk.listeners.remove(self)

    def _announce(self, names):
        self._watcher.hint(names)
        for other in self.disk.listeners:
            lost = self.sim.rates.slow_store and self.sim.rng.random() < LOST_HINTS
            if other is not self and not lost:
                delay, context = SLOWEST * self.sim.rng.random(), other._context
                asyncio.get_running_loop().call_later(delay, other._hear, names, context=context)

    def _hear(self, names):
        if not self.process.dead:
            self._watcher.hint(names)

    async def _travel(self):
        luck = self.sim.rng.random()
        if luck < self.sim.rates.slow_store:
            await asyncio.sleep(SLOWEST * self.sim.rng.random() ** 3)
        elif luck < 0.5:
            await asyncio.sleep(0)
        await self.process.alive()

    def _note(self, kind, **details):
        """The task's name tells a run's driver from the other readers and writers in its process."""
        self.sim.note(kind, self.process, task=asyncio.current_task().get_name(), **details)

    def _failure(self, message):
        self._note("store_failed")
        return StoreError(message)

    async def _ask(self, question):
        await self._travel()
        if self.sim.fault("read_error"):
            raise self._failure("The simulated disk can't be read.")
        answer = question()
        await self._travel()
        return answer

    async def append(self, *appends):
        try:
            if self.sim.fault("lost_lock"):
                self.sim.people.lose_locks(self.process)
                await asyncio.sleep(self.sim.delay())
            await self._travel()
        except asyncio.CancelledError:
            if not self.process.dead and self.sim.rng.random() < 0.5 and self._land(appends):
                self.sim.seen["a cancelled append landed"] += 1
            raise
        if self.sim.fault("crash_before_append"):
            await self.process.crash()
        if self.sim.fault("append_error"):
            raise self._failure("The simulated disk is full.")
        if not self._land(appends):
            self.sim.seen["an append conflicted"] += 1
            await self._travel()
            raise Conflict("Another append came first.")
        if self.sim.fault("crash_after_append"):
            await self.process.crash()
        await self._travel()
        if self.sim.fault("lost_acknowledgement"):
            raise self._failure("The simulated connection broke, and the append may have landed.")

    def _land(self, appends):
        if any(self.disk.head(append.stream) != append.after for append in appends):
            return False
        for append in appends:
            stream = self.disk.streams.setdefault(append.stream, Stream(append.at))
            bodies = [entry.body for entry in append.entries]
            for seq, entry in enumerate(append.entries, stream.head.seq + 1):
                if entry.labels:
                    stream.event_labels[seq] = dict.fromkeys(entry.labels, float(append.at))
            stream.extend(append.stream, bodies)
            [stream.seal] = (
                append.seal([(append.stream, stream.head)]) if callable(append.seal) else [append.seal]
            )
            stream.state = append.state or stream.state
            stream.labels.update(append.labels)
            if append.stream.startswith(("run/", "relations/")):
                events = [json.loads(body) for body in bodies]
                self._note("landed", stream=append.stream, length=stream.head.seq, events=events)
        self._announce([append.stream for append in appends])
        return True

    async def read(self, stream, after=0, *, limit=None):
        def page():
            found = self.disk.streams.get(stream) or Stream(0)
            return Page(found.records[after:][:limit], found.head, found.seal, found.state)

        found = await self._ask(page)
        if stream.startswith("run/") and found.records:
            self._note("read", stream=stream, length=found.records[-1].seq)
        return found

    async def head(self, stream):
        return await self._ask(partial(self.disk.head, stream))

    async def hash_at(self, stream, seq):
        page = await self.read(stream, seq - 1, limit=1)
        return page.records[0].hash if page.records else None

    async def heads(self, streams):
        names = list(streams)
        return await self._ask(lambda: {name: self.disk.head(name) for name in names})

    async def streams(self, prefix, *, labels=(), states=(), since=None, until=None, before=None, limit=100):
        labels, states = set(labels), set(states)

        def search():
            return [
                StreamInfo(name, s.head, s.seal, s.state, s.created_at, s.created_at, cursor)
                for cursor, (name, s) in enumerate(self.disk.streams.items(), 1)
                if name.startswith(prefix) and labels <= s.labels and (not states or s.state in states)
                if since is None or s.created_at >= since
                if until is None or s.created_at < until
                if before is None or cursor < before
            ][::-1][:limit]

        return await self._ask(search)

    async def any_event_has(self, label):
        streams = self.disk.streams.values()
        return await self._ask(
            lambda: any(label in own for each in streams for own in each.event_labels.values())
        )

    async def index(self, name):
        stream = self.disk.streams[name]
        of_stream = {label_digest(label): stream.created_at for label in stream.labels}
        of_events = {
            seq: {label_digest(label): at for label, at in own.items()}
            for seq, own in stream.event_labels.items()
        }
        return Index(kind_of(name), stream.created_at, of_stream, of_events)

    async def in_state(self, prefix, state):
        yield {info.name: info.head.seq for info in (await self.streams(prefix, states=[state]))[::-1]}

    async def try_lock(self, name):
        await self._travel()
        if name in self.disk.locks:
            self.sim.seen["a run was locked by another driver"] += 1
            return None
        held = self.disk.locks[name] = (self.process, object())

        async def unlock():
            if self.disk.locks.get(name) is held:
                del self.disk.locks[name]

        return Lock(name, unlock)
