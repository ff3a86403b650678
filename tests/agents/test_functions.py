import functools
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from pydantic import BaseModel

from counterfoil.agents import DefinitionError, Related, ToolContext, call, current_tenant, current_user, tool
from counterfoil.credentials import Principal
from tests.agents.support import ANN, agent, app_of, attempt, outcomes, refusal, results_in, shown

pytestmark = pytest.mark.anyio


def shouting(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs).upper()

    return wrapper


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def made_async(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs) + "!"

    return wrapper


def greet(name: str) -> str:
    """Say hello."""
    return f"hi {name}"


async def greet_async(name: str) -> str:
    """Say hello."""
    return f"hi {name}"


class Leave:
    permission = "hr:read"

    def __init__(self, days):
        self.days = days

    @tool(read_only=True)
    def balance(self, user_id: int) -> int:
        return self.days[user_id]

    @tool(requires=Related("viewer", "employee:{user_id}"))
    async def minutes(self, user_id: int) -> int:
        return self.days[user_id] * 480

    @shouting
    @tool
    def policy(self) -> str:
        return f"{len(self.days)} people"

    def helper(self) -> str:
        return "not a tool"


@pytest.mark.parametrize(
    ("wrapper", "function", "wanted"),
    [
        (shouting, greet, "HI ANN"),
        (passing, greet_async, "hi Ann"),
        (made_async, greet, "hi Ann!"),
        (functools.cache, greet, "hi Ann"),
    ],
)
async def test_a_wrapped_tool_has_the_inner_schema_and_runs_through_its_wrappers(wrapper, function, wanted):
    tools = [
        tool(public=True, name="inside")(wrapper(function)),
        wrapper(tool(public=True, name="outside")(function)),
    ]
    results, _ = await attempt(tools, [call("inside", name="Ann"), call("outside", name="Ann")])
    assert outcomes(results) == [wanted] * 2
    definitions = (await shown(*tools)).values()
    assert [(one.description, one.parameters["required"]) for one in definitions] == [
        ("Say hello.", ["name"])
    ] * 2


async def test_a_coroutine_that_nothing_announced_is_an_error_and_not_a_result(caplog):
    @tool(public=True)
    def hidden(name: str) -> str:
        return greet_async(name)

    results, _ = await attempt([hidden], [call("hidden", name="Ann")])
    assert outcomes(results) == [500]
    assert "Make it an async def" in caplog.text


async def test_a_class_groups_its_methods_under_one_permission():
    calls = [
        call("balance", user_id=2),
        call("minutes", user_id=1),
        call("minutes", user_id=2),
        call("policy"),
    ]
    group = Leave({1: 2, 2: 5})
    results, _ = await attempt([group], [*calls, call("helper")])
    assert outcomes(results) == [5, 960, 403, "2 PEOPLE", 400]
    results, _ = await attempt([group], calls, user=Principal("user:ann"))
    assert outcomes(results) == [400] * 4


async def test_single_methods_of_a_group_keep_its_permission_and_its_instance():
    group = Leave({1: 2})
    tools, calls = [group.balance, group.policy], [call("balance", user_id=1), call("policy")]
    assert outcomes((await attempt(tools, calls))[0]) == [2, "1 PEOPLE"]
    assert outcomes((await attempt(tools, calls, user=Principal("user:ann")))[0]) == [400, 400]
    assert outcomes((await attempt([*tools, group], calls))[0]) == [2, "1 PEOPLE"]


@pytest.mark.parametrize("options", [{"permission": "hr:write"}, {"public": True}])
async def test_a_class_that_mixes_permissions_is_refused(options):
    class Mixed(Leave):
        @tool(**options)
        def cancel(self) -> None: ...

    class Unlabelled:
        @tool(permission="hr:read")
        def read(self) -> None: ...

        cancel = vars(Mixed)["cancel"]

    for group in (Mixed({}), Unlabelled()):
        message = await refusal(agent(group))
        assert f"{type(group).__name__} mixes permissions" in message
        assert "'cancel'" in message


async def test_a_permission_set_on_the_instance_covers_static_methods_too():
    class Desk:
        def __init__(self):
            self.permission = "hr:read"

        @staticmethod
        @tool(requires=Related("viewer", "employee:1"))
        def above() -> str:
            return "above"

        @tool
        @staticmethod
        async def below() -> str:
            return "below"

    calls = [call("above"), call("below")]
    assert outcomes((await attempt([Desk()], calls))[0]) == ["above", "below"]
    assert outcomes((await attempt([Desk()], calls, user=Principal("user:ann")))[0]) == [400, 400]


async def test_stacked_declarations_are_refused():
    stacked = tool(permission="hr:read")(tool(requires=Related("viewer", "employee:{name}"))(greet))
    assert "@tool twice" in await refusal(agent(stacked))


async def test_two_instances_of_a_group_are_different_tools():
    assert "one instance" in await refusal(agent(Leave({}), Leave({})))


async def test_a_tool_is_still_its_function_in_a_unit_test():
    @tool(permission="hr:read")
    async def whoami(ctx: ToolContext) -> str:
        return f"{ctx.user.id} {ctx.token('billing')}"

    assert await whoami(ToolContext(user=ANN, mint=str.upper)) == "user:ann BILLING"
    assert Leave({1: 2}).balance(1) == 2
    with pytest.raises(RuntimeError, match="mint="):
        await whoami(ToolContext(user=ANN))


def test_a_permission_given_by_position_is_refused():
    with pytest.raises(DefinitionError, match="by keyword"):
        tool("hr:read")


async def test_deep_code_sees_its_own_user_in_threads_and_tasks_and_none_afterwards():
    def deep():
        return f"{current_user().id} {current_tenant()}"

    @tool(public=True)
    def in_thread() -> str:
        assert threading.current_thread() is not threading.main_thread()
        return deep()

    @tool(public=True)
    async def on_loop() -> str:
        await anyio.lowlevel.checkpoint()
        return deep()

    def answer(request):
        return "|".join(outcomes(results_in(request)))

    async def ask(number):
        user = Principal(f"user:{number}", tenant=f"t{number % 2}")
        answers[number] = (await app.run("Go.", user=user)).output

    answers = {}
    async with app_of(agent(in_thread, on_loop, turns=[[call("in_thread"), call("on_loop")], answer])) as app:
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(ask, number)
        assert (current_user(), current_tenant()) == (None, None)
        assert await anyio.to_thread.run_sync(current_user) is None
    assert answers == {n: f"user:{n} t{n % 2}|user:{n} t{n % 2}" for n in range(20)}


async def test_deps_stay_open_until_the_result_is_projected():
    class Lazy:
        open = False

        @property
        def name(self):
            return "Ann" if self.open else "closed"

    class Person(BaseModel):
        name: str

    @asynccontextmanager
    async def deps(ctx):
        row.open = True
        yield row
        row.open = False

    @tool(public=True, returns=Person)
    def get(ctx: ToolContext):
        return ctx.deps

    row = Lazy()
    results, _ = await attempt([get], [call("get")], deps=deps)
    assert outcomes(results) == [{"name": "Ann"}]
    assert not row.open


@pytest.mark.parametrize("wrapper", [passing, made_async])
async def test_instructions_can_depend_on_the_user(wrapper):
    clerk = agent(instructions=wrapper(lambda user, context: f"You serve {user.id} in {context['city']}"))
    async with app_of(clerk) as app:
        await app.run("My balance?", user=ANN, context={"city": "Oslo"})
    assert clerk.model.requests[0].instructions.startswith("You serve user:ann in Oslo")
