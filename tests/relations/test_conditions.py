from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.relations import ConditionError, Graph, InvalidModel, InvalidRequest, RelationTuple

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
ASK = "user:ann", "viewer", "doc:1"


def graph_with(parameters, expression, **own):
    graph = Graph(
        "model\n schema 1.1\ntype user\ntype doc\n relations\n  define viewer: [user with c]\n"
        f"condition c({parameters}) {{\n{expression}\n}}"
    )
    graph.write([RelationTuple(*ASK, "c", own)])
    return graph


def test_a_tuples_own_parameter_wins_over_the_requests():
    graph = graph_with("amount: int, most: int", "amount <= most", most=100)
    assert graph.check(*ASK, params={"amount": 100, "most": 0, "unknown": object()})
    assert not graph.check(*ASK, params={"amount": 500, "most": 1000})


@pytest.mark.parametrize("name", ["current_time", "now"])
def test_an_argument_cannot_override_the_time(name):
    graph = graph_with(f"{name}: timestamp, end: timestamp", f"{name} < end", end=NOON)
    early = {name: "2020-01-01T00:00:00Z"}
    assert graph.check(*ASK, params=early)
    assert not graph.check(*ASK, params=early, now=NOON)
    assert graph.check(*ASK, now=NOON - timedelta(microseconds=1))
    assert not graph.at().timeless


def test_a_time_without_a_zone_is_refused():
    with pytest.raises(InvalidRequest, match="time zone"):
        graph_with("x: int", "x < 1").check(*ASK, now=NOON.replace(tzinfo=None))


@pytest.mark.parametrize(
    ("parameters", "expression", "value"),
    [
        ("x: int", "1 / x == 1", 0),
        ("x: map<int>", "x.absent == 1", {}),
        ("x: any", "x", "true"),
        ("x: any", "x", 1),
        ("x: list<int>", "x.all(a, x.all(b, a + b >= 0))", list(range(200))),
    ],
)
def test_only_boolean_true_allows(parameters, expression, value):
    with pytest.raises(ConditionError, match="neither true nor false"):
        graph_with(parameters, expression).check(*ASK, params={"x": value})


@pytest.mark.parametrize(
    ("type", "expression", "passing", "failing", "refused"),
    [
        ("int", "x == 7", [7, 7.0, "7"], [8], [True, 7.5, "seven", 2**63, None, float("nan"), "1e9999"]),
        ("uint", "x + 1u == 8u", [7], [0], [-1]),
        ("double", "x < 1.5", [1, "1.25"], [1.5], ["nan", float("-inf"), 10**400]),
        ("bool", "x", [True], [False], [1, "true"]),
        ("string", 'x == "admin"', ["admin"], ["Admin"], ["admin\0x", "\ud800", 1]),
        ("any", 'x.k[0] == "admin"', [{"k": ["admin"]}], [{"k": [1]}], [{"k": ["admin\0x"]}]),
        ("list<string>", '"a" in x', [["a"]], [[]], ["a", [1]]),
        ("map<int>", '"a" in x', [{"a": 1}], [{}], [{"a\0b": 1}, []]),
        (
            "duration",
            'x == duration("90m")',
            ["1h30m", "1.5h", timedelta(minutes=90)],
            ["-90m", "0"],
            ["1d", 90],
        ),
        (
            "timestamp",
            'x == timestamp("2030-01-01T12:00:00Z")',
            ["2030-01-01T20:00:00+08:00", NOON],
            ["2030-01-01T12:00:01Z"],
            ["2030-01-01T12:00:00", "2030-01-01", 0],
        ),
        (
            "ipaddress",
            'x.in_cidr("10.0.0.0/24")',
            ["10.0.0.1", "::ffff:10.0.0.1"],
            ["10.0.1.1", "::1"],
            ["10.0", 1],
        ),
        ("ipaddress", 'x == ipaddress("10.0.0.1")', ["10.0.0.1"], ["10.0.0.2"], ["10.0.0.1 "]),
    ],
)
def test_a_parameter_is_converted_to_its_type_or_is_an_error(type, expression, passing, failing, refused):
    graph = graph_with(f"x: {type}", expression)
    assert all(graph.check(*ASK, params={"x": value}) for value in passing)
    assert not any(graph.check(*ASK, params={"x": value}) for value in failing)
    for value in refused:
        with pytest.raises(ConditionError, match=f"x to be of type {type}"):
            graph.check(*ASK, params={"x": value})


@pytest.mark.parametrize(
    ("parameters", "expression"),
    [("x: int", "y < 1"), ("x: int", "x + 1"), ("x: int", "x <"), ("x: ipaddress", 'x != "10.0.0.1"')],
)
def test_an_expression_that_cannot_be_right_is_refused_with_the_model(parameters, expression):
    with pytest.raises(InvalidModel, match="line 7: condition c"):
        graph_with(parameters, expression)


def test_comments_end_at_the_line_and_strings_may_hold_anything():
    graph = graph_with("x: string", "# it's a } comment\n x == ' #}' // so's this }")
    assert graph.check(*ASK, params={"x": " #}"})


def test_a_condition_that_waits_for_a_parameter_is_a_maybe_and_a_false_one_is_not():
    waiting = graph_with("x: int", "x < 1").at()
    assert waiting.could(*ASK) and waiting.check_any("user:ann", "viewer", "doc")
    assert not waiting.could("user:bob", "viewer", "doc:1")
    with pytest.raises(ConditionError, match="needs a value for: x"):
        waiting.check(*ASK)
    for settled in (graph_with("x: int", "x < 1", x=1).at(), graph_with("x: int", "1 / x < 1", x=0).at()):
        assert not settled.could(*ASK) and not settled.check_any("user:ann", "viewer", "doc")


def test_stored_parameters_cannot_be_changed_from_outside():
    allowed = ["a"]
    graph = graph_with("x: string, allowed: list<string>", "x in allowed", allowed=allowed)
    allowed.append("b")
    graph.check(*ASK, params={"x": "a"}).tuples[0].params["allowed"].append("b")
    assert not graph.check(*ASK, params={"x": "b"})


@pytest.mark.parametrize(
    ("type", "number", "value"),
    [
        ("any", "x", 3),
        ("any", "x.k[0]", {"k": [3]}),
        ("list<any>", "x[0]", [3]),
        ("map<any>", "x.k", {"k": 3}),
    ],
)
def test_a_whole_number_in_an_any_parameter_is_a_double_as_in_openfga(type, number, value):
    expression = f"{number} / 2.0 == 1.5 && {number} == 3 && {number} < 4"
    assert graph_with(f"x: {type}", expression).check(*ASK, params={"x": value})
    assert graph_with(f"x: {type}", expression, x=value).check(*ASK)
    with pytest.raises(ConditionError, match="No matching overloads"):
        graph_with(f"x: {type}", f"{number} + 1 == 4").check(*ASK, params={"x": value})


def test_long_numbers_and_booleans_in_an_any_parameter_stay_distinct():
    graph = graph_with("x: any, y: any", "x == y")
    assert graph.check(*ASK, params={"x": 2**53 + 1, "y": 2**53 + 1})
    assert not graph.check(*ASK, params={"x": 2**53 + 1, "y": 2**53})
    assert not graph.check(*ASK, params={"x": True, "y": 1})


def test_old_decisions_can_be_made_again_with_integers():
    snapshot = graph_with("x: any", "x + 1 == 4", x=3).at()
    assert snapshot.with_integers().check(*ASK) and snapshot.with_integers().could(*ASK)
    with pytest.raises(ConditionError):
        snapshot.check(*ASK)
