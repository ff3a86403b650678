"""Declarations that look harmless, and would give a model more than was meant."""

from collections.abc import Iterable
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, PositiveInt, RootModel

from counterfoil.agents import Approval, CallResult, Related, ToolError, call, tool
from counterfoil.credentials import Principal, Scope, Under
from tests.agents.support import ANN, agent, app_of, attempt, outcomes, refusal, shown

pytestmark = pytest.mark.anyio


class Not(BaseModel):
    op: Literal["not"]
    of: "Not | Maybe | int"


class Maybe(BaseModel):
    op: Literal["maybe"]
    of: "Not | Maybe | int"


class All(BaseModel):
    op: Literal["all"]
    of: "Tagged | int"


class Some(BaseModel):
    op: Literal["some"]
    of: "Tagged | int"


Tagged = Annotated[All | Some, Field(discriminator="op")]


class Credit(BaseModel, frozen=True):
    amount: int = Field(gt=0)


class Debit(BaseModel, frozen=True):
    amount: int = Field(lt=0)


def taking(annotation, **options):
    def take(value) -> str:
        return repr(value)[:30]

    take.__annotations__["value"] = annotation
    return tool(**{"permission": "hr:read"} | options)(take)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        (taking(Not), "discriminator"),
        (taking(list[Not | Maybe]), "discriminator"),
        (taking(Principal | None), "ctx.user"),
        (taking(Decimal, requires=Related("viewer", "employee:{value}")), "can't be the id"),
        (taking(int, requires=Related("viewer", "employee:{value}{value}")), "separator"),
        (taking(int, approval=Approval("hr:write", expires=timedelta.max)), "at most 36500 days"),
    ],
)
async def test_start_up_refuses(declared, words):
    assert words in await refusal(agent(declared))


async def test_an_answer_may_not_be_none():
    assert "can't be None" in await refusal(agent(output=Credit | None))


async def test_a_tagged_union_is_read_at_its_full_depth():
    value = 1
    for _ in range(31):
        value = {"op": "some", "of": value}
    results, _ = await attempt([taking(Tagged)], [call("take", value=value)])
    assert outcomes(results)[0].startswith("Some(")


@pytest.mark.parametrize("holder", [list, set])
async def test_one_class_of_a_union_never_runs_as_another(holder, caplog):
    calls = [call("take", value=[{"amount": amount}]) for amount in (5, -5)]
    results, _ = await attempt([taking(holder[Credit | Debit])], calls)
    assert "Credit(amount=5)" in outcomes(results)[0] and outcomes(results)[1] == 400
    assert "Debit and Credit have the same fields" in caplog.text


TWINS, REFUSES = "Debit and Credit have the same fields", "A value that Credit refuses"


@pytest.mark.parametrize(
    ("annotation", "sent", "cause"),
    [
        pytest.param(Credit | dict[str, int], {"amount": -5}, REFUSES, id="beside a dict"),
        pytest.param(
            dict[date | str, Credit | Debit], {"2025-01-01": {"amount": -5}}, TWINS, id="under a date or text"
        ),
        pytest.param(
            RootModel[list[Credit]] | list[Debit],
            [{"amount": -5}],
            "RootModel[list[Credit]] refuses",
            id="in a root model",
        ),
        pytest.param(
            list[Credit] | RootModel[list[Debit]], [{"amount": -5}], TWINS, id="beside a root model"
        ),
        pytest.param(RootModel[PositiveInt] | int, -5, "] refuses", id="a root model beside a number"),
        pytest.param(Iterable[Credit | Debit], [{"amount": -5}], REFUSES, id="in an iterable"),
        pytest.param(RootModel[list[Credit | Debit]], [{"amount": -5}], TWINS, id="a union in a root model"),
    ],
)
async def test_a_value_never_runs_as_a_class_that_refused_it(annotation, sent, cause, caplog):
    results, _ = await attempt([taking(annotation)], [call("take", value=sent)])
    assert outcomes(results) == [400] and cause in caplog.text and "a Literal tag" in caplog.text


class Order(BaseModel):
    deposit: Credit = {"amount": 1}  # pydantic doesn't validate a default
    due: date | int


@pytest.mark.parametrize(
    ("annotation", "sent", "received"),
    [
        pytest.param(Order, {"due": 3}, "Order(deposit=Credit(amount=1)", id="a loose default"),
        pytest.param(Credit | dict[str, int], {"amount": 5}, "Credit(amount=5)", id="beside a dict"),
        pytest.param(
            RootModel[RootModel[int]] | date, 5, "RootModel[RootModel[int]](", id="root models in each other"
        ),
        pytest.param(Iterable[Credit | Debit], [{"amount": 5}], "[Credit(amount=5)]", id="in an iterable"),
    ],
)
async def test_a_value_runs_as_a_class_that_accepts_it(annotation, sent, received):
    results, _ = await attempt([taking(annotation)], [call("take", value=sent)])
    assert outcomes(results)[0].startswith(received)


async def test_a_static_method_does_not_shed_the_permission_of_its_class():
    class Payroll:
        permission = "hr:admin"

        @staticmethod
        @tool(requires=Related("viewer", "employee:1"))
        def salary() -> int:
            return 1

    assert "lose the class's permission" in await refusal(agent(Payroll().salary))
    assert await shown(Payroll()) == {}


async def test_a_tool_can_say_that_its_outcome_is_unknown():
    @tool(public=True, idempotent=True)
    async def pay() -> None:
        raise ToolError("The bank did not answer.", code=504)

    results, run = await attempt([pay], [call(pay)])
    assert (outcomes(results), [made.tool for made in run.unknown]) == ([504], ["pay"])


async def test_a_long_answer_with_an_open_fence_is_sent_back():
    async with app_of(agent(turns=["```" + "a" * 500_000, "1"], output=int)) as app:
        assert (await app.run("Go.", user=ANN)).output == 1


async def test_a_path_of_combining_marks_is_judged_like_any_other():
    marks = "\u0301" * 100_000 + "\u0316" * 100_000
    calls = [call("take", value=f"/data/a{marks}{end}") for end in ("", "/\uff0e\uff0e")]
    results, _ = await attempt([taking(str)], calls, scope=Scope(arguments={"value": Under("/data")}))
    assert [result.get("code") for result in results] == [None, 403]


def test_parsing_a_result_keeps_the_order_of_a_union():
    result = CallResult(ok=True, value="1")
    assert [repr(result.parse(kind)) for kind in (int | float, float | int)] == ["1", "1.0"]
