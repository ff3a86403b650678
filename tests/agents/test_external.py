"""The results of a tool whose body comes with each call."""

import json
import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from counterfoil.agents import Agent, DefinitionError, ExternalTool, Vouches
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

pytestmark = pytest.mark.anyio


class Row(BaseModel):
    name: str


async def result_of(value, **options):
    async def body():
        return value

    declared = ExternalTool("get", {"type": "object", "properties": {}}, public=True, **options)
    async with Orchestrator(Agent("coder", tools=[declared])) as app:
        gate = await app.open(user=Principal("user:ann"))
        return (await gate.call("get", {}, run=body)).result


@pytest.mark.parametrize("sent_as", [list, json.dumps])
async def test_an_async_bodys_large_result_is_validated_off_the_event_loop(sent_as):
    threads = []

    def note(rows):
        threads.append(threading.current_thread())
        return rows

    rows = [{"name": "a"}] * 2_000
    assert await result_of(sent_as(rows), returns=Annotated[list[Row], AfterValidator(note)]) == rows
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("returns", [str, Annotated[str, Vouches("email")], str | None])
async def test_text_that_looks_like_json_stays_text_for_any_type_of_text(returns):
    assert await result_of("[1]", returns=returns) == "[1]"


async def test_the_option_that_a_refusal_of_open_keys_names_allows_them():
    with pytest.raises(DefinitionError, match="open_keys=True"):
        await result_of({"Ritz": 4.5}, returns=dict[str, float])
    assert await result_of({"Ritz": 4.5}, returns=dict[str, float], open_keys=True) == {"Ritz": 4.5}
