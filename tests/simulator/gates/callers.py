"""Outside programs. Each notes what it asks of a gate, and what it is told."""

import asyncio
import json
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from counterfoil.agents import Quoted
from counterfoil.agents.context import CURRENT
from counterfoil.credentials import Scope
from counterfoil.orchestrator import Conflict, Forbidden
from tests.simulator import actors
from tests.simulator import scenario as sc
from tests.simulator.people import People, prompt_of

ASKING = ContextVar("asking", default=None)
"""The step at which a caller asked. The body that it brings has to see it."""


@dataclass(frozen=True)
class Request:
    """A call, or a delegation to a sub-agent of the caller's own. Any process can repeat it."""

    wish: dict = field(repr=False)
    parent: "Request | None" = field(repr=False)
    """The delegation whose gate it is for. None for the first agent's."""
    tool: str
    text: str
    meaning: dict | None = field(repr=False)
    """None if the text is broken."""
    key: str | None
    outside: bool = False


class Callers(People):
    def __init__(self, sim):
        super().__init__(sim)
        self.requests, self.delegations, self.waiting, self.interrupted = [], [], [], []
        self.gates, self.shown = {}, {}
        """By process, run and delegation; and by run and grant."""
        self.keyless_share = self.rng.choice([0, 0.3, 0.8])
        for (_, user), held in self.permissions.items():
            if user in sc.USERS:
                held |= set(sc.some(self.rng, [sc.WRITE, sc.REFUND, sc.SENIOR], 0.8))

    def act(self):
        odds = {
            self.new_call: 14,
            self.repeat: 7,
            self.repeat_wrongly: 1,
            self.new_delegation: 2.5,
            self.look: 1.5,
            self.ask_again: 1,
            self.say_more: 0.5,
            self.finish: 0.5,
            self.answer: 4,
            self.relate: 1.5,
            self.revoke: 0.4,
            self.cancel: 0.05,
            self.recover: 0.2,
            self.jump: 0.7,
            self.change_permission: 0.7,
            self.restart: 0.6,
        }
        self.start(self.rng.choices(list(odds), odds.values())[0])

    # Getting a gate.

    def new_wish(self):
        wish = super().new_wish()
        wish |= {"run_id": f"run{len(self.wishes) - 1}", "session": None, "trial": False}
        return wish

    async def ask(self, process, wish):
        actors.CALLER.set("ask")
        user = wish["user"] and self.principal(process, *wish["user"])
        asked = self.sim.note(
            "wish", process, wish=wish, permissions=sorted(user.permissions if user else ())
        )
        is_open = wish["run_id"] in self.sim.owners
        gate = await process.app.open(
            user=user,
            agent=wish["agent"],
            scope=None if wish["scope"] is None else Scope.model_validate(wish["scope"]),
            prompt="" if is_open and self.rng.random() < 0.7 else prompt_of(wish),
            context=wish["context"],
            run_id=wish["run_id"],
            client="editor",
        )
        self.sim.note("opened", process, run=gate.run_id, asked=asked.tick)
        self.gates[process, gate.run_id, None] = gate
        return gate

    async def ask_again(self, process):
        await self.ask(process, self.rng.choice(self.wishes))

    async def _gate(self, process, wish, delegation):
        known = self.gates.get((process, wish["run_id"], delegation and delegation.key))
        if known and self.rng.random() < 0.9:
            return known
        return await (self._send(process, delegation) if delegation else self.ask(process, wish))

    async def _some_gate(self, process):
        """With the wish and the delegation that lead to it."""
        live = [wish for wish in self.wishes if wish["run_id"] in self.sim.unfinished()]
        if not live and len(self.wishes) < 4 and len(self.sim.owners) == len(self.wishes):
            live = [self.new_wish()]
        wish = self.rng.choice(live if live and self.rng.random() < 0.9 else self.wishes)
        below = [delegation for delegation in self.delegations if delegation.wish is wish]
        delegation = self.rng.choice(below) if below and self.rng.random() < 0.5 else None
        return await self._gate(process, wish, delegation), wish, delegation

    # Using it.

    async def look(self, process, gate=None):
        gate = gate or (await self._some_gate(process))[0]
        asked = self.sim.note("looking", process, run=gate.run_id, grant=gate.grant)
        tools = self.shown[gate.run_id, gate.grant] = await gate.tools()
        self.sim.note("shown", process, asked=asked.tick, tools=[definition.name for definition in tools])

    async def _turn(self, process, gate):
        """What the caller's own model would be given. Its tools may be from an earlier look."""
        if (gate.run_id, gate.grant) not in self.shown or self.rng.random() < 0.2:
            await self.look(process, gate)
        tools = self.shown[gate.run_id, gate.grant]
        return SimpleNamespace(tools=tools, messages=(), conversation=f"{gate.run_id}/{gate.grant}")

    async def new_call(self, process):
        gate, wish, parent = await self._some_gate(process)
        turn = await self._turn(process, gate)
        writes = [each for each in turn.tools if each.name in ("settle", "refund", "donate", "delegate")]
        if writes and self.rng.random() < (0.2 if self.sim.has_targets else 0.5):
            turn.tools = writes
        call, meaning = actors.RandomModel(process)._call(turn)
        key = None if self.rng.random() < self.keyless_share else f"call_{len(self.requests)}"
        request = Request(wish, parent, call.name, call.arguments, meaning, key)
        self.requests.append(request)
        if self.sim.fault("meddling"):
            await self.meddle(gate.run_id, gate.grant, meaning)
        if self.rng.random() < 0.15:
            self.start(self.repeat, request)
        await self._send(process, request)

    async def new_delegation(self, process):
        gate, wish, parent = await self._some_gate(process)
        turn = await self._turn(process, gate)
        definition = next((each for each in turn.tools if each.name == "delegate"), None)
        meaning = actors.RandomModel(process)._delegation(turn, definition)
        key = f"call_{len(self.requests)}"
        request = Request(wish, parent, "delegate", json.dumps(meaning), meaning, key, outside=True)
        self.requests.append(request)
        await self._send(process, request)
        self.delegations.append(request)

    async def repeat(self, process, request=None):
        unanswered = self.waiting + self.interrupted
        choices = unanswered if unanswered and self.rng.random() < 0.7 else self.requests
        if request := request or (choices and self.rng.choice(choices)):
            await self._send(process, request)

    async def repeat_wrongly(self, process):
        if keyed := [request for request in self.requests if request.key and not request.outside]:
            request, other = self.rng.choice(keyed), {"amount": self.rng.choice(sc.VALUES["amount"])}
            await self._send(process, replace(request, tool="donate", text=json.dumps(other), meaning=other))

    async def _send(self, process, request):
        gate = await self._gate(process, request.wish, request.parent)
        asked = self.sim.note("calling", process, run=gate.run_id, grant=gate.grant, call=request)
        ASKING.set(asked.tick)
        leaves = not self.sim.calm and self.rng.random() < 0.1
        self.interrupted.append(request)
        try:
            async with asyncio.timeout(self.rng.random() ** 2 * 0.2 if leaves else None):
                answer = await (self._delegate if request.outside else self._call)(process, gate, asked)
        except Exception as error:
            how = {Conflict: "conflict", Forbidden: "forbidden", TimeoutError: "left"}.get(
                type(error), "error"
            )
            self.sim.note("no_reply", process, asked=asked.tick, how=how, message=str(error))
            if how == "left":
                raise Conflict("Its caller went away.") from None
            raise
        self.interrupted.remove(request)
        return answer

    async def _delegate(self, process, gate, asked):
        request, scope = asked.call, dict(asked.call.meaning)
        agent, task = scope.pop("agent"), scope.pop("task")
        child = await gate.delegate(agent, scope=Scope.model_validate(scope), task=task, key=request.key)
        self.sim.note("delegated", process, asked=asked.tick, grant=child.grant)
        self.gates[process, gate.run_id, request.key] = child
        return child

    async def _call(self, process, gate, asked):
        request = asked.call
        body = self._body(process, asked) if request.tool in self.sim.external else None
        reply = await gate.call(request.tool, request.text, key=request.key, run=body)
        self.sim.note("replied", process, asked=asked.tick, reply=reply)
        self.waiting = [other for other in self.waiting if other is not request]
        if reply.status == "waiting":
            self.waiting.append(request)

    def _body(self, process, asked):
        """The tool's usual function, as the caller's own."""
        function = getattr(actors, asked.call.tool)

        def body(**arguments):
            ctx = CURRENT.get()
            self.sim.note("body", process, asked=asked.tick, ambient=ASKING.get(), key=ctx.idempotency_key)
            actors.CALLER.set(None)
            return function(**arguments, ctx=ctx)

        async def async_body(**arguments):
            return await body(**arguments)

        return async_body if asyncio.iscoroutinefunction(function) else body

    async def say_more(self, process):
        wish = self.rng.choice(self.wishes)
        gate, text = await self._gate(process, wish, None), f"Message {len(self.sim.trace)}"
        parts = [text]
        if self.sim.has_targets:
            own, quoted = self.rng.sample(sc.ADDRESSES, 2)
            parts, text = [f"{text} for {own}", Quoted(quoted)], f"{text} for {own}\n\n{quoted}"
        await gate.prompt(parts)
        self.sim.note("prompted", process, run=gate.run_id, text=text)

    async def finish(self, process, gate=None):
        gate = gate or (await self._some_gate(process))[0]
        self.sim.note("finishing", process, run=gate.run_id, grant=gate.grant)
        self._told(process, await gate.finish("Done."))
        self.sim.note("finished", process, run=gate.run_id, grant=gate.grant)

    async def close_gate(self, process, wish):
        if gate := self.gates.get((process, wish["run_id"], None)):
            await self.finish(process, gate)
        else:
            await process.app.cancel(wish["run_id"])
