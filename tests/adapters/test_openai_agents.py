"""What is particular to the OpenAI Agents SDK."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from counterfoil.agents import Approval, DefinitionError, ExternalTool
from counterfoil.credentials import Principal
from tests.adapters.frameworks import Ask, OpenAIAgents, Script
from tests.world import ANN, APPROVE, BOSS, QUERY

pytestmark = [pytest.mark.anyio, pytest.mark.long]
CHECKOUT = Path(__file__).parents[2]
SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")
server.tool(name="look")(lambda: "seen")
server.tool(name="wipe")(lambda: "wiped")
server.run()
"""


@pytest.fixture
def framework(tmp_path):
    return OpenAIAgents(tmp_path)


@pytest.fixture
def look(framework):
    def look() -> str:
        return "seen"

    return framework.tool(look)


async def test_a_tool_keeps_its_context_and_runs_after_its_guardrails_and_hooks(framework, serve):
    import agents
    from agents.tool_context import ToolContext

    order = []

    @agents.tool_input_guardrail
    def only_seven(data):
        verdict = agents.ToolGuardrailFunctionOutput
        return verdict.allow() if "7" in data.context.tool_arguments else verdict.reject_content("Not that.")

    @agents.function_tool(tool_input_guardrails=[only_seven])
    def look(ctx: ToolContext, order_id: int):
        order.append((ctx.context, ctx.tool_call_id, order_id, ctx.run_config.tracing_disabled))
        return agents.ToolOutputImage(image_url="data:image/png;base64,AAAA")

    class Hooks(agents.AgentHooks):
        async def on_tool_start(self, context, agent, tool):
            order.append("hook")

    script = Script(Ask("look", {"order_id": 8}), Ask("look", {"order_id": 7}, "call_2"))
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        async with framework.adapter.through(gate):
            await framework.run(framework.build([look], script, hooks=Hooks()), "Go.", context="db")
        assert [call.code for call in (await gate.finish()).calls] == [307, None]
    assert order == ["hook", ("db", "call_2", 7, True)]
    assert script.heard[0] == "Not that." and script.heard[1][0]["type"] == "input_image"


