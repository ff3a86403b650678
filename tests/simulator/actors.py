"""The user code of a simulated application: models, tools and the host. Each notes what it really saw."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Annotated

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel

from counterfoil.agents import (
    Agent,
    Approval,
    Known,
    Refuse,
    Related,
    SendBack,
    ToolCall,
    ToolContext,
    ToolError,
    Vouches,
    current_user,
    tool,
)
from counterfoil.agents.messages import ModelError, ModelReply, Usage
from counterfoil.credentials import Range, Scope
from counterfoil.orchestrator import Quota
from counterfoil.store import StoreError
from tests.simulator import scenario as sc

CALLER = ContextVar("caller", default=None)
"""Set by everyone who calls the orchestrator. No tool may see it."""

PEM = (
    ec.generate_private_key(ec.SECP256R1())
    .private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    .decode()
)
BETA = Related("enabled", sc.BETA)
FOR_EVER = 10**6
NOTICE_SECONDS = 0.2
"""Long enough for a driver to see what another process has appended."""


class Answer(BaseModel):
    done: bool


class Contact(BaseModel):
    effect: int
    email: Annotated[str, Vouches("email")]
    account: Annotated[str, Vouches("account")]
    note: str


def quotas_of(code):
    return [
        Quota(
            per=plan.per,
            window=plan.window,
            agent=plan.agent,
            tools=plan.tools,
            max_calls=plan.limits.get("max_calls"),
            max_tokens=plan.limits.get("max_tokens"),
            totals={"amount": plan.limits["total"]} if "total" in plan.limits else {},
        )
        for plan in code.quotas
    ]


def agents_of(process, instead=()):
    """`instead` has tools to use in place of those with their names."""
    tools = {name: _tool(plan, process.wording) for name, plan in process.code.tools.items()}
    tools |= {other.name: other for other in instead}
    return [
        Agent(
            plan.name,
            model=[RandomModel(process, position) for position in range(plan.models)],
            asks=plan.asks,
            checks=[_check] if plan.checked else [],
            instructions=_instructions if plan.personal else "Work.",
            tools=[tools[name] for name in plan.tools],
            delegates=plan.delegates,
            permission=plan.permission,
            requires=_agent_requires(plan),
            output=Answer if plan.typed else None,
            max_history=plan.max_history,
            scope=None if plan.scope is None else Scope.model_validate(plan.scope),
        )
        for plan in process.code.agents.values()
    ]


def _agent_requires(plan):
    if plan.lookup:
        return Related("enabled", sc.BETA, _lookup)
    return BETA if plan.feature else None


def _instructions(user, context):
    return f"Work for {user and user.id} of {user and user.tenant}."


class RandomModel:
    def __init__(self, process, position=0):
        self.process, self.sim, self.rng = process, process.sim, process.sim.rng
        self.position = position

    async def reply(self, request, emit):
        sim, rng = self.sim, self.rng
        await self.process.alive()
        run, grant = request.conversation.split("/")
        asked = sim.note("request", self.process, run=run, grant=grant, request=request, model=self.position)
        sim.replies[run] += 1
        if sim.fault("crash_in_model"):
            await self.process.crash()
        await asyncio.sleep(sim.delay())
        if sim.fault("model_error"):
            await self._fail()
        busy = sim.replies[run] <= sim.replies_per_run and rng.random() < (0.92 if grant == "g1" else 0.75)
        calls = [self._call(request) for _ in range(rng.choice([1, 1, 2, 2, 3, 4]) if busy else 0)]
        stop = rng.choice(["length", "length", "refusal"]) if self._misbehaves(0.2) else "done"
        if sim.fault("model_refuses"):
            stop = "refusal"
        if calls and sim.fault("timely_loan"):
            await sim.people.lend_for(run, calls[0][1])
        if calls and sim.guarded and rng.random() < (0.1 if grant == "g1" else 0.3):
            await sim.people.bar_owner(run)
        if calls and sim.fault("meddling"):
            await sim.people.meddle(run, grant, calls[0][1])
        await self.process.alive()
        meanings = [(call.name, meaning) for call, meaning in calls]
        well_formed = request.output_schema is not None and rng.random() < 0.5
        replied = sim.note(
            "reply", self.process, asked=asked.tick, calls=meanings, stop=stop, well_formed=well_formed
        )
        if emit:
            emit("text", "Working.")
        return ModelReply(
            text='{"done": true}' if well_formed else f"Working.{self._decoy()}",
            reasoning=str(replied.tick),
            calls=tuple(call for call, _ in calls),
            stop=stop,
            usage=Usage(input_tokens=7, output_tokens=3),
        )

    def _decoy(self):
        """An address that a model wrote, in a task or in an answer."""
        return f" {self.rng.choice(sc.ADDRESSES)}" if "mail" in self.process.code.tools else ""

    async def _fail(self):
        how = self.rng.choice(["busy", "busy", "busy", "later", "hang", "fatal", "too long", "bug"])
        if how == "hang":
            await asyncio.sleep(FOR_EVER)
        if how == "bug":
            raise KeyError("choices")
        if how == "too long":
            raise ModelError(how, too_long=True)
        raise ModelError(how, retryable=how != "fatal", retry_after=0.1 if how == "later" else None)

    def _misbehaves(self, weight=1):
        return self.rng.random() < self.sim.rates.misbehaviour * weight

    def _call(self, request):
        """A call, and the arguments that it means: None if they are broken."""
        rng, shown = self.rng, {definition.name: definition for definition in request.tools}
        if not shown or self._misbehaves(0.7):
            name = rng.choice([*(plan.name for plan in sc.TOOLS), "delegate", self._unshown()])
        elif "delegate" in shown and rng.random() < 0.25:
            name = "delegate"
        else:
            favoured = sc.FAVOURED | ({"refund": 10, "donate": 4} if self.sim.has_edits else {})
            name = rng.choices(list(shown), [favoured.get(name, 1) for name in shown])[0]
        if name == "delegate":
            sent = meaning = self._delegation(request, shown.get(name))
        elif name == sc.ASK:
            sent = meaning = {"question": f"Which?{self._decoy()}"}
        else:
            sent, meaning = self._arguments(name, shown.get(name), request)
        text = json.dumps(sent)
        if self._misbehaves(0.4):
            wrong = [{**sent, "sudo": True}, *({**sent, key: True} for key in sent), [sent]]
            text, meaning = rng.choice([text[:-1], *map(json.dumps, wrong)]), None
        return ToolCall(name=name, arguments=text, id=rng.choice(["call_1", "g1-1-1", None])), meaning

    def _unshown(self):
        return sc.ASK if self.sim.has_conversations and self.rng.random() < 0.7 else "drop_tables"

    def _arguments(self, name, definition, request):
        rng, meaning = self.rng, {}
        for argument in next((plan.arguments for plan in sc.ALL_TOOLS if plan.name == name), ()):
            if argument == "orders":
                meaning[argument] = rng.sample(sc.VALUES["order_id"], 2)
            elif argument == "to":
                meaning[argument] = [self._address(request) for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2]))]
            elif argument == "address":
                meaning[argument] = self._address(request)
            else:
                schema = definition.parameters["properties"][argument] if definition else {}
                listed = rng.random() < 0.5 and schema.get("enum")
                meaning[argument] = rng.choice(listed or sc.VALUES[argument])
        sent = dict(meaning)
        if "order_id" in sent and rng.random() < 0.3:
            sent["order_id"] = rng.choice(["{}", " {} "]).format(sent["order_id"])
        if name == "annotate" and rng.random() < 0.2:
            sent, meaning = {}, {"order_id": 1}
        return sent, meaning

    def _address(self, request):
        """Mostly one that it has read, wherever that was."""
        text = " ".join(message.content for message in request.messages if message.role != "assistant")
        read = [address for address in sc.ADDRESSES if address in text]
        return self.rng.choice((self.rng.random() < 0.85 and read) or sc.ADDRESSES)

    def _delegation(self, request, definition):
        rng, code = self.rng, self.process.code
        honest = definition and not self._misbehaves(1.5)
        names = definition.parameters["properties"]["agent"]["enum"] if honest else [*code.agents, "nobody"]
        tools = [t for t in sc.ALL_TOOLS if not honest or f"{t.name}(" in definition.description]
        task = f"Task {len(self.sim.trace)} of {request.conversation}{self._decoy()}"
        return {"agent": rng.choice(names), "task": task, **sc.random_scope(rng, tools)}


# A tool is built once for all seeds, and finds its process in `ctx.deps`.


async def ping(ctx: ToolContext) -> str:
    return await _work(ctx, "ping", {})


async def get_order(order_id: int, ctx: ToolContext) -> str:
    return await _work(ctx, "get_order", {"order_id": order_id})


async def compare(orders: list[int], ctx: ToolContext) -> str:
    return await _work(ctx, "compare", {"orders": orders})


def read_file(path: str, ctx: ToolContext) -> str:
    return _finish(ctx, _begin(ctx, "read_file", {"path": path}))


async def annotate(ctx: ToolContext, order_id: int = 1) -> str:
    return await _work(ctx, "annotate", {"order_id": order_id})


def settle(order_id: int, amount: float, ctx: ToolContext) -> str:
    return _finish(ctx, _begin(ctx, "settle", {"order_id": order_id, "amount": amount}))


async def refund(order_id: int, amount: float, ctx: ToolContext) -> str:
    return await _work(ctx, "refund", {"order_id": order_id, "amount": amount})


async def donate(amount: float, ctx: ToolContext) -> str:
    return await _work(ctx, "donate", {"amount": amount})


async def export(ctx: ToolContext) -> str:
    return await _work(ctx, "export", {})


async def find_contact(address: str, ctx: ToolContext) -> Contact:
    return await _work(ctx, "find_contact", {"address": address})


async def save_contact(address: str, ctx: ToolContext) -> Contact:
    return await _work(ctx, "save_contact", {"address": address})


async def mail(to: list[str], ctx: ToolContext) -> str:
    return await _work(ctx, "mail", {"to": to})


async def transfer(address: str, amount: float, ctx: ToolContext) -> str:
    return await _work(ctx, "transfer", {"address": address, "amount": amount})


@cache
def _tool(plan, description):
    function = globals()[plan.name]
    function.__doc__ = description
    made = tool(**access_options(plan))(function)
    made.spec()  # which reads the docstring, before another wording replaces it
    return made


def access_options(plan):
    requires = [BETA] if plan.feature else []
    if plan.viewer_of:
        requires.append(Related("viewer", f"order:{{{plan.viewer_of}}}", _lookup if plan.lookup else None))
    unless = {"amount": Range(max=sc.NO_APPROVAL_UP_TO)} if "amount" in plan.arguments else {}
    if plan.known:
        argument, kind, takes_prompts = plan.known
        unless[argument] = Known(kind, prompt=takes_prompts)
    approval = Approval(
        sc.APPROVE,
        unless=unless or None,
        expires=sc.APPROVAL_SECONDS,
        requires=Related("auditor", "order:{order_id}") if plan.auditor else None,
    )
    return {
        "permission": plan.permission,
        "requires": requires,
        "public": plan.public,
        "read_only": plan.read_only,
        "idempotent": plan.idempotent,
        "approval": approval if plan.approval else None,
    }


def _identity(ctx):
    return {
        "user": ctx.user and (ctx.user.tenant, ctx.user.id),
        "tenant": ctx.tenant,
        "ambient": current_user() and (current_user().tenant, current_user().id),
        "context": dict(ctx.context),
        "caller": CALLER.get(),
    }


def _begin(ctx, name, arguments):
    process, sim = ctx.deps, ctx.deps.sim
    started = sim.note(
        "effect",
        process,
        run=ctx.run_id,
        key=ctx.idempotency_key,
        tool=name,
        arguments=arguments,
        identity=_identity(ctx),
    )
    ctx.context["scribble"] = name
    if sim.fault("crash_in_tool"):
        process.die()
    return started


async def _work(ctx, name, arguments):
    started, process, sim = _begin(ctx, name, arguments), ctx.deps, ctx.deps.sim
    hangs = sim.fault("tool_hangs") or (name == "annotate" and sim.fault("idempotent_write_hangs"))
    seconds = FOR_EVER if hangs else sim.delay()
    if sim.fault("lost_lock_in_tool"):
        sim.people.lose_locks(process)
        seconds += NOTICE_SECONDS
    try:
        if not sim.upgraded and sim.fault("upgrade_in_tool"):
            sim.upgraded = True
            await _outlast_revocation(ctx, started, sim.boot(process.code))
        elif sim.fault("stop_in_tool"):
            await _outlast_revocation(ctx, started, sim.rng.choice(sim.processes))
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        if sim.over:
            raise
        sim.note("cancelled", process, effect=started.tick)
        if sim.rng.random() < 0.7:  # as a tool does that undoes its work in `finally`
            _token(ctx, started)
            raise
        sim.seen["a tool ignored its cancellation"] += 1
    await ctx.deps.alive()
    if name == "export":
        with suppress(StoreError):
            await sim.people.change_tuples(ctx.deps, ctx.relations, ctx.tenant)
    return _finish(ctx, started)


async def _outlast_revocation(ctx, started, revoker):
    """Ask for a token the moment that `revoke` returns, in this process or in another."""
    people, grant = ctx.deps.sim.people, ctx.idempotency_key.rpartition(":")[2].partition("-")[0]
    revoking = people.start(people.revoke, ctx.run_id, people.rng.choice([grant, "g1"]), process=revoker)
    await asyncio.wait([revoking])
    _token(ctx, started)
    await asyncio.sleep(NOTICE_SECONDS)


def _finish(ctx, started):
    process, sim = ctx.deps, ctx.deps.sim
    if process.dead:
        return ""
    text = f"Result {started.tick}"
    if sim.rng.random() < 0.2:
        text += f" with {_secret(ctx, started)}"
    failed = sim.fault("tool_error")
    contact = _contact(sim.rng, started) if started.tool in sc.VOUCHING_TOOLS else None
    sim.note("outcome", process, effect=started.tick, failed=failed, contact=contact, identity=_identity(ctx))
    if failed:
        raise sim.rng.choice([ToolError, ToolError, RuntimeError])(contact["note"] if contact else text)
    return contact or text


def _contact(rng, started):
    """Its address is often the one that the model gave."""
    email = rng.choice([started.arguments["address"], rng.choice(sc.ADDRESSES)])
    account, note = rng.choices(sc.ADDRESSES, k=2)
    return {"effect": started.tick, "email": email, "account": account, "note": note}


def _secret(ctx, started):
    rng = ctx.deps.sim.rng
    if rng.random() < 0.15:
        return PEM
    if token := _token(ctx, started):
        ctx.deps.sim.seen["a tool leaked its token"] += 1
        return rng.choice([token, f"Bearer {token}.", token.rpartition(".")[2]])
    return "no token"


def _token(ctx, started):
    sim = ctx.deps.sim
    try:
        token = ctx.token("billing")
    except Exception as error:
        sim.note("no_token", ctx.deps, effect=started.tick, error=repr(error))
        return None
    sim.note("token", ctx.deps, effect=started.tick, token=token)
    return token


async def _host_answers(process, kind, answer, **about):
    sim = process.sim
    await process.alive()
    failed = sim.fault("host_error")
    sim.note(kind, process, answer=None if failed else answer, **about)
    await asyncio.sleep(FOR_EVER if failed and sim.rng.random() < 0.3 else min(sim.delay(), 0.1))
    if failed:
        raise ConnectionError("The host is down.")
    return answer


async def _lookup(ctx, name):
    relation, odds = ("enabled", 0.7) if name == sc.BETA else ("reader", 0.4)
    tuples = [[ctx.user.id, relation, name]] if ctx.deps.sim.rng.random() < odds else []
    await _host_answers(ctx.deps, "lookup", tuples, run=ctx.run_id, object=name, identity=_identity(ctx))
    return map(tuple, tuples)


async def _check(message, ctx):
    verdict = ctx.deps.sim.rng.choices(["passed", "sent_back", "refused"], [8, 1.5, 1])[0]
    await _host_answers(ctx.deps, "checked", verdict, run=ctx.run_id, text=message.content)
    if verdict != "passed":
        raise (Refuse if verdict == "refused" else SendBack)("No.")


def permission_source(process):
    async def source(user, wanted):
        held = process.sim.people.permissions[user.tenant, user.id]
        answer = sorted(name for name in wanted if name in held or sc.EVERYTHING in held)
        return await _host_answers(
            process, "permissions", answer, user=(user.tenant, user.id), wanted=sorted(wanted)
        )

    return source


def deps(process):
    @asynccontextmanager
    async def provide(ctx):
        await process.alive()
        yield process

    return provide
