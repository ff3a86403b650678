"""What outside callers were told."""

import json

from tests.simulator.checkers.callers import Callers
from tests.simulator.checkers.naive import require
from tests.simulator.checkers.requests import Requests
from tests.simulator.gates.checkers.ledger import calls_below, gate_of, is_repeat_of


class GateCallers(Callers):
    def on_prompted(self, fact):
        logged = fact.text in gate_of(self.books.runs[fact.run]).prompts
        require(logged, "Recorded", f"{fact.text} was accepted by {fact.run}, and is not in its log")

    def on_finished(self, fact):
        run = self.books.runs[fact.run]
        for agent in run.agents.values():
            under = any(above.id == fact.grant for above in agent.lineage)
            require(agent.ended or not under, "Recorded", f"{agent.id} of {run.id} outlived `finish`")


class Replies(Requests):
    def __init__(self, books):
        super().__init__(books)
        self.settled_at, self.approved_at = {}, {}
        """By call: the step at which it got its first result, and its approval."""

    def call_denied(self, run, event):
        if (call := run.calls[event["call"]]).settled:
            self.settled_at.setdefault(call, self.books.append.tick)

    call_returned = call_interrupted = call_denied

    def approval_granted(self, run, event):
        self.approved_at[run.calls[event["call"]]] = self.books.append.tick

    def _keyed_call(self, asking):
        return gate_of(self.books.runs[asking.run]).keys.get((asking.grant, asking.call.key))

    def on_replied(self, fact):
        asking, reply = self.trace[fact.asked], fact.reply
        call = self.books.runs[asking.run].calls.get(reply.id)
        what = f"{reply.id} of {asking.run}"
        require(call, "Recorded", f"a caller heard of {what}, which is not saved")
        require(is_repeat_of(asking, call), "Once", f"{asking.call} got the reply to {what}")
        if reply.status == "waiting":
            self._check_waiting(asking, call, reply, what)
            return
        require(call.settled, "Recorded", f"a caller got a result of {what} before it was saved")
        content = json.loads(reply.content)
        agrees = (reply.status == "ok") == (content["status"] == "SUCCESS") and reply.code == content.get(
            "code"
        )
        require(agrees, "Results", f"{what} is reported as {reply}")
        if call.tool != "delegate" or call.child:
            self._check_result(call, content)
        denied_after_write = reply.status == "denied" and call.started and not call.plan.read_only
        require(not denied_after_write, "Once", f"{what} is reported as denied, and may have had its effect")
        require({*call.told} <= {reply.content}, "Once", f"{what} has two results: {call.told[:1]}, {reply}")
        if call.told and call.request.key is None and reply.status == "ok" and not self.books.unlocked:
            require(False, "Once", f"two callers without a key got the one success of {what}")
        self.seen["a key gave its recorded reply"] += bool(call.told and call.request.key)
        self.seen["a caller heard that the outcome is unknown"] += reply.code == 504 and call.started
        self.seen["an approved call ran without a key"] += (
            call.approved and call.started and not call.request.key
        )
        call.told.append(reply.content)

    def _check_waiting(self, asking, call, reply, what):
        """It has to have been true at some moment since the caller asked."""

        def waited(below):
            answered_at = self.approved_at.get(below, self.settled_at.get(below))
            return below.waits_until and (answered_at is None or answered_at > asking.tick)

        possible = {below.id for below in calls_below(call) if waited(below)}
        true = reply.pending and {*reply.pending} <= possible
        require(true, "Allowed", f"{what} is said to wait for {reply.pending}")
        self.seen["a caller was told to wait"] += 1

    def on_delegated(self, fact):
        asking = self.trace[fact.asked]
        call = self._keyed_call(asking)
        own = call and call.child and call.child.id == fact.grant
        require(own, "Narrower", f"{asking.call} was given the gate {fact.grant}")

    def on_no_reply(self, fact):
        asking = self.trace[fact.asked]
        call = self._keyed_call(asking)
        if fact.how == "conflict" and fact.process not in self.books.closing:
            require(call and not is_repeat_of(asking, call), "Allowed", f"{asking.call} met: {fact.message}")
            self.seen["a key was refused for another call"] += 1
        elif fact.how == "forbidden":
            denied = call and call.settled and not call.child
            require(denied, "Allowed", f"{asking.call} met: {fact.message}")
        self.seen["a caller went away"] += fact.how == "left"
