"""Reading what a worker writes."""

import pytest

from counterfoil.agents import ModelReply, Usage, call
from tests.world import ANN, scripted

pytestmark = pytest.mark.anyio


async def test_a_workers_run_is_watched_transcribed_counted_and_fed(serve, office):
    answer = ModelReply(text="42.5", usage=Usage(input_tokens=7))
    async with serve(scripted("clerk", [call(office.get, order_id=7), answer], tools=office.tools)) as app:
        run = await app.submit("My bill?", user=ANN, session="s", stream=True)
        assert [update.type async for update in app.watch(run.id)] == [
            "tool_started",
            "tool_finished",
            "text",
        ]
        assert [said.text for said in await app.transcript("s", user=ANN)] == ["My bill?", "42.5"]
        assert [group.total_tokens for group in await app.usage()] == [7]
        assert [item.event async for item in app.feed()] == (await app.get(run.id)).events
