"""The console's pages with 100,000 runs and 2,000 waiting calls, against a tenth of that.

    python -m benchmarks.console [--runs N] [--folder PATH]

One tenant has all the runs, spread over 28 days. They are sealed copies of four real ones, and each has
charged a quota. Pages are asked for in this process, through the service's ASGI application, once it has read
the waiting runs in the background. It exits 1 if a first load's ratio is over 2, or that of later ones.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import httpx2

from counterfoil.agents import Agent, Approval, ModelReply, Related, Usage, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator, Quota, Run
from counterfoil.orchestrator.app import dispatcher_of
from counterfoil.orchestrator.log.codec import encode
from counterfoil.orchestrator.log.labels import labels
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.quota import Spending
from counterfoil.orchestrator.web import service
from counterfoil.store import EMPTY, Append, Entry

MODEL = """\
model
  schema 1.1
type user
type shop
  relations
    define staff: [user:*]
    define manager: [user]
"""
NOW, DAY, WEEK = 1_900_000_000.5, 86_400, 604_800
URL, ROUNDS, SHOPS, FIRST_SHOP = "http://127.0.0.1", 9, 50, 7_000_000
USER = Principal("user:0000", {"serve"})
PEOPLE = {
    "director": Principal("user:director", {"approve", "counterfoil:audit"}),
    "manager": Principal("user:manager", {"approve"}),
    "deputy": Principal("user:deputy", {"approve"}),
    "clerk": Principal("user:0042", {"serve"}),
}
"""The director may answer every request, the manager one in five, and the other two none."""
TUPLES = [("user:manager", "manager", f"shop:{FIRST_SHOP + number}") for number in range(0, SHOPS, 5)] + [
    (who, relation, f"shop:{FIRST_SHOP + number}")
    for number in range(SHOPS)
    for who, relation in [("user:*", "staff"), ("user:director", "manager")]
]
PAGES = [
    ("director", "/approvals"),
    ("manager", "/approvals"),
    ("deputy", "/approvals"),
    ("clerk", "/approvals"),
    ("director", "/approvals/run-49/g1-1-1"),
    ("director", "/runs"),
    ("director", "/runs?status=waiting"),
    ("director", "/runs?had=denial&before=run-900"),
    ("clerk", "/runs"),
    ("director", "/runs/run-7"),
    ("director", "/calls"),
    ("director", "/calls?reason=relation"),
    ("clerk", "/calls"),
    ("director", "/access?user=user:manager&relation=manager&object=shop"),
    ("director", f"/access/check?user=user:manager&relation=manager&object=shop:{FIRST_SHOP}"),
    ("director", "/access/tools?user=user:0042&permissions=serve"),
    ("director", "/access/what-if?without=serve"),
    ("director", "/overview?span=24h"),
    ("director", "/overview"),
    ("director", "/overview?span=30d"),
]
QUOTA = Quota(per="tenant", window=WEEK, max_calls=50_000)
NOISE_MS = 20
"""A first load is a single sample, so a shorter one counts as this."""
STAFF = Related("staff", "shop:{shop}")


@tool(permission="serve", requires=STAFF, read_only=True)
async def stock(shop: int) -> int:
    """Count a shop's stock."""
    return 12


@tool(
    permission="serve",
    requires=STAFF,
    approval=Approval("approve", requires=Related("manager", "shop:{shop}")),
)
async def refund(shop: int) -> str:
    """Pay a customer back."""
    return "paid"


ASKS = {
    "plain": call(stock, shop=FIRST_SHOP),
    "denied": call(stock, shop=1),
    "approved": call(refund, shop=FIRST_SHOP),
    "waiting": call(refund, shop=FIRST_SHOP),
}


def application(store: Path) -> Orchestrator:
    done = ModelReply(text="Done.", usage=Usage(input_tokens=900, output_tokens=100))
    model = ScriptedModel([lambda request: ASKS[request.messages[0].content], done], record=False)
    agent = Agent("clerk", tools=[stock, refund], model=model)
    return Orchestrator(agent, store=store, relation_model=MODEL, quotas=[QUOTA], clock=lambda: NOW)


