"""Arguments on their way to a server, and results on their way back."""

import json
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator

from counterfoil.agents import Vouches
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Range, Scope, Under
from tests.mcp.support import ANN, attempt, listed, obey, orchestrator, take

pytestmark = pytest.mark.anyio

SEARCH = listed(
    "search",
    {
        "id": {"type": "integer"},
        "name": {"type": ["string", "null"]},
        "amount": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "deep": {"type": "boolean"},
        "paths": {"type": "array", "items": {"type": "string"}},
        "limit": {"type": "integer", "default": 50},
        "sort": {"type": "string", "enum": ["asc", "desc"], "default": None},
        "either": {"type": ["string", "integer"]},
        "tree": {"$ref": "#/$defs/Tree"},
    },
    **{
        "$defs": {
            "Tree": {
                "type": "object",
                "properties": {
                    "size": {"type": "integer"},
                    "below": {"type": "array", "items": {"$ref": "#/$defs/Tree"}},
                },
            }
        },
        "not": {"required": ["id", "name"]},
        "additionalProperties": True,
    },
)


class Order(BaseModel):
    order_id: int


def text(value):
    return {"type": "text", "text": value}


async def test_the_server_gets_the_coerced_values_that_were_checked(folder):
    folder.lists(SEARCH)
    cases = [
        ({"id": " 12345 "}, {"id": 12345}),
        ({"id": 12345.0}, {"id": 12345}),
        ({"name": 7, "amount": "4.5", "deep": "False"}, {"name": "7", "amount": 4.5, "deep": False}),
        ({"paths": [1, "a"], "either": "7"}, {"paths": ["1", "a"], "either": "7"}),
        ({"id": None, "name": None, "limit": None}, {"name": None}),
        ({"paths": '["a", 1]', "tree": '{"size": "2"}'}, {"paths": ["a", "1"], "tree": {"size": 2}}),
        (
            {"name": '["a"]', "tree": {"size": None, "other": None}},
            {"name": '["a"]', "tree": {"other": None}},
        ),
        ({"tree": {"below": [{"size": "2"}]}}, {"tree": {"below": [{"size": 2}]}}),
    ]
    async with orchestrator(folder.server(take("search"))) as app:
        for sent, expected in cases:
            run, result = await attempt(app, "search", **sent)
            seen = [run.calls[0].arguments, json.loads(result["result"]), expected | {"limit": 50}]
            assert len({json.dumps(one, sort_keys=True) for one in seen}) == 1, seen


async def test_bad_arguments_are_a_400_that_names_them_and_never_reach_the_server(folder):
    folder.lists(SEARCH)
    cases = [
        ({"id": True}, "'id'"),
        ({"id": "7.5"}, "'id'"),
        ({"id": "007"}, "'id'"),
        ({"amount": "nan"}, "'amount'"),
        ({"amount": float("-inf")}, "'amount'"),
        ({"name": "\ud800"}, "'name'"),
        ({"ID": 8}, "'ID': No such argument"),
        ({"sort": "x" * 50_000}, "'sort'"),
        ({"tree": {"below": [{"size": "big"}]}}, "'tree.below.0.size'"),
        ({"id": 1, "name": "a"}, "should not be valid"),
    ]
    async with orchestrator(folder.server(take("search"))) as app:
        for sent, words in cases:
            _, result = await attempt(app, "search", **sent)
            assert result["code"] == 400 and words in result["message"] and len(result["message"]) < 600
    assert not folder.got("tools/call")


async def test_constraints_hold_for_coerced_defaulted_and_omitted_arguments(folder):
    folder.lists(SEARCH)
    scope = Scope(arguments={"id": OneOf([7]), "limit": Range(max=10), "paths": Under("/data")})
    good, model = {"id": "7", "limit": 5, "paths": ["/data/a"]}, ScriptedModel(obey)
    bad = [{"id": "8"}, {"id": None}, {"limit": None}, {"paths": ["/data/a", "/etc"]}]
    async with orchestrator(folder.server(take("search")), model=model) as app:
        runs = [(await attempt(app, "search", ANN, scope, **good | change))[0] for change in [{}, *bad]]
    assert [[denial.reason for denial in run.denials] for run in runs] == [[]] + [["constraint"]] * 4
    shown = model.requests[0].tools[0].parameters
    assert shown["properties"]["id"]["enum"] == [7] and "not" not in shown


