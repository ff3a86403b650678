"""What is particular to LangGraph."""

from typing import Annotated

import pytest

from counterfoil.agents import Approval, DefinitionError
from tests.adapters.frameworks import Ask, CreateAgent, HandBuiltGraph, Script
from tests.world import ANN, APPROVE, BOSS, QUERY

pytestmark = [pytest.mark.anyio, pytest.mark.long]
GO = {"messages": [("user", "Go.")]}


@pytest.fixture(params=[CreateAgent, HandBuiltGraph])
def framework(request, tmp_path):
    return request.param(tmp_path)


def look() -> str:
    """Look."""
    return "seen"


async def test_a_tool_keeps_its_injected_arguments_and_its_command(framework, serve):
    from langchain.tools import InjectedState, ToolRuntime
    from langchain_core.messages import ToolMessage
    from langgraph.types import Command

    def note(text: str, runtime: ToolRuntime, messages: Annotated[list, InjectedState("messages")]):
        """Note it."""
        answer = ToolMessage(f"{messages[0].text} {text}", tool_call_id=runtime.tool_call_id, artifact=[1])
        return Command(update={"messages": [answer, ("user", "More.")]})

    script = Script(Ask("note", {"text": "Now."}), Ask("note", {"text": "x", "messages": []}, "call_2"))
    async with serve(framework.declare(note, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        await framework.start(gate, [note], script)
        run = await gate.finish()
    assert list(script.schemas[0]["note"]["properties"]) == ["text"]
    answer, more = framework.result["messages"][2:4]
    assert (answer.content, answer.artifact, more.content) == ("Go. Now.", [1], "More.")
    assert [call.result for call in run.calls] == ["Go. Now."] and len(run.denials) == 1


async def test_a_tools_own_interrupt_works_and_is_judged_again(framework, serve):
    from langgraph.types import interrupt

    def ask() -> str:
        """Ask."""
        return f"{interrupt('Which?')} {interrupt('And?')}"

    script = Script(Ask("ask", {}))
    async with serve(framework.declare(ask, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        assert await framework.start(gate, [ask], script)
        assert await framework.resume(gate, [ask], script, "this")
        assert not await framework.resume(gate, [ask], script, "that")
        assert [call.code for call in (await gate.finish()).calls] == [307, 307, None]
    assert script.heard == ["this that"]


async def test_the_interrupt_names_what_to_approve_and_needs_no_answer(framework, serve):
    script = Script(Ask("look", {}))
    async with serve(framework.declare(look, permission=QUERY, approval=Approval(APPROVE))) as app:
        gate = await app.open(user=ANN)
        await framework.start(gate, [look], script)
        asked = framework.result["__interrupt__"][0].value
        assert await framework.invoke(gate, [look], script, None)
        await app.approve(asked["run_id"], *asked["pending"], by=BOSS)
        assert not await framework.invoke(gate, [look], script, None)
    assert script.heard == ["seen"]


async def test_an_id_reused_within_a_run_is_a_new_call(tmp_path, serve):
    framework = HandBuiltGraph(tmp_path)
    async with serve(framework.declare(look, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        graph = framework.build([look], Script(Ask("look", {}), Ask("look", {})))  # with no checkpointer
        await graph.ainvoke(GO, {"configurable": {"gate": gate}})
        assert len((await gate.finish()).calls) == 2


async def test_a_providers_tool_is_refused(tmp_path, serve):
    async with serve() as app:
        with pytest.raises(DefinitionError, match="'web_search' would not run through the gate"):
            await CreateAgent(tmp_path).start(await app.open(user=ANN), [{"type": "web_search"}], Script())


async def test_a_run_without_a_gate_is_refused(framework):
    with pytest.raises(DefinitionError, match="has no gate"):
        await framework.build([look], Script()).ainvoke(GO)


def test_a_sync_run_is_refused(tmp_path):
    from langchain_core.messages import AIMessage
    from langgraph.graph import MessagesState, StateGraph

    framework = CreateAgent(tmp_path)
    node = framework.adapter.GatedToolNode([look])
    tools_alone = StateGraph(MessagesState).add_node(node).set_entry_point("tools").compile()
    asked = {"messages": [AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])]}
    for graph in (framework.build([look], Script()), tools_alone):
        with pytest.raises(DefinitionError, match="ainvoke"):
            graph.invoke(asked)
