import decimal
import math
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from counterfoil.credentials import Grant, OneOf, Range, Scope, ScopeError
from counterfoil.credentials.grants import add, amount

KINDS = {
    "get": {"order_id": "integer"},
    "refund": {"order_id": "integer", "amount": "decimal"},
    "search": {"meter": "string"},
    "secret": {"code": "string"},
}
ROOT = Grant.root("g1", "supervisor", ["search", "refund", "get"], depth=3)


def narrow(grant=ROOT, strict=True, now=100.0, **scope):
    return grant.narrow(Scope(**scope), KINDS, now, strict=strict)


def test_a_scope_is_stored_compactly_and_in_one_way():
    scope = Scope(
        tools=[SimpleNamespace(name="refund"), "get", "get"],
        arguments={"order_id": OneOf([7]), "amount": {"max": 5}},
        ttl=timedelta(minutes=1),
        max_calls=0,
        totals={"amount": Decimal("5.00E+2")},
    )
    stored = (
        '{"tools":["get","refund"],"arguments":{"amount":{"max":5},"order_id":{"one_of":[7]}},'
        '"ttl":60.0,"max_calls":0,"totals":{"amount":"500"}}'
    )
    assert scope.model_dump_json() == stored
    assert Scope.model_validate_json(stored) == scope
    assert Scope().model_dump_json() == "{}"
    assert Scope(tools=[]).model_dump_json() == '{"tools":[]}'


@pytest.mark.parametrize(
    "scope",
    [
        {"tools": "get"},
        {"tools": [7]},
        {"ttl": 0},
        {"ttl": math.inf},
        {"ttl": True},
        {"depth": -1},
        {"max_calls": True},
        {"max_tokens": 1.5},
        {"totals": {"amount": -1}},
        {"totals": {"amount": "1e999999"}},
        {"totals": {"refund.amount": 1}},
        {"arguments": {"get.": OneOf([1])}},
        {"max_call": 1},
    ],
)
def test_a_malformed_scope_names_its_field(scope):
    with pytest.raises(ValidationError, match=next(iter(scope))):
        Scope(**scope)


def test_a_grant_is_stored_compactly():
    child = narrow(ROOT.child("g2", "clerk", {"get", "secret"}), arguments={"order_id": OneOf(["7"])}, ttl=5)
    assert child.model_dump_json() == (
        '{"id":"g2","parent":"g1","agent":"clerk","tools":{"get":{"order_id":{"one_of":[7]}}},'
        '"expires_at":105.0,"depth":2}'
    )


def test_a_bare_argument_drops_the_tools_that_lack_it_unless_they_are_listed():
    seven = {"order_id": OneOf([7])}
    assert narrow(arguments=seven).tools == {"get": seven, "refund": seven}
    assert narrow(arguments=seven, strict=False).tools == {"get": seven, "refund": seven}
    assert narrow(arguments=seven, tools=["get", "search"]).tools == {"get": seven, "search": {}}


def test_a_qualified_argument_touches_one_tool():
    assert narrow(arguments={"get.order_id": OneOf([7])}).tools == {
        "get": {"order_id": OneOf([7])},
        "refund": {},
        "search": {},
    }


def test_constraining_a_tool_does_not_excuse_it_from_a_bare_argument():
    arguments = {"order_id": OneOf([7]), "search.meter": OneOf(["M1"])}
    assert "search" not in narrow(arguments=arguments, strict=False).tools
    with pytest.raises(ScopeError, match="list the tools to keep"):
        narrow(arguments=arguments)
    assert narrow(arguments=arguments, tools=["get", "search"]).tools["search"] == {"meter": OneOf(["M1"])}


def test_a_tool_with_no_value_left_is_dropped():
    parent = narrow(arguments={"get.order_id": OneOf([7])})
    assert list(narrow(parent, arguments={"order_id": OneOf([8])}).tools) == ["refund"]
    assert list(narrow(parent, arguments={"order_id": OneOf([8]), "get.order_id": OneOf([7])}).tools) == [
        "refund"
    ]


def test_a_tool_that_is_no_longer_registered_cannot_dodge_a_constraint():
    scope = Scope(tools=["get"], arguments={"order_id": OneOf([7])})
    assert ROOT.narrow(scope, {}, 0, strict=False).tools == {}


def test_asking_for_more_is_clamped():
    limits = {"ttl": 10, "depth": 1, "max_calls": 3, "max_tokens": 50}
    parent = narrow(arguments={"refund.amount": Range(min=1, max=9)}, totals={"amount": 500}, **limits)
    more = {name: limit * 10 for name, limit in limits.items()}
    assert narrow(parent, arguments={"refund.amount": Range(min=0)}, totals={"amount": 501}, **more) == parent


