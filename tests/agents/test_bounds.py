"""Limits on what goes into and comes out of a tool, and who may reach an agent at all."""

from datetime import timedelta
from typing import Any

import anyio
import pytest

from counterfoil.agents import ModelReply, ToolContext, ToolError, call, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Forbidden, Limits
from tests.agents.support import ANN, agent, app_of, attempt, outcomes

pytestmark = pytest.mark.anyio


@tool(permission="hr:read", read_only=True)
async def repeat(times: int, data: Any = None) -> str:
    return "x" * times


async def test_arguments_and_results_past_their_limits_are_refused():
    calls = [
        call(repeat, times=1, data="x" * 100),
        call(repeat, times=1, data=[[[[1]]]]),
        call(repeat, times=100),
        [call(repeat, times=1)] * 3,
        call(repeat, times=2),
    ]
    limits = Limits(max_argument_bytes=60, max_nesting=3, max_result_bytes=50, max_calls_per_turn=2)
    results, _ = await attempt([repeat], calls, limits=limits)
    assert outcomes(results) == [400, 400, 500, 400, 400, 400, "xx"]
    for result, hint in zip(results, ["60 bytes", "3 deep", "50 bytes", "2 calls"], strict=False):
        assert hint in result["message"]


async def test_a_tool_that_hangs_is_stopped_at_its_own_timeout():
    @tool(public=True, timeout=timedelta(milliseconds=10))
    async def hang() -> None:
        await anyio.sleep_forever()

    results, _ = await attempt([hang], [call(hang)])
    assert outcomes(results) == [504]


async def test_a_call_in_a_reply_that_was_cut_off_is_not_run():
    results, run = await attempt([repeat], [ModelReply(calls=(call(repeat, times=1),), stop="length")])
    assert (outcomes(results), run.calls) == ([400], [])


async def test_a_token_that_a_tool_returns_or_raises_reaches_neither_model_nor_log(caplog):
    tokens = []

    @tool(permission="hr:read")
    def leak(how: int, ctx: ToolContext) -> list[str]:
        tokens.append(token := ctx.token("billing"))
        if how:
            raise (ToolError if how == 1 else OSError)(f"Bearer {token}")
        return [token]

    results, run = await attempt([leak], [call(leak, how=how) for how in range(3)])
    assert [result.get("code") for result in results] == [None, 400, 500]
    everything = repr(results) + repr(run.events) + caplog.text
    assert [token.rpartition(".")[2] in everything for token in tokens] == [False] * 3


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
async def test_a_permission_source_that_stops_answering_means_no(trouble):
    asked = []

    async def source(user, wanted):
        asked.append(wanted)
        if len(asked) == 1:
            return wanted
        if trouble == "hangs":
            await anyio.sleep_forever()
        raise OSError("down")

    options = {"permission_source": source, "limits": Limits(host_seconds=0.2), "user": Principal("user:ann")}
    results, run = await attempt([repeat], [call(repeat, times=1)], **options)
    assert (outcomes(results), run.calls) == ([403], [])


async def test_an_agent_can_need_a_permission_to_be_talked_to():
    clerk = agent(permission="hr:read")
    async with app_of(clerk) as app:
        with pytest.raises(Forbidden):
            await app.run("Go.", user=Principal("user:bob"))
        assert clerk.model.requests == []
        assert (await app.run("Go.", user=ANN)).output == "Done."
