from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import BaseModel

from counterfoil.agents import Agent, Approval, Known, Related, Vouches, tool
from counterfoil.credentials import Principal, Range, Scope
from counterfoil.orchestrator import Orchestrator, Quota
from tests.operations.support import cli, contents, install
from tests.world import ANNS_ORDERS, APPROVE, MODEL, QUERY, REFUND, SETTLE, Office, of_type, scripted

pytestmark = pytest.mark.anyio
GET, LATEST = "get_water_order", "get_latest_water_order_by_meter_code"


@tool(public=True, read_only=True)
def opening_hours() -> str:
    """When the office is open."""


def team(store, **options):
    office = Office()
    clerk = Agent("clerk", model="openai:any", tools=[office.get, office.latest])
    scope = Scope(arguments={"amount": Range(max=300)}, totals={"amount": 500}, max_calls=4, ttl=60)
    cashier = Agent("cashier", model="anthropic:any", tools=[office.refund, office.settle], scope=scope)
    auditor = Agent("auditor", model="openai:any", permission="audit", requires=Related("auditor", "order:1"))
    desk = scripted("desk", ["Hi."], tools=[opening_hours, office.get], delegates=[clerk, cashier, auditor])
    return Orchestrator(desk, store=store, relation_model=MODEL, **options)


@pytest.fixture(autouse=True)
def no_api_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


async def offers(app, *options):
    found = (await cli("tools", install(app), "--as", "user:ann", "--json", *options)).json
    return {agent["name"]: agent for agent in found["agents"]}


def hidden(agent):
    return {item["name"]: item["reason"] for item in agent["hidden"]}


async def test_the_whole_surface_fits_80_columns(db):
    result = await cli("tools", install(team(db)))
    assert max(map(len, result.out.splitlines())) <= 80
    page = " ".join(result.out.split())
    for block in (
        f"{GET}(order_id) [read-only] permission {QUERY} relation viewer of order:{{order_id}} "
        "returns order_id, amount agents desk, clerk",
        f"refund(order_id, amount) [writes] permission {REFUND} relation none approval by someone else with "
        f"{APPROVE} unless amount is at most 100 within 3 days returns a plain value "
        "agents cashier; through desk",
        "opening_hours() [read-only] permission none: public",
        "cashier permission none scope amount is at most 300 at most 60 s of life at most 4 calls "
        "amount adds up to at most 500",
        "auditor permission audit relation auditor of order:1",
    ):
        assert block in page
    assert contents(db.parent) == {}


async def test_the_surface_as_json_includes_guards_and_heeds_the_depth_limit(db):
    app = team(db, guards={"order_id": Related("auditor", "order:{order_id}")}, max_depth=0)
    tools = {item["name"]: item for item in (await cli("tools", install(app), "--json")).json["tools"]}
    assert [need["relation"] for need in tools["refund"]["requires"]] == ["auditor"]
    assert (tools["refund"]["agents"], tools["refund"]["through"]) == (["cashier"], [])
    assert set(hidden((await offers(app, "--permission", "*:*:*"))["desk"]).values()) == {"depth", "relation"}


async def test_a_user_sees_why_the_rest_is_hidden_before_any_store_exists(db):
    found = await offers(team(db), "--permission", QUERY)
    assert hidden(found["desk"]) == {GET: "relation", "cashier": "no_tools", "auditor": "permission"}
    assert found["desk"]["delegates"] == {"clerk": [LATEST]}
    assert hidden(found["cashier"]) == {"refund": "permission", "settle_abnormal_water_order": "permission"}
    assert "lacks audit" in found["auditor"]["refused"]
    page = (await cli("tools", install(team(db)), "--as", "user:ann", "--permission", REFUND)).out
    assert "no store yet" in page and "refund, where amount is at most 300" in page
    assert f"{GET}: user:ann lacks {QUERY}" in page and max(map(len, page.splitlines())) <= 80
    assert contents(db.parent) == {}


@pytest.mark.parametrize("tenant", ["default", "unused"])
@pytest.mark.parametrize("held", [[], [QUERY], [SETTLE, "audit"], ["*:*:*"]])
async def test_the_offer_is_that_of_a_real_run_and_nothing_is_written(db, held, tenant):
    async with team(db) as app:
        await app.relations.write([*ANNS_ORDERS, ("user:ann", "auditor", "order:1")])
    before, options = contents(db.parent), [word for name in held for word in ("--permission", name)]
    desk = (await offers(team(db), "--tenant", tenant, *options))["desk"]
    assert contents(db.parent) == before
    async with team(db) as app:
        [real] = of_type(await app.run("Hi", user=Principal("user:ann", held, tenant)), "tools.offered")
    assert (*desk["tools"],) == real.tools
    assert {name: (*tools,) for name, tools in desk["delegates"].items()} == real.delegates


