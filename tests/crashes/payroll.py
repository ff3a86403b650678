"""A workflow with sub-agents that pays invoices into a file, and passes numbered points as it goes."""

import json
import os
import threading
from collections import Counter

from counterfoil.agents import Agent, Related, ToolContext, Workflow, call, delegate, tool
from counterfoil.credentials import Principal, Range
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Store, chain

ANN = Principal("user:ann", {"invoice:pay"})
PAYER = ("user:ann", "payer", "account:main")
MODEL = "model\n  schema 1.1\ntype user\ntype account\n  relations\n    define payer: [user]\n"
INVOICES = list(range(1, 9))


def lines(folder, name):
    path = folder / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Points:
    """Calls `action` at one point: `at` is its kind, and which of that kind it is."""

    def __init__(self, folder, at=None, action=None):
        self.folder, self._at, self._action = folder, at and tuple(at), action
        self.counts, self._lock = Counter(), threading.Lock()

    def reach(self, kind):
        with self._lock:
            self.counts[kind] += 1
            due = (kind, self.counts[kind]) == self._at
        if due:
            self._action()

    def write(self, name, *values):
        """Unbuffered, so that it outlives a SIGKILL."""
        descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, json.dumps(values).encode() + b"\n")
        os.close(descriptor)


class WatchedStore(Store):
    def __init__(self, points, timeout):
        super().__init__(points.folder / "log" / "runs.db", timeout=timeout)
        self._points = points

    async def append(self, *appends):
        which = "the last commit" if appends[0].state == "completed" else "a commit"
        self._points.reach(f"before {which}")
        await super().append(*appends)
        for append in appends:
            head = append.after
            for entry in append.entries:
                head = chain(head, entry.body)
            self._points.write("acknowledged", append.stream, head.seq, head.hash.hex())
        self._points.reach(f"after {which}")


class WatchedWorkflow:
    def __init__(self, points, steps):
        self._points, self._workflow = points, Workflow(steps)

    async def reply(self, request, emit):
        self._points.write("asked", request.conversation, request.turn)
        self._points.reach("in a model call")
        return await self._workflow.reply(request, emit)


def _manage(prompt):
    yield call("pay", invoice=1)
    yield [
        delegate("clerk", "2 3 4", arguments={"invoice": Range(2, 4)}),
        delegate("clerk", "5 6 7", arguments={"invoice": Range(5, 7)}, ttl=600),
    ]
    yield call("pay", invoice=8)
    return "Paid."


def _clerk(prompt):
    for invoice in map(int, prompt.split()):
        yield call("pay", invoice=invoice)
        yield call("file", invoice=invoice)
    return "Done."


def _chat(prompt):
    yield call("visit", name=prompt)
    return prompt


def application(points, timeout=30):
    @tool(permission="invoice:pay", requires=Related("payer", "account:main"))
    def pay(invoice: int, ctx: ToolContext) -> str:
        points.reach("before a write")
        points.write("payments", invoice, ctx.idempotency_key)
        points.reach("after a write")
        return "paid"

    @tool(permission="invoice:pay", idempotent=True)
    async def file(invoice: int, ctx: ToolContext) -> str:
        points.write("filings", invoice, ctx.idempotency_key)
        points.reach("in an idempotent tool")
        return "filed"

    @tool(permission="invoice:pay")
    def visit(name: str) -> str:
        points.write("visits", name)
        return "seen"

    (points.folder / "log").mkdir(exist_ok=True)
    clerk = Agent("clerk", model=WatchedWorkflow(points, _clerk), tools=[pay, file])
    return Orchestrator(
        Agent("manager", model=WatchedWorkflow(points, _manage), tools=[pay], delegates=[clerk]),
        Agent("chat", model=WatchedWorkflow(points, _chat), tools=[visit]),
        store=WatchedStore(points, timeout),
        relation_model=MODEL,
    )
