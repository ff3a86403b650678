"""Tools' schemas, and the schema of an answer, in forms that each provider takes."""

import copy
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from counterfoil.agents import ModelError, ToolDefinition, tool
from tests.models.provider import Say, fail
from tests.models.support import ANN, HELLO, events, orchestrator

pytestmark = pytest.mark.anyio


class Stop(BaseModel):
    city: str = Field(min_length=2)
    note: str | None = None


class Trip(BaseModel):
    stops: list[Stop]
    days: int = Field(ge=1)


TRIP = '{"stops": [{"city": "Oslo", "note": null}], "days": 2}'


def sent_format(body):
    chat = body.get("response_format", {}).get("json_schema")
    return chat or body.get("text", {}).get("format") or body.get("output_config", {}).get("format")


async def answer(model, output=Trip, tools=()):
    async with orchestrator(model, output=output, tools=tools) as app:
        return await app.run("Plan it.", user=ANN)


async def test_structured_output_is_used_and_the_answer_is_still_validated(adapter, api, provider):
    provider.script = [Say(TRIP.replace("2", "0")), Say(TRIP)]
    run = await answer(adapter(api))
    assert run.output == Trip(stops=[Stop(city="Oslo")], days=2) and events(run, "OutputRejected")
    sent = sent_format(provider.bodies[0])
    assert sent["schema"]["properties"].keys() == {"stops", "days"}
    assert api not in ("openai", "responses") or sent["strict"]


async def test_a_schema_that_strict_mode_would_change_is_not_forced_on_the_model(adapter, api, provider):
    class Prices(BaseModel):
        by_city: dict[str, float]

    class Seats(BaseModel):
        seats: int = 1

    provider.script = [Say('{"by_city": {"Oslo": 2}}'), Say("[1]"), Say("{}")]
    outputs = [(await answer(adapter(api), output)).output for output in (Prices, list[int], Seats)]
    assert outputs == [Prices(by_city={"Oslo": 2}), [1], Seats()]
    prices, numbers, seats = map(sent_format, provider.bodies)
    assert numbers is None and (prices is None or prices["strict"] is False)
    assert not seats["schema"].get("required")


async def test_beside_tools_another_server_gets_a_schema_only_if_asked(adapter, api, provider):
    @tool(permission="orders:read")
    async def weather() -> str:
        return "Rain."

    provider.script = [Say(TRIP)] * 3
    await answer(adapter(api), tools=[weather])
    await answer(adapter(api, structured_output=True), tools=[weather])
    await answer(adapter(api, structured_output=False))
    assert [bool(sent_format(body)) for body in provider.bodies] == [False, True, False]


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
async def test_a_server_that_refuses_structured_output_is_not_sent_it_again(adapter, api, provider):
    model, refusal = adapter(api), fail(400, "This response_format type is unavailable now")
    provider.script = [fail(400, "bad"), fail(400, "bad"), refusal, Say(TRIP), Say(TRIP), refusal]
    assert [(await answer(model)).status for _ in range(3)] == ["failed", "completed", "completed"]
    assert [bool(sent_format(body)) for body in provider.bodies] == [True, False, True, False, False]
    with pytest.raises(ModelError, match="unavailable now"):
        request = HELLO.model_copy(update={"output_schema": Stop.model_json_schema()})
        await adapter(api, structured_output=True).reply(request, None)


async def test_a_format_joins_the_users_own_settings_and_never_replaces_theirs(adapter, provider):
    provider.script = [Say(TRIP)] * 3
    await answer(adapter("anthropic", output_config={"effort": "low"}))
    await answer(adapter("responses", text={"verbosity": "low"}))
    await answer(adapter("openai", response_format={"type": "json_object"}))
    anthropic, responses, chat = provider.bodies
    assert anthropic["output_config"].keys() == {"effort", "format"}
    assert responses["text"].keys() == {"verbosity", "format"}
    assert chat["response_format"] == {"type": "json_object"}


@pytest.mark.parametrize("name", ["small", "google/gemini-small"])
@pytest.mark.parametrize("api", ["openai", "responses"])
async def test_arrays_without_items_and_lists_of_numbers_are_sent_in_a_form_that_is_taken(
    adapter, provider, api, name
):
    rows = {"anyOf": [{"type": "array", "items": {"type": "array"}}, {"type": "null"}]}
    properties = {"rows": rows, "days": {"type": "integer", "enum": [7, 30]}, "kind": {"const": "x"}}
    definition = ToolDefinition(
        name="f", description="", parameters={"type": "object", "properties": properties}
    )
    before = copy.deepcopy(definition)
    provider.script = [Say("Fine.")]
    await adapter(api, name).reply(HELLO.model_copy(update={"tools": (definition,)}), None)
    assert "[7, 30]" in json.dumps(provider.bodies[0]["tools"]) and definition == before
    assert ('"enum"' in json.dumps(provider.bodies[0]["tools"])) == (name == "small")


async def test_a_value_that_the_shown_schema_no_longer_rules_out_is_still_denied(adapter, provider):
    @tool(permission="orders:read")
    async def report(days: Literal[7, 30]) -> str:
        return "Fine."

    provider.script = [Say(calls=[("report", '{"days": 8}'), ("report", '{"days": 7}')]), Say("Done.")]
    async with orchestrator(adapter("openai", "gemini-small"), tools=[report]) as app:
        run = await app.run("Report.", user=ANN)
    assert ([call.arguments for call in run.calls], len(run.denials)) == ([{"days": 7}], 1)


async def test_a_providers_own_host_gets_a_schema_beside_tools(adapter):
    """Asked of the adapter directly, since no test may reach those hosts."""
    definition = ToolDefinition(name="f", description="", parameters={"type": "object"})
    request = HELLO.model_copy(update={"output_schema": Stop.model_json_schema(), "tools": (definition,)})
    hosts = ["api.openai.com", "ours.openai.azure.com", "api.anthropic.com", "api.openai.com.example"]
    wanted = [adapter("openai")._wants_structured_output(request, f"https://{host}/v1") for host in hosts]
    assert wanted == [True, True, True, False]


async def test_more_tools_than_chat_completions_takes_are_named_at_start_up(adapter, caplog):
    async def ping() -> str:
        return "Pong."

    tools = [tool(name=f"ping_{number}", permission="orders:read")(ping) for number in range(129)]
    cases = [
        ("openai:small", 129),
        (adapter("openai"), 129),
        (adapter("openai"), 128),
        (adapter("responses"), 129),
    ]
    warned = []
    for model, count in cases:
        caplog.clear()
        async with orchestrator(model, tools=tools[:count]):
            warned.append("'clerk' has 129 tools" in caplog.text)
    assert warned == [True, True, False, False]
