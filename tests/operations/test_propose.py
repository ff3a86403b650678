"""`propose` gives the narrowest bounds that allow the selected runs, as Python that holds only data."""

import ast
import json
from datetime import date, timedelta
from decimal import Decimal
from inspect import Parameter, Signature
from random import Random
from typing import Any

import pytest

from counterfoil.agents import Agent, Approval, Known, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Principal, Range, Scope, Under
from counterfoil.orchestrator import BadRequest, LogError, NotFound, Orchestrator, Quota
from tests.operations.support import cli, contents, install
from tests.world import Clock, reasons, rewrite

pytestmark = pytest.mark.anyio
ANN, BOB = Principal("user:ann", {"*:*:*"}), Principal("user:bob", {"*:*:*"})


@tool(permission="read", read_only=True)
async def look(order_id: int, verbose: bool = False) -> None: ...


@tool(permission="pay")
async def pay(order_id: int, amount: Decimal | None, due: date | None = None) -> None: ...


@tool(permission="mail")
async def send(to: list[str], body: str = "", cc: list[str] = []) -> None: ...  # noqa: B006


@tool(permission="files")
async def save(
    path: str, copies: int = 1, password: str = "", tags: dict[str, str] | None = None
) -> None: ...


@tool(permission="wire", approval=Approval("wire", allow_self=True, unless={"iban": Known("iban")}))
async def wire(iban: str, amount: float) -> None: ...


def obey(request):
    """A prompt is a list of calls as JSON, which are made one a turn."""
    plan = json.loads(request.messages[0].content)
    return call(plan[request.turn][0], **plan[request.turn][1]) if request.turn < len(plan) else "Done."


def plan(*calls):
    return json.dumps(calls)


def team(scopes={}, **options):  # noqa: B006
    def agent(name, tools, delegates=(), **more):
        model = ScriptedModel(obey, record=False)
        return Agent(name, model=model, tools=tools, delegates=delegates, scope=scopes.get(name), **more)

    runner = agent("runner", [look, save])
    cashier = agent("cashier", [look, pay, wire], [runner], permission="till")
    middle = agent("middle", [], [cashier, runner])
    return Orchestrator(agent("lead", [look, pay, send, save, wire], [cashier, middle]), **options)


def pasted(source):
    names = {}
    exec(source, names)
    return names["scopes"], names["quotas"]


async def proposed(*runs, scopes={}, **options):  # noqa: B006
    async with team(scopes) as app:
        for calls in runs:
            assert (await app.run(plan(*calls), user=ANN)).denials == []
        proposal = await app.propose(**options)
    assert pasted(proposal.python) == (proposal.scopes, proposal.quotas)
    assert proposal.selected.flips == proposal.selected.unknown == []
    return proposal


def free(proposal):
    return {f"{item.tool}.{item.argument}": item.why for item in proposal.free}


async def test_targets_and_amounts_are_pinned_and_the_rest_is_named():
    proposal = await proposed(
        [("pay", {"order_id": 7, "amount": "12.50", "due": "2030-01-05"})] * 2
        + [("send", {"to": ["a@ours.example", "b@ours.example"], "body": "Paid."})],
        [("pay", {"order_id": 9, "amount": 20, "due": "2030-02-01"})]
        + [("save", {"path": f"/srv/bills/{n}/a.txt", "password": "hunter2", "tags": {}}) for n in range(4)],
    )
    assert proposal.scopes == {
        "lead": Scope(
            tools=[pay, save, send],
            arguments={
                "pay.order_id": OneOf([7, 9]),
                "pay.amount": Range(min=12.5, max=20),
                "pay.due": Range(min="2030-01-05", max="2030-02-01"),
                "send.to": OneOf(["a@ours.example", "b@ours.example"]),
                "save.path": Under("/srv/bills"),
                "save.copies": OneOf([1]),
            },
        )
    }
    assert [(quota.tools, quota.max_calls, quota.totals) for quota in proposal.quotas] == [
        (("pay",), 2, {"amount": 25}),
        (("save",), 4, {}),
        (("send",), 1, {}),
    ]
    words = {
        "send.body": "free text",
        "send.cc": "empty list",
        "save.password": "secret",
        "save.tags": "objects",
    }
    assert free(proposal).keys() == words.keys()
    for name, word in words.items():
        assert word in free(proposal)[name] and f"# {name} is left free" in proposal.python
    assert "hunter2" not in proposal.python
    unused = proposal.unused
    assert (unused.tools, unused.permissions) == (["look", "wire"], ["read", "till", "wire"])
    assert unused.agents == ["cashier", "middle", "runner"]


