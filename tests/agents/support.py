"""Drives tools the way an application does: through an orchestrator, from a scripted model."""

import json

import pytest

from counterfoil.agents import Agent, DefinitionError
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

MODEL = """
model
  schema 1.1
type user
type employee
  relations
    define viewer: [user]
"""
ANN = Principal("user:ann", permissions={"hr:read", "hr:write"})


def agent(*tools, name="clerk", turns=("Done.",), **options):
    return Agent(name, tools=tools, **{"model": ScriptedModel(turns), **options})


def app_of(*agents, **options):
    return Orchestrator(*agents, **{"store": ":memory:", "relation_model": MODEL, **options})


def results_in(request):
    return [json.loads(message.content) for message in request.messages if message.role == "tool"]


async def attempt(tools, calls, *, scope=None, user=ANN, **options):
    """One call a turn; Ann may view employee 1. Returns what the model was told, and the run."""
    clerk = agent(*tools, turns=[*calls, "Done."])
    async with app_of(clerk, **options) as app:
        await app.relations.write([("user:ann", "viewer", "employee:1")])
        run = await app.run("Go.", user=user, scope=scope)
        assert run.status == "completed", run.error
        assert (await app.replay(run.id)).identical
    return results_in(clerk.model.requests[-1]), run


async def shown(*tools, **options):
    clerk = agent(*tools)
    async with app_of(clerk, **options) as app:
        await app.run("Go.", user=ANN)
    return {definition.name: definition for definition in clerk.model.requests[0].tools}


async def refusal(*agents, **options):
    with pytest.raises(DefinitionError) as caught:
        async with app_of(*agents, **options):
            pass
    return str(caught.value)


def outcomes(results):
    """Each result's value, or else its error code."""
    return [result["result"] if result["status"] == "SUCCESS" else result["code"] for result in results]
