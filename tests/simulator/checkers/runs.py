"""The events of a run as a whole, as they land in the raw log."""

from dataclasses import replace

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.ledger import Run, name_of
from tests.simulator.checkers.naive import require


class Runs(Checker):
    late_events = ("call.returned", "token.issued")
    """Those that may follow a run's end."""

    def admit(self, event):
        books, user = self.books, event.get("user")
        asked = books.wishes[event["run"] if "fork" in event else event["prompt"]]
        wish, logged = asked[0].wish, sorted(user.get("permissions", ())) if user else []
        again = any(run.wish is wish for run in books.runs.values())
        require(not again, "Once", f"{wish['prompt']} became two runs")
        identity = user and (user.get("tenant", "default"), user["id"])
        require(identity == wish["user"], "Isolated", f"{wish['prompt']} was logged as {identity}'s")
        process, outage = books.append.process, event.get("unanswered", False)
        code = process.code
        if user and process.has_source:
            answers = [f.answer for f in books.since(asked[0], "permissions") if f.user == identity]
            plans = [code.tools[tool] for tool in code.reachable(wish["agent"])]
            answers += [[]] * (not any(plan.permission for plan in plans))  # there was nothing to ask
            said = None in answers and not logged if outage else logged in answers
            require(said, "Closed", f"the host never said that {identity} has {logged}")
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
            books.verified_lookups(asked[0], event["run"], event.get("lookups", {})),
            outage,
        )
        books.runs[run.id] = run
        self.take_input(run, event)
        self.books.require_fresh(run, asked[0])
        if run.may_begin():
            for other in earlier:
                theirs = books.wishes[name_of(other.wish)]
                one_door = len(asked) == len(theirs) == 1 and asked[0].process is theirs[0].process
                if one_door and wish["prompt"] not in books.left:
                    require(theirs[0].tick < asked[0].tick, "Sessions", f"{other.id} overtook {run.id}")
                self.seen["a prompt queued in its session"] += not other.status
            earlier.append(run)
        return run

    def take_input(self, run, event):
        require(event["at"] >= run.input.get("at", 0), "Exact", f"time went back in {run.id}")
        latest = self.books.append.clock + sc.MAX_SKEW_SECONDS + 0.001
        require(event["at"] <= latest, "Exact", f"{event['type']} is dated in the future")
        known = event.get("revision", 0) < len(run.graphs)
        require(known, "Isolated", f"{run.id} was judged at a revision that its tenant doesn't have")
        late = event["type"] in self.late_events
        require(late or not run.status, "Ends", f"{event['type']} reached {run.id} after its end")
        run.input = event
        if event["type"] != "rules.changed":
            newest = self.books.append.process.rules
            what = f"a program with rules {newest} had {event['type']} of {run.id} judged by {run.rules}"
            require(run.rules == newest, "Current", what)
        if event["type"] in ("model.replied", "model.failed", "call.prepared", "check.answered"):
            require(self.books.append.process is run.driver, "Once", f"{run.id} has two drivers")
            run.active_at = event["at"]

    def take_decision(self, run, event):
        late = event["type"] in self.late_events
        require(late or not run.status, "Ends", f"{event['type']} was decided after {run.id} had ended")

    def rules_changed(self, run, event):
        forward = run.rules < event["rules"] == self.books.append.process.rules
        require(forward, "Current", f"{run.id} went from rules {run.rules} to {event['rules']}")
        run.rules = event["rules"]
        self.seen[f"the rules changed while a run was {run.phase}"] += 1

    def run_paused(self, run, event):
        run.phase = "paused"

    def run_started(self, run, event):
        require(not run.driver, "Once", f"{run.id} was started twice")
        for other in run.earlier:
            require(other.status, "Sessions", f"{run.id} started before {other.id} had ended")
        self.run_resumed(run, event)

    def run_resumed(self, run, event):
        require(tuple(event["fence"]) > run.fence, "Once", f"the fence of {run.id} did not rise")
        process = self.books.append.process
        self.seen["a run resumed on changed code"] += bool(run.driver) and process.code is not run.code
        self.seen["a run moved between live processes"] += run.driver not in (None, process, *self.books.dead)
        run.driver, run.code, run.fence = process, process.code, tuple(event["fence"])
        run.drivers.add(process)
        run.phase = "running"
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
        run.phase = "waiting"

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
