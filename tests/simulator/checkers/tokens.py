"""The tokens that tools were given: how wide, until when, and where they ended up."""

import base64
import json
import re

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require

SECRET = re.compile(r"eyJ[\w-]{10,}\.eyJ|PRIVATE KEY-----")
LOGGING_SECONDS = 0.5
"""A driver saves a token's claims at once. A crash or a failure any later than this is no excuse."""


class Tokens(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.signatures, self.unlogged = [], {}
        self.revoked = set()
        """Each process in which `revoke` or `cancel` has returned, with the run and the grant."""
        self.known = {}
        """How many of a run's events a task has read or written."""

    def on_stopped(self, fact):
        self.revoked.add((fact.process, fact.run, fact.grant))

    def on_read(self, fact):
        self.known[fact.task, fact.stream] = fact.length

    on_landed = on_read

    def _ending_known(self, effect):
        """How the process that runs a call has learnt that the call's grant is over. None if it hasn't."""
        run, agent, permit = effect.run, effect.call.agent, effect.permit
        if any((permit.process, run.id, above.id) in self.revoked for above in agent.lineage):
            return "revoke had returned"
        if agent.ended and agent.ended_at <= self.known[permit.task, permit.stream]:
            return "its driver had read its grant's end"
        return None

    def on_token(self, fact):
        effect, (_, payload, signature) = self.books.effects[fact.effect], fact.token.split(".")
        run, call = effect.run, effect.call
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        user = None if claims["sub"] == claims["client_id"] else claims["sub"]
        mine = (user, claims.get("tenant", "default"), claims["task"], claims["call"])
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
        late = self._ending_known(effect)
        require(not late, "Revoked", f"{call.id} of {run.id} got a token after {late}")
        self.signatures.append(signature)
        self.unlogged[claims["jti"]] = fact
        self.seen["a tool was given a token"] += 1
        self.seen["a cancelled tool was given a token"] += effect.cancelled

    def on_no_token(self, fact):
        effect = self.books.effects[fact.effect]
        run, call = effect.run, effect.call
        over = (
            call.settled
            or call.agent.authority.deadline <= fact.clock + sc.MAX_SKEW_SECONDS
            or fact.process is not run.driver
            or fact.process.rules < run.rules
            or not run.holds(call.plan.permission)
        )
        require(over, "Allowed", f"{call.id} of {run.id} got no token: {fact.error}")
        if late := self._ending_known(effect):
            self.seen[f"a token was refused after {late}"] += 1

    def token_issued(self, run, event):
        require(self.books.append.process in run.drivers, "Once", f"a stranger to {run.id} logged a token")
        if self.unlogged.pop(event["claims"]["jti"], None):
            self.seen["a token was logged after its call was given up on"] += run.calls[
                event["claims"]["call"]
            ].settled

    def require_all_logged(self):
        for token in self.unlogged.values():
            effect = self.books.effects[token.effect]
            excused = any(
                self._keeps_from_logging(fact, effect)
                for fact in self.trace[effect.permit.tick :]
                if fact.time <= token.time + LOGGING_SECONDS
            )
            what = f"the token that {effect.call.id} of {effect.run.id} got at step {token.tick}"
            require(excused, "Recorded", f"{what} is not in the log")

    def _keeps_from_logging(self, fact, effect):
        process = effect.permit.process
        if fact.kind == "landed" and fact.stream == effect.permit.stream:
            return any(event.get("rules", 0) > process.rules for event in fact.events)
        if fact.kind == "store_failed":
            return fact.task == effect.permit.task
        return fact.kind == "died" and fact.process is process

    def find_secrets(self, sim):
        log = b"\n".join(record.body for stream in sim.disk.streams.values() for record in stream.records)
        places = {
            "the log": log.decode(),
            "a model": "\n".join(self.books.said),
            "a logger or a stream": "\n".join(sim.texts),
        }
        for place, text in places.items():
            leaked = SECRET.search(text) or any(signature in text for signature in self.signatures)
            require(not leaked, "Recorded", f"a token or a key reached {place}")
        require("private" not in places["a model"], "Isolated", "the host's context reached a model")
