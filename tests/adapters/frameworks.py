"""The same scripted conversation on each real framework. They are slow to import, so that is done on use.

`start` and `resume` build the agent anew and keep nothing in memory, as after a restart. Both say whether the
framework was interrupted. `resume` always gives the framework's own approval.
"""

from importlib import import_module
from typing import NamedTuple


class Ask(NamedTuple):
    name: str
    arguments: dict | str
    id: str = "call_1"


class Script:
    """A turn is an `Ask`, a list of them, or an async function that gives one. Then the model is done."""

    def __init__(self, *turns):
        self.turns, self.schemas, self.heard = list(turns), [], []

    @property
    def shown(self):
        return [sorted(schemas) for schemas in self.schemas]

    async def next(self, schemas, heard):
        self.schemas.append(schemas)
        self.heard = heard
        turn = self.turns.pop(0) if self.turns else []
        turn = await turn() if callable(turn) else turn
        return turn if isinstance(turn, list) else [turn]


class Framework:
    def __init__(self, folder):
        self.folder = folder
        self.adapter = import_module(f"counterfoil.orchestrator.adapters.{self.module}")

    def declare(self, tool, **access):
        return self.adapter.declare(tool, **access)


class CreateAgent(Framework):
    module = "langgraph"

    def tool(self, function):
        from langchain_core.tools import tool

        return tool(function)

    def model(self, script):
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.runnables import RunnableLambda
        from langchain_core.utils.function_calling import convert_to_openai_tool

        class Model(GenericFakeChatModel):
            def bind_tools(self, tools, **options):
                functions = [convert_to_openai_tool(tool)["function"] for tool in tools]

                async def answer(messages):
                    heard = [message.content for message in messages if message.type == "tool"]
                    asks = await script.next({each["name"]: each["parameters"] for each in functions}, heard)
                    calls = [{"name": ask.name, "args": ask.arguments, "id": ask.id} for ask in asks]
                    fake = GenericFakeChatModel(messages=iter([AIMessage("Done.", tool_calls=calls)]))
                    return await fake.ainvoke(messages)

                return RunnableLambda(answer)

            def bind(self, **options):
                return self.bind_tools([])

        return Model(messages=iter([]))

    def build(self, tools, script, **options):
        from langchain.agents import create_agent

        return create_agent(self.model(script), tools, middleware=[self.adapter.GateMiddleware()], **options)

    async def start(self, gate, tools, script):
        return await self.invoke(gate, tools, script, {"messages": [("user", "Go.")]})

    async def resume(self, gate, tools, script, answer=True):
        from langgraph.types import Command

        answers = {interrupt.id: answer for interrupt in self.result["__interrupt__"]}
        return await self.invoke(gate, tools, script, Command(resume=answers))

    async def invoke(self, gate, tools, script, input):
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(str(self.folder / "graph.db")) as saver:
            graph = self.build(tools, script, checkpointer=saver)
            self.result = await graph.ainvoke(input, {"configurable": {"thread_id": "1", "gate": gate}})
        return "__interrupt__" in self.result


class HandBuiltGraph(CreateAgent):
    def build(self, tools, script, **options):
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import tools_condition

        async def think(state):
            model = self.model(script).bind_tools(await self.adapter.visible_tools(tools))
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node(think).add_node(self.adapter.GatedToolNode(tools))
        graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge(
            "tools", "think"
        )
        return graph.compile(**options)


class PydanticAI(Framework):
    module = "pydantic_ai"

    def tool(self, function):
        return function

    def build(self, tools, script, **options):
        from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        async def answer(messages, info):
            parts = [part for message in messages for part in message.parts]
            heard = [
                part.model_response_str(wrap_if_error=False)
                for part in parts
                if part.part_kind == "tool-return"
            ]
            asks = await script.next(
                {tool.name: tool.parameters_json_schema for tool in info.function_tools}, heard
            )
            return ModelResponse([ToolCallPart(*ask) for ask in asks] or [TextPart("Done.")])

        return Agent(FunctionModel(answer), tools=tools, output_type=[str, DeferredToolRequests], **options)

    async def start(self, gate, tools, script, **options):
        agent = self.build(tools, script, **options)
        self.result = await agent.run("Go.", capabilities=[self.adapter.Gated(gate)])
        return self.result.output != "Done."

    async def resume(self, gate, tools, script, answer=True):
        from pydantic_ai import DeferredToolResults, ModelMessagesTypeAdapter

        answers = {call.tool_call_id: answer for call in self.result.output.approvals}
        self.result = await self.build(tools, script).run(
            message_history=ModelMessagesTypeAdapter.validate_json(self.result.all_messages_json()),
            deferred_tool_results=DeferredToolResults(approvals=answers),
            capabilities=[self.adapter.Gated(gate)],
        )
        return self.result.output != "Done."


class OpenAIAgents(Framework):
    module = "openai_agents"

    def tool(self, function):
        from agents import function_tool

        return function_tool(function)

    def build(self, tools, script, name="desk", **options):
        from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

        async def answer(request):
            heard = [item["output"] for item in request.input if item.get("type") == "function_call_output"]
            asks = await script.next({tool.name: tool.params_json_schema for tool in request.tools}, heard)
            calls = [function_call(ask.name, ask.arguments, call_id=ask.id) for ask in asks]
            return calls or [assistant_message("Done.")]

        model = ScriptedModel([ModelStep(responder=answer)] * 9)
        return self.adapter.GatedAgent(name, model=model, tools=tools, **options)

    async def start(self, gate, tools, script, **options):
        async with self.adapter.through(gate):
            return await self.run(self.build(tools, script, **options), "Go.")

    async def resume(self, gate, tools, script):
        from agents import RunState

        agent = self.build(tools, script)
        async with self.adapter.through(gate):
            state = await RunState.from_string(agent, self.result.to_state().to_string())
            for interruption in state.get_interruptions():
                state.approve(interruption)
            return await self.run(agent, state)

    async def run(self, agent, input, **options):
        from agents import RunConfig, Runner

        config = RunConfig(tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
        self.result = await Runner.run(agent, input, run_config=config, **options)
        return bool(self.result.interruptions)
