"""The application that these tests serve. `counterfoil serve` loads `app` from here."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from counterfoil.agents import Agent, Approval, ExternalTool, ToolContext, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Range
from counterfoil.orchestrator import Orchestrator

BOSS = Principal("user:boss", permissions={"order:approve"})
BOTH = "order:read order:refund"


class Order(BaseModel):
    id: int
    seen_by: str


class Shop:
    def __init__(self):
        self.refunds = []
        self.entered, self.release = asyncio.Event(), asyncio.Event()

        @tool(permission="order:read", read_only=True)
        async def get_order(order_id: int, ctx: ToolContext) -> Order:
            """Look an order up."""
            return Order(id=order_id, seen_by=f"{ctx.tenant}/{ctx.user.id}")

        @tool(
            permission="order:refund", approval=Approval("order:approve", unless={"amount": Range(max=100)})
        )
        async def refund(order_id: int, amount: float) -> str:
            """Pay money back."""
            self.refunds.append((order_id, amount))
            return "refunded"

        @tool(permission="order:ship")
        async def ship(order_id: int) -> str:
            """Send an order off."""
            self.entered.set()
            await self.release.wait()
            return "shipped"

        theirs = ExternalTool("theirs", {"type": "object", "properties": {}}, permission="order:read")
        model = ScriptedModel([call("refund", order_id=9, amount=500), "Paid."])
        clerk = Agent("clerk", tools=[refund], model=model, permission="clerk:use")
        self.agents = (
            Agent("desk", tools=[get_order, refund, ship, theirs], delegates=[clerk]),
            Agent("audit", tools=[get_order], permission="audit:use"),
        )

    def app(self, **options):
        return Orchestrator(*self.agents, **options)


@tool(permission="order:refund")
async def pay(order_id: int) -> str:
    """Pay, and return once the file `release` exists."""
    with Path("payments").open("a") as payments:
        payments.write(f"{order_id}\n")
    while not Path("release").exists():
        await asyncio.sleep(0.01)
    return "paid"


@tool(public=True, read_only=True)
def chatter() -> str:
    """Write to standard output in every way."""
    print("printed by a tool")
    os.write(1, b"written by a tool\n")
    subprocess.run([sys.executable, "-c", "print('printed by a child')"], check=True)
    return f"read {sys.stdin.read()!r}"


def app():
    print("printed at import", flush=True)
    return Orchestrator(Agent("till", tools=[pay, chatter]), *Shop().agents, store="runs.db")


def user_of(claims):
    return Principal(f"user:{claims['email']}", claims["roles"])
