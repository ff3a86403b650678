"""All that speaks against starting a call, by the ledger and by what the host really said."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.ledger import orders_of
from tests.simulator.checkers.naive import require

GUARANTEE_OF = {
    **dict.fromkeys(["no user", "no answer", "no lookup"], "Closed"),
    **dict.fromkeys(["widening", "budget of calls", "total"], "Narrower"),
}
UNASKED = ("not confirmed", "lookup not made")
"""The host was never asked. That bars a call from starting, and is no excuse for denying it."""


class Objections:
    def __init__(self, books, run, call):
        self.books, self.run, self.call = books, run, call
        self.prepared = run.input["type"] == "call.prepared" and run.input["call"] == call.id

    def require_none(self):
        run, call = self.run, self.call
        run.require_live(call.agent, f"{call.id} went ahead")
        what = f"{call.id} of {run.id}, {call.tool}({call.arguments}), went ahead"
        require(self.prepared, "Checked", f"{what} with no check of its own")
        require(not call.settled and not call.child, "Once", f"{what} after its end")
        why = next(iter(self.all()), None)
        require(not why, GUARANTEE_OF.get(why, "Checked"), f"{what}: {why}")

    def all(self):
        if why := self._unfit_to_judge():
            return [why]
        if not self.prepared:
            return []
        run, call = self.run, self.call
        if call.tool == "delegate":
            name = call.arguments["agent"]
            permission, own = run.code.agents[name].permission, self._to_delegating(name)
        elif call.tool == sc.ASK:
            permission, own = None, None
        else:
            payers = [] if call.allowed else call.agent.lineage
            permission = call.plan.permission
            own = run.hindrance(call.agent.authority, payers, call.tool, call.arguments, self._lookups())
        chain = run.chain_hindrances(call.agent, self._agent_lookups())
        found = [why for why in (*chain, own, self._unconfirmed(permission)) if why]
        if "no lookup" in found:  # last, since the host isn't asked about a call that is sure to be denied
            found = [why for why in found if why != "no lookup"]
            found.append("no lookup" if self._a_lookup_failed() else "lookup not made")
        return found

    def _unfit_to_judge(self):
        call, code = self.call, self.run.code
        if call.spoilt:
            return "spoilt reply"
        if call.tool not in call.shown:
            return "not shown"
        if call.arguments is None:
            return "broken arguments"
        plan = code.agents[call.agent.name]
        if call.tool == "delegate":
            offered = call.shown["delegate"].parameters["properties"]["agent"]["enum"]
            if call.arguments["agent"] not in offered:
                return "not shown"
            return None if call.arguments["agent"] in plan.delegates else "sub-agent gone"
        if call.tool == sc.ASK:
            return None if plan.asks else "no longer asks"
        if code.tools.get(call.tool) != call.plan or call.tool not in plan.tools:
            return "changed tool"
        if self.run.rules == 1 and self.run.driver.wording != call.wording:
            return "reworded tool"
        return None

    def _to_delegating(self, name):
        run, held, asked = self.run, self.call.agent.authority, self.call.arguments
        if len(run.agents) >= run.code.limits["max_agents"]:
            return "too many agents"
        if not held.depth or any(tool not in held.tools for tool in asked.get("tools", ())):
            return "widening"
        if not held.passed_to(run.code, name, run.now).fits(asked):
            return "names nothing"
        why = run.agent_hindrance(name, self._lookups())
        return "sub-agent not allowed" if why in ("permission", "relation") else why

    def _unconfirmed(self, permission):
        """Why the host's word is lacking on the call's own permission, or on one that its agents need."""
        run, call = self.run, self.call
        if not (run.driver.has_source and run.user):
            return None
        needed = sorted({permission, *run.chain_permissions(call.agent)} - {None})
        answers = [self.host_on(name) for name in needed]
        if run.input.get("unanswered"):
            return "no answer" if any(None in given for given in answers) else None
        for given in answers:
            if True not in given:
                return "no answer" if None in given else "not confirmed"
        return None

    def host_on(self, permission):
        """What the host has said since the check had to begin: yes, no, or None for no answer."""
        run = self.run
        return [
            None if fact.answer is None else permission in fact.answer
            for fact in self.books.since(self.call.since, "permissions")
            if fact.user == run.wish["user"] and permission in fact.wanted and fact.process is run.driver
        ]

    def _lookups(self):
        return self._verified(self.run.input.get("lookups", {}))

    def _agent_lookups(self):
        logged = self.run.input.get("agent_lookups", {})
        return {agent: self._verified(lookups) for agent, lookups in logged.items()}

    def _verified(self, logged):
        return self.books.verified_lookups(self.call.since, self.run.id, logged)

    def _a_lookup_failed(self):
        call = self.call
        orders = orders_of(call.plan, call.arguments) if call.plan else []
        answers = (self.books.lookup_answers(call.since, self.run.id, name) for name in [sc.BETA, *orders])
        return any(None in given for given in answers)
