"""Breaking the running library in memory, to show that the checkers notice. `mutations` lists the ways."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from counterfoil.orchestrator.core.rules import TODAY
from tests.simulator.checkers.naive import Violation
from tests.simulator.patching import with_fields, wrapped
from tests.simulator.simulation import Simulation


class Mutation(NamedTuple):
    checker: str
    name: str
    targets: tuple = ()
    """The functions that `fault` takes the place of."""
    fault: Callable | None = None
    rule: str | None = None
    """A field of today's rules, to switch off."""
    simulation: type = Simulation

    @contextmanager
    def applied(self):
        """Raises if what it changes is gone."""
        with ExitStack() as stack:
            for target in self.targets:
                stack.enter_context(wrapped(target, self.fault))
            if self.rule:
                stack.enter_context(with_fields(TODAY, **{self.rule: False}))
            yield

    def first_failure(self, seeds):
        """The first seed in which its own checker objects, and what that says."""
        with self.applied():
            for seed in seeds:
                try:
                    self.simulation(seed).run()
                except Violation as violation:
                    if violation.checker == self.checker:
                        return seed, violation
        return None, None
