"""A claim is handled in code. Each refund is left to a sub-agent that can make only that refund."""

from collections.abc import Generator
from datetime import timedelta
from decimal import Decimal

import httpx
from pydantic import BaseModel, Field

from counterfoil.agents import (
    Agent,
    Approval,
    CallResult,
    ModelRequest,
    ToolCall,
    ToolContext,
    ToolError,
    Workflow,
    call,
    delegate,
    tool,
)
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Range, Scope

ORDERS = {1: "40.00", 2: "250.00", 3: "600.00"} | dict.fromkeys(range(10, 20), "100.00")


class Claim(BaseModel):
    order_ids: list[int] = Field(min_length=1, max_length=50)


class Order(BaseModel):
    order_id: int
    amount: Decimal


class Receipt(BaseModel):
    reference: str


class Outcome(BaseModel):
    refunded: list[int]
    notes: dict[int, str]


@tool(permission="orders:read", read_only=True)
def get_order(order_id: int) -> Order:
    """Look up what was paid for an order."""
    if order_id not in ORDERS:
        raise ToolError("There is no such order.", code=404)
    return Order(order_id=order_id, amount=Decimal(ORDERS[order_id]))


@tool(
    permission="orders:refund",
    approval=Approval("orders:approve", unless={"amount": Range(max=100)}, expires=timedelta(days=3)),
    idempotent=True,  # the service pays once for one call, so it may be tried again after a crash
)
async def refund(order_id: int, amount: Decimal, ctx: ToolContext) -> Receipt:
    """Pay an order back."""
    payments: httpx.AsyncClient = ctx.deps
    try:
        response = await payments.post(
            "/refunds",
            json={"order_id": order_id, "amount": str(amount)},
            headers={"Authorization": f"Bearer {ctx.token('payments')}"},
        )
    except httpx.ConnectError as error:
        raise ToolError("The payments service can't be reached. Nothing was paid.", code=503) from error
    except httpx.TransportError as error:  # 504 puts the call in `run.unknown`
        raise ToolError("The payments service didn't answer. It may have paid.", code=504) from error
    if response.status_code == 409:
        raise ToolError("This order has already been refunded.", code=409)
    return Receipt.model_validate(response.raise_for_status().json())


def handle_claim(claim: Claim) -> Generator[list[ToolCall], list[CallResult], Outcome]:
    numbers = sorted(set(claim.order_ids))
    found = yield [call(get_order, order_id=number) for number in numbers]
    notes = {number: result.message for number, result in zip(numbers, found, strict=True)}
    orders = [result.parse(Order) for result in found if result.ok]
    results = yield [
        delegate(
            "cashier",
            order,
            arguments={"order_id": OneOf([order.order_id]), "amount": OneOf([order.amount])},
            max_calls=1,
            ttl=timedelta(minutes=10),  # the clock stops while the whole run waits for an approval
        )
        for order in orders
    ]
    refunded = []
    for order, result in zip(orders, results, strict=True):
        notes[order.order_id] = result.value if result.ok else result.message
        if any(made.tool == "refund" and made.ok for made in result.calls):  # the log's word, not the model's
            refunded.append(order.order_id)
    return Outcome(refunded=refunded, notes=notes)


def scripted_cashier(request: ModelRequest) -> str | ToolCall:
    """Stands in for a model when REFUNDS_MODEL isn't set."""
    last = request.messages[-1]
    if last.role == "tool":
        return f"[scripted model] {last.content}"
    return call(refund, **Order.model_validate_json(last.content).model_dump())


def build_agent(model: str | None) -> Agent:
    cashier = Agent(
        "cashier",
        model=model or ScriptedModel(scripted_cashier, record=False),
        description="Refunds one order.",
        instructions="Refund the order that you are given, in full. Then say in one sentence how it went.",
        tools=[refund],
    )
    return Agent(
        "claims",
        model=Workflow(handle_claim),
        permission="orders:refund",
        tools=[get_order],
        delegates=[cashier],
        scope=Scope(totals={"amount": 500}),  # for one claim, shared by all its cashiers
        output=Outcome,
    )
