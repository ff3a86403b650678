"""What is particular to the adapter over Pydantic AI. The contract suite runs it over two real models."""

import sys

import pytest

from counterfoil.agents import DefinitionError, ModelError
from counterfoil.agents.models import PydanticAIModel
from tests.models.provider import KEY, fail
from tests.models.support import HELLO, READER, orchestrator

pytestmark = [pytest.mark.anyio, pytest.mark.long]  # importing Pydantic AI takes seconds


async def test_a_model_that_calls_all_it_is_shown_gets_only_what_the_gate_offers(stream):
    async with orchestrator(PydanticAIModel("test", stream=stream)) as app:
        run = await app.run("Go.", user=READER)
        assert (await app.replay(run.id)).identical
    assert (run.status, [call.tool for call in run.calls]) == ("completed", ["get_order"])


@pytest.mark.parametrize("api", ["pydantic-openai", "pydantic-anthropic"])
@pytest.mark.parametrize(
    ("answer", "retryable"),
    [(fail(500, KEY), True), (fail(429), True), (fail(404), False), (fail(401, KEY[:12]), False)],
)
async def test_a_failure_is_one_attempt_although_the_client_would_retry(
    adapter, api, provider, answer, retryable
):
    provider.script = [answer]
    with pytest.raises(ModelError) as failure:
        await adapter(api).reply(HELLO, None)
    assert (failure.value.retryable, len(provider.bodies)) == (retryable, 1)
    assert KEY[:12] not in str(failure.value)


@pytest.mark.parametrize("name", ["openai_native_tools", "openai_previous_response_id", "max_retries"])
async def test_settings_that_add_tools_state_or_retries_are_refused_wherever_they_are_given(name):
    from pydantic_ai.models.test import TestModel

    with pytest.raises(DefinitionError, match=name):
        PydanticAIModel("test", **{name: 1})
    with pytest.raises(DefinitionError, match=name):
        PydanticAIModel(TestModel(settings={name: 1}))


async def test_a_wrong_model_or_a_missing_extra_is_named(monkeypatch):
    for wrong in ("nobody:small", object()):
        with pytest.raises(DefinitionError, match="model"):
            PydanticAIModel(wrong)
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[pydantic-ai\]"'):
        PydanticAIModel("test")
