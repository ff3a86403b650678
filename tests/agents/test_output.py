from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel

from counterfoil.agents import delegate
from tests.agents.support import ANN, agent, app_of, outcomes, results_in

pytestmark = pytest.mark.anyio


class Bill(BaseModel):
    amount: Decimal
    due: date


GOOD = '{"amount": 42.5, "due": "2025-03-01", "aside": "dropped"}'


async def run(entry):
    async with app_of(entry) as app:
        finished = await app.run("Go.", user=ANN)
        assert (await app.replay(finished.id)).identical
        return finished


@pytest.mark.parametrize("text", [GOOD, f"```json\n{GOOD}\n```\n", f"```{GOOD}```"])
async def test_the_caller_gets_a_validated_object(text):
    clerk = agent(turns=[text], output=Bill)
    assert (await run(clerk)).output == Bill(amount=Decimal("42.5"), due=date(2025, 3, 1))
    assert clerk.model.requests[0].output_schema["required"] == ["amount", "due"]


async def test_a_parent_gets_the_validated_data():
    boss = agent(
        name="boss", turns=[delegate("clerk", "Bill?"), "Done."], delegates=[agent(turns=[GOOD], output=Bill)]
    )
    await run(boss)
    assert outcomes(results_in(boss.model.requests[-1])) == [{"amount": "42.5", "due": "2025-03-01"}]


async def test_a_bad_answer_goes_back_to_the_model_with_what_to_fix():
    clerk = agent(turns=["It is 42.50.", '{"amount": 42.5}', GOOD], output=Bill)
    assert (await run(clerk)).output.due == date(2025, 3, 1)
    first, second = (message.content for message in clerk.model.requests[-1].messages if message.correction)
    assert "not JSON" in first
    assert "'due': Field required" in second


@pytest.mark.parametrize("text", ["no", "[" * 100_000, "[" * 600 + "]" * 600], ids=["prose", "open", "deep"])
async def test_a_model_that_never_gets_it_right_fails_the_run(text):
    clerk = agent(turns=lambda request: text, output=Bill)
    assert (await run(clerk)).status == "failed"
    assert len(clerk.model.requests) == 3


async def test_an_answer_is_validated_once():
    class Price(BaseModel):
        cents: Annotated[int, AfterValidator(lambda value: value * 100)]

    assert (await run(agent(turns=['{"cents": 2}'], output=Price))).output.cents == 200


class Flight(BaseModel):
    price: int


class NoFlight(BaseModel):
    reason: str = ""


class Trip(BaseModel):
    legs: list[Flight | NoFlight]


@pytest.mark.parametrize("bad", ['{"price": "cheap"}', '{"price": "cheap", "reason": "x"}', '{"cost": 90}'])
async def test_a_bad_answer_does_not_pass_as_the_class_that_requires_nothing(bad):
    clerk = agent(turns=[bad, '{"price": 90}'], output=Flight | NoFlight)
    assert (await run(clerk)).output == Flight(price=90)
    assert "Flight.price" in clerk.model.requests[-1].messages[-1].content
    clerk = agent(turns=[f'{{"legs": [{{}}, {bad}]}}', '{"legs": [{"price": 90}]}'], output=Trip)
    assert (await run(clerk)).output == Trip(legs=[Flight(price=90)])


@pytest.mark.parametrize("text", ["{}", '{"reason": "", "aside": 1}', '{"price": null, "reason": ""}'])
async def test_the_class_that_requires_nothing_can_still_be_meant(text):
    assert (await run(agent(turns=[text], output=Flight | NoFlight))).output == NoFlight()


async def test_a_tag_settles_the_class_whatever_else_is_dropped():
    class Found(Flight):
        kind: Literal["found"]

    class Missing(BaseModel):
        kind: Literal["missing"]

    clerk = agent(turns=['{"kind": "missing", "price": 0}'], output=Found | Missing)
    assert (await run(clerk)).output == Missing(kind="missing")


async def test_an_answer_is_forgiven_what_arguments_are():
    clerk = agent(turns=['{"legs": "[{\\"reason\\": \\"a\nb\\"}, {\\"reason\\": null}]"}'], output=Trip)
    assert (await run(clerk)).output == Trip(legs=[NoFlight(reason="a\nb"), NoFlight()])
