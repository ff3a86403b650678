"""Following a run from any process: its events from the log, and its unfinished replies from memory."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.journal import Journal, checked_id
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.runtime.dispatch import Dispatcher
from counterfoil.orchestrator.runtime.live import KINDS, Kind, LiveRun
from counterfoil.orchestrator.runtime.updates import Update, is_shown, updates

_PART = r"-(g[0-9]{1,9})\.(text|reasoning)\.([0-9]{1,10})\.([0-9a-f]{1,8})"
_CURSOR = re.compile(rf"([0-9]{{1,18}})(?:{_PART})*")


async def watch(dispatcher: Dispatcher[Any], run_id: str, after: str | None) -> AsyncGenerator[Update, None]:
    live, woken = dispatcher.services.live.of(checked_id(run_id)), asyncio.Event()
    live.was_watched = True
    live.watchers.add(woken)
    change = None
    try:
        journal = await Journal.load(dispatcher.log, run_id, trusted=False)
        place = Place(journal, after)
        while True:
            async for seq in paced(range(place.seq, journal.head.seq)):
                for update in place.pass_event(journal.events[seq], journal.state):
                    yield update
            if journal.state.ending or journal.state.status == "waiting":
                return
            change = dispatcher.spawn_watch(
                dispatcher.log.store.wait_for_change(journal.stream, journal.head)
            )
            change.add_done_callback(lambda _: woken.set())
            while not change.done():
                woken.clear()
                for update in place.pass_pieces(live, journal.state):
                    yield update
                await woken.wait()
            dispatcher.require_open()
            change.result()
            await journal.catch_up()
    finally:
        live.watchers.discard(woken)
        if change:
            change.cancel()


async def wait_for_change(dispatcher: Dispatcher[Any], run_id: str, known_events: int) -> None:
    journal = await Journal.load(dispatcher.log, run_id, trusted=False)
    if len(journal.events) <= known_events and not journal.state.ending:
        await dispatcher.wait_for_change(journal.stream, journal.head)
        dispatcher.require_open()


class Told(NamedTuple):
    """The start of an unfinished reply that a watcher has been given."""

    characters: int = 0
    checksum: int = 0

    def plus(self, piece: str) -> "Told":
        return Told(self.characters + len(piece), crc32(piece.encode(errors="surrogatepass"), self.checksum))

    def begins(self, text: str) -> bool:
        return Told().plus(text[: self.characters]) == self


class Place:
    """How far a watcher has got. A cursor spells all of it, so any process can go on from there."""

    def __init__(self, journal: Journal, cursor: str | None) -> None:
        self.seq = 0
        self._told: dict[tuple[str, Kind], Told] = {}
        if cursor is None:
            return
        found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if not found or int(found[1]) > journal.head.seq:
            raise BadRequest(
                "after= takes the `cursor` of an update of this run. Leave it out to get them all."
            )
        self.seq = int(found[1])
        for grant, kind, characters, checksum in re.findall(_PART, cursor):
            self._told[grant, kind] = Told(int(characters), int(checksum, 16))

    def pass_pieces(self, live: LiveRun, state: State) -> Iterator[Update]:
        for job, kind, text in live.replies():
            if job in state.jobs:
                text.seek(self._told_of(job.subject, kind).characters)
                yield from self._piece(state, job.subject, kind, text.read())

    def pass_event(self, event: ev.Event, state: State) -> Iterator[Update]:
        if isinstance(event, ev.ModelReplied) and is_shown(event, state):
            yield from self._rest_of_reply(event, state)
        if isinstance(event, ev.ModelRequested):  # a new driver asks again, with no failure in the log
            yield from self._take_back(state, event.grant)
        if isinstance(event, ev.ModelReplied | ev.ModelPostponed | ev.AgentEnded):
            self._forget(event.grant)
        self.seq += 1
        for update in updates(event, state, streamed=True):
            yield self._with_cursor(update)

    def _rest_of_reply(self, event: ev.ModelReplied, state: State) -> Iterator[Update]:
        grant, whole = event.grant, {"reasoning": event.reply.reasoning, "text": event.reply.text}
        # The log has the last word. It differs from the pieces if, say, a token was taken out of it.
        if not all(self._told_of(grant, kind).begins(whole[kind]) for kind in KINDS):
            yield from self._take_back(state, grant)
        for kind in KINDS:
            yield from self._piece(state, grant, kind, whole[kind][self._told_of(grant, kind).characters :])

    def _piece(self, state: State, grant: str, kind: Kind, text: str) -> Iterator[Update]:
        if text:
            self._told[grant, kind] = self._told_of(grant, kind).plus(text)
            yield self._with_cursor(Update(kind, state.agents[grant].name, grant, text))

    def _take_back(self, state: State, grant: str) -> Iterator[Update]:
        if any((grant, kind) in self._told for kind in KINDS):
            self._forget(grant)
            yield self._with_cursor(Update("retry", state.agents[grant].name, grant))

    def _told_of(self, grant: str, kind: Kind) -> Told:
        return self._told.get((grant, kind), Told())

    def _forget(self, grant: str) -> None:
        for kind in KINDS:
            self._told.pop((grant, kind), None)

    def _with_cursor(self, update: Update) -> Update:
        parts = (f"-{grant}.{kind}.{n}.{checksum:x}" for (grant, kind), (n, checksum) in self._told.items())
        return replace(update, cursor=f"{self.seq}{''.join(parts)}")
