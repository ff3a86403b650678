import asyncio
import threading

import pytest

from counterfoil.agents import Agent, ToolContext, call, current_tenant, current_user, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Verifier
from counterfoil.orchestrator import Limits, Orchestrator

pytestmark = pytest.mark.anyio

USERS, THREADS = 100, 4


async def test_100_interleaved_users_each_see_their_own_identity_and_pool_threads_keep_none():
    seen, workers = [], set()
    everyone, all_threads = asyncio.Barrier(USERS), threading.Barrier(THREADS, timeout=60)

    def note(number, ctx):
        seen.append((number, ctx.user, ctx.tenant, current_user(), current_tenant(), ctx.token("service")))

    @tool(permission="look")
    async def on_the_loop(number: int, ctx: ToolContext) -> None:
        """Look around once every user is inside this tool."""
        await everyone.wait()
        note(number, ctx)

    @tool(permission="look")
    def in_a_thread(number: int, ctx: ToolContext) -> None:
        """Look around once other users hold all the other threads."""
        all_threads.wait()
        workers.add(threading.current_thread())
        note(number, ctx)

    def turn(request):
        number = int(request.messages[0].content)
        return [call(on_the_loop, number=number), call(in_a_thread, number=number), "Done."][request.turn]

    def leftovers():
        all_threads.wait()
        return threading.current_thread(), current_user(), current_tenant()

    agent = Agent("looker", model=ScriptedModel(turn), tools=[on_the_loop, in_a_thread])
    users = [Principal(f"user:{n // 5}", {"look"}, f"tenant-{n % 5}") for n in range(USERS)]
    async with Orchestrator(agent, limits=Limits(max_threads=THREADS)) as app:
        runs = await asyncio.gather(*(app.run(str(n), user=user) for n, user in enumerate(users)))
        pool = app._owner.services.tool_threads._pool
        probes = await asyncio.gather(*(asyncio.wrap_future(pool.submit(leftovers)) for _ in range(THREADS)))
        verifier = Verifier(await app.jwks(), audience="service")
        assert all([(await app.replay(run.id)).identical for run in runs])

    assert sorted(number for number, *_ in seen) == sorted([*range(USERS)] * 2)
    for number, user, tenant, ambient_user, ambient_tenant, token in seen:
        claims = verifier.verify(token, arguments={"number": number})
        assert user == ambient_user == users[number]
        assert tenant == ambient_tenant == claims.tenant == user.tenant
        assert (claims.sub, claims.task) == (user.id, runs[number].id)
    assert workers & {thread for thread, *_ in probes}
    assert {(user, tenant) for _, user, tenant in probes} == {(None, None)}
