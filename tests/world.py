"""A small water utility that the orchestrator's tests share."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import anyio
from pydantic import BaseModel

from counterfoil.agents import Agent, Approval, Related, ToolContext, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Range
from counterfoil.store import EMPTY, chain

QUERY = "water-meter:order:query"
SETTLE = "water-meter:order:settle-abnormal"
REFUND = "water-meter:order:refund"
APPROVE = "water-meter:order:approve"

MODEL = """\
model
  schema 1.1
type user
type order
  relations
    define viewer: [user]
    define auditor: [user]
"""

ANN = Principal("user:ann", {QUERY, SETTLE, REFUND})
BOSS = Principal("user:boss", {APPROVE})
ANNS_ORDERS = [("user:ann", "viewer", "order:7"), ("user:ann", "viewer", "order:8")]


class Order(BaseModel):
    order_id: int
    amount: float


class Office:
    """The tools, and a record of the calls that really ran."""

    def __init__(self):
        self.ran = []

        @tool(permission=QUERY, requires=Related("viewer", "order:{order_id}"), read_only=True)
        async def get_water_order(order_id: int) -> Order:
            """Look up one water bill by its number."""
            self.ran.append(("get", order_id))
            return Order(order_id=order_id, amount=42.5)

        @tool(permission=QUERY, read_only=True)
        async def get_latest_water_order_by_meter_code(meter_code: str) -> Order:
            """Find the newest bill of a meter."""
            self.ran.append(("latest", meter_code))
            return Order(order_id=7, amount=42.5)

        @tool(permission=SETTLE)
        def settle_abnormal_water_order(order_id: int, amount: float) -> str:
            """Close a disputed bill at a corrected sum."""
            self.ran.append(("settle", order_id, amount))
            return "settled"

        @tool(
            permission=REFUND,
            approval=Approval(APPROVE, unless={"amount": Range(max=100)}, expires=3 * 86400),
        )
        async def refund(order_id: int, amount: float, ctx: ToolContext) -> str:
            """Pay money back."""
            self.ran.append(("refund", order_id, amount))
            return f"refunded for {ctx.user.id}"

        self.get, self.latest = get_water_order, get_latest_water_order_by_meter_code
        self.settle, self.refund = settle_abnormal_water_order, refund
        self.tools = [self.get, self.latest, self.settle, self.refund]


def scripted(name, turns, **options):
    return Agent(name, model=ScriptedModel(turns), **options)


def results(agent, request=-1):
    """The tool results in one of the requests that a scripted agent was sent."""
    return [json.loads(m.content) for m in agent.model.requests[request].messages if m.role == "tool"]


def shown(agent, request=-1):
    return [definition.name for definition in agent.model.requests[request].tools]


def reasons(run):
    return [denial.reason for denial in run.denials]


def of_type(run, type):
    return [event for event in run.events if event.type == type]


async def reaches(app, run_id, status):
    """Unlike `wait`, this only reads, and so sets nothing going."""
    while (run := await app.get(run_id)).status != status:
        await anyio.sleep(0.02)
    return run


class Clock:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)

    def __call__(self):
        return self.now

    def advance(self, **span):
        self.now += timedelta(**span)


class Latch:
    """Holds a model or a tool until the test lets it go."""

    def __init__(self):
        self.reached, self.released = anyio.Event(), anyio.Event()

    async def hold(self):
        self.reached.set()
        await self.released.wait()

    def then(self, answer):
        async def turn(request):
            await self.hold()
            return answer

        return turn


def rewrite(db, stream, edit, *, rechain=True, keys=None):
    """Tamper as someone with the database file would. `edit` changes the list of events, as dicts."""
    with closing(sqlite3.connect(db)) as conn, conn:
        [(id,)] = conn.execute("SELECT id FROM counterfoil_streams WHERE name = ?", [stream])
        rows = conn.execute(
            "SELECT body, hash FROM counterfoil_events WHERE stream = ? ORDER BY seq", [id]
        ).fetchall()
        spelled = {json.dumps(json.loads(body)): body for body, _ in rows}
        events = [json.loads(body) for body, _ in rows]
        edit(events)
        conn.execute("DELETE FROM counterfoil_events WHERE stream = ?", [id])
        head = EMPTY
        for index, text in enumerate(map(json.dumps, events)):
            body = spelled.get(text, text.encode())
            head = chain(head, body)
            digest = head.hash if rechain or index >= len(rows) else rows[index][1]
            conn.execute(
                "INSERT INTO counterfoil_events (stream, seq, body, hash) VALUES (?, ?, ?, ?)",
                [id, head.seq, body, digest],
            )
        if rechain:
            conn.execute("UPDATE counterfoil_streams SET seq = ?, hash = ? WHERE id = ?", [*head, id])
        if keys:
            [(store_id,)] = conn.execute("SELECT id FROM counterfoil_store")
            seal = keys.sign(f"{store_id}\n{stream}\n{head.seq}\n{head.hash.hex()}".encode())
            conn.execute("UPDATE counterfoil_streams SET seal = ? WHERE id = ?", [seal, id])