async def test_a_tripwire_ends_the_run_and_leaves_no_call_running(framework, look, serve):
    import agents

    trip = agents.tool_input_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.raise_exception())
    look.tool_input_guardrails = [trip]
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
            await framework.start(gate, [look], Script(Ask("look", {})))
        run = await gate.finish()
    assert run.unknown == [] and [call.code for call in run.calls] == [307]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_state_in_memory_needs_our_approval_and_no_other(framework, look, serve, streamed):
    from agents import RunConfig, Runner

    script = Script(Ask("look", {}), Ask("look", {}, "call_2"))
    agent, config = framework.build([look], script), RunConfig(tracing_disabled=True)

    async def run(input):
        if not streamed:
            return await Runner.run(agent, input, run_config=config)
        result = Runner.run_streamed(agent, input, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    async with serve(framework.declare(look, permission=QUERY, approval=Approval(APPROVE))) as app:
        async with framework.adapter.through(await app.open(user=ANN, run_id="t")):
            state = (await run("Go.")).to_state()
            state.approve(state.get_interruptions()[0], always_approve=True)
            result = await run(state)
            assert [item.call_id for item in result.interruptions] == ["call_1"]

            await app.approve("t", (await app.get("t")).pending[0].id, by=BOSS)
            state = (await run(result.to_state())).to_state()
            [second] = state.get_interruptions()
            assert second.call_id == "call_2" and script.heard == ["seen"]

            state.reject(second)
            assert (await run(state)).final_output == "Done."
        assert len((await app.get("t")).calls) == 1


async def test_unreadable_arguments_are_denied_and_interrupt_nothing(framework, look, serve):
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        assert not await framework.start(
            gate, [look], Script(Ask("look", "{oops"), Ask("look", "", "call_2"))
        )
        run = await gate.finish()
    assert len(run.denials) == 1 and [call.result for call in run.calls] == ["seen"]


async def test_one_agent_serves_two_users_at_once(framework, look, serve):
    script, both = Script(), asyncio.Barrier(2)

    async def meet():
        await both.wait()
        return Ask("look", {})

    script.turns = [meet, meet]
    agent = framework.build([look], script)

    async def run_for(user):
        gate = await app.open(user=user)
        async with framework.adapter.through(gate):
            await framework.run(agent, "Go.")
        run = await gate.finish()
        return len(run.calls), len(run.denials)

    async with serve(framework.declare(look, permission=QUERY)) as app:
        assert await asyncio.gather(run_for(ANN), run_for(Principal("user:bob"))) == [(1, 0), (0, 1)]


async def test_an_mcp_servers_tools_are_gated(framework, serve, tmp_path):
    from agents.mcp import MCPServerStdio

    script = Script([Ask("look", {}), Ask("wipe", {}, "call_2")])
    server = MCPServerStdio(
        {"command": sys.executable, "args": ["-c", SERVER]}, client_session_timeout_seconds=60
    )
    async with serve(ExternalTool("look", {"type": "object"}, permission=QUERY)) as app, server:
        gate = await app.open(user=ANN)
        await framework.start(gate, [], script, mcp_servers=[server])
        run = await gate.finish()
    assert script.shown[0] == ["look"] and "seen" in str(script.heard) and "wiped" not in str(script.heard)
    assert ([call.tool for call in run.calls], [call.tool for call in run.denials]) == (["look"], ["wipe"])


async def test_a_handoff_stays_behind_the_gate(framework, look, serve):
    from agents import Agent, handoff

    clerk = framework.build([look], Script(Ask("look", {}, "call_2")), name="clerk")
    ungated = Agent("clerk", model=clerk.model, tools=[look])
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        for target in (ungated, handoff(ungated)):
            with pytest.raises(DefinitionError, match="would leave the gate"):
                await framework.start(gate, [], Script(Ask("transfer_to_clerk", {})), handoffs=[target])
        await framework.start(gate, [], Script(Ask("transfer_to_clerk", {})), handoffs=[clerk])
        run = await gate.finish()
    assert [call.tool for call in run.calls] == ["look"] and run.denials == []


async def test_tools_that_the_gate_cannot_follow_are_refused(framework, look, serve):
    import agents

    class Order(BaseModel):
        id: int

    refused = {
        "output schema": agents.function_tool(lambda: "", name_override="x", output_type=Order),
        "would not run through the gate": agents.WebSearchTool(),
        "can't follow the agent": agents.Agent("clerk").as_tool("clerk", "Ask."),
        "no namespaces": agents.tool_namespace(name="shop", description="Shop.", tools=[look])[0],
        "asks for the SDK's approval": agents.function_tool(
            lambda: "", name_override="x", needs_approval=True
        ),
    }
    async with serve() as app:
        gate = await app.open(user=ANN)
        for why, tool in refused.items():
            with pytest.raises(DefinitionError, match=why):
                await framework.start(gate, [tool], Script())


async def test_a_run_without_a_gate_is_refused(framework, look):
    with pytest.raises(DefinitionError, match="has no gate"):
        await framework.run(framework.build([look], Script()), "Go.")


def python(program, cwd):
    return subprocess.run([sys.executable, "-c", program], cwd=cwd, capture_output=True, text=True)


def test_our_folder_gives_way_to_the_sdk():
    done = python("from agents import Runner; import counterfoil.agents; print(Runner.__module__)", CHECKOUT)
    assert done.stdout == "agents.run\n", done.stderr


def test_without_the_sdk_our_folder_is_not_mistaken_for_it():
    program = "import counterfoil.agents, sys; sys.path[:] = ['']; import agents"
    assert "`agents` is a folder of Counterfoil's checkout" in python(program, CHECKOUT).stderr


def test_another_module_that_hides_the_sdk_is_named(tmp_path):
    (tmp_path / "agents.py").touch()
    done = python("import counterfoil.orchestrator.adapters.openai_agents", tmp_path)
    assert "agents.py'> hides the OpenAI Agents SDK" in done.stderr
