"""The events that outside callers cause: filters, new calls, repeats, and calls that are let go."""

import json
from types import SimpleNamespace

from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require
from tests.simulator.checkers.objections import GUARANTEE_OF
from tests.simulator.gates.checkers.ledger import (
    OutsideCall,
    calls_below,
    decisions_on,
    gate_of,
    is_repeat_of,
    outside_call_above,
    outside_call_of,
)


class Visits(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.deaths = {}
        """The step at which each process died."""

    def on_died(self, fact):
        self.deaths[fact.process] = fact.tick

    def on_calling(self, fact):
        gate_of(self.books.runs[fact.run]).askings.append(fact)

    def on_replied(self, fact):
        """A caller who leaves stays on the list, since its append may be on its way."""
        asking = self.trace[fact.asked]
        gate_of(self.books.runs[asking.run]).askings.remove(asking)

    on_delegated = on_replied

    # The filter.

    def tools_offered(self, run, event):
        """A delegation is held to the newest offer, which another caller's filter may have changed."""
        gate_of(run).offers[event["grant"]] = event
        for call in run.agents[event["grant"]].own_calls.values():
            if isinstance(call, OutsideCall) and "delegate" in call.shown and not call.settled:
                call.shown["delegate"] = _delegate_tool(event.get("delegates", {}))

    def tools_requested(self, run, event):
        self._filter(run, run.agents[event["grant"]])

    def _filter(self, run, agent):
        """Check the offer that stands after this input, and give what it shows."""
        if agent.ended or run.why_stopped(agent, run.now):
            return {}
        offers = [each for each in decisions_on(self.books, run) if each["type"] == "tools.offered"]
        offer = next((each for each in offers if each["grant"] == agent.id), None)
        offer = offer or gate_of(run).offers.get(agent.id, {})
        shown, delegates = dict.fromkeys(offer.get("tools", ())), offer.get("delegates", {})
        (hindrances, may, must), who = run.offer(agent), f"{agent.id} of {run.id}"
        for name in shown:
            why = hindrances.get(name, "not its own")
            require(not why, GUARANTEE_OF.get(why, "Hidden"), f"{who} was offered {name}: {why}")
        for name, tools in delegates.items():
            require(name in may and {*tools} <= may[name], "Hidden", f"{who} was offered {name} with {tools}")
        due = must | {name for name, why in hindrances.items() if not why}
        require(due <= {*shown, *delegates}, "Allowed", f"{who} was not offered all of {sorted(due)}")
        self.seen["a tool was hidden from a caller"] += any(hindrances.values())
        if delegates:
            shown["delegate"] = _delegate_tool(delegates)
        ran = SimpleNamespace(tick=self.books.append.tick, input=run.input, agent=agent, tools=[*shown])
        gate_of(run).filters.append(ran)
        return shown

    def on_shown(self, fact):
        asked = self.trace[fact.asked]
        run = self.books.runs[asked.run]
        agent = run.agents[asked.grant]
        if agent.ended and not fact.tools:
            return
        what = f"{agent.id} of {run.id} was shown {fact.tools}"
        filters = [ran for ran in gate_of(run).filters if ran.agent is agent and ran.tick > asked.tick]
        revisions = [ran.input.get("revision", 0) for ran in filters if ran.tools == fact.tools]
        require(revisions, "Hidden", f"{what}, which no filter has given since it asked")
        writes = [write.revision for write in self.books.returned[run.tenant] if write.tick < asked.tick]
        require(max(revisions) >= max(writes, default=0), "Revoked", f"{what}, by an old revision")

    # Calls.

    def _asking_here(self, run, matches):
        """The callers in the process that appends who may have caused this input, oldest first."""
        here = self.books.append.process
        return [asking for asking in gate_of(run).askings if asking.process is here and matches(asking)]

    def call_opened(self, run, event):
        id, agent, gate = event["call"], run.agents[event["grant"]], gate_of(run)
        require(id not in run.calls, "Once", f"two calls of {run.id} have the id {id}")
        askings = self._asking_here(run, lambda asking: _asks_for(asking, event))
        require(askings, "Recorded", f"nobody asked for {id} of {run.id} as it was logged")
        request, process = askings[0].call, self.books.append.process
        open_calls = sum(not other.settled for other in agent.own_calls.values())
        too_many = open_calls >= run.code.limits["max_calls_per_turn"] and any(
            (each.get("call"), each.get("reason")) == (id, "limit") for each in decisions_on(self.books, run)
        )
        call = OutsideCall(
            id=id,
            agent=agent,
            tool=request.tool,
            arguments=request.meaning,
            raw=event["arguments"],
            plan=run.code.tools.get(request.tool),
            wording=process.wording,
            shown={} if too_many else self._filter(run, agent),
            spoilt=too_many or bool(agent.ended or run.why_stopped(agent, run.now)),
            since=askings[0],
            request=request,
            holder=process,
        )
        require(run.status or run.code == process.code, "Checked", f"{id} of {run.id} met another's code")
        self.books.require_fresh(run, askings[0])
        if request.key is None:
            self._require_nothing_to_repeat(run, call, askings[0])
        else:
            first = gate.keys.setdefault((agent.id, request.key), call)
            require(first is call, "Once", f"{request.key} names both {first.id} and {id} of {run.id}")
        run.calls[id] = agent.calls[id] = call
        self.seen["a call came after its agent's end"] += bool(agent.ended)

    def _require_nothing_to_repeat(self, run, call, asking):
        """Without a key, a call repeats an identical one that is parked or has lost its process."""
        for other in call.agent.own_calls.values():
            if is_repeat_of(asking, other) and not other.settled:
                has_died = self.deaths.get(other.holder, asking.tick) < asking.tick
                what = f"{call.id} of {run.id} is a new call, and should have repeated {other.id}"
                require(other.holder and not has_died, "Once", what)
                self.seen["a call without a key ran beside an identical one"] += 1

    def call_claimed(self, run, event):
        call, process = run.calls[event["call"]], self.books.append.process
        askings = self._asking_here(run, lambda asking: is_repeat_of(asking, call))
        require(askings, "Once", f"{call.id} of {run.id} was taken up, and nobody had repeated it")
        if call.settled:
            self.seen["a result was collected without a key"] += 1
            return
        gone = (None, process, *self.books.dead, *self.books.closing, *self.books.unlocked)
        require(call.holder in gone, "Once", f"{call.id} of {run.id} was taken from a living holder")
        self.seen["a call was taken from a dead holder"] += call.holder in self.books.dead
        call.holder, call.claimed_since_approval = process, call.approved
        for below in calls_below(call):
            below.since = max(below.since, askings[0], key=lambda fact: fact.tick)

    def call_parked(self, run, event):
        call = run.calls[event["call"]]
        leaves = [below for below in calls_below(call) if not below.settled and not below.child]
        waits = leaves and all(below.waits_until and not below.approved for below in leaves)
        require(waits, "Ends", f"{call.id} of {run.id} was parked with no approval to wait for")
        call.holder = None
        self.seen["a delegation was parked"] += bool(call.child)

    def _require_holder(self, run, call, event):
        what = f"{event['type']} for {call.id} of {run.id} came from a process that doesn't hold it"
        require(call.holder is self.books.append.process, "Once", what)

    def call_prepared(self, run, event):
        self._require_holder(run, outside_call_of(run.calls[event["call"]]), event)

    def model_replied(self, run, event):
        self._require_holder(run, outside_call_above(run.agents[event["grant"]]), event)

    def on_rested(self, fact):
        """Long after the last fault, a living process has seen each of its calls through."""
        for run in self.books.runs.values():
            for call in run.calls.values():
                if isinstance(call, OutsideCall) and not call.settled and call.holder:
                    gone = call.holder in self.books.closing | self.books.dead
                    require(gone, "Ends", f"{call.holder} still holds {call.id} of {run.id}")


def _delegate_tool(agents):
    return SimpleNamespace(parameters={"properties": {"agent": {"enum": [*agents]}}})


def _asks_for(asking, opened):
    request = asking.call
    logged = opened["grant"], opened["tool"], opened.get("key"), opened.get("outside", False)
    if logged != (asking.grant, request.tool, request.key, request.outside):
        return False
    if request.outside:
        return json.loads(opened["arguments"])["task"] == request.meaning["task"]
    return opened["arguments"] == request.text
