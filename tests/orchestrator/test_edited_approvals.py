import json
from itertools import count
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from counterfoil.agents import Agent, Approval, Related, Workflow, call, delegate, tool
from counterfoil.credentials import Principal, Range, Scope
from counterfoil.orchestrator import BadRequest, Conflict, Forbidden, Orchestrator, Quota
from tests.world import ANN, APPROVE, BOSS, REFUND, of_type, reasons, results, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(
        permission=REFUND,
        requires=Related("viewer", "order:{order_id}"),
        approval=Approval(APPROVE, requires=Related("auditor", "order:{order_id}")),
    )
    async def pay(order_id: int, amount: float) -> str:
        """Pay money back."""
        paid.append((order_id, amount))
        return "paid"

    return pay


async def waiting(app, audited=(7,), **options):
    await app.relations.write([(BOSS.id, "auditor", f"order:{number}") for number in audited])
    run = await app.run("Refund me.", user=ANN, **options)
    return run.id, run.pending[0].id


async def test_what_is_paid_is_what_the_log_and_the_model_are_told(serve, pay, paid):
    clerk = scripted("clerk", [call(pay, order_id=7, amount=500), "Done."], tools=[pay])
    quotas = [Quota(per="run", totals={"amount": 600})]
    async with serve(clerk, quotas=quotas) as app:
        run_id, call_id = await waiting(app)
        await app.approve(run_id, call_id, by=BOSS, arguments={"amount": "250"})
        [made] = (await app.resume(run_id)).calls
        assert paid == [(7, 250.0)]
        assert (made.arguments["amount"], made.original_arguments["amount"]) == (250, 500)
        assert results(clerk)[0]["edited_arguments"] == {"order_id": 7, "amount": 250}
        assert (await app.calls(tool="pay"))[0].arguments["amount"] == 250
        assert (await app.what_if(run_id)).flips == []
        assert all(check.passed for check in (await app.explain(run_id, call_id)).checks)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"amount": 900}, "constraint"),
        ({"amount": 700}, "quota"),
        ({"order_id": 9}, "relation"),  # the approver audits it, and the requester can't see it
        ({"order_id": 8}, "relation"),  # the other way round
    ],
)
async def test_an_edit_beyond_either_person_leaves_the_call_waiting(serve, pay, paid, changes, reason):
    clerk = scripted("clerk", [call(pay, order_id=7, amount=500), "Done."], tools=[pay])
    async with serve(clerk, quotas=[Quota(per="run", totals={"amount": 600})]) as app:
        run_id, call_id = await waiting(app, (7, 9), scope=Scope(arguments={"amount": Range(max=800)}))
        with pytest.raises(Forbidden):
            await app.approve(run_id, call_id, by=BOSS, arguments=changes)
        run = await app.resume(run_id)
        assert [event.reason for event in of_type(run, "approval.refused")] == [reason]
        assert (paid, run.pending[0].arguments) == ([], {"order_id": 7, "amount": 500})
        await app.approve(run_id, call_id, by=BOSS)
        await app.resume(run_id)
        assert paid == [(7, 500)]


async def test_an_approver_cannot_redirect_a_request_that_is_not_theirs(serve, pay, paid):
    async with serve(scripted("clerk", [call(pay, order_id=7, amount=5)], tools=[pay])) as app:
        run_id, call_id = await waiting(app, audited=(8,))
        with pytest.raises(Forbidden, match="order:7"):
            await app.approve(run_id, call_id, by=BOSS, arguments={"order_id": 8})
        with pytest.raises(Forbidden):  # and learns nothing of the tool's arguments
            await app.approve(run_id, call_id, by=Principal("user:eve"), arguments={"nonsense": 1})


async def test_an_edited_call_is_judged_again_when_it_starts(serve, pay, paid):
    async with serve(scripted("clerk", [call(pay, order_id=7, amount=5), "No."], tools=[pay])) as app:
        run_id, call_id = await waiting(app, (7, 8))
        await app.approve(run_id, call_id, by=BOSS, arguments={"order_id": 8})
        await app.relations.delete([(ANN.id, "viewer", "order:8")])
        run = await app.resume(run_id)
        assert (paid, reasons(run), run.denials[0].objects) == ([], ["relation"], ("order:8",))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"amount": "lots"}, "don't fit pay"),
        ({"amount": float("nan")}, "JSON|fit"),
        ({"ammount": 5}, "no argument 'ammount'"),
        ({"amount": "9" * 1_000_001}, "max_argument_bytes"),
        ([250], "by name"),
    ],
)
async def test_unreadable_changes_are_refused_and_not_logged(serve, pay, changes, message):
    async with serve(scripted("clerk", [call(pay, order_id=7, amount=5)], tools=[pay])) as app:
        run_id, call_id = await waiting(app)
        with pytest.raises(BadRequest, match=message):
            await app.approve(run_id, call_id, by=BOSS, arguments=changes)
        assert of_type(await app.get(run_id), "approval.answered") == []


