"""Checks each event of the raw log, as it lands, against the ledger and against what really happened."""

from dataclasses import replace

from tests.simulator import scenario as sc
from tests.simulator.ledger import Agent, Call, Run, orders_of
from tests.simulator.naive import Authority, any_value, has, require

PLANS = {plan.name: plan for plan in sc.TOOLS}
GUARANTEE_OF = {
    **dict.fromkeys(["no user", "no answer", "no lookup"], "Closed"),
    **dict.fromkeys(["widening", "budget of calls", "total"], "Narrower"),
}


class Decisions:
    def __init__(self, books):
        self.books, self.seen, self.trace = books, books.seen, books.trace
        self.append = None

    def read(self, append):
        self.append = append
        name = append.stream.removeprefix("run/")
        for event in append.events:
            run = self.books.runs.get(name) or self._admit(event)
            run.events += 1
            if "at" in event:
                self._input(run, event)
            else:
                require(not run.status, "Ends", f"{event['type']} was decided after {run.id} had ended")
            if rule := getattr(self, event["type"].replace(".", "_"), None):
                rule(run, event)

    def _since(self, fact, kind):
        return [other for other in self.trace[fact.tick : self.append.tick] if other.kind == kind]

    def _input(self, run, event):
        require(event["at"] >= run.input.get("at", 0), "Exact", f"time went back in {run.id}")
        latest = self.append.clock + sc.MAX_SKEW_SECONDS + 0.001
        require(event["at"] <= latest, "Exact", f"{event['type']} is dated in the future")
        known = event.get("revision", 0) < len(run.graphs)
        require(known, "Isolated", f"{run.id} was judged at a revision that its tenant doesn't have")
        late = event["type"] in ("call.returned", "token.issued")
        require(late or not run.status, "Ends", f"{event['type']} reached {run.id} after its end")
        run.input = event
        if event["type"] == "token.issued":
            require(self.append.process in run.drivers, "Once", f"a stranger to {run.id} logged a token")
        if event["type"] in ("model.replied", "model.failed", "call.prepared"):
            require(self.append.process is run.driver, "Once", f"{run.id} has two drivers")
            run.active_at = event["at"]

    def _fresh(self, run, since):
        """The decisions on this input see every relation write that had returned at `since`."""
        due = self.books.revision_returned(run.tenant, since.tick)
        used = run.input.get("revision", 0)
        require(used >= due, "Revoked", f"{run.input['type']} was judged at revision {used}, not {due}")
        require(run.now >= since.clock - 0.001, "Revoked", f"{run.input['type']} was judged at a past time")

    # The run.

    def _admit(self, event):
        books, user = self.books, event.get("user")
        asked = books.wishes[event["prompt"]]
        wish, logged = asked[0].wish, sorted(user.get("permissions", ())) if user else []
        again = any(run.wish is wish for run in books.runs.values())
        require(not again, "Once", f"{wish['prompt']} became two runs")
        identity = user and (user.get("tenant", "default"), user["id"])
        require(identity == wish["user"], "Isolated", f"{wish['prompt']} was logged as {identity}'s")
        code = self.append.process.code
        if user and books.has_source:
            answers = [f.answer or [] for f in self._since(asked[0], "permissions") if f.user == identity]
            plans = [code.tools[tool] for tool in code.reachable(wish["agent"])]
            answers += [[]] * (not any(plan.permission for plan in plans))  # there was nothing to ask
            require(logged in answers, "Closed", f"the host never said that {identity} has {logged}")
        else:
            require(logged in [f.permissions for f in asked], "Isolated", f"{identity} was given {logged}")
        earlier = books.sessions[identity, wish["session"]] if wish["session"] else []
        run = Run(
            event["run"],
            wish,
            set(logged),
            code,
            books.graphs[wish["user"][0] if user else "default"],
            [*earlier],
            event["rules"],
        )
        books.runs[run.id] = run
        self._input(run, event)
        self._fresh(run, asked[0])
        if run.may_begin():
            for other in earlier:
                theirs = books.wishes[other.wish["prompt"]]
                one_door = len(asked) == len(theirs) == 1 and asked[0].process is theirs[0].process
                if one_door and wish["prompt"] not in books.left:
                    require(theirs[0].tick < asked[0].tick, "Sessions", f"{other.id} overtook {run.id}")
                self.seen["a prompt queued in its session"] += not other.status
            earlier.append(run)
        return run

    def run_started(self, run, event):
        require(not run.driver, "Once", f"{run.id} was started twice")
        for other in run.earlier:
            require(other.status, "Sessions", f"{run.id} started before {other.id} had ended")
        self.run_resumed(run, event)

    def run_resumed(self, run, event):
        require(tuple(event["fence"]) > run.fence, "Once", f"the fence of {run.id} did not rise")
        process = self.append.process
        self.seen["a run resumed on changed code"] += bool(run.driver) and process.code is not run.code
        self.seen["a run moved between live processes"] += run.driver not in (None, process, *self.books.dead)
        run.driver, run.code, run.fence = process, process.code, tuple(event["fence"])
        run.drivers.add(process)
        run.idle, run.active_at = run.now - run.active_at, run.now

    def deadlines_shifted(self, run, event):
        seconds = event["seconds"]
        require(
            seconds <= run.idle + 1e-4, "Narrower", f"lifetimes grew by {seconds} s in {run.idle} s of rest"
        )
        for agent in run.agents.values():
            agent.authority = replace(agent.authority, deadline=agent.authority.deadline + seconds)
        run.idle = 0
        self.seen["deadlines shifted"] += 1

    def session_blocked(self, run, event):
        ahead = [other for other in run.earlier if other.id == event["by"]]
        waited = any(call.waits_until for other in ahead for call in other.calls.values())
        require(waited, "Sessions", f"{run.id} was refused for {event['by']}, which never waited ahead of it")

    def run_cancelled(self, run, event):
        self.seen["an abandoned run was cancelled by the next"] += "moved on" in event.get("reason", "")
        self.grant_revoked(run, {"grant": "g1"})

    def grant_revoked(self, run, event):
        run.cancelled = run.cancelled or event["grant"] == "g1"
        if event["grant"] in run.agents:
            run.agents[event["grant"]].revoked = True

    def run_waiting(self, run, event):
        open_calls = [call for call in run.calls.values() if not call.settled and not call.child]
        waits = open_calls and all(call.waits_until and not call.approved for call in open_calls)
        require(waits, "Ends", f"{run.id} was parked with no approval to wait for, or with work to do")

    def run_ended(self, run, event):
        run.status, reason = event["status"], event.get("reason")
        self.seen[f"a run ended: {reason or 'completed'}"] += 1
        require(all(agent.ended for agent in run.agents.values()), "Ends", f"an agent outlived {run.id}")
        if run.agents:
            ending = run.agents["g1"].ended
            require(
                ending == (reason or "answer"), "Ends", f"{run.id} ended by {reason}, its agent by {ending}"
            )
        else:
            fair = run.cancelled or run.input["type"] == "session.blocked" or not run.may_begin()
            require(fair, "Allowed", f"{run.id} was turned away: {reason}")

    # Agents.

    def _stopped(self, run, agent, now):
        for above in agent.lineage:
            if above.revoked or run.cancelled:
                return "revoked"
            if above.authority.deadline <= now:
                return "expired"
            if above.name not in run.code.agents:
                return "gone from the code"
        return None

    def _must_be_live(self, run, agent, what):
        # An operator's command may find the driver dead, and the time since then doesn't count.
        why = self._stopped(run, agent, run.active_at) or agent.ended
        checker = "Narrower" if why == "expired" else "Revoked"
        require(not why, checker, f"{what} in {run.id}, though {agent.id} was stopped ({why})")

    def grant_issued(self, run, event):
        grant = event["grant"]
        if "call" in event:
            call = run.calls[event["call"]]
            self._must_pass(run, call)
            asked, parent = call.arguments, call.agent
            due = parent.authority.passed_to(run.code, asked["agent"], run.now).under(asked, run.now)
            agent = call.child = Agent(grant["id"], asked["agent"], parent, due, [asked["task"]])
            self.seen["a grandchild was granted"] += bool(parent.parent)
            self.seen["an agent was reached through a cycle"] += agent.name in [
                a.name for a in parent.lineage
            ]
            self.seen["a wider wish was clamped"] += asked.get("depth", 0) > due.depth
        else:
            require(run.may_begin() and not run.cancelled, "Checked", f"{run.id} should not have begun")
            name, code = run.wish["agent"], run.code
            usable = [t for t in code.reachable(name) if has(run.permissions, code.tools[t].permission)]
            due = Authority({tool: any_value(code.tools[tool]) for tool in usable}, code.max_depth)
            due = due.under(code.agents[name].scope, run.now).under(run.wish["scope"], run.now)
            roots = [other.agents["g1"] for other in run.earlier if other.agents]
            usable_roots = [root for root in roots if not root.withdrawn]
            kept, most = [*usable_roots], code.agents[name].max_history
            while most is not None and sum(root.messages for root in kept) > most:
                kept.pop(0)
            agent = Agent(grant["id"], name, None, due, [*(r.prompts[-1] for r in kept), run.wish["prompt"]])
            agent.turn = roots[-1].turn if roots else 0
            agent.calls = {id: call for root in kept for id, call in root.own_calls.items()}
            self.seen["a session's history was cut"] += len(kept) < len(usable_roots)
            self.seen["a refused run was left out of its session"] += len(usable_roots) < len(roots)
        logged = Authority.logged(grant, PLANS)
        wider, narrower = logged.beyond(due), due.beyond(logged)
        require(not wider, "Narrower", f"{agent.id} of {run.id} was granted too much: {wider}")
        require(not narrower, "Allowed", f"{agent.id} of {run.id} was granted too little: {narrower}")
        require(
            grant["agent"] == agent.name and agent.id not in run.agents, "Narrower", "a grant was mixed up"
        )
        run.agents[agent.id] = agent

    def _out_of_tokens(self, agent):
        return any(payer.tokens_spent >= payer.authority.max_tokens for payer in agent.lineage)

    def model_requested(self, run, event):
        agent = run.agents[event["grant"]]
        self._must_be_live(run, agent, "a model was asked")
        require(
            not self._out_of_tokens(agent), "Narrower", f"{agent.id} of {run.id} is past its model tokens"
        )
        agent.offers[run.driver] = (agent.turn, list(agent.calls), *run.offer(agent))

    def model_replied(self, run, event):
        agent, reply = run.agents[event["grant"]], self.trace[int(event["reply"]["reasoning"])]
        asked = self.trace[reply.asked]
        mine = (asked.run, asked.grant) == (run.id, agent.id)
        require(mine, "Isolated", f"{agent.id} of {run.id} got the reply to {asked.grant} of {asked.run}")
        require(
            asked.request.turn == agent.turn, "Once", f"{agent.id} of {run.id} has two replies to one turn"
        )
        self._fresh(run, reply)
        agent.turn += 1
        agent.replies += 1
        agent.malformed = run.code.agents[agent.name].typed and not reply.well_formed
        for payer in agent.lineage:
            payer.tokens_spent += 10
        shown = {definition.name: definition for definition in asked.request.tools}
        spoilt = reply.stop != "done" or len(reply.calls) > run.code.limits["max_calls_per_turn"]
        for number, (tool, meaning) in enumerate(reply.calls, 1):
            id, plan = f"{agent.id}-{agent.turn}-{number}", run.code.tools.get(tool)
            run.calls[id] = agent.calls[id] = Call(id, agent, tool, meaning, plan, shown, spoilt, reply)

    def model_postponed(self, run, event):
        self.seen["a model was tried again"] += 1

    def output_rejected(self, run, event):
        agent = run.agents[event["grant"]]
        agent.corrections += 1
        fair = agent.malformed and agent.corrections <= run.code.limits["max_corrections"]
        require(fair, "Allowed", f"an answer of {agent.id} of {run.id} was sent back")
        self.seen["an answer was sent back"] += 1

    def agent_ended(self, run, event):
        agent, reason, cause = run.agents[event["grant"]], event.get("reason"), run.input
        own = cause.get("grant") == agent.id
        stop = cause["reply"].get("stop") if own and "reply" in cause else None
        answered = own and "reply" in cause and not stop and not cause["reply"].get("calls")
        require(reason or not agent.malformed, "Results", f"a malformed answer left {agent.id} of {run.id}")
        fair = {
            None: answered,
            "invalid_output": answered
            and agent.malformed
            and agent.corrections == run.code.limits["max_corrections"],
            "revoked": any(above.revoked for above in agent.lineage),
            "cancelled": run.cancelled,
            "expired": agent.authority.deadline <= run.now,
            "agent_changed": any(above.name not in run.code.agents for above in agent.lineage),
            "budget": self._out_of_tokens(agent),
            "limit": agent.replies >= run.code.limits["max_turns"],
            "model_error": own and cause["type"] == "model.failed",
            "refusal": stop == "refusal",
            "truncated": stop == "length",
        }
        require(fair.get(reason) and not agent.ended, "Allowed", f"{agent.id} of {run.id} ended for {reason}")
        for call in run.calls.values():
            require(call.settled or call.agent is not agent, "Results", f"{call.id} outlived its agent")
            call.settled = call.settled or call.child is agent
        agent.ended = reason or "answer"
        agent.withdrawn = reason == "refusal" and run.rules > 1
        self.seen[f"a sub-agent ended: {agent.ended}"] += bool(agent.parent)

    # Calls.

    def call_prepared(self, run, event):
        call = run.calls[event["call"]]
        self._fresh(run, call.since)
        for permission in event.get("withheld", ()):
            answers = self._host_on(run, call, permission)
            require(False in answers, "Allowed", f"the host never withheld {permission} for {call.id}")
            run.withheld.add(permission)
            self.seen["the host withheld a permission"] += 1

    def _host_on(self, run, call, permission):
        """What the host has said since the check had to begin: yes, no, or None for no answer."""
        return [
            None if fact.answer is None else permission in fact.answer
            for fact in self._since(call.since, "permissions")
            if fact.user == run.wish["user"] and permission in fact.wanted and fact.process is run.driver
        ]

    def _unconfirmed(self, run, call, permission):
        """Why the host's word is lacking on a call's own permission, or on one that its agents need."""
        if not self.books.has_source:
            return None
        own = {permission} - {None}
        answers = {name: self._host_on(run, call, name) for name in own | run.chain_permissions(call.agent)}
        if run.input.get("unanswered"):
            return "no answer" if any(None in given for given in answers.values()) else None
        for name in sorted(answers if run.rules > 1 else own):
            if True not in answers[name]:
                return "no answer" if None in answers[name] else "not confirmed"
        return None

    def _lookups(self, run, call):
        found = {}
        for key, tuples in run.input.get("lookups", {}).items():
            order = key.partition("#")[0]
            found[order] = [item[:3] for item in tuples]
            given = self._lookup_answers(run, call, order)
            require(found[order] in given, "Closed", f"no lookup of {order} said {tuples} for {call.id}")
        return found

    def _lookup_answers(self, run, call, order):
        return [f.answer for f in self._since(call.since, "lookup") if (f.run, f.object) == (run.id, order)]

    def _objection(self, run, call):
        """Why this call may not start now. None if it may."""
        agent, code = call.agent, run.code
        if call.spoilt:
            return "spoilt reply"
        if call.tool not in call.shown:
            return "not shown"
        if call.arguments is None:
            return "broken arguments"
        if why := run.chain_hindrance(agent):
            return why
        if call.tool == "delegate":
            return self._objection_to_delegating(run, call)
        if code.tools.get(call.tool) != call.plan or call.tool not in code.agents[agent.name].tools:
            return "changed tool"
        if run.input.get("call") != call.id or run.input["type"] != "call.prepared":
            return None
        payers = [] if call.allowed else agent.lineage
        why = run.hindrance(agent.authority, payers, call.tool, call.arguments, self._lookups(run, call))
        if why in (None, "no lookup") and (doubt := self._unconfirmed(run, call, call.plan.permission)):
            return doubt
        if why == "no lookup":
            [order] = orders_of(call.plan, call.arguments)
            return why if None in self._lookup_answers(run, call, order) else "lookup not made"
        return why

    def _objection_to_delegating(self, run, call):
        agent, asked, code = call.agent, call.arguments, run.code
        name = asked["agent"]
        if name not in call.shown["delegate"].parameters["properties"]["agent"]["enum"]:
            return "not shown"
        if name not in code.agents[agent.name].delegates or not run.may_talk_to(name):
            return "sub-agent not allowed"
        if len(run.agents) >= code.limits["max_agents"]:
            return "too many agents"
        if not agent.authority.depth or any(
            tool not in agent.authority.tools for tool in asked.get("tools", ())
        ):
            return "widening"
        if not agent.authority.passed_to(code, name, run.now).fits(asked):
            return "names nothing"
        return self._unconfirmed(run, call, code.agents[name].permission)

    def _must_pass(self, run, call):
        self._must_be_live(run, call.agent, f"{call.id} went ahead")
        checked = run.input["type"] == "call.prepared" and run.input["call"] == call.id
        require(checked, "Checked", f"{call.id} of {run.id} went ahead with no check of its own")
        require(
            not call.settled and not call.child, "Once", f"{call.id} of {run.id} went ahead after its end"
        )
        why = self._objection(run, call)
        checker = GUARANTEE_OF.get(why, "Checked")
        require(not why, checker, f"{call.id} of {run.id}, {call.tool}({call.arguments}), went ahead: {why}")

    def _needs_approval(self, call):
        small = call.arguments.get("amount", sc.NO_APPROVAL_UP_TO + 1) <= sc.NO_APPROVAL_UP_TO
        return call.plan.approval and not small and not call.approved

    def call_allowed(self, run, event):
        call = run.calls[event["call"]]
        self._must_pass(run, call)
        require(not self._needs_approval(call), "Checked", f"{call.id} of {run.id} went ahead unapproved")
        if call.allowed:
            safe = call.plan.read_only or call.plan.idempotent
            require(safe, "Once", f"{call.id} of {run.id} was tried again, and {call.tool} writes")
            self.seen["a safe call was retried"] += 1
        else:
            for payer in call.agent.lineage:
                payer.calls_spent += 1
                payer.amount_spent += max(0, call.arguments.get("amount", 0))
        call.allowed += 1
        call.permits.append(self.append)
        call.since = self.append
        self.seen["an approved call was allowed"] += call.approved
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
        why = self._stopped(run, call.agent, run.now)
        if not why and call.waits_until and not call.approved:
            rejected = cause["type"] == "approval.answered" and cause["call"] == call.id
            if call.waits_until <= run.now:
                why = "approval expired"
            elif rejected and not cause["approved"] and not self._unfit(run, call):
                why = "rejected"
        why = why or self._objection(run, call)
        fair = why not in (None, "not confirmed", "lookup not made")
        what = f"{call.id} of {run.id}, {call.tool}({call.arguments})"
        require(fair, "Allowed", f"{what}, was denied: {event['reason']}, {event.get('detail')}")
        call.settled = True
        self.seen[f"denied: {why}"] += 1
        self.seen["denied after its approval"] += call.approved
        self.seen["a retry was denied"] += bool(call.allowed)

    def call_returned(self, run, event):
        call = run.calls[event["call"]]
        require(call.started, "Results", f"{call.id} of {run.id} has a result, and never ran")
        self.seen["a result came too late for the model"] += call.settled
        if call.outcomes:
            self._fresh(run, call.outcomes[0])
        call.settled = True

    def call_interrupted(self, run, event):
        call = run.calls[event["call"]]
        require(not call.settled, "Results", f"{call.id} of {run.id} was interrupted after it had a result")
        call.settled = event["outcome"] != "retry"
        self.seen[f"interrupted: {event['outcome']}"] += 1

    # Approvals.

    def approval_requested(self, run, event):
        call = run.calls[event["call"]]
        self._must_pass(run, call)
        require(self._needs_approval(call), "Allowed", f"{call.id} of {run.id} waits, and needs no approval")
        call.waits_until = run.now + sc.APPROVAL_SECONDS
        self.seen["a sub-agent waited for approval"] += bool(call.agent.parent)

    def approval_answered(self, run, event):
        by = event["by"].get("tenant", "default"), event["by"]["id"]
        answer = run.id, event["call"], by, event["approved"]
        require(answer in self.books.answering, "Checked", f"nobody gave the answer {answer}")
        self._fresh(run, self.books.answering[answer])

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
        call.approved, call.since = True, self.append

    def approval_refused(self, run, event):
        why = self._unfit(run, run.calls[event["call"]])
        if not why and self.books.has_source:
            asked = [f for f in self.trace[: self.append.tick] if f.kind == "permissions"]
            why = any(f.answer is None and f.wanted == [sc.APPROVE] for f in asked) and "no answer"
        require(why, "Allowed", f"a fit approver of {event['call']} in {run.id} was refused")
        self.seen[f"an approver was refused: {why}"] += 1
