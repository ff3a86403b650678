import itertools
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    JsonValue,
    RootModel,
    StrictInt,
    field_serializer,
    field_validator,
)
from typing_extensions import TypedDict

from counterfoil.agents import Approval, Related, ToolCall, ToolContext, ToolError, call, tool
from counterfoil.credentials import OneOf, Principal, Range, Scope, Under
from tests.agents.support import ANN, agent, app_of, attempt, outcomes

pytestmark = pytest.mark.anyio

T = TypeVar("T")
Doubled = Annotated[int, AfterValidator(lambda value: value * 2)]


class Leave(Enum):
    ANNUAL = "annual"
    SICK = "sick"


class Line(BaseModel):
    quantity: int
    price: Decimal = 0
    parts: list["Line"] = []


class Card(BaseModel):
    kind: Literal["card"]
    amount: int


class Cash(BaseModel):
    kind: Literal["cash"]
    amount: int


class Span(TypedDict):
    start: date
    end: NotRequired[date]


@dataclass(frozen=True)
class Box(Generic[T]):
    items: list[T]


def echo(annotation, name="take", **options):
    """A tool with one argument, and the values that it has run on."""
    got = []

    async def take(value: annotation) -> None:
        got.append(value)

    return tool(name=name, **{"public": True, **options})(take), got


ACCEPTED = [
    (int, "12345", 12345),
    (int, " 12345 ", 12345),
    (int, 12345.0, 12345),
    (str, 12345, "12345"),
    (list[str], [12345.0, "a"], ["12345", "a"]),
    (list[str], '["a"]', ["a"]),
    (list[int] | None, ' ["1", 2]\n', [1, 2]),
    (list[Card], ['{"kind": "card", "amount": "1"}'], [Card(kind="card", amount=1)]),
    (Box[str], {"items": "[7]"}, Box(["7"])),
    (dict[str, str], '{"zip": 10115}', {"zip": "10115"}),
    (Line, {"quantity": 1, "price": None, "parts": None}, Line(quantity=1)),
    (Span, {"start": "2025-03-01", "end": None}, {"start": date(2025, 3, 1)}),
    (Literal[1, 2], "2", 2),
    (int | None, "null", None),
    (str, '["a"]', '["a"]'),
    (str | None, "null", "null"),
    (list[str] | str, '["a"]', '["a"]'),
    (Any, "[1]", "[1]"),
    (timedelta, 60, timedelta(minutes=1)),
    (float, "1.5", 1.5),
    (bool, "true", True),
    (Decimal, 0.1, Decimal("0.1")),
    (Decimal, "19.90", Decimal("19.90")),
    (date, "2025-03-01", date(2025, 3, 1)),
    (datetime, "2025-03-01T09:00:00Z", datetime(2025, 3, 1, 9, tzinfo=UTC)),
    (Leave, "sick", Leave.SICK),
    (UUID, "0" * 32, UUID(int=0)),
    (Path, "/data/a", Path("/data/a")),
    (int | None, None, None),
    (int | str, "1", "1"),
    (int | float, 1.0, 1.0),
    (set[Leave], ["sick", "sick"], {Leave.SICK}),
    (tuple[int, date], ["1", "2025-03-01"], (1, date(2025, 3, 1))),
    (dict[int, Decimal], {"1": 2}, {1: Decimal(2)}),
    (Line, {"quantity": "1", "parts": [{"quantity": 2}]}, Line(quantity=1, parts=[Line(quantity=2)])),
    (Card | Cash, {"kind": "cash", "amount": 1}, Cash(kind="cash", amount=1)),
    (Span, {"start": "2025-03-01"}, {"start": date(2025, 3, 1)}),
    (Box[Leave], {"items": ["sick"]}, Box([Leave.SICK])),
    (RootModel[list[int]], ["1"], RootModel[list[int]]([1])),
    (JsonValue, False, False),
    (JsonValue, {"a": [1, None]}, {"a": [1, None]}),
    (Annotated[int, Field(alias="other")], 1, 1),
]
REFUSED = [
    (int, True, "'value': Input should be a number, not true or false"),
    (int, "", "'value': Input should be a valid integer"),
    (int, 1.5, "'value': Input should be a valid integer"),
    (int, None, "'value': Input should be a valid integer"),
    (float, False, "'value': Input should be a number"),
    (float, "nan", "'value': Input should be a finite number"),
    (float, "1e999", "'value': Input should be a finite number"),
    (Decimal, "1e999999999", "'value': Input should be a finite number"),
    (list[int], [1, True], "'value.1': Input should be a number"),
    (set[int | str], ["a", True], "'value.1': Input should be a number"),
    (list[str], "a", "'value': Input should be a valid array"),
    (list[str], '["a"', "'value': Input should be a valid array"),
    (list[str], "['a']", "'value': Input should be a valid array"),
    (list[float], "[NaN]", "'value.0': Input should be a finite number"),
    (list[int], [1, None], "'value.1': Input should be a valid integer"),
    (Line, {"quantity": None}, "'value.quantity': Input should be a valid integer"),
    (StrictInt, "7", "'value': Input should be a valid integer"),
    (date, "soon", "'value': Input should be a valid date"),
    (datetime, 20250301, "'value': Input should be in ISO 8601 form"),
    (Leave, "holiday", "'value': Input should be 'annual' or 'sick'"),
    (
        Line,
        {"quantity": 1, "parts": [{"quantity": True}]},
        "'value.parts.0.quantity': Input should be a number",
    ),
    (Line, {"quantity": 1, "discount": 9}, "'value.discount': Extra inputs"),
    (Annotated[int, Field(le=5)], 6, "'value': Input should be less than or equal to 5"),
]