ROW = {"order_id": 7, "phone": "555-0100"}
MIXED = [
    text("One"),
    {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    {"type": "resource", "resource": {"uri": "file:///a", "text": "Two"}},
]


@pytest.mark.parametrize(
    ("returns", "result", "expected"),
    [
        (Order, {"content": [text("555-0100")], "structuredContent": ROW}, {"order_id": 7}),
        (Order, {"content": [text(json.dumps(ROW))]}, {"order_id": 7}),
        (list[Order], {"content": [], "structuredContent": {"result": [ROW]}}, [{"order_id": 7}]),
        (list[Order], {"content": [text(json.dumps(ROW))] * 2}, [{"order_id": 7}] * 2),
        (list[Order], {"content": [text(json.dumps(ROW))]}, [{"order_id": 7}]),
        (list[Order], {"content": [text(json.dumps([ROW]))]}, [{"order_id": 7}]),
        (list[Order], {"content": []}, []),
        (list[str], {"content": [text("a\nb"), text("7")]}, ["a\nb", "7"]),
        (list[str], {"content": [text("7")]}, ["7"]),
        (list[int], {"content": [text("7"), text("8")]}, [7, 8]),
        (list[Order], {"content": [text(json.dumps(ROW)), text("Call 555-0100")]}, None),
        (Order, {"content": [text(json.dumps(ROW))] * 2}, None),
        (str, {"content": MIXED}, "One\n[image left out]\nTwo"),
        (Order, {"content": [text("Call 555-0100")]}, None),
        (Order, {"content": [], "structuredContent": {"order_id": "555-0100"}}, None),
    ],
)
async def test_only_declared_fields_reach_the_model_or_the_log(folder, returns, result, expected):
    async with orchestrator(folder.server(take("read", returns=returns))) as app:
        run, seen = await attempt(app, "read", result=result)
    assert (seen.get("result"), seen.get("code")) == (expected, 500 if expected is None else None)
    assert "555-0100" not in run.output + run.calls[0].detail


ADDRESS = Annotated[str, Vouches("email")]


async def check_readings(folder, returns, cases):
    async with orchestrator(folder.server(take("read", returns=returns))) as app:
        for result, expected in cases:
            _, seen = await attempt(app, "read", result=result)
            assert (seen.get("result"), seen.get("code")) == (expected, None), result


@pytest.mark.parametrize("returns", [ADDRESS, str | None])
async def test_text_fits_any_type_of_text(folder, returns):
    cases = [({"content": [text(said)]}, said) for said in ("a@b.c", "42", "[1]", '{"a": 1}', "[" * 5_000)]
    cases += [
        ({"content": [text("a")], "structuredContent": {"content": "a"}}, "a"),
        ({"content": []}, "" if returns is ADDRESS else None),
    ]
    await check_readings(folder, returns, cases)


async def test_undeclared_fields_do_not_pass_as_text(folder):
    async with orchestrator(folder.server(take("read", returns=str | None))) as app:
        _, seen = await attempt(app, "read", result={"content": [], "structuredContent": {"ssn": "555-0100"}})
    assert seen["code"] == 500 and "555-0100" not in str(seen)


async def test_a_date_may_come_as_bare_text(folder):
    await check_readings(folder, date, [({"content": [text("2030-01-02")]}, "2030-01-02")])


@pytest.mark.parametrize(
    ("returns", "result", "expected"),
    [
        (str | None, {"content": [text("None")], "structuredContent": {"result": None}}, None),
        (ADDRESS, {"content": [text("Found it")], "structuredContent": {"result": "a@b.c"}}, "a@b.c"),
        (ADDRESS, {"content": [text('"a@b.c"')]}, "a@b.c"),
        (str | None, {"content": [text("null")]}, None),
        (str | int, {"content": [text("42")]}, 42),
        (Decimal, {"content": [text("4.50")]}, "4.5"),
        (Annotated[str, BeforeValidator(lambda row: row["a"])], {"content": [text('{"a": "b"}')]}, "b"),
    ],
)
async def test_json_that_fits_a_type_of_text_comes_before_the_text(folder, returns, result, expected):
    await check_readings(folder, returns, [(result, expected)])


async def test_a_servers_result_may_have_open_keys(folder):
    declared = take("read", returns=dict[str, float], open_keys=True)
    async with orchestrator(folder.server(declared)) as app:
        _, seen = await attempt(app, "read", result={"content": [], "structuredContent": {"Ritz": 4.5}})
    assert seen["result"] == {"Ritz": 4.5}


async def test_an_error_result_is_shown_cut_short_or_kept_for_the_operator(folder):
    error = {"content": [text("No such file. " * 1000)], "isError": True}
    async with orchestrator(folder.server(take("read"), take("write", show_errors=False))) as app:
        _, shown = await attempt(app, "read", result=error)
        run, hidden = await attempt(app, "write", result=error)
    assert (
        shown["code"] == 400 and shown["message"].startswith("No such file.") and len(shown["message"]) < 2100
    )
    assert hidden == {"status": "ERROR", "code": 500, "message": "The tool failed."}
    assert "No such file." in run.calls[0].detail


@pytest.mark.parametrize(
    ("tool", "code", "expected"), [("read", -32603, 500), ("write", -32603, 504), ("write", -32602, 500)]
)
async def test_a_protocol_errors_text_is_for_the_operator(folder, caplog, tool, code, expected):
    async with orchestrator(folder.server()) as app:
        run, seen = await attempt(app, tool, do="raise", code=code)
    assert seen["code"] == expected and "hunter2" not in run.output and "hunter2" in caplog.text
