"""The journal of a gate, which may hold only the events since a summary."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Self

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.core.summaries import restore, summarize
from counterfoil.orchestrator.log.codec import Events, decode, encode
from counterfoil.orchestrator.log.journal import Journal, checked_id, opening, require_known_rules
from counterfoil.orchestrator.log.labels import key_label
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.log.streams import BrokenLog, check_chain

SUMMARY_EVERY = 200
"""Events. That is about 50 calls."""
KEPT_SUMMARIES = 4
"""A process keeps about so many summaries' worth of events in memory."""
SUMMARY_BYTES = 128_000
"""A larger summary is not written, and the gate is then read whole."""
_SUMMARY_START = f'{{"type":"{ev.GateSummarized.type}"'.encode()


class GateJournal(Journal):
    first = 1
    """The position of the first event that the state was folded from."""
    keeps_all = False
    """Once set, the state holds every call of the run."""
    needed_calls: Collection[str] = ()
    """The ids of the calls that the state has to hold in any case."""
    _summarized_at = 0
    _dropped_at = 0

    @classmethod
    async def load_recent(cls, log: Log, run_id: str, *, trusted: bool = True) -> Self:
        """At a cost that doesn't grow with the run, if it has a recent summary."""
        stream = RUNS + checked_id(run_id)
        skipped = (await log.store.head(stream)).seq - 2 * SUMMARY_EVERY
        page = await log.store.read(stream, max(0, skipped))
        starts = [n for n, record in enumerate(page.records) if n and record.body.startswith(_SUMMARY_START)]
        if not starts:
            return await cls.load(log, run_id, trusted=trusted)
        before, records = page.records[starts[-1] - 1], page.records[starts[-1] :]
        head = await check_chain(stream, records, db.Head(before.seq, before.hash))
        await log.streams.check_seal(stream, page, head, trusted=trusted)
        summary = decode(records[0].body)
        assert isinstance(summary, ev.GateSummarized)
        journal = cls(log, opening(run_id, [summary.request]), trusted=trusted)
        if not journal._start_at(records[0].seq, [record.body for record in records]):
            return await cls.load(log, run_id, trusted=trusted)
        await journal._arrive_at(head)
        return journal

    def _start_at(self, seq: int, events: Sequence[ev.Event | bytes]) -> bool:
        """Fold a summary and what follows it. False, with nothing changed, if it lacks a needed call."""
        tail = Events(events)
        summary = tail[0]
        assert isinstance(summary, ev.GateSummarized)
        require_known_rules(self.state.id, [ev.RulesChanged(rules=summary.rules)])
        before = self.state, self.events, self._summarized_at
        self.state, self.events = restore(summary, seq), Events([b""] * (seq - 1))
        with suppress(BrokenLog):  # an event refers to a call that the summary left out
            for event in tail:
                self._absorb(event)
            if all(id in self.state.calls for id in self.needed_calls):
                self.first = seq
                return True
        self.state, self.events, self._summarized_at = before
        return False

    async def catch_up(self) -> None:
        if self.keeps_all and self.first > 1:
            caught_up = False
        elif self._entries:
            caught_up = await self._go_back_to_summary()
        else:
            caught_up = await self._read_news()
        if not caught_up:
            await self._read_whole()

    async def _go_back_to_summary(self) -> bool:
        """To be rid of unsaved events. It takes a summary that it had seen, so that it misses no new key."""
        if self.keeps_all or (seq := self._last_saved_summary()) is None:
            return False
        saved = self.events.items[seq - 1 : self.head.seq]
        news, head = await self._news()
        if self.keeps_all or not self._start_at(seq, [*saved, *news]):  # a caller may have set it meanwhile
            return False
        self._forget_unsaved()
        await self._arrive_at(head)
        return True

    async def _read_news(self) -> bool:
        if self.head == db.EMPTY:  # a whole read has failed
            return False
        try:
            await super().catch_up()
        except BrokenLog:
            if self.first == 1:
                raise
            return False
        return True

    async def _read_whole(self) -> None:
        self.head = db.EMPTY  # so that nothing can be committed if the read fails
        whole = await Journal.load(self.log, self.state.id)
        self._forget_unsaved()
        self.state, self.events, self.first = whole.state, whole.events, 1
        await self._arrive_at(whole.head)

    def drop_old_calls(self) -> None:
        """While everything is saved: start from the last summary, so that memory doesn't grow."""
        if self.keeps_all or self.head.seq - self.first < KEPT_SUMMARIES * SUMMARY_EVERY:
            return
        if (seq := self._last_saved_summary()) and seq > self._dropped_at:
            self._dropped_at = seq  # a summary that lacks a needed call is tried only once
            self._start_at(seq, self.events.items[seq - 1 :])

    def _last_saved_summary(self) -> int | None:
        for seq in range(self.head.seq, max(self.first - 1, self.head.seq - 2 * SUMMARY_EVERY), -1):
            item = self.events.items[seq - 1]
            if (
                item.startswith(_SUMMARY_START)
                if isinstance(item, bytes)
                else isinstance(item, ev.GateSummarized)
            ):
                return seq
        return None

    def _absorb(self, event: ev.Event) -> None:
        super()._absorb(event)
        if isinstance(event, ev.GateSummarized):
            self._summarized_at = self.state.seq

    def summarize_if_due(self, revision: int) -> None:
        # Under older rules, `feed` would log the change of rules ahead of a summary that doesn't hold it.
        if self.state.seq - self._summarized_at < SUMMARY_EVERY or self.state.rules is not TODAY:
            return
        self._summarized_at = self.state.seq
        if (summary := summarize(self.state)) and len(body := encode(summary)) <= SUMMARY_BYTES:
            stored = decode(body)  # which shares nothing with the state
            assert isinstance(stored, ev.Input)
            self.feed(stored, self.now(), revision)

    async def may_have_dropped(self, grant: str, key: str) -> bool:
        """Whether a key that the state lacks was used before the summary that the state began at."""
        while (first := self.first) > 1 and (grant, key) not in self.state.keys:
            if await self.log.store.any_event_has(key_label(self.state.id, grant, key)):
                return True
            if self.first == first:
                break
        return False
