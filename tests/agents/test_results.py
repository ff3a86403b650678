from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pytest
import sqlmodel
from pydantic import (
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    SerializeAsAny,
    computed_field,
    field_serializer,
)
from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, registry, relationship
from typing_extensions import TypedDict

from counterfoil.agents import NotConnected, ToolError, call, tool
from tests.agents.support import agent, attempt, outcomes, refusal

pytestmark = pytest.mark.anyio

PHONE = "555-0100"


class Person(BaseModel):
    name: str


class Team(BaseModel):
    members: list[Person]


class Contact(Person):
    phone: str = PHONE


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str


class AnyTeam(BaseModel):
    members: list[SerializeAsAny[Person]]


class Tree(BaseModel):
    name: str
    below: list["Tree"] = []


class PersonDict(TypedDict):
    name: str


@dataclass
class Plain:
    name: str


@dataclass
class PlainContact(Plain):
    phone: str = PHONE


async def returning(*cases, **options):
    """One call for each (declared type, returned value)."""

    def make(index, declared, value):
        async def get():
            return value

        return tool(public=True, name=f"t{index}", returns=declared)(get)

    tools = [make(index, *case) for index, case in enumerate(cases)]
    return await attempt(tools, [call(made) for made in tools], **options)


async def test_a_field_that_was_not_declared_never_leaves_at_any_nesting():
    ann, more = {"name": "Ann"}, {"name": "Ann", "phone": PHONE}
    cases = [
        (Person, more, ann),
        (Person, Contact(name="Ann"), ann),
        (Person, PlainContact("Ann"), ann),
        (Person | None, SimpleNamespace(**more), ann),
        (Strict, more, ann),
        (Open, more, ann),
        (Open, Open(**more), ann),
        (Plain, PlainContact("Ann"), ann),
        (PersonDict, more, ann),
        (list[Person], (Contact(name="Ann"), more), [ann, ann]),
        (Team | Person, Contact(name="Ann"), ann),
        (Team, {"members": [more], "phone": PHONE}, {"members": [ann]}),
        (Team, Team(members=[Contact(name="Ann")]), {"members": [ann]}),
        (AnyTeam, AnyTeam(members=[Contact(name="Ann")]), {"members": [ann]}),
        (dict[str, Person], {"boss": more}, {"boss": ann}),
        (
            Tree,
            {**ann, "below": [{**ann, "below": [more]}]},
            {**ann, "below": [{**ann, "below": [{**ann, "below": []}]}]},
        ),
    ]
    results, run = await returning(*[case[:2] for case in cases])
    assert outcomes(results) == [case[2] for case in cases]
    assert PHONE not in repr(run.events)


async def test_only_the_declared_columns_of_related_rows_leave():
    class Base(DeclarativeBase):
        pass

    class PersonRow(Base):
        __tablename__ = "person"
        name: Mapped[str] = mapped_column(primary_key=True)
        phone: Mapped[str]
        team_id: Mapped[int] = mapped_column(ForeignKey("team.id"))

    class TeamRow(Base):
        __tablename__ = "team"
        id: Mapped[int] = mapped_column(primary_key=True)
        members: Mapped[list[PersonRow]] = relationship()

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(row := TeamRow(members=[PersonRow(name="Ann", phone=PHONE)]))
        session.commit()
        results, _ = await returning((Team, row))
    engine.dispose()
    assert outcomes(results) == [{"members": [{"name": "Ann"}]}]


async def test_a_sqlmodel_row_gives_its_base_fields_after_a_commit_and_is_no_declaration_itself():
    class Base(sqlmodel.SQLModel, registry=registry()):
        pass

    class Public(Base):
        name: str = sqlmodel.Field(primary_key=True)

    class Staff(Public, table=True):
        phone: str

    class Desk(BaseModel):
        @computed_field
        def boss(self) -> Public:
            return boss

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        row, boss = Staff(name="Ann", phone=PHONE), Staff(name="Bob", phone=PHONE)
        crowd = [Staff(name=f"Clerk {number}", phone=PHONE) for number in range(3)] * 400
        session.add_all([row, boss, *crowd])
        session.commit()
        results, _ = await returning((list[Public], [row]), (Desk, {}), (list[Public], crowd))
    engine.dispose()
    assert outcomes(results)[:2] == [[{"name": "Ann"}], {"boss": {"name": "Bob"}}]
    assert outcomes(results)[2] == [{"name": f"Clerk {number}"} for number in range(3)] * 400
    assert "Staff is a table class" in await refusal(
        agent(tool(public=True, name="t", returns=Staff)(lambda: row))
    )


async def test_the_declaration_may_mask_compute_and_exclude():
    class Masked(BaseModel):
        phone: str = Field(validation_alias="PHONE_NO")
        born: date = Field(exclude=True)

        @field_serializer("phone")
        def mask(self, phone) -> str:
            return "***" + phone[-2:]

        @computed_field
        def born_in(self) -> int:
            return self.born.year

    results, _ = await returning((Masked, {"PHONE_NO": PHONE, "born": date(1990, 5, 4)}))
    assert outcomes(results) == [{"phone": "***00", "born_in": 1990}]