@pytest.mark.parametrize(
    "ask", [lambda t: {"tools": [t]}, lambda t: {"arguments": {f"{t}.code": OneOf([1])}}]
)
def test_a_refusal_does_not_tell_whether_an_unheld_tool_exists(ask):
    messages = set()
    for tool in ("secret", "imaginary"):
        with pytest.raises(ScopeError) as refusal:
            narrow(**ask(tool))
        assert refusal.value.reason == "not_held"
        messages.add(str(refusal.value).replace(tool, "X"))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("scope", "named"),
    [
        ({"arguments": {"code": OneOf([1])}}, "code"),
        ({"arguments": {"get.meter": OneOf([1])}}, "meter"),
        ({"tools": ["get"], "arguments": {"meter": OneOf([1])}}, "meter"),
        ({"tools": ["get"], "arguments": {"search.meter": OneOf([1])}}, "search"),
        ({"arguments": {"meter": Range(max=1)}}, "constrain meter: it takes strings"),
        ({"totals": {"price": 1}}, "price"),
        ({"totals": {"meter": 1}}, "meter"),
    ],
)
def test_a_name_that_matches_nothing_is_invalid(scope, named):
    with pytest.raises(ScopeError, match=named) as refusal:
        narrow(**scope)
    assert refusal.value.reason == "invalid"


def test_a_static_scope_passes_over_what_is_not_held():
    grant = narrow(
        strict=False, tools=["get", "secret"], arguments={"code": OneOf([1])}, totals={"amount": 1}
    )
    assert (grant.tools, grant.totals) == ({"get": {}}, {})
    assert narrow(strict=False, arguments={"code": OneOf([1])}).tools == {}


def test_narrowing_looks_up_only_the_tools_that_are_held():
    class Unlistable(dict):
        __iter__ = keys = values = items = None

    scope = Scope(arguments={"order_id": OneOf([7])}, totals={"amount": 5})
    assert list(ROOT.narrow(scope, Unlistable(KINDS), 0, strict=True).tools) == ["get", "refund"]


def test_delegation_stops_at_depth_zero():
    last = narrow(depth=1).child("g2", "clerk", KINDS)
    with pytest.raises(ScopeError) as refusal:
        last.child("g3", "intern", KINDS)
    assert refusal.value.reason == "too_deep"


def test_a_violation_names_the_argument():
    grant = narrow(arguments={"order_id": OneOf([7]), "amount": Range(max=100)})
    kinds = KINDS["refund"]
    assert grant.violation("refund", {"order_id": 7, "amount": "100.00"}, kinds) is None
    assert grant.violation("refund", {"order_id": 7, "amount": "100.01"}, kinds) == "amount"
    assert grant.violation("refund", {"amount": "1"}, kinds) == "order_id"
    assert grant.violation("refund", {"order_id": 7, "amount": "1"}, {"order_id": "integer"}) == "amount"
    with pytest.raises(ScopeError):
        grant.violation("secret", {}, KINDS["secret"])


def test_a_hop_says_what_it_gave_up():
    child = ROOT.child("g2", "clerk", KINDS)
    assert child.gave_up(ROOT) == []
    arguments = {"order_id": OneOf([7]), "refund.amount": Range(max=100)}
    child = narrow(
        child, arguments=arguments, ttl=9, depth=0, max_calls=1, max_tokens=9, totals={"amount": 500}
    )
    assert child.gave_up(ROOT) == [
        "without search",
        "order_id exactly 7",
        "amount at most 100 in refund",
        "a time limit",
        "no delegating",
        "at most 1 call",
        "at most 9 model tokens",
        "amount at most 500 in all",
    ]


@pytest.mark.parametrize(
    ("value", "charge"),
    [(100, "100"), (0.1, "0.1"), ("12.50", "12.5"), (-5, "0"), ([0.1, 0.2, -9], "0.3"), (("1e2", 1), "101")],
)
def test_what_a_value_charges(value, charge):
    assert amount(value) == Decimal(charge)


def test_a_value_that_is_no_finite_number_cannot_be_charged():
    values = [
        None,
        True,
        [],
        [1, None],
        {},
        "",
        "x",
        "1_0",
        "NaN",
        math.inf,
        "1e999999999",
        "1e-9999",
        10**5000,
    ]
    assert [amount(value) for value in values] == [None] * len(values)


def test_charges_are_exact_whatever_the_host_does_to_the_decimal_context():
    with decimal.localcontext(prec=3):
        assert amount(["500", "1e-40"]) > 500
        assert add(Decimal(500), Decimal("1e-40")) > 500
        assert Scope(totals={"amount": "1234.56"}).totals == {"amount": Decimal("1234.56")}
