"""Results past the limit are refused before they are validated, and large legal ones leave the loop free."""

import itertools
import json
import math
import threading
from types import SimpleNamespace
from typing import Annotated

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, RootModel

from counterfoil.agents import tool
from counterfoil.agents.results import ResultLimits, TooLarge
from counterfoil.credentials import OneOf, Range
from counterfoil.credentials.constraints import admits

pytestmark = pytest.mark.anyio

LIMITS = ResultLimits(max_bytes=1_000, max_nesting=8)


class Row(BaseModel):
    name: str


class Page(BaseModel):
    rows: list[Row] = Field(alias="Rows")


class Unread:
    """Validating it would raise another error than TooLarge."""

    @property
    def name(self):
        raise AssertionError("it was read")


def returning(declared):
    return tool(public=True, name="get", returns=declared)(lambda: None)


MANY = [Unread()] * 100


@pytest.mark.parametrize(
    ("declared", "make"),
    [
        (list[Row], lambda: MANY),
        (list[Row], lambda: itertools.repeat(Unread())),
        (list[list[Row]], lambda: [[Unread()] * 10] * 10),
        (dict[str, Row], lambda: dict(enumerate(MANY))),
        (Page, lambda: {"Rows": MANY}),
        (Page | None, lambda: SimpleNamespace(rows=MANY)),
        (RootModel[list[Row]], lambda: RootModel[list[Row]].model_construct(MANY)),
        (Annotated[list[Row], AfterValidator(list)], lambda: MANY * 10),
        (list[int], lambda: range(10**12)),
        (list[str], lambda: ["x" * 10**8] * 300),
    ],
)
async def test_a_result_past_the_limit_is_refused_without_being_read(declared, make):
    with pytest.raises(TooLarge, match="more than 1000 bytes"):
        returning(declared).project(make(), LIMITS)
    with pytest.raises(TooLarge, match="more than 1000 bytes"):
        await returning(declared).project_on_loop(make(), LIMITS)


@pytest.mark.parametrize(
    ("declared", "value", "wanted"),
    [
        (Row, {"name": "a", "history": MANY * 100, "text": "x" * 10_000}, {"name": "a"}),
        (Annotated[str, AfterValidator(lambda text: text[:1])], "x" * 100_000, "x"),
        (Annotated[list[Row], AfterValidator(lambda rows: rows[:1])], [{"name": "a"}] * 500, [{"name": "a"}]),
        (set[int], [1] * 1_000, [1]),
    ],
    ids=["undeclared", "cut text", "cut list", "set"],
)
def test_a_large_value_whose_declared_part_is_small_passes(declared, value, wanted):
    assert returning(declared).project(value, LIMITS) == wanted


class Tree(BaseModel):
    a: int = 0
    below: list["Tree | Row | None"] = []


TREES = st.recursive(
    st.none() | st.fixed_dictionaries({"name": st.text(max_size=2)}),
    lambda inner: st.fixed_dictionaries({"below": st.lists(inner, max_size=4)}),
    max_leaves=12,
)


@settings(max_examples=50)
@given(st.lists(TREES, max_size=5))
def test_the_limit_on_bytes_is_exact(value):
    get = returning(list[Tree | Row | None])
    whole = get.project(value)
    size = len(json.dumps(whole, ensure_ascii=False).encode())
    assert get.project(value, ResultLimits(size)) == whole
    with pytest.raises(TooLarge):
        get.project(value, ResultLimits(size - 1))


def test_a_result_that_is_nested_too_deeply_names_that_limit():
    value = {}
    for _ in range(4):
        value = {"below": [value]}
    with pytest.raises(TooLarge, match="more than 8 deep") as caught:
        returning(Tree).project(value, LIMITS)
    assert caught.value.limit == "max_nesting"


@pytest.mark.parametrize(("count", "on_loop"), [(10, True), (5_000, False)])
async def test_only_a_large_result_is_validated_off_the_event_loop(count, on_loop):
    threads = []

    def note(rows):
        threads.append(threading.current_thread())
        return rows

    rows = [{"name": "a"}] * count
    assert await returning(Annotated[list[Row], AfterValidator(note)]).project_on_loop(rows) == rows
    assert [thread is threading.current_thread() for thread in threads] == [on_loop]


LONG = [{"name": str(number), "secret": "s"} for number in range(6_001)]


async def test_a_long_list_keeps_its_rows_in_order_and_without_undeclared_fields():
    assert await returning(list[Row]).project_on_loop(LONG) == [{"name": row["name"]} for row in LONG]


async def test_a_bad_row_far_down_a_long_list_is_located():
    with pytest.raises(TypeError, match=r"Counting from row 6000: '1\.name'"):
        await returning(list[Row]).project_on_loop([*LONG, {"name": None}])


async def test_the_count_of_bad_rows_in_a_long_list_says_which_rows_it_covers():
    with pytest.raises(TypeError, match=r"Only rows 0 to 499 were checked\..*and 495 more"):
        await returning(list[Row]).project_on_loop([{"name": None}] * 6_000)


async def test_a_long_list_that_changes_meanwhile_is_given_as_it_was_returned():
    class RemovedWhenRead:
        @property
        def name(self):
            rows.remove(self)
            return "first"

    rows = [RemovedWhenRead(), *LONG]
    result = await returning(list[Row]).project_on_loop(rows)
    assert [row["name"] for row in result] == ["first", *(row["name"] for row in LONG)]


async def test_the_rest_of_a_long_list_is_not_read_once_its_text_is_past_the_limit():
    rows = [{"name": "x" * 1_000}] * 6_000 + [Unread()]
    with pytest.raises(TooLarge):
        await returning(list[Row]).project_on_loop(rows, ResultLimits(1_000_000))


async def test_what_is_declared_of_a_whole_list_holds_for_a_long_one():
    with pytest.raises(TypeError, match="at most 6000 items"):
        await returning(Annotated[list[Row], Field(max_length=6_000)]).project_on_loop(LONG)


ITEMS = st.sampled_from(
    [0, 1, 1.0, True, 2.5, 3, 3.0, 9, 1e23, 10**23, 10**400, math.nan, None, "1", "2.5", [1]]
)


@settings(max_examples=300)
@given(
    st.sampled_from([Range(min=1, max=3), Range(min=0), Range(max=10**23), OneOf([1, 3]), OneOf([1, None])]),
    st.sampled_from(["integer", "number", "decimal", "string", "other"]),
    st.lists(ITEMS, min_size=1, max_size=4),
)
@example(Range(min=1, max=3), "integer", [1.0, 2.5, 3.0])
@example(Range(min=1, max=3), "number", [1.0, math.nan, 3.0])
@example(OneOf([1, 3]), "other", [1, True])
def test_a_list_is_admitted_exactly_when_each_item_is(constraint, kind, items):
    assert admits(constraint, items, kind) == all(admits(constraint, [item], kind) for item in items)