@pytest.mark.parametrize(
    ("paths", "pin"),
    [
        (["/srv/a", "/srv/b"], OneOf(["/srv/a", "/srv/b"])),
        (["/srv/a", "/srv/b", "/srv/c", "/srv2/d"], OneOf(["/srv/a", "/srv/b", "/srv/c", "/srv2/d"])),
        (["/srv/a", "/srv/b", "/srv/c", "/srv/../d"], OneOf(["/srv/a", "/srv/b", "/srv/c", "/srv/../d"])),
        ([f"https://{host}.example/x" for host in "abcd"], OneOf(f"https://{h}.example/x" for h in "abcd")),
        ([f"https://a.example/{page}" for page in "abcd"], Under("https://a.example")),
        (
            ["a.txt", "one odd value with many words in it"],
            OneOf(["a.txt", "one odd value with many words in it"]),
        ),
        (["every value has many words in it"], None),
        (["x" * 501], None),
    ],
)
async def test_text_is_widened_only_to_a_folder_that_holds_it_all(paths, pin):
    proposal = await proposed([("save", {"path": path}) for path in paths])
    assert proposal.scopes["lead"].arguments.get("save.path") == pin
    assert ("save.path" in free(proposal)) is (pin is None)


@pytest.mark.parametrize("count", [100, 101])
async def test_too_many_targets_to_list_are_named_as_free(count):
    proposal = await proposed([("send", {"to": [f"{number}@ours.example" for number in range(count)]})])
    assert ("more than 100 values" in free(proposal).get("send.to", "")) is (count > 100)


async def test_an_amount_that_was_once_null_is_listed_and_not_totalled():
    proposal = await proposed([("pay", {"order_id": 7, "amount": amount}) for amount in (None, 5)])
    assert proposal.scopes["lead"].arguments["pay.amount"] == OneOf([None, 5])
    assert proposal.quotas[0].totals == {}


async def test_it_keeps_what_the_present_scope_limits():
    limits = {"ttl": 60, "depth": 1, "max_calls": 9, "max_tokens": 1000}
    present = Scope(
        arguments={"save.path": Under("/srv"), "send.body": OneOf(["Hi"])}, totals={"amount": 5}, **limits
    )
    calls = [("save", {"path": "/srv/" + "x" * 600}), ("send", {"to": ["a"], "body": "Hi"})]
    scope = (await proposed(calls, scopes={"lead": present})).scopes["lead"]
    assert present.arguments.items() <= scope.arguments.items()
    assert ({name: getattr(scope, name) for name in limits}, scope.totals) == (limits, {})
    paying = await proposed([("pay", {"order_id": 7, "amount": 1})], scopes={"lead": present})
    assert paying.scopes["lead"].totals == {"amount": 5}


async def test_a_tool_that_was_only_passed_on_is_held_and_may_not_be_called():
    task = plan(("look", {"order_id": 7}))
    proposal = await proposed([("delegate", {"agent": "cashier", "task": task, "tools": ["look", "pay"]})])
    assert (proposal.scopes["lead"].tools, proposal.scopes["cashier"].tools) == (("look", "pay"), ("look",))
    assert (proposal.held_for_delegation, "pay" in proposal.unused.tools) == ({"lead": ["pay"]}, True)
    async with team(proposal.scopes, quotas=proposal.quotas) as app:
        assert reasons(await app.run(plan(("pay", {"order_id": 7, "amount": 1})), user=ANN)) == ["quota"]