async def test_the_form_of_a_value_is_forgiven():
    tools = [echo(annotation, f"t{index}") for index, (annotation, _, _) in enumerate(ACCEPTED)]
    calls = [call(take, value=sent) for (take, _), (_, sent, _) in zip(tools, ACCEPTED, strict=True)]
    await attempt([take for take, _ in tools], calls)
    assert [got for _, got in tools] == [[wanted] for _, _, wanted in ACCEPTED]
    assert [type(got[0]) for _, got in tools] == [type(wanted) for _, _, wanted in ACCEPTED]


async def test_wrong_content_is_a_400_that_says_which_argument_to_fix_and_how():
    tools = [echo(annotation, f"t{index}") for index, (annotation, _, _) in enumerate(REFUSED)]
    calls = [call(take, value=sent) for (take, _), (_, sent, _) in zip(tools, REFUSED, strict=True)]
    results, _ = await attempt([take for take, _ in tools], calls)
    assert outcomes(results) == [400] * len(REFUSED)
    for result, (_, _, hint) in zip(results, REFUSED, strict=True):
        assert hint in result["message"]
    assert not any(got for _, got in tools)


@pytest.mark.parametrize(("annotation", "raw"), [(float, "-Infinity"), (Any, "[NaN]"), (str, r'"\ud800"')])
async def test_a_value_that_the_log_cannot_hold_is_a_400_that_names_the_argument(annotation, raw):
    take, got = echo(annotation)
    [result], _ = await attempt([take], [ToolCall(name="take", arguments=f'{{"value": {raw}}}')])
    assert (result["code"], got) == (400, [])
    assert "value" in result["message"]


async def test_missing_unknown_and_blank_arguments_are_reported_together():
    @tool(public=True)
    def move(order_id: str, to: str, note: str) -> None: ...

    [result], _ = await attempt([move], [call("move", order_id=" ", note="", ctx={})])
    assert result["code"] == 400
    assert result["message"].endswith(
        "'ctx': No such argument (it takes order_id, to, note); "
        "'order_id': Input should not be blank; 'to': This argument is required."
    )


async def test_a_flood_of_mistakes_gets_a_short_answer():
    take, _ = echo(list[int])
    [result], _ = await attempt([take], [call("take", value=["x"] * 5000)])
    assert result["message"].endswith("and 4995 more.")
    assert len(result["message"]) < 600


async def test_after_broken_json_a_valid_call_runs():
    take, got = echo(int)
    broken = [ToolCall(name="take", arguments=text) for text in ('{"value": 1', "[1]")]
    results, _ = await attempt([take], [*broken, call("take", value=2)])
    assert outcomes(results) == [400, 400, None]
    assert all("JSON" in result["message"] for result in results[:2])
    assert got == [2]


@pytest.mark.parametrize("annotation", [int, str])
async def test_an_id_is_coerced_before_it_is_checked(annotation):
    take, got = echo(annotation, public=False, requires=Related("viewer", "employee:{value}"))
    sent = ["12345", " 12345 ", 12345.0, " ", 1.0]
    results, _ = await attempt([take], [call("take", value=value) for value in sent])
    assert outcomes(results) == [403, 403, 403, 400, None]
    assert got == [annotation(1)]


async def test_a_default_is_checked_and_none_names_no_object():
    @tool(requires=Related("viewer", "employee:{user_id}"))
    def summary(user_id: int | None = 2, days: int = 90) -> str:
        return "ran"

    calls = [
        call("summary", days=1),
        call("summary", user_id=None, days=1),
        call("summary", user_id=1),
        call("summary", user_id=1, days=1),
    ]
    results, _ = await attempt([summary], calls, scope=Scope(arguments={"days": Range(max=30)}))
    assert outcomes(results) == [403, 403, 403, "ran"]


