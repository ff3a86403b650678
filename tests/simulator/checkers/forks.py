"""Forks: what each may take from its original, and that nothing really happens in a dry one.

This only works out a fork's conversation and where its targets may come from. The other checkers then hold
it to those, and to its own grants and approvals, like any run.
"""

from collections import defaultdict

from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require


class Forks(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.points = defaultdict(list)
        """By run: each state of its conversation that a fork may go on from, with its event's position."""

    def after_event(self, run):
        root, points = run.agents.get("g1"), self.points[run]
        if not root or root.is_held_by_checks or not all(call.settled for call in root.own_calls.values()):
            return
        if not points or points[-1][1].messages < root.exchange.messages:
            points.append((run.events, root.exchange))

    def run_requested(self, run, event):
        wish = run.wish
        if not (original := self.books.runs.get(wish.get("original"))):
            return
        require(wish["user"] == original.wish["user"], "Forked", f"{wish['user']} forked {original.id}")
        require(run.dry or not original.dry, "Forked", f"{run.id} takes a dry fork's calls for real")
        at, root = wish["at"] or 0, original.agents.get("g1")
        points = [point for point in self.points[original] if point[0] <= at]
        run.copied, run.copied_sources = original.past, original.sources_before
        run.first_turn = original.turn_before
        if wish["is_new"] and points and not (root.withdrawn and root.ended_at <= at):
            position, exchange = points[-1]
            run.copied.append(exchange)
            run.copied_sources += original.sources_up_to(position)
            run.first_turn = exchange.turn
            self.seen["a fork answered a new prompt after its original's"] += 1
        elif not wish["is_new"] and (unanswered := [point for point in points if not point[1].is_answered]):
            position, exchange = unanswered[-1]
            if exchange.messages > 1:
                run.progress, run.progress_sources = exchange, original.sources_up_to(position)
                self.seen["a fork went on from the middle of a run"] += 1
        self.seen["a fork was forked"] += "original" in original.wish

    def on_effect(self, fact):
        run = self.books.runs.get(fact.run)
        require(not (run and run.dry), "Forked", f"{fact.tool} ran in the dry fork {fact.run}")

    def call_returned(self, run, event):
        call = run.calls[event["call"]]
        call.returned = {name: event.get(name) for name in ("result", "code", "message")}
        call.returned_at = self.books.append.tick
        if not run.dry:
            return
        original, what = self.books.runs[run.wish["original"]], f"{call.id} of the dry fork {run.id}"
        equal = [
            other
            for other in original.calls.values()
            if other.returned and (other.tool, other.arguments) == (call.tool, call.arguments)
        ]
        if same := [other for other in equal if other.returned == call.returned]:
            call.outcomes = same[0].outcomes
            self.seen["a dry call got its recorded result"] += 1
        else:
            require(event.get("code") == 501, "Forked", f"{what} got {call.returned}, which is not its own")
            missed = any(other.returned_at < self.books.wishes[run.id][0].tick for other in equal)
            require(not missed, "Allowed", f"{what} did not get the result that was recorded")
            self.seen["a dry call had no recorded result"] += 1

    def on_inbox(self, fact):
        for run, call in fact.calls:
            require(not self.books.runs[run].dry, "Forked", f"{call} of the dry fork {run} is in an inbox")
