"""Reads a trace from start to end, and holds the log and all that really happened to its own books.

Nothing in this package comes from the library.
"""

from tests.simulator.checkers.accounts import Accounts
from tests.simulator.checkers.agents import Agents
from tests.simulator.checkers.books import Books
from tests.simulator.checkers.callers import Callers
from tests.simulator.checkers.calls import Calls
from tests.simulator.checkers.dialogue import Edits, HostChecks, Questions
from tests.simulator.checkers.effects import Effects
from tests.simulator.checkers.forks import Forks
from tests.simulator.checkers.naive import Violation
from tests.simulator.checkers.requests import Requests
from tests.simulator.checkers.runs import Runs
from tests.simulator.checkers.targets import Targets
from tests.simulator.checkers.tokens import Tokens

CHECKERS = (Runs, Forks, HostChecks, Agents, Calls, Questions, Edits, Targets, Accounts, Callers)
CHECKERS += (Requests, Effects, Tokens)
"""In the order in which they hear of each fact. `Runs` has to be first, and `Tokens` last."""


def check(sim):
    books = Books(sim)
    checkers = [books, *(checker(books) for checker in sim.checkers)]
    runs, tokens = checkers[1], checkers[-1]
    books.accounts = next(checker for checker in checkers if isinstance(checker, Accounts))
    books.edits = next(checker for checker in checkers if isinstance(checker, Edits))

    def tell(method, *arguments):
        for checker in checkers:
            if hasattr(checker, method):
                getattr(checker, method)(*arguments)

    def read_events(append):
        for event in append.events:
            run = books.runs.get(append.stream.removeprefix("run/")) or runs.admit(event)
            run.events += 1
            if "at" in event:
                runs.take_input(run, event)
            else:
                runs.take_decision(run, event)
            tell(event["type"].replace(".", "_"), run, event)
            tell("after_event", run)

    for fact in sim.trace:
        try:
            tell(f"on_{fact.kind}", fact)
            if fact.kind == "landed" and fact.stream.startswith("run/"):
                read_events(fact)
        except Violation as violation:
            raise Violation(violation.checker, f"{violation.problem} (at step {fact.tick})") from None
    tokens.require_all_logged()
    tokens.find_secrets(sim)
