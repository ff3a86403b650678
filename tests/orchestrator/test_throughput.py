"""What makes many runs at once cheap, and must not change what they do. The figures are in benchmarks/."""

import asyncio
import gc
import subprocess
import sys
from hashlib import sha256

import pytest

from counterfoil.agents import call
from counterfoil.credentials import BadSignature, Keys, Principal
from counterfoil.credentials.keys import group_signer
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Store
from tests.world import ANN, Latch, reasons, scripted, shown

pytestmark = pytest.mark.anyio


async def test_a_finished_run_is_freed_without_the_collector(serve, office):
    clerk = scripted("clerk", [call(office.get, order_id=7), "Done."], tools=office.tools)
    async with serve(clerk) as app:
        await app.run("Look.", user=ANN)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            await app.run("Look.", user=ANN)
            await app.runs()
            gc.collect()
            ours = {type(each) for each in gc.garbage if type(each).__module__.startswith("counterfoil")}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert ours == set()


async def test_a_check_that_passed_is_remembered_for_one_user_object_and_revision(serve, office):
    async def take_away(request):
        await app.relations.delete([(ANN.id, "viewer", "order:7")])
        return call(office.get, order_id=7)

    turns = [*(call(office.get, order_id=number) for number in (7, 7, 9)), take_away, "Done."]
    clerk = scripted("clerk", turns, tools=[office.get])
    looker = scripted("looker", [call(office.get, order_id=7), "Done."], tools=[office.get])
    async with serve(clerk, looker) as app:
        await app.relations.write([("user:bob", "viewer", "order:8")])
        assert reasons(await app.run("Look.", user=ANN, agent="looker")) == []
        bob = Principal("user:bob", ANN.permissions)
        assert reasons(await app.run("Look.", user=bob, agent="looker")) == ["relation"]
        run = await app.run("Look.", user=ANN)
        assert (len(run.calls), reasons(run), shown(clerk)) == (2, ["relation"] * 2, ["get_water_order"])


async def test_runs_under_way_share_signatures_and_each_seal_fits_only_its_own(serve, db):
    keys, latches = Keys.generate(), [Latch() for _ in range(40)]

    async def hold(request):
        await latches[int(request.messages[0].content)].hold()
        return "Done."

    async with serve(scripted("desk", hold), keys=keys) as app, Store(db, read_only=True) as store:
        runs = await asyncio.gather(*(app.submit(str(number), user=ANN) for number in range(40)))
        for latch in latches:
            await latch.reached.wait()
        streams = await store.streams("run/", limit=100)
        assert len({info.seal[:73] for info in streams}) < 40 and (await app.verify()).ok
        texts = [f"{store.id}\n{i.name}\n{i.head.seq}\n{i.head.hash.hex()}".encode() for i in streams]
        for position, info in enumerate(streams):
            keys.verify(texts[position], info.seal)
            cut = [] if len(info.seal) == 73 else [info.seal[:-32], info.seal[:-1]]
            for seal in (streams[position - 1].seal, info.seal + bytes(32), *cut):
                with pytest.raises(BadSignature):
                    keys.verify(texts[position], seal)
        for latch in latches:
            latch.released.set()
        for run in runs:
            await app.wait(run.id)
        assert {len(info.seal) for info in await store.streams("run/", limit=100)} == {73}


def test_a_seal_cannot_be_made_again_from_another_that_shares_its_signature():
    """Or whoever can write to the database could cut a revocation off, from what is still in it."""
    keys, texts = Keys.generate(), [b"run", b"quota"]
    first, second = group_signer(keys)(texts), group_signer(keys)(texts)
    for text, seal in zip(texts, first, strict=True):
        keys.verify(text, seal)
    run, quota = first
    signature, salt = quota[:73], quota[73:89]
    hash_of_quota = sha256(b"\0" + salt + b"quota").digest()
    assert run == signature + run[73:89] + hash_of_quota
    assert len({seal[73:89] for seal in first + second}) == 4
    for guess in (b"", salt, bytes(16)):
        with pytest.raises(BadSignature):
            keys.verify(b"run", signature + guess + hash_of_quota)


@pytest.mark.parametrize("through_a_gate", [False, True])
async def test_a_check_sees_a_tuple_deleted_while_the_host_blocked_the_loop(
    serve, office, db, through_a_gate
):
    clerk, armed = scripted("clerk", [call(office.get, order_id=7), "Done."], tools=[office.get]), []

    async def source(user, wanted):
        if armed and armed.pop():
            other.relations.delete([(ANN.id, "viewer", "order:7")])
        return wanted

    async with serve(clerk, permission_source=source) as app:
        with Orchestrator(clerk, store=db).blocking() as other:
            if through_a_gate:
                gate = await app.open(user=Principal(ANN.id))
                armed += [True]
                await gate.call(office.get.name, {"order_id": 7})
                run = await app.get(gate.run_id)
            else:
                armed += [True, False]
                run = await app.run("Look.", user=Principal(ANN.id))
    assert (reasons(run), run.calls) == (["relation"], [])


async def test_a_permission_source_that_is_an_empty_collection_is_still_asked(serve, office):
    class Grants(dict):
        async def __call__(self, user, wanted):
            return self.get(user.id, ())

    def take_away(request):
        grants.clear()
        return call(office.get, order_id=7)

    grants = Grants({ANN.id: ANN.permissions})
    async with serve(
        scripted("clerk", [take_away, "Done."], tools=[office.get]), permission_source=grants
    ) as app:
        assert reasons(await app.run("Look.", user=Principal(ANN.id))) == ["permission"]


def test_an_exit_handler_can_close_the_store(db):
    program = f"""
import atexit, contextlib
from counterfoil.orchestrator import Orchestrator
from counterfoil.agents import Agent
stack = contextlib.ExitStack()
atexit.register(lambda: print(stack.close(), "closed"))
stack.enter_context(Orchestrator(Agent("desk"), store={str(db)!r}).blocking())
"""
    assert "closed" in subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
