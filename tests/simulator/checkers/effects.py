"""What tools and lookups saw, and what became of them."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.ledger import Effect
from tests.simulator.checkers.naive import require

PROMPT_START_SECONDS = 0.031
"""An allowed call starts once its append is acknowledged. Any longer wait would leave its check stale."""


class Effects(Checker):
    def on_effect(self, fact):
        run = self.books.runs.get(fact.run)
        call = run and run.calls.get(fact.key.removeprefix(f"{fact.run}:"))
        require(call, "Recorded", f"{fact.tool} ran as {fact.key}, which is no saved call")
        safe = call.plan and (call.plan.read_only or call.plan.idempotent)
        require(safe or not call.started, "Once", f"{fact.key}, {fact.tool}, had its effect twice")
        permits = [append for append in call.permits if append.process is fact.process]
        require(permits, "Recorded", f"{fact.key}, {fact.tool}, ran before the decision was saved")
        call.permits.remove(permits[-1])
        waited = fact.time - permits[-1].time
        require(
            waited <= PROMPT_START_SECONDS, "Revoked", f"{fact.key} waited {waited:.3f} s after its check"
        )
        same = (fact.tool, fact.arguments) == (call.tool, call.arguments)
        require(same, "Checked", f"{fact.key} ran {fact.tool}({fact.arguments}), not on {call.arguments}")
        self._check_identity(run.id, run.wish, fact.identity)
        call.started, self.books.effects[fact.tick] = True, Effect(run, call, permits[-1], fact.time)
        self.seen["a call ran"] += 1
        self.seen["a call ran with no user"] += not run.user
        self.seen["a call ran in a trial"] += run.wish["trial"]

    def on_outcome(self, fact):
        effect = self.books.effects[fact.effect]
        run, call = effect.run, effect.call
        self._check_identity(run.id, run.wish, fact.identity, scribble=call.tool)
        call.outcomes.append(fact)
        finished = not call.plan.read_only and not effect.cancelled
        self.seen["a write finished after its driver lost the run"] += (
            finished and fact.process is not run.driver
        )

    def on_cancelled(self, fact):
        """A write is stopped half-way only by its timeout, by its grant's end, or because someone asked."""
        effect = self.books.effects[fact.effect]
        run, call, effect.cancelled = effect.run, effect.call, True
        fair = (
            call.plan.read_only
            or fact.time - effect.time >= run.code.limits["tool_seconds"] - 1e-6
            or call.agent.ended in ("revoked", "cancelled", "expired")
            or call.agent.authority.deadline <= fact.clock + sc.MAX_SKEW_SECONDS
            or fact.process in self.books.closing
            or run.wish["prompt"] in self.books.left
        )
        require(fair, "Once", f"the write {call.id} of {run.id} was cancelled half-way")

    def on_lookup(self, fact):
        run = self.books.runs.get(fact.run)  # an entry agent's lookup comes before its run is saved
        number = fact.identity["context"]["private"]
        wishes = (asked[0].wish for asked in self.books.wishes.values())
        wish = run.wish if run else next(w for w in wishes if w["context"]["private"] == number)
        identity = fact.identity
        is_first = fact.object == sc.BETA and identity["caller"] in ("ask", "ask_again", "fork")
        if is_first or identity["caller"] == "answer":  # those and an edit's are part of the caller's request
            identity = identity | {"caller": None}
        self._check_identity(fact.run, wish, identity)

    def _check_identity(self, run_id, wish, identity, **own_changes):
        user, context = wish["user"], wish["context"] | own_changes
        tenant = user[0] if user else "default"
        due = {"user": user, "tenant": tenant, "ambient": user, "context": context, "caller": None}
        require(identity == due, "Isolated", f"user code in {run_id} saw {identity}, not {due}")
