"""One seed's simulation of gates: callers in several processes use the same ones at once."""

import asyncio
from contextvars import ContextVar
from functools import cache
from unittest.mock import patch

from counterfoil.agents import ExternalTool
from counterfoil.orchestrator.log import gate_journal
from tests.simulator import actors
from tests.simulator import scenario as sc
from tests.simulator.checkers.naive import require
from tests.simulator.gates.callers import Callers
from tests.simulator.gates.checkers import GATE_CHECKERS
from tests.simulator.loop import VirtualLoop
from tests.simulator.simulation import Process, Simulation, leave

PROCESS = ContextVar("process", default=None)
REST_SECONDS = 15
"""Long enough for every call that goes on without its caller."""
SCHEMAS = {"order_id": {"type": "integer"}, "amount": {"type": "number"}}


class TaskKeepingLoop(VirtualLoop):
    """Knows which process started each task."""

    def __init__(self):
        super().__init__()
        self.owners = {}

    def create_task(self, coro, *, context=None, **options):
        if context is not None and PROCESS not in context:  # the library gives its tasks empty contexts
            context.run(PROCESS.set, PROCESS.get())
        task = super().create_task(coro, context=context, **options)
        self.owners[task] = PROCESS.get() if context is None else context[PROCESS]
        return task


@cache
def _external_tool(plan, description):
    schema = {
        "type": "object",
        "properties": {name: SCHEMAS[name] for name in plan.arguments},
        "required": list(plan.arguments),
        "additionalProperties": False,
    }
    return ExternalTool(plan.name, schema, description=description, **actors.access_options(plan))


class GateProcess(Process):
    def agents(self):
        plans = [plan for name, plan in self.code.tools.items() if name in self.sim.external]
        return actors.agents_of(self, instead=[_external_tool(plan, self.wording) for plan in plans])

    def context(self):
        context = super().context()
        context.run(PROCESS.set, self)
        return context


class GateSimulation(Simulation):
    process_class, loop_class, checkers = GateProcess, TaskKeepingLoop, GATE_CHECKERS
    converses = False

    def __init__(self, seed):
        super().__init__(seed)
        self.upgrade, self.upgraded = None, True  # no program under older rules has gates
        self.external = sc.some(self.rng, ["settle", "donate"], 0.5)
        """The tools whose bodies the callers bring."""
        self.replies_per_run *= 2
        if self.rng.random() < 0.3:
            self.rates.crash_in_tool = 0.3
        if self.rng.random() < 0.2:
            self.rates.lost_acknowledgement = 0.15
        self.people = Callers(self)

    def run(self):
        with patch.object(gate_journal, "SUMMARY_EVERY", self.rng.choice([3, 6, 12, 30])):
            return super().run()

    async def _prepare(self):
        await self.boot(self.versions[0]).opened.wait()
        await super()._prepare()
        first, orders = self.processes[0], [f"order:{number}" for number in sc.VALUES["order_id"]]
        for tenant in self.people.tenants:  # so that more of the calls get to run
            more = [(user, "reader", order) for user in sc.USERS for order in orders[:3]]
            more += [(user, "enabled", sc.BETA) for user in sc.USERS]
            await self.people.change_tuples(first, first.app.relations.tenant(tenant), tenant, more)

    async def _storm(self):
        self.calm, rng, people = False, self.rng, self.people
        for _ in range(rng.randint(1, 2)):
            people.start(people.ask, people.new_wish())
        for _ in range(3):
            for _ in range(rng.choice([4, 8, 14])):
                people.act()
                if rng.random() < 0.6:
                    await asyncio.sleep(self.delay())
            await self._quiet()
            people.start(people.answer)
        await self._quiet()
        self.calm = True

    async def _settle(self):
        """With no more faults, callers get their replies by repeating, and nothing is left behind."""
        people = self.people
        await asyncio.sleep(REST_SECONDS)
        self.note("rested", None)
        for run in self.unfinished():
            people.start(people.answer, run, True)
        await self._quiet()
        if self.rng.random() < 0.4:  # the callers come back too late for their approvals
            self.jumped += sc.APPROVAL_SECONDS + sc.MAX_SKEW_SECONDS
        for request in people.waiting + sc.some(self.rng, people.requests, 0.5):
            people.start(people.repeat, request)
        await self._quiet()
        for wish in people.wishes:
            people.start(people.close_gate, wish)
        await self._quiet()
        require(not self.unfinished(), "Ends", f"these gates never ended: {self.unfinished()}")
        await asyncio.sleep(REST_SECONDS)
        for process in self.processes:
            people.start(leave, process=process)
        await self._quiet()
        await asyncio.sleep(REST_SECONDS)
        require(not self.disk.locks, "Ends", f"these locks were never released: {list(self.disk.locks)}")
        left = [
            f"{task.get_coro().__qualname__} in {process}"
            for task, process in self.loop.owners.items()
            if process and not process.dead and not task.done()
        ]
        require(not left, "Ends", f"these tasks outlived their orchestrators: {left}")

    async def _audit(self):
        async with Process(self, self.versions[-1]).app as app:
            for run in self.owners:
                report = await app.verify(run)
                require(report.ok, "Exact", f"{run} doesn't verify: {report.findings[:1]}")
        await super()._audit()
