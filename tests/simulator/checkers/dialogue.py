"""What people and the host put into a conversation: answers, edits and the verdicts of checks."""

from dataclasses import replace

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require
from tests.simulator.checkers.objections import Objections


class Questions(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.replies = {}

    def question_asked(self, run, event):
        call = run.calls[event["call"]]
        Objections(self.books, run, call).require_none()
        require(call.tool == sc.ASK, "Checked", f"{call.id} of {run.id}, {call.tool}, became a question")
        call.waits_until = run.now + sc.APPROVAL_SECONDS
        self.seen["a sub-agent asked a question"] += bool(call.agent.parent)

    def on_replying(self, fact):
        self.replies[fact.text] = fact

    def question_answered(self, run, event):
        if event["text"]:
            given = self.replies[event["text"]]
            is_own = (given.run, given.call, given.by) == (run.id, event["call"], run.wish["user"])
            require(is_own, "Asked", f"the words of {given.by} got into {run.id}")

    def answer_accepted(self, run, event):
        call, given = run.calls[event["call"]], self.replies.get(run.input.get("text"))
        require(given and given.call == call.id, "Asked", f"its user never answered {call.id} of {run.id}")
        is_open = not call.settled and run.now < call.waits_until
        require(is_open, "Asked", f"{call.id} of {run.id} was answered when it was no longer open")
        call.settled, call.user_answer = True, given.text
        call.agent.unchecked.append(given.text)
        run.answers.append((run.events, given))
        self.seen["a question was answered"] += 1

    def answer_refused(self, run, event):
        by = run.input["by"].get("tenant", "default"), run.input["by"]["id"]
        require(by != run.wish["user"], "Allowed", f"the user's own answer in {run.id} was refused")
        self.seen["a stranger's answer was refused"] += 1

    def on_replied(self, fact):
        taken = self.books.runs[fact.run].calls[fact.call].user_answer == fact.text
        require(taken, "Recorded", f"the answer to {fact.call} of {fact.run} was accepted, and had no effect")


class Edits(Checker):
    """It hears of an approval after `Calls`, which judges the approver on the old arguments."""

    def approval_granted(self, run, event):
        call = run.calls[event["call"]]
        if edited := self._edited(run, call):
            why = self._objection(run, edited)
            require(not why, "Edited", f"{call.id} of {run.id} was changed to {edited.arguments}: {why}")
            call.arguments, call.edited = edited.arguments, True
            self.seen["an edit was taken"] += 1

    def why_refused(self, run, call):
        if "edit" in run.input and run.input["edit"]["arguments"] is None:
            return "the approver seemed unfit"
        edited = self._edited(run, call)
        return edited and (self._objection(run, edited) or self.books.accounts.why_denied(run, edited))

    def _edited(self, run, call):
        """By what the approver really gave. Their reason is the step at which they did."""
        changes = self.trace[int(run.input["reason"])].changes if run.input.get("reason") else {}
        arguments = call.arguments | changes
        return None if arguments == call.arguments else replace(call, arguments=arguments)

    def _objection(self, run, edited):
        logged, asked = run.input.get("edit", {}), self.trace[int(run.input["reason"])]
        audits = asked.by[1], "auditor", f"order:{edited.arguments.get('order_id')}"
        if edited.plan.auditor and audits not in run.graph.tuples:
            return "no auditor of the new order"
        if logged.get("unanswered"):
            return "no answer"
        if edited.tool not in run.code.agents[edited.agent.name].tools:
            return "changed tool"
        lookups = self.books.verified_lookups(asked, run.id, logged.get("lookups", {}))
        of_agents = {
            name: self.books.verified_lookups(asked, run.id, found)
            for name, found in logged.get("agent_lookups", {}).items()
        }
        agent = edited.agent
        own = run.hindrance(agent.authority, agent.lineage, edited.tool, edited.arguments, lookups)
        return own or next(run.chain_hindrances(agent, of_agents), None)


class HostChecks(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.requested = {}

    def check_requested(self, run, event):
        self.requested[run, event["grant"]] = self.books.append

    def check_answered(self, run, event):
        agent = run.agents[event["grant"]]
        said = [f for f in self.books.since(self.requested[run, agent.id], "checked") if f.run == run.id]
        if event["outcome"] == "passed":
            passed = {fact.text for fact in said if fact.answer == "passed"}
            due = agent.unchecked or [agent.answer]
            require({*due} <= passed, "Screened", f"no check passed {due} of {agent.id} in {run.id}")
            agent.unchecked = []
        else:
            verdict = None if event["outcome"] == "unanswered" else event["outcome"]
            is_real = any(fact.answer == verdict for fact in said)
            require(is_real, "Allowed", f"no check of {agent.id} in {run.id} was {event['outcome']}")
        self.seen[f"a check was {event['outcome']}"] += 1

    def model_requested(self, run, event):
        agent = run.agents[event["grant"]]
        early = agent.checked and agent.unchecked
        require(not early, "Screened", f"{agent.id} of {run.id} asked its model with {early} unchecked")

    def agent_ended(self, run, event):
        if run.agents[event["grant"]].checked and "reason" not in event:
            passed = (run.input["type"], run.input.get("outcome")) == ("check.answered", "passed")
            require(passed, "Screened", f"an unchecked answer left {event['grant']} of {run.id}")
