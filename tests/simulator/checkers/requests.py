"""What models saw."""

import json
import re

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require
from tests.simulator.checkers.objections import GUARANTEE_OF


class Requests(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.refusals = set()

    def on_request(self, fact):
        run, request = self.books.runs.get(fact.run), fact.request
        agent = run and run.agents.get(fact.grant)
        offer = agent and agent.offers.pop(fact.process, None)
        require(
            offer, "Recorded", f"the model of {request.conversation} was asked with no such decision saved"
        )
        turn, calls, tools, may, must = offer
        who = request.conversation
        if fact.process is run.driver and not agent.ended:
            require(fact.model == agent.model, "Allowed", f"{who} asked model {fact.model}, out of turn")
            self.seen["a model was fallen back on"] += fact.model
        prompts = [
            message.content
            for message in request.messages
            if message.role == "user" and not message.correction
        ]
        own = {*agent.prompts, *(other.wish["prompt"] for other in run.earlier if not agent.parent)}
        checker = "Sessions" if set(prompts) <= own else "Isolated"
        checker = "Forked" if run.copied_sources or "original" in run.wish else checker
        require(prompts == agent.prompts, checker, f"{who} saw the prompts {prompts}")
        require(request.turn == turn, "Once", f"{who} is at turn {turn}, not {request.turn}")
        self.seen["a session's history was sent"] += len(prompts) > 1
        shown = {definition.name: definition for definition in request.tools}
        delegate = shown.pop("delegate", None)
        for name in shown:
            why = tools.get(name, "not its own")
            require(not why, GUARANTEE_OF.get(why, "Hidden"), f"{who} was shown {name}: {why}")
        missing = [name for name, why in tools.items() if not why and name not in shown]
        require(not missing, "Allowed", f"{who} was not shown {missing}")
        self._check_delegates(request, delegate, may, must)
        self.seen["a tool was hidden"] += any(tools.values())
        personal = f"Work for {run.user} of {run.user and run.tenant}."
        mine = personal if fact.process.code.agents[agent.name].personal else "Work."
        require(request.instructions == mine, "Isolated", f"{run.id} was told {request.instructions!r}")
        self._check_results(request, agent, calls)

    def _check_delegates(self, request, definition, may, must):
        named = definition.parameters["properties"]["agent"]["enum"] if definition else []
        require(must <= {*named}, "Allowed", f"{request.conversation} was not offered all of {sorted(must)}")
        for line in [*named, *(definition.description.splitlines() if definition else ())]:
            for name in re.findall(r"agent\d", line):
                require(name in may, "Hidden", f"{request.conversation} was shown the sub-agent {name}")
                extra = [t.name for t in sc.ALL_TOOLS if f"{t.name}(" in line and t.name not in may[name]]
                require(not extra, "Hidden", f"{request.conversation} was shown {extra} of {name}")

    def _check_results(self, request, agent, calls):
        due, ids = [], []
        for message in request.messages:
            self.books.said.add(message.content)
            if message.role == "tool":
                expected = due.pop(0) if due else None
                require(
                    message.call_id == expected, "Results", f"a result for {message.call_id} is misplaced"
                )
                require(expected in agent.calls, "Results", f"{request.conversation} holds {expected}")
                self._check_result(agent.calls[expected], json.loads(message.content))
            else:
                require(not due, "Results", f"{due} have no result in {request.conversation}")
                due = [call.id for call in message.calls]
                ids += due
        require(not due, "Results", f"{due} have no result in {request.conversation}")
        require(ids == calls, "Results", f"{request.conversation} holds the calls {ids}")

    def _check_result(self, call, result):
        what = f"{call.id}, {call.tool}, is reported as {result}"
        told = result.get("edited_arguments")
        require(told == (call.arguments if call.edited else None), "Edited", what)
        if call.waits_until and call.tool == sc.ASK:
            require(result.get("result") == call.user_answer, "Asked", what)
        elif call.child:
            require((result["status"] == "SUCCESS") == (call.child.ended == "answer"), "Results", what)
        elif result["status"] == "SUCCESS":
            real = [outcome.effect for outcome in call.outcomes if not outcome.failed]
            returned = result["result"]
            effect = returned["effect"] if call.tool in sc.VOUCHING_TOOLS else int(returned.split()[1])
            require(effect in real, "Results", f"{what}, which it never returned")
        elif call.started and not call.plan.read_only and not any(o.failed for o in call.outcomes):
            unknown = result["code"] == 504 and "unknown" in result["message"]
            require(unknown, "Once", f"{what}, though it may have had its effect")
        elif call.tool not in call.shown and not call.spoilt and result["code"] != 403:
            self.refusals.add(json.dumps(result))
            require(len(self.refusals) == 1, "Hidden", f"refusals tell what exists: {sorted(self.refusals)}")
