import enum
import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import Field, TypeAdapter, ValidationError, create_model

from counterfoil.credentials import Constraint, OneOf, Range, ScopeError, Under, meet
from counterfoil.credentials.constraints import admits, fit
from counterfoil.credentials.schemas import narrow_schema

ADAPTER = TypeAdapter(Constraint)
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@pytest.mark.parametrize(
    ("constraint", "stored", "words"),
    [
        (OneOf([7.0]), '{"one_of":[7]}', "exactly 7"),
        (OneOf([None, True, "b", 1, 1.0]), '{"one_of":[1,"b",true,null]}', 'one of 1, "b", true, null'),
        (OneOf([Colour.RED]), '{"one_of":["red"]}', 'exactly "red"'),
        (OneOf(["\x1b[2J"]), '{"one_of":["\\u001b[2J"]}', 'exactly "\\u001b[2J"'),
        (Range(max=Decimal("12.50")), '{"max":12.5}', "at most 12.5"),
        (Range(min="1", max=5), '{"min":1,"max":5}', "from 1 to 5"),
        (Range(min=0), '{"min":0}', "at least 0"),
        (
            Range(max=Decimal("0.100000000000000000010")),
            '{"max":"0.10000000000000000001"}',
            "at most 0.10000000000000000001",
        ),
        (Range(min=date(2030, 1, 31)), '{"min":"2030-01-31"}', "no earlier than 2030-01-31"),
        (
            Range(max=NOON.astimezone(timezone(timedelta(hours=8)))),
            '{"max":"2030-01-01T12:00:00+00:00"}',
            "no later than 2030-01-01T12:00:00+00:00",
        ),
        (Under("/data/"), '{"under":"/data"}', 'under "/data"'),
    ],
)
def test_a_constraint_has_one_stored_form_and_reads_well(constraint, stored, words):
    assert ADAPTER.dump_json(constraint).decode() == stored
    assert ADAPTER.validate_json(stored) == constraint
    assert str(constraint) == words


def test_true_and_one_are_different_constraints():
    assert OneOf([True]) != OneOf([1])
    assert meet(OneOf([True]), OneOf([1])) is None
    assert meet(OneOf([True]), Range(min=0)) is None


@pytest.mark.parametrize(
    ("form", "advice"),
    [
        ({}, "exactly one form"),
        ({"min": None}, "exactly one form"),
        ({"one_of": [1], "max": 3}, "exactly one form"),
        ({"regex": ".*"}, 'unknown key "regex"'),
        (7, "not a constraint"),
        ({"one_of": []}, "from 1 to 10000"),
        ({"one_of": list(range(10_001))}, "from 1 to 10000"),
        ({"one_of": "abc"}, "list of values"),
        ({"one_of": [[1]]}, "not a list"),
        ({"one_of": [math.nan]}, "finite"),
        ({"one_of": ["\ud800"]}, "Unicode"),
        ({"max": math.inf}, "finite"),
        ({"max": "nan"}, "finite"),
        ({"max": "1e999999999"}, "finite"),
        ({"max": True}, "finite"),
        ({"max": "2030-02-30"}, "ISO date"),
        ({"min": 2, "max": 1}, "above max"),
        ({"min": 1, "max": "2030-01-01"}, "same way"),
        ({"under": ""}, "takes a path"),
        ({"under": 3}, "takes a path"),
        ({"under": "/data/.."}, "plainly"),
    ],
)
def test_a_malformed_constraint_says_what_to_write(form, advice):
    with pytest.raises(ValidationError) as refusal:
        ADAPTER.validate_python(form)
    (error,) = refusal.value.errors()
    assert advice in error["msg"]


def test_nulls_that_a_model_writes_for_unused_keys_are_ignored():
    assert ADAPTER.validate_python({"one_of": None, "min": None, "max": 3, "under": None}) == Range(max=3)


@pytest.mark.parametrize(
    ("constraint", "kind", "allowed", "denied"),
    [
        (OneOf(["7"]), "integer", [7, [7, 7], (7,)], [8, "7", True, None, [], [7, 8], [[7]], {"a": 7}]),
        (OneOf([1]), "integer", [1], [True]),
        (OneOf([1, "x"]), "other", [1, "x"], [True, "1"]),
        (OneOf([7]), "string", ["7"], ["007", " 7", "7.0", 7]),
        (OneOf(["true"]), "boolean", [True], [1, False, "true"]),
        (OneOf([7, None]), "integer", [None, [7, None]], [[]]),
        (OneOf([Decimal("12.5")]), "decimal", ["12.50", "1.25E+1"], ["12.51", "12.5000000000000000000001"]),
        (OneOf([NOON]), "datetime", ["2030-01-01T20:00:00+08:00"], ["2030-01-01T12:00:00"]),
        (Range(min=0, max=100), "number", [0, 100.0], [100.001, math.nan, -math.inf, "nan", True, None]),
        (
            Range(max=0.3),
            "decimal",
            ["0.30", "-5"],
            ["0.3000000000000000000000000000001", "NaN", "-1E+99999"],
        ),
        (Range(min=0.5, max=2.5), "integer", [1, 2], [0, 3, 1.5, 10**5000]),
        (Range(max=2**53), "integer", [2**53], [2**53 + 1]),
        (Range(min=date(2030, 1, 1)), "date", ["2030-01-01"], ["2029-12-31", "20300101", 20300101]),
        (
            Range(max=NOON),
            "datetime",
            ["2030-01-01T12:00:00Z", "2030-01-01T19:00:00+08:00"],
            ["2030-01-01T11:00:00-02:00", "2029-01-01T00:00:00", "0001-01-01T00:00:00+08:00"],
        ),
        (Under("/data"), "string", ["/data", "/data/", "/data/a/b", "/data/./a..b", "/data/..x"], [7, None]),
        (Under("/"), "string", ["/", "/etc"], ["etc", "//host/share", "/../x"]),
        (Under("s3://b/in"), "string", ["s3://b/in/x"], ["s3://b/inbox", "s3://b/in/../out"]),
    ],
)
def test_what_a_constraint_admits(constraint, kind, allowed, denied):
    assert [admits(constraint, value, kind) for value in allowed] == [True] * len(allowed)
    assert [admits(constraint, value, kind) for value in denied] == [False] * len(denied)