async def test_a_quota_per_user_fits_the_busiest_window_of_any_user():
    clock = Clock()
    async with team(clock=clock) as app:
        for user, amount, hours in (ANN, 10, 20), (ANN, 30, 1), (BOB, 45, 10), (ANN, 20, 0):
            await app.run(plan(("pay", {"order_id": 7, "amount": amount})), user=user)
            clock.advance(hours=hours)
        proposal = await app.propose(window=timedelta(days=1))
    assert pasted(proposal.python)[1] == [
        Quota(per="run", agent="lead", tools=[pay], max_calls=1, totals={"amount": 45}),
        Quota(
            per="user",
            window=timedelta(days=1),
            agent="lead",
            tools=[pay],
            max_calls=2,
            totals={"amount": 50},
        ),
    ]


async def test_a_call_that_was_held_or_that_todays_code_denies_is_not_learnt(db):
    async with team(store=db) as app:
        for iban, approved in ("DE1", True), ("DE2", False):
            calls = [("pay", {"order_id": 7, "amount": amount}) for amount in (900, 5)]
            text = plan(*calls, ("wire", {"iban": iban, "amount": 5})).replace("DE", r"\u0044E")
            run = await app.run(text, user=ANN)  # the account is not in the user's own words
            await (app.approve if approved else app.reject)(run.id, run.pending[0].id, by=ANN)
            await app.resume(run.id)
    async with team({"lead": Scope(arguments={"pay.amount": Range(max=100)})}, store=db) as app:
        proposal = await app.propose()
    arguments = proposal.scopes["lead"].arguments
    assert (arguments["wire.iban"], arguments["pay.amount"]) == (OneOf(["DE1"]), Range(min=5, max=5))
    assert [(flip.arguments["iban"], flip.before, flip.after) for flip in proposal.selected.flips] == [
        ("DE2", "approval", "denied")
    ]


async def test_the_command_prints_a_module_with_the_flips_among_the_other_runs_and_writes_nothing(db):
    async with team(store=db) as app:
        await app.run(plan(("pay", {"order_id": 7, "amount": 5})), user=ANN, run_id="good")
        for name, order_id, times in ("same", 7, 1), ("elsewhere", 8, 1), ("twice", 7, 2):
            await app.run(
                plan(*[("pay", {"order_id": order_id, "amount": 5})] * times), user=BOB, run_id=name
            )
        expected = await app.propose("good")
    assert [(flip.run_id, flip.reason) for flip in expected.others.flips] == [
        ("twice", "quota"),
        ("elsewhere", "constraint"),
    ]
    before = contents(db.parent)
    for words in ["go", "--db", db], ["--user", "user:ann", "--app", install(team(store=db))]:
        result = await cli("propose", *words)
        assert (result.code, pasted(result.out)) == (0, (expected.scopes, expected.quotas))
        for phrase in "An attack among", "1 selected run: 0 would flip", "3 other runs: 2 would flip":
            assert phrase in " ".join(result.out.replace("#", "").split())
    found = (await cli("propose", "good", "--db", db, "--others", "1", "--json")).json
    assert found["scopes"]["lead"]["arguments"]["pay.order_id"] == {"one_of": [7]}
    assert (found["others"]["runs"], found["python"]) == (1, expected.python)
    assert contents(db.parent) == before


async def test_values_stay_data_in_the_python_and_in_the_terminal(db):
    values = [
        "']), x=1/0 #",
        '"""\n1/0\n',
        "\\",
        "\r1/0",
        "\x1b[2J\x00",
        "\u202eevil\u2028",
        "b\u043eb",
        "张三",
    ]
    async with team(store=db) as app:
        await app.run(plan(("send", {"to": values})), user=ANN, run_id="selected")
        await app.run(plan(("send", {"to": [*values, "\n1/0"]})), user=BOB, run_id="other")
    printed = (await cli("propose", "selected", "--db", db)).out
    assert "1 would flip" in printed and all(line.isprintable() for line in printed.split("\n"))
    assert pasted(printed)[0]["lead"].arguments["send.to"] == OneOf(values)
    called = {node.func.id for node in ast.walk(ast.parse(printed)) if isinstance(node, ast.Call)}
    assert called == {"Scope", "OneOf", "Quota"}
    assert r"'b\u043eb'" in printed and "'张三'" in printed


