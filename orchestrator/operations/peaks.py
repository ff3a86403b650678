"""The most that some runs spent on each tool, as the quotas that would just have allowed it."""

from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal

from counterfoil.credentials.grants import amount
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.log.accounts import SLICES, Charge
from counterfoil.orchestrator.operations.needs import Needs, names_above
from counterfoil.orchestrator.operations.pins import is_amount
from counterfoil.orchestrator.quota import NOTHING, Quota, Spending

Use = tuple[str, str]
"""An agent, and a tool that it or one below it called."""


class Peaks:
    def __init__(self, needs: Needs, window: timedelta | None) -> None:
        self._needs, self._window = needs, window
        self._per_run: dict[Use, Spending] = {}
        self._charges: dict[Use, dict[tuple[str, str | None], list[Charge]]] = defaultdict(dict)
        """By tenant and user."""
        self._unmeasured: set[tuple[Use, str]] = set()
        """The arguments that some call did not give as a number, which a total would deny."""

    def add_run(self, state: State) -> None:
        spent: dict[Use, Spending] = {}
        user = state.tenant, state.user.id if state.user else None
        for call in state.calls.values():
            if not call.attempts:
                continue
            for agent in names_above(call.agent):
                use = agent, call.tool
                amounts = {name: amount((call.arguments or {}).get(name)) for name in self._amounts(use)}
                self._unmeasured.update((use, name) for name, value in amounts.items() if value is None)
                totals = {name: value for name, value in amounts.items() if value is not None}
                cost = Spending(calls=1, totals=totals)
                spent[use] = spent.get(use, NOTHING) + cost
                if self._window:
                    self._charges[use].setdefault(user, []).append((call.at, cost))
        for use, spending in spent.items():
            self._per_run[use] = _greater(self._per_run.get(use, NOTHING), spending)

    def _amounts(self, use: Use) -> list[str]:
        """The arguments to total: the amounts of a tool that writes."""
        tool = self._needs.catalogue.tools.get(use[1])
        if tool is None or tool.read_only:
            return []
        return [name for name in tool.kinds if is_amount(tool, name) and name.strip() and "." not in name]

    def quotas(self) -> Iterator[Quota]:
        """An entry agent's quota counts all that work below it, so sub-agents need none of their own."""
        needs = self._needs
        for agent in (name for name in needs.catalogue.agents if name in needs.entries):
            for tool in sorted({*needs.called[agent], *needs.only_held.get(agent, ())}):
                use = agent, tool
                most = self._per_run.get(use, NOTHING)
                yield Quota(
                    per="run", agent=agent, tools=[tool], max_calls=most.calls, totals=self._totals(use, most)
                )
                if self._window and most.calls:
                    most = self._most_per_user(use, self._window)
                    yield Quota(
                        per="user",
                        window=self._window,
                        agent=agent,
                        tools=[tool],
                        max_calls=most.calls,
                        totals=self._totals(use, most),
                    )

    def _totals(self, use: Use, most: Spending) -> dict[str, Decimal]:
        return {name: total for name, total in most.totals.items() if (use, name) not in self._unmeasured}

    def _most_per_user(self, use: Use, window: timedelta) -> Spending:
        seconds = window.total_seconds() * (1 + 1 / SLICES)  # an account may count a charge for that long
        most = NOTHING
        for charges in self._charges[use].values():
            counting, spent = deque[Charge](), NOTHING
            for at, cost in sorted(charges, key=lambda charge: charge[0]):
                while counting and counting[0][0] + seconds <= at:
                    spent -= counting.popleft()[1]
                counting.append((at, cost))
                spent += cost
                most = _greater(most, spent)
        return most


def _greater(one: Spending, other: Spending) -> Spending:
    """In each respect by itself."""
    totals = dict(one.totals)
    for name, total in other.totals.items():
        totals[name] = max(total, totals.get(name, total))
    return Spending(calls=max(one.calls, other.calls), totals=totals)
