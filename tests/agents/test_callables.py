"""Functions as people already have them: partials, objects, docstrings and the standard library's types."""

import functools
import subprocess
import sys
import threading
import typing
from dataclasses import dataclass
from functools import partial, update_wrapper

import anyio
import pytest

from counterfoil.agents import Related, call, tool
from tests.agents.support import ANN, agent, app_of, attempt, outcomes, refusal, shown

pytestmark = pytest.mark.anyio

T = typing.TypeVar("T")
public = tool(public=True, name="search")


def search(tenant: str, query: "str") -> str:
    """Find it."""
    return f"{query} in {tenant}"


async def search_async(tenant, query: str) -> str:
    """Find it."""
    return f"{query} in {tenant}"


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Searcher:
    """Find it."""

    def __call__(self, query: "str") -> str:
        return f"{query} in ours"


class AsyncSearcher:
    """Holds a connection."""

    async def __call__(self, tenant: str, query: str) -> str:
        """Find it."""
        return f"{query} in {tenant}"


class Index:
    @public
    def search(self, tenant: str, query: str) -> str:
        """Find it."""
        return f"{query} in {tenant}"


declared = public(search)
SEARCHES = {
    "updated partial": public(update_wrapper(partial(search, tenant="ours"), search)),
    "plain partial": tool(public=True)(partial(search, tenant="ours")),
    "by position": public(update_wrapper(partial(search, "ours"), search)),
    "async": public(partial(search_async, "ours")),
    "between decorators": public(passing(update_wrapper(partial(passing(search), tenant="ours"), search))),
    "above @tool": partial(declared, tenant="ours"),
    "updated above @tool": update_wrapper(partial(declared, tenant="ours"), declared),
    "above a method": partial(Index().search, "ours"),
    "object": public(Searcher()),
    "async object": public(partial(AsyncSearcher(), tenant="ours")),
}


@pytest.mark.parametrize("made", SEARCHES.values(), ids=SEARCHES)
async def test_what_the_host_has_bound_is_neither_shown_nor_chosen(made):
    definition = (await shown(made))["search"]
    assert (definition.description, list(definition.parameters["properties"])) == ("Find it.", ["query"])
    results, _ = await attempt(
        [made], [call("search", query="a"), call("search", query="a", tenant="theirs")]
    )
    assert outcomes(results) == ["a in ours", 400]


async def test_an_object_is_named_after_its_class_and_shows_none_of_its_fields():
    @dataclass
    class Lookup:
        api_key: str = "hunter2"

        def __call__(self, query: str) -> str: ...

    assert (await shown(tool(public=True)(Lookup())))["Lookup"].description == ""


async def test_a_requirement_can_not_name_a_bound_argument():
    bound = tool(requires=Related("viewer", "employee:{tenant}"))(partial(search, tenant="1"))
    assert "'tenant', which it doesn't have" in await refusal(agent(bound))


GOOGLE = "Returns:\n    Rows.\n\nNote:\n    It is slow.\n\nExample:\n    >>> search('a')"
NUMPY = "Returns\n-------\nstr\n    Rows.\n\nNotes\n-----\nIt is slow."
SPHINX = ":returns: Rows.\n\n.. note:: It is slow."


@pytest.mark.parametrize(
    ("arguments", "rest"),
    [
        ("Args:\n    query: What\n        to find.\n\n", GOOGLE),
        ("Parameters\n----------\nquery : str\n    What to find.\n\n", NUMPY),
        (":param query: What\n    to find.\n:type query: str\n", SPHINX),
    ],
)
async def test_every_section_but_that_of_the_arguments_reaches_the_description(arguments, rest):
    def find(query: str) -> str: ...

    find.__doc__ = f"Find it.\n\nWarning: it costs money.\n\n{arguments}{rest}"
    definition = (await shown(tool(public=True)(find)))["find"]
    assert definition.description == f"Find it.\n\nWarning: it costs money.\n\n{rest}"
    assert definition.parameters["properties"]["query"]["description"] == "What to find."


class Node(typing.TypedDict):
    size: int
    below: "typing.NotRequired[list[Node]]"


class Page(typing.TypedDict, typing.Generic[T], total=False):
    items: list[T]


class Owner(typing.TypedDict):
    name: str


@dataclass
class Folder:
    owner: Owner


async def test_the_standard_librarys_typed_dict_works_at_any_nesting():
    @tool(public=True)
    def list_nodes(root: Node, folder: Folder) -> Page[Node]:
        return {"items": [root | {"owner": folder.owner}], "cursor": "secret"}

    folder = {"owner": {"name": "Ann"}}
    roots = [{"size": "1", "below": [{"size": 2}]}, {"below": []}]
    results, _ = await attempt([list_nodes], [call(list_nodes, root=root, folder=folder) for root in roots])
    assert outcomes(results) == [{"items": [{"size": 1, "below": [{"size": 2}]}]}, 400]


async def test_instructions_that_block_leave_the_event_loop_free():
    started, released = threading.Event(), threading.Event()

    def instructions(user, context):
        started.set()
        return "Released." if released.wait(5) else "The loop was blocked."

    async def release():
        await anyio.to_thread.run_sync(started.wait)
        released.set()

    clerk = agent(instructions=instructions)
    async with app_of(clerk) as app, anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        await app.run("Go.", user=ANN)
    assert clerk.model.requests[0].instructions == "Released."


HANGING = """
import asyncio, threading
from counterfoil.agents import Agent

agent = Agent("a", model="openai:x", instructions=lambda user, context: threading.Event().wait())
try:
    asyncio.run(asyncio.wait_for(agent.instruct(None, {}), 0.1))
except TimeoutError:
    print("abandoned")
"""


@pytest.mark.long
def test_instructions_that_hang_are_abandoned_and_the_process_exits():
    assert subprocess.check_output([sys.executable, "-c", HANGING], timeout=60, text=True) == "abandoned\n"