@pytest.mark.parametrize(
    "path",
    [
        "/data/../etc",
        "/data-old",
        "/data/a/..",
        "/Data/a",
        "data/a",
        " /data/a",
        "/data/..\\etc",
        "/data/a\0.txt",
        "/data//etc/passwd",
        "/data/%2e%2E/etc",
        "/data/%252e%252e/etc",
        "/data/..;/etc",
        "/data/.. /etc",
        "/data/．．/etc",
        "/data/a\n",
    ],
)
def test_a_path_cannot_leave_its_folder(path):
    assert not admits(Under("/data"), path, "string")


@pytest.mark.parametrize(
    ("constraint", "kind"),
    [
        (Range(max=1), "string"),
        (Range(max=1), "boolean"),
        (Range(max=1), "date"),
        (Range(max=1), "other"),
        (Range(max=date(2030, 1, 1)), "datetime"),
        (Range(min=0.2, max=0.8), "integer"),
        (Under("/data"), "integer"),
        (OneOf([True]), "integer"),
        (OneOf([1]), "boolean"),
        (OneOf([1.5]), "integer"),
        (OneOf([1.1]), "string"),
        (OneOf(["soon"]), "date"),
    ],
)
def test_a_constraint_that_makes_no_sense_for_the_argument_is_an_error(constraint, kind):
    with pytest.raises(ScopeError, match="it takes"):
        fit(constraint, kind)
    assert not admits(constraint, 1, kind)


@pytest.mark.parametrize(
    ("annotation", "kind", "constraint", "valid", "invalid"),
    [
        (int, "integer", OneOf(["7"]), [7], [8]),
        (int | None, "integer", Range(min=1, max=5), [1, 5], [0, 6, None]),
        (int | None, "integer", OneOf([7, None]), [7, None], [8]),
        (int | None, "integer", OneOf([None]), [None], [7]),
        (list[int] | None, "integer", OneOf([7, 8]), [[7, 8]], [[], [9], None]),
        (tuple[int, int], "integer", Range(max=3), [[1, 3]], [[1, 4]]),
        (Colour, "string", OneOf(["red"]), ["red"], ["blue"]),
        (list[Colour], "string", OneOf(["red"]), [["red"]], [["blue"]]),
        (Literal["a", "b"], "string", OneOf(["b", "c"]), ["b"], ["a", "c"]),
        (Literal[1, 5], "integer", Range(max=3), [1], [2, 5]),
        (Decimal, "decimal", OneOf(["12.50"]), [12.5, "12.5"], [12, "12"]),
        (Decimal, "decimal", Range(max="12.50"), [12.5], [12.6]),
        (int | str, "other", OneOf([1, "x"]), [1, "x"], [2, "y"]),
    ],
)
def test_a_narrowed_schema_shows_the_constraint(annotation, kind, constraint, valid, invalid):
    schema = create_model("Arguments", x=(annotation, ...)).model_json_schema()
    before = repr(schema)
    narrowed = {
        **schema,
        "properties": {"x": narrow_schema(schema["properties"]["x"], constraint, kind, schema)},
    }
    validator = Draft202012Validator(narrowed)
    assert [value for value in [*valid, *invalid] if validator.is_valid({"x": value})] == valid
    assert repr(schema) == before


def test_narrowing_a_schema_keeps_tighter_bounds_and_drops_a_default_that_would_be_denied():
    model = create_model("Arguments", x=(int, Field(9, ge=2, le=50, title="X")))
    schema = model.model_json_schema()["properties"]["x"]
    assert narrow_schema(schema, Range(min=0, max=5), "integer") == {
        "type": "integer",
        "title": "X",
        "minimum": 2,
        "maximum": 5,
    }
    assert narrow_schema(schema, Range(max=9), "integer")["default"] == 9


def test_what_a_schema_cannot_say_goes_into_its_description():
    path = narrow_schema({"type": ["string", "null"], "description": "A file."}, Under("/data"), "string")
    assert path == {"type": "string", "description": 'A file. Must be under "/data".'}
    day = narrow_schema({"type": "string"}, Range(max=date(2030, 1, 1)), "date")
    assert day == {"type": "string", "description": "Must be no later than 2030-01-01."}
