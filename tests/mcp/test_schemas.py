"""Schemas as other people's servers write them, against ids, totals and constraints."""

import pytest
from jsonschema import Draft202012Validator

from counterfoil.agents import Related
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Scope
from tests.agents.support import MODEL
from tests.mcp.support import ANN, attempt, listed, obey, orchestrator, take

pytestmark = pytest.mark.anyio

NUMBER = {"type": "number"}
EMPLOYEE = Related("viewer", "employee:{n}")


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_number_is_an_id_if_the_server_would_read_it_exactly(folder, guarded):
    folder.lists(listed("read", {"n": NUMBER}))
    server = folder.server(take("read", requires=None if guarded else EMPLOYEE))
    async with orchestrator(server, relation_model=MODEL, guards={"n": EMPLOYEE} if guarded else {}) as app:
        await app.relations.write([("user:ann", "viewer", f"employee:{n}") for n in (7, 7.5, 2**53 + 1)])
        codes = [(await attempt(app, "read", n=n))[1].get("code") for n in (7, 7.0, "7", 8, 7.5, 2**53 + 1)]
    assert codes == [None, None, None, 403, 400, 400]
    assert [repr(params["arguments"]["n"]) for params in folder.got("tools/call")] == ["7"] * 3


async def test_leaving_out_an_optional_amount_does_not_escape_its_total(folder):
    folder.lists(listed("write", {"amount": NUMBER}))
    async with orchestrator(folder.server(take("write"))) as app:
        for sent in ({}, {"amount": None}, {"amount": 5}):
            await attempt(app, "write", ANN, Scope(totals={"amount": 5}), **sent)
    assert [params["arguments"] for params in folder.got("tools/call")] == [{"amount": 5}]


@pytest.mark.parametrize("ids", [{"$ref": "#/$defs/Ids"}, {"allOf": [{"$ref": "#/$defs/Ids"}]}])
async def test_a_constraint_shows_through_a_reference_to_a_list(folder, ids):
    definitions = {"Ids": {"type": "array", "items": {"$ref": "#/$defs/Id"}}, "Id": {"type": "integer"}}
    folder.lists(listed("read", {"ids": ids, "others": ids}, **{"$defs": definitions}))
    model = ScriptedModel(obey)
    async with orchestrator(folder.server(take("read")), model=model) as app:
        _, result = await attempt(app, "read", ANN, Scope(arguments={"ids": OneOf([7])}), ids=[7])
    fits = Draft202012Validator(model.requests[0].tools[0].parameters).is_valid
    assert result["status"] == "SUCCESS"
    assert [fits({"ids": value, "others": [9]}) for value in ([7], [8], 7)] == [True, False, False]


async def test_a_union_that_contains_itself_is_checked_at_its_full_depth(folder):
    inner = {"$ref": "#/$defs/Filter"}
    branches = [{"type": "object", "properties": {"op": {"const": op}, "of": inner}} for op in ("and", "or")]
    folder.lists(listed("read", {"filter": inner}, **{"$defs": {"Filter": {"anyOf": [*branches, NUMBER]}}}))
    codes = []
    async with orchestrator(folder.server(take("read"))) as app:
        for value in (1, "x", 2):
            for _ in range(30):
                value = {"op": "or", "of": value}
            codes.append((await attempt(app, "read", filter=value))[1].get("code"))
    assert codes == [None, 400, None]


async def test_a_long_list_of_objects_is_checked_for_repeats(folder):
    folder.lists(listed("read", {"rows": {"type": "array", "uniqueItems": True}}))
    rows = [{"a": number, "b": None} for number in range(10_000)]
    async with orchestrator(folder.server(take("read"))) as app:
        ends = ({"a": True, "b": None}, {"b": None, "a": 1.0})
        codes = [(await attempt(app, "read", rows=[*rows, end]))[1].get("code") for end in ends]
    assert codes == [None, 400]


LETTERS = r"^\p{L}+$"
KEYWORDS = [
    ({"pattern": LETTERS}, "Zoë", "Zo3"),
    ({"pattern": r"^\d+$"}, "12", "12\n"),
    ({"pattern": r"^(?<year>\d{4})$"}, "2030", "٢٠٣٠"),
    ({"pattern": r"^[\p{L}\_\-]+$"}, "é_-", "p{L}"),
    ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
    ({"pattern": r"\A(?P<word>a+)\Z"}, "aa", "aaZ"),
    ({"patternProperties": {LETTERS: NUMBER}}, {"é": 1, "1": "x"}, {"é": "x"}),
    ({"patternProperties": {LETTERS: {}}, "additionalProperties": False}, {"é": 1}, {"1": 1}),
    ({"propertyNames": {"pattern": LETTERS}}, {"é": 1}, {"1": 1}),
    ({"multipleOf": 0.01}, 19.99, 19.995),
    ({"multipleOf": 0.1}, 0.3, 0.30000000000000004),
    ({"multipleOf": 5}, 10**30, 10**30 + 1),
]


async def test_patterns_are_javascripts_and_multiples_are_decimal(folder):
    folder.lists(listed("read", {f"a{n}": schema for n, (schema, _, _) in enumerate(KEYWORDS)}))
    async with orchestrator(folder.server(take("read"))) as app:
        for n, (schema, *values) in enumerate(KEYWORDS):
            codes = [(await attempt(app, "read", **{f"a{n}": value}))[1].get("code") for value in values]
            assert codes == [None, 400], schema


async def test_a_value_that_is_valid_as_it_stands_is_not_changed(folder):
    branches = [{"type": "object", "properties": {"n": NUMBER}}, {"type": "object", "required": ["raw"]}]
    folder.lists(listed("read", {"query": {"anyOf": branches}}))
    async with orchestrator(folder.server(take("read"))) as app:
        for query in ({"n": "7", "raw": True}, {"n": "7"}):
            await attempt(app, "read", query=query)
    assert [params["arguments"]["query"]["n"] for params in folder.got("tools/call")] == ["7", 7]
