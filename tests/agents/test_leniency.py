"""Arguments as models really write them. The forms of single values are in test_arguments.py."""

import json
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator

from counterfoil.agents import ToolCall, call, delegate, tool
from counterfoil.agents.calls import to_text
from counterfoil.credentials import OneOf, Range, Scope
from counterfoil.orchestrator import Limits
from tests.agents.support import ANN, agent, app_of, attempt, outcomes

pytestmark = pytest.mark.anyio


@tool(public=True)
def book(seats: int = 1, note: str = None, meal: str | None = "fish", tags: list[str] = ()) -> None: ...  # noqa: RUF013


DEFAULTS = {"seats": 1, "note": None, "meal": "fish", "tags": []}


def raw(text):
    return ToolCall(name="book", arguments=text)


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        ("null", {}),
        (json.dumps('{"seats": 2}'), {"seats": 2}),
        ('{"seats": null, "note": null, "tags": null}', {}),
        ('{"meal": null}', {"meal": None}),
        ('{"note": "one\ntwo\tthree"}', {"note": "one\ntwo\tthree"}),
        ('{"note": 3.10, "tags": [1.5, 7.0, 12e3]}', {"note": "3.10", "tags": ["1.5", "7", "12e3"]}),
    ],
)
async def test_what_has_one_reading_is_read(text, changed):
    _, run = await attempt([book], [raw(text)])
    assert run.calls[0].arguments == DEFAULTS | changed


async def test_nothing_is_completed_or_repaired_by_guessing():
    texts = ['{"note": "one\ntw', '{"seats": 1', '{"seats": 1}{"seats": 2}', '"two"', '{"note": NaN}']
    results, run = await attempt([book], map(raw, texts))
    assert (outcomes(results), run.calls) == ([400] * len(texts), [])


async def test_the_gate_judges_the_value_as_it_was_read():
    calls = [
        call(book, seats=seats, tags=tags)
        for seats, tags in [(None, '["a"]'), (2, '["a", "b"]'), (2, '["a"]')]
    ]
    scope = Scope(arguments={"seats": Range(min=2), "tags": OneOf(["a"])})
    results, run = await attempt([book], calls, scope=scope)
    assert outcomes(results) == [403, 403, None]
    assert [(one.arguments["seats"], one.arguments["tags"]) for one in run.denials] == [
        (1, ["a"]),
        (2, ["a", "b"]),
    ]


async def test_a_validator_that_reads_other_forms_gets_them_as_they_were_sent():
    class Address(BaseModel):
        zip: Annotated[str, BeforeValidator(lambda code: f"{code:05d}")]

    @tool(public=True)
    def ship(to: Address, floor: Annotated[int, BeforeValidator(lambda floor: floor or 0)] = 1) -> None: ...

    _, run = await attempt([ship], [call(ship, to={"zip": 501}, floor=None)])
    assert run.calls[0].arguments == {"to": {"zip": "00501"}, "floor": 0}


async def test_sending_a_list_as_text_does_not_escape_the_limit_on_nesting():
    @tool(public=True)
    def take(rows: list) -> None: ...

    calls = [call(take, rows="[" * depth + "]" * depth) for depth in (3, 4, 700, 100_000)]
    results, _ = await attempt([take], calls, limits=Limits(max_nesting=4))
    assert outcomes(results) == [None, 400, 400, 400]


async def test_a_delegation_is_forgiven_a_list_sent_as_text():
    sent = json.loads(delegate("clerk", "Book.").arguments) | {"tools": '["book"]', "totals": '{"seats": 2}'}
    turns = [ToolCall(name="delegate", arguments=json.dumps(sent)), "Done."]
    async with app_of(agent(name="boss", turns=turns, delegates=[agent(book)])) as app:
        run = await app.run("Go.", user=ANN)
    assert (list(run.grants[1].tools), run.grants[1].totals) == (["book"], {"seats": 2})


def test_bytes_that_are_not_text_are_named():
    class Upload(BaseModel):
        files: list[bytes]

    assert to_text(Upload(files=[b"a"])) == '{"files":["a"]}'
    with pytest.raises(ValueError, match=r"Upload can't be sent as JSON. 'files.1': Bytes should be UTF-8"):
        to_text(Upload(files=[b"a", b"\xff"]))
