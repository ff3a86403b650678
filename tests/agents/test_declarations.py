import dataclasses
from contextlib import asynccontextmanager
from typing import Annotated, Any

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from counterfoil.agents import Agent, Approval, DefinitionError, Related, ToolContext, call, tool
from counterfoil.agents.tools import ToolSource
from counterfoil.credentials import OneOf, Range, Scope, Under
from tests.agents.support import ANN, agent, app_of, attempt, outcomes, refusal, shown

pytestmark = pytest.mark.anyio

VIEWER = Related("viewer", "employee:{user_id}")


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "row"
    id: Mapped[int] = mapped_column(primary_key=True)


class DataclassRow(MappedAsDataclass, Base):
    __tablename__ = "dataclass_row"
    id: Mapped[int] = mapped_column(primary_key=True)


class Loose(BaseModel):
    name: str
    extras: dict[str, Any]


class Empty(BaseModel):
    pass


class Query(BaseModel):
    user_id: int


def pay(user_id: int, amount: float = 0, query: Query | None = None) -> str:
    return "paid"


@tool(permission="hr:read")
def summary(user_id: int) -> str:
    return f"employee {user_id}"


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"permission": ""}, "blank"),
        ({"permission": "  "}, "blank"),
        ({"permission": "hr:read "}, "Remove the white space"),
        ({}, "public=True"),
        ({"requires": []}, "public=True"),
        ({"public": "no"}, "True or False"),
        ({"public": True, "permission": "hr:read"}, "both public and restricted"),
        ({"public": True, "requires": VIEWER}, "both public and restricted"),
        ({"requires": Related("viewer", "employee:{userid}")}, "user_id, amount"),
        ({"requires": Related("viewer", "{user_id}:7")}, "only in the id"),
        ({"requires": Related("viewer", "employee:*")}, "type:id"),
        ({"requires": Related("viewer", "employee:{query}")}, "text, an integer"),
        ({"requires": Related("viewer", "employee:{amount}")}, "text, an integer"),
        ({"requires": Related("", "employee:1")}, "relation"),
        ({"requires": Related("owner", "employee:{user_id}")}, "owner"),
        ({"requires": "viewer"}, "Related(...)"),
        ({"public": True, "timeout": 0}, "positive"),
        ({"public": True, "approval": "hr:approve"}, "Approval("),
        ({"public": True, "approval": Approval(" ")}, "blank"),
        ({"public": True, "approval": Approval("a", expires=-1)}, "positive"),
        ({"public": True, "approval": Approval("a", unless={"sum": Range(max=1)})}, "'sum'"),
        ({"public": True, "approval": Approval("a", unless={"amount": Under("/x")})}, "doesn't fit"),
        ({"public": True, "approval": Approval("a", unless={"amount": 100})}, "a Range"),
        ({"public": True, "approval": Approval("a", requires=Related("viewer", "employee:{x}"))}, "'x'"),
        ({"public": True, "returns": dict}, "no declared fields"),
        ({"public": True, "returns": dict[str, str]}, "no declared fields"),
        ({"public": True, "returns": list}, "no declared fields"),
        ({"public": True, "returns": Any}, "no declared fields"),
        ({"public": True, "returns": Empty}, "no declared fields"),
        ({"public": True, "returns": list[Loose] | None}, "'extras' has no declared fields"),
        ({"public": True, "returns": Row}, "table class"),
        ({"public": True, "returns": list[DataclassRow]}, "table class"),
    ],
)
async def test_start_up_refuses_a_tool_by_name_and_says_what_to_fix(options, hint):
    message = await refusal(agent(tool(**options)(pay)))
    assert "pay" in message
    assert hint in message


def no_result(x: int): ...
def no_type(x) -> None: ...
def variadic(**x: int) -> None: ...
def unknown_type(x: "Missing") -> None: ...  # noqa: F821
def secret(x: list[SecretStr]) -> None: ...
def bad_default(x: int = "many") -> None: ...
def generator(x: int) -> list[int]:
    yield x


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (no_result, "-> None"),
        (no_type, "Annotate it"),
        (variadic, "by name"),
        (unknown_type, "module level"),
        (secret, "ctx.deps"),
        (bad_default, "default of 'x'"),
        (generator, "Return a list"),
    ],
)
async def test_start_up_refuses_a_signature_that_a_model_cannot_call(function, hint):
    message = await refusal(agent(tool(public=True)(function)))
    assert function.__name__ in message
    assert hint in message


@pytest.mark.parametrize("name", ["", "a b", "查询", "a" * 65, "a.b", "a\n", "delegate"])
async def test_a_name_that_providers_or_delegation_cannot_take_is_refused(name):
    assert repr(name) in await refusal(agent(tool(public=True, name=name)(pay)))


