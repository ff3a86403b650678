"""The application that worker processes load. Files in a folder hold it up, and record what it did."""

import asyncio
import os
from pathlib import Path

from counterfoil.agents import Agent, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator, Temporal
from tests.world import MODEL

APP = "tests.fleet.utility:from_environment"


class Folder:
    def __init__(self, path):
        self.path = Path(path)

    def note(self, book, entry):
        with (self.path / f"{book}.book").open("a") as file:
            file.write(f"{entry} {os.getpid()}\n")

    def read(self, book):
        """Each entry, with the process that made it."""
        file = self.path / f"{book}.book"
        lines = file.read_text().splitlines() if file.exists() else []
        return [(entry, int(pid)) for entry, pid in map(str.split, lines)]

    def close(self, *gates):
        for gate in gates:
            (self.path / f"{gate}.gate").touch()

    def open(self, gate):
        (self.path / f"{gate}.gate").unlink()

    async def pass_through(self, gate, entry):
        self.note(gate, entry)
        while (self.path / f"{gate}.gate").exists():
            await asyncio.sleep(0.05)

    async def reached(self, gate, count):
        while len(found := dict(self.read(gate))) < count:
            await asyncio.sleep(0.02)
        return found


def build(store, temporal, folder, takeover_seconds=4):
    """A prompt is ROUND/NAME. Its run can be held at the gates think-ROUND and pay-ROUND."""
    files = Folder(folder)

    @tool(public=True)
    async def pay(prompt: str) -> None:
        files.note("ledger", prompt)
        await files.pass_through(f"pay-{prompt.split('/')[0]}", prompt)

    @tool(requires=Related("viewer", "order:{order_id}"), read_only=True)
    async def look(order_id: int) -> int:
        assert await app.relations.check("user:ann", "viewer", "order:8"), "the app is open in a worker too"
        return os.getpid()

    async def payer(request):
        prompts = [message.content for message in request.messages if message.role == "user"]
        if request.messages[-1].role != "user":
            return " ".join(prompts)
        await files.pass_through(f"think-{prompts[-1].split('/')[0]}", prompts[-1])
        return call(pay, prompt=prompts[-1])

    async def look_again(request):
        await files.pass_through("again", request.messages[0].content)
        return call(look, order_id=7)

    app = Orchestrator(
        Agent("payer", model=ScriptedModel(payer, record=False), tools=[pay]),
        Agent("reader", model=ScriptedModel([call(look, order_id=7), look_again, "done"]), tools=[look]),
        store=store,
        keys=files.path / "keys",
        relation_model=MODEL,
        temporal=Temporal(temporal, takeover_seconds=float(takeover_seconds)),
    )
    return app


def environment(**settings):
    return {f"UTILITY_{name}": str(value) for name, value in settings.items()}


def from_environment():
    ours = {name: value for name, value in os.environ.items() if name.startswith("UTILITY_")}
    return build(**{name.removeprefix("UTILITY_"): value for name, value in ours.items()})
