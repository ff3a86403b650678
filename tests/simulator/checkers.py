"""Reads a trace from start to end, and holds what models, tools and callers really saw to the ledger.

Like `decisions`, `ledger` and `naive`, it imports nothing from the library.
"""

import base64
import json
import re
from collections import defaultdict

from tests.simulator import scenario as sc
from tests.simulator.decisions import GUARANTEE_OF, Decisions
from tests.simulator.naive import Relations, Violation, has, require

SECRET = re.compile(r"eyJ[\w-]{10,}\.eyJ|PRIVATE KEY-----")
PROMPT_START_SECONDS = 0.031
"""An allowed call starts once its append is acknowledged. Any longer wait would leave its check stale."""


def check(sim):
    books = Books(sim)
    for fact in sim.trace:
        try:
            if rule := getattr(books, f"on_{fact.kind}", None):
                rule(fact)
        except Violation as violation:
            raise Violation(violation.checker, f"{violation.problem} (at step {fact.tick})") from None
    books.find_secrets(sim)


class Books:
    def __init__(self, sim):
        self.trace, self.seen, self.has_source = sim.trace, sim.seen, sim.has_source
        self.permissions = sim.people.permissions
        """Read only for the right to approve, which never changes."""
        self.runs, self.answering, self.effects = {}, {}, {}
        self.wishes, self.sessions, self.returned = defaultdict(list), defaultdict(list), defaultdict(list)
        self.graphs = defaultdict(lambda: [Relations()])
        self.dead, self.signatures, self.refusals, self.said = [], [], set(), set()
        self.left = set()
        """The prompts whose callers went away."""
        self.decisions = Decisions(self)

    def revision_returned(self, tenant, tick):
        return max((fact.revision for fact in self.returned[tenant] if fact.tick < tick), default=0)

    def on_landed(self, fact):
        if fact.stream.startswith("run/"):
            return self.decisions.read(fact)
        graphs = self.graphs[fact.stream.removeprefix("relations/")]
        for event in fact.events:
            graphs.append(graphs[-1].after(event["change"]))
        return None

    def on_died(self, fact):
        self.dead.append(fact.process)

    def on_bug(self, fact):
        raise Violation("Errors", f"{fact.action} raised {fact.error!r}")

    def on_refused(self, fact):
        self.seen[f"refused with {type(fact.error).__name__}"] += 1

    # What people asked for, and were told.

    def on_wish(self, fact):
        self.wishes[fact.wish["prompt"]].append(fact)

    def on_left(self, fact):
        self.left.add(fact.prompt)
        self.seen["a caller went away"] += 1

    def on_told(self, fact):
        run = self.runs.get(fact.run)
        require(run and fact.length <= run.events, "Recorded", f"a caller saw unsaved events of {fact.run}")
        require(fact.asked == fact.prompt == run.wish["prompt"], "Isolated", "a caller got another's run")
        if fact.status in ("completed", "failed", "cancelled"):
            require(fact.status == run.status, "Recorded", f"{run.id} was reported {fact.status}, unsaved")
        elif fact.settled:
            require(fact.status == "waiting", "Ends", f"{run.id} was handed back while {fact.status}")

    def on_related(self, fact):
        graphs = self.graphs[fact.tenant]
        require(fact.revision < len(graphs), "Recorded", f"revision {fact.revision} was never saved")
        graph, asked = graphs[fact.revision], vars(fact)
        kept = (
            all(graph.tuples.get(item[:3]) == item[3:] for item in asked.get("write", ()))
            and graph.tuples.keys().isdisjoint(asked.get("delete", ()))
            and asked.get("withdraw") not in graph.loans
            and ("lend" not in asked or fact.lend in graph.loans)
        )
        require(kept, "Revoked", f"revision {fact.revision} of {fact.tenant} lacks the change that made it")
        self.returned[fact.tenant].append(fact)
        self.seen["a loan was withdrawn"] += "withdraw" in asked

    def on_stopped(self, fact):
        run = self.runs[fact.run]
        for agent in run.agents.values():
            under = any(above.id == fact.grant for above in agent.lineage)
            require(agent.ended or not under, "Revoked", f"{agent.id} of {run.id} outlived its revocation")
        require(run.status or fact.grant != "g1", "Revoked", f"{run.id} outlived its cancellation")

    def on_answering(self, fact):
        self.answering.setdefault((fact.run, fact.call, fact.by, fact.approved), fact)

    def on_answered(self, fact):
        call = self.runs[fact.run].calls[fact.call]
        taken = call.approved if fact.approved else call.settled
        require(taken, "Recorded", f"the answer to {call.id} of {fact.run} was accepted, and had no effect")

    def on_inbox(self, fact):
        for run, call in fact.calls:
            owner = self.runs[run]
            fit = owner.tenant == fact.by[0] and owner.user != fact.by[1]
            fit = fit and has(self.permissions[fact.by], sc.APPROVE)
            require(fit, "Isolated", f"{call} of {run} is in the inbox of {fact.by}")

    # What models saw.

    def on_request(self, fact):
        run, request = self.runs.get(fact.run), fact.request
        agent = run and run.agents.get(fact.grant)
        offer = agent and agent.offers.pop(fact.process, None)
        require(
            offer, "Recorded", f"the model of {request.conversation} was asked with no such decision saved"
        )
        turn, calls, tools, may, must = offer
        who = request.conversation
        prompts = [
            message.content
            for message in request.messages
            if message.role == "user" and not message.correction
        ]
        checker = "Sessions" if set(prompts) <= set(agent.prompts) else "Isolated"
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
                extra = [t.name for t in sc.TOOLS if f"{t.name}(" in line and t.name not in may[name]]
                require(not extra, "Hidden", f"{request.conversation} was shown {extra} of {name}")

    def _check_results(self, request, agent, calls):
        due, ids = [], []
        for message in request.messages:
            self.said.add(message.content)
            if message.role == "tool":
                expected = due.pop(0) if due else None
                require(
                    message.call_id == expected, "Results", f"a result for {message.call_id} is misplaced"
                )
                self._check_result(agent.calls[expected], json.loads(message.content))
            else:
                require(not due, "Results", f"{due} have no result in {request.conversation}")
                due = [call.id for call in message.calls]
                ids += due
        require(not due, "Results", f"{due} have no result in {request.conversation}")
        require(ids == calls, "Results", f"{request.conversation} holds the calls {ids}")

    def _check_result(self, call, result):
        what = f"{call.id}, {call.tool}, is reported as {result}"
        if call.child:
            require((result["status"] == "SUCCESS") == (call.child.ended == "answer"), "Results", what)
        elif result["status"] == "SUCCESS":
            real = [str(outcome.effect) for outcome in call.outcomes if not outcome.failed]
            require(result["result"].split()[1] in real, "Results", f"{what}, which it never returned")
        elif call.started and not call.plan.read_only and not any(o.failed for o in call.outcomes):
            unknown = result["code"] == 504 and "unknown" in result["message"]
            require(unknown, "Once", f"{what}, though it may have had its effect")
        elif call.tool not in call.shown and not call.spoilt and result["code"] != 403:
            self.refusals.add(json.dumps(result))
            require(len(self.refusals) == 1, "Hidden", f"refusals tell what exists: {sorted(self.refusals)}")

    # What tools saw.

    def on_effect(self, fact):
        run = self.runs.get(fact.run)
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
        self._check_identity(run, fact.identity, run.wish["context"])
        call.started, self.effects[fact.tick] = True, (run, call)
        self.seen["a call ran"] += 1
        self.seen["a call ran with no user"] += not run.user
        self.seen["a call ran in a trial"] += run.wish["trial"]

    def on_outcome(self, fact):
        run, call = self.effects[fact.effect]
        self._check_identity(run, fact.identity, {**run.wish["context"], "scribble": call.tool})
        call.outcomes.append(fact)

    def on_lookup(self, fact):
        run = self.runs[fact.run]
        self._check_identity(run, fact.identity, run.wish["context"])

    def _check_identity(self, run, identity, context):
        user = run.wish["user"]
        due = {"user": user, "tenant": run.tenant, "ambient": user, "context": context, "caller": None}
        require(identity == due, "Isolated", f"user code in {run.id} saw {identity}, not {due}")

    def on_token(self, fact):
        (run, call), (_, payload, signature) = self.effects[fact.effect], fact.token.split(".")
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        mine = (claims.get("sub"), claims.get("tenant", "default"), claims["task"], claims["call"])
        require(
            mine == (run.user, run.tenant, run.id, call.id), "Isolated", f"{call.id} got a token of {mine}"
        )
        [detail] = claims["authorization_details"]
        narrow = (
            (detail["actions"], detail.get("arguments", {})) == ([call.tool], call.arguments)
            and claims.get("scope") == call.plan.permission
            and claims["exp"] <= call.agent.authority.deadline + 1e-4
        )
        require(narrow, "Narrower", f"the token of {call.id} in {run.id} goes beyond its call")
        self.signatures.append(signature)
        self.seen["a tool leaked its token"] += 1

    def on_no_token(self, fact):
        run, call = self.effects[fact.effect]
        over = call.settled or call.agent.authority.deadline <= fact.clock + sc.MAX_SKEW_SECONDS
        over = over or fact.process is not run.driver or not run.holds(call.plan.permission)
        require(over, "Allowed", f"{call.id} of {run.id} got no token: {fact.error}")

    def find_secrets(self, sim):
        log = b"\n".join(record.body for stream in sim.disk.streams.values() for record in stream.records)
        places = {
            "the log": log.decode(),
            "a model": "\n".join(self.said),
            "a logger or a stream": "\n".join(sim.texts),
        }
        for place, text in places.items():
            leaked = SECRET.search(text) or any(signature in text for signature in self.signatures)
            require(not leaked, "Recorded", f"a token or a key reached {place}")
        require("private" not in places["a model"], "Isolated", "the host's context reached a model")
