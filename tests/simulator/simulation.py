"""One seed's simulation: processes come and go, people act, and then the checkers read the trace."""

import asyncio
import hashlib
import json
import random
from collections import Counter
from contextvars import Context
from types import SimpleNamespace
from unittest.mock import patch

from counterfoil.credentials import Keys
from counterfoil.orchestrator import Limits, Orchestrator
from counterfoil.orchestrator.core.rules import TODAY
from counterfoil.orchestrator.log import accounts
from tests.simulator import actors
from tests.simulator import scenario as sc
from tests.simulator.audit import audit, no_clock
from tests.simulator.checkers import CHECKERS, check
from tests.simulator.checkers.naive import Violation, require
from tests.simulator.disk import Disk, SimulatedStore
from tests.simulator.loop import Stuck, sealed_off
from tests.simulator.older import IS_OLDER, MixedLoop, older_questions
from tests.simulator.people import People

KEYS = Keys.from_pem(actors.PEM)
EPOCH = 1_900_000_000
NEWEST_RULES = TODAY.version
MAX_PROCESSES = 8
PATIENCE_SECONDS = 60
UNFINISHED = ("queued", "running", "waiting", "open")


class Process:
    """An orchestrator. Once it is dead, none of its tasks gets through to the store or to user code."""

    def __init__(self, sim, code, *, outdated=False, **options):
        self.sim, self.code, self.dead, self.closing = sim, code, False, False
        self.rules = 1 if outdated and sim.upgrade == "rules" else NEWEST_RULES
        self.has_source = not outdated if sim.upgrade == "source" else sim.has_source
        self.outdated, self.wording = outdated, sim.rng.choice(["Does it.", "Does it well."])
        self.number = sim.started = sim.started + 1
        skew = sim.rng.choice([0, 0, sim.rng.uniform(0, sc.MAX_SKEW_SECONDS)])
        self.opened = asyncio.Event()
        self.app = Orchestrator(
            *self.agents(),
            store=SimulatedStore(self),
            relation_model=sc.CONDITIONAL_MODEL if sim.has_conditions else sc.RELATION_MODEL,
            permission_source=actors.permission_source(self) if self.has_source else None,
            deps=actors.deps(self),
            max_depth=code.max_depth,
            limits=Limits(**code.limits),
            quotas=actors.quotas_of(code),
            **{"keys": KEYS, "clock": lambda: sim.clock() + skew, **options},
        )

    def __repr__(self):
        return f"p{self.number}"

    def agents(self):
        return actors.agents_of(self)

    def context(self):
        """For a task that enters this process."""
        context = Context()
        context.run(IS_OLDER.set, self.rules == 1)
        return context

    async def open(self):
        await self.app.__aenter__()
        self.opened.set()

    async def alive(self):
        if self.dead:
            await asyncio.Future()

    def die(self):
        if not self.dead:
            self.dead = True
            self.sim.note("died", self)
            self.sim.disk.unlock_all(self)
            self._make_way()

    async def crash(self):
        self.die()
        await self.alive()

    async def close(self):
        self._make_way()
        await self.app.__aexit__(None, None, None)
        self.sim.seen["a process shut down in good order"] += 1

    def _make_way(self):
        if not self.closing:
            self.closing = True
            self.sim.note("closing", self)
            self.sim.processes.remove(self)
            successor = self.sim.boot(self.sim.rng.choice(self.sim.versions))
            if self.sim.rng.random() < 0.7:
                self.sim.people.start(self.sim.people.recover, process=successor)


