"""Input past a limit is refused with the limit's name; odd input below it is kept."""

import asyncio
import json
import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from counterfoil.agents import Related, ToolCall, call, delegate, tool
from counterfoil.orchestrator import BadRequest, CounterfoilError, Limits, NotFound, Orchestrator
from counterfoil.store import Store
from tests.world import ANN, reasons, results, scripted

pytestmark = pytest.mark.anyio


@tool(public=True)
async def repeat(text: str = "a", times: int = 1, extra: list | None = None) -> str:
    return text * times


async def test_turns_per_agent(serve):
    async with serve(
        scripted("clerk", lambda _: call(repeat), tools=[repeat]), limits=Limits(max_turns=3)
    ) as app:
        run = await app.run("hello")
    assert (run.status, len(run.calls)) == ("failed", 3)
    assert "Limits.max_turns" in run.error


async def test_calls_per_turn(serve):
    clerk = scripted("clerk", [[call(repeat)] * 3, [call(repeat)] * 2, "done"], tools=[repeat])
    async with serve(clerk, limits=Limits(max_calls_per_turn=2)) as app:
        run = await app.run("hello")
    assert (reasons(run), len(run.calls)) == (["limit"] * 3, 2)
    assert results(clerk)[0]["message"] == "a reply may hold at most 2 calls"


async def test_agents_per_run(serve):
    boss = scripted("boss", [[delegate("clerk", "go")] * 3, "done"], delegates=[scripted("clerk", ["done"])])
    async with serve(boss, limits=Limits(max_agents=3)) as app:
        run = await app.run("hello")
    assert (len(run.grants), reasons(run)) == (3, ["limit"])


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (f'{{"text": "{"é" * 500_000}"}}', "at most 1000000 bytes"),
        (f'{{"extra": {"[" * 32}{"]" * 32}}}', "at most 32 deep"),
        (f'{{"extra": {"[" * 100_000}{"]" * 100_000}}}', "at most 32 deep"),
        (f'{{"times": {"9" * 5000}}}', "not valid JSON"),
        ("[1]", "one JSON object"),
    ],
    ids=["size", "nesting", "deep nesting", "huge number", "not an object"],
)
async def test_size_and_nesting_of_arguments(serve, arguments, says):
    at_the_limit = ToolCall(name="repeat", arguments=f'{{"extra": {"[" * 31}{"]" * 31}}}')
    clerk = scripted(
        "clerk", [[ToolCall(name="repeat", arguments=arguments), at_the_limit], "done"], tools=[repeat]
    )
    async with serve(clerk) as app:
        await app.run("hello")
    refused, accepted = results(clerk)
    assert (refused["code"], accepted["status"]) == (400, "SUCCESS")
    assert says in refused["message"]


async def test_size_of_results(serve):
    clerk = scripted("clerk", [[call(repeat, times=98), call(repeat, times=99)], "done"], tools=[repeat])
    async with serve(clerk, limits=Limits(max_result_bytes=100)) as app:
        await app.run("hello")
    assert [result.get("message") for result in results(clerk)] == [
        None,
        "The call ran, but its result could not be returned: it takes more than 100 bytes.",
    ]


async def test_objects_per_call(serve):
    @tool(requires=Related("viewer", "order:{a}/{b}"))
    async def read(a: list[int], b: list[int]) -> None: ...

    many = list(range(20_000))
    async with serve(scripted("clerk", [call(read, a=many, b=many), "done"], tools=[read])) as app:
        assert reasons(await app.run("hello", user=ANN)) == ["limit"]


async def test_time_per_tool_and_per_model(serve):
    @tool(public=True)
    async def hang() -> None:
        await asyncio.Event().wait()

    clerk = scripted("clerk", [call(hang), lambda _: asyncio.Event().wait()], tools=[hang])
    async with serve(
        clerk, limits=Limits(tool_seconds=0.001, model_seconds=0.001, max_model_attempts=1)
    ) as app:
        run = await app.run("hello")
    assert (results(clerk)[0]["code"], "Limits.model_seconds" in run.error) == (504, True)


@pytest.mark.parametrize(
    ("wish", "says"),
    [
        ({"prompt": "é" * 2_000_001}, "max_prompt_bytes"),
        ({"prompt": None}, "text or a pydantic model"),
        ({"user": "user:ann"}, "Principal"),
        ({"run_id": "../x"}, "run id"),
        ({"user": ANN, "session": ""}, "session"),
        ({"context": {"db": object()}}, "deps="),
        ({"context": float("nan")}, "JSON"),
        ({"scope": {"tools": []}}, "Scope"),
        ({"agent": "nobody"}, "clerk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_names_its_fix_and_is_not_logged(serve, wish, says):
    async with serve(scripted("clerk", ["done"])) as app:
        with pytest.raises((BadRequest, NotFound), match=says):
            await app.run(**{"prompt": "hello", **wish})
        assert await app.runs() == []


async def test_any_text_can_be_logged_and_reads_back_as_the_model_saw_it(serve):
    odd = "\x00 \ud800 水表 \U0001f4a7"
    clerk = scripted("clerk", [[odd, ToolCall(name=odd, arguments=odd)], odd], tools=[repeat])
    async with serve(clerk) as app:
        run = await app.run(odd, user=ANN, session=odd, context={odd: odd})
        assert await app.get(run.id) == run
    assert run.output == clerk.model.requests[-1].messages[0].content == "\x00 \\ud800 水表 \U0001f4a7"


async def test_an_orchestrator_has_to_be_opened():
    with pytest.raises(CounterfoilError, match="async with"):
        await Orchestrator(scripted("clerk", [])).run("hello")


async def test_parallel_results_that_together_pass_the_size_of_a_commit_are_all_kept(serve, db):
    sizes = []

    class Measured(Store):
        async def append(self, *appends):
            sizes.append(sum(len(entry.body) for entry in appends[0].entries))
            await super().append(*appends)

    clerk = scripted("clerk", [[call(repeat, times=999_000)] * 25, "done"], tools=[repeat])
    async with serve(clerk, store=Measured(db)) as app:
        run = await app.run("hello")
    assert [len(made.result) for made in run.calls] == [999_000] * 25
    assert max(sizes) < 18_000_000


async def test_what_if_counts_the_nesting_of_a_list_sent_as_text_as_the_run_did(serve):
    clerk = scripted("clerk", [call(repeat, extra="[[[[1]]]]"), "done"], tools=[repeat])
    async with serve(clerk, limits=Limits(max_nesting=3)) as app:
        run = await app.run("hello")
        assert "at most 3 deep" in results(clerk)[0]["message"]
        assert (await app.what_if(run.id)).flips == []


async def test_tuples_count_towards_the_nesting_of_a_context(serve):
    async with serve(scripted("clerk", ["done"]), limits=Limits(max_nesting=2)) as app:
        with pytest.raises(BadRequest, match="max_nesting"):
            await app.run("hello", context=(((1,),),))


async def test_a_large_typed_answer_is_read_off_the_event_loop(serve):
    threads = []
    Text = Annotated[str, AfterValidator(lambda text: threads.append(threading.current_thread()) or text)]

    class Answer(BaseModel):
        text: Text

    async with serve(scripted("clerk", [json.dumps({"text": "x" * 20_000})], output=Answer)) as app:
        assert len((await app.run("hello")).output.text) == 20_000
    assert threads and threading.current_thread() not in threads
