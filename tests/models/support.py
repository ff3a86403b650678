from counterfoil.agents import Agent, Message, ModelRequest, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator

ANN = Principal("user:ann", permissions={"orders:read", "orders:refund"})
READER = Principal("user:ann", permissions={"orders:read"})
HELLO = ModelRequest(instructions="", messages=(Message(role="user", content="Hello"),), tools=(), turn=0)


@tool(permission="orders:read", read_only=True)
async def get_order(order_id: int) -> str:
    """Look up an order by its number."""
    return f"Order {order_id} has shipped."


@tool(permission="orders:refund")
async def refund(order_id: int) -> str:
    """Pay an order back."""
    return "Refunded."


def orchestrator(model, store=":memory:", tools=(refund, get_order), limits=(), **options):
    agent = Agent("clerk", model=model, instructions="Be brief.", tools=tools, **options)
    return Orchestrator(agent, store=store, limits=Limits(backoff_seconds=0, **dict(limits)))


def order(number):
    return "get_order", f'{{"order_id": {number}}}'


def events(run, name):
    return [event for event in run.events if type(event).__name__ == name]
