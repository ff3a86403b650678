"""Quotas: every call that was allowed and every reply that was saved, added up afresh for each question.

Clocks differ, and an account may count a charge a little too long. So there is what has surely been spent,
which must never pass a quota, and what may have been, without which nothing may be refused.
"""

from math import inf
from typing import NamedTuple

from tests.simulator import scenario as sc
from tests.simulator.checkers.books import Checker
from tests.simulator.checkers.naive import require


class Charge(NamedTuple):
    run: object
    agent: object
    call: object
    """None for a model's reply."""
    cost: dict
    """By the name of the bound that it counts against."""
    quotas: tuple
    """Those of the code that made it."""
    at: float
    append: object


def _cost_of(call):
    amount = {"total": max(0, call.arguments["amount"])} if "amount" in call.arguments else {}
    return {"max_calls": 1, **amount}


def _covers(quota, agent, call):
    listed = quota.tools is None or (call is not None and call.tool in quota.tools)
    return listed and quota.agent in (None, *(above.name for above in agent.lineage))


def _holder(quota, run):
    return {"run": run.id, "user": (run.tenant, run.user), "tenant": run.tenant}[quota.per]


def _passes(quota, charges, cost):
    """Whether this cost, on top of these charges, would be more than the quota."""
    return any(
        sum(charge.cost.get(bound, 0) for charge in charges) + cost[bound] > limit
        for bound, limit in quota.limits.items()
        if bound in cost
    )


class Accounts(Checker):
    def __init__(self, books):
        super().__init__(books)
        self.charges, self.appends = [], {}

    def _ever_charged(self, quota, run):
        """A run's own calls count under any code, and the rest only if their code had the quota."""
        return [
            charge
            for charge in self.charges
            if _holder(quota, charge.run) == _holder(quota, run) and _covers(quota, charge.agent, charge.call)
            if quota.per == "run" or self._is_in_account(charge, quota, run)
        ]

    def _is_in_account(self, charge, quota, run):
        """A dry fork's calls count against nobody but itself."""
        if charge.run.dry and charge.call:
            return charge.run is run
        return any(other.number == quota.number for other in charge.quotas)

    def _surely_counting(self, quota, run):
        latest_now = self.books.append.clock + sc.MAX_SKEW_SECONDS + 0.001
        return [c for c in self._ever_charged(quota, run) if c.at + (quota.window or inf) > latest_now]

    def _perhaps_counting(self, quota, run):
        longest = (quota.window or inf) * (1 + 1 / sc.SLICES) + sc.MAX_SKEW_SECONDS + 0.001
        charges = self._ever_charged(quota, run)
        return [c for c in charges if c.append.clock + longest > run.now or (c.run.dry and c.call)]

    def _charge(self, run, agent, call, cost):
        self.charges.append(Charge(run, agent, call, cost, run.code.quotas, run.now, self.books.append))

    def on_landed(self, fact):
        self.appends.setdefault(fact.stream, []).append(fact)

    def call_allowed(self, run, event):
        call = run.calls[event["call"]]
        if any(charge.call is call for charge in self.charges):  # a retry is free
            return
        cost = _cost_of(call)
        for quota in run.code.quotas:
            if _covers(quota, call.agent, call):
                overspent = _passes(quota, self._surely_counting(quota, run), cost)
                require(
                    not overspent, "Bounded", f"{call.id} of {run.id}, {call.arguments}, overspent {quota}"
                )
                self.seen["a charge lapsed and made room"] += _passes(
                    quota, self._ever_charged(quota, run), cost
                )
        self._charge(run, call.agent, call, cost)

    def why_denied(self, run, call):
        """A quota that this call may not fit in."""
        if call.allowed or call.tool == "delegate" or call.arguments is None:
            return None
        for quota in run.code.quotas:
            charges = self._perhaps_counting(quota, run)
            if _covers(quota, call.agent, call) and _passes(quota, charges, _cost_of(call)):
                processes = {charge.append.process for charge in charges} - {self.books.append.process}
                self.seen["a quota counted another live process's charge"] += bool(
                    processes - self.books.dead
                )
                self.seen["a quota counted a dead process's charge"] += bool(processes & self.books.dead)
                self.seen["a quota counted another agent's charge"] += any(
                    charge.run is run and charge.agent is not call.agent for charge in charges
                )
                return f"quota per {quota.per}"
        return None

    def model_replied(self, run, event):
        self._charge(run, run.agents[event["grant"]], None, {"max_tokens": 10})

    def model_requested(self, run, event):
        """Replies under way may overshoot. But those saved before this run's last append must be known."""
        agent, before = run.agents[event["grant"]], self.appends[f"run/{run.id}"][-2:][0]
        is_up_to_date = run.input["type"] != "token.issued"
        for quota in run.code.quotas:
            charges = [
                charge
                for charge in self._surely_counting(quota, run)
                if charge.run is run or (is_up_to_date and charge.append.tick < before.tick)
            ]
            spent = _covers(quota, agent, None) and _passes(quota, charges, {"max_tokens": 1})
            require(not spent, "Bounded", f"{agent.id} of {run.id} asked its model, past {quota}")

    def may_be_out_of_tokens(self, run, agent):
        return any(
            _covers(quota, agent, None)
            and _passes(quota, self._perhaps_counting(quota, run), {"max_tokens": 1})
            for quota in run.code.quotas
        )
