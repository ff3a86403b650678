"""One run's stream and the state folded from it. Every event of a run is written through here."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self

from counterfoil import store as db
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.decide import decide
from counterfoil.orchestrator.core.evolve import begin, evolve
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.rules import TODAY, VERSIONS
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.errors import BadRequest, Gone, LogError, NotFound
from counterfoil.orchestrator.log.accounts import Bill
from counterfoil.orchestrator.log.codec import Events, decode, encode
from counterfoil.orchestrator.log.labels import labels
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.log.records import RUNS, StreamErased
from counterfoil.orchestrator.log.streams import BrokenLog
from counterfoil.orchestrator.quota import Spending

_NAME_THEIR_CATALOGUE = ev.RunStarted, ev.RunResumed, ev.GateOpened
_JUDGE_A_CALL = ev.CallOpened, ev.CallPrepared, ev.ApprovalAnswered


def checked_id(id: str, noun: str = "run") -> str:
    if not isinstance(id, str):
        raise BadRequest(f"Give a {noun}'s id as text, such as {noun}.id, and not a {type(id).__name__}.")
    return id


def opening(run_id: str, events: Sequence[ev.Event]) -> ev.RunRequested:
    if not events:
        raise NotFound(f"There is no run {run_id}.")
    if isinstance(events[0], StreamErased):
        raise Gone(f"Run {run_id} has been erased.")
    if not isinstance(events[0], ev.RunRequested) or events[0].run != run_id:
        raise BrokenLog(RUNS + run_id, 1, "it is not this run's request")
    require_known_rules(run_id, events[:1])
    return events[0]


def require_known_rules(run_id: str, events: Iterable[ev.Event]) -> None:
    for event in events:
        if isinstance(event, ev.RunRequested | ev.RulesChanged) and event.rules not in VERSIONS:
            raise LogError(
                f"Run {run_id} was judged by version {event.rules} of the rules. Upgrade Counterfoil."
            )


def fold(state: State, event: ev.Event, seq: int) -> None:
    """`evolve`, for an event that may have been tampered with."""
    if isinstance(event, ev.RulesChanged):
        require_known_rules(state.id, [event])
    try:
        evolve(state, event)
    except (LookupError, AssertionError, TypeError, ValueError) as error:
        raise BrokenLog(RUNS + state.id, seq, f"{event.type} makes no sense at this point") from error


def _needs_spending(draft: ev.Input, catalogue: Catalogue) -> bool:
    """Any input can lead to a model's turn, and only some to a call's being judged against a quota.

    Those that open a call are among them, since what-if judges on them a call that was refused at once.
    """
    if not catalogue.shared_quotas:
        return False
    if catalogue.bounds_shared_tokens or isinstance(draft, _JUDGE_A_CALL):
        return True
    return isinstance(draft, ev.ModelReplied) and bool(draft.reply.calls)


class Journal:
    def __init__(self, log: Log, request: ev.RunRequested, *, trusted: bool = True) -> None:
        self.log, self.stream, self.state = log, RUNS + request.run, begin(request)
        self.tenant = log.tenant(self.state.tenant)
        self.head = db.EMPTY
        self.events = Events()
        """Those up to `head`, and then any that are not saved yet."""
        self.unsaved_bytes = 0
        self._trusted = trusted
        self._partly_folded = False
        """An event was refused while catching up, so the state is no longer that at `head`."""
        self._bill = Bill(log.accounts, request.user)
        self._facts: Facts | None = None
        self._entries: list[db.Entry] = []
        self._labels: dict[tuple[str, str], bool] = {}
        """The run's labels that this journal has met, and whether each is saved."""

    @classmethod
    async def load(cls, log: Log, run_id: str, *, trusted: bool = True) -> Self:
        """`trusted` checks the seal, as is needed before anything is done on the run's word."""
        events, head = await log.streams.read_long(RUNS + checked_id(run_id), trusted=trusted)
        journal = cls(log, opening(run_id, events), trusted=trusted)
        async for body, event in paced(zip(events.bodies, events, strict=True)):
            journal._absorb(event)
            journal.events.items[-1] = body
        await journal._arrive_at(head)
        return journal

    @property
    def catalogue(self) -> Catalogue:
        return self.log.catalogues[self.state.catalogue]

    async def catch_up(self) -> None:
        """Fold in what others have appended. Unsaved events are forgotten."""
        if self._entries or self._partly_folded:
            events, head = await self.log.streams.read(self.stream, trusted=self._trusted)
            self.state, self.events = begin(opening(self.state.id, events)), Events()
            self._forget_unsaved()
        else:
            events, head = await self._news()
        self._partly_folded = True
        for event in events:  # with no pause, since other tasks read this state
            self._absorb(event)
        await self._arrive_at(head)

    async def _news(self) -> tuple[list[ev.Event], db.Head]:
        """What follows `head`. Events under newer rules are refused here, before the state is touched."""
        try:
            events, head = await self.log.streams.read(self.stream, self.head, trusted=self._trusted)
        except BrokenLog:
            whole, _ = await self.log.streams.read_long(self.stream, trusted=self._trusted)
            if whole:  # an erasure also cuts a stream short, and then this raises `Gone`
                opening(self.state.id, whole)
            raise
        require_known_rules(self.state.id, events)
        return events, head

    def _forget_unsaved(self) -> None:
        self._entries, self._labels, self.unsaved_bytes = [], {}, 0
        self._bill.forget_unsaved()

    def _absorb(self, event: ev.Event) -> None:
        self.events.items.append(event)
        fold(self.state, event, len(self.events))

    async def _arrive_at(self, head: db.Head) -> None:
        self.head, self._partly_folded = head, False
        await self.log.catalogue(self.state.catalogue)

    def now(self) -> float:
        """A run's time never goes back, whatever the clocks of the processes that write to it."""
        return max(self.log.now(), self.state.now)

    async def read_quotas(self, drafts: Iterable[ev.Input], *, after: int | None = None) -> None:
        """Before these are fed: catch up with what the user and the tenant have spent."""
        last = None
        for draft in drafts:
            if _needs_spending(draft, catalogue := self._catalogue_for(draft)) and catalogue is not last:
                await self._bill.refresh(last := catalogue, after)

    def _catalogue_for(self, draft: ev.Input) -> Catalogue:
        if isinstance(draft, _NAME_THEIR_CATALOGUE):
            return self.log.catalogues[draft.catalogue]
        return self.catalogue

    def begin(self, revision: int) -> None:
        """Add the request that this journal was made with."""
        self.state.request = self.state.request.model_copy(update=self._stamps(revision))
        self._take(self.state.request)

    def feed(self, draft: ev.Input, now: float, revision: int, **stamps: object) -> list[ev.Decision]:
        """Add an input and its decisions, unsaved. The draft must be as it would read back from the log."""
        if self.state.rules is not TODAY and not self.state.ending:
            self._take(
                ev.RulesChanged(rules=TODAY.version).model_copy(update={"at": now, **self._stamps(revision)})
            )
        if spending := self._new_spending(draft, now):
            stamps["spending"] = spending
        return self._take(draft.model_copy(update={"at": now, **self._stamps(revision), **stamps}))

    def _new_spending(self, draft: ev.Input, now: float) -> dict[str, Spending] | None:
        """With the tokens that the draft itself reports. None if the run knows it already."""
        catalogue = self._catalogue_for(draft)
        if not _needs_spending(draft, catalogue):
            return None
        if isinstance(draft, ev.ModelReplied | ev.ModelFailed):
            usage = draft.reply.usage if isinstance(draft, ev.ModelReplied) else draft.usage
            self._bill.add_tokens(
                catalogue, self.state.agents[draft.grant], usage.total_tokens if usage else 0
            )
        spending = self._bill.spending(catalogue, now)
        return None if spending == self.state.spending else spending

    def _stamps(self, revision: int) -> dict[str, object]:
        hash = self.tenant.hash_at(revision)
        return {"revision": revision, "revision_hash": "" if hash == self.state.revision_hash else hash}

    def _take(self, event: ev.Input) -> list[ev.Decision]:
        previous, decisions = self.catalogue, []
        self._add(event)
        facts = self._facts = self._facts_at(event.revision, previous)
        for decision in decide(self.state, event, facts):
            self._add(decision)
            decisions.append(decision)
            if isinstance(decision, ev.CallAllowed) and facts.catalogue.shared_quotas:
                call = self.state.calls[decision.call]
                if call.attempts == 1 and not self.state.request.dry:
                    self._bill.add_call(facts.catalogue, call)
        return decisions

    def _facts_at(self, revision: int, previous: Catalogue) -> Facts:
        """Where time plays no part, the graph's answers stay the same until it changes."""
        catalogue, graph, last = self.catalogue, self.tenant.graph.at(revision), self._facts
        if last and last.graph is graph and last.passed is not None:
            if last.catalogue is catalogue and last.previous is previous:
                return last
            return Facts(catalogue, graph, previous, last.filter_answers, last.passed)
        return Facts(catalogue, graph, previous, passed=self.tenant.graph.passed if graph.timeless else None)

    def _add(self, event: ev.Event) -> None:
        evolve(self.state, event)
        body, (own, run) = encode(event), labels(event, self.state)
        self.events.items.append(body)
        self._entries.append(db.Entry(body, own))
        self.unsaved_bytes += len(body)
        for label in run:
            self._labels.setdefault(label, False)

    async def commit(self, *others: db.Append) -> None:
        """Raises the store's `Conflict` if someone else has appended: catch up, and decide again."""
        if self._entries:
            state, new = self.state, [label for label, saved in self._labels.items() if not saved]
            append = db.Append(self.stream, self.head, self._entries, state.now, None, state.status, new)
            began = time.perf_counter()
            self.head = await self._bill.commit(self.log.streams, append, *others)
            self._entries, self.unsaved_bytes = [], 0
            self._labels.update(dict.fromkeys(new, True))
            if self.log.on_commit:
                seconds = time.perf_counter() - began
                self.log.on_commit(state, [decode(entry.body) for entry in append.entries], seconds)


async def run_before(
    log: Log, request: ev.RunRequested, own_last: int, *, trusted: bool
) -> tuple[Journal, int] | None:
    """The run that this one's conversation continues, and the position of its last event that counts."""
    if request.after:
        journal = await Journal.load(log, request.after, trusted=trusted)
        return journal, len(journal.events)
    if request.fork:
        with suppress(Gone):  # a fork outlives the erasure of its original
            original = await Journal.load(log, request.fork.run, trusted=trusted)
            return original, request.fork.last_counted(own_last)
    return None