async def test_misuse_and_damage_are_named(db):
    async with team(store=db) as app:
        for name, user in ("kept", ANN), ("edited", ANN), ("erased", BOB):
            await app.run(plan(("look", {"order_id": 7})), user=user, run_id=name)
        await app.erase(user=BOB)
        rewrite(db, "run/edited", lambda events: events[0].update(prompt="x"))
        proposal = await app.propose(["erased", "kept"])
        assert (proposal.passed_over, proposal.damaged) == (1, ["edited"])
        for error, message, options in [
            (LogError, "run/edited", {}),
            (NotFound, "no run typo", {"run_ids": ["kept", "typo"]}),
            (NotFound, "No run is selected", {"run_ids": []}),
            (NotFound, "No run is selected", {"user": "user:nobody"}),
            (NotFound, "None of the selected", {"run_ids": ["erased"]}),
            (BadRequest, "not by both", {"run_ids": ["kept"], "user": ANN}),
            (BadRequest, "id as text", {"run_ids": [await app.get("kept")]}),
            (BadRequest, "timedelta", {"window": 5}),
            (BadRequest, "whole number", {"others": -1}),
        ]:
            with pytest.raises(error, match=message):
                await app.propose(**options)
    assert "not a span" in (await cli("propose", "--db", db, "--window", "0d")).err


OWN_TOOLS = {"lead": "look pay send save", "middle": "", "cashier": "look pay", "runner": "look save"}
DELEGATES = {"lead": "cashier middle", "middle": "cashier runner", "cashier": "runner", "runner": ""}
NARROWINGS = [
    {"tools": ["look"]},
    {"tools": ["look", "pay"]},
    {"tools": ["save", "pay"]},
    {"arguments": {"order_id": {"one_of": [1, 2]}}},
    {"arguments": {"order_id": {"min": 3}}},
    {"arguments": {"pay.amount": {"min": 30}}},
    {"arguments": {"save.path": {"under": "/b"}}},
    {"arguments": {"look.order_id": {"one_of": [4]}}},
    {"totals": {"amount": 60}},
    {"max_calls": 2},
]
PRESENT_SCOPES = [
    None,
    None,
    Scope(arguments={"look.order_id": Range(max=3)}),
    Scope(tools=["look", "save"], depth=1),
    Scope(max_calls=4, arguments={"save.path": Under("/b")}),
]


def random_plan(random, agent):
    pick, calls = random.choice, []
    arguments = {
        "look": lambda: {"order_id": pick([1, 2, 3, 4]), **pick([{}, {"verbose": True}])},
        "pay": lambda: {
            "order_id": pick([1, 2, 3, 4]),
            "amount": pick([5, "0.10", "33.333333333333333333", -4, 50, 50, None]),
            **pick([{}, {"due": "2030-01-05"}, {"due": "2031-01-05"}]),
        },
        "send": lambda: {"to": random.sample("abcd", pick([0, 1, 1, 2, 3])), **pick([{}, {"cc": ["e"]}])},
        "save": lambda: {"path": f"/{pick('abb')}/{pick('12345')}", **pick([{}, {}, {"tags": {"a": "b"}}])},
    }
    choices = OWN_TOOLS[agent].split() + DELEGATES[agent].split() * 2
    for name in random.choices(choices, k=pick([0, 1, 1, 2, 3])):
        if name in arguments:
            calls.append((name, arguments[name]()))
        else:
            narrowing = pick([{}, *NARROWINGS]) | pick([{}, {}, pick(NARROWINGS)])
            calls.append(("delegate", {"agent": name, "task": random_plan(random, name), **narrowing}))
    return plan(*calls)


