"""What is particular to Pydantic AI."""

import pytest
from pydantic import BaseModel

from counterfoil.agents import Approval, DefinitionError, ExternalTool
from tests.adapters.frameworks import Ask, PydanticAI, Script
from tests.world import ANN, APPROVE, BOSS, QUERY

pytestmark = [pytest.mark.anyio, pytest.mark.long]


@pytest.fixture
def framework(tmp_path):
    return PydanticAI(tmp_path)


def look() -> str:
    return "seen"


async def test_a_tool_keeps_its_context_its_retries_and_its_files(framework, serve):
    from pydantic_ai import BinaryContent, ModelRetry, RunContext, ToolReturn

    image = BinaryContent(b"\x89PNG\xff", media_type="image/png")

    class Page(BaseModel):
        number: int

    def scan(ctx: RunContext[str], page: Page):
        if not ctx.retry:
            raise ModelRetry("Once more.")
        return ToolReturn(image, metadata=(ctx.deps, page.number))

    script = Script(Ask("scan", {"number": 3}), Ask("scan", {"number": 3}))
    async with serve(framework.declare(scan, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        agent = framework.build([scan], script)
        result = await agent.run("Go.", deps="db", capabilities=[framework.adapter.Gated(gate)])
        assert [call.code for call in (await gate.finish()).calls] == [400, None]
    returned = result.all_messages()[-2].parts[0]
    assert (returned.content.data, returned.metadata) == (image.data, ("db", 3))


async def test_resuming_after_the_gates_wait_does_not_answer_the_tools_own_question(framework, serve):
    from pydantic_ai import ApprovalRequired, RunContext

    def pay(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"question": "Sure?"})
        return "paid"

    script = Script(Ask("pay", {}))
    async with serve(framework.declare(pay, permission=QUERY, approval=Approval(APPROVE))) as app:
        gate = await app.open(user=ANN)

        async def approve_and_resume():
            asked = framework.result.output.metadata["call_1"]
            await app.approve(asked["run_id"], *asked["pending"], by=BOSS)
            return await framework.resume(gate, [pay], script)

        await framework.start(gate, [pay], script)
        assert await approve_and_resume()
        assert framework.result.output.metadata["call_1"] == {"question": "Sure?"}
        assert await framework.resume(gate, [pay], script), "to run again, it needs a new approval"
        assert not await approve_and_resume()
    assert script.heard == ["paid"]


async def test_edited_arguments_inherit_no_approval(framework, serve):
    from pydantic_ai import ToolApproved

    def pay(amount: int) -> str:
        return "paid"

    script = Script(Ask("pay", {"amount": 5}))
    async with serve(framework.declare(pay, permission=QUERY, approval=Approval(APPROVE))) as app:
        gate = await app.open(user=ANN, run_id="t")
        await framework.start(gate, [pay], script)
        await app.approve("t", (await app.get("t")).pending[0].id, by=BOSS)
        assert await framework.resume(gate, [pay], script, ToolApproved(override_args={"amount": 500}))
        run = await app.get("t")
    assert run.calls == [] and [call.arguments for call in run.pending] == [{"amount": 500}]


async def test_tools_of_toolsets_and_of_other_capabilities_are_gated(framework, serve):
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.toolsets import CombinedToolset, FunctionToolset

    class AddsATool(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, FunctionToolset([look]).prefixed("added")])

    script = Script([Ask("shop_look", {}), Ask("added_look", {}, "call_2")])
    async with serve(ExternalTool("shop_look", {"type": "object"}, permission=QUERY)) as app:
        toolsets = [FunctionToolset([look]).prefixed("shop")]
        await framework.start(
            await app.open(user=ANN), [], script, toolsets=toolsets, capabilities=[AddsATool()]
        )
    assert script.shown[0] == ["shop_look"] and script.heard.count("seen") == 1


async def test_tools_that_run_elsewhere_are_refused(framework, serve):
    from pydantic_ai import ToolDefinition, WebSearchTool
    from pydantic_ai.capabilities import NativeTool
    from pydantic_ai.toolsets import ExternalToolset

    click = ToolDefinition(name="click")
    async with serve(framework.declare(click, permission=QUERY)) as app:
        gate = await app.open(user=ANN)
        for options in (
            {"capabilities": [NativeTool(WebSearchTool())]},
            {"toolsets": [ExternalToolset([click])]},
        ):
            with pytest.raises(DefinitionError, match="would not run through the gate"):
                await framework.start(gate, [], Script(), **options)


async def test_an_output_tool_is_no_attempt_at_a_hidden_one(framework, serve):
    async with serve() as app:
        gate = await app.open(user=ANN)
        agent = framework.build([], Script(Ask("final_result", {"response": 3})))
        result = await agent.run("Go.", output_type=int, capabilities=[framework.adapter.Gated(gate)])
        assert result.output == 3 and (await gate.finish()).denials == []
