"""Users, approvers and operators. They reach the orchestrator through its public API alone."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from counterfoil.agents import DefinitionError, Quoted
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import CounterfoilError, LogError
from counterfoil.relations import RelationError
from counterfoil.store import Conflict, StoreError
from tests.simulator import scenario as sc
from tests.simulator.actors import CALLER


def _kind_of(error):
    if isinstance(error, LogError) and "Upgrade Counterfoil" in str(error):
        return "told_to_upgrade"
    refusal = isinstance(error, CounterfoilError | StoreError | RelationError | DefinitionError)
    return "refused" if refusal and not isinstance(error, LogError | Conflict) else "bug"


def prompt_of(wish):
    return [wish["own_words"], Quoted(wish["quoted"])] if wish["quoted"] else wish["prompt"]


class People:
    def __init__(self, sim):
        self.sim, self.rng = sim, sim.rng
        self.tasks = []
        self.wishes, self.loans, self.sessions = [], [], {}
        self.forks = {}
        """Their wishes, by run."""
        self.tenants = sc.TENANTS[: self.rng.randint(1, 2)]
        self.users = sc.USERS[: self.rng.randint(1, 3)]
        self.permissions, wildcards = {}, 0.7 if sim.upgrade == "source" else 0.1
        for tenant in sc.TENANTS:
            self.permissions |= {(tenant, sc.BOSS): {sc.APPROVE}, (tenant, sc.INTERN): {sc.READ}}
            for user in sc.USERS:
                held = sc.some(self.rng, [*sc.PERMISSIONS, sc.APPROVE], self.rng.choice([0.5, 0.95]))
                held += [sc.REFUND] * sim.has_edits
                self.permissions[tenant, user] = (
                    {sc.EVERYTHING} if self.rng.random() < wildcards else set(held)
                )

    def principal(self, process, tenant, user):
        return Principal(user, () if process.has_source else self.permissions[tenant, user], tenant)

    def start(self, action, *args, process=None):
        """Do something as one request to a process. If that process dies, the task never ends."""
        process = process or self.rng.choice(self.sim.processes)

        async def request():
            CALLER.set(action.__name__)
            try:
                await process.opened.wait()
                await action(process, *args)
            except Exception as error:
                self.sim.note(_kind_of(error), process, action=action.__name__, error=error)

        task = asyncio.create_task(request(), context=process.context())
        self.tasks.append((process, action.__name__, task))
        return task

    def unanswered(self):
        """The requests that have yet to return, with the names of their actions."""
        return {task: name for process, name, task in self.tasks if not process.dead and not task.done()}

    def interfere(self):
        odds = {
            self.answer: 6,
            self.relate: 3,
            self.lend: 2,
            self.withdraw: 1,
            self.revoke: 2,
            self.cancel: 0.5,
            self.resume: 2,
            self.recover: 1,
            self.ask_again: 0.7,
            self.jump: 2,
            self.change_permission: 2,
            self.restart: 0.7,
            self.fork: 4 * self.sim.has_conversations,
        }
        self.start(self.rng.choices(list(odds), odds.values())[0])

    async def meddle(self, run, grant, arguments):
        """Take away, while a model thinks, just what its call is about to need."""
        user, order = self.sim.owners.get(run), (arguments or {}).get("order_id")
        choices = [(self.revoke, run, grant), (self.jump,)]
        if user:
            choices += [(self.change_permission, user)] * 2
        if user and order:
            choices += [(self.relate, user[0], (user[1], "blocked", f"order:{order}"))] * 6
        await asyncio.wait([self.start(*self.rng.choice(choices))], timeout=0.3)

    async def bar_owner(self, run):
        if user := self.sim.owners.get(run):
            await asyncio.wait([self.start(self.bar_from_agents, user)], timeout=0.3)

    async def lend_for(self, run, arguments):
        """Lend a run's user, while a model thinks, just what its call is about to need."""
        user, order = self.sim.owners.get(run), (arguments or {}).get("order_id")
        if user and order:
            await asyncio.wait([self.start(self.lend, user, order)], timeout=0.3)

    # Asking.

    def new_wish(self):
        rng, code = self.rng, self.sim.versions[0]
        user = None if rng.random() < 0.07 else (rng.choice(self.tenants), rng.choice(self.users))
        session = rng.choice(["chat", "chat", "other", None, None]) if user else None
        agent = "agent0" if rng.random() < 0.7 else rng.choice(list(code.agents))
        scope = sc.random_scope(rng, list(code.tools.values())) if rng.random() < 0.25 else None
        if session:
            agent, scope = self.sessions.setdefault((user, session), (agent, scope))
        number = len(self.wishes)
        wish = {
            **self._words(f"Prompt {number}"),
            "user": user,
            "session": session,
            "agent": agent,
            "scope": scope,
            "context": {"private": number},
            "run_id": f"run{number}" if rng.random() < 0.7 else None,
            "trial": bool(user)
            and not session
            and not scope
            and rng.random() < (0.5 if self.sim.guarded else 0.1),
        }
        self.wishes.append(wish)
        return wish

    def _words(self, own_words):
        quoted = None
        if self.sim.has_targets:
            own_words += f" for {self.rng.choice([*sc.ADDRESSES, 'nobody'])}"
            quoted = self.rng.choice([*sc.ADDRESSES, None])
        prompt = f"{own_words}\n\n{quoted}" if quoted else own_words
        return {"prompt": prompt, "own_words": own_words, "quoted": quoted}

    def rush(self):
        """One user asks several times at once, so that runs race for what is left of a quota."""
        user = self.tenants[0], self.users[0]
        for _ in range(3):
            wish = self.new_wish()
            wish.update(user=user, session=None, agent="agent0", scope=None, trial=False)
            self.start(self.ask, wish)

    async def ask(self, process, wish):
        app, rng, user = process.app, self.rng, wish["user"] and self.principal(process, *wish["user"])
        self.sim.note("wish", process, wish=wish, permissions=sorted(user.permissions if user else ()))
        options = {"agent": wish["agent"], "context": wish["context"]}
        prompt = prompt_of(wish)
        if wish["trial"]:
            return self._told(process, await app.trial(prompt, by=user, reason="Test.", **options))
        scope = None if wish["scope"] is None else Scope.model_validate(wish["scope"])
        options |= {"user": user, "session": wish["session"], "scope": scope, "run_id": wish["run_id"]}
        patience = asyncio.timeout(rng.random() ** 2 * 0.3 if rng.random() < 0.15 else None)
        try:
            async with patience:
                run = await rng.choice([self._run, self._run, self._submit, self._stream])(
                    process, prompt, options
                )
        except TimeoutError:
            if not patience.expired():
                raise
        else:
            self._told(process, run, settled=True, prompt=wish["prompt"])
        finally:
            if patience.expired():  # also if the store failed as its stream was closed
                self.sim.note("left", process, prompt=wish["prompt"])

    async def _run(self, process, prompt, options):
        return await process.app.run(prompt, **options)

    async def _submit(self, process, prompt, options):
        run = await process.app.submit(prompt, **options)
        self._told(process, run)
        return await process.app.wait(run.id)

    async def _stream(self, process, prompt, options):
        async with process.app.stream(prompt, **options) as updates:
            async for update in updates:
                self.sim.texts.append(repr(update))
            return await updates.result()

    async def ask_again(self, process):
        if wishes := [wish for wish in self.wishes if wish["run_id"] and not wish["trial"]]:
            self.sim.seen["a request was repeated"] += 1
            await self.ask(process, self.rng.choice(wishes))

    async def fork(self, process):
        """Any run, at any point, now and then as a stranger. A session that it begins may go on."""
        rng, app = self.rng, process.app
        if not self.sim.owners:
            return
        found = await app.get(rng.choice(list(self.sim.owners)))
        old = self.forks.get(found.id) or next(w for w in self.wishes if w["prompt"] == found.prompt)
        fork_id, length = f"fork{len(self.forks)}", len(found.events)
        wish = old | {
            "fork_id": fork_id,
            "original": found.id,
            "at": rng.choice([None, length, rng.randint(1, length), rng.randint(1, length)]),
            "is_new": rng.random() < 0.5,
            "dry": (dry := rng.random() < (0.8 if found.dry else 0.4)),
            "session": fork_id if old["user"] and not dry and rng.random() < 0.5 else None,
        }
        if wish["is_new"]:
            wish |= self._words(f"Prompt of {fork_id}")
        if old["user"] and rng.random() < 0.1:
            wish["user"] = rng.choice(sc.TENANTS), rng.choice(sc.USERS)
        self.forks[fork_id], user = wish, wish["user"] and self.principal(process, *wish["user"])
        self.sim.note("wish", process, wish=wish, permissions=sorted(user.permissions if user else ()))
        options = {name: wish[name] for name in ("at", "session", "dry", "fork_id")}
        prompt, wait = prompt_of(wish) if wish["is_new"] else None, rng.random() < 0.8
        run = await app.fork(found.id, prompt=prompt, user=user, wait=wait, **options)
        self._told(process, run, settled=wait, prompt=wish["prompt"])
        if wish["session"] and rng.random() < 0.6:
            later = self.new_wish()
            later.update({name: wish[name] for name in ("user", "session", "agent", "scope", "trial")})
            self.start(self.ask, later)

    def _told(self, process, run, *, settled=False, prompt=None):
        told = {"run": run.id, "status": run.status, "length": len(run.events), "prompt": run.prompt}
        self.sim.note("told", process, **told, settled=settled, asked=prompt or run.prompt)

    # Stepping in.

    def _some_run(self):
        return self.rng.choice(self.sim.unfinished() or ["run0"])

    async def answer(self, process, run=None, fit=False):
        rng, app = self.rng, process.app
        waiting = [name for name in self.sim.unfinished() if self.sim.has_asked_a_person(name)]
        if not (run := run or (waiting and rng.choice(waiting))):
            return
        found = await app.get(run)
        tenant, requester = self.sim.owners[run] or ("default", sc.BOSS)
        for question in found.questions:
            by = requester if fit or rng.random() < 0.8 else sc.BOSS
            await self._reply(process, question, (tenant, by))
        for call in rng.sample(found.pending, len(found.pending)):
            unfit = [(tenant, sc.INTERN), (tenant, requester), (sc.TENANTS[tenant == "default"], sc.BOSS)]
            by = (tenant, sc.BOSS) if fit or rng.random() < 0.65 else rng.choice(unfit)
            approved = rng.random() < 0.8
            if self.sim.fault("meddling"):
                await self.meddle(run, call.grant, call.arguments)
            if self.sim.guarded and rng.random() < 0.7:
                await self.bar_owner(run)
            if rng.random() < 0.2:
                inbox = await app.approvals(by=self.principal(process, *by))
                self.sim.note("inbox", process, by=by, calls=[(item.run_id, item.id) for item in inbox])
            changes = self._changes(call) if approved and (not fit or rng.random() < 0.5) else {}
            asked = self.sim.note(
                "answering", process, run=run, call=call.id, by=by, approved=approved, changes=changes
            )
            edit = {"arguments": changes, "reason": str(asked.tick)} if changes else {}
            reply = app.approve if approved else app.reject
            await reply(run, call.id, by=self.principal(process, *by), **edit)
            self.sim.note("answered", process, run=run, call=call.id, by=by, approved=approved)
        if not fit and rng.random() < 0.8:
            await self.resume(process, run)

    async def _reply(self, process, question, by):
        words = self._words(f"Answer {len(self.sim.trace)}")
        about = {"run": question.run_id, "call": question.id, "text": words["prompt"]}
        self.sim.note("replying", process, by=by, own_words=words["own_words"], **about)
        await process.app.answer(
            question.run_id, question.id, prompt_of(words), by=self.principal(process, *by)
        )
        self.sim.note("replied", process, **about)

    def _changes(self, call):
        if not self.sim.has_edits:
            return {}
        names = sc.some(self.rng, [name for name in call.arguments if name in sc.VALUES], 0.7)
        return {name: self.rng.choice(sc.VALUES[name]) for name in names}

    async def revoke(self, process, run=None, grant=None):
        run = run or self._some_run()
        if grant is None:
            grants = [held.id for held in (await process.app.get(run)).grants]
            grant = self.rng.choice(grants[1:] or ["g1"])
        await process.app.revoke(run, grant)
        self.sim.note("stopped", process, run=run, grant=grant)

    async def cancel(self, process):
        run = self._some_run()
        await process.app.cancel(run)
        self.sim.note("stopped", process, run=run, grant="g1")

    async def resume(self, process, run=None):
        self._told(process, await process.app.resume(run or self._some_run()))

    async def recover(self, process):
        for run in await process.app.recover():
            self._told(process, run, settled=True)

    # Changing who may do what.

    async def relate(self, process, tenant=None, write=None):
        tenant = tenant or self.rng.choice(self.tenants)
        await self.change_tuples(process, process.app.relations.tenant(tenant), tenant, write and [write])

    async def change_tuples(self, process, relations, tenant, write=None):
        delete = []
        if not write:
            write, delete = [sc.random_tuple(self.rng)], [sc.random_tuple(self.rng) for _ in range(3)]
        delete = [item for item in delete if item not in write]
        if self.sim.has_conditions:
            write = list(sc.with_conditions(self.rng, dict.fromkeys(write), self.sim.clock()))
        revision = await relations.write(write, delete)
        self.sim.note("related", process, tenant=tenant, revision=revision, write=write, delete=delete)

    async def lend(self, process, user=None, order=None):
        """A loan, which its borrower then tries to pass on."""
        rng = self.rng
        tenant, helped = user or (rng.choice(self.tenants), rng.choice(sc.USERS))
        relations = process.app.relations.tenant(tenant)
        order = f"order:{order or rng.choice(sc.VALUES['order_id'])}"
        first, other = rng.sample([name for name in sc.USERS if name != helped], 2)
        second, third = rng.sample([helped, other], 2)
        for lender, borrower in (first, second), (second, third):
            loan, expires = (
                (lender, borrower, "reader", order),
                timedelta(seconds=rng.choice([0.2, 50, 9000])),
            )
            with suppress(RelationError):
                revision = await relations.lend(*loan, expires=expires, depth=rng.choice([0, 1, 1]))
                self.loans.append((tenant, loan))
                self.sim.note("related", process, tenant=tenant, revision=revision, lend=loan)

    async def withdraw(self, process):
        if self.loans:
            tenant, loan = self.rng.choice(self.loans)
            revision = await process.app.relations.tenant(tenant).withdraw(*loan)
            self.sim.note("related", process, tenant=tenant, revision=revision, withdraw=loan)

    async def change_permission(self, process, user=None):
        user = user or (self.rng.choice(self.tenants), self.rng.choice(self.users))
        self._spell_out(user)
        self.permissions[user] ^= set(self.rng.sample(sc.PERMISSIONS, 2))

    async def bar_from_agents(self, process, user):
        """Take away all that an agent or a trial can require."""
        self._spell_out(user)
        self.permissions[user] -= {sc.SENIOR, sc.TRIAL}
        tenant, delete = user[0], [(user[1], "enabled", sc.BETA)]
        revision = await process.app.relations.tenant(tenant).write([], delete)
        self.sim.note("related", process, tenant=tenant, revision=revision, delete=delete)

    def _spell_out(self, user):
        if sc.EVERYTHING in self.permissions[user]:
            self.permissions[user] = {*sc.PERMISSIONS, sc.APPROVE}

    # Accidents.

    async def jump(self, process):
        self.sim.jumped += self.rng.choice([1, 25, 45, 70, 70, 700, 86_400])
        self.sim.seen["the clock jumped"] += 1

    def lose_locks(self, process):
        """As when a database server drops a connection: the driver lives on, and only its fence stops it."""
        self.sim.disk.unlock_all(process)
        self.sim.note("unlocked", process)
        self.start(
            self.recover,
            process=self.rng.choice([p for p in self.sim.processes if p is not process] or [process]),
        )

    async def upgrade(self, process):
        """Replace a process with today's program, or start that beside it."""
        how = self.rng.choice(["restart", "kill", "beside"])
        self.sim.upgraded = True
        if self.sim.upgrade == "source":
            for user in [user for user in self.permissions if user[1] in self.users]:
                await self.change_permission(process, user)
        if how == "restart":
            await self.restart(process)
        elif how == "kill":
            process.die()
        else:
            self.start(self.recover, process=self.sim.boot(process.code))

    async def restart(self, process):
        if not process.closing:
            await process.close()
