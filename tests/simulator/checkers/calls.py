"""The events of a call: its check, its approval, its verdict and its result."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.ledger import orders_of
from tests.simulator.checkers.naive import has, require
from tests.simulator.checkers.objections import UNASKED, Objections


class Calls(Checker):
    def call_prepared(self, run, event):
        call = run.calls[event["call"]]
        self.books.require_fresh(run, call.since)
        for permission in event.get("withheld", ()):
            answers = Objections(self.books, run, call).host_on(permission)
            require(False in answers, "Allowed", f"the host never withheld {permission} for {call.id}")
            run.withheld.add(permission)
            self.seen["the host withheld a permission"] += 1
            self.seen["the host withheld a permission from a wildcard"] += sc.EVERYTHING in run.permissions

    def _needs_approval(self, call):
        """`Targets` answers for the tools that take known targets."""
        small = call.arguments.get("amount", sc.NO_APPROVAL_UP_TO + 1) <= sc.NO_APPROVAL_UP_TO
        return call.plan.approval and not small and not call.approved

    def call_allowed(self, run, event):
        call = run.calls[event["call"]]
        Objections(self.books, run, call).require_none()
        unapproved = not call.plan.known and self._needs_approval(call)
        require(not unapproved, "Checked", f"{call.id} of {run.id} went ahead unapproved")
        if call.allowed:
            safe = call.plan.read_only or call.plan.idempotent
            require(safe, "Once", f"{call.id} of {run.id} was tried again, and {call.tool} writes")
            self.seen["a safe call was retried"] += 1
        else:
            for payer in call.agent.lineage:
                payer.calls_spent += 1
                payer.amount_spent += max(0, call.arguments.get("amount", 0))
        call.allowed += 1
        call.permits.append(self.books.append)
        call.since = self.books.append
        self.seen["an edited call was allowed"] += call.edited
        self.seen["an approved call was allowed"] += call.approved
        self.seen["a call outlived its tool's wording"] += call.wording != run.driver.wording
        self.seen["an agent's lookup was made again"] += bool(run.input.get("agent_lookups"))
        for order in orders_of(call.plan, call.arguments):
            loans = run.graph.viewer(run.user, order, run.now, call.arguments)
            terms = run.graph.tuples.get((run.user, "reader", order))
            self.seen["a call met a condition"] += bool(terms) and loans == 0
            self.seen["a call rested on a lookup"] += loans is None and not run.wish["trial"]
            self.seen["a call rested on a loan"] += loans == 1
            self.seen["a call rested on a loan that was passed on"] += loans == 2

    def call_denied(self, run, event):
        call, cause = run.calls[event["call"]], run.input
        require(not call.settled, "Results", f"{call.id} of {run.id} was denied after it had a result")
        why = run.why_stopped(call.agent, run.now)
        if not why and call.waits_until and not call.approved:
            rejected = cause["type"] == "approval.answered" and cause["call"] == call.id
            if call.waits_until <= run.now:
                why = "approval expired"
            elif rejected and not cause["approved"] and not self._unfit(run, call):
                why = "rejected"
        if not why and event["reason"] == "quota":
            why = self.books.accounts.why_denied(run, call)
        reasons = [why] if why else Objections(self.books, run, call).all()
        why = next((reason for reason in reasons if reason not in UNASKED), None)
        what = f"{call.id} of {run.id}, {call.tool}({call.arguments})"
        require(why, "Allowed", f"{what}, was denied: {event['reason']}, {event.get('detail')}")
        self._check_outage(run, event, reasons, what)
        self._check_objects(run, call, event, what)
        call.settled = True
        self.seen[f"denied: {why}"] += 1
        self.seen["denied after its approval"] += call.approved
        self.seen["denied after its approval, for an agent's sake"] += call.approved and "was lost" in why
        self.seen["denied for an ancestor's sake"] += "ancestor" in why
        self.seen["a retry was denied"] += bool(call.allowed)

    def _check_outage(self, run, denial, reasons, what):
        """The host's silence must not pass for a lack of rights."""
        reason = denial["reason"]
        if reasons in (["no answer"], ["no lookup"]):
            require(reason == "host_unavailable", "Explained", f"{what} met an outage, logged as {reason}")
        if run.outage:
            require(reason != "permission", "Explained", f"{what} is said to lack what the host never told")
            self.seen["denied for an outage at the run's start"] += reason == "host_unavailable"

    def _check_objects(self, run, call, denial, what):
        """An auditor finds a denied call by the orders that it names, even if its tool was hidden."""
        plan, hidden = run.code.tools.get(call.tool), call.tool not in call.shown
        if not (plan and plan.viewer_of) or call.arguments is None or call.spoilt:
            return
        logged, named = set(denial.get("objects", ())), set(orders_of(plan, call.arguments))
        if run.rules == 1:
            require(not (hidden and logged), "Current", f"{what} lists its objects, as only rules 2 do")
        elif '" ' not in call.raw:  # only the tool's own types could tell that " 7 " means 7
            require(logged == named, "Explained", f"the denial of {what} lists {sorted(logged)}")
            self.seen["a hidden call's denial named its objects"] += hidden

    def call_returned(self, run, event):
        call = run.calls[event["call"]]
        require(call.started or run.dry, "Results", f"{call.id} of {run.id} has a result, and never ran")
        self.seen["a result came too late for the model"] += call.settled
        if call.outcomes:
            self.books.require_fresh(run, call.outcomes[0])
        call.settled = True

    def call_interrupted(self, run, event):
        call = run.calls[event["call"]]
        require(not call.settled, "Results", f"{call.id} of {run.id} was interrupted after it had a result")
        call.settled = event["outcome"] != "retry"
        self.seen[f"interrupted: {event['outcome']}"] += 1

    def approval_requested(self, run, event):
        call = run.calls[event["call"]]
        Objections(self.books, run, call).require_none()
        needed = call.plan.known or self._needs_approval(call)
        require(needed, "Allowed", f"{call.id} of {run.id} waits, and needs no approval")
        call.waits_until = run.now + sc.APPROVAL_SECONDS
        self.seen["a sub-agent waited for approval"] += bool(call.agent.parent)

    def approval_answered(self, run, event):
        by = event["by"].get("tenant", "default"), event["by"]["id"]
        answer = run.id, event["call"], by, event["approved"]
        require(answer in self.books.answering, "Checked", f"nobody gave the answer {answer}")
        self.books.require_fresh(run, self.books.answering[answer])

    def _unfit(self, run, call):
        by = run.input["by"]
        tenant, user = by.get("tenant", "default"), by["id"]
        if tenant != run.tenant or user == run.user:
            return "the requester, or a stranger"
        if not has(self.books.permissions[tenant, user], sc.APPROVE):
            return "no permission"
        if (
            call.plan.auditor
            and (user, "auditor", f"order:{call.arguments['order_id']}") not in run.graph.tuples
        ):
            return "no auditor"
        return None

    def approval_granted(self, run, event):
        call, cause = run.calls[event["call"]], run.input
        given = cause["type"] == "approval.answered" and cause["call"] == call.id and cause["approved"]
        require(given and not call.approved, "Checked", f"nobody approved {call.id} of {run.id}")
        why = self._unfit(run, call) or (call.waits_until <= run.now and "too late")
        require(not why, "Checked", f"{cause['by']['id']} approved {call.id} of {run.id}: {why}")
        call.approved, call.since = True, self.books.append

    def approval_refused(self, run, event):
        call = run.calls[event["call"]]
        why = self._unfit(run, call)
        if not why and (why := self.books.edits.why_refused(run, call)):
            self.seen["an edit was refused"] += 1
        if not why and self.books.append.process.has_source:
            asked = [f for f in self.trace[: self.books.append.tick] if f.kind == "permissions"]
            why = any(f.answer is None and f.wanted == [sc.APPROVE] for f in asked) and "no answer"
        require(why, "Allowed", f"a fit approver of {event['call']} in {run.id} was refused")
        self.seen[f"an approver was refused: {why}"] += 1
