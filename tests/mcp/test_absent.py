"""A server that is not there doesn't stop start-up, if it is declared so."""

import json

import pytest

from counterfoil.agents import Agent, Approval, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Range, Scope
from counterfoil.orchestrator import Orchestrator
from tests.agents.support import MODEL
from tests.mcp.support import ANN, attempt, obey, orchestrator, take

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("options", [{"connected": False}, {"optional": True}])
async def test_its_tools_are_hidden_and_checked_as_usual_and_answer_501(folder, options):
    (folder.path / "broken").touch()
    read = take("read", requires=Related("viewer", "employee:{code}"), approval=Approval("approve"))
    model, guards = ScriptedModel(obey), {"do": Related("viewer", "employee:{do}")}
    server = folder.server(read, take("write", permission="other"), **options)
    async with orchestrator(server, model=model, relation_model=MODEL, guards=guards) as app:
        await app.relations.write([("user:ann", "viewer", "employee:1")])
        tried = [await attempt(app, "read", code=code, more="x") for code in (1, 2)]
        assert (await app.replay(tried[0][0].id)).identical
    assert [result["code"] for _, result in tried] == [501, 403]
    assert [definition.name for definition in model.requests[0].tools] == ["read"]


async def test_an_optional_server_that_is_there_is_used_and_an_unconnected_one_is_not_started(folder):
    async with orchestrator(folder.server(connected=False)) as app:
        await attempt(app, "read")
    assert not (folder.path / "log.jsonl").exists()
    async with orchestrator(folder.server(optional=True)) as app:
        _, result = await attempt(app, "read", code=1)
    assert json.loads(result["result"]) == {"code": 1}


@pytest.mark.parametrize(
    "limit",
    [
        {"arguments": {"code": Range(max=5)}},
        {"arguments": {"write.code": Range(max=5)}},
        {"totals": {"code": 5}},
    ],
)
async def test_a_tool_that_could_not_be_constrained_does_not_come_back_free(folder, limit):
    @tool(public=True, approval=Approval("approve"))
    async def wait() -> None: ...

    def deployed(connected):
        agent = Agent(
            "agent",
            model=ScriptedModel([call(wait), call("write", code=999), "Done."]),
            tools=[wait, folder.server(connected=connected)],
            scope=Scope(tools=["wait", "write"], **limit),
        )
        return Orchestrator(agent, store=folder.path / "runs.db")

    async with deployed(False) as app:
        run = await app.run("Go.", user=ANN)
    async with deployed(True) as app:
        await app.approve(run.id, run.pending[0].id, by=Principal("user:bob", {"approve"}))
        run = await app.resume(run.id)
    assert (run.status, folder.got("tools/call")) == ("completed", [])
