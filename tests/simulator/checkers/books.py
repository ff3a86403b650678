"""What all the checkers share: the trace, and what it has told them so far."""

from collections import defaultdict

from tests.simulator.checkers.naive import Relations, require


class Books:
    def __init__(self, sim):
        self.trace, self.seen = sim.trace, sim.seen
        self.permissions = sim.people.permissions
        """Read only for the right to approve, which never changes."""
        self.runs, self.answering, self.effects = {}, {}, {}
        self.wishes, self.sessions, self.returned = defaultdict(list), defaultdict(list), defaultdict(list)
        self.graphs = defaultdict(lambda: [Relations()])
        self.dead, self.closing = set(), set()
        self.unlocked = set()
        """The processes that have lost their locks."""
        self.said = set()
        """Every message that a model was sent."""
        self.left = set()
        """The prompts whose callers went away."""
        self.accounts = self.edits = None
        """The checkers of quotas and of edits, which the others ask whether a refusal was fair."""
        self.append = None
        """The one whose events are being read."""

    def on_landed(self, fact):
        self.append = fact
        if fact.stream.startswith("relations/"):
            graphs = self.graphs[fact.stream.removeprefix("relations/")]
            for event in fact.events:
                graphs.append(graphs[-1].after(event["change"]))

    def on_died(self, fact):
        self.dead.add(fact.process)

    def on_closing(self, fact):
        self.closing.add(fact.process)

    def on_unlocked(self, fact):
        self.unlocked.add(fact.process)

    def since(self, fact, kind):
        """The facts of one kind, from this one up to the current append."""
        return [other for other in self.trace[fact.tick : self.append.tick] if other.kind == kind]

    def lookup_answers(self, since, run_id, name):
        """What the host has said of an object: its tuples, or None for no answer."""
        return [f.answer for f in self.since(since, "lookup") if (f.run, f.object) == (run_id, name)]

    def verified_lookups(self, since, run_id, logged):
        """An input's lookups, by object. The host must really have said each of them."""
        found = {}
        for key, tuples in logged.items():
            name = key.partition("#")[0]
            found[name] = [item[:3] for item in tuples]
            said = found[name] in self.lookup_answers(since, run_id, name)
            require(said, "Closed", f"no lookup of {name} in {run_id} said {tuples}")
        return found

    def require_fresh(self, run, since):
        """The decisions on this input see every relation write that had returned at `since`."""
        due = max((fact.revision for fact in self.returned[run.tenant] if fact.tick < since.tick), default=0)
        used = run.input.get("revision", 0)
        require(used >= due, "Revoked", f"{run.input['type']} was judged at revision {used}, not {due}")
        require(run.now >= since.clock - 0.001, "Revoked", f"{run.input['type']} was judged at a past time")


class Checker:
    """Its method `on_told` gets each fact of the kind "told", and `call_denied` each `call.denied` event."""

    def __init__(self, books):
        self.books, self.seen, self.trace = books, books.seen, books.trace