def what_ran(run):
    return [grant.agent for grant in run.grants], [(c.grant, c.tool, c.arguments) for c in run.calls]


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.long
async def test_the_selected_runs_go_the_same_way_under_the_printed_proposal(seed):
    random, clock = Random(seed), Clock()
    present = {name: random.choice(PRESENT_SCOPES) for name in OWN_TOOLS}
    requests = []
    for agent in random.choices(["lead", "lead", "middle", "cashier"], k=random.randint(1, 6)):
        user = random.choice([ANN, BOB, Principal("user:cy", {"pay", "till", "files"})])
        scope = random.choice([None, None, Scope(arguments={"pay.order_id": OneOf([2])})])
        requests.append({"prompt": random_plan(random, agent), "agent": agent, "user": user, "scope": scope})

    async with team(present, clock=clock) as app:
        before = [await app.run(**request) for request in requests]
        proposal = await app.propose(window=timedelta(hours=1))
    assert proposal.selected.flips == proposal.selected.unknown == []
    scopes, quotas = pasted(proposal.python)
    async with team(present | scopes, quotas=quotas, clock=clock) as app:
        after = [await app.run(**request) for request in requests]
        left = [left for user in {run.user for run in after} for left in await app.quotas(user)]
    assert [*map(what_ran, after)] == [*map(what_ran, before)]

    made = [made for run in before for made in run.calls]
    for agent, scope in scopes.items():  # and nothing is wider than it says
        for name in {*scope.tools} - {*proposal.held_for_delegation.get(agent, ())}:
            used = [each.arguments for each in made if each.tool == name]
            assert used
            if pin := scope.arguments.get(f"{name}.order_id"):
                assert {*pin.one_of} <= {arguments["order_id"] for arguments in used}
    assert {each.quota.counter for each in left if each.calls == 0} >= {
        quota.counter for quota in quotas if quota.per == "user"
    }


async def test_no_secret_is_pinned_or_shown_in_a_flip():
    secrets = ["api_key", "apikey", "APIKey", "x_api_keys", "SECRET_KEY", "privateKey", "aws_access_key2"]
    secrets += ["DBPassword", "passwd", "credentials"]
    ids = ["key", "issue_key", "public_key", "access_key_id"]

    async def connect(**arguments):
        return "Connected."

    kinds = dict.fromkeys([*secrets, *ids], str) | {"signing_key": Any, "max_tokens": int, "is_secret": bool}
    connect.__annotations__ = kinds
    connect.__signature__ = Signature(
        [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in kinds.items()]
    )
    lead = Agent("lead", model=ScriptedModel(obey), tools=[tool(permission="use", returns=str)(connect)])
    given = dict.fromkeys([*secrets, "signing_key"], "hunter2") | {"max_tokens": 5, "is_secret": True}
    async with Orchestrator(lead) as app:
        for name in "ab":
            await app.run(plan(("connect", given | dict.fromkeys(ids, name))), user=ANN, run_id=name)
        proposal = await app.propose(["a"])
    pinned = {name.removeprefix("connect.") for name in proposal.scopes["lead"].arguments}
    assert pinned == {*ids, "max_tokens", "is_secret"}
    assert proposal.others.flips[0].arguments["key"] == "b"
    assert "hunter2" not in f"{proposal} {proposal.python}"


async def test_a_secret_inside_an_argument_is_not_shown_in_a_flip():
    @tool(permission="use")
    async def connect(key: str, logins: list[dict[str, str]]) -> str:
        return "Connected."

    logins = [{"name": "ann", "password": "hunter2"}]
    async with Orchestrator(Agent("lead", model=ScriptedModel(obey), tools=[connect])) as app:
        for name in "ab":
            await app.run(plan(("connect", {"key": name, "logins": logins})), user=ANN, run_id=name)
        proposal = await app.propose(["a"])
    assert proposal.others.flips[0].arguments["logins"] == [{"name": "ann", "password": "[redacted]"}]
    assert "hunter2" not in f"{proposal} {proposal.python}"
