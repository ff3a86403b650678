"""A quota is never overspent, however many delegations, runs and processes draw on it."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import ValidationError

from counterfoil.agents import (
    Agent,
    Approval,
    DefinitionError,
    ExternalTool,
    ModelReply,
    Related,
    Usage,
    call,
    delegate,
    tool,
)
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import BadRequest, LogError, Orchestrator, Quota
from tests.world import reasons, results, rewrite, scripted

pytestmark = pytest.mark.anyio
ANN, BOB = Principal("user:ann", {"pay"}), Principal("user:bob", {"pay"})
DAY = timedelta(days=1)
DAILY = Quota(per="user", window=DAY, totals={"amount": 100})


@tool(permission="pay")
async def pay(amount: float | None) -> None: ...


@tool(permission="pay", read_only=True)
async def balance() -> int:
    return 0


@tool(permission="pay", approval=Approval("pay", allow_self=True))
async def wire(amount: float) -> None: ...


def payer(*turns, **options):
    return scripted("cashier", [*turns, "Done."], tools=[pay, balance, wire], **options)


def paid(*runs):
    return sum(made.arguments.get("amount") or 0 for run in runs for made in run.calls)


async def left(app, user=ANN):
    return (await app.quotas(user))[0].totals["amount"]


@pytest.mark.parametrize("per", ["run", "user", "tenant"])
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.long
async def test_a_cashier_that_is_delegated_to_twenty_times_pays_once(serve, per, at_once):
    cashier = payer(call(pay, amount=100), scope=Scope(totals={"amount": 100}, max_calls=1))
    tasks = [delegate(cashier, "Pay.")] * 20
    lead = scripted("lead", [*([tasks] if at_once else tasks), "Done."], delegates=[cashier])
    async with serve(lead, quotas=[Quota(per=per, agent="cashier", totals={"amount": 100})]) as app:
        run = await app.run("Pay.", user=ANN)
        assert (paid(run), reasons(run)) == (100, ["quota"] * 19)
        assert paid(await app.run("Again.", user=ANN)) == (100 if per == "run" else 0)
        assert paid(await app.run("Me too.", user=BOB)) == (0 if per == "tenant" else 100)
        assert paid(await app.run("And us.", user=Principal("user:ann", {"pay"}, "north"))) == 100
        assert (await app.verify()).ok


async def test_an_agents_quota_covers_those_below_it_and_no_others(serve):
    runner = scripted("runner", [call(pay, amount=60), "Done."], tools=[pay])
    cashier = payer(call(pay, amount=60), delegate(runner, "Pay."), delegates=[runner])
    lead = scripted(
        "lead", [delegate(cashier, "Pay."), delegate(runner, "Pay."), "Done."], delegates=[cashier, runner]
    )
    async with serve(lead, quotas=[Quota(per="run", agent=cashier, totals={"amount": 100})]) as app:
        run = await app.run("Pay.", user=ANN)
    assert ([made.grant for made in run.calls], [denial.grant for denial in run.denials]) == (
        ["g2", "g4"],
        ["g3"],
    )


async def test_calls_are_counted_by_tool_and_the_model_hears_what_is_left(serve):
    cashier = payer([call(pay, amount=a) for a in (None, 70.5, 40, -500, 1)], call(balance))
    async with serve(cashier, quotas=[DAILY, Quota(per="user", tools=[pay], max_calls=2)]) as app:
        await app.run("Pay.", user=ANN)
        assert [(each.calls, each.totals) for each in await app.quotas(ANN)] == [
            (None, {"amount": 29.5}),
            (0, {}),
        ]
    assert [result.get("message") for result in results(cashier)] == [
        "Not allowed: under a quota, amount must be given as a number.",
        None,
        "Not allowed: under a quota, amount has 29.5 left of a total of 100.",
        None,
        "Not allowed: under a quota, all 2 calls are spent.",
        None,
    ]


async def test_the_window_slides_and_outlives_a_restart_a_new_bound_and_an_erasure(serve, clock):
    cashier = payer(call(pay, amount=40))
    async with serve(cashier, quotas=[DAILY]) as app:
        for _ in range(3):
            await app.run("Pay.", user=ANN)
            clock.advance(hours=6)
        assert await left(app) == 20
        await app.erase(user="user:ann")
    async with serve(cashier, quotas=[Quota(per="user", window=DAY, totals={"amount": 110})]) as app:
        clock.advance(hours=6, seconds=-1)
        assert await left(app) == 30
        clock.advance(seconds=1)
        assert (await left(app), paid(await app.run("Pay.", user=ANN))) == (70, 40)


async def test_many_charges_lapse_no_sooner_than_they_should_and_little_later(serve, clock):
    def pay_later(request):
        clock.advance(minutes=5)
        return call(pay, amount=0.5)

    async with serve(payer(*[pay_later] * 150), quotas=[DAILY]) as app:
        await app.run("Pay.", user=ANN)
    async with serve(payer(), quotas=[DAILY], replays=False) as app:
        assert await left(app) == 25
        clock.advance(minutes=24 * 60 - 500)  # the first 50 charges are now a day old
        assert 50 - 2.5 <= await left(app) <= 50
        clock.advance(days=1)
        assert await left(app) == 100


async def test_a_call_that_waits_reserves_nothing_and_is_checked_again(serve):
    async with serve(payer(call(wire, amount=80)), quotas=[DAILY]) as app:
        runs = [await app.run("Wire.", user=ANN) for _ in range(2)]
        assert await left(app) == 100
        for run in runs:
            await app.approve(run.id, run.pending[0].id, by=ANN)
        runs = [await app.resume(run.id) for run in runs]
        assert [reasons(run) for run in runs] == [[], ["quota"]]
        failed = [
            check for check in (await app.explain(runs[1].id, "g1-1-1")).checks if check.passed is False
        ]
    assert [check.kind for check in failed] == ["quota"]


async def test_runs_that_race_in_two_orchestrators_spend_exactly_the_quota(serve):
    cashier = payer([call(pay, amount=1)] * 2, call(pay, amount=1))
    async with serve(cashier, quotas=[DAILY]) as one, serve(cashier, quotas=[DAILY], replays=False) as two:
        runs = await asyncio.gather(*(app.run("Pay.", user=ANN) for app in [one, two] * 20))
        assert (paid(*runs), await left(two)) == (100, 0)


@pytest.mark.parametrize("per", ["run", "tenant"])
async def test_an_agent_ends_once_the_model_tokens_are_spent(serve, per):
    reply = ModelReply(calls=(call("hidden"),), usage=Usage(input_tokens=30, output_tokens=10))
    cashier = payer(*[reply] * 9)
    async with serve(cashier, quotas=[Quota(per=per, max_tokens=100)]) as app:
        run = await app.run("Go.", user=ANN)
        assert (run.status, run.reason, run.usage.total_tokens) == ("failed", "quota", 120)
        assert (await app.run("Go.", user=BOB)).usage.total_tokens == (120 if per == "run" else 0)


async def test_an_account_that_was_edited_allows_nothing(serve, db):
    async with serve(payer(call(pay, amount=100)), quotas=[DAILY]) as app:
        await app.run("Pay.", user=ANN)
        [account] = await app._owner.log.store.streams("quota/")
    rewrite(db, account.name, lambda events: events[0]["cost"].update(totals={"amount": "0"}))
    async with serve(payer(call(pay, amount=100)), quotas=[DAILY], replays=False) as app:
        with pytest.raises(LogError, match="seal"):
            await app.run("Pay.", user=ANN)
        assert [finding.stream for finding in (await app.verify()).findings] == [account.name]


async def test_what_if_tries_a_quota_on_past_runs(serve):
    cashier = payer(call(pay, amount=60), call(pay, amount=30))
    async with serve(cashier, quotas=[DAILY]) as app:
        await app.run("Pay.", user=ANN)

    async def under(**quota):
        async with serve(cashier, quotas=[Quota(**quota, totals={"amount": 80})]) as app:
            result = await app.what_if()
        return [flip.arguments["amount"] for flip in result.flips], {doubt.reason for doubt in result.unknown}

    assert await under(per="run") == await under(per="user", window=DAY) == ([30], set())
    assert await under(per="tenant") == ([], {"not_counted"})


@pytest.mark.parametrize("through_a_gate", [False, True])
@pytest.mark.parametrize(("max_calls", "flips"), [(1, 0), (2, 1)])
async def test_what_if_holds_a_hidden_call_to_what_was_spent_then(serve, through_a_gate, max_calls, flips):
    @tool(permission="pay", requires=Related("viewer", "order:99"))
    async def refund() -> None: ...

    cashier = scripted("cashier", [call(pay, amount=1), call(refund), "Done."], tools=[pay, refund])
    async with serve(cashier, quotas=[Quota(per="user", max_calls=max_calls)]) as app:
        if through_a_gate:
            gate = await app.open(user=ANN)
            await gate.call("pay", {"amount": 1})
            await gate.call("refund", {})
        else:
            await app.run("Pay.", user=ANN)
        result = await app.what_if(add=[(ANN.id, "viewer", "order:99")])
    assert (len(result.flips), list(result.unknown)) == (flips, [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"per": "user"}, "needs a bound"),
        ({"per": "day", "max_calls": 1}, "'run', 'user' or 'tenant'"),
        ({"per": "run", "window": DAY, "max_calls": 1}, "leave out window"),
        ({"per": "user", "tools": ["pay"], "max_tokens": 1}, "a quota of its own"),
        ({"per": "user", "agent": "casheer", "max_calls": 1}, "names no agent"),
        ({"per": "user", "tools": ["py"], "max_calls": 1}, "no tool within reach"),
        ({"per": "user", "totals": {"amonut": 1}}, "none of its tools has as a number"),
    ],
)
async def test_a_quota_that_would_bound_nothing_is_refused(fields, message):
    with pytest.raises((ValidationError, DefinitionError), match=message):
        async with Orchestrator(payer(), quotas=[Quota(**fields)]):
            pass


@pytest.mark.parametrize(
    ("quotas", "scope", "warned"),
    [([], None, True), ([DAILY], None, False), ([], Scope(totals={"amount": 5}), False)],
)
async def test_a_total_that_starts_afresh_with_each_delegation_is_warned_of(caplog, quotas, scope, warned):
    lead = scripted("lead", [], delegates=[payer(scope=Scope(totals={"amount": 100}))], scope=scope)
    async with Orchestrator(lead, quotas=quotas):
        assert ("starts afresh with each delegation" in caplog.text) is warned


async def test_a_run_that_was_cancelled_stops_trying_to_charge_a_busy_account(serve, monkeypatch):
    """Another process charges the account ahead of each try, which must not hide the run's own conflict."""
    cashier, tries = payer(call(pay, amount=1)), []
    async with serve(cashier, quotas=[DAILY]) as app, serve(cashier, quotas=[DAILY], replays=False) as rival:
        store = app._owner.log.store
        append = store.append

        async def after_the_rival(*appends):
            if appends[-1].stream.startswith("quota/") and len(tries) < 5:
                tries.append(await rival.run("Pay.", user=ANN))
                await rival.cancel("slow")
            await append(*appends)

        monkeypatch.setattr(store, "append", after_the_rival)
        run = await app.run("Pay.", user=ANN, run_id="slow")
        assert (run.status, paid(run), len(tries), await left(app)) == ("cancelled", 0, 1, 99)


