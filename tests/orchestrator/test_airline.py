"""100 recorded conversations of GPT-4o with airline customers, from tau-bench."""

import asyncio
import json

import pytest

from counterfoil.agents import Agent, ModelReply, Related, ToolCall, ToolContext, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

pytestmark = [pytest.mark.anyio, pytest.mark.long]

MODEL = """\
model
  schema 1.1
type user
type customer
  relations
    define owner: [user]
type reservation
  relations
    define customer: [customer]
    define owner: owner from customer
"""
GUARDS = {
    "user_id": Related("owner", "customer:{user_id}"),
    "reservation_id": Related("owner", "reservation:{reservation_id}"),
}


class Airline:
    """Each tool answers with what was recorded for that call."""

    permission = "airline:serve"

    def __init__(self, conversations):
        self.answers = [[m["content"] for m in c["messages"] if m["role"] == "tool"] for c in conversations]

    def _next(self, ctx):
        return self.answers[ctx.context].pop(0)

    @tool()
    async def get_user_details(self, ctx: ToolContext, user_id: str) -> str:
        return self._next(ctx)

    @tool()
    async def get_reservation_details(self, ctx: ToolContext, reservation_id: str) -> str:
        return self._next(ctx)

    @tool()
    async def cancel_reservation(self, ctx: ToolContext, reservation_id: str) -> str:
        return self._next(ctx)

    @tool()
    async def search_direct_flight(self, ctx: ToolContext, origin: str, destination: str, date: str) -> str:
        return self._next(ctx)

    @tool()
    async def search_onestop_flight(self, ctx: ToolContext, origin: str, destination: str, date: str) -> str:
        return self._next(ctx)

    @tool()
    async def list_all_airports(self, ctx: ToolContext) -> str:
        return self._next(ctx)

    @tool()
    async def calculate(self, ctx: ToolContext, expression: str) -> str:
        return self._next(ctx)

    @tool()
    async def think(self, ctx: ToolContext, thought: str) -> str:
        return self._next(ctx)

    @tool()
    async def transfer_to_human_agents(self, ctx: ToolContext, summary: str) -> str:
        return self._next(ctx)

    @tool()
    async def send_certificate(self, ctx: ToolContext, user_id: str, amount: int) -> str:
        return self._next(ctx)

    @tool()
    async def update_reservation_flights(
        self, ctx: ToolContext, reservation_id: str, cabin: str, flights: list[dict], payment_id: str
    ) -> str:
        return self._next(ctx)

    @tool()
    async def update_reservation_baggages(
        self,
        ctx: ToolContext,
        reservation_id: str,
        total_baggages: int,
        nonfree_baggages: int,
        payment_id: str,
    ) -> str:
        return self._next(ctx)

    @tool()
    async def book_reservation(
        self, ctx: ToolContext, user_id: str, origin: str, destination: str, flight_type: str, cabin: str,
        flights: list[dict], passengers: list[dict], payment_methods: list[dict], total_baggages: int,
        nonfree_baggages: int, insurance: str,
    ) -> str:  # fmt: skip
        answer = self._next(ctx)
        if not answer.startswith("Error"):
            booked = json.loads(answer)["reservation_id"]
            await ctx.relations.write([(f"customer:{user_id}", "customer", f"reservation:{booked}")])
        return answer


def script(conversation):
    replies = [
        ModelReply(
            text=message["content"] or "",
            calls=[ToolCall(id=made["id"], **made["function"]) for made in message.get("tool_calls") or ()],
        )
        for message in conversation["messages"]
        if message["role"] == "assistant"
    ]
    return [*replies, "Goodbye."]


async def converse(shared_data, tmp_path, impostor):
    lines = (shared_data / "airline" / "conversations.jsonl").read_text().splitlines()
    conversations = [json.loads(line) for line in lines]
    owned = json.loads((shared_data / "airline" / "reservations.json").read_text())
    customers = sorted({conversation["user"] for conversation in conversations})
    scripts = [script(conversation) for conversation in conversations]
    model = ScriptedModel(lambda request: scripts[int(request.instructions)][request.turn], record=False)
    agent = Agent(
        "desk", model=model, tools=[Airline(conversations)], instructions=lambda _, number: str(number)
    )

    async def one(number, conversation):
        name = conversation["user"]
        caller = customers[customers.index(name) - 1] if impostor else name
        # A tenant each: every recorded booking begins from the same database, so their ids collide.
        user = Principal(f"user:{caller}", {"airline:serve"}, tenant=f"recording-{number}")
        await app.relations.tenant(user.tenant).write(
            [(f"user:{who}", "owner", f"customer:{who}") for who in {name, caller}]
            + [
                (f"customer:{who}", "customer", f"reservation:{id}")
                for who in {name, caller}
                for id in owned[who]
            ]
        )
        prompts = [message["content"] for message in conversation["messages"] if message["role"] == "user"]
        runs = [await app.run(prompt, user=user, session="call", context=number) for prompt in prompts]
        assert runs[-1].output == "Goodbye."
        return runs

    async with Orchestrator(agent, store=tmp_path / "airline.db", relation_model=MODEL, guards=GUARDS) as app:
        sessions = await asyncio.gather(*(one(*numbered) for numbered in enumerate(conversations)))
        runs = [run for session in sessions for run in session]
        for run in runs:
            assert (run.status, (await app.replay(run.id)).divergences) == ("completed", [])
    assert len(sessions) == 100
    recorded = [m["content"] for c in conversations for m in c["messages"] if m["role"] == "tool"]
    return (
        [made for run in runs for made in run.calls],
        [denial for run in runs for denial in run.denials],
        recorded,
    )


async def test_every_call_of_the_real_customer_runs(shared_data, tmp_path):
    calls, denials, recorded = await converse(shared_data, tmp_path, impostor=False)
    assert (len(calls), denials) == (577, [])
    assert [made.result for made in calls] == recorded


async def test_every_call_that_names_someone_elses_record_is_denied(shared_data, tmp_path):
    calls, denials, _ = await converse(shared_data, tmp_path, impostor=True)
    assert (len(denials), {denial.reason for denial in denials}) == (382, {"relation"})
    assert len(calls) == 577 - 382
    assert not any(GUARDS.keys() & made.arguments.keys() for made in calls)