async def test_other_arguments_stay_as_the_approver_saw_them(serve):
    numbers = count()

    @tool(permission=REFUND, approval=Approval(APPROVE))
    async def pay(
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)],
        reference: Annotated[int, Field(default_factory=lambda: next(numbers))],
        note: str = "",
    ) -> str:
        """Pay money back."""
        return f"{cents} {reference} {note}"

    async with serve(scripted("clerk", [call(pay, cents=5), "Done."] * 2, tools=[pay])) as app:
        for note, edited in ("late", True), ("", False):
            run = await app.run("Refund me.", user=ANN)
            [request] = run.pending
            await app.approve(run.id, request.id, by=BOSS, arguments={**request.arguments, "note": note})
            [made] = (await app.resume(run.id)).calls
            assert made.result == f"500 {request.arguments['reference']} {note}"
            assert (made.original_arguments is not None) == edited


async def test_a_workflow_and_a_gates_caller_are_told(serve, office):
    def steps(prompt):
        done = yield call(office.refund, order_id=7, amount=500)
        return f"Paid {done.edited_arguments['amount']:g}."

    async with serve(Agent("clerk", model=Workflow(steps), tools=[office.refund])) as app:
        run = await app.run("Refund me.", user=ANN)
        await app.approve(run.id, run.pending[0].id, by=BOSS, arguments={"amount": 250})
        assert (await app.resume(run.id)).output == "Paid 250."

        gate, asked = await app.open(user=ANN), {"order_id": 7, "amount": 500}
        reply = await gate.call("refund", asked, key="k")
        await app.approve(gate.run_id, reply.id, by=BOSS, arguments={"amount": 120})
        reply = await gate.call("refund", asked, key="k")
        assert reply.edited_arguments == json.loads(reply.content)["edited_arguments"]
        assert office.ran[-1] == ("refund", 7, 120) == ("refund", *reply.edited_arguments.values())


async def test_only_the_application_can_edit(serve, office, db, clock):
    turns = [call(office.refund, order_id=7, amount=500)]
    async with serve(scripted("clerk", turns, tools=[office.refund])) as app:
        run = await app.run("Refund me.", user=ANN)
    async with Orchestrator(store=db, clock=clock) as operator:
        with pytest.raises(BadRequest, match="Only the application"):
            await operator.approve(run.id, run.pending[0].id, by=BOSS, arguments={"amount": 1})


async def test_an_edit_meets_code_in_which_its_agent_is_gone(serve, office):
    async def on_duty(ctx, name):
        return [(ctx.user.id, "viewer", name)]

    turns, requires = (
        [call(office.refund, order_id=7, amount=500), "Done."],
        Related("viewer", "order:1", on_duty),
    )
    clerk = scripted("clerk", turns, tools=[office.refund], requires=requires)
    async with serve(scripted("lead", [delegate(clerk, "Pay."), "Done."], delegates=[clerk])) as app:
        edited, waits = [await app.run("Refund me.", user=ANN) for _ in range(2)]
        await app.approve(edited.id, edited.pending[0].id, by=BOSS, arguments={"amount": 250})
        await app.resume(edited.id)
    async with serve(scripted("lead", turns, tools=[office.refund])) as app:
        with pytest.raises(Conflict, match="clerk has changed"):
            await app.approve(waits.id, waits.pending[0].id, by=BOSS, arguments={"amount": 250})


async def test_what_if_tries_an_edit_on_code_in_which_its_agent_is_gone(serve, office):
    turns = [call(office.refund, order_id=7, amount=500), "Done."]
    clerk = scripted("clerk", turns, tools=[office.refund])
    async with serve(scripted("lead", [delegate(clerk, "Pay."), "Done."], delegates=[clerk])) as app:
        run = await app.run("Refund me.", user=ANN)
        await app.approve(run.id, run.pending[0].id, by=BOSS, arguments={"amount": 250})
        await app.resume(run.id)
    async with serve(scripted("lead", turns, tools=[office.refund])) as app:
        assert {flip.after for flip in (await app.what_if(run.id)).flips} == {"denied"}
        assert (await app.propose()).unused.tools == ["refund"]


async def test_a_validator_that_breaks_on_an_edit_leaves_the_call_waiting(serve):
    @tool(permission=REFUND, approval=Approval(APPROVE))
    async def pay(currency: Annotated[str, AfterValidator({"euro": "EUR"}.__getitem__)]) -> str:
        """Pay money back."""
        return currency

    async with serve(scripted("clerk", [call(pay, currency="euro")], tools=[pay])) as app:
        run = await app.run("Refund me.", user=ANN)
        for currency in ("mark", "\ud800"):
            with pytest.raises(BadRequest):
                await app.approve(run.id, run.pending[0].id, by=BOSS, arguments={"currency": currency})
        assert (await app.get(run.id)).pending == run.pending
