"""What people asked for, and what they were told."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.ledger import name_of
from tests.simulator.checkers.naive import Violation, has, require


class Callers(Checker):
    def on_bug(self, fact):
        raise Violation("Errors", f"{fact.action} raised {fact.error!r}")

    def on_told_to_upgrade(self, fact):
        newer = any(run.rules > fact.process.rules for run in self.books.runs.values())
        require(newer, "Errors", f"{fact.action} raised {fact.error!r}, and no run has newer rules")
        self.seen["an older program refused a run under newer rules"] += 1

    def on_refused(self, fact):
        self.seen[f"refused with {type(fact.error).__name__}"] += 1

    def on_wish(self, fact):
        self.books.wishes[name_of(fact.wish)].append(fact)

    def on_left(self, fact):
        self.books.left.add(fact.prompt)
        self.seen["a caller went away"] += 1

    def on_told(self, fact):
        run = self.books.runs.get(fact.run)
        require(run and fact.length <= run.events, "Recorded", f"a caller saw unsaved events of {fact.run}")
        require(fact.asked == fact.prompt == run.wish["prompt"], "Isolated", "a caller got another's run")
        if fact.status in ("completed", "failed", "cancelled"):
            require(fact.status == run.status, "Recorded", f"{run.id} was reported {fact.status}, unsaved")
        elif fact.settled:
            require(fact.status == "waiting", "Ends", f"{run.id} was handed back while {fact.status}")

    def on_related(self, fact):
        graphs = self.books.graphs[fact.tenant]
        require(fact.revision < len(graphs), "Recorded", f"revision {fact.revision} was never saved")
        graph, asked = graphs[fact.revision], vars(fact)
        kept = (
            all(graph.tuples.get(item[:3]) == item[3:] for item in asked.get("write", ()))
            and graph.tuples.keys().isdisjoint(asked.get("delete", ()))
            and asked.get("withdraw") not in graph.loans
            and ("lend" not in asked or fact.lend in graph.loans)
        )
        require(kept, "Revoked", f"revision {fact.revision} of {fact.tenant} lacks the change that made it")
        self.books.returned[fact.tenant].append(fact)
        self.seen["a loan was withdrawn"] += "withdraw" in asked

    def on_stopped(self, fact):
        run = self.books.runs[fact.run]
        for agent in run.agents.values():
            under = any(above.id == fact.grant for above in agent.lineage)
            require(agent.ended or not under, "Revoked", f"{agent.id} of {run.id} outlived its revocation")
        require(run.status or fact.grant != "g1", "Revoked", f"{run.id} outlived its cancellation")

    def on_answering(self, fact):
        self.books.answering.setdefault((fact.run, fact.call, fact.by, fact.approved), fact)

    def on_answered(self, fact):
        call = self.books.runs[fact.run].calls[fact.call]
        taken = call.approved if fact.approved else call.settled
        require(taken, "Recorded", f"the answer to {call.id} of {fact.run} was accepted, and had no effect")

    def on_inbox(self, fact):
        for run, call in fact.calls:
            owner = self.books.runs[run]
            fit = owner.tenant == fact.by[0] and owner.user != fact.by[1]
            fit = fit and has(self.books.permissions[fact.by], sc.APPROVE)
            require(fit, "Isolated", f"{call} of {run} is in the inbox of {fact.by}")