async def test_scalars_and_none_are_results_and_all_can_be_logged():
    cases = [
        (Person, None, None),
        (None, None, None),
        (list[Decimal], [Decimal("1.10")], ["1.10"]),
        (dict[date, int], {date(2025, 3, 1): 480}, {"2025-03-01": 480}),
        (list[float], [1.5, float("nan"), float("-inf")], [1.5, None, None]),
        (Person, {"name": "A\ud800"}, {"name": "A?"}),
    ]
    results, _ = await returning(*[case[:2] for case in cases])
    assert results == [{"status": "SUCCESS", "result": case[2]} for case in cases]


async def test_a_result_that_does_not_fit_is_a_500_and_is_quoted_nowhere(caplog):
    results, run = await returning(
        (Person, {"phone": PHONE}),
        (str, {"phone": PHONE}),
        (Person, Person.model_construct(name={"phone": PHONE})),
    )
    assert outcomes(results) == [500] * 3
    assert "'name': Field required" in caplog.text
    assert PHONE not in repr(results) + repr(run.events) + caplog.text


async def test_open_keys_allow_a_dict_of_plain_values_and_nothing_more():
    class Hotel(BaseModel):
        prices: dict[str, list[float]]
        guests: dict[str, Person | int]

    hotel = {"prices": {"May": [90.0]}, "guests": {"a": {"name": "Ann", "phone": PHONE}}, "phone": PHONE}
    ratings = tool(public=True, name="ratings", returns=dict[str, float], open_keys=True)(lambda: {"Ritz": 4})
    details = tool(public=True, name="details", returns=Hotel, open_keys=True)(lambda: hotel)
    results, _ = await attempt([ratings, details], [call(ratings), call(details)])
    assert outcomes(results) == [{"Ritz": 4}, {"prices": {"May": [90]}, "guests": {"a": {"name": "Ann"}}}]
    assert ratings.spec().open_keys

    closed = tool(public=True, name="t", returns=Hotel)(lambda: hotel)
    assert "open_keys=True" in await refusal(agent(closed))
    anything = tool(public=True, name="t", returns=dict[str, Any], open_keys=True)(lambda: hotel)
    assert "no declared fields" in await refusal(agent(anything))


class Scan(BaseModel):
    image: bytes


@pytest.mark.parametrize("declared", [bytes, Sequence[bytes], list[Scan] | None])
async def test_a_result_that_is_declared_as_bytes_is_refused_at_start_up(declared):
    assert "holds bytes" in await refusal(agent(tool(public=True, name="t", returns=declared)(lambda: b"")))


async def test_bytes_that_the_declaration_encodes_may_leave():
    class Encoded(Scan, ser_json_bytes="base64"):
        pass

    class Hex(Scan):
        @field_serializer("image")
        def as_hex(self, image):
            return image.hex()

    results, _ = await returning(
        (Encoded, {"image": b"\xff"}), (Hex, {"image": b"\xff"}), (Base64Bytes, b"/w==")
    )
    assert outcomes(results) == [{"image": "_w=="}, {"image": "ff"}, "/w=="]


async def test_the_model_hears_that_a_call_ran_when_its_result_has_no_json_form():
    results, _ = await returning(
        (str, b"\xff"), (Person, Person.model_construct(name=object())), (int, 10**5000)
    )
    assert outcomes(results) == [500] * 3
    assert all("The call ran" in result["message"] for result in results)


async def test_the_model_reads_a_tool_error_and_the_operator_reads_any_other(caplog):
    errors = [ToolError("No such order.", code=404), ToolError("Too early."), OSError("postgres://hr:pw@db")]

    @tool(public=True)
    def fail(which: int) -> None:
        raise errors[which]

    results, _ = await attempt([fail], [call("fail", which=which) for which in range(3)])
    assert results[:2] == [
        {"status": "ERROR", "code": 404, "message": "No such order."},
        {"status": "ERROR", "code": 400, "message": "Too early."},
    ]
    assert results[2]["code"] == 500
    assert "postgres" not in repr(results)
    assert "postgres://hr:pw@db" in caplog.text


async def test_a_tool_whose_service_is_absent_is_listed_and_answers_501():
    @tool(permission="hr:read", connected=False)
    async def declared() -> str:
        return "ran"

    @tool(permission="hr:read")
    def found_out() -> str:
        raise NotConnected

    class Attendance:
        permission = "hr:read"

        @tool
        def attendance(self) -> str:
            return "ran"

    calls = [call("declared"), call("found_out"), call("attendance")]
    results, _ = await attempt([declared, found_out, Attendance], calls)
    assert outcomes(results) == [501] * 3
    assert all("not connected" in result["message"] for result in results)
