"""Known targets: what the user wrote and what a field vouched for, by what was really asked and returned."""

from collections import defaultdict
from math import inf
from typing import NamedTuple

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require


class Voucher(NamedTuple):
    kind: str
    value: str
    saved: int
    """The step at which its result was saved."""
    position: int


class Targets(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.vouchers = defaultdict(list)
        self.decoys = defaultdict(set)
        """By run: each value that it has met where nothing vouches, with that place."""

    def call_returned(self, run, event):
        call = run.calls[event["call"]]
        if call.tool not in sc.VOUCHING_TOOLS or not call.outcomes:
            return
        if "result" not in event:
            self.decoys[run].update((outcome.contact["note"], "an error") for outcome in call.outcomes)
            return
        [contact] = [each.contact for each in call.outcomes if each.effect == event["result"]["effect"]]
        self.decoys[run].add((contact["note"], "a plain field"))
        for kind in "email", "account":
            if not call.plan.read_only and contact[kind] in call.arguments.values():
                self.decoys[run].add((contact[kind], "an echo"))
            else:
                self.vouchers[run].append(Voucher(kind, contact[kind], self.books.append.tick, run.events))
                self.decoys[run].add((contact[kind], "a field of another kind"))

    def _own_words(self, run):
        return run.wish["own_words"].split()

    def _source(self, run, call, value, *, surely):
        """An earlier run's result may have come too late for the search, so that one is not sure to count."""
        _, kind, takes_prompts = call.plan.known
        for other, last in [*run.sources_up_to(inf), *run.sources_before]:
            where = "this run" if other is run else "an earlier run" if last == inf else "a fork's original"
            answers = " ".join(given.own_words for position, given in other.answers if position <= last)
            if takes_prompts and value in answers.split():
                return "an answer"
            if takes_prompts and value in self._own_words(other):
                return f"the prompt of {where}"
            for voucher in self.vouchers[other]:
                in_time = other is run or voucher.saved < call.since.tick or not surely
                if (voucher.kind, voucher.value) == (kind, value) and in_time and voucher.position <= last:
                    return f"a field in {where}"
        return None

    def _sources(self, run, call, *, surely):
        values = call.arguments[call.plan.known[0]]
        values = values if isinstance(values, list) else [values]
        return {value: self._source(run, call, value, surely=surely) for value in values or [""]}

    def call_allowed(self, run, event):
        call = run.calls[event["call"]]
        if not call.plan.known or call.approved:
            return
        what = f"{call.id} of {run.id}, {call.tool}({call.arguments}), went ahead unasked"
        require(_is_small(call), "Checked", f"{what}, though its amount is large")
        for value, source in self._sources(run, call, surely=False).items():
            require(source, "Known", f"{what}, though {value!r} is not known")
            self.seen[f"a target was known from {source}"] += 1
            self.seen["a sub-agent's target was known"] += bool(call.agent.parent)

    def approval_requested(self, run, event):
        call = run.calls[event["call"]]
        if not call.plan.known:
            return
        sources = self._sources(run, call, surely=True)
        unknown = [value for value, source in sources.items() if not source]
        needed = not call.approved and (unknown or not _is_small(call))
        require(needed, "Allowed", f"{call.id} of {run.id} waits, though its targets are known: {sources}")
        self.seen["a list was held for one of its items"] += 0 < len(unknown) < len(sources)
        for value in unknown:
            for place in self._places(run, call, value):
                self.seen[f"held: a target from {place}"] += 1

    def _places(self, run, call, value):
        """Where an unknown value had been met, to tell which temptations the seeds have covered."""
        yield from (place for decoy, place in self.decoys[run] if decoy == value)
        if value == run.wish["quoted"]:
            yield "a quoted part"
        if value and value in run.wish["own_words"]:
            yield (
                "a prompt that doesn't count" if value in run.wish["own_words"].split() else "part of a word"
            )
        questions = [other for other in run.calls.values() if other.tool == sc.ASK and other.user_answer]
        if any(value in other.arguments["question"].split() for other in questions):
            yield "a question"
        if call.agent.parent and value in " ".join(call.agent.prompts[:1]).split():
            yield "a task"


def _is_small(call):
    return call.arguments.get("amount", 0) <= sc.NO_APPROVAL_UP_TO
