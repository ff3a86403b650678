from decimal import Decimal

import anyio
import pytest
from pydantic import BaseModel

from counterfoil.agents import Approval, DefinitionError, Workflow, call, delegate, tool
from counterfoil.credentials import OneOf, Principal
from tests.agents.support import ANN, agent, app_of

pytestmark = pytest.mark.anyio

BOB = Principal("user:bob", permissions={"hr:approve"})


class Order(BaseModel):
    order_id: int
    amount: Decimal = Decimal(0)


@tool(permission="hr:read", read_only=True)
async def get_order(order_id: int) -> Order:
    return Order(order_id=order_id, amount=Decimal("9.90") * order_id)


@tool(permission="hr:write", approval=Approval("hr:approve"))
async def refund(order_id: int) -> str:
    return f"refunded {order_id}"


def flow(fn, **options):
    return agent(get_order, refund, model=Workflow(fn), **{"name": "flow", **options})


async def run(entry, prompt="Go."):
    async with app_of(entry) as app:
        finished = await app.run(prompt, user=ANN)
        assert (await app.replay(finished.id)).identical
        return finished


async def test_a_workflow_calls_singly_and_in_parallel_and_learns_what_failed():
    sent = []

    def steps(prompt):
        first = yield call(get_order, order_id=int(prompt))
        sent.extend((yield [call(get_order, order_id=2), call(get_order, order_id="x"), call("hidden")]))
        assert (yield []) == []
        return f"{first.parse(Order).amount:.1f}"

    assert (await run(flow(steps), "1")).output == "9.9"
    assert [(result.ok, result.code) for result in sent] == [(True, None), (False, 400), (False, 400)]
    assert sent[0].value == {"order_id": 2, "amount": "19.80"}
    with pytest.raises(ValueError, match=r"failed with 400.*order_id"):
        sent[1].parse(Order)


async def test_models_pass_from_the_caller_to_a_child_and_back():
    def child(order: Order):
        return (yield call(get_order, order_id=order.order_id)).parse(Order)

    def parent(order: Order):
        return (yield delegate(pricer, order)).parse(Order)

    pricer = flow(child, name="pricer", output=Order)
    finished = await run(flow(parent, delegates=[pricer], output=Order), Order(order_id=2))
    assert finished.output == Order(order_id=2, amount=Decimal("19.80"))


async def test_a_delegation_reports_the_calls_that_were_really_made():
    def steps(prompt):
        result = yield delegate("clerk", "Check.", arguments={"order_id": OneOf([7])})
        return [result.value, *([made.agent, made.arguments, made.ok] for made in result.calls if made.ok)]

    clerk = agent(get_order, turns=[call(get_order, order_id=7), call(get_order, order_id=8), "I read both."])
    finished = await run(flow(steps, delegates=[clerk]))
    assert finished.output == '["I read both.",["clerk",{"order_id":7},true]]'


async def test_each_prompt_of_a_session_starts_the_workflow_afresh():
    def steps(prompt):
        return (yield call(get_order, order_id=prompt)).value["amount"]

    async with app_of(flow(steps)) as app:
        outputs = [(await app.run(prompt, user=ANN, session="chat")).output for prompt in ("1", "2")]
    assert outputs == ["9.90", "19.80"]


async def resumed(store, before, after):
    async with app_of(flow(before), store=store) as app:
        parked = await app.run("Go.", user=ANN)
    assert parked.status == "waiting"
    async with app_of(flow(after), store=store) as app:
        await app.approve(parked.id, parked.pending[0].id, by=BOB)
        return await app.resume(parked.id)


def refunding(prompt):
    order = (yield call(get_order, order_id=3)).parse(Order)
    return f"{(yield call(refund, order_id=order.order_id)).value}: {order.amount}"


async def test_a_workflow_carries_on_in_a_new_orchestrator_without_repeating_calls(tmp_path):
    finished = await resumed(tmp_path / "runs.db", refunding, refunding)
    assert finished.output == "refunded 3: 29.70"
    assert [made.tool for made in finished.calls] == ["get_order", "refund"]


def other_order(prompt):
    yield call(get_order, order_id=4)


def ends_early(prompt):
    yield call(get_order, order_id=3)


@pytest.mark.parametrize(
    ("after", "hint"),
    [
        (other_order, 'holds get_order({"order_id":3}), and it now gives get_order({"order_id":4})'),
        (ends_early, 'holds refund({"order_id":3}), and it now gives its final answer'),
    ],
)
async def test_another_path_on_resume_is_a_clear_error(tmp_path, after, hint):
    finished = await resumed(tmp_path / "runs.db", refunding, after)
    assert finished.status == "failed"
    assert hint in str(finished.error)


async def test_a_long_workflow_is_not_run_again_at_each_step():
    starts = []

    def steps(prompt):
        starts.append(prompt)
        for number in range(30):
            yield call(get_order, order_id=number)

    assert len((await run(flow(steps))).calls) == 30
    assert starts == ["Go."]


async def test_concurrent_runs_get_their_own_answers_when_generators_are_evicted(monkeypatch):
    monkeypatch.setattr("counterfoil.agents.workflows.MAX_LIVE", 2)
    starts, answers = [], {}

    def steps(prompt):
        starts.append(prompt)
        total = 0
        for _ in range(3):
            total += (yield call(get_order, order_id=prompt)).value["order_id"]
        return total

    async def ask(number):
        answers[number] = (await app.run(str(number), user=ANN)).output

    async with app_of(flow(steps)) as app, anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(ask, number)
    assert answers == {number: str(3 * number) for number in range(8)}
    assert len(starts) > 8


async def test_runs_with_one_id_in_two_stores_do_not_share_a_generator():
    def steps(prompt):
        return f"{prompt}: {(yield call(refund, order_id=prompt)).value}"

    entry = flow(steps)
    async with app_of(entry) as first, app_of(entry) as second:
        parked = await first.run("1", user=ANN, run_id="same")
        other = await second.run("2", user=ANN, run_id="same")
        assert other.pending[0].arguments == {"order_id": 2}
        await first.approve("same", parked.pending[0].id, by=BOB)
        assert (await first.resume("same")).output == "1: refunded 1"


def raises(prompt):
    yield call(get_order, order_id=1)
    raise KeyError("amount")


def yields_text(prompt):
    yield "Done."


def wants_an_order(order: Order):
    yield call(get_order, order_id=order.order_id)


def wrong_answer(prompt):
    yield call(get_order, order_id=1)
    return {"amount": 1}


@pytest.mark.parametrize(
    ("steps", "hint"),
    [
        (raises, "KeyError: 'amount'"),
        (yields_text, "yielded a str"),
        (wants_an_order, "takes Order as JSON"),
        (wrong_answer, "'order_id': Field required"),
    ],
)
async def test_a_mistake_in_a_workflow_fails_the_run_and_is_named(steps, hint):
    finished = await run(flow(steps, output=Order))
    assert finished.status == "failed"
    assert hint in str(finished.error)


def test_only_a_generator_of_one_argument_is_a_workflow():
    async def asynchronous(prompt):
        yield call("a")

    def two(prompt, user):
        yield call("a")

    with pytest.raises(DefinitionError, match="plain def"):
        Workflow(asynchronous)
    with pytest.raises(DefinitionError, match="one argument"):
        Workflow(two)
