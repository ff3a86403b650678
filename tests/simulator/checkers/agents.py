"""The events of an agent: its grant, its model's turns and its end."""

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.ledger import Agent, Call
from tests.simulator.checkers.naive import Authority, any_value, has, require
from tests.simulator.checkers.objections import Objections

PLANS = {plan.name: plan for plan in sc.ALL_TOOLS}


class Agents(Checker):
    def _child(self, run, grant, call):
        Objections(self.books, run, call).require_none()
        asked, parent = call.arguments, call.agent
        due = parent.authority.passed_to(run.code, asked["agent"], run.now).under(asked, run.now)
        agent = call.child = Agent(grant["id"], asked["agent"], parent, due, [asked["task"]])
        self.seen["a grandchild was granted"] += bool(parent.parent)
        self.seen["an agent was reached through a cycle"] += agent.name in [a.name for a in parent.lineage]
        self.seen["a wider wish was clamped"] += asked.get("depth", 0) > due.depth
        return agent

    def _root(self, run, grant):
        require(run.may_begin() and not run.cancelled, "Checked", f"{run.id} should not have begun")
        name, code = run.wish["agent"], run.code
        usable = [t for t in code.reachable(name) if has(run.permissions, code.tools[t].permission)]
        due = Authority({tool: any_value(code.tools[tool]) for tool in usable}, code.max_depth)
        due = due.under(code.agents[name].scope, run.now).under(run.wish["scope"], run.now)
        roots = [other.agents["g1"] for other in run.earlier if other.agents]
        kept, most = run.past, code.agents[name].max_history
        self.seen["a refused run was left out of its session"] += any(root.withdrawn for root in roots)
        self.seen["a fork's session went on"] += any("original" in other.wish for other in run.earlier)
        while most is not None and sum(exchange.messages for exchange in kept) > most:
            kept.pop(0)
            self.seen["a session's history was cut"] += 1
        agent = Agent(grant["id"], name, None, due, [*(each.prompt for each in kept), run.wish["prompt"]])
        agent.progress, agent.turn = run.progress, run.progress.turn if run.progress else run.turn_before
        agent.calls = {id: call for each in [*kept, agent.exchange] for id, call in each.calls.items()}
        return agent

    def grant_issued(self, run, event):
        grant = event["grant"]
        agent = (
            self._child(run, grant, run.calls[event["call"]]) if "call" in event else self._root(run, grant)
        )
        logged, due = Authority.logged(grant, PLANS), agent.authority
        wider, narrower = logged.beyond(due), due.beyond(logged)
        require(not wider, "Narrower", f"{agent.id} of {run.id} was granted too much: {wider}")
        require(not narrower, "Allowed", f"{agent.id} of {run.id} was granted too little: {narrower}")
        require(
            grant["agent"] == agent.name and agent.id not in run.agents, "Narrower", "a grant was mixed up"
        )
        agent.checked, agent.unchecked = run.code.agents[agent.name].checked, agent.prompts[-1:]
        run.agents[agent.id] = agent

    def model_requested(self, run, event):
        agent = run.agents[event["grant"]]
        run.require_live(agent, "a model was asked")
        require(not agent.out_of_tokens, "Narrower", f"{agent.id} of {run.id} is past its model tokens")
        agent.offers[run.driver] = (agent.turn, list(agent.calls), *run.offer(agent))

    def model_replied(self, run, event):
        agent, reply = run.agents[event["grant"]], self.trace[int(event["reply"]["reasoning"])]
        asked = self.trace[reply.asked]
        mine = (asked.run, asked.grant) == (run.id, agent.id)
        require(mine, "Isolated", f"{agent.id} of {run.id} got the reply to {asked.grant} of {asked.run}")
        require(
            asked.request.turn == agent.turn, "Once", f"{agent.id} of {run.id} has two replies to one turn"
        )
        self.books.require_fresh(run, reply)
        agent.turn += 1
        agent.replies += 1
        agent.answer, agent.failures = None if reply.calls else event["reply"]["text"], []
        agent.malformed = run.code.agents[agent.name].typed and not reply.well_formed
        for payer in agent.lineage:
            payer.tokens_spent += 10
        shown = {definition.name: definition for definition in asked.request.tools}
        spoilt = reply.stop != "done" or len(reply.calls) > run.code.limits["max_calls_per_turn"]
        for number, (tool, meaning) in enumerate(reply.calls, 1):
            id, plan = f"{agent.id}-{agent.turn}-{number}", run.code.tools.get(tool)
            raw = event["reply"]["calls"][number - 1].get("arguments", "{}")
            run.calls[id] = agent.calls[id] = Call(
                id, agent, tool, meaning, raw, plan, run.driver.wording, shown, spoilt, reply
            )

    def model_failed(self, run, event):
        run.agents[event["grant"]].failures.append(event)

    def model_postponed(self, run, event):
        agent = run.agents[event["grant"]]
        agent.model = (agent.model + 1) % run.code.agents[agent.name].models
        self.seen["a model was tried again"] += 1

    def output_rejected(self, run, event):
        agent = run.agents[event["grant"]]
        agent.corrections, agent.answer = agent.corrections + 1, None
        is_bad = agent.malformed or run.input.get("outcome") == "sent_back"
        fair = is_bad and agent.corrections <= run.code.limits["max_corrections"]
        require(fair, "Allowed", f"an answer of {agent.id} of {run.id} was sent back")
        self.seen["an answer was sent back"] += 1

    def agent_ended(self, run, event):
        agent, reason, cause = run.agents[event["grant"]], event.get("reason"), run.input
        own = cause.get("grant") == agent.id
        stop = cause["reply"].get("stop") if own and "reply" in cause else None
        answered = own and "reply" in cause and not stop and not cause["reply"].get("calls")
        require(reason or not agent.malformed, "Results", f"a malformed answer left {agent.id} of {run.id}")
        verdict = cause["outcome"] if own and cause["type"] == "check.answered" else None
        models = run.code.agents[agent.name].models if agent.name in run.code.agents else 1
        fair = {
            None: answered or (verdict == "passed" and agent.answer is not None),
            "check_refused": verdict == "refused" or (verdict == "sent_back" and agent.unchecked),
            "host_unavailable": verdict == "unanswered",
            "invalid_output": ((answered and agent.malformed) or verdict == "sent_back")
            and agent.corrections == run.code.limits["max_corrections"],
            "revoked": any(above.revoked for above in agent.lineage),
            "cancelled": run.cancelled,
            "expired": agent.authority.deadline <= run.now,
            "agent_changed": any(above.name not in run.code.agents for above in agent.lineage),
            "budget": agent.out_of_tokens,
            "quota": reason == "quota" and self.books.accounts.may_be_out_of_tokens(run, agent),
            "limit": agent.replies >= run.code.limits["max_turns"],
            "model_error": own and cause["type"] == "model.failed" and len(agent.failures) % models == 0,
            "refusal": stop == "refusal",
            "truncated": stop == "length",
        }
        require(fair.get(reason) and not agent.ended, "Allowed", f"{agent.id} of {run.id} ended for {reason}")
        for call in run.calls.values():
            require(call.settled or call.agent is not agent, "Results", f"{call.id} outlived its agent")
            call.settled = call.settled or call.child is agent
        agent.ended, agent.ended_at = reason or "answer", run.events
        too_long = reason == "model_error" and any("too_long" in each for each in agent.failures[-models:])
        unusable = reason == "refusal" or too_long or agent.is_held_by_checks
        agent.withdrawn = unusable and run.rules > 1 and bool(run.wish["session"])
        self.seen[f"a sub-agent ended: {agent.ended}"] += bool(agent.parent)
