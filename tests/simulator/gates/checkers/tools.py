"""What tools and callers' own functions saw, and the tokens that they were given."""

from tests.simulator.checkers.effects import Effects
from tests.simulator.checkers.naive import require
from tests.simulator.checkers.tokens import Tokens
from tests.simulator.gates.checkers.ledger import is_repeat_of


class GateEffects(Effects):
    def on_effect(self, fact):
        super().on_effect(fact)
        call = self.books.effects[fact.tick].call
        as_judged = fact.process.code.tools.get(call.tool) == call.plan
        require(as_judged, "Checked", f"{fact.key} was judged by one version of {call.tool}, and ran another")

    def on_body(self, fact):
        asking = self.trace[fact.asked]
        call = self.books.runs[asking.run].calls.get(fact.key.removeprefix(f"{asking.run}:"))
        require(call, "Recorded", f"a caller's function ran as {fact.key}, which is no saved call")
        require(is_repeat_of(asking, call), "Checked", f"{fact.key} ran the function of {asking.call}")
        require(fact.ambient == fact.asked, "Isolated", f"{fact.key} saw another caller's variables")
        self.seen["a caller's own function ran"] += 1


class GateTokens(Tokens):
    def __init__(self, books):
        super().__init__(books)
        self.finishing = set()

    def on_finishing(self, fact):
        self.finishing.add((fact.process, fact.run, fact.grant))

    def on_no_token(self, fact):
        """No process can lose a gate. One that is finishing an agent may refuse before that is saved."""
        effect = self.books.effects[fact.effect]
        effect.run.driver = fact.process
        if not any(
            (fact.process, effect.run.id, above.id) in self.finishing for above in effect.call.agent.lineage
        ):
            super().on_no_token(fact)
