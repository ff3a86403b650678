"""The events that a gate shares with any run, where they mean something else."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.agents import Agents
from tests.simulator.checkers.calls import Calls
from tests.simulator.checkers.naive import has, require
from tests.simulator.checkers.objections import Objections
from tests.simulator.checkers.runs import Runs
from tests.simulator.checkers.targets import Targets
from tests.simulator.gates.checkers.ledger import OutsideCall, decisions_on, gate_of, outside_call_above


class GateRuns(Runs):
    late_events = (*Runs.late_events, "call.opened", "call.claimed", "call.denied")

    def take_input(self, run, event):
        """Any process may append, and lifetimes run on the clock."""
        run.driver, run.active_at = self.books.append.process, event["at"]
        run.drivers.add(run.driver)
        super().take_input(run, event)

    def gate_opened(self, run, event):
        self.seen["a gate moved to changed code"] += run.code is not run.driver.code
        run.code = run.driver.code
        for permission in event.get("withheld", ()):
            lost = any(not has(held, permission) for held in self._permissions_given(run, run.driver))
            require(lost, "Allowed", f"{run.id} lost {permission}, which its user always had")
            run.withheld.add(permission)
            self.seen["a gate was opened again with fewer permissions"] += 1

    def _permissions_given(self, run, process):
        if process.has_source:
            asked = [fact for fact in self.trace if fact.kind == "permissions" and fact.process is process]
            return [
                fact.answer for fact in asked if fact.user == run.wish["user"] and fact.answer is not None
            ]
        return [fact.permissions for fact in self.books.wishes[run.wish["prompt"]] if fact.process is process]

    def on_opened(self, fact):
        run, asked = self.books.runs.get(fact.run), self.trace[fact.asked]
        require(run and run.agents, "Recorded", f"a caller got the gate {fact.run}, which is not saved")
        if run.user and not fact.process.has_source:
            code = fact.process.code
            for permission in {code.tools[tool].permission for tool in code.reachable(run.wish["agent"])}:
                kept = run.holds(permission) and not has(asked.permissions, permission)
                require(not kept, "Revoked", f"{run.id} kept {permission}, which its user has lost")

    def gate_summarized(self, run, event):
        self.seen["a summary was written"] += 1
        self.seen["a summary held an approved call"] += bool(event["approved"])

    def user_prompted(self, run, event):
        gate_of(run).prompts.append(event["prompt"])

    def run_waiting(self, run, event):
        require(False, "Ends", f"the gate {run.id} was parked")

    def run_resumed(self, run, event):
        require(False, "Once", f"the gate {run.id} was given a driver")


def is_finishing(run, agent):
    """Whether the current input finishes this agent, or one above it."""
    cause = run.input
    return cause["type"] == "agent.finished" and any(above.id == cause["grant"] for above in agent.lineage)


class GateAgents(Agents):
    def grant_issued(self, run, event):
        super().grant_issued(run, event)
        call = run.calls.get(event.get("call"))
        if call is None or (isinstance(call, OutsideCall) and call.request.outside):
            gate_of(run).outside_agents.add(event["grant"]["id"])
            if call:
                call.holder = None
                self.seen["a child gate was made"] += 1
        else:
            self.seen["one of our agents worked under a gate"] += 1

    def model_requested(self, run, event):
        """The holder asks the model, whichever process appended the decision."""
        is_outside = event["grant"] in gate_of(run).outside_agents
        require(not is_outside, "Recorded", f"a model was asked for an outside agent of {run.id}")
        appender, run.driver = run.driver, outside_call_above(run.agents[event["grant"]]).holder
        super().model_requested(run, event)
        run.driver = appender

    def agent_ended(self, run, event):
        agent = run.agents[event["grant"]]
        if not is_finishing(run, agent) or event.get("reason") not in (None, "finished"):
            super().agent_ended(run, event)
            return
        require(not agent.ended, "Allowed", f"{agent.id} of {run.id} ended twice")
        for call in run.calls.values():
            require(call.settled or call.agent is not agent, "Results", f"{call.id} outlived its agent")
            call.settled = call.settled or call.child is agent
        agent.ended, agent.ended_at = event.get("reason", "answer"), run.events
        self.seen["a child gate was finished"] += bool(agent.parent)


class GateTargets(Targets):
    def _own_words(self, run):
        """What follows a blank line was quoted."""
        later = (prompt.partition("\n\n")[0] for prompt in gate_of(run).prompts)
        return [*super()._own_words(run), *" ".join(later).split()]


class GateCalls(Calls):
    def call_prepared(self, run, event):
        """A call whose verdict landed unacknowledged is checked again, and silence then lets it start."""
        super().call_prepared(run, event)
        call = run.calls[event["call"]]
        is_decided = any(decision.get("call") == call.id for decision in decisions_on(self.books, run))
        if call.permits and not call.settled and not is_decided:
            Objections(self.books, run, call).require_none()
            call.permits[-1] = self.books.append
            self.seen["an allowed call was checked again after a lost acknowledgement"] += 1

    def approval_granted(self, run, event):
        super().approval_granted(run, event)
        run.calls[event["call"]].waits_until = run.now + sc.APPROVAL_SECONDS

    def call_allowed(self, run, event):
        call = run.calls[event["call"]]
        if call.approved and not call.allowed:
            what = f"{call.id} of {run.id} went ahead"
            require(run.now < call.waits_until + 1e-3, "Checked", f"{what} after its approval had lapsed")
            repeated = not isinstance(call, OutsideCall) or call.claimed_since_approval
            require(repeated, "Once", f"{what} on its approval, before its caller had repeated it")
        super().call_allowed(run, event)

    def call_denied(self, run, event):
        call = run.calls[event["call"]]
        if call.agent.ended or is_finishing(run, call.agent):
            why = "finished"
        elif call.approved and not call.allowed and call.waits_until <= run.now + 1e-3:
            why = "not repeated in time"
        else:
            super().call_denied(run, event)
            return
        require(not call.settled, "Results", f"{call.id} of {run.id} was denied after it had a result")
        call.settled = True
        self.seen[f"denied: {why}"] += 1

    def call_returned(self, run, event):
        call = run.calls[event["call"]]
        has_no_body = call.tool in run.driver.sim.external and not isinstance(call, OutsideCall)
        if has_no_body and event.get("code"):
            call.settled = True
        else:
            super().call_returned(run, event)