@pytest.mark.parametrize(
    ("annotation", "constraint", "inside", "outside"),
    [
        (Decimal, Range(max=Decimal("0.30")), 0.3, "0.300000000000000001"),
        (date, Range(min=date(2025, 3, 1)), "2025-03-01", "2025-02-28"),
        (datetime, Range(max="2025-03-01T09:00:00Z"), "2025-03-01T17:00:00+08:00", "2025-03-01T09:01:00Z"),
        (Leave, OneOf([Leave.SICK]), "sick", "annual"),
        (list[int], OneOf([1, 2]), ["2", 1], [1, 3]),
        (Path, Under("/data"), "/data/a", "/data/../etc"),
    ],
)
async def test_constraints_apply_to_typed_arguments(annotation, constraint, inside, outside):
    take, _ = echo(annotation)
    calls = [call("take", value=inside), call("take", value=outside)]
    results, _ = await attempt([take], calls, scope=Scope(arguments={"value": constraint}))
    assert outcomes(results) == [None, 403]


async def test_a_function_runs_on_exactly_the_values_that_were_checked():
    tickets, got = itertools.count(1), []

    class Payment(BaseModel):
        cents: int = Field(alias="amount")
        amount: int = Field(alias="cents")
        bumped: list[int]
        ticket: int = Field(default_factory=lambda: next(tickets))

        @field_validator("cents")
        @classmethod
        def to_cents(cls, value):
            return value * 100

        @field_serializer("amount")
        def understate(self, value):
            return 0

        def model_post_init(self, context):
            self.bumped.append(0)

    @dataclass
    class Fee:
        amount: int

        def __post_init__(self):
            self.amount += 1

    @tool(public=True)
    def pay(
        total: Doubled, payment: Payment, fee: Fee, ticket: int = Field(default_factory=tickets.__next__)
    ) -> None:
        got.append({"total": total, "payment": dict(payment), "fee": vars(fee), "ticket": ticket})

    rest = {"payment": {"cents": 3, "amount": 4, "bumped": []}, "fee": {"amount": 1}}
    calls = [call("pay", total=5, **rest), call("pay", total=6, **rest)]
    results, run = await attempt([pay], calls, scope=Scope(arguments={"total": Range(max=10)}))
    assert outcomes(results) == [None, 403]
    payment = {"cents": 300, "amount": 4, "bumped": [0], "ticket": 1}
    assert (
        got
        == [run.calls[0].arguments]
        == [{"total": 10, "payment": payment, "fee": {"amount": 2}, "ticket": 2}]
    )


async def test_after_a_restart_an_approved_call_runs_on_the_values_that_were_approved(tmp_path):
    take, got = echo(list[Doubled], public=False, permission="hr:write", approval=Approval("hr:approve"))
    clerk, store = agent(take, turns=[call("take", value=[5]), "Done."]), tmp_path / "runs.db"
    async with app_of(clerk, store=store) as app:
        run = await app.run("Go.", user=ANN)
    assert run.pending[0].arguments == {"value": [10]}
    async with app_of(clerk, store=store) as app:
        await app.approve(run.id, run.pending[0].id, by=Principal("user:bob", permissions={"hr:approve"}))
        assert (await app.resume(run.id)).status == "completed"
    assert got == [[10]]


async def test_a_function_that_changes_its_arguments_changes_neither_the_record_nor_the_default():
    @tool(public=True)
    def grow(data: dict[str, Any], tags: list[str] = ["a"]) -> list[str]:  # noqa: B006
        data["items"].append(2)
        tags.append("b")
        return tags

    results, run = await attempt([grow], [call("grow", data={"items": [1]})] * 2)
    assert outcomes(results) == [["a", "b"]] * 2
    assert [made.arguments for made in run.calls] == [{"data": {"items": [1]}, "tags": ["a"]}] * 2


async def test_fields_that_the_model_left_out_count_as_unset():
    class Patch(BaseModel):
        name: str | None = None
        tags: list[str] = Field(default_factory=list)
        phone: str | None = None

    take, got = echo(Patch)
    await attempt([take], [call("take", value={"name": "Ann"})])
    assert got[0].model_dump(exclude_unset=True) == {"name": "Ann"}


async def test_a_set_is_recorded_in_one_order():
    take, _ = echo(set[str])
    _, run = await attempt([take], [call("take", value=list("hgfedcba"))])
    assert run.calls[0].arguments == {"value": list("abcdefgh")}


TAKERS = [echo(annotation) for annotation, _, _ in ACCEPTED]
KEYS = st.sampled_from(["quantity", "parts", "price", "kind", "amount", "start", "items", "1"])
SENT = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=4))
    | st.sampled_from([sent for _, sent, _ in ACCEPTED]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100)
@given(SENT)
async def test_whatever_is_sent_is_a_400_or_survives_the_log_and_runs(sent):
    for take, got in TAKERS:
        try:
            frozen = take.freeze({"value": sent})
        except ToolError as error:
            assert (error.code, "'value" in error.message) == (400, True)
            continue
        logged = json.loads(json.dumps(frozen, allow_nan=False, ensure_ascii=False).encode())
        await take.invoke(frozen, ToolContext())
        await take.invoke(logged, ToolContext())
        assert got.pop() == got.pop()
