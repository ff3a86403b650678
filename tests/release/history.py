"""An application, and a history of it that holds every type of event.

`python -m tests.release.history FOLDER` records one for a new format. A recorded one is never made again.
"""

import asyncio
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from counterfoil.agents import (
    Approval,
    ModelError,
    ModelReply,
    Related,
    ToolContext,
    Usage,
    call,
    delegate,
    tool,
)
from counterfoil.credentials import OneOf, Principal, Range, Scope, Under
from counterfoil.orchestrator import Forbidden, Limits, Orchestrator, SessionBusy
from tests.world import Clock, Latch, scripted

MODEL = """\
model
  schema 1.1
type user
type order
  relations
    define viewer: [user, user with until]
condition until(current_time: timestamp, end: timestamp) {
  current_time < end
}
"""
ANN = Principal("user:ann", {"read", "refund", "counterfoil:trial"}, tenant="north")
BOSS = Principal("user:boss", {"approve"}, tenant="north")


class Verdict(BaseModel):
    refunded: bool


async def owner(ctx, name):
    return [(ctx.user.id, "viewer", name)]


@tool(permission="read", requires=Related("viewer", "order:{order_id}"), read_only=True)
async def read(order_id: int, ctx: ToolContext, path: str = "/bills/1") -> str:
    """Read a bill."""
    ctx.token("billing")
    return "水费 42.50"


@tool(
    permission="refund",
    requires=Related("viewer", "order:{order_id}", lookup=owner),
    approval=Approval("approve", unless={"amount": Range(max=100)}),
)
async def refund(order_id: int, amount: Decimal) -> str:
    """Pay a bill back."""
    return "refunded"


@tool(public=True, timeout=0.001)
async def hang() -> None:
    await asyncio.Event().wait()


def application(db, clock, latch=None):
    faults = [ModelError("503", retryable=True)]

    def flaky(request):
        if faults:
            raise faults.pop()
        return ModelReply(
            calls=[call(read, order_id=7), call(read, order_id=8), call("invented"), call(hang)],
            reasoning="Both, then.",
            usage=Usage(input_tokens=30, output_tokens=10),
            provider_data={"signature": "abc"},
        )

    clerk = scripted(
        "clerk",
        [flaky, call(refund, order_id=7, amount="500.00"), "Yes.", Verdict(refunded=True)],
        tools=[read, refund, hang],
        output=Verdict,
        instructions=lambda user, context: f"You serve {user.id}.",
    )
    narrowed = delegate(
        clerk,
        "Refund order 7.",
        tools=[read, refund, hang],
        arguments={"order_id": OneOf([7, 8]), "path": Under("/bills"), "amount": Range(min=0, max=900)},
        ttl=60,
        max_calls=9,
        max_tokens=1000,
        totals={"amount": 900},
    )
    supervisor = scripted(
        "supervisor", ["Hello.", narrowed, "Refunded."], delegates=[clerk], permission="read"
    )
    slow = scripted(
        "slow", [latch.then(call(refund, order_id=7, amount=500)) if latch else None], tools=[refund]
    )
    limits = Limits(backoff_seconds=0)
    return Orchestrator(supervisor, slow, store=db, relation_model=MODEL, clock=clock, limits=limits)


async def record(folder):
    db, clock, latch = folder / "log.sqlite", Clock(), Latch()
    async with application(db, clock, latch) as app:
        relations, year = app.relations.tenant("north"), timedelta(days=365)
        await relations.write([("user:cat", "viewer", "order:7"), ("user:cat", "viewer", "order:8")])
        await relations.write([("user:ann", "viewer", "order:9", "until", {"end": clock.now + year})])
        for order in ("order:7", "order:8"):
            await relations.lend("user:cat", "user:ann", "viewer", order, expires=year, depth=1)
        await relations.withdraw("user:cat", "user:ann", "viewer", "order:8")
        await relations.delete([("user:cat", "viewer", "order:8")])
        for name in ("completed", "waiting"):
            common = {"user": ANN, "session": name, "scope": Scope(depth=2), "context": {"desk": 4}}
            await app.run("Hi.", run_id=f"before-{name}", **common)
            await app.run("Refund order 7.", run_id=name, **common)
        [refused] = await asyncio.gather(app.approve("completed", "g2-2-1", by=ANN), return_exceptions=True)
        assert isinstance(refused, Forbidden)
        clock.advance(hours=1)
        await app.approve("completed", "g2-2-1", by=BOSS, reason="Checked.")
        await app.resume("completed")
        await app.trial("Hi.", by=ANN, reason="Trying the prompt.")
        await app.run("Forget me.", user=Principal("user:gone", {"read"}), session="s", run_id="erased")

        await app.submit("Wait.", user=ANN, agent="slow", run_id="revoked")
        await latch.reached.wait()
        await app.revoke("revoked", by=BOSS, reason="Odd.")
        for run_id in ("cancelled", "blocked"):
            await app.submit("Wait.", user=ANN, agent="slow", session="busy", run_id=run_id)
        latch.released.set()
        again = app.run("Wait.", user=ANN, agent="slow", session="busy", run_id="blocked")
        assert isinstance((await asyncio.gather(again, return_exceptions=True))[0], SessionBusy)
        await app.cancel("cancelled")
    async with application(db, clock, latch := Latch()) as app:
        await app.submit("Wait.", user=ANN, agent="slow", run_id="paused")
        await latch.reached.wait()
        await app.export("completed", folder / "export.json")

    command = [sys.executable, "-m", "counterfoil.orchestrator.cli"]
    for words in (["keys", "rotate"], ["erase", "--user", "user:gone", "--yes"]):
        subprocess.run([*command, *words, "--db", db], check=True)
    (folder / "checkpoint.txt").write_bytes(subprocess.check_output([*command, "checkpoint", "--db", db]))
    db.with_name("log.sqlite-locks").unlink()


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