class Simulation:
    process_class, loop_class, checkers = Process, MixedLoop, CHECKERS
    converses = True

    def __init__(self, seed):
        self.seed, self.rng, self.loop = seed, random.Random(seed), self.loop_class()
        rng = self.rng
        self.guarded = rng.random() < 0.3
        """Many agents require something, and users often lose it."""
        self.versions = [sc.random_code(rng, self.guarded)]
        if rng.random() < 0.4:
            self.versions.append(sc.next_version(rng, self.versions[0]))
        self.has_targets, self.has_quotas = rng.random() < 0.25, rng.random() < 0.3
        self.has_targets |= seed % 10 == 3  # so that half of the seeds with conversations have targets
        if self.has_targets:
            self.versions = [sc.with_targets(rng, code) for code in self.versions]
        if self.has_quotas:
            quotas = sc.random_quotas(rng, self.versions[0])
            self.versions = [sc.with_quotas(rng, code, quotas) for code in self.versions]
        self.rates, self.has_source = sc.random_rates(rng), rng.random() < 0.5
        self.upgrade = rng.choice([None, None, None, "rules", "rules", "source"])
        """What the first processes lack, and later ones have: today's rules, or a permission source."""
        self.upgraded = self.upgrade is None
        self.has_edits = seed % 5 in (1, 3) and self.upgrade != "rules"  # no program under rules 1 had them
        self.has_conversations = self.has_edits and self.converses
        """Agents ask questions, are checked and fall back, and users fork."""
        if self.has_conversations:
            self.versions = list(sc.with_conversations(rng, self.versions))
        self.has_conditions = rng.random() < 0.3
        self.replies_per_run, self.replies = rng.randint(2, 7) + 3 * self.has_targets, Counter()
        self.disk, self.processes, self.people = Disk(), [], People(self)
        self.started, self.jumped, self.calm, self.over = 0, 0, True, False
        self.trace, self.owners = [], {}
        self.texts = []
        """What went to an operator's logger or a user's browser."""
        self.seen = Counter()
        """The situations that came about."""

    def clock(self):
        return EPOCH + self.loop.time() + self.jumped

    def delay(self):
        return self.rng.choice([0, 0.001, 0.01, 0.05, 0.15]) * self.rng.random()

    def fault(self, name):
        rate = getattr(self.rates, name)
        if not rate or self.calm or (name.startswith("crash") and self.started >= MAX_PROCESSES):
            return False
        if happens := self.rng.random() < rate:
            self.seen[name.replace("_", " ")] += 1
        return happens

    def note(self, kind, process, **details):
        fact = SimpleNamespace(
            tick=len(self.trace), time=self.loop.time(), clock=self.clock(), kind=kind, process=process
        )
        vars(fact).update(details)
        if not self.over and (kind == "died" or not (process and process.dead)):
            self.trace.append(fact)
        if kind == "landed" and (first := fact.events[0])["type"] == "run.requested":
            user = first.get("user")
            self.owners[first["run"]] = user and (user.get("tenant", "default"), user["id"])
        return fact

    def unfinished(self):
        return [run for run in self.owners if self.disk.streams[f"run/{run}"].state in UNFINISHED]

    def has_asked_a_person(self, run):
        bodies = [record.body for record in self.disk.streams[f"run/{run}"].records]
        return any(b'"approval.requested"' in body or b'"question.asked"' in body for body in bodies)

    def boot(self, code):
        process = self.process_class(self, code, outdated=not self.upgraded)
        self.processes.append(process)
        opening = self.loop.create_task(process.open(), context=process.context())
        self.people.tasks.append((process, "open", opening))
        return process

    def run(self):
        """Raises a `Violation` if a checker objects."""
        self.loop.set_exception_handler(
            lambda _, context: self.note(
                "bug", None, action=context["message"], error=context.get("exception")
            )
        )
        with (
            sealed_off(
                self.seed, lambda: 0.5 if self.fault("tool_hangs") else self.delay(), self.texts.append
            ),
            older_questions(),
            patch.multiple(accounts, SUMMARY_EVERY=sc.SUMMARY_EVERY, SLICES=sc.SLICES),
            patch("counterfoil.orchestrator.runtime.recovery.QUEUED_AT_ONCE", 2),
        ):
            try:
                self.loop.run_until_complete(self._main())
            except Stuck as error:
                raise Violation("Ends", str(error)) from None
            finally:
                self.over = True
                self.loop.shut_down()
        return self

    async def _main(self):
        await self._prepare()
        await self._storm()
        try:
            await self._settle()
        finally:
            check(self)  # what it finds comes first, and is usually the cause of a run's not ending
        await self._audit()

    async def _prepare(self):
        people = self.people
        for _ in range(2 if self.has_quotas else self.rng.randint(1, 2)):
            await self.boot(self.versions[0]).opened.wait()
        first = self.processes[0]
        for tenant in people.tenants:
            relations = first.app.relations.tenant(tenant)
            await people.change_tuples(first, relations, tenant, sc.first_tuples(self.rng))
        for _ in range(self.rng.choice([0, 0, 4])):
            await people.start(people.lend)

    async def _storm(self):
        self.calm, rng, people = False, self.rng, self.people
        steps = ["ask"] * rng.randint(1, 4) + ["interfere"] * rng.choice([2, 8, 14])
        steps += ["upgrade"] * (not self.upgraded and rng.random() < 0.7)
        if self.has_quotas:
            people.rush()
        for step in ["ask", *rng.sample(steps, len(steps))]:
            if step == "ask":
                people.start(people.ask, people.new_wish())
            elif step == "upgrade":
                people.start(people.upgrade)
            else:
                people.interfere()
            await asyncio.sleep(self.delay())
        await self._quiet()
        if not self.upgraded:  # the runs that are left now wait for approvers
            people.start(people.upgrade)
            await self._quiet()
        for _ in range(4):
            if self.has_conversations and rng.random() < 0.7:
                people.start(people.fork)
                await self._quiet()
            if self.unfinished():
                people.start(people.answer)
                people.start(rng.choice([people.answer, people.recover, people.jump]))
                people.interfere()
                await self._quiet()
        self.calm = True

    async def _quiet(self):
        deadline = self.loop.time() + PATIENCE_SECONDS
        while tasks := self.people.unanswered():
            names = ", ".join(tasks.values())
            require(self.loop.time() < deadline, "Ends", f"these requests never returned: {names}")
            await asyncio.wait(tasks, timeout=0.5)

    async def _settle(self):
        """With no more faults, `recover` and approvers are all that it takes to end every run."""
        people = self.people
        self.upgraded = True
        keeper = next((p for p in self.processes if p.code is self.versions[0] and not p.outdated), None)
        keeper = keeper or self.boot(self.versions[0])  # the version that has every agent
        for attempt in range(40):
            if not self.unfinished():
                break
            people.start(people.recover, process=keeper)
            await self._quiet()
            await asyncio.sleep(0.1)
            if attempt % 3 == 2:
                self.jumped += sc.APPROVAL_SECONDS + sc.MAX_SKEW_SECONDS
            for run in self.unfinished():
                people.start(people.answer, run, True, process=keeper)
            await self._quiet()
        require(not self.unfinished(), "Ends", f"these runs never ended: {self.unfinished()}")
        for process in self.processes:
            people.start(leave, process=process)
        await self._quiet()
        require(not self.disk.locks, "Ends", f"these locks were never released: {list(self.disk.locks)}")

    async def _audit(self):
        public_keys = Keys.from_jwks(KEYS.jwks())
        async with Process(self, self.versions[-1], keys=public_keys, clock=no_clock).app as app:
            await audit(self, app)

    def digest(self):
        """Of everything that happened, and when."""
        story = [
            (fact.kind, fact.time, repr(fact.process), getattr(fact, "events", 0)) for fact in self.trace
        ]
        return hashlib.sha256(json.dumps(story).encode()).hexdigest()[:16]


async def leave(process):
    process.sim.note("closing", process)
    await process.app.__aexit__(None, None, None)
