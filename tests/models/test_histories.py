"""Conversations that no model wrote by itself. The provider fails a test that breaks one of its rules."""

import json

import pytest

from counterfoil.agents import File
from tests.models.provider import Say
from tests.models.support import ANN, orchestrator, order

pytestmark = pytest.mark.anyio
PICTURE = File(b"\x89PNG\r\n\x1a\n", "image/png")


async def test_a_summary_and_the_requests_after_it_are_accepted(adapter, api, provider):
    provider.script = [
        Say(calls=[order(6)], reasoning="Well."),
        Say("Long. " * 200, [order(7)], reasoning="Hm."),
        Say("They asked."),
        Say("Yes."),
    ]
    async with orchestrator(adapter(api), max_history_tokens=400) as app:
        assert (await app.run("Shipped?", user=ANN)).output == "Yes."
    assert ["tools" in body for body in provider.bodies] == [True, True, False, True]
    assert "They asked." in json.dumps(provider.bodies[-1])


async def test_an_awkward_imported_history_is_accepted_with_tools_or_none(adapter, api, provider):
    calls = [{"name": "look up!", "arguments": "{broken", "id": "a b"}, {"name": "", "id": None}]
    history = [
        {"role": "assistant", "content": "How can I help?"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "", "files": [PICTURE]},
        {"role": "user", "content": "Half a pair: \ud800"},
        {"role": "assistant", "calls": calls, "files": [PICTURE]},
        {"role": "tool", "content": ""},
        {"role": "tool", "call_id": "a b", "content": "not JSON", "files": [PICTURE]},
    ]
    provider.script = [Say("Fine."), Say("Fine.")]
    async with orchestrator(adapter(api)) as app:
        for user in (ANN, None):
            assert (await app.run("Well?", user=user, history=history)).output == "Fine."
    assert all("How can I help?" in json.dumps(body) for body in provider.bodies)
