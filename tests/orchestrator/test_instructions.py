from contextlib import asynccontextmanager, suppress

import pytest

from counterfoil.agents import delegate
from counterfoil.orchestrator import CounterfoilError
from tests.world import ANN, scripted

pytestmark = pytest.mark.anyio


async def test_an_instructions_function_that_names_deps_gets_them_while_they_are_open(serve):
    steps = []

    @asynccontextmanager
    async def deps(ctx):
        steps.append("open")
        yield f"{ctx.user.id} in {ctx.context['city']}"
        steps.append("close")

    def in_a_thread(user, context, deps):
        steps.append("use")
        return f"Serve {deps}."

    async def on_the_loop(user, context, *, deps):
        steps.append("use")
        return f"Help {deps}."

    helper = scripted("helper", ["Done."], instructions=on_the_loop)
    plain = scripted("plain", ["Done."], instructions=lambda user, context, deps="its own": f"Keep {deps}.")
    turns = [delegate("helper", "Go."), delegate("plain", "Go."), "Done."]
    clerk = scripted("clerk", turns, instructions=in_a_thread, delegates=[helper, plain])
    async with serve(clerk, deps=deps) as app:
        run = await app.run("Go.", user=ANN, context={"city": "Oslo"})
        assert [agent.model.requests[0].instructions for agent in (clerk, helper, plain)] == [
            "Serve user:ann in Oslo.",
            "Help user:ann in Oslo.",
            "Keep its own.",
        ]
        assert steps == ["open", "use", "close"] * 2
        assert (await app.replay(run.id, against_code=True)).identical


async def test_no_run_starts_without_its_instructions_when_deps_swallow_their_failure(serve):
    @asynccontextmanager
    async def deps(ctx):
        with suppress(KeyError):
            yield {}

    clerk = scripted("clerk", ["Done."], instructions=lambda user, context, deps: deps["tone"])
    async with serve(clerk, deps=deps) as app:
        with pytest.raises(CounterfoilError, match="instructions of clerk failed"):
            await app.run("Go.", user=ANN)
        assert await app.runs() == []