class Template:
    def __init__(self, run: Run) -> None:
        walk, self.run, self.entries, self.labels = Walk(Recording(run.id, run.events)), run, [], set()
        for event in walk:
            walk.fold(event)
            own, shared = labels(event, walk.state)
            self.entries.append((encode(event).decode(), own))
            self.labels.update(label for label in shared if label[0] != "user")

    def copy(self, number: int, at: float) -> Append:
        name, user = f"run-{number}", f"user:{number % 100:04}"
        changes = {self.run.id: name, USER.id: user, str(NOW + WEEK): str(at + WEEK), str(NOW): str(at)}
        if self.run.pending:
            changes[str(FIRST_SHOP)] = str(FIRST_SHOP + number // 50 % SHOPS)
        entries = []
        for body, own in self.entries:
            for old, new in changes.items():
                body = body.replace(old, new)
            entries.append(Entry(body.encode(), own))
        return Append(
            f"run/{name}", EMPTY, entries, at, None, self.run.status, [*self.labels, ("user", user)]
        )


async def charge(app: Orchestrator, runs: int) -> None:
    log = dispatcher_of(app).log
    account = log.accounts.of(QUOTA, USER)
    for start in range(0, runs, 100):
        times = (NOW - 28 * DAY * (1 - number / runs) for number in range(start, start + 100))
        drafts = [account.draft(Spending(calls=1), at) for at in times]
        await log.streams.append(*(draft.append for draft in drafts))
        account.settle(drafts[-1], landed=True)


async def fill(path: Path, runs: int) -> None:
    """Of fifty runs, one waits, two were approved and five had a denial."""
    kinds = ["plain"] * 42 + ["denied"] * 5 + ["approved"] * 2 + ["waiting"]
    async with application(path) as app:
        await app.relations.write(TUPLES)
        await charge(app, runs)
        templates = {}
        for kind in ASKS:
            run = await app.run(kind, user=USER)
            if kind == "approved":
                await app.approve(run.id, run.pending[0].id, by=PEOPLE["director"])
                run = await app.resume(run.id)
            templates[kind] = Template(run)

        def copy(number: int) -> Append:
            kind = kinds[number % 50]
            days = 6 if kind == "waiting" else 28  # or it would have expired
            return templates[kind].copy(number, round(NOW - days * DAY * (1 - number / runs), 3))

        for start in range(0, runs, 1000):
            await dispatcher_of(app).log.streams.append(*map(copy, range(start, min(start + 1000, runs))))


async def authenticate(request) -> Principal:
    return PEOPLE[request.headers["person"]]


def client_of(app: Orchestrator) -> httpx2.AsyncClient:
    site = service(app, url=URL, authenticate=authenticate, console=True, requests_per_minute=10**6)
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(site), base_url=f"{URL}/console")


async def compile_templates() -> None:
    """On a log of its own, so that neither of the measured ones pays for it."""
    with tempfile.TemporaryDirectory() as folder:
        await fill(path := Path(folder) / "runs.db", 1_000)
        async with application(path) as app:
            for person, page in PAGES:
                await load(client_of(app), person, page)


async def load(client: httpx2.AsyncClient, person: str, path: str) -> tuple[float, bool]:
    """Its milliseconds, and whether the page is whole."""
    start = time.perf_counter()
    response = (await client.get(path, headers={"person": person})).raise_for_status()
    return (time.perf_counter() - start) * 1e3, "Still counting" not in response.text


async def measure(folder: Path, most: int) -> bool:
    async with AsyncExitStack() as stack:
        clients, ratios, counting = [], [], [0.0, 0.0]
        for runs in most // 10, most:
            if not (path := folder / f"console-{runs}.db").exists():
                start = time.perf_counter()
                await fill(path, runs)
                print(f"{runs:,} runs written in {time.perf_counter() - start:.0f} s", flush=True)
        for runs in most // 10, most:
            app = await stack.enter_async_context(application(folder / f"console-{runs}.db"))
            start = time.perf_counter()
            while len(dispatcher_of(app).services.demands) < runs // 50:
                await asyncio.sleep(0.1)
            print(f"{runs // 50:,} waiting runs read {time.perf_counter() - start:.0f} s after opening")
            clients.append(client_of(app))
        await compile_templates()
        print(f"{'ms':52}{'first load':>18}{'later loads':>26}")
        print(f"{'':52}{most // 10:9,}{most:9,}{most // 10:10,}{most:9,}{'ratio':>7}")
        for person, path in PAGES:
            first = []
            for index, client in enumerate(clients):
                took, is_whole = await load(client, person, path)
                first.append(took)
                while not is_whole:
                    counting[index] += took / 1e3
                    took, is_whole = await load(client, person, path)
            rounds = [[(await load(client, person, path))[0] for client in clients] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            ratios += [first[1] / max(first[0], NOISE_MS), large / small]
            name = f"{person}: {path}"[:50]
            print(
                f"{name:52}{first[0]:9.0f}{first[1]:9.0f}{small:10.1f}{large:9.1f}{ratios[-1]:7.2f}",
                flush=True,
            )
    print(f"The overview first counted 30 days in {counting[0]:.0f} s and {counting[1]:.0f} s, showing part.")
    return max(ratios) <= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000, help="of the larger log, from 10,000")
    parser.add_argument("--folder", type=Path, help="keeps the logs, and uses those that are there")
    given = parser.parse_args()
    if given.runs < 10_000:
        parser.error("--runs is 10,000 or more")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not asyncio.run(measure(given.folder or Path(folder), given.runs)))


if __name__ == "__main__":
    main()
