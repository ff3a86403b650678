"""What a user loses while a run works or waits is lost to its next call."""

import pytest

from counterfoil.agents import Approval, Related, ToolContext, call, delegate, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Forbidden
from tests.world import ANN, APPROVE, BOSS, QUERY, REFUND, of_type, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio
VIEWER = Related("viewer", "order:7")


def source_of(held):
    async def source(user, wanted):
        return {APPROVE} if user.id == BOSS.id else held

    return source


async def down(user, wanted):
    raise ConnectionError("down")


def team(office, lead=None, cashier=None):
    below = scripted(
        "cashier",
        [call(office.refund, order_id=7, amount=500), "Done."],
        tools=[office.refund],
        **cashier or {},
    )
    return scripted("lead", [delegate(below, "Pay."), "Done."], delegates=[below], **lead or {}), below


async def approve_and_resume(app, run):
    await app.approve(run.id, run.pending[0].id, by=BOSS)
    return await app.resume(run.id)


async def test_a_withheld_permission_is_lost_to_a_user_who_held_them_all(serve, office):
    seen = []

    @tool(permission=QUERY, read_only=True)
    async def whoami(ctx: ToolContext) -> None:
        seen.append((ctx.user.has(QUERY), ctx.user.has(REFUND)))

    turns = [call(office.refund, order_id=7, amount=500), call(whoami), "Done."]
    clerk = scripted("clerk", turns, tools=[office.refund, whoami])
    async with serve(clerk) as app:
        run = await app.run("Pay.", user=Principal("user:root", {"*:*:*"}))
    async with serve(clerk, permission_source=source_of({QUERY})) as app:
        run = await approve_and_resume(app, run)
    assert (office.ran, reasons(run), shown(clerk), seen) == ([], ["permission"], ["whoami"], [(True, False)])


@pytest.mark.parametrize("whose", ["lead", "cashier"])
async def test_an_approved_call_needs_the_permission_of_every_agent_in_its_chain(serve, office, clock, whose):
    held = {REFUND, "desk"}
    lead, cashier = team(office, **{whose: {"permission": "desk"}})
    async with serve(lead, permission_source=source_of(held)) as app:
        run = await app.run("Pay.", user=Principal("user:ann"))
        held.remove("desk")
        clock.advance(days=2)
        run = await approve_and_resume(app, run)
    [denial] = run.denials
    assert (denial.reason, denial.detail) == (
        "permission",
        f"user:ann lacks desk, which the agent {whose} needs",
    )
    assert (office.ran, shown(cashier)) == ([], [])


@pytest.mark.parametrize("whose", ["lead", "cashier"])
async def test_an_approved_call_needs_the_relations_of_every_agent_in_its_chain(serve, office, whose):
    lead, _ = team(office, **{whose: {"requires": VIEWER}})
    async with serve(lead) as app:
        run = await app.run("Pay.", user=ANN)
        await app.relations.delete([("user:ann", "viewer", "order:7")])
        run = await approve_and_resume(app, run)
    assert (office.ran, reasons(run)) == ([], ["relation"])


@pytest.mark.parametrize(
    ("answer", "denied"), [("yes", []), ("no", ["relation"]), ("none", ["host_unavailable"])]
)
async def test_an_agents_lookup_is_made_again_for_each_call(serve, office, answer, denied):
    now = ["yes"]

    async def auditors(ctx, order):
        return {"yes": [("user:ann", "auditor", order)], "no": []}[now[0]]

    lead, _ = team(office, lead={"requires": Related("auditor", "order:7", lookup=auditors)})
    async with serve(lead) as app:
        run = await app.run("Pay.", user=ANN)
        now[0] = answer
        run = await approve_and_resume(app, run)
    assert (reasons(run), len(office.ran)) == (denied, 0 if denied else 1)


async def test_an_agents_lookup_does_not_count_for_a_tool_on_the_same_object(serve):
    async def everyone(ctx, order):
        return [(ctx.user.id, "auditor", order)]

    async def nobody(ctx, order):
        return []

    @tool(requires=Related("auditor", "order:{order_id}", lookup=nobody))
    async def audit(order_id: int) -> None: ...

    needs = Related("auditor", "order:7", lookup=everyone)
    async with serve(scripted("a", [call(audit, order_id=7), "Done."], tools=[audit], requires=needs)) as app:
        assert reasons(await app.run("Audit.", user=ANN)) == ["relation"]


async def test_a_trial_stops_calling_when_its_own_permission_is_withheld(serve, office):
    held = {QUERY, "counterfoil:trial"}

    def demote(request):
        held.remove("counterfoil:trial")
        return call(office.get, order_id=9)

    clerk = scripted("clerk", [demote, "Done."], tools=[office.get])
    async with serve(clerk, permission_source=source_of(held)) as app:
        run = await app.trial("Try.", by=Principal("user:admin"), reason="A test.")
    assert (office.ran, reasons(run)) == ([], ["permission"])


async def test_an_outage_at_the_request_is_not_reported_as_a_lack_of_rights(serve, office):
    lead, _ = team(office)
    locked = scripted("locked", ["Hi."], permission="desk")
    async with serve(lead, locked, permission_source=down) as app:
        run = await app.run("Pay.", user=Principal("user:ann"))
        with pytest.raises(Forbidden, match="the permission source did not say if user:ann holds desk"):
            await app.run("Hi.", user=Principal("user:ann"), agent="locked")
    assert (reasons(run), results(lead)[0]["message"]) == (
        ["host_unavailable"],
        "This tool is not supported.",
    )


async def test_an_outage_at_an_answer_is_not_reported_as_a_lack_of_rights(serve, office):
    lead, _ = team(office)
    async with serve(lead) as app:
        run = await app.run("Pay.", user=ANN)
    async with serve(lead, permission_source=down) as app:
        with pytest.raises(Forbidden, match="did not say"):
            await app.approve(run.id, run.pending[0].id, by=Principal(BOSS.id))
        assert [event.reason for event in of_type(await app.get(run.id), "approval.refused")] == [
            "host_unavailable"
        ]


def payer(kind=int, text="Pay.", field="How much.", **flags):
    async def pay(amount):
        return "paid"

    pay.__annotations__ = {"amount": kind, "return": str}
    pay.__doc__ = f"{text}\n\nArgs:\n    amount: {field}"
    declared = tool(**{"permission": REFUND, "approval": Approval(APPROVE), **flags})(pay)
    return scripted("clerk", [call("pay", amount=5), "Done."], tools=[declared])


@pytest.mark.parametrize(
    ("change", "denied"),
    [
        ({"text": "Send money.", "field": "In euros."}, []),
        ({"kind": float}, ["tool_changed"]),
        ({"permission": QUERY}, ["tool_changed"]),
        ({"idempotent": True}, ["tool_changed"]),
    ],
)
async def test_only_a_change_that_bears_on_a_waiting_call_voids_it(serve, change, denied):
    async with serve(payer()) as app:
        run = await app.run("Pay.", user=ANN)
    async with serve(payer(**change)) as app:
        run = await approve_and_resume(app, run)
    assert (reasons(run), len(run.calls)) == (denied, 0 if denied else 1)