async def test_the_permission_source_is_asked_unless_permissions_are_given(db):
    async def source(user, wanted):
        if user.tenant == "down":
            raise ConnectionError
        return {SETTLE}

    app = team(db, permission_source=source)
    assert [*(await offers(app))["cashier"]["tools"]] == ["settle_abnormal_water_order"]
    assert [*(await offers(app, "--permission", REFUND))["cashier"]["tools"]] == ["refund"]
    result = await cli("tools", install(app), "--as", "user:ann", "--tenant", "down")
    assert result.code == 2 and "gave no answer" in result.err


async def test_an_agents_own_lookup_is_asked():
    async def auditors(ctx, order):
        return [("user:ann", "auditor", order)] if ctx.tenant == "default" else []

    agent = scripted("auditor", [], requires=Related("auditor", "order:1", lookup=auditors))
    app = Orchestrator(agent, relation_model=MODEL)
    assert (await offers(app))["auditor"]["refused"] is None
    assert "not auditor" in (await offers(app, "--tenant", "acme"))["auditor"]["refused"]


async def test_misuse_is_named(db):
    assert "Can't load" in (await cli("tools", "no_such_module:app")).err
    assert "--as" in (await cli("tools", install(team(db)), "--permission", QUERY)).err


async def test_a_sub_agent_is_said_to_be_open_to_direct_entry(db):
    page = " ".join((await cli("tools", install(team(db)))).out.split())
    assert 'entry app.run(agent="cashier") enters it directly, past the scope of desk' in page
    assert 'app.run(agent="desk")' not in page


async def test_a_result_with_keys_that_no_type_lists_is_marked():
    @tool(public=True, open_keys=True)
    def prices() -> dict[str, float]:
        """Today's prices."""

    app = install(Orchestrator(scripted("desk", [], tools=[prices, opening_hours])))
    assert (await cli("tools", app)).out.count("under any keys") == 1
    assert [item["open_keys"] for item in (await cli("tools", app, "--json")).json["tools"]] == [False, True]


async def test_known_targets_vouching_fields_and_quotas_are_shown():
    class Payee(BaseModel):
        iban: Annotated[str, Vouches("account")]

    @tool(public=True, read_only=True)
    def payees() -> list[Payee]: ...

    rule = Approval("pay", unless={"to": Known("account", prompt=False), "amount": Range(max=9)})

    @tool(permission="pay", approval=rule)
    def wire(to: str, amount: float) -> None: ...

    quota = Quota(per="user", window=timedelta(days=1), tools=[wire], max_calls=3, totals={"amount": 50})
    app = install(Orchestrator(scripted("desk", [], tools=[payees, wire]), quotas=[quota]))
    page = " ".join((await cli("tools", app)).out.split())
    assert "vouches iban is a known account" in page
    assert "unless to is a known account (from a field, not a prompt) and amount is at most 9" in page
    assert page.endswith(
        "1 quota per user over 1 day on wire bounds at most 3 calls amount adds up to at most 50"
    )
    found = (await cli("tools", app, "--json")).json
    assert found["tools"][0]["vouches"] == [{"path": ["iban"], "kind": "account"}]
    assert found["tools"][1]["approval"]["known"] == {"to": {"kind": "account", "prompt": False}}
    assert [Quota.model_validate(item) for item in found["quotas"]] == [quota]


@pytest.mark.parametrize(
    ("scope", "quota", "unbounded"),
    [
        (None, None, ["desk", "cashier"]),
        (Scope(arguments={"amount": Range(max=5)}), None, ["cashier"]),  # it can be entered directly
        (Scope(tools=["refund"]), None, ["cashier"]),
        (Scope(arguments={"refund.amount": Range(max=5)}, max_calls=1), None, ["desk", "cashier"]),
        (None, {"totals": {"amount": 5}}, []),
        (None, {"agent": "cashier", "max_calls": 5}, ["desk"]),
        (None, {"tools": ["refund"], "max_calls": 5}, ["desk", "cashier"]),
        (None, {"max_tokens": 5}, ["desk", "cashier"]),
    ],
)
async def test_a_write_that_nothing_bounds_is_flagged(scope, quota, unbounded):
    office = Office()
    cashier = scripted("cashier", [], tools=[office.settle])
    desk = scripted("desk", [], tools=office.tools, delegates=[cashier], scope=scope)
    app = install(Orchestrator(desk, quotas=[Quota(per="run", **quota)] if quota else []))
    found = {item["name"]: item["unbounded"] for item in (await cli("tools", app, "--json")).json["tools"]}
    assert found == {GET: [], LATEST: [], "refund": [], office.settle.name: unbounded}
    page = " ".join((await cli("tools", app)).out.split())
    flag = f"UNBOUNDED no approval, constraint or quota bounds it for {', '.join(unbounded)}"
    assert page.count(flag) == page.count(f"1 unbounded write tools {office.settle.name}") == bool(unbounded)