async def test_two_tools_cannot_share_a_name_but_two_agents_can_share_a_tool():
    twin = tool(public=True, name="summary")(pay)
    assert "name=" in await refusal(agent(summary, delegates=[agent(twin, name="other")]))
    assert set(await shown(summary, summary)) == {"summary"}
    async with app_of(agent(summary, delegates=[agent(summary, name="other")])) as app:
        assert (await app.run("Go.", user=ANN)).output == "Done."


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"tools": [pay]}, "@tool"),
        ({"model": "gpt-4o"}, "openai:NAME"),
        ({"model": generator}, "Workflow"),
        ({"permission": ""}, "blank"),
        ({"requires": VIEWER}, "fixed object"),
        ({"delegates": ["nobody"]}, "'nobody'"),
        ({"instructions": None}, "instructions="),
        ({"max_history": -1}, "zero or more"),
        ({"output": Row}, "no JSON form"),
        ({"scope": {"depth": 1}}, "Scope("),
        ({"scope": Scope(tools=["sumary"])}, "'sumary'"),
        ({"scope": Scope(arguments={"userid": OneOf([1])})}, "'userid'"),
        ({"scope": Scope(arguments={"other.user_id": OneOf([1])})}, "'other.user_id'"),
        ({"scope": Scope(arguments={"user_id": Under("/a")})}, "doesn't fit"),
        ({"scope": Scope(totals={"amount": 5})}, "'amount'"),
    ],
)
async def test_start_up_refuses_an_agent_by_name_and_says_what_to_fix(options, hint):
    message = await refusal(Agent("clerk", **{"model": "openai:any", "tools": [summary], **options}))
    assert "clerk" in message
    assert hint in message


async def test_agents_are_told_apart_by_name():
    assert "Two different agents" in await refusal(agent(), agent())
    assert "'clrk'" in await refusal(agent(), models={"clrk": "openai:any"})


async def test_a_host_scope_with_a_misspelt_name_is_refused():
    async with app_of(agent(summary)) as app:
        with pytest.raises(ValueError, match="'userid'"):
            await app.run("Go.", user=ANN, scope=Scope(arguments={"userid": OneOf([1])}))


async def test_an_app_with_a_hosted_model_starts_without_a_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    hosted = agent(name="hosted", model="openai:any")
    async with app_of(agent(delegates=[hosted])) as app:
        assert (await app.run("Go.", user=ANN)).output == "Done."


def test_an_agent_does_not_change_after_it_is_made():
    tools = [summary]
    clerk = Agent("clerk", model="openai:any", tools=tools)
    tools.clear()
    assert clerk.tools == (summary,)
    with pytest.raises(dataclasses.FrozenInstanceError):
        clerk.permission = None
    with pytest.raises(DefinitionError, match="takes a list"):
        Agent("clerk", model="openai:any", tools=summary)


async def test_a_guard_covers_every_tool_with_its_argument_even_a_public_one():
    opened = tool(public=True, name="opened")(summary.__wrapped__)
    calls = [call(name, user_id=number) for name in ("summary", "opened") for number in (1, 2)]
    results, _ = await attempt([summary, opened], calls, guards={"user_id": VIEWER})
    assert outcomes(results) == ["employee 1", 403, "employee 1", 403]
    assert opened.public  # another orchestrator, without the guard, gets the tool as it was written


async def test_a_guard_that_would_check_nothing_is_refused():
    misspelt = {"userid": Related("viewer", "employee:{userid}")}
    assert "guards nothing" in await refusal(agent(summary), guards=misspelt)
    crossed = {"user_id": misspelt["userid"]}
    assert "another argument" in await refusal(agent(summary), guards=crossed)
    nested = await refusal(agent(tool(public=True)(pay)), guards={"user_id": VIEWER})
    assert "'pay' has a field of that name inside an argument" in nested


@pytest.mark.parametrize(
    "docstring",
    [
        "Find one.\n\nOr none.\n\nArgs:\n    user_id: Whose\n        record.\n\nReturns:\n    Text.",
        "Find one.\n\nOr none.\n\n:param user_id: Whose record.\n:returns: Text.",
        "Find one.\n\nOr none.\n\nParameters\n----------\nuser_id : int\n    Whose record.",
    ],
)
async def test_the_model_is_shown_the_docstring_and_a_compact_schema(docstring):
    class Page(BaseModel):
        title: str

    def find(
        user_id: int,
        ctx: ToolContext,
        page: Page,
        limit: Annotated[int, Field(gt=0, description="At most this many.")] = 10,
    ) -> str: ...

    find.__doc__ = docstring
    definition = (await shown(tool(public=True)(find)))["find"]
    assert definition.description.startswith("Find one.\n\nOr none.")
    assert "Whose" not in definition.description
    assert ("Text." in definition.description) == ("Text." in docstring)
    assert definition.parameters == {
        "type": "object",
        "properties": {
            "user_id": {"type": "integer", "description": "Whose record."},
            "page": {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]},
            "limit": {
                "type": "integer",
                "exclusiveMinimum": 0,
                "default": 10,
                "description": "At most this many.",
            },
        },
        "required": ["user_id", "page"],
        "additionalProperties": False,
    }


async def test_returns_stands_in_for_an_annotation_that_only_a_type_checker_can_read():
    @tool(public=True, returns=Query)
    def find(user_id: "int") -> "HostRow":  # noqa: F821
        return {"user_id": user_id}

    results, _ = await attempt([find], [call("find", user_id="3")])
    assert outcomes(results) == [{"user_id": 3}]


class Server(ToolSource):
    def __init__(self, *tools):
        self.tools, self.history = tools, []

    @asynccontextmanager
    async def connect(self):
        self.history.append("opened")
        async with anyio.create_task_group():
            yield self.tools
        self.history.append("closed")


async def test_a_source_shared_by_two_agents_is_connected_once():
    server = Server(summary)
    clerk = agent(server, turns=[call("summary", user_id=1), "Done."], delegates=[agent(server, name="b")])
    async with app_of(clerk) as app:
        run = await app.run("Go.", user=ANN)
        assert server.history == ["opened"]
    assert [made.tool for made in run.calls] == ["summary"]
    assert server.history == ["opened", "closed"]


async def test_a_refused_start_up_closes_the_sources():
    server = Server(tool(pay))
    assert "who may use it" in await refusal(agent(server))
    assert server.history == ["opened", "closed"]
