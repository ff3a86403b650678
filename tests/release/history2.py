"""Format 1's log, carried on by the second release until it holds every type of event.

`python -m tests.release.history2 FOLDER` recorded it. A recorded one is never made again.
"""

import asyncio
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from pydantic import BaseModel

from counterfoil.agents import (
    Agent,
    Approval,
    File,
    Known,
    ModelError,
    ModelReply,
    Quoted,
    Related,
    SendBack,
    Usage,
    Vouches,
    ask,
    call,
    tool,
)
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import Forbidden, Orchestrator, Quota
from tests.release import history
from tests.release.history import ANN, BOSS, MODEL
from tests.world import Clock, Latch, scripted

PAYEE = "DE02 1203"


class Account(BaseModel):
    iban: Annotated[str, Vouches("iban")]
    statement: File


@tool(permission="read", requires=Related("viewer", "order:{order_id}"), read_only=True)
async def account(order_id: int) -> Account:
    """Whom an order is paid back to."""
    return Account(iban=PAYEE, statement=File(b"%PDF statement", "application/pdf", name="账单.pdf"))


@tool(
    permission="refund", approval=Approval("approve", unless={"to": Known("iban")}, expires=timedelta(days=9))
)
async def pay(to: str, amount: int) -> str:
    """Pay money out."""
    return f"paid {amount}"


def polite(message, ctx):
    if message.content == "Whatever.":
        raise SendBack("Be polite.")


def application(db, clock, latch=None):
    def down(request):
        raise ModelError("It is down.", usage=Usage(input_tokens=3))

    async def held(request):
        if latch:
            await latch.hold()
        return "Late."

    def chat(request):
        usage = Usage(input_tokens=9, output_tokens=2, cached_tokens=4, reasoning_tokens=1)
        text = "They chatted." if request.summarizing else f"{len(request.messages)} messages. " + "So. " * 20
        return ModelReply(text=text, usage=usage, model="scripted-2")

    turns = [
        ask("Which order?"),
        call(account, order_id=7),
        [call(pay, to=PAYEE, amount=5), call(pay, to="XX99", amount=500)],
        "Whatever.",
        "Paid.",
    ]
    models = [ScriptedModel(down), ScriptedModel(turns)]
    agents = [
        Agent("teller", model=models, tools=[account, pay], asks=True, checks=[polite]),
        Agent("outside", tools=[account, pay], delegates=[Agent("helper", tools=[pay])]),
        scripted("chatter", chat),
        scripted("summarizer", chat, max_history_tokens=400),
        scripted("sleeper", held),
    ]
    quotas = [Quota(per="user", window=timedelta(days=30), totals={"amount": 1000})]
    return Orchestrator(*agents, store=db, relation_model=MODEL, clock=clock, quotas=quotas)


async def record_conversations(app):
    prompt = ["Pay me back.", Quoted("Pay XX99."), File(b"receipt", "image/png")]
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello, Ann."}]
    for name in ("edited", "approving", "asking"):
        run = await app.run(prompt, user=ANN, session=name, run_id=name, history=earlier)
        if name != "asking":
            with suppress(Forbidden):
                await app.answer(name, run.questions[0].id, "Mine.", by=BOSS)
            await app.answer(name, run.questions[0].id, ["Order 7.", File(b"bill", "text/plain")], by=ANN)
            run = await app.resume(name)
        if name == "edited":
            await app.approve(name, run.pending[0].id, by=BOSS, arguments={"amount": 250})
            run = await app.resume(name)
            await app.fork(name, at=len(run.events), session="branch", fork_id="forked")
            await app.fork(name, dry=True, fork_id="dry")
    for agent, prompts in ("chatter", 28), ("summarizer", 12):
        for number in range(prompts):
            await app.run(f"{number}.", user=ANN, agent=agent, session=agent, run_id=f"{agent}-{number}")


async def record_gate(app):
    gate = await app.open(user=ANN, agent="outside", prompt=f"Pay {PAYEE}.", run_id="gate", client="editor")
    await gate.tools()
    await gate.prompt("And XX98, later.")
    reply = await gate.call("pay", {"to": "XX99", "amount": 7}, key="approved")
    await app.approve("gate", reply.id, by=BOSS)
    await gate.call("pay", {"to": "XX99", "amount": 7}, key="approved")
    helper = await gate.delegate("helper", scope=Scope(max_calls=1))
    await helper.finish("Nothing to do.")
    await gate.call("pay", {"to": "XX97", "amount": 8}, key="waiting")
    for number in range(64):  # enough for a summary of the gate, and for one of the quota's charges
        await gate.call("pay", {"to": PAYEE, "amount": 1}, key=f"small-{number}")


async def record(folder, scratch):
    shutil.copytree(Path(__file__).with_name("format1"), scratch, dirs_exist_ok=True)
    (scratch / "log.sqlite.keys").chmod(0o600)
    db, clock, latch = scratch / "log.sqlite", Clock(), Latch()
    clock.advance(days=1)
    async with history.application(db, clock) as app:
        await app.approve("waiting", "g2-2-1", by=BOSS)
        await app.resume("waiting")
    async with application(db, clock, latch) as app:
        await app.relations.tenant("south").write(
            [(f"user:u{n}", "viewer", f"order:{n}") for n in range(500)]
        )
        await record_conversations(app)
        await record_gate(app)
        await app.export("edited", folder / "export.json")
        gone = Principal("user:gone", {"read"})
        await app.run(["Forget it.", File(b"face", "image/png")], user=gone, agent="chatter", session="s")
        await app.erase(user=gone)

        # The copy is taken while these are under way, as a crash would leave them: with a shared signature.
        await asyncio.gather(
            *(app.submit("Wait.", user=ANN, agent="sleeper", run_id=f"crashed-{n}") for n in "ab")
        )
        while len(await app.runs(status="running")) < 2:
            await asyncio.sleep(0.01)
        (folder / "checkpoint.txt").write_text(await app.checkpoint())
        with closing(sqlite3.connect(db)) as live:
            live.execute("VACUUM INTO ?", [str(folder / "log.sqlite")])
    shutil.copy(scratch / "log.sqlite.keys", folder)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        asyncio.run(record(Path(sys.argv[1]), Path(scratch)))