async def test_a_denial_names_the_same_missing_amount_in_every_process(serve):
    names = [f"sum_{letter}" for letter in "abcdefgh"]
    schema = {"type": "object", "properties": {name: {"type": "number"} for name in names}}
    coder = Agent("coder", tools=[ExternalTool("split", schema, permission="pay")])
    async with serve(coder, quotas=[Quota(per="run", totals=dict.fromkeys(names, 10))]) as app:
        gate = await app.open(user=ANN)
        for given, missing in enumerate(names):
            reply = await gate.call("split", dict.fromkeys(names[:given], 1))
            assert f"{missing} must be given as a number" in reply.content


@pytest.mark.parametrize("window", [None, timedelta(hours=10)])
@pytest.mark.long
async def test_what_was_left_at_an_earlier_time_is_what_was_said_then(serve, clock, window):
    quota, said = Quota(per="user", window=window, totals={"amount": 1000}), {}
    async with serve(
        payer([call(pay, amount=1)], call(pay, amount=2), call(pay, amount=3)), quotas=[quota]
    ) as app:
        for _ in range(45):  # past two summaries
            said[clock()] = await app.quotas(ANN)
            clock.advance(minutes=30)
            await app.run("Pay.", user=ANN)
            clock.advance(minutes=30)
        assert {time: await app.quotas(ANN, at=time) for time in said} == said
        assert len({left.totals["amount"] for [left] in said.values()}) > 10
        assert await app.quotas(ANN, at=max(said) + 30 * DAY) == await app.quotas(ANN)
        with pytest.raises(BadRequest, match="time zone"):
            await app.quotas(ANN, at=max(said).replace(tzinfo=None))
