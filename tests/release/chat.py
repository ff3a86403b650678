"""A session, written against the first release: `python chat.py DATABASE PROMPT...` prints each answer."""

import asyncio
import sys

from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

ANN = Principal("user:ann")


def repeat_prompts(request):
    return " ".join(message.content for message in request.messages if message.role == "user")


def application(db):
    return Orchestrator(Agent("parrot", model=ScriptedModel(repeat_prompts)), store=db)


async def main(db, *prompts):
    async with application(db) as app:
        for prompt in prompts:
            print((await app.run(prompt, user=ANN, session="s", run_id=prompt)).output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
